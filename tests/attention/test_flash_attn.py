"""The flash_attn module, against its functions' documented meanings in float64."""

import functools
import math
import random

import pytest
import torch

from torch_ascend_ops import flash_attn as fa

from . import oracle as definition
from .oracle import assert_agrees, assert_matches, oracle

# Both sides of a comparison share the views that unpack their inputs.
with_gradients = functools.partial(definition.with_gradients, retain_graph=True)

SHARED = [
    {},
    {"causal": True, "softmax_scale": 0.3},
    {"window_size": (2, 1), "softcap": 1.5},
    {"causal": True, "window_size": (3, 5), "alibi_slopes": (4,), "sinks": (4,)},
    {"window_size": (-1, 2), "alibi_slopes": (3, 4)},
]


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def drawn(options, device):
    """With a tensor in place of each shape."""
    tensors = {n: torch.rand(options[n]) for n in ("alibi_slopes", "sinks") if n in options}
    return options | {name: tensor.to(device) for name, tensor in tensors.items()}


def one_sequence(n, q, k, v, causal=False, window_size=(-1, -1), alibi_slopes=None, **rest):
    """Sequence n's (out, lse), from tensors [tokens, heads, width]."""

    def alibi(scores, q_pos, kv_pos):
        slopes = alibi_slopes if alibi_slopes.dim() == 1 else alibi_slopes[n]
        return scores - slopes[:, None, None] * (q_pos - kv_pos).abs()

    out, lse = rest.get("attention", oracle)(
        *(t.transpose(0, 1) for t in (q, k, v)),
        is_causal=causal,
        scale=rest.get("softmax_scale"),
        enable_gqa=True,
        q_offset=len(k) - len(q),
        window=tuple(None if side == -1 else side for side in window_size),
        softcap=rest.get("softcap"),
        sinks=rest.get("sinks"),
        score_mod=None if alibi_slopes is None else alibi,
    )
    return out.transpose(0, 1), lse


def sequences(qs, ks, vs, **options):
    each = [one_sequence(n, *qkv, **options) for n, qkv in enumerate(zip(qs, ks, vs, strict=True))]
    return zip(*each, strict=True)


def randn(*shape, device, dtype):
    return torch.randn(shape).to(device, dtype).requires_grad_()


@pytest.mark.parametrize("options", SHARED)
def test_dense_forms(device, dtype, options):
    options = drawn(options, device) | {"return_attn_probs": True}
    qkv, kv = (
        randn(3, 7, 3, 4, 8, device=device, dtype=dtype),
        randn(3, 5, 2, 2, 8, device=device, dtype=dtype),
    )
    q = qkv[:, :, 0]
    for (*actual, probabilities), keys in (
        (fa.flash_attn_func(q, *kv.unbind(2), **options), kv),
        (fa.flash_attn_kvpacked_func(q, kv, **options), kv),
        (fa.flash_attn_qkvpacked_func(qkv, **options), qkv[:, :, 1:]),
    ):
        assert probabilities is None
        assert actual[0].is_contiguous()

        def expected(attention, keys=keys):
            each = sequences(q, *keys.unbind(2), attention=attention, **options)
            return with_gradients([*map(torch.stack, each)], [qkv, kv])

        assert_agrees(with_gradients(actual, [qkv, kv]), dtype, expected)


