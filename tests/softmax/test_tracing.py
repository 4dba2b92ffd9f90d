"""The softmax ops under opcheck, torch.compile, torch.export and torch.vmap."""

import io

import pytest
import torch

import torch_ascend_ops as ops

from .oracle import assert_step, formula, make_state

ascend = torch.ops.ascend


@pytest.mark.parametrize(
    "name", ["softmax_flashv2", "softmax_flashv2_tile_max", "softmax_flashv2_"]
)
def test_opcheck(device, name):
    in_place = name.endswith("_")
    samples = [
        (torch.randn(9, 5).T, "plain", {"valid_cols": 7}),
        (torch.randn(2, 5, 16).bfloat16(), "repeated", {"layout": "nz"}),
        *([] if in_place else [(torch.randn(5, 9), "none", {})]),
    ]
    for x, form, options in samples:
        tensors = x.to(device), *make_state((5,), form, x.dtype, device)
        args = [t.nan_to_num().requires_grad_(not in_place) for t in tensors if t is not None]
        torch.library.opcheck(getattr(ascend, name).default, args, options)


def two_steps(x, valid_cols):
    first = ops.softmax_flashv2(x.T)  # A transposed tile: fake and real strides must agree.
    second = ops.softmax_flashv2(x.T, in_sum=first.sum, in_max=first.max, valid_cols=valid_cols)
    return first.y.view(-1) + 1, second.sum * second.max


@pytest.mark.backends("cpu", "reference", "npu")
def test_one_compiled_graph_serves_every_size(device):
    torch.compiler.reset()
    compiled = torch.compile(two_steps, fullgraph=True, dynamic=True)
    for stance, cols, rows in [("default", 9, 4), ("fail_on_recompile", 70, 11)]:
        x = torch.randn(cols, rows, device=device, requires_grad=True)
        with torch.compiler.set_stance(stance):
            actual = compiled(x, cols - 3)
        exact = x.detach().cpu().double().requires_grad_()
        first = formula(exact.T)
        second = formula(exact.T, first[1], first[2], cols - 3)
        expected = first[0].view(-1) + 1, second[1] * second[2]
        actual += torch.autograd.grad(actual[0].sum() + actual[1].sum(), x)
        expected += torch.autograd.grad(expected[0].sum() + expected[1].sum(), exact)
        torch.testing.assert_close([a.cpu() for a in actual], [e.float() for e in expected])


class Step(torch.nn.Module):
    def forward(self, x):
        return ops.softmax_flashv2_tile_max(x)


def test_an_exported_program_survives_saving(device):
    sizes = ({0: torch.export.Dim("rows"), 1: torch.export.Dim("cols")},)
    program = torch.export.export(Step(), (torch.randn(4, 9, device=device),), dynamic_shapes=sizes)
    stored = io.BytesIO()
    torch.export.save(program, stored)
    stored.seek(0)
    x = torch.randn(6, 20, device=device)
    result = torch.export.load(stored).module()(x)
    assert isinstance(result, ops.SoftmaxStepWithTileMax)
    assert_step(result, x)


def test_vmap(device):
    x = torch.randn(4, 3, 9, device=device)
    state = make_state((4,), "plain", x.dtype, device)
    outputs = torch.vmap(ascend.softmax_flashv2, in_dims=(1, None, None))(x, *state)
    before = [x.transpose(0, 1), *(s.expand(3, 4, 1) for s in state)]
    assert_step(outputs, *before)

    tensors = [t.clone() for t in before]
    assert_step((*tensors, torch.vmap(ascend.softmax_flashv2_)(*tensors)), *before)
    with pytest.raises(ValueError, match="vmap must batch all three"):
        torch.vmap(ascend.softmax_flashv2_, in_dims=(1, None, None))(x, *state)
    with pytest.raises(ValueError, match="got 0 dimensions"):
        torch.vmap(ascend.softmax_flashv2)(x[0, 0])
