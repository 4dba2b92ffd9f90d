"""The forward loops of attention. Start here to write your own.

query is [..., Hq, L, E]. key and value are [N, S, E] and [N, S, Ev], N counting the key heads of
every batch. Scores are [..., Hq, l, s] while they are masked and [N, groups * l, s] in the matmuls:
the query heads that share a key head are stacked, so that keys are never repeated. All arithmetic
is float32 or wider, and the caller has turned autocast off.
"""

from __future__ import annotations  # torch 2.7 cannot trace `Tensor | None`.

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._runtime.checks import compute_dtype
from .._softmax import softmax_flashv2, softmax_flashv2_
from .merge import normalize
from .plan import Plan
from .tiling import mask_slab


class Attended(NamedTuple):
    out: Tensor  # [..., Hq, L, Ev]
    lse: Tensor  # [..., Hq, L]
    # The backward reads these two and not lse, in which a huge max swallows log(sum).
    sum: Tensor  # [..., Hq, L, 1]
    max: Tensor


def attend(plan: Plan, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Attended:
    """FlashAttention-2's forward. It works in place, so call it with grad mode off."""
    generator, memory = plan.dropout_generator(query.device), tile_memory(plan, query, key)

    def attend_rows(
        q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, rows: slice, blocks: list[slice]
    ) -> list[Tensor]:
        shape, q = q.shape[:-1], stack(widen(q) * plan.scale, k, plan)
        row_sum = q.new_zeros((*q.shape[:-1], 1))
        row_max = torch.full_like(row_sum, -math.inf)
        for cols in blocks:
            p = bmm_into(memory, q, k[:, cols].mT)
            if mask is not None or plan.modifies or plan.crosses_a_diagonal(rows, cols):
                p = plan.modify(unstack(p, shape), rows, cols)
                p = stack(plan.hide(p, mask, rows, cols), k, plan)
            rescale = softmax_flashv2_(p, sum=row_sum, max=row_max)
            if plan.dropout_p:
                p *= plan.dropout_factors(p, generator)
            if cols is blocks[0]:
                acc = torch.bmm(p, v[:, cols])
            else:
                acc.mul_(rescale).baddbmm_(p, v[:, cols])

        # The largest weight is exp(0), so only a row that saw no key has a sum below 1.
        acc /= row_sum.clamp(min=1)
        if mask is not None or plan.may_hide_a_row(rows, k.size(1)):
            acc.masked_fill_(row_sum == 0, 0)  # Such a row is 0 even if a hidden value is NaN.
        return [unstack(result, shape) for result in (acc, row_sum, row_max)]

    slabs, tiles = list(plan.slabs(query)), list(plan.tiles(query.size(-2), key.size(-2)))
    if len(slabs) == len(tiles) == 1:  # Decoding, where each call of torch counts.
        out, sums, maxes = attend_rows(query, widen(key), widen(value), mask, *tiles[0])
    else:
        out, sums, maxes = (
            query.new_empty((*query.shape[:-1], width), dtype=compute_dtype(query.dtype))
            for width in (value.size(-1), 1, 1)
        )
        for slab in slabs:
            inputs = widen(key[slab.keys]), widen(value[slab.keys]), mask_slab(mask, slab)
            for rows, blocks in tiles:
                here = slab.rows(rows)
                out[here], sums[here], maxes[here] = attend_rows(query[here], *inputs, rows, blocks)
    return Attended(out, sums.log().add_(maxes).squeeze(-1), sums, maxes)


def attend_traceably(
    plan: Plan, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> Attended:
    """`attend` in steps that autograd, torch.func and compilers can follow.

    Autograd keeps every tile anyway, so each block of rows takes all its keys in one step.
    """
    generator = plan.dropout_generator(query.device)

    def attend_rows(
        q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, rows: slice, blocks: list[slice]
    ) -> list[Tensor]:
        cols = slice(blocks[0].start, blocks[-1].stop)
        q = q[..., rows, :] * plan.scale
        scores = unstack(torch.bmm(stack(q, k, plan), k[:, cols].mT), q.shape[:-1])
        scores = plan.hide(plan.modify(scores, rows, cols), mask, rows, cols)
        p, row_sum, row_max, _ = softmax_flashv2(stack(scores, k, plan))
        if plan.dropout_p:  # Tile by tile, to draw what `attend` draws.
            tiles = p.split([block.stop - block.start for block in blocks], -1)
            p = p * _join([plan.dropout_factors(tile, generator) for tile in tiles], -1)
        heads = k.size(0) * plan.groups
        results = torch.bmm(p, v[:, cols]), row_sum, row_max
        return [t.view(heads, q.size(-2), t.size(-1)) for t in results]

    # A compiler recomputes checkpointed blocks in the backward, which keeps its memory linear.
    recompute = torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled()
    by_slab = []
    for slab in plan.slabs(query):
        inputs = widen(query[slab.queries]), widen(key[slab.keys]), widen(value[slab.keys])
        by_rows = [
            checkpoint(attend_rows, *inputs, mask_slab(mask, slab), *tile, use_reentrant=False)
            if recompute
            else attend_rows(*inputs, mask_slab(mask, slab), *tile)
            for tile in plan.tiles(query.size(-2), key.size(-2))
        ]
        by_slab.append([_join(list(parts), 1) for parts in zip(*by_rows, strict=True)])
    acc, sums, maxes = (
        unstack(_join(list(parts), 0), query.shape[:-1]) for parts in zip(*by_slab, strict=True)
    )
    return Attended(*normalize(acc, sums, maxes), sums, maxes)


def tile_memory(plan: Plan, query: Tensor, key: Tensor) -> Tensor:
    """Room for the largest tile. Reused, it stays mapped and in cache."""
    heads, rows, cols = plan.tile
    size = (
        min(heads, key.size(0) * plan.groups) * min(rows, query.size(-2)) * min(cols, key.size(1))
    )
    return query.new_empty(size, dtype=compute_dtype(query.dtype))


def bmm_into(memory: Tensor, a: Tensor, b: Tensor) -> Tensor:
    count, rows, cols = a.size(0), a.size(1), b.size(2)
    return torch.bmm(a, b, out=memory.as_strided((count, rows, cols), (rows * cols, cols, 1)))


def widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype is torch.float64 else tensor.float()


def stack(tile: Tensor, key: Tensor, plan: Plan) -> Tensor:
    """[..., Hq, l, n] as [N, groups * l, n]."""
    return tile.reshape(key.size(0), plan.groups * tile.size(-2), tile.size(-1))


def unstack(tile: Tensor, shape: torch.Size) -> Tensor:
    """The inverse of `stack`, given [..., Hq, l]."""
    return tile.view(*shape, tile.size(-1))


def _join(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
