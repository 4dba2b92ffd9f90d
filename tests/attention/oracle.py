"""Attention by its definition: float64, the whole score matrix, and nothing of the package."""

import math

import torch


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
):
    """(out, lse)."""
    query, key, value = query.double(), key.double(), value.double()
    if enable_gqa:
        key, value = (t.repeat_interleave(query.size(-3) // t.size(-3), -3) for t in (key, value))
    scores = query @ key.mT * (query.size(-1) ** -0.5 if scale is None else scale)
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
    return (weights * dropout_factors) @ value, lse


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


def check(attention, inputs, device, **options):
    """Compares `attention(*inputs, **options)` with the oracle in values and gradients."""
    ours = [t.detach().to(device).requires_grad_(t.is_floating_point()) for t in inputs]
    exact = [t.detach().double().requires_grad_() if t.is_floating_point() else t for t in inputs]
    actual = attention(*ours, **options, return_lse=True)
    assert_matches(
        with_gradients(actual, [t for t in ours if t.requires_grad]),
        with_gradients(oracle(*exact, **options), [t for t in exact if t.requires_grad]),
    )
