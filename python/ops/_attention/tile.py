"""One tile of scores, from its queries and keys.

Scores are [batch, heads, rows, cols]. For the matmuls the query heads that share a key head are
stacked, [batch, key heads, groups * rows, cols], so that keys are never repeated. All arithmetic is
float32 or wider.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._runtime.checks import compute_dtype
from .dropout import keep_factors
from .problem import Problem
from .strips import Strip, broadcast_index, positions

Index = tuple[slice, ...]


def _call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


@dataclass
class Mods:
    """What the loop can do and the op cannot. An index is a tile's place among all scores."""

    score: Callable[[Tensor, Index, Callable[..., Any]], Tensor] | None = None
    visible: Callable[[Index], Tensor | None] | None = None
    tracked: bool = False  # Whether autograd or a compiler follows the loop itself.
    # `score` gets this as its last argument, and calls the user's function through it.
    run: Callable[..., Any] = _call

    def modified(self, scores: Tensor, index: Index) -> Tensor:
        if self.score is None or not scores.numel():
            return scores
        return self.score(scores, index, self.run)


class Tile:
    def __init__(self, p: Problem, mods: Mods, strip: Strip, cols: slice) -> None:
        self.p, self.mods, self.strip, self.cols = p, mods, strip, cols
        self.index = (*strip.queries(p), cols)
        self.key, self.value = self._read(p.key), self._read(p.value)
        self.visible = self._visible()

    def capped_scores(self, query: Tensor, for_derivative: bool) -> Tensor:
        """Takes the strip's scaled queries."""
        if self.mods.tracked:
            # A hidden key's gradient is 0, but 0 * NaN is not. So NaN goes round the matmul.
            poison = (self.key - self.key).detach().sum(-1)[..., None, :]
            scores = stack(query, self.key) @ finite(self.key).mT + poison
        else:
            scores = stack(query, self.key) @ self.key.mT
        scores, softcap = unstack(scores, query), self.p.softcap
        curved = softcap is not None or self.mods.score is not None
        if for_derivative and curved and self.visible is not None:
            scores = torch.where(self.visible, scores, finite(scores))
        return scores if softcap is None else torch.tanh(scores / softcap) * softcap

    def masked(self, scores: Tensor) -> Tensor:
        """Applies ALiBi, the mask, causality and the window."""
        slopes, mask = self.p.alibi_slopes, self.p.mask
        if slopes is not None:
            slopes = slopes[self.slopes_index()].to(scores.dtype)
            scores = scores - slopes[..., None, None] * self.distances()
        if mask is not None and mask.dtype != torch.bool:
            scores = scores + mask[broadcast_index(mask.shape, self.index)].to(scores.dtype)
        return scores if self.visible is None else torch.where(self.visible, scores, -math.inf)

    def slopes_index(self) -> Index:
        assert self.p.alibi_slopes is not None
        return broadcast_index(self.p.alibi_slopes.shape, (self.strip.sequences, self.index[1]))

    def distances(self) -> Tensor:
        return (self._diagonals() - self.p.alibi_diagonal).abs()

    def dropout_factors(self) -> Tensor | None:
        if self.p.dropout_seeds is None:
            return None
        batch, *places = self.index
        heads, rows, cols = [positions(part, self.key) for part in places]
        seeds = self.p.dropout_seeds[batch]
        return keep_factors(self.p.dropout_p, seeds, heads, rows, cols, self.key.dtype)

    def _read(self, tensor: Tensor) -> Tensor:
        table = self.p.block_table
        if table is None:
            return widen(tensor[self.strip.keys(self.p, self.cols)])
        slots, size = positions(self.cols, tensor), tensor.shape[2]
        pages = table[self.strip.sequences.start][slots // size]
        return widen(tensor[pages, self.strip.key_heads, slots % size].transpose(0, 1)[None])

    def _diagonals(self) -> Tensor:
        rows, cols = positions(self.strip.rows, self.key), positions(self.cols, self.key)
        return cols - (rows + self.strip.origin)[:, None]

    def _visible(self) -> Tensor | None:
        """None if every score is."""
        p, rows, cols, origin = self.p, self.strip.rows, self.cols, self.strip.origin
        parts = [None if self.mods.visible is None else self.mods.visible(self.index)]
        low, high = p.min_diagonal, p.max_diagonal
        always = torch.jit.is_tracing()  # A trace may be run at other lengths.
        if low is not None and (always or cols.start - (rows.stop - 1) - origin < low):
            parts.append(self._diagonals() >= low)
        if high is not None and (always or cols.stop - 1 - rows.start - origin > high):
            parts.append(self._diagonals() <= high)
        if p.mask is not None and p.mask.dtype == torch.bool:
            parts.append(p.mask[broadcast_index(p.mask.shape, self.index)])
        visible = None
        for part in parts:
            if part is not None:
                visible = part if visible is None else visible & part
        return visible


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(compute_dtype(tensor.dtype))


def finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0, 0, 0)


def stack(tile: Tensor, key: Tensor) -> Tensor:
    batch, heads, rows, width = tile.shape
    return tile.reshape(batch, key.shape[1], heads * rows // max(key.shape[1], 1), width)


def unstack(tile: Tensor, query: Tensor) -> Tensor:
    return tile.reshape(*query.shape[:3], tile.shape[3])
