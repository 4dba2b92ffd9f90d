"""flash-attn's seven attention functions."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._attention.frontends import flash_attn as _calls

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
) -> Any:
    """Attention over a dense batch. k and v may have fewer heads than q.

    Below, query i of a sequence is at position `i + keys - queries`, and key j at j.

    Args:
        causal: a query sees no key past its position. One that sees none gives 0, and lse -inf.
        window_size: it sees `left` keys before its position and `right` after. -1 is no limit.
        softcap: if positive, scores become `softcap * tanh(scores / softcap)`.
        alibi_slopes: `[heads]` or `[batch, heads]`. A score loses the slope times the distance.
        deterministic: the backward's bits repeat on a card too.
        sinks: `[heads]`, a logit for each head that joins the denominator and lse.

    Returns:
        `out`, or with `return_attn_probs`, `(out, lse, None)`, where lse is [batch, heads, tokens].
    """
    op = "flash_attn_func"
    shared = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    options = _calls.Options(op, *shared, sinks)
    return _calls.dense(options, q, k, v, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
) -> Any:
    """`flash_attn_func` with kv as [batch, tokens, 2, heads, width]."""
    op = "flash_attn_kvpacked_func"
    shared = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    options = _calls.Options(op, *shared, sinks)
    k, v = _calls.unpack(op, "kv", kv, _calls.DENSE)
    return _calls.dense(options, q, k, v, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
) -> Any:
    """`flash_attn_func` with qkv as [batch, tokens, 3, heads, width]."""
    op = "flash_attn_qkvpacked_func"
    shared = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    options = _calls.Options(op, *shared, sinks)
    q, k, v = _calls.unpack(op, "qkv", qkv, _calls.DENSE)
    return _calls.dense(options, q, k, v, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    sinks: Tensor | None = None,
    seqused_k: Tensor | None = None,
) -> Any:
    """`flash_attn_func` over sequences that lie end to end in [tokens, heads, width].

    Args:
        cu_seqlens_q, cu_seqlens_k: int32 `[batch + 1]`, the boundaries between the sequences.
            Queries past the last one give 0.
        max_seqlen_q, max_seqlen_k: read only to tell whether a window reaches over all keys.
        block_table: int32 `[batch, blocks]`. k and v are then [pages, page size, heads, width].
        seqused_k: int32 `[batch]`, how many of its keys each sequence uses, from the first on.

    Returns:
        `out`, or with `return_attn_probs`, `(out, lse, None)`, where lse is [heads, tokens].
    """
    op = "flash_attn_varlen_func"
    shared = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    options = _calls.Options(op, *shared, sinks)
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    packing = _calls.Packing(*lengths, block_table, seqused_k)
    return _calls.varlen(options, q, k, v, packing, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
) -> Any:
    """`flash_attn_varlen_func` with kv as [tokens, 2, heads, width]."""
    op = "flash_attn_varlen_kvpacked_func"
    shared = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    options = _calls.Options(op, *shared, sinks)
    k, v = _calls.unpack(op, "kv", kv, _calls.PACKED)
    packing = _calls.Packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return _calls.varlen(options, q, k, v, packing, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
) -> Any:
    """`flash_attn_varlen_func` with qkv as [tokens, 3, heads, width]."""
    op = "flash_attn_varlen_qkvpacked_func"
    shared = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    options = _calls.Options(op, *shared, sinks)
    q, k, v = _calls.unpack(op, "qkv", qkv, _calls.PACKED)
    packing = _calls.Packing(cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    return _calls.varlen(options, q, k, v, packing, return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    sinks: Tensor | None = None,
    tree_mask: Tensor | None = None,
) -> Any:
    """`flash_attn_func` against a cache, to which it first appends k and v, in place.

    A call that appends has no gradients, as in flash-attn. `v_cache` may be a view of `k_cache`'s
    first columns, as in MLA. The new keys then hold the new values, and `v` is not read.

    Args:
        cache_seqlens: an int or int32 `[batch]`, the slot at which each sequence ends, and k and v
            go. It counts any left padding, and is not advanced.
        cache_leftpad: int32 `[batch]`, the slot at which each sequence begins.
        cache_batch_idx: int32 `[batch]`, each sequence's entry in the cache.
        block_table: int32 `[batch, blocks]`. The cache is then [pages, page size, heads, width].
        rotary_cos, rotary_sin: `[places, rotary_dim / 2]`. New keys are turned by their slots.
            Queries are too if `causal` or a window is set, and else all by `cache_seqlens`.
        rotary_interleaved: whether a pair is two neighbouring columns, or one from each half.
        num_splits: not read. The kernels choose.
        tree_mask: boolean `[tokens, tokens]` or `[batch, tokens, tokens]`, which of its sequence's
            last `tokens` keys each query sees. It hides no earlier key.

    Returns:
        `out`, or with `return_softmax_lse`, `(out, lse)`, where lse is [batch, heads, tokens].
    """
    op = "flash_attn_with_kvcache"
    shared = 0.0, softmax_scale, causal, window_size, softcap, alibi_slopes, False
    appends = not (k is None and v is None and rotary_cos is None and rotary_sin is None)
    # The kernel that appends takes an int as it is, which saves filling a tensor with it.
    lengths = None if appends and not isinstance(cache_seqlens, Tensor) else cache_seqlens
    ranges = lengths, cache_batch_idx, cache_leftpad, block_table
    p = _calls.cached(_calls.Options(op, *shared, sinks), q, k_cache, v_cache, *ranges)
    if tree_mask is not None:
        p = _calls.with_tree_mask(op, p, tree_mask, rotates=rotary_cos is not None)
    if appends:
        new = k, v, cache_seqlens, rotary_cos, rotary_sin, rotary_interleaved
        with torch.no_grad():
            out, lse = _calls.attend(_calls.appended(op, p, k_cache, v_cache, *new))
    else:
        out, lse = _calls.attend(p)
    return (out.transpose(1, 2), lse) if return_softmax_lse else out.transpose(1, 2)
