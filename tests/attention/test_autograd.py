"""flash_attention under autograd, torch.func and torch.compile."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

import torch_ascend_ops
from torch_ascend_ops import flash_attention

from .oracle import assert_agrees, assert_matches, check, oracle, qkv, with_gradients

pytestmark = pytest.mark.usefixtures("small_tiles")


def attention(*args, **options):
    return flash_attention(*args, **options, return_lse=True)


def in_place(slope):
    return lambda s, i, j: s.mul_(slope[:, None, None])


def through_a_table(slope):
    return lambda s, i, j: s + torch.cat([slope, slope])[(i - j) % 8]


def through_a_tensor_made_from_it(slope):
    square = slope * slope
    return lambda s, i, j: s * slope[0] + torch.mul(j, other=square[1]) / 10


def in_some_tiles_only(slope):
    return lambda s, i, j: s + slope[0] * (j >= 6) if j.max() >= 6 else s


def ignoring_the_scores(slope):
    return lambda s, i, j: slope[(i - j) % 4].expand_as(s)


def saving_its_result(slope):
    return lambda s, i, j: torch.sigmoid(s * slope[1])


def mixing_the_heads(slope):
    return lambda s, i, j: torch.einsum("bhls,hg->bgls", s, slope[:, None] * slope) + s.shape[1] * s


def through_a_custom_function(slope):
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x)
        backward = staticmethod(lambda ctx, grad: -grad)

    return lambda s, i, j: Reversed.apply(s) * Reversed.apply(slope)[0]


NOT_ELEMENTWISE = in_some_tiles_only, mixing_the_heads, through_a_custom_function


@pytest.mark.parametrize("inputs_need_gradients", [True, False])
@pytest.mark.parametrize(
    "make_score_mod",
    [
        in_place,
        through_a_table,
        through_a_tensor_made_from_it,
        ignoring_the_scores,
        saving_its_result,
        *(pytest.param(make, marks=pytest.mark.slow_path) for make in NOT_ELEMENTWISE),
    ],
)
def test_captured_tensors_get_gradients(device, dtype, make_score_mod, inputs_need_gradients):
    given = *qkv(dtype=dtype), torch.randn(4) / 2

    def run(function, device="cpu", wide=torch.float64):
        inputs = [t.detach().to(device).requires_grad_(inputs_need_gradients) for t in given[:3]]
        slope = given[3].detach().to(device, wide).requires_grad_()
        wanted = [t for t in (*inputs, slope) if t.requires_grad]
        results = function(*inputs, is_causal=True, score_mod=make_score_mod(slope))
        return with_gradients(results, wanted)

    actual = run(attention, device, torch.float32)
    assert actual[-1].any()
    assert_agrees(actual, dtype, run)


def test_a_score_mod_may_return_a_tensor_of_the_callers():
    bias = torch.randn(2, 4, 3, 3, requires_grad=True)
    inputs, before = qkv(3, 3), bias.detach().clone()
    actual, expected = (
        with_gradients(function(*inputs, is_causal=True, score_mod=lambda *_: bias), [bias])
        for function in (attention, oracle)
    )
    assert_matches(actual, expected)
    assert torch.equal(bias, before)


each_scaling = pytest.mark.parametrize(
    "scaled",
    [torch.mul, pytest.param(lambda s, slope: s.sin() * slope, marks=pytest.mark.slow_path)],
)


@each_scaling
@pytest.mark.parametrize("first", [1.5, torch.tensor(1.5)])
def test_the_backward_is_that_of_the_forwards_variables(scaled, first):
    inputs, slope = [t.requires_grad_() for t in qkv()], first
    actual = attention(*inputs, score_mod=lambda s, i, j: scaled(s, slope))
    expected = oracle(*inputs, score_mod=lambda s, i, j: scaled(s, slope))
    slope = slope + 1
    assert_matches(with_gradients(actual, inputs), with_gradients(expected, inputs))


@each_scaling
def test_a_write_to_a_captured_tensor_before_the_backward_is_an_error(scaled):
    (q, k, v), slopes = qkv(), torch.rand(13)
    out = flash_attention(q.requires_grad_(), k, v, score_mod=lambda s, i, j: scaled(s, slopes[j]))
    slopes.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.backends("sim")
def test_the_backward_recomputes_on_the_backend_of_the_forward(backend, dtype):
    q, k, v = qkv(dtype=dtype)
    for forward, backward in (("sim", "reference"), ("reference", "sim")):
        with torch_ascend_ops.use_backend(forward):
            out = flash_attention(q.requires_grad_(), k, v)
        with torch_ascend_ops.use_backend(backward), torch_ascend_ops.sim.record() as launches:
            out.sum().backward()
        assert bool(launches) == (forward == "sim")


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_replays_dropout_and_score_mod(device, dtype, use_reentrant):
    q, k, v = qkv(dtype=dtype, device=device)
    slope = torch.randn(4, device=device, requires_grad=True)

    def layer(q):
        return flash_attention(q, k, v, dropout_p=0.5, score_mod=through_a_table(slope * 2))

    results = []
    for run in (layer, lambda q: checkpoint(layer, q, use_reentrant=use_reentrant)):
        torch.manual_seed(1)
        q.grad = slope.grad = None
        out = run(q.requires_grad_())
        out.square().sum().backward()
        results.append([out, q.grad, slope.grad])
    assert_matches(*results)


def test_first_and_second_derivatives_of_everything():
    def function(x, v, mask, sinks, slope):
        torch.manual_seed(1)
        options = {
            "softcap": 2.0,
            "sinks": sinks,
            "score_mod": through_a_tensor_made_from_it(slope),
        }
        return attention(x, x, v, mask, 0.25, True, **options)

    shapes = (2, 7, 2), (2, 7, 3), (7, 7), (2,), (2,)
    inputs = [torch.randn(s, dtype=torch.float64, requires_grad=True) for s in shapes]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
    first, again = (
        torch.autograd.grad(function(*inputs)[0].sum(), inputs, create_graph=create_graph)
        for create_graph in (False, True)
    )
    assert_matches(again, first)


def test_second_derivative_when_only_value_needs_gradients():
    q, k, v = qkv(dtype=torch.float64)
    assert torch.autograd.gradgradcheck(
        lambda v: flash_attention(q, k, v), v.requires_grad_(), fast_mode=True
    )


@pytest.mark.backends("reference", "cpu", "sim")  # The oracle needs float64.
@pytest.mark.parametrize("forward_mode", [False, pytest.param(True, marks=pytest.mark.slow_path)])
@pytest.mark.parametrize("make_score_mod", [through_a_table, through_a_tensor_made_from_it])
def test_torch_func_and_forward_mode(device, dtype, forward_mode, make_score_mod):
    q, k, v = qkv(dtype=dtype, device=device)
    masks, slope = torch.rand(3, 11, 13, device=device) > 0.3, torch.randn(4, device=device)

    def transformed(function):
        def run(q, slope, mask=None):
            options = {"is_causal": True, "window": 7, "score_mod": make_score_mod(slope)}
            return function(q, k, v, mask, **options)[0].float()

        gradient = torch.func.grad(lambda *args: run(*args).square().sum(), (0, 1))
        if not forward_mode:
            each = torch.vmap(gradient, (None, None, 0))(q, slope, masks)
            return [run(q, slope), *gradient(q, slope), *each]
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(run(q, forward_ad.make_dual(slope, slope))).tangent
        return [*torch.func.jvp(run, (q, slope), (q.flip(0), slope)), tangent]

    assert_agrees(transformed(attention), dtype, transformed)


def test_score_mod_compiles_to_one_graph_for_every_batch_size():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(flash_attention, fullgraph=True, dynamic=True, backend=counter)
    options = {"is_causal": True, "q_offset": 1, "window": 4, "enable_gqa": True}
    options["score_mod"] = lambda s, i, j: s + (i - j) / 4
    for batch in (7, 9):
        inputs = [torch.randn(batch, *t.shape[1:]) for t in qkv(3, 6, kv_heads=2)]
        check(compiled, [*inputs, torch.randn(3, 6)], "cpu", **options)
    assert counter.frame_count == 1
    torch.compiler.reset()


def test_compiled_dropout_causal_bias_sinks_and_captured_tensors():
    q, k, _ = qkv(4, 6)
    sinks, slope = inputs = [t.requires_grad_() for t in torch.randn(2, 4)]
    v, bias = torch.eye(6), causal_lower_right(4, 6)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def weights(sinks, slope):
        return flash_attention(q, k, v, bias, 0.5, sinks=sinks, score_mod=through_a_table(slope))

    actual = weights(sinks, slope)
    options = {
        "sinks": sinks,
        "score_mod": through_a_table(slope),
        "attn_mask": torch.ones(4, 6).tril(2) > 0,
    }
    expected, _ = oracle(q, k, v, dropout_factors=2 * (actual != 0), **options)
    assert_matches(with_gradients([actual], inputs), with_gradients([expected], inputs))


def test_score_mod_is_exported():
    options = {"is_causal": True, "score_mod": lambda s, i, j: s + (i - j) / 4}

    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return attention(q, k, v, **options)

    exported = torch.export.export(Layer(), tuple(qkv(5, 7))).module()
    inputs = qkv(5, 7)
    assert_matches(exported(*inputs), oracle(*inputs, **options))
