"""Attention under torch.compile, torch.export and torch.jit.trace."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from torch_ascend_ops import flash_attention, flash_attn, sim, use_backend

from .oracle import assert_matches, oracle, qkv, with_gradients
from .problems import make_problem

OP = torch.ops.ascend.fused_attention.default


@pytest.fixture(autouse=True)
def no_compiled_code():
    torch.compiler.reset()


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def windowed(attention, q, k, v, **options):
    options = {"enable_gqa": True, "is_causal": True, "window": 9, "softcap": 3.0, **options}
    return attention(q, k, v, q_offset=k.size(2) - q.size(2), **options)


def test_inductor_needs_one_graph_for_every_length():
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(windowed, fullgraph=True, dynamic=True, backend=counter)
    for length in range(20, 32):
        inputs = [t.requires_grad_() for t in qkv(length - 7, length, 6, 3)]
        actual = compiled(flash_attention, *inputs, return_lse=True)
        expected = windowed(oracle, *inputs)
        assert_matches(with_gradients(actual, inputs), with_gradients(expected, inputs))
    assert counter.frame_count == 1


def test_a_number_is_not_baked_into_a_graph():
    compiled = torch.compile(lambda q, k, v, s: flash_attention(q, k, v, scale=s), dynamic=True)
    q, k, v = qkv()
    for scale in (0.1, 0.2, 0.3):
        assert_matches(
            [compiled(q.requires_grad_(), k, v, scale)], oracle(q, k, v, scale=scale)[:1]
        )


def test_dropout_is_one_node_with_one_mask_both_ways():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(flash_attention, fullgraph=True, dynamic=True, backend=counter)
    for length in (12, 14):
        q, k, _ = qkv(7, length)
        v = torch.eye(length).expand(2, 4, -1, -1)
        weights = compiled(q.requires_grad_(), k, v, dropout_p=0.5)
        expected, _ = oracle(q, k, v, dropout_factors=2 * (weights != 0))
        assert_matches(with_gradients([weights], [q]), with_gradients([expected], [q]))
    (graph,) = counter.graphs
    assert [node.target for node in graph.graph.nodes].count(OP) == 1


@pytest.mark.backends("sim")
def test_a_compiled_backward_follows_its_forward(backend):
    compiled = torch.compile(flash_attention, fullgraph=True, backend="aot_eager")
    q, k, v = qkv(dtype=torch.float16)
    for forward, backward in (("sim", "reference"), ("reference", "sim")):
        with use_backend(forward):
            out = compiled(q.requires_grad_(), k, v)
        with use_backend(backward), sim.record() as launches:
            out.sum().backward()
        assert bool(launches) == (forward == "sim")


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_serves_every_length(strict):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v, mask):
            return windowed(flash_attention, q, k, v, attn_mask=mask, return_lse=True)

    queries, keys = torch.export.Dim("queries"), torch.export.Dim("keys")
    shapes = {2: queries}, {2: keys}, {2: keys}, {0: keys}
    example, file = (*qkv(5, 7, 4, 2), torch.randn(7)), io.BytesIO()
    program = torch.export.export(Layer(), example, dynamic_shapes=shapes, strict=strict)
    assert [node.target for node in program.graph.nodes].count(OP) == 1
    torch.export.save(program, file)
    inputs = *qkv(30, 41, 4, 2), torch.randn(41)
    expected = windowed(oracle, *inputs[:3], attn_mask=inputs[3])
    assert_matches(torch.export.load(io.BytesIO(file.getvalue())).module()(*inputs), expected)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("score_mod", [None, lambda s, i, j: s + (i - j) / 8])
def test_a_trace_serves_every_length(score_mod):
    options = {"is_causal": True, "window": 32, "score_mod": score_mod}
    traced = torch.jit.trace(lambda *args: flash_attention(*args, **options), qkv(16, 16))
    inputs = qkv(64, 64)
    assert_matches([traced(*inputs)], oracle(*inputs, **options)[:1])


def test_packed_sequences_compile_to_one_graph():
    def layer(qkv, bounds):
        return flash_attn.flash_attn_varlen_qkvpacked_func(qkv, bounds, len(qkv), causal=True)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for bounds in (ints(0, 4, 4, 6, 9), ints(0, 1, 2, 5, 7, 11)):
        qkv = torch.randn(bounds[-1], 3, 2, 8, requires_grad=True)
        parts = qkv.permute(1, 2, 0, 3).split(bounds.diff().tolist(), 2)
        expected = torch.cat([oracle(*part, is_causal=True)[0] for part in parts], 1).transpose(
            0, 1
        )
        actual = compiled(qkv, bounds)
        assert_matches(with_gradients([actual], [qkv]), with_gradients([expected], [qkv]))
    assert counter.frame_count == 1


def test_compiled_decoding_appends_in_place():
    def step(q, k, v, cache, lengths):
        options = {"cache_seqlens": lengths, "block_table": table, "causal": True}
        return flash_attn.flash_attn_with_kvcache(q, cache[0], cache[1], k, v, **options)

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(step, fullgraph=True, backend=counter)
    table, cache, inputs = (
        ints([3, 0], [1, 2]),
        torch.zeros(2, 4, 3, 4, 8),
        torch.randn(3, 2, 5, 4, 8),
    )
    outs = [compiled(*inputs[:, :, i : i + 1], cache, ints(i, i)) for i in range(5)]
    expected, _ = oracle(*inputs.transpose(2, 3), is_causal=True)
    assert_matches([torch.cat(outs, 1)], [expected.transpose(1, 2)])
    assert counter.frame_count == 1


@pytest.mark.backends("reference", "cpu")
@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        (([3, 3], [4, 4]), {"mask": torch.randn(2, 1, 3, 4), "sinks": torch.randn(2)}),
        (([3, 1], [4, 2]), {"queries": "packed", "keys": "paged", "tokens_first": True}),
    ],
)
def test_opcheck(backend, lengths, options):
    problem = make_problem(*lengths, **options)
    for name in ("query", "key", "value", "mask", "sinks"):
        if name in problem:
            problem[name] = problem[name].detach().nan_to_num().requires_grad_()
    torch.library.opcheck(OP, (), problem)
