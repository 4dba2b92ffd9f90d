"""One tile of scores, from its queries and keys.

Scores are [batch, heads, rows, cols]. For the matmuls the query heads that share a key head are
stacked, [batch, key heads, groups * rows, cols], so that keys are never repeated. All arithmetic is
float32 or wider.
"""

from __future__ import annotations

import functools
import math
import operator

import torch
from torch import Tensor

from ..._runtime.checks import widen
from ..problem import FULL, HIDDEN, Problem
from .dropout import keep_factors
from .places import read
from .strips import Index, Strip, broadcast_index, positions
from .variant import TileVariant


class Tile:
    def __init__(self, p: Problem, strip: Strip, cols: slice, variant: TileVariant) -> None:
        self.p, self.strip, self.cols, self.variant = p, strip, cols, variant
        self.index = (*strip.queries(p), cols)
        self.key_index = self._key_index()
        self.key, self.value = (widen(read(t, self.key_index)) for t in (p.key, p.value))
        self.visible = self._visible()

    def capped_scores(self, query: Tensor, tracked: bool) -> Tensor:
        """Takes the strip's scaled queries. `tracked` says that autograd follows these steps."""
        if tracked:
            # A hidden key's gradient is 0, but 0 * NaN is not. So NaN goes round the matmul.
            poison = (self.key - self.key).detach().sum(-1)[..., None, :]
            scores = unstack(stack(query, self.key) @ finite(self.key).mT + poison, query)
            if self.visible is not None:
                scores = torch.where(self.visible, scores, finite(scores))
        else:
            scores = unstack(stack(query, self.key) @ self.key.mT, query)
        softcap = self.p.softcap
        return scores if softcap is None else torch.tanh(scores / softcap) * softcap

    def final_scores(self, capped: Tensor) -> Tensor:
        """Applies the variant and the mask, and hides what is not visible."""
        scores, mask = self.variant.modified(capped, self.visible), self.p.mask
        if mask is not None and mask.dtype != torch.bool:
            scores = scores + mask[broadcast_index(mask.shape, self.index)].to(scores.dtype)
        return scores if self.visible is None else torch.where(self.visible, scores, -math.inf)

    def dropout_factors(self) -> Tensor | None:
        if self.p.dropout_seeds is None:
            return None
        batch, *places = self.index
        heads, rows, cols = [positions(part, self.key) for part in places]
        seeds = self.p.dropout_seeds[batch]
        return keep_factors(self.p.dropout_p, seeds, heads, rows, cols, self.key.dtype)

    def _key_index(self) -> Index:
        table, strip = self.p.block_table, self.strip
        if table is None:
            return strip.keys(self.p, self.cols)
        slots, size = positions(self.cols, table).int(), self.p.key.shape[2]
        pages = table[strip.sequences][:, slots // size]
        return pages[:, None], positions(strip.key_heads, table)[:, None], slots % size

    def _visible(self) -> Tensor | None:
        """None if every score is."""
        p, rows, cols, origin = self.p, self.strip.rows, self.cols, self.strip.origin
        parts = [self._visible_in_blocks()]
        low, high = p.min_diagonal, p.max_diagonal
        always = torch.jit.is_tracing()  # A trace may be run at other lengths.
        if low is not None and (always or cols.start - (rows.stop - 1) - origin < low):
            parts.append(self.strip.diagonals(cols, p.query) >= low)
        if high is not None and (always or cols.stop - 1 - rows.start - origin > high):
            parts.append(self.strip.diagonals(cols, p.query) <= high)
        if p.mask is not None and p.mask.dtype == torch.bool:
            parts.append(p.mask[broadcast_index(p.mask.shape, self.index)])
        given = [part for part in parts if part is not None]
        return functools.reduce(operator.and_, given) if given else None

    def _visible_in_blocks(self) -> Tensor | None:
        p, in_partial = self.p, self.variant.visible()
        if p.blocks is None:
            return in_partial
        states = p.blocks[broadcast_index(p.blocks.shape, self.index[:2])]
        states = states.index_select(2, positions(self.strip.rows, states).int() // p.block_queries)
        states = states.index_select(3, positions(self.cols, states).int() // p.block_keys)
        shown = states != HIDDEN
        return shown if in_partial is None else (states == FULL) | (shown & in_partial)


def finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0, 0, 0)


def stack(tile: Tensor, key: Tensor) -> Tensor:
    batch, heads, rows, width = tile.shape
    return tile.reshape(batch, key.shape[1], heads * rows // max(key.shape[1], 1), width)


def unstack(tile: Tensor, query: Tensor) -> Tensor:
    return tile.reshape(*query.shape[:3], tile.shape[3])
