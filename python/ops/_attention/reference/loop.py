"""Attention in tiles, in pure torch: FlashAttention-2's forward and backward. Start here to write
your own.

Neither loop overwrites a tile, so autograd, torch.func and compilers can follow them too. The
caller has turned autocast off.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.checks import compute_dtype, widen
from ..._softmax import softmax_flashv2
from ..merge import normalize
from ..problem import Problem
from ..program.builtin import whole_program
from ..program.derivative import differentiate
from ..sequences import with_mask_by_slot
from .places import numbered
from .strips import Index, Strip, broadcast_index, cut
from .tile import Tile, finite, stack, unstack
from .variant import TileProgram, Variant

Results = tuple[Tensor, Tensor]


def attend(p: Problem, tracked: bool = False) -> Results:
    """out, in float32 or wider, and lse. `tracked` says that autograd follows the loop."""
    p = with_mask_by_slot(p)
    variant = functools.partial(TileProgram, p, *whole_program(p), tracked)
    return attend_strips(p, cut(p), functools.partial(attend_strip, p, variant, tracked))


def attend_strips(p: Problem, strips: Iterable[Strip], run: Callable[[Strip], Any]) -> Results:
    rows = p.query.shape[:3]
    totals = Total((*rows, p.value.shape[3])), *(Total(rows, x) for x in (-math.inf, -math.inf, 1))
    for strip in strips:
        for total, part in zip(totals, run(strip), strict=True):
            total.put(strip.queries(p), part)
    out, *statistics = [total.result(p.query) for total in totals]
    return out, torch.stack(statistics).movedim(0, 3) if p.statistics else statistics[0]


def attend_strip(p: Problem, variant: Variant, tracked: bool, strip: Strip) -> tuple[Tensor, ...]:
    """out and the three statistics."""
    here = strip.queries(p)
    query = widen(p.query[here]) * p.score_scale()
    acc: Any = None
    row_sum: Any = None
    row_max: Any = None
    if p.sinks is not None:  # A sink is a key without a value, which has been seen already.
        row_max = p.sinks[here[1], None, None].to(query.dtype).expand(*query.shape[:3], 1)
        row_sum = torch.ones_like(row_max)
    for cols in strip.tiles:
        tile = Tile(p, strip, cols, variant(strip, cols))
        scores = tile.final_scores(tile.capped_scores(query, tracked))
        weights, row_sum, row_max, rescale = softmax_flashv2(scores, in_sum=row_sum, in_max=row_max)
        if (factors := tile.dropout_factors()) is not None:
            weights = weights * factors
        part = unstack(stack(weights, tile.value) @ tile.value, query)
        acc = part if acc is None else torch.addcmul(part, acc, rescale)
    out, lse = normalize(acc, row_sum, row_max)
    largest = row_max[..., 0].detach()
    return out, lse, largest, (row_sum[..., 0] * (largest - lse).exp()).detach().nan_to_num(1)


def attend_backward(p: Problem, call: Any, tracked: bool = False) -> list[Tensor | None]:
    """Takes the backward op's arguments. Gives its results, in float32 or wider."""
    p = with_mask_by_slot(p)
    program, tensors = whole_program(p)
    wanted = {*call.captured_grads, *[len(p.captured)] * call.alibi_grad}
    derivative = differentiate(program, frozenset(wanted))
    d_query, d_key, d_value, deltas = (Total(t.shape) for t in (*p[:3], call.lse))
    d_mask = Total(p.mask.shape) if call.mask_grad and p.mask is not None else None
    d_tensors = {i: Total(tensors[i].shape) for i in wanted}
    for strip in cut(p):
        here = strip.queries(p)
        query, row_lse = widen(p.query[here]) * p.score_scale(), call.lse[here].unsqueeze(3)
        blind = row_lse == -math.inf
        weight_sum = 1 if call.weight_sums is None else call.weight_sums[here].unsqueeze(3)
        d_out = widen(call.grad_out[here]).masked_fill(blind, 0) / weight_sum
        delta = (d_out * call.out[here]).sum(3, keepdim=True)
        if call.grad_lse is not None:
            delta = delta - call.grad_lse[here].unsqueeze(3).masked_fill(blind, 0) / weight_sum
        deltas.put(here, delta.squeeze(3))
        for cols in strip.tiles:
            variant = TileProgram(p, derivative.program, tensors, tracked, strip, cols)
            tile = Tile(p, strip, cols, variant)
            key, value, capped = tile.key, tile.value, tile.capped_scores(query, tracked)
            # No score is above lse, so this step gives exp(score - lse).
            weights, *_ = softmax_flashv2(
                tile.final_scores(capped), in_sum=torch.zeros_like(row_lse), in_max=row_lse
            )
            kept, d_weights = weights, unstack(stack(d_out, key) @ value.mT, query)
            if (factors := tile.dropout_factors()) is not None:
                kept, d_weights = weights * factors, d_weights * factors
            d_value.add(tile.key_index, stack(kept, key).mT @ stack(d_out, key))

            d_scores = weights * (d_weights - delta)
            if d_mask is not None:
                d_mask.add(broadcast_index(d_mask.shape, tile.index), d_scores)
            d_scores, shares = variant.pull_back(derivative, d_scores, weights != 0)
            for number, index, share in shares:
                d_tensors[number].add(index, share)
            if p.softcap is not None:
                d_scores = d_scores * (1 - finite(capped / p.softcap).square())
            d_scores = stack(d_scores, key)
            d_query.add(here, unstack(d_scores @ finite(key), query) * p.score_scale())
            d_key.add(tile.key_index, d_scores.mT @ stack(query, key))
    d_slopes = d_tensors[len(p.captured)].result(p.query)[..., 0, 0] if call.alibi_grad else None
    d_captured = [d_tensors[i].result(p.query).flatten() for i in call.captured_grads]
    return [
        *(total.result(p.query) for total in (d_query, d_key, d_value, deltas)),
        None if d_mask is None else d_mask.result(p.query),
        d_slopes,
        torch.cat(d_captured) if d_captured else None,
    ]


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
        """Sums `part` over the axes along which `result[index]` broadcasts to it."""
        total = self.result(part)
        if not any(isinstance(entry, Tensor) for entry in index):
            total[index].add_(part.sum_to_size(total[index].shape))
            return
        # Tensors may name a place twice, so the places are numbered and the parts added to them.
        places = numbered(total.shape, total.stride(), index, total)
        total.view(-1).index_add_(0, places.flatten(), part.sum_to_size(places.shape).flatten())

    def result(self, like: Tensor) -> Tensor:
        if self.tensor is None:
            self.tensor = like.new_full(self.shape, self.fill, dtype=compute_dtype(like.dtype))
        return self.tensor
