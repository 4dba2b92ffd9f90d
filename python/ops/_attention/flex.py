"""flex_attention: the call of torch.nn.attention.flex_attention, with no compiler."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._runtime import torch_private as private
from .blocks import Blocks
from .checks import broadcasts, check_beside, shape_error
from .inputs import check_number, checked_scores, prepare
from .modified import attend_modified, by_kernels, fix_sizes
from .ops import fused_attention
from .problem import Problem
from .strips import cut, positions, score_budget, tile_shape
from .tile import Index, Mods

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
) -> Any:
    """torch's flex_attention on every backend, with gradients, and memory linear in length.

    Args:
        query, key, value: `[batch, heads, tokens, width]`.
        score_mod: `(score, batch, head, q_idx, kv_idx) -> score`, written for one score. Tensors
            that it captures get gradients. The backward calls it again and needs the same result.
        block_mask: a `BlockMask` of torch's. The blocks that it hides are skipped.
        return_lse: also return each row's natural log-sum-exp, in float32 or wider.
        kernel_options: not read. They tune torch's own kernels.
    """
    compiling = torch.compiler.is_dynamo_compiling()
    if compiling and block_mask is not None and private.graph_may_break():
        # A graph cannot skip blocks by the mask's values, so outside one the call is faster.
        return torch.compiler.disable(flex_attention)(
            query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse
        )
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if isinstance(tensor, Tensor) and tensor.dim() != 4:
            got = list(tensor.shape)
            raise ValueError(
                f"{_OP}: {name} must be [batch, heads, tokens, width], got shape {got}"
            )
    query, key, value = prepare(_OP, query, key, value, enable_gqa)
    if score_mod is not None and not callable(score_mod):
        raise TypeError(f"{_OP}: score_mod must be callable, got {type(score_mod).__name__}")
    p = Problem(
        query, key, value, scale=None if scale is None else check_number(_OP, "scale", scale)
    )
    if block_mask is not None:
        _check_block_mask(block_mask, p)
    if (score_mod is None and block_mask is None) or 0 in (*query.shape[:3], key.shape[2]):
        result = fused_attention(p)
    else:
        with _IndexByTensors() if compiling else nullcontext():  # No checkpoint may enter a mode.
            result = _attend(p, score_mod, block_mask)
    return result if return_lse else result[0]


def _attend(p: Problem, score_mod: Any, block_mask: Any) -> tuple[Tensor, Tensor]:
    fix_sizes(p)

    def modify(scores: Tensor, index: Index, run: Callable[..., Any]) -> Tensor:
        # A copy, which score_mod may write to.
        modified = run(_over_tile, score_mod, _indices(p, index), scores.clone())
        return checked_scores(_OP, modified, scores)

    def mask_of_tile(index: Index) -> Tensor:
        visible = _over_tile(block_mask.mask_mod, _indices(p, index))
        if visible.dtype != torch.bool or visible.dim() != 4:
            raise TypeError(
                f"{_OP}: mask_mod must return one bool, "
                f"got {visible.dtype} of shape {list(visible.shape[4:])}"
            )
        # What does not depend on the batch or the head comes back expanded.
        stored = [slice(None) if visible.stride(axis) else slice(1) for axis in (0, 1)]
        return visible[stored[0], stored[1]]

    mods = Mods(None if score_mod is None else modify)
    if block_mask is not None:
        blocks = Blocks(block_mask, mask_of_tile)
        mods.visible = blocks.visible
        if private.can_read(blocks.states):
            # A kernel holds no tile of scores, so only the mask's size limits its part.
            budget = score_budget(p) << (5 if by_kernels(p, mods) else 0)
            return attend_modified(_OP, p, blocks.strips(p, budget), mods)
    return attend_modified(_OP, p, list(cut(p, tile_shape(p))), mods)


def _indices(p: Problem, index: Index) -> list[Tensor]:
    batch, *rest = index
    entries = torch.arange(p.sequences, device=p.query.device)[batch]
    return [entries, *[positions(part, p.query) for part in rest]]


def _over_tile(mod: Any, ranges: list[Tensor], *scores: Tensor, chosen: Any = ()) -> Tensor:
    """Maps a function of one score, if there are any, and its four indices over a tile.

    Each level is given only what it maps over, which halves vmap's own time.
    """
    if not ranges:
        with nullcontext() if torch.compiler.is_dynamo_compiling() else _IndexByTensors():
            return mod(*scores, *chosen)

    def for_one(index: Tensor, *scores: Tensor) -> Tensor:
        return _over_tile(mod, ranges[1:], *scores, chosen=(*chosen, index))

    return torch.vmap(for_one)(ranges[0], *scores)


class _IndexByTensors(TorchFunctionMode):
    """torch 2.7 reads an index without axes as a number, which vmap refuses."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if indices and all(isinstance(i, Tensor) and i.dtype != torch.bool for i in indices):
                return torch.ops.aten.index.Tensor(args[0], list(indices))
        return func(*args, **kwargs or {})


def _check_block_mask(block_mask: Any, p: Problem) -> None:
    from torch.nn.attention.flex_attention import BlockMask  # Slow: it imports Dynamo.

    if not isinstance(block_mask, BlockMask):
        raise TypeError(f"{_OP}: block_mask must be a BlockMask, got {type(block_mask).__name__}")
    check_beside(_OP, "block_mask", block_mask.kv_indices, p.query, (torch.int32, torch.int64))
    *leading, q_len, kv_len = block_mask.shape
    if (q_len, kv_len) != (p.query.shape[2], p.slots):
        rule = f"block_mask was made for {q_len} queries and {kv_len} keys, and serves no others"
        raise shape_error(_OP, rule, p.query, p.key, p.value)
    if not broadcasts(leading, p.query.shape[:2]):
        rule = f"block_mask's batch and heads, {leading}, must each be 1 or query's"
        raise shape_error(_OP, rule, p.query, p.key, p.value)
