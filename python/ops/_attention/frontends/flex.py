"""flex_attention: the call of torch.nn.attention.flex_attention, with no compiler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..checks import broadcasts, check_beside, shape_error
from ..ops import fused_attention
from ..problem import FULL, LSE, MAX_SCORE, PARTIAL, Problem
from .inputs import check_number, prepare
from .mods import Mods, attend_with_mods

_OP = "flex_attention"


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: dict[str, Any] | None = None,
    *,
    return_aux: Any = None,
) -> Any:
    """torch's flex_attention in the fused kernels, on every backend and with gradients.

    Args:
        query, key, value: `[batch, heads, tokens, width]`.
        score_mod: `(score, batch, head, q_idx, kv_idx) -> score`, written for one score. Tensors
            that it captures get gradients.
        block_mask: a `BlockMask` of torch's. The blocks that it hides are skipped.
        return_lse: also return each row's natural log-sum-exp, in float32 or wider.
        kernel_options: not read. They tune torch's own kernels.
        return_aux: an `AuxRequest` of torch's. The result is then `(out, AuxOutput)`.
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if isinstance(tensor, Tensor) and tensor.dim() != 4:
            got = list(tensor.shape)
            raise ValueError(
                f"{_OP}: {name} must be [batch, heads, tokens, width], got shape {got}"
            )
    if score_mod is not None and not callable(score_mod):
        raise TypeError(f"{_OP}: score_mod must be callable, got {type(score_mod).__name__}")
    if return_lse and return_aux is not None:
        raise ValueError(f"{_OP}: give return_lse or return_aux, not both")
    query, key, value = prepare(_OP, query, key, value, enable_gqa)
    wants_max = return_aux is not None and bool(return_aux.max_scores)
    scale = None if scale is None else check_number(_OP, "scale", scale)
    p = Problem(
        query, key, value, scale=scale, keep_layout=not query.is_contiguous(), statistics=wants_max
    )
    if block_mask is not None:
        p = _with_blocks(p, block_mask)
    if score_mod is None and block_mask is None:
        out, lse = fused_attention(p)
    else:
        mask_mod = None if block_mask is None else block_mask.mask_mod
        out, lse = attend_with_mods(p, Mods(_OP, score_mod, mask_mod))
    if return_aux is None:
        return (out, lse) if return_lse else out

    from torch.nn.attention.flex_attention import AuxOutput

    lse, max_scores = (lse[..., LSE], lse[..., MAX_SCORE].detach()) if wants_max else (lse, None)
    return out, AuxOutput(lse=lse if return_aux.lse else None, max_scores=max_scores)


def _with_blocks(p: Problem, block_mask: Any) -> Problem:
    """Turns the mask's two lists into a state for each block, on the device."""
    _check_block_mask(block_mask, p)
    height, width = block_mask.BLOCK_SIZE
    rows, cols = (p.query.shape[2] + height - 1) // height, (p.key.shape[2] + width - 1) // width
    listed = block_mask.kv_indices
    # The last column takes unused entries.
    states = listed.new_zeros((*listed.shape[:-1], cols + 1), dtype=torch.int32)
    for state, counts, indices in (
        (PARTIAL, block_mask.kv_num_blocks, listed),
        (FULL, block_mask.full_kv_num_blocks, block_mask.full_kv_indices),
    ):
        if counts is not None:
            used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
            places = torch.where(used & (indices >= 0), indices.clamp(max=cols), cols)
            states = states.scatter(-1, places.long(), state)
    states = states[(None,) * (4 - states.dim())][:, :, :rows, :cols]
    return p.replace(blocks=states.to(torch.uint8), block_queries=height, block_keys=width)


def _check_block_mask(block_mask: Any, p: Problem) -> None:
    from torch.nn.attention.flex_attention import BlockMask  # Slow: it imports Dynamo.

    if not isinstance(block_mask, BlockMask):
        raise TypeError(f"{_OP}: block_mask must be a BlockMask, got {type(block_mask).__name__}")
    check_beside(_OP, "block_mask", block_mask.kv_indices, p.query, (torch.int32, torch.int64))
    *leading, q_len, kv_len = block_mask.shape
    if q_len != p.query.shape[2] or kv_len != p.key.shape[2]:
        rule = f"block_mask was made for {q_len} queries and {kv_len} keys, and serves no others"
        raise shape_error(_OP, rule, p.query, p.key, p.value)
    if not broadcasts(leading, p.query.shape[:2]):
        rule = f"block_mask's batch and heads, {leading}, must each be 1 or query's"
        raise shape_error(_OP, rule, p.query, p.key, p.value)
