"""Writes this folder's files. They stand for users' files: run it only with commit 7feec2d."""

import functools
from pathlib import Path

import torch

import torch_ascend_ops as ops

FOLDER = Path(__file__).parent


class EveryOp(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        state = x[:, :1].abs(), x[:, 1:2].clone()
        ops.softmax_flashv2_(x.clone(), sum=state[0], max=state[1])
        heads = x.view(1, 2, 3, 8)
        return (
            ops.softmax_flashv2(x, valid_cols=7),
            ops.softmax_flashv2_tile_max(x).tile_max,
            state[0],
            ops.argmax(x, 1),
            [ops.reduce_sum(x, 0), ops.reduce_mean(x), ops.reduce_max(x, 1), ops.reduce_min(x)],
            [ops.pows(x, 3), ops.pows(x, x.new_full((), 2))],
            ops.flash_attention(heads, heads, heads, is_causal=True),
            self.layer(x),
        )


if __name__ == "__main__":
    torch.manual_seed(0)
    x, linear = torch.randn(6, 8), torch.nn.Linear(8, 5)
    linear.weight.data = ops.sparse4to2_prune(linear.weight.data)
    layer = ops.Sparse4to2Linear.from_linear(linear)
    torch.save({"x": x, **linear.state_dict()}, FOLDER / "inputs.pt")
    torch.save(layer.state_dict(), FOLDER / "state_dict.pt")
    torch.save(
        [layer, ops.softmax_flashv2(x), ops.softmax_flashv2_tile_max(x)], FOLDER / "objects.pt"
    )
    names = [name for name in ops.__all__ if name != "sim"]
    torch.save({name: functools.partial(getattr(ops, name)) for name in names}, FOLDER / "names.pt")
    program = torch.export.export(EveryOp(layer), (x,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, FOLDER / "program.pt2")
    ascend = sorted(
        str(s) for s in torch._C._jit_get_all_schemas() if s.name.startswith("ascend::")
    )
    (FOLDER / "schemas.txt").write_text("\n".join(ascend) + "\n")