@pytest.mark.parametrize("options", SHARED)
def test_varlen_forms(device, dtype, options):
    options = drawn(options, device) | {"return_attn_probs": True}
    qkv, pages = (
        randn(9, 3, 4, 8, device=device, dtype=dtype),
        randn(6, 3, 2, 2, 8, device=device, dtype=dtype),
    )
    q, cu_q, cu_k = qkv[:, 0], ints([0, 4, 4, 9], device), ints([0, 7, 9, 11], device)
    table = ints([[4, 1, 0], [2, -7, 99], [4, 99, 99]], device)
    keys = [pages[[4, 1, 0]].flatten(0, 1)[:7], pages[2, :2], pages[4, :2]]
    kv, bounds = torch.cat(keys), (cu_q, cu_k, 5, 7)
    for (*actual, _), parts in (
        (fa.flash_attn_varlen_func(q, *kv.unbind(1), *bounds, **options), keys),
        (
            fa.flash_attn_varlen_func(q, *pages.unbind(2), *bounds, block_table=table, **options),
            keys,
        ),
        (fa.flash_attn_varlen_kvpacked_func(q, kv, *bounds, **options), keys),
        (fa.flash_attn_varlen_qkvpacked_func(qkv, cu_q, 5, **options), qkv[:, 1:].split([4, 0, 5])),
    ):
        assert actual[0].is_contiguous()

        def expected(attention, parts=parts):
            ks, vs = ([part[:, i] for part in parts] for i in (0, 1))
            outs, lses = sequences(q.split([4, 0, 5]), ks, vs, attention=attention, **options)
            return with_gradients([torch.cat(outs), torch.cat(lses, 1)], [qkv, pages])

        assert_agrees(with_gradients(actual, [qkv, pages]), dtype, expected)


def turned(x, angles, interleaved):
    """Rotary embedding as a product of complex numbers. x is [tokens, heads, width]."""
    x, pairs = x.double().clone(), torch.arange(angles.size(1))
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    z = torch.complex(x[..., real], x[..., imaginary]) * (1j * angles.double()).exp()[:, None]
    x[..., real], x[..., imaginary] = z.real, z.imag
    return x


