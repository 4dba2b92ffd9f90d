"""Mods under torch.compile and torch.export. The oracle is the dense formula in float64."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.flex_attention import and_masks, create_block_mask

from benchmarks.catalogue import CATALOGUE, causal
from torch_ascend_ops import SlowPathWarning, flex_attention, sim

from .oracle import assert_matches, qkv, with_gradients
from .variants import dense_variant

OP = torch.ops.ascend.fused_attention.default


@pytest.fixture(autouse=True)
def no_compiled_code():
    torch.compiler.reset()


@torch.library.custom_op("ascend_tests::squash", mutates_args=())
def squash(x: torch.Tensor) -> torch.Tensor:
    return x.tanh()


squash.register_fake(torch.empty_like)
squash.register_autograd(
    lambda ctx, grad: grad * (1 - ctx.saved_tensors[0] ** 2),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
)


def attend(q, k, v, score_mod=None, blocks=None):
    return flex_attention(q, k, v, score_mod, blocks, return_lse=True)


def assert_is_dense(actual, inputs, score_mod, mask_mod, learned=()):
    expected = dense_variant(*(t.double() for t in inputs), score_mod, mask_mod)
    wanted = [t for t in (*inputs, *learned) if t.requires_grad]
    if not wanted:
        return assert_matches(actual, expected)
    assert_matches(with_gradients(actual, wanted), with_gradients(expected, wanted))


def recording(graphs):
    """A backend that keeps the graphs of the forward and the backward."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    return aot_autograd(fw_compiler=lambda g, _: graphs.append(g) or make_boxed_func(g.forward))


@pytest.mark.parametrize("name", CATALOGUE)
def test_the_catalogue_is_one_graph_with_one_call(name):
    variant, graphs = CATALOGUE[name](128, 4, "cpu"), []
    inputs = [t[:1] for t in qkv(128, 128)]
    compiled = torch.compile(attend, backend=recording(graphs))
    actual = compiled(*inputs, variant.score_mod, variant.block_mask(128, "cpu", 32))
    assert_is_dense(actual, inputs, variant.score_mod, variant.mask_mod)
    (graph,) = graphs
    assert [node.target for node in graph.graph.nodes].count(OP) == 1


def test_inductor_serves_every_length_with_gradients():
    def mods(slope, gate, window):
        def score_mod(s, b, h, q, kv):
            return s * slope[h] + gate[b, 0, kv] - (q - kv).abs() / 8

        return score_mod, and_masks(causal, lambda b, h, q, kv: q - kv < window)

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend=counter)
    for length, window in ((21, 6), (23, 7), (29, 9)):
        inputs = [t.requires_grad_() for t in qkv(length, length + 9)]
        learned = [torch.rand(shape, requires_grad=True) for shape in (4, (2, 1, length + 9))]
        score_mod, mask_mod = mods(*learned, window)
        blocks = create_block_mask(mask_mod, None, None, length, length + 9, "cpu", 3)
        assert_is_dense(compiled(*inputs, score_mod, blocks), inputs, score_mod, mask_mod, learned)
    assert counter.frame_count == 1


@pytest.mark.skipif(torch.__version__ < "2.8", reason="Dynamo fails on a changing float in a mod")
def test_a_captured_number_is_not_baked_into_a_graph():
    def capped(cap):
        return lambda s, b, h, q, kv: cap * torch.tanh(s / cap)

    compiled, inputs = torch.compile(attend, fullgraph=True), qkv()
    for cap in (0.5, 1.5, 2.5):
        assert_is_dense(compiled(*inputs, capped(cap)), inputs, capped(cap), None)


@pytest.mark.backends("sim")
def test_a_compiled_call_skips_blocks(backend):
    q, cycles = torch.randn(1, 1, 1024, 16).half(), []
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for mask_mod in (lambda b, h, i, j: i >= 0, lambda b, h, i, j: i // 128 == j // 128):
        with sim.record() as launches:
            compiled(q, q, q, None, create_block_mask(mask_mod, 1, 1, 1024, 1024, "cpu"))
        cycles += [launch.cycles for launch in launches]
    everything, diagonal = cycles
    assert diagonal < everything / 2


@pytest.mark.parametrize("of_the_score", [False, True])
def test_a_custom_op_adds_as_few_nodes_at_any_length(of_the_score):
    def score_mod(s, b, h, q, kv):
        return squash(s) if of_the_score else s + squash((q - kv) / 4)

    sizes = []
    for length in (16, 48):
        graphs, inputs = [], [t.requires_grad_() for t in qkv(length, length)]
        compiled = torch.compile(attend, fullgraph=True, dynamic=False, backend=recording(graphs))
        if of_the_score:
            with pytest.warns(SlowPathWarning, match="ascend_tests.squash"):
                actual = compiled(*inputs, score_mod)
        else:
            actual = compiled(*inputs, score_mod)
        assert_is_dense(actual, inputs, score_mod, None)
        sizes.append(len(graphs[0].graph.nodes))
    assert sizes[0] == sizes[1] < 300


def test_a_mod_that_dynamo_cannot_follow_still_runs_in_the_kernels():
    @torch.compiler.disable
    def score_mod(s, b, h, q, kv):
        return s + (q - kv) / 4

    inputs = qkv()
    actual = torch.compile(attend, backend="aot_eager")(*inputs, score_mod)
    assert_is_dense(actual, inputs, score_mod, None)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_variant_serves_every_length(strict):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Parameter(torch.randn(4, 9))

        def score_mod(self, s, b, h, q, kv):
            return s.tanh() + self.table[h, (q - kv).clamp(-4, 4)]

        def forward(self, q, k, v):
            return attend(q, k, v, self.score_mod)

    layer, file = Layer(), io.BytesIO()
    queries, keys = torch.export.Dim("queries", min=2), torch.export.Dim("keys", min=2)
    shapes = {2: queries}, {2: keys}, {2: keys}
    program = torch.export.export(layer, tuple(qkv(5, 7)), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, file)
    inputs = qkv(30, 41)
    actual = torch.export.load(io.BytesIO(file.getvalue())).module()(*inputs)
    assert_is_dense(actual, inputs, layer.score_mod, None)
