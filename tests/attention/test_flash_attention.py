"""flash_attention against float64 and scaled_dot_product_attention."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from torch_ascend_ops import SlowPathWarning, flash_attention, merge_attention

from .oracle import assert_agrees, assert_matches, check, oracle, qkv, with_gradients

with_lse = functools.partial(flash_attention, return_lse=True)


def distance_penalty(scores, q_pos, kv_pos):
    return scores * (1 + 0.01 * q_pos) - 0.1 * (q_pos - kv_pos).abs()


@pytest.mark.usefixtures("small_tiles")
@given(data=st.data())
def test_any_mix_of_options(device, backend, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 99)))
    q_len, kv_len = draw(st.integers(0, 11)), draw(st.integers(0, 17))
    score_mod = draw(st.sampled_from([None, distance_penalty]))
    dtypes = [torch.bfloat16, torch.float16, *[torch.float32] * 2 * (backend not in ("sim", "npu"))]
    inputs = qkv(q_len, kv_len, 4, draw(st.sampled_from([1, 2, 4])), draw(st.sampled_from(dtypes)))
    if draw(st.booleans()):
        inputs = [t.transpose(1, 2).contiguous().transpose(1, 2) for t in inputs]
    if kind := draw(st.sampled_from([None, "boolean", "additive"])):
        shape = [draw(st.sampled_from([n, 1])) for n in (2, 4, q_len, kv_len)]
        shape = shape[draw(st.integers(0, 4)) :]
        visible = torch.rand(shape) > 0.3
        # Summed over the keys, a gradient cancels, and leaves what rounding `out` has cost.
        cancels = inputs[0].itemsize == 2 and shape[-1:] != [kv_len]
        additive = kind == "additive" and not cancels
        inputs.append(torch.randn(shape) + visible.log() if additive else visible)
    is_causal, side = draw(st.booleans()), st.none() | st.integers(0, 9)
    windows = st.none() | st.tuples(side, side)
    check(
        flash_attention,
        inputs,
        device,
        enable_gqa=True,
        is_causal=is_causal,
        scale=draw(st.sampled_from([None, 0.5, -0.25, 0.0])),
        q_offset=draw(st.integers(-6, 12)),
        window=draw(windows | st.integers(1, 9) if is_causal else windows),
        softcap=draw(st.sampled_from([None, 1.5])),
        score_mod=score_mod,
    )


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.backends("reference")
@pytest.mark.parametrize("window", [None, 1, 6, 7])
def test_every_way_a_diagonal_crosses_a_tile(device, window):
    inputs = [t[:1, :1] for t in qkv()]
    for q_offset in range(-12, 15):
        check(flash_attention, inputs, device, is_causal=True, q_offset=q_offset, window=window)


@pytest.mark.slow_path
@pytest.mark.backends("reference", "cpu", "npu")
@pytest.mark.parametrize("options", [{}, {"is_causal": True, "q_offset": 700, "window": 900}])
def test_tiles_of_full_size(device, options):
    check(flash_attention, qkv(300, 1100, 4, 2), device, enable_gqa=True, **options)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(
    ("q", "k", "v", "enable_gqa"),
    [
        ((), (), (), False),
        ((3,), (3,), (3,), False),
        ((2, 3, 2), (2, 3, 2), (2, 3, 2), False),
        ((2, 3), (1, 3), (1, 3), False),
        ((1, 3), (2, 3), (2, 3), False),
        ((2, 3), (2, 1), (2, 1), False),
        ((2, 1), (2, 3), (1, 1), False),
        ((2, 3), (), (3,), False),
        ((), (2, 3), (2, 3), False),
        ((1, 3), (1, 3), (2, 3), False),
        ((6,), (2,), (2,), True),
        ((2, 6), (1, 2), (2, 3), True),
        ((2, 1, 4), (1, 3, 2), (1, 3, 2), True),
    ],
)
def test_ranks_and_broadcasts_of_sdpa(q, k, v, enable_gqa):
    shapes = (*q, 7, 4), (*k, 9, 4), (*v, 9, 3)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    arguments = None, 0.0, True
    actual = flash_attention(*inputs, *arguments, enable_gqa=enable_gqa)
    expected = F.scaled_dot_product_attention(*inputs, *arguments, enable_gqa=enable_gqa)
    assert_matches(with_gradients([actual], inputs), with_gradients([expected], inputs))


@pytest.mark.parametrize("axis", range(6))
def test_empty_axes(device, axis):
    b, h, q_len, kv_len, width, v_width = (0 if i == axis else 3 for i in range(6))
    shapes = (b, h, q_len, width), (b, h, kv_len, width), (b, h, kv_len, v_width)
    check(flash_attention, [torch.randn(s) for s in shapes], device, is_causal=True, scale=1.0)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("lengths", [(5, 13), (13, 5)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_causal_bias(lengths, is_causal):
    inputs = qkv(*lengths)
    for bias, diagonal in ((causal_upper_left, 0), (causal_lower_right, lengths[1] - lengths[0])):
        mask = torch.ones(lengths, dtype=torch.bool).tril(diagonal)
        actual = flash_attention(*inputs, bias(*lengths), is_causal=is_causal, return_lse=True)
        assert_matches(actual, oracle(*inputs, mask, is_causal))


@pytest.mark.usefixtures("small_tiles")
def test_sinks_join_the_denominator_even_of_blind_rows(device, dtype):
    inputs = *qkv(kv_heads=2, dtype=dtype), torch.tensor([0.5, -math.inf, 30.0, -2.0])

    def run(attention, device="cpu"):
        q, k, v, sinks = leaves = [t.detach().to(device).requires_grad_() for t in inputs]
        options = {"is_causal": True, "q_offset": -5, "enable_gqa": True, "sinks": sinks}
        return with_gradients(attention(q, k, v, **options), leaves)

    assert_agrees(run(with_lse, device), dtype, run)


def test_parts_merge_into_the_whole(device, dtype):
    def in_two_parts(q, k, v, is_causal, return_lse):
        options = {"is_causal": is_causal, "return_lse": return_lse}
        first = flash_attention(q, k[..., :6, :], v[..., :6, :], **options)
        second = flash_attention(q, k[..., 6:, :], v[..., 6:, :], q_offset=-6, **options)
        return merge_attention(*first, *second)

    check(in_two_parts, qkv(dtype=dtype), device, is_causal=True)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("by", ["a mask", "a mod"])
def test_a_row_masked_with_the_lowest_float_is_uniform_in_the_backward_too(device, dtype, by):
    (q, k, v), lowest = qkv(8, 16, dtype=dtype, device=device), torch.finfo(torch.float32).min
    options = {"attn_mask": torch.full((8, 16), lowest, device=device)}
    if by == "a mod":
        options = {"score_mod": lambda s, i, j: s + lowest}
    flash_attention(q, k, v.requires_grad_(), **options).sum().backward()
    assert_matches([v.grad], [torch.full(v.shape, 8 / 16)])


@pytest.mark.parametrize("queries", [2, 40])
def test_huge_logits(device, dtype, queries):
    q, k, v = (t.to(dtype) for t in torch.randn(3, 1, 2, 40, 64))
    q, k = q[:, :, :queries] * 2048, k * 2048  # Each row picks one key.
    out = flash_attention(q.to(device), k.to(device), leaf := v.to(device).requires_grad_())
    picks = F.one_hot((q.double() @ k.double().mT).argmax(3), 40).sum(2)
    assert_matches(torch.autograd.grad(out.sum(), leaf), [picks[..., None].expand(v.shape)])


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (2, 0, 1, 3), (1, 0, 2, 3), (0, 1, 2, 3)])
@pytest.mark.parametrize("score_mod", [None, distance_penalty])
def test_results_lie_as_the_inputs_do(device, dtype, order, score_mod):
    """The first is a model's [B, S, H, E], and the second nn.MultiheadAttention's [S, B, H, E]."""
    back = [order.index(axis) for axis in range(4)]
    inputs = [t.permute(order).contiguous().permute(back) for t in qkv(dtype=dtype)]
    check(flash_attention, inputs, device, score_mod=score_mod)
    inputs = [
        t.to(device).permute(order).contiguous().permute(back).requires_grad_() for t in inputs
    ]
    out = flash_attention(*inputs, score_mod=score_mod)
    for result in (out, *torch.autograd.grad(out.sum(), inputs)):
        assert result.permute(order).is_contiguous()


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("garbage", [math.nan, math.inf])
def test_hidden_keys_may_hold_anything(device, dtype, garbage):
    def with_garbage(q, k, v, mask, **options):
        k = k.clone()
        k[..., (2, 11, 12), :] = garbage
        return flash_attention(q, k, v, mask, **options)

    check(with_garbage, [*qkv(dtype=dtype), torch.arange(13) != 2], device, is_causal=True)


def test_a_window_may_be_a_tensor():
    inputs = qkv()
    assert_matches(with_lse(*inputs, window=torch.tensor([2, 1])), oracle(*inputs, window=(2, 1)))


@pytest.mark.usefixtures("small_tiles")
def test_a_nan_key_spoils_exactly_the_rows_that_see_it(device, dtype):
    q, k, v = qkv(dtype=dtype, device=device)
    k[..., 5, 0] = math.nan
    out = flash_attention(q, k, v, is_causal=True, window=3)
    assert out.isnan().any(-1).tolist() == [[[5 <= i <= 7 for i in range(11)]] * 4] * 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_inputs_are_computed_in_float32(device, dtype):
    # Each score is past float16's range, and so is the sum of the weighted values.
    q = torch.full((1, 8), 200.0, dtype=dtype, device=device)
    v = torch.full((3000, 2), 1000.0, dtype=dtype, device=device)
    out, lse = flash_attention(q, q.expand(3000, 8), v, scale=1.0, return_lse=True)
    assert (out.dtype, lse.dtype) == (dtype, torch.float32)
    assert out.tolist() == [[1000, 1000]]


@pytest.mark.usefixtures("small_tiles")
def test_autocast_rounds_inputs_and_output_only(device):
    inputs = [t.bfloat16().float().requires_grad_() for t in qkv(device=device)]
    low = [t.detach().bfloat16().requires_grad_() for t in inputs]
    expected = with_gradients([flash_attention(*low)], low)
    with torch.autocast(device.type, torch.bfloat16):
        actual = with_gradients([flash_attention(*inputs)], inputs)
    assert actual[0].dtype == torch.bfloat16
    assert all(torch.equal(a.float(), e.float()) for a, e in zip(actual, expected, strict=True))


@pytest.mark.usefixtures("small_tiles")
def test_dropout_uses_one_mask_both_ways(device, dtype):
    q, k, v = inputs = [t.requires_grad_() for t in qkv(dtype=dtype, device=device)]
    torch.manual_seed(1)
    with torch.no_grad():  # With the identity as values, the output is the weights.
        kept = flash_attention(q, k, torch.eye(13).to(v), dropout_p=0.25) != 0
    assert abs(kept.float().mean() - 0.75) < 4 * math.sqrt(0.25 * 0.75 / kept.numel())
    assert not torch.equal(kept[..., :4, :6], kept[..., 4:8, :6])

    def expected(attention):
        leaves = [t.detach().cpu().requires_grad_() for t in inputs]
        return with_gradients(
            attention(*leaves, dropout_factors=kept.cpu().double() / 0.75), leaves
        )

    torch.manual_seed(1)
    actual = with_lse(q, k, v, dropout_p=0.25)
    assert not torch.equal(actual[0], flash_attention(q, k, v, dropout_p=0.25))
    assert_agrees(with_gradients(actual, inputs), dtype, expected)
    assert not flash_attention(q, k, v, dropout_p=1.0).any()


def test_the_loop_skips_hidden_tiles():
    def flops(**options):
        q = torch.empty(8, 8192, 64, device="meta", requires_grad=True)
        with FlopCounterMode(display=False) as counter:
            flash_attention(q, q, q, score_mod=lambda s, i, j: s.sin(), **options).sum().backward()
        return counter.get_total_flops()

    assert flops(is_causal=True) < 0.6 * flops()
    assert flops(is_causal=True, window=256) < 0.17 * flops()


@pytest.mark.usefixtures("small_tiles")
def test_the_loop_skips_tiles_that_a_boolean_mask_hides():
    seen, mask = [], (torch.arange(13) >= 6) & (torch.arange(13) < 9)
    with pytest.warns(SlowPathWarning):
        flash_attention(*qkv(), mask, score_mod=lambda s, i, j: seen.append(int(j[0, 0])) or s)
    assert set(seen) == {6}


def test_the_loops_memory_is_linear_and_the_host_never_waits():
    class Watch(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                self.largest = max(self.largest, result.numel())
            return result

    # Reading a meta tensor's value raises, so this also proves that the loops read none.
    q = torch.empty(8, 16384, 64, device="meta", requires_grad=True)
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with Watch() as watch, hooks:
        flash_attention(
            q, q, q, None, 0.1, True, score_mod=lambda s, i, j: s.sin()
        ).sum().backward()
    assert sum({id(t): t.numel() for t in saved}.values()) < 5 * q.numel()
    assert watch.largest <= 1 << 25


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": None}, TypeError, "query must be a Tensor, got NoneType"),
        ({"query": torch.ones(8)}, ValueError, r"query must be \[..., tokens, width\]"),
        ({"key": torch.ones(2, 4, 13, 8).long()}, TypeError, "key must be float32.*int64"),
        ({"key": torch.ones(2, 4, 13, 8).half()}, TypeError, "one dtype.*float16"),
        ({"key": torch.ones(2, 4, 13, 8, device="meta")}, ValueError, "key must be on query's"),
        ({"key": torch.ones(2, 4, 13, 7)}, ValueError, "one width"),
        ({"key": torch.ones(2, 4, 12, 8)}, ValueError, "one length"),
        ({"key": torch.ones(3, 4, 13, 8)}, ValueError, "batch axes must broadcast"),
        ({"key": torch.ones(2, 2, 13, 8)}, ValueError, "without enable_gqa"),
        ({"key": torch.ones(2, 3, 13, 8), "enable_gqa": True}, ValueError, "must divide"),
        ({"attn_mask": torch.ones(11, 13).int()}, TypeError, "attn_mask must be bool"),
        ({"attn_mask": torch.ones(11, 14)}, ValueError, r"attn_mask must broadcast.*\[11, 14\]"),
        ({"attn_mask": torch.ones(1, 1, 1, 1, 1)}, ValueError, "attn_mask must broadcast"),
        ({"attn_mask": causal_lower_right(3, 4)}, ValueError, "CausalBias for 11 queries"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p must be from 0 to 1, got 1.5"),
        ({"scale": torch.ones((), requires_grad=True)}, TypeError, "scale must be a number"),
        ({"scale": math.nan}, ValueError, "scale must be finite"),
        ({"q_offset": 1.5}, TypeError, "q_offset must be an int"),
        ({"window": 4}, ValueError, "window needs is_causal"),
        ({"window": 0, "is_causal": True}, ValueError, "window must be at least 1, got 0"),
        ({"window": (4, -1)}, ValueError, r"each at least 0 or None, got \(4, -1\)"),
        ({"window": (1, 2, 3)}, ValueError, r"window must be \(left, right\)"),
        ({"score_mod": lambda s, b, h, q, k: s}, TypeError, "call torch_ascend_ops.flex_attention"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"sinks": torch.ones(2)}, ValueError, r"sinks must have shape \[4\]"),
        ({"score_mod": 3}, TypeError, "score_mod must be callable"),
        ({"score_mod": lambda s, q, k: q >= k}, TypeError, "must return a float tensor"),
        ({"score_mod": lambda s, q, k: q / 2}, ValueError, "must return the shape"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        flash_attention(**dict(zip(("query", "key", "value"), qkv(), strict=True)) | change)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.slow_path
def test_a_score_mod_that_reads_its_scores_gets_real_ones(device):
    q, k, v = qkv(device=device)
    kept = []

    def keep(scores, q_pos, kv_pos):
        assert scores.isfinite().all()
        kept.append((scores, q_pos, kv_pos))
        return scores

    flash_attention(q, k, v, scale=1.0, score_mod=keep)
    assert len(kept) > 1
    for scores, q_pos, kv_pos in kept:
        torch.testing.assert_close(scores, (q @ k.mT)[..., q_pos, kv_pos])
