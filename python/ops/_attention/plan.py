"""Which tiles of the score matrix are computed, and what happens to the scores in each."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .._runtime.torch_private import transform_active
from .tiling import Slab, TileShape, mask_tile, slabs

ScoreMod = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Plan:
    """Everything about one attention call but its tensors.

    Query i sees key j if `min_diagonal <= j - i <= max_diagonal`; None is no limit.
    """

    scale: float
    tile: TileShape
    groups: int = 1  # query heads for each key head
    min_diagonal: int | None = None
    max_diagonal: int | None = None
    q_offset: int = 0
    softcap: float | None = None
    score_mod: ScoreMod | None = None
    dropout_p: float = 0.0
    dropout_seed: int | None = None  # None draws from the device's default generator

    def slabs(self, query: Tensor) -> Iterator[Slab]:
        return slabs(query.shape[:-2], self.groups, self.tile.heads)

    def tiles(self, q_len: int, kv_len: int) -> Iterator[tuple[slice, list[slice]]]:
        """Yields each block of queries with the blocks of keys that it can see.

        Where there is nothing to see the block is empty, so that the loops need no special case.
        """
        _, height, width = self.tile
        for top in range(0, max(q_len, 1), height):
            bottom = min(top + height, q_len)
            start = 0 if self.min_diagonal is None else max(top + self.min_diagonal, 0)
            stop = kv_len if self.max_diagonal is None else min(bottom + self.max_diagonal, kv_len)
            blocks = [slice(left, min(left + width, stop)) for left in range(start, stop, width)]
            yield slice(top, bottom), blocks or [slice(0, 0)]

    def crosses_a_diagonal(self, rows: slice, cols: slice) -> bool:
        """Whether causality or the window hides part of this tile."""
        low, high = self.min_diagonal, self.max_diagonal
        return (high is not None and cols.stop - 1 - rows.start > high) or (
            low is not None and cols.start - (rows.stop - 1) < low
        )

    def may_hide_a_row(self, rows: slice, kv_len: int) -> bool:
        """Whether one of these queries may see no key even without a mask."""
        return (
            self.score_mod is not None
            or (self.max_diagonal is not None and rows.start + self.max_diagonal < 0)
            or (self.min_diagonal is not None and rows.stop + self.min_diagonal > kv_len)
        )

    @property
    def modifies(self) -> bool:
        return self.softcap is not None or self.score_mod is not None

    def modify(self, scores: Tensor, rows: slice, cols: slice) -> Tensor:
        """Applies softcap, then score_mod."""
        if self.softcap is not None:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        if self.score_mod is None or not scores.numel():
            return scores
        first, last = rows.start + self.q_offset, rows.stop + self.q_offset
        q_pos = torch.arange(first, last, device=scores.device).unsqueeze(1)
        kv_pos = torch.arange(cols.start, cols.stop, device=scores.device).unsqueeze(0)
        # A copy, which score_mod may write to or keep: the next tile reuses this memory.
        modified = self.score_mod(scores.clone(), q_pos, kv_pos)
        if not isinstance(modified, Tensor) or not modified.is_floating_point():
            got = modified.dtype if isinstance(modified, Tensor) else type(modified).__name__
            raise TypeError(f"flash_attention: score_mod must return a float tensor, got {got}")
        if modified.shape != scores.shape:
            raise ValueError(
                "flash_attention: score_mod must return the shape of its scores, "
                f"{list(scores.shape)}, got {list(modified.shape)}"
            )
        # The tile is about to be overwritten, and this one may be the caller's or autograd's.
        return modified.to(scores.dtype, memory_format=torch.contiguous_format, copy=True)

    def hide(self, scores: Tensor, mask: Tensor | None, rows: slice, cols: slice) -> Tensor:
        """Applies the mask, causality and the window. May overwrite `scores`."""
        if mask is not None:
            mask = mask_tile(mask, rows, cols)
            if mask.dtype == torch.bool:
                scores = torch.where(mask, scores, -math.inf)
            else:
                scores = scores + mask.to(scores.dtype)
            scores = scores.contiguous()  # a transposed mask passes its layout on

        # Zeroing a triangle and adding -inf to it drops any NaN, as masked_fill_ would, in a tenth
        # of the time. Only the columns that the diagonal crosses are touched.
        height, width = scores.shape[-2:]
        shift = rows.start - cols.start
        # vmap has no rule for the in-place forms.
        tril, triu = (
            (Tensor.tril, Tensor.triu) if transform_active() else (Tensor.tril_, Tensor.triu_)
        )
        if self.max_diagonal is not None and (first := self.max_diagonal + shift + 1) < width:
            scores = tril(scores, first - 1)
            edge = scores[..., max(first, 0) :]
            edge.add_(_minus_infinity(edge).triu_(min(first, 0)))
        if self.min_diagonal is not None and (last := self.min_diagonal + shift - 1) + height > 0:
            scores = triu(scores, last + 1)
            edge = scores[..., : last + height]
            edge.add_(_minus_infinity(edge).tril_(last))
        return scores

    def dropout_generator(self, device: torch.device) -> torch.Generator | None:
        """A generator that gives every pass over the tiles the same dropout masks."""
        if self.dropout_seed is None:
            return None
        return torch.Generator(device).manual_seed(self.dropout_seed)

    def dropout_factors(self, tile: Tensor, generator: torch.Generator | None) -> Tensor:
        """0 for each dropped weight of the next tile and 1 / (1 - p) for each kept one."""
        draws = torch.rand(tile.shape, generator=generator, dtype=tile.dtype, device=tile.device)
        boost = 1 / (1 - self.dropout_p) if self.dropout_p < 1 else 0.0
        return (draws >= self.dropout_p).to(tile.dtype) * boost


def _minus_infinity(tile: Tensor) -> Tensor:
    return torch.full(tile.shape[-2:], -math.inf, dtype=tile.dtype, device=tile.device)