@pytest.mark.parametrize("seed", range(20))
def test_a_cache_in_any_form(device, dtype, seed):
    draw, options = random.Random(seed), drawn(SHARED[seed % 5], "cpu")
    form, new = ("plain", "indexed", "padded", "paged")[seed % 4], draw.choice((0, 1, 3))
    q, (k, v) = torch.randn(3, new or 2, 4, 8), torch.randn(2, 3, new, 2, 8)
    lengths, begins, table = [5, 0, 9], [0, 0, 0], torch.arange(3)[:, None]
    caches, given = torch.randn(2, 4, 12, 2, 8), {"cache_seqlens": ints(lengths)}
    if form == "plain" and draw.random() < 0.5:
        lengths, given = [5, 5, 5], {"cache_seqlens": 5}
    elif form == "paged":
        caches, table = torch.randn(2, 9, 4, 2, 8), torch.randperm(9).view(3, 3)
        given["block_table"] = table.int()
    elif form != "plain":
        table = torch.tensor([[3], [0], [2]])
        given["cache_batch_idx"] = table[:, 0].int()
    if form == "padded":
        begins = [2, 0, 9]
        given["cache_leftpad"] = ints(begins)
    q, k, v, caches = (tensor.to(dtype) for tensor in (q, k, v, caches))
    angles, interleaved = torch.rand(12, draw.choice((2, 4))) * 6, draw.random() < 0.5
    if new:
        given |= {"k": k, "v": v}
    if rotary := new and draw.random() < 0.7:
        given |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}

    after, qs, ks, vs = caches.double(), [], [], []
    for n, (begin, end) in enumerate(zip(begins, lengths, strict=True)):
        slots, size = torch.arange(end + new), caches.size(2)
        entries, places, query, key = table[n, slots // size], slots % size, q[n], k[n]
        if rotary:
            banded = "causal" in options or "window_size" in options
            key = turned(key, angles[end : end + new], interleaved)
            query = turned(query, angles[end : end + (new if banded else 1)], interleaved)
        after[:, entries[end:], places[end:]] = torch.stack([key.double(), v[n].double()])
        qs.append(query)
        ks.append(after[0, entries, places][begin:])
        vs.append(after[1, entries, places][begin:])

    def expected(attention):
        inputs = [x if attention is oracle else [t.to(dtype) for t in x] for x in (qs, ks, vs)]
        return [*map(torch.stack, sequences(*inputs, attention=attention, **options))]

    moved = {n: t.to(device) if torch.is_tensor(t) else t for n, t in (given | options).items()}
    caches = caches.to(device)
    actual = fa.flash_attn_with_kvcache(
        q.to(device), *caches, **moved, rotary_interleaved=interleaved, return_softmax_lse=True
    )
    assert_agrees(actual, dtype, expected)
    assert_matches([caches], [after])


def test_inputs_that_broke_other_kernels(device, dtype):
    """With q = k = 0 the output is the mean of the visible values."""

    def tokens(values):
        return torch.tensor(values, dtype=dtype, device=device).view(1, -1, 1, 1).repeat(1, 1, 1, 8)

    def firsts(tensor):
        return tensor[..., 0].flatten().tolist()

    cache = tokens([5, math.nan, math.nan, math.nan])
    assert firsts(fa.flash_attn_with_kvcache(tokens([0]), cache * 0, cache, cache_seqlens=1)) == [5]
    v = tokens(range(20))
    assert firsts(fa.flash_attn_with_kvcache(tokens([0]), v * 0, v, window_size=(4, 0))) == [17]
    v = tokens([1, 3])
    assert firsts(fa.flash_attn_func(tokens([0] * 4), v * 0, v, causal=True)) == [0, 0, 1, 2]

    open_on_the_right = fa.flash_attn_func(tokens([0] * 8), v * 0, v, window_size=(-1, 2))
    assert firsts(open_on_the_right) == [2] * 8
    q, bounds = tokens([0] * 8)[0], ints([[0, 8], [0, 2]], device)
    out = fa.flash_attn_varlen_func(q, v[0] * 0, v[0], *bounds, 8, 2, window_size=(-1, 2))
    assert firsts(out) == [2] * 8
    v = tokens([1, 3, 7])
    for window in (torch.tensor([1, 0]), tuple(torch.tensor([1, 0]))):
        assert firsts(fa.flash_attn_func(v * 0, v * 0, v, window_size=window)) == [1, 2, 5]

    page = tokens(range(256))
    freed = {"block_table": ints([[-1, 0]], device), "window_size": (2, 0)}
    assert firsts(
        fa.flash_attn_with_kvcache(tokens([0]), page * 0, page, cache_seqlens=266, **freed)
    ) == [8]
    new = tokens([0]), tokens([12])
    out = fa.flash_attn_with_kvcache(new[0], page * 0, page, *new, cache_seqlens=265, **freed)
    assert firsts(out) == [9]

    v, bounds = tokens([9, 9, 1, 3])[0].requires_grad_(), ints([[0, 0, 1], [0, 2, 4]], device)
    out = fa.flash_attn_varlen_func(tokens([0, math.nan])[0], v.detach() * 0, v, *bounds, 1, 2)
    assert firsts(out) == [2, 0]
    assert firsts(torch.autograd.grad(out.sum(), v)[0]) == [0, 0, 0.5, 0.5]


def test_dropout_in_packed_sequences(device, dtype):
    q, k = (randn(24, 2, 8, device=device, dtype=dtype) for _ in range(2))
    v, bounds = torch.eye(24).to(q)[:, None].repeat(1, 2, 1), ints([0, 12, 24], device)
    weights = fa.flash_attn_varlen_func(q, k, v, bounds, bounds, 12, 12, dropout_p=0.5)
    kept = weights != 0
    assert not torch.equal(kept[:12, :, :12], kept[12:, :, 12:])

    def expected(attention):
        outs, _ = sequences(q.split(12), k.split(12), v.split(12), attention=attention)
        return with_gradients([torch.cat(outs) * kept * 2], [q, k])

    assert_agrees(with_gradients([weights], [q, k]), dtype, expected)


def test_an_inference_cache_is_not_written_outside_that_mode():
    with torch.inference_mode():
        caches = torch.zeros(2, 1, 4, 1, 8)
    new = torch.ones(1, 1, 1, 8)
    with pytest.raises(RuntimeError, match="k_cache is an inference tensor"):
        fa.flash_attn_with_kvcache(new, *caches, new, new, cache_seqlens=1)
    assert not caches.any()


@pytest.mark.backends("reference", "cpu", "sim")
def test_the_cost_of_pages_follows_the_lengths(backend, dtype):
    """A row of this table has 2^29 slots, and a gradient for each of them would take 32 GB."""
    q, pages = (
        randn(2, 1, 1, 8, device="cpu", dtype=dtype),
        randn(2, 64, 1, 8, device="cpu", dtype=dtype),
    )
    table = torch.empty(2, 1 << 23, dtype=torch.int32)
    table[:, :2] = ints([[1, 0], [1, -1]])
    out = fa.flash_attn_with_kvcache(
        q, pages, pages, cache_seqlens=ints([70, 3]), block_table=table
    )

    def expected(attention):
        keys = [pages.flip(0).flatten(0, 1)[:length] for length in (70, 3)]
        outs, _ = sequences(q, keys, keys, attention=attention)
        return with_gradients([torch.stack(outs)], [q, pages])

    assert_agrees(with_gradients([out], [q, pages]), dtype, expected)


def test_nothing_waits_for_the_device():
    """Reading a meta tensor's value would raise."""
    with torch.device("meta"):
        q, cache = torch.empty(2, 1, 4, 8), torch.empty(5, 4, 4, 8)
        table, turns = torch.empty(2, 3, dtype=torch.int32), torch.empty(12, 4)
        given = q, q, turns, turns, table[:, 0]
        out = fa.flash_attn_with_kvcache(q, cache, cache, *given, block_table=table)
    assert out.shape == q.shape


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.ones(2, 4, 8)}, ValueError, r"q must be \[batch, tokens, heads, width\]"),
        ({"q": torch.ones(2, 1, 3, 8)}, ValueError, "heads must divide"),
        ({"q": torch.ones(3, 1, 4, 8)}, ValueError, r"cache_seqlens must have shape \[3\]"),
        ({"cache_seqlens": torch.tensor([1, 2])}, TypeError, "cache_seqlens must be int32"),
        ({"cache_seqlens": ints([1, 6])}, ValueError, "must fit in the 6 places.*for sequence 1"),
        ({"cache_seqlens": -1}, ValueError, "got 0 and -1 for sequence 0"),
        ({"cache_seqlens": None}, ValueError, "k, v and cache_seqlens must be given together"),
        ({"cache_leftpad": ints([0, 3])}, ValueError, "cache_leftpad <= cache_seqlens"),
        ({"cache_batch_idx": ints([0, 2])}, ValueError, "from 0 to 1, got 2 for sequence 1"),
        ({"block_table": ints([[0], [-1]])}, ValueError, "from 0 to 1, got -1 for sequence 1"),
        (
            {"block_table": ints([[0], [1]]), "cache_batch_idx": ints([0, 1])},
            ValueError,
            "not both",
        ),
        ({"v": None}, ValueError, "must be given together"),
        ({"v": torch.ones(2, 2, 2, 8)}, ValueError, r"v must have shape \[2, 1, 2, 8\]"),
        ({"v_cache": torch.ones(8).expand(2, 6, 2, 8)}, ValueError, "written in place"),
        ({"rotary_cos": torch.ones(6, 4)}, TypeError, "rotary_sin must be a Tensor"),
        ({"rotary_cos": torch.ones(6, 5)}, ValueError, "rotary_dim at most the width"),
        (dict.fromkeys(("rotary_cos", "rotary_sin"), torch.ones(2, 4)), ValueError, "the 2 places"),
        ({"alibi_slopes": torch.ones(2)}, ValueError, r"alibi_slopes must have shape \[4\]"),
        ({"window_size": 3}, TypeError, r"window_size must be \(left, right\)"),
        ({"softmax_scale": math.inf}, ValueError, "softmax_scale must be finite"),
    ],
)
def test_a_refused_call_leaves_the_cache_alone(change, error, message):
    caches, new = torch.zeros(2, 2, 6, 2, 8), torch.ones(2, 1, 2, 8)
    arguments = {"q": torch.ones(2, 1, 4, 8), "k_cache": caches[0], "v_cache": caches[1]}
    arguments |= {"k": new, "v": new, "cache_seqlens": ints([1, 2])}
    with pytest.raises(error, match=message):
        fa.flash_attn_with_kvcache(**arguments | change)
    assert not caches.any()
