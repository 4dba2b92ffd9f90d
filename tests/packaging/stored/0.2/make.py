"""Writes this folder's files. They stand for users' files: run it only with commit 314bbc1."""

import functools
from pathlib import Path

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import AutoModelForCausalLM, LlamaConfig

import torch_ascend_ops as ops
from torch_ascend_ops import flash_attn

FOLDER = Path(__file__).parent


class FrontEnds(torch.nn.Module):
    def forward(self, q, k, v, mask, bias, per_head, bounds, pages, table, lengths):
        heads_first = [t.transpose(1, 2) for t in (q, k, v)]
        attend = functools.partial(ops.flash_attention, *heads_first, enable_gqa=True)
        packed = [t.flatten(0, 1) for t in (q, k, v)]
        return {
            "bool mask": attend(mask, scale=0.3, return_lse=True),
            "additive mask": attend(bias),
            "window": attend(is_causal=True, q_offset=2, window=3, softcap=2.0, sinks=per_head),
            "score_mod": attend(score_mod=lambda s, i, j: s + (i - j) / 4),
            "flex": ops.flex_attention(*heads_first, enable_gqa=True),
            "alibi": flash_attn.flash_attn_func(q, k, v, causal=True, alibi_slopes=per_head),
            "varlen": flash_attn.flash_attn_varlen_func(*packed, *bounds, 7, 10, causal=True),
            "paged": flash_attn.flash_attn_with_kvcache(
                q, *pages, cache_seqlens=lengths, block_table=table, alibi_slopes=per_head
            ),
        }


class Decode(torch.nn.Module):
    def forward(self, q, k_cache, v_cache, k, v, cos, sin, lengths, table):
        return flash_attn.flash_attn_with_kvcache(
            q, k_cache, v_cache, k, v, cos, sin, lengths, block_table=table, causal=True
        )


def gradients(q, k, v, bias, per_head):
    """Of the sum of squares of two calls' results."""
    heads_first = [t.transpose(1, 2) for t in (q, k, v)]
    results = (
        *ops.flash_attention(*heads_first, bias, enable_gqa=True, sinks=per_head, return_lse=True),
        flash_attn.flash_attn_func(q, k, v, causal=True, alibi_slopes=per_head),
    )
    return torch.autograd.grad(sum(t.square().sum() for t in results), (q, k, v, bias, per_head))


def save(program, name):
    """The example inputs are stored with the program."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            for key in ("stack_trace", "from_node"):
                node.meta.pop(key, None)
    torch.export.save(program, FOLDER / name)


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def write_programs():
    q, k, v = torch.randn(2, 5, 4, 8), torch.randn(2, 7, 2, 8), torch.randn(2, 7, 2, 8)
    mask, bias, per_head = torch.rand(2, 1, 5, 7) < 0.7, torch.randn(4, 5, 7), torch.rand(4)
    bounds = integers(0, 3, 10), integers(0, 4, 14)
    pages = torch.randn(6, 4, 2, 8), torch.randn(6, 4, 2, 8)
    table, lengths = integers([4, 0, 3], [1, 5, 2]), integers(9, 6)
    inputs = q, k, v, mask, bias, per_head, bounds, pages, table, lengths
    save(torch.export.export(FrontEnds(), inputs), "attention.pt2")

    new, angles = torch.randn(2, 2, 2, 2, 8), torch.randn(12, 2)
    inputs = q[:, :2].clone(), *pages, *new.clone(), angles.cos(), angles.sin(), lengths, table
    decode = torch.export.export(Decode(), tuple(t.clone() for t in inputs))
    save(decode, "append.pt2")
    save(decode.run_decompositions(), "append_functional.pt2")

    inputs = q, k, v, bias, per_head
    traced = make_fx(gradients)(*[t.clone().requires_grad_() for t in inputs])
    save(torch.export.export(traced, inputs), "gradients.pt2")


def write_checkpoint():
    sizes = {"vocab_size": 24, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    config = LlamaConfig(**sizes, num_attention_heads=2, initializer_range=0.2)
    model = AutoModelForCausalLM.from_config(config).eval()
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = ops.sparse4to2_prune(layer.weight.data)
    with torch.no_grad():
        torch.save(model(torch.arange(3, 21).view(2, 9)).logits, FOLDER / "dense_logits.pt")
    ops.sparse4to2_convert(model, skip=["lm_head"]).save_pretrained(FOLDER / "llama")
    torch.save(model.hf_quantizer, FOLDER / "quantizer.pt")  # A pickle of the whole model holds it.


def write_pickles():
    inputs = torch.load(FOLDER.with_name("0.1") / "inputs.pt")
    x, linear = inputs.pop("x"), torch.nn.Linear(8, 5)
    linear.load_state_dict(inputs)
    layer = ops.Sparse4to2Linear.from_linear(linear)
    torch.save(
        [layer, ops.softmax_flashv2(x), ops.softmax_flashv2_tile_max(x)], FOLDER / "objects.pt"
    )
    modules = {"": ops, "flash_attn.": flash_attn, "jit.": ops.jit, "sim.": ops.sim}
    names = {
        prefix + name: functools.partial(getattr(module, name))
        for prefix, module in modules.items()
        for name in module.__all__
        if callable(getattr(module, name))
    }
    torch.save(names, FOLDER / "names.pt")


if __name__ == "__main__":
    torch.manual_seed(0)
    write_programs()
    write_checkpoint()
    write_pickles()
    ascend = sorted(
        str(s) for s in torch._C._jit_get_all_schemas() if s.name.startswith("ascend::")
    )
    (FOLDER / "schemas.txt").write_text("\n".join(ascend) + "\n")
