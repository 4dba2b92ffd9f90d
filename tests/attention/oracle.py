"""Attention by its definition: float64, the whole score matrix, and nothing of the package."""

import functools
import math

import torch

from .problems import assert_within_bounds


def qkv(q_len=11, kv_len=13, heads=4, kv_heads=4, dtype=torch.float32, device="cpu"):
    shapes = (2, heads, q_len, 8), (2, kv_heads, kv_len, 8), (2, kv_heads, kv_len, 5)
    return [torch.randn(shape).to(device, dtype) for shape in shapes]


def oracle(
    query,
    key,
    value,
    attn_mask=None,
    is_causal=False,
    scale=None,
    enable_gqa=False,
    q_offset=0,
    window=None,
    softcap=None,
    sinks=None,
    score_mod=None,
    dropout_factors=1.0,
    plain=False,
):
    """(out, lse). With `plain`, the two products keep the inputs' type, as in a model's code."""
    if not plain:
        query, key, value = query.double(), key.double(), value.double()
    if enable_gqa:
        key, value = (t.repeat_interleave(query.size(-3) // t.size(-3), -3) for t in (key, value))
    scores = query @ key.mT * (query.size(-1) ** -0.5 if scale is None else scale)
    scores = scores.double()
    q_pos = torch.arange(query.size(-2), device=query.device)[:, None] + q_offset
    kv_pos = torch.arange(key.size(-2), device=query.device)[None, :]
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if score_mod is not None:
        scores = score_mod(scores, q_pos, kv_pos).double()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.masked_fill(~attn_mask, -math.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    if is_causal:
        scores = scores.masked_fill(kv_pos > q_pos, -math.inf)
    if isinstance(window, tuple):
        left, right = (math.inf if side is None else side for side in window)
        scores = scores.masked_fill((kv_pos < q_pos - left) | (kv_pos > q_pos + right), -math.inf)
    elif window is not None:
        scores = scores.masked_fill(kv_pos <= q_pos - window, -math.inf)

    sink = scores.new_full((), -math.inf) if sinks is None else sinks.double()[:, None, None]
    logits = torch.cat([scores, sink.expand(*scores.shape[:-1], 1)], -1)
    blind = (logits == -math.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(blind, 0)
    weights = logits.softmax(-1).masked_fill(blind, 0)[..., :-1]
    lse = logits.logsumexp(-1).masked_fill(blind[..., 0], -math.inf)
    return (weights * dropout_factors).to(value.dtype) @ value, lse


def with_gradients(outputs, inputs, retain_graph=False):
    """The outputs, then the inputs' gradients for fixed, uneven output gradients."""
    # Eighths are exact in every dtype, so both sides of a comparison get the same values.
    cotangents = [((torch.arange(t.numel()) * 7 % 17 - 8) / 8).view(t.shape).to(t) for t in outputs]
    grads = torch.autograd.grad(outputs, inputs, cotangents, retain_graph, materialize_grads=True)
    return [*outputs, *grads]


def assert_matches(actual, expected):
    """Float32 arithmetic, and then one rounding to each result's own dtype."""
    for index, (a, e) in enumerate(zip(actual, expected, strict=True)):
        torch.testing.assert_close(
            a.detach().cpu().double(),
            e.detach().cpu().double(),
            rtol=max(torch.finfo(a.dtype).eps / 2, 1e-5),
            atol=1e-5,
            msg=lambda text, index=index: f"result {index}: {text}",
        )


def assert_agrees(actual, dtype, compute):
    """`compute(attention)` gives the expected values, from an oracle for inputs of `dtype`.

    In 16 bits the bounds are those of `check_problem`, where the first result counts as `out`.
    """
    exact = compute(oracle)
    if dtype.itemsize > 2:
        return assert_matches(actual, exact)

    def named(results):
        names = ["out", *range(1, len(results))]
        return {name: t.detach().cpu().double() for name, t in zip(names, results, strict=True)}

    plain = compute(functools.partial(oracle, plain=True))
    assert_within_bounds(named(actual), named(exact), named(plain), dtype, "")


def check(attention, inputs, device, **options):
    """Compares `attention(*inputs, **options)` with the oracle in values and gradients."""

    def run(function, tensors):
        leaves = [t.detach().requires_grad_(t.is_floating_point()) for t in tensors]
        return with_gradients(function(*leaves, **options), [t for t in leaves if t.requires_grad])

    doubles = [t.double() if t.is_floating_point() else t for t in inputs]
    actual = run(functools.partial(attention, return_lse=True), [t.to(device) for t in inputs])
    assert_agrees(actual, inputs[0].dtype, lambda f: run(f, doubles if f is oracle else inputs))
