"""Checks flex_attention against the dense formula, and makes random mods for it."""

import math
import random
import warnings

import torch
from torch.nn.attention.flex_attention import create_block_mask

from torch_ascend_ops import SlowPathWarning, flex_attention

from .problems import assert_within_bounds, results


def kernel_dtype(backend):
    """One in which the backend's kernels take a call."""
    return torch.bfloat16 if backend in ("sim", "npu") else torch.float32


def multiplies_bfloat16(isa):
    return isa in ("avx512_bf16", "neon_bf16", "amx")


def dense_variant(query, key, value, score_mod=None, mask_mod=None):
    """(out, lse), with the products rounded to the inputs' type. Hidden scores reach no mod."""
    wide = torch.promote_types(query.dtype, torch.float32)
    key, value = (t.repeat_interleave(query.size(1) // t.size(1), 1) for t in (key, value))
    scores = (query @ key.mT * query.size(3) ** -0.5).to(wide)
    places = torch.meshgrid([torch.arange(n) for n in scores.shape], indexing="ij")
    visible = torch.ones_like(scores, dtype=torch.bool)
    if mask_mod is not None:
        visible = visible & mask_mod(*places)
    shown = scores[visible]
    if score_mod is not None:
        shown = score_mod(shown, *(place[visible] for place in places)).to(wide)
    scores = torch.full_like(scores, -math.inf).index_put((visible,), shown)
    blind = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(blind, 0)
    out = scores.softmax(-1).masked_fill(blind, 0).to(value.dtype) @ value
    return out, scores.logsumexp(-1).masked_fill(blind[..., 0], -math.inf)


def check_variant(
    make_mods,
    captured=None,
    *,
    device="cpu",
    dtype=torch.float32,
    shape=(2, 4, 2, 37, 45),
    width=16,
    block_size=16,
    gradients=True,
    slow=False,
    run=flex_attention,
):
    """`make_mods(**captured)` gives (score_mod, mask_mod), which must also work on whole grids.

    `shape` is (batch, heads, key heads, queries, keys). Captured floats get gradients.
    Unless `slow`, leaving the kernels is an error. The bounds are those of `check_problem`.
    """
    batch, heads, key_heads, queries, keys = shape
    sizes = {"query": (heads, queries), "key": (key_heads, keys), "value": (key_heads, keys)}
    inputs = {name: torch.randn(batch, *size, width).to(dtype) for name, size in sizes.items()}
    captured = captured or {}
    inputs |= captured

    def ours(given):
        given = {name: tensor.to(device) for name, tensor in given.items()}
        score_mod, mask_mod = make_mods(**{name: given[name] for name in captured})
        blocks = mask_mod and create_block_mask(
            mask_mod, batch, heads, queries, keys, device, block_size
        )
        qkv = [given[name] for name in sizes]
        return run(*qkv, score_mod, blocks, enable_gqa=True, return_lse=True)

    def dense(given):
        mods = make_mods(**{name: given[name] for name in captured})
        return dense_variant(*(given[name] for name in sizes), *mods)

    names = list(inputs) if gradients else []
    with warnings.catch_warnings():
        if not slow:
            warnings.simplefilter("error", SlowPathWarning)
        actual = results(ours, inputs, names)
    doubles = {name: t.double() if t.is_floating_point() else t for name, t in inputs.items()}
    plain = results(dense, inputs, names) if dtype.itemsize == 2 else {}
    assert_within_bounds(actual, results(dense, doubles, names), plain, dtype, f"shape {shape}")


def random_variant(seed, shape):
    """(make_mods, captured) for `check_variant`: a few random operations on every kind of input."""
    torch.manual_seed(seed)
    batch, heads, _, queries, keys = shape
    captured = {
        "by_head": torch.randn(heads),
        "by_query": torch.randn(batch, heads, queries),
        "by_key": torch.randn(batch, keys),
        "by_diagonal": torch.randn(heads, queries + keys),
        "by_both": torch.randn(heads, queries, keys),
        "labels": torch.randint(-3, 4, (max(queries, keys),)),
        "table": torch.randint(-2, 3, (7, 5)),
    }

    def make_mods(by_head, by_query, by_key, by_diagonal, by_both, labels, table):
        def expressions(draw, b, h, q, kv, score=None):
            def pick(depth, leaves, steps):
                return draw.choice(steps if depth else leaves)()

            def integer(depth):
                leaves = [lambda: q, lambda: kv, lambda: q - kv, lambda: q + kv + h]
                leaves += [lambda: labels[q] - labels[kv], lambda: table[q % 7, kv // 3 % 5]]
                x = lambda: integer(depth - 1)  # noqa: E731
                steps = [lambda: x() + x(), lambda: x() - x(), lambda: x().abs(), lambda: x() * 3]
                steps += [lambda: x() // draw.choice((3, 8, -5)), lambda: x() % draw.choice((4, 7))]
                steps += [
                    lambda: torch.maximum(x(), x()),
                    lambda: x() ^ x(),
                    lambda: table[x() % 7, 1],
                ]
                return pick(depth, leaves, steps)

            def truth(depth):
                leaves = [lambda: integer(1) <= integer(0), lambda: integer(1) % 3 != 0]
                leaves += [lambda: labels[q] != labels[kv], lambda: by_both[h, q, kv] > -0.5]
                x = lambda: truth(depth - 1)  # noqa: E731
                return pick(
                    depth, leaves, [lambda: x() & x(), lambda: x() | ~x(), lambda: x() ^ x()]
                )

            def real(depth):
                leaves = [
                    lambda: score,
                    lambda: score,
                    lambda: by_head[h] * score,
                    lambda: by_key[b, kv],
                ]
                leaves += [lambda: by_query[b, h, q], lambda: by_diagonal[h, q - kv]]
                leaves += [lambda: by_both[h, q, kv], lambda: integer(1) % 5 / 4]
                x = lambda: real(depth - 1)  # noqa: E731
                steps = [lambda: x() + x(), lambda: x() * x() / 2, lambda: 0.5 - x()]
                steps += [lambda: x() / (1 + x() ** 2), lambda: x().tanh(), lambda: x().sigmoid()]
                steps += [lambda: (x() ** 2 + 1).log(), lambda: (x() ** 2 + 0.5).sqrt()]
                steps += [lambda: (-(x() ** 2)).exp(), lambda: torch.where(truth(0), x(), x())]
                return pick(depth, leaves, steps)

            return truth(draw.randint(0, 1)) if score is None else score + real(draw.randint(1, 2))

        def score_mod(score, *indices):
            return expressions(random.Random(seed), *indices, score)

        def mask_mod(b, h, q, kv):
            return expressions(random.Random(-seed - 1), b, h, q, kv) & (kv <= q + keys // 2)

        return (None if seed % 5 == 4 else score_mod), (None if seed % 5 == 0 else mask_mod)

    return make_mods, captured
