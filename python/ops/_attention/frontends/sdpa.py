"""flash_attention: from scaled_dot_product_attention's conventions to a call of the fused op."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._runtime.checks import FLOATS
from ..checks import broadcasts, check_beside
from ..ops import fused_attention
from ..problem import Problem
from ..usual import attend_if_usual
from .inputs import (
    as_batch,
    check_integer,
    check_number,
    check_sinks,
    dropout_options,
    is_zero,
    prepare,
)
from .mods import Mods, attend_with_mods

ScoreMod = Callable[[Tensor, Tensor, Tensor], Tensor]

_OP = "flash_attention"


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    q_offset: int = 0,
    window: int | tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    score_mod: ScoreMod | None = None,
    return_lse: bool = False,
) -> Any:
    """scaled_dot_product_attention with more options, and memory linear in length.

    The first eight arguments are those of scaled_dot_product_attention. Given both a mask and
    `is_causal`, both apply. Scores are scaled, capped, passed to `score_mod`, then masked.

    Args:
        q_offset: the position of query 0, which may be negative. Key j is at position j.
        window: `(left, right)`: the query at position p sees keys p - left to p + right, and None
            leaves a side open. Or, with `is_causal`, the number of keys that a query sees.
        softcap: scores become `softcap * tanh(scores / softcap)`.
        sinks: `[Hq]`, a logit for each query head that joins the denominator and `lse`.
        score_mod: `(scores, q_pos, kv_pos) -> scores`, on tiles `[..., Hq, l, s]`, with q_pos
            `[l, 1]` and kv_pos `[1, s]`. Tensors that it captures get gradients.
        return_lse: also return each row's natural log-sum-exp, in float32 or wider.

    Returns:
        `out`, `[..., Hq, L, Ev]` in query's layout, or `(out, lse)`. A row that sees no key gives
        `out = 0`, `lse = -inf` and zero gradients.
    """
    if scale is not None:
        scale = check_number(_OP, "scale", scale)
    q_offset = check_integer(_OP, "q_offset", q_offset)
    if attn_mask is window is softcap is sinks is score_mod is None and is_zero(dropout_p):
        last = q_offset if is_causal else None
        if result := attend_if_usual(query, key, value, enable_gqa, scale, last):
            return result if return_lse else result[0]
    query, key, value = prepare(_OP, query, key, value, enable_gqa)
    if softcap is not None and not (softcap := check_number(_OP, "softcap", softcap)) > 0:
        raise ValueError(f"{_OP}: softcap must be positive or None, got {softcap}")
    if sinks is not None:
        check_sinks(_OP, sinks, query, query.shape[-3] if query.dim() > 2 else 1)
    first, last = (None, None) if window is None else _read_window(window, q_offset, is_causal)
    if is_causal:
        last = q_offset
    if attn_mask is not None:
        attn_mask, last = _read_mask(attn_mask, query, key.shape[-2], last)
    p = Problem(
        query,
        key,
        value,
        attn_mask,
        sinks,
        scale=scale,
        min_diagonal=first,
        max_diagonal=last,
        softcap=softcap,
        keep_layout=not query.is_contiguous(),
    )
    result = _attend(p, dropout_p, score_mod, q_offset)
    return result if return_lse else result[0]


def _attend(
    p: Problem, dropout_p: float, score_mod: ScoreMod | None, q_offset: int
) -> tuple[Tensor, Tensor]:
    """The problem's tensors have one rank, which need not be 4."""
    shape = p.query.shape
    if len(shape) != 4:
        if len(shape) > 4 and score_mod is None and shape[0] and not _batch_axes_merge(p):
            each = [_mapped(p, lambda t, i=i: t[i % t.shape[0]]) for i in range(shape[0])]
            entries = [_attend(entry, dropout_p, None, q_offset) for entry in each]
            return torch.stack([out for out, _ in entries]), torch.stack([x for _, x in entries])
        p = _mapped(p, lambda t: as_batch(t, shape))
    if not is_zero(dropout_p):
        p = p.replace(**dropout_options(_OP, dropout_p, p.query))
    if score_mod is None:
        out, lse = fused_attention(p)
    else:
        _check_score_mod(score_mod)
        out, lse = attend_with_mods(p, Mods(_OP, score_mod, None, list(shape[:-2]), q_offset))
    if len(shape) != 4:
        return out.view(*shape[:-1], out.shape[3]), lse.view(shape[:-1])
    return out, lse


