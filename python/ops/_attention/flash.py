"""flash_attention: its options, and their checks. The loops are in _attention_loops.py."""

import numbers
import operator
from typing import Any

import torch
from torch import Tensor

from .._runtime.checks import FLOATS
from .autograd import attend_with_gradients, is_traced
from .inputs import (
    check_beside,
    check_number,
    prepare,
    scale_or_default,
    without_autocast,
)
from .merge import merge_attention
from .plan import Plan, ScoreMod
from .tiling import tile_shape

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
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    score_mod: ScoreMod | None = None,
    return_lse: bool = False,
) -> Any:
    """scaled_dot_product_attention in tiles on `softmax_flashv2`, with memory linear in length.

    The first eight arguments are those of scaled_dot_product_attention. Given both a mask and
    `is_causal`, both apply. Scores are scaled, capped, passed to `score_mod`, then masked.

    Args:
        q_offset: the position of query 0, which may be negative. Key j is at position j.
        window: with `is_causal`, a query sees only this many keys, ending at its own position.
        softcap: scores become `softcap * tanh(scores / softcap)`.
        sinks: `[Hq]`, a logit for each query head that joins the denominator and `lse`.
        score_mod: `(scores, q_pos, kv_pos) -> scores`, on tiles `[..., Hq, l, s]`, with q_pos
            `[l, 1]` and kv_pos `[1, s]`. The backward calls it again and needs the same result.
        return_lse: also return each row's natural log-sum-exp, in float32 or wider.

    Returns:
        `out`, `[..., Hq, L, Ev]`, or `(out, lse)`. A row that sees no key gives `out = 0`,
        `lse = -inf` and zero gradients.
    """
    query, key, value, groups = prepare(_OP, query, key, value, enable_gqa)
    dropout_p = check_number(_OP, "dropout_p", dropout_p)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"{_OP}: dropout_p must be from 0 to 1, got {dropout_p}")
    if softcap is not None and not (softcap := check_number(_OP, "softcap", softcap)) > 0:
        raise ValueError(f"{_OP}: softcap must be positive or None, got {softcap}")
    if score_mod is not None and not callable(score_mod):
        raise TypeError(f"{_OP}: score_mod must be callable, got {type(score_mod).__name__}")
    if sinks is not None:
        _check_sinks(sinks, query)
    q_offset = _check_integer("q_offset", q_offset)
    mask, max_diagonal = _read_mask(attn_mask, query, key.size(-2))
    if is_causal:
        max_diagonal = q_offset if max_diagonal is None else min(q_offset, max_diagonal)

    plan = Plan(
        scale=scale_or_default(_OP, scale, query),
        tile=tile_shape(query, key.size(-2), groups, max_diagonal is not None, score_mod is None),
        groups=groups,
        min_diagonal=None if window is None else q_offset + 1 - _check_window(window, is_causal),
        max_diagonal=max_diagonal,
        q_offset=q_offset,
        softcap=softcap,
        score_mod=score_mod,
        dropout_p=dropout_p,
        # Drawn on the host, so that the device is not made to wait.
        dropout_seed=_draw_seed() if dropout_p and not is_traced() else None,
    )
    with without_autocast(query):
        out, lse = attend_with_gradients(plan, query, key, value, mask)
        if sinks is not None:
            logits = sinks.to(lse.dtype)[:, None] if query.dim() > 2 else sinks.to(lse.dtype)
            out, lse = merge_attention(
                out, lse, out.new_zeros(()).expand_as(out), logits.expand_as(lse)
            )
    out = out.to(query.dtype)
    return (out, lse) if return_lse else out


def _draw_seed() -> int:
    return int(torch.randint(1 << 62, (), device="cpu"))


def _check_integer(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"{_OP}: {name} must be an int, got {type(value).__name__}")
    return operator.index(value)


def _check_window(window: int, is_causal: bool) -> int:
    if (window := _check_integer("window", window)) < 1:
        raise ValueError(f"{_OP}: window must be at least 1, got {window}")
    if not is_causal:
        raise ValueError(f"{_OP}: window needs is_causal=True, got window={window} without it")
    return window


def _check_sinks(sinks: Tensor, query: Tensor) -> None:
    check_beside(_OP, "sinks", sinks, query)
    heads = query.size(-3) if query.dim() > 2 else 1
    if sinks.shape != (heads,):
        raise ValueError(
            f"{_OP}: sinks must have shape [{heads}], a logit for each query head, "
            f"got {list(sinks.shape)}"
        )


def _read_mask(mask: Tensor | None, query: Tensor, kv_len: int) -> tuple[Tensor | None, int | None]:
    """The mask with the scores' rank, or for a CausalBias the last diagonal that it shows."""
    if mask is None:
        return None, None
    q_len = query.size(-2)
    if type(mask) is not Tensor:
        from torch.nn.attention.bias import CausalBias, CausalVariant  # Slow: it imports Dynamo.

        if isinstance(mask, CausalBias):
            if (mask.seq_len_q, mask.seq_len_kv) != (q_len, kv_len):
                raise ValueError(
                    f"{_OP}: attn_mask must be a CausalBias for {q_len} queries and {kv_len} keys, "
                    f"got one for {mask.seq_len_q} and {mask.seq_len_kv}"
                )
            return None, kv_len - q_len if mask.variant == CausalVariant.LOWER_RIGHT else 0
    check_beside(_OP, "attn_mask", mask, query, (torch.bool, *FLOATS))
    scores = (*query.shape[:-1], kv_len)
    missing = len(scores) - mask.dim()  # torch 2.7 cannot trace a zip of unequal lengths.
    if missing < 0 or any(n != 1 and n != scores[missing + i] for i, n in enumerate(mask.shape)):
        raise ValueError(
            f"{_OP}: attn_mask must broadcast to the scores' shape {list(scores)}, "
            f"got {list(mask.shape)}"
        )
    return mask[(None,) * missing], None
