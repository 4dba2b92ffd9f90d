"""Attention in tiles, in pure torch: FlashAttention-2's forward and backward. Start here to write
your own.

Neither loop overwrites a tile, so autograd, torch.func and compilers can follow them too. The
caller has turned autocast off.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._runtime.checks import compute_dtype
from .._softmax import softmax_flashv2
from .merge import normalize
from .problem import Gradients, Problem
from .strips import Strip, broadcast_index
from .tile import Index, Mods, Tile, finite, stack, unstack, widen

# Takes scores and their index. Gives the modified scores, and their gradient's way back.
Linearized = Callable[[Tensor, Index], tuple[Tensor, Callable[[Tensor], Tensor]]]


class Attended(NamedTuple):
    out: Tensor
    lse: Tensor
    weight_sum: Tensor  # of exp(score - lse). It is 1, unless a huge max swallowed log(sum).


def attend(p: Problem, strips: Iterable[Strip], mods: Mods) -> Attended:
    rows = p.query.shape[:3]
    totals = Total((*rows, p.value.shape[3])), Total(rows, -math.inf), Total(rows, 1)
    # A compiler recomputes checkpointed strips in the backward, which keeps its memory linear.
    recompute = torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled()
    for strip in strips:
        if recompute:
            parts = checkpoint(_attend_strip, p, mods, strip, use_reentrant=False)
        else:
            parts = _attend_strip(p, mods, strip)
        for total, part in zip(totals, parts, strict=True):
            total.put(strip.queries(p), part)
    return Attended(*[total.result(p.query) for total in totals])


def _attend_strip(p: Problem, mods: Mods, strip: Strip) -> tuple[Tensor, Tensor, Tensor]:
    here = strip.queries(p)
    query = widen(p.query[here]) * p.score_scale
    acc: Any = None
    row_sum: Any = None
    row_max: Any = None
    if p.sinks is not None:  # A sink is a key without a value, which has been seen already.
        row_max = p.sinks[here[1], None, None].to(query.dtype).expand(*query.shape[:3], 1)
        row_sum = torch.ones_like(row_max)
    for cols in strip.tiles:
        tile = Tile(p, mods, strip, cols)
        scores = tile.capped_scores(query, for_derivative=mods.tracked)
        scores = mods.modified(scores, tile.index)
        weights, row_sum, row_max, rescale = softmax_flashv2(
            tile.masked(scores), in_sum=row_sum, in_max=row_max
        )
        if (factors := tile.dropout_factors()) is not None:
            weights = weights * factors
        part = unstack(stack(weights, tile.value) @ tile.value, query)
        acc = part if acc is None else torch.addcmul(part, acc, rescale)
    out, lse = normalize(acc, row_sum, row_max)
    weight_sum = row_sum[..., 0] * (row_max[..., 0] - lse).exp()
    return out, lse, weight_sum.detach().nan_to_num(1)


def attend_backward(
    p: Problem,
    strips: Iterable[Strip],
    mods: Mods,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    mask_grad: bool = False,
    alibi_grad: bool = False,
    linearized: Linearized | None = None,
) -> tuple[Gradients, Tensor]:
    """Recomputes the tiles. `linearized` stands in for `mods.score`.

    With it comes the log-sum-exp of the scores that it gave, by which a caller can tell if they
    have changed since the forward.
    """
    key_rows = (p.key.shape[0] if p.block_table is None else p.sequences), p.key.shape[1], p.slots
    d_query, deltas, lse_again = Total(p.query.shape), Total(lse.shape), Total(lse.shape, -math.inf)
    d_key, d_value = (Total((*key_rows, t.shape[3])) for t in (p.key, p.value))
    d_mask = Total(p.mask.shape) if mask_grad and p.mask is not None else None
    d_slopes = Total(p.alibi_slopes.shape) if alibi_grad and p.alibi_slopes is not None else None
    for strip in strips:
        here = strip.queries(p)
        query, row_lse = widen(p.query[here]) * p.score_scale, lse[here].unsqueeze(3)
        blind = row_lse == -math.inf
        d_out = widen(grad_out[here]).masked_fill(blind, 0)
        delta = (d_out * out[here]).sum(3, keepdim=True)
        if grad_lse is not None:
            delta = delta - grad_lse[here].unsqueeze(3).masked_fill(blind, 0)
        deltas.put(here, delta.squeeze(3))
        for cols in strip.tiles:
            tile = Tile(p, mods, strip, cols)
            key, value = tile.key, tile.value
            scores = capped = tile.capped_scores(query, for_derivative=True)
            if linearized is not None:
                scores, pull_back = linearized(capped, tile.index)
            # No score is above lse, so this step gives exp(score - lse).
            weights, tile_sum, tile_max, _ = softmax_flashv2(
                tile.masked(scores), in_sum=torch.zeros_like(row_lse), in_max=row_lse
            )
            if linearized is not None:
                seen = lse_again.result(lse)[here]
                seen.copy_(torch.logaddexp(seen, (tile_max + tile_sum.log()).squeeze(3)))
            kept, d_weights = weights, unstack(stack(d_out, key) @ value.mT, query)
            if (factors := tile.dropout_factors()) is not None:
                kept, d_weights = weights * factors, d_weights * factors
            d_value.add(strip.keys(p, cols), stack(kept, key).mT @ stack(d_out, key))

            d_scores = weights * (d_weights - delta)
            if d_mask is not None:
                d_mask.add_broadcast(broadcast_index(d_mask.shape, tile.index), d_scores)
            if d_slopes is not None:
                slopes = -(d_scores * tile.distances()).sum((2, 3))
                d_slopes.add_broadcast(tile.slopes_index(), slopes)
            if linearized is not None:
                d_scores = pull_back(d_scores)
            if p.softcap is not None:
                d_scores = d_scores * (1 - (capped / p.softcap).square())
            d_scores = stack(d_scores, key)
            d_query.add(here, unstack(d_scores @ finite(key), query) * p.score_scale)
            d_key.add(strip.keys(p, cols), d_scores.mT @ stack(query, key))
    totals = d_query, d_key, d_value, deltas, d_mask, d_slopes
    results: list[Any] = [None if total is None else total.result(p.query) for total in totals]
    return Gradients(*results), lse_again.result(lse)


def sinks_gradient(sinks: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    weights = (sinks[:, None] - lse.masked_fill(lse == -math.inf, math.inf)).exp()
    return -(weights * delta).sum((0, 2))


class Total:
    """A result that is built from parts. The first part makes it, so under vmap it is batched."""

    def __init__(self, shape: Sequence[int], fill: float = 0) -> None:
        self.shape, self.fill = shape, fill
        self.tensor: Tensor | None = None

    def put(self, index: Index, part: Tensor) -> None:
        if part.shape == self.shape:
            self.tensor = part
        else:
            self.result(part)[index] = part

    def add(self, index: Index, part: Tensor) -> None:
        self.result(part)[index].add_(part)

    def add_broadcast(self, index: Index, part: Tensor) -> None:
        self.add(index, part.sum_to_size(self.result(part)[index].shape))

    def result(self, like: Tensor) -> Tensor:
        if self.tensor is None:
            self.tensor = like.new_full(self.shape, self.fill, dtype=compute_dtype(like.dtype))
        return self.tensor
