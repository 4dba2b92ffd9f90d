"""Cuts the scores into strips of some heads by some rows, and each strip into its visible tiles."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.torch_private import can_read
from ..problem import Problem
from ..sequences import read_spans

ALL = slice(None)
Index = tuple[Any, ...]


class TileShape(NamedTuple):
    """Upper limits."""

    heads: int  # key heads, of all batch entries together
    rows: int
    cols: int


class Strip(NamedTuple):
    sequences: slice
    key_heads: slice
    rows: slice  # tokens of query
    tiles: list[slice]  # slots. There is at least one, so that the loops need no special case.
    origin: int = 0  # A score lies on the diagonal slot - token - origin.

    def queries(self, p: Problem) -> tuple[slice, slice, slice]:
        """Indexes the strip in query, out or lse."""
        heads = slice(self.key_heads.start * p.groups(), self.key_heads.stop * p.groups())
        return self.sequences if p.query_bounds is None else ALL, heads, self.rows

    def keys(self, p: Problem, cols: slice) -> tuple[slice, slice, slice]:
        """Indexes a tile in the rows of slots."""
        return self.sequences if p.key_bounds is None else ALL, self.key_heads, cols

    def diagonals(self, cols: slice, like: Tensor) -> Tensor:
        return positions(cols, like) - (positions(self.rows, like) + self.origin)[:, None]


def tile_shape(p: Problem, split_heads: bool) -> TileShape:
    if torch.compiler.is_compiling():  # The loops are unrolled, so each tile costs compile time.
        return TileShape(max(p.key.shape[1], 1), 1024, max(p.slots(), 1))
    heads = max((1 if p.is_ragged() else p.sequences()) * p.key.shape[1], 1)
    # A CPU's tile should stay in cache. On a card, each launch must pay for itself.
    budget, rows = 1 << (20 if p.query.is_cpu else 25), 1024
    if p.query.is_cpu:  # Tall tiles multiply faster, but waste more work along a diagonal.
        banded = not (p.min_diagonal is p.max_diagonal is p.blocks is None)
        rows = max(64, (256 if banded else 1024) // p.groups())
    rows, cols = max(min(rows, p.query.shape[2]), 1), max(min(p.slots(), 512), 1)
    if split_heads:
        heads = min(heads, max(budget // (cols * _height(p, rows)), 1))
    rows = min(rows, max(64, budget // (heads * p.groups() * cols)))
    return TileShape(heads, rows, max(256, budget // (heads * _height(p, rows))))


def _height(p: Problem, rows: int) -> int:
    """Numbers held for each key: its scores, or for few queries its own widened copy."""
    return max(rows * p.groups(), p.key.shape[3])


def whole(p: Problem) -> Strip:
    """All scores of a problem that is not ragged, as one tile."""
    sizes = p.sequences(), p.key.shape[1], p.query.shape[2], p.slots()
    sequences, heads, rows, cols = [slice(0, size) for size in sizes]
    return Strip(sequences, heads, rows, [cols], cols.stop - rows.stop if p.align_ends else 0)


def cut(p: Problem, split_heads: bool = True) -> Iterator[Strip]:
    if (
        torch.jit.is_tracing() and not p.is_ragged()
    ):  # A trace follows sizes, but no loop over them.
        yield whole(p)
        return
    key_heads, shape = p.key.shape[1], tile_shape(p, split_heads)
    if p.is_ragged():
        runs = [
            (slice(n, n + 1), *spans) for n, spans in enumerate(zip(*read_spans(p), strict=True))
        ]
    elif torch.compiler.is_compiling():  # One graph serves every batch size.
        runs = [(ALL, (0, p.query.shape[2]), (0, p.slots()))]
    else:
        batches = pieces(0, p.sequences(), max(shape.heads // max(key_heads, 1), 1))
        runs = [(batch, (0, p.query.shape[2]), (0, p.slots())) for batch in batches]
    for sequences, (top, bottom), (begin, end) in runs:
        origin = end - bottom if p.align_ends else begin - top
        for heads in pieces(0, key_heads, shape.heads):
            for rows in pieces(top, bottom, shape.rows):
                start, stop = begin, end
                if p.min_diagonal is not None:
                    start = max(begin, rows.start + origin + p.min_diagonal)
                if p.max_diagonal is not None:
                    stop = min(end, rows.stop + origin + p.max_diagonal)
                strip = Strip(sequences, heads, rows, pieces(start, stop, shape.cols), origin)
                yield _without_hidden_tiles(p, strip)


def _without_hidden_tiles(p: Problem, strip: Strip) -> Strip:
    """On a card, looking would make the host wait."""
    mask, blocks, here, tiles = p.mask, p.blocks, strip.queries(p), strip.tiles
    if mask is not None and mask.dtype == torch.bool and mask.is_cpu and can_read(mask):
        tiles = [cols for cols in tiles if mask[broadcast_index(mask.shape, (*here, cols))].any()]
    if blocks is not None and blocks.is_cpu and can_read(blocks):
        states = blocks[broadcast_index(blocks.shape, here[:2])]
        states = states[:, :, _blocks_of(strip.rows, p.block_queries)]
        tiles = [cols for cols in tiles if states[..., _blocks_of(cols, p.block_keys)].any()]
    return strip._replace(tiles=tiles or [slice(0, 0)])


def _blocks_of(part: slice, size: int) -> slice:
    return slice(part.start // size, -(-part.stop // size))


def pieces(start: int, stop: int, most: int) -> list[slice]:
    """An empty range gives one empty piece."""
    return [slice(at, min(at + most, stop)) for at in range(start, stop, most)] or [slice(0, 0)]


def broadcast_index(shape: Any, index: tuple[slice, ...]) -> tuple[slice, ...]:
    """`index`, for a tensor whose axes of size 1 are to broadcast."""
    return tuple([ALL if shape[axis] == 1 else part for axis, part in enumerate(index)])


def positions(part: slice, like: Tensor) -> Tensor:
    return torch.arange(part.start, part.stop, device=like.device)