def _batch_axes_merge(p: Problem) -> bool:
    """False if one batch axis would need copies of keys, values or the mask."""
    sizes = p.query.shape[:-3]
    for tensor in (p.key, p.value, p.mask):
        if tensor is not None:
            shared = [
                tensor.shape[i] == 1 or tensor.stride(i) == 0 for i, n in enumerate(sizes) if n > 1
            ]
            if any(shared) and not all(shared):
                return False
    return True


def _mapped(p: Problem, function: Callable[..., Tensor]) -> Problem:
    mask = None if p.mask is None else function(p.mask)
    return p.replace(
        query=function(p.query), key=function(p.key), value=function(p.value), mask=mask
    )


def _check_score_mod(score_mod: Any) -> None:
    if not callable(score_mod):
        raise TypeError(f"{_OP}: score_mod must be callable, got {type(score_mod).__name__}")
    if torch.compiler.is_dynamo_compiling():
        return
    try:
        parameters = inspect.signature(score_mod).parameters.values()
    except ValueError:  # A builtin.
        return
    if sum(x.default is x.empty and x.kind <= x.POSITIONAL_OR_KEYWORD for x in parameters) == 5:
        raise TypeError(
            f"{_OP}: score_mod takes (scores, q_pos, kv_pos). For FlexAttention's "
            "(score, batch, head, q_idx, kv_idx), call torch_ascend_ops.flex_attention"
        )


def _read_window(window: Any, q_offset: int, is_causal: bool) -> tuple[int | None, int | None]:
    """The first and the last visible diagonal."""
    if isinstance(window, Tensor):
        window = window.tolist()
    if not isinstance(window, (tuple, list)):
        if (window := check_integer(_OP, "window", window)) < 1:
            raise ValueError(f"{_OP}: window must be at least 1, got {window}")
        if not is_causal:
            raise ValueError(f"{_OP}: window needs is_causal=True, got window={window} without it")
        return q_offset + 1 - window, None
    sides = [None if side is None else check_integer(_OP, "window", side) for side in window]
    if len(sides) != 2 or any(side is not None and side < 0 for side in sides):
        raise ValueError(
            f"{_OP}: window must be (left, right), each at least 0 or None, got {tuple(window)}"
        )
    left, right = sides
    return None if left is None else q_offset - left, None if right is None else q_offset + right


def _read_mask(
    mask: Tensor, query: Tensor, kv_len: int, last: int | None
) -> tuple[Tensor | None, int | None]:
    """The mask with the scores' rank, and the last visible diagonal, which a CausalBias moves."""
    q_len = query.shape[-2]
    if type(mask) is not Tensor:
        from torch.nn.attention.bias import CausalBias, CausalVariant  # Slow: it imports Dynamo.

        if isinstance(mask, CausalBias):
            if (mask.seq_len_q, mask.seq_len_kv) != (q_len, kv_len):
                raise ValueError(
                    f"{_OP}: attn_mask must be a CausalBias for {q_len} queries and {kv_len} keys, "
                    f"got one for {mask.seq_len_q} and {mask.seq_len_kv}"
                )
            diagonal = kv_len - q_len if mask.variant == CausalVariant.LOWER_RIGHT else 0
            return None, diagonal if last is None else min(last, diagonal)
    check_beside(_OP, "attn_mask", mask, query, (torch.bool, *FLOATS))
    scores = (*query.shape[:-1], kv_len)
    if not broadcasts(mask.shape, scores):
        raise ValueError(
            f"{_OP}: attn_mask must broadcast to the scores' shape {list(scores)}, "
            f"got {list(mask.shape)}"
        )
    missing = len(scores) - mask.dim()
    return mask[(None,) * missing] if missing else mask, last
