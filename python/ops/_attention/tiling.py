"""Cuts the scores [..., Hq, L, S] into tiles: a slab of heads, by some rows, by some columns."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

_ALL = slice(None)


class TileShape(NamedTuple):
    """Upper limits. `heads` counts the query heads of all batches."""

    heads: int
    rows: int
    cols: int


class Slab(NamedTuple):
    queries: tuple[slice, ...]  # indexes the leading axes [..., Hq]; empty for all of them
    keys: slice  # the same heads among the N key heads

    def rows(self, rows: slice) -> Any:
        """Indexes some rows of this slab in a tensor [..., Hq, L, n]."""
        return (*self.queries, ..., rows, _ALL)


def tile_shape(query: Tensor, kv_len: int, groups: int, causal: bool, split: bool) -> TileShape:
    """`split` says whether a tile may hold only some of the heads."""
    heads, q_len = max(math.prod(query.shape[:-2]), 1), max(query.size(-2), 1)
    if torch.compiler.is_compiling():  # The loops are unrolled, so each tile costs compile time.
        return TileShape(heads, 1024, max(kv_len, 1))
    if query.is_cpu:
        # Scores should stay in cache between the matmuls. Tall tiles multiply faster, but waste
        # more work along the diagonal.
        budget, rows = torch.get_num_threads() << 20, max(64, (256 if causal else 2048) // groups)
    else:
        budget, rows = 1 << 25, 1024  # Each launch needs enough work to pay for itself.
    rows, cols = min(rows, q_len), max(min(kv_len, 512), 1)
    if split:
        heads = min(heads, max(budget // (rows * cols * groups), 1) * groups)
    rows = min(rows, max(64, budget // (heads * cols)))
    return TileShape(heads, rows, max(256, budget // (heads * rows)))


def slabs(leading: torch.Size, groups: int, most_heads: int) -> Iterator[Slab]:
    """Runs of consecutive heads, in order. `most_heads` is a multiple of `groups`, or all heads."""
    if math.prod(leading) <= most_heads:
        yield Slab((), _ALL)
        return
    steps: list[int] = []
    room = most_heads
    for size in reversed(leading):
        steps.insert(0, min(size, room))
        room = max(room // size, 1)
    cuts = [
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(leading, steps, strict=True)
    ]
    first = 0
    for queries in itertools.product(*cuts):
        # A list, because torch 2.7 cannot trace math.prod of a generator.
        count = math.prod([cut.stop - cut.start for cut in queries]) // groups
        yield Slab(queries, slice(first, first + count))
        first += count


def mask_slab(mask: Tensor | None, slab: Slab) -> Tensor | None:
    """The view of a mask, which has the scores' rank, that broadcasts to one slab."""
    if mask is None or not slab.queries:
        return mask
    return mask[tuple(_ALL if mask.size(i) == 1 else cut for i, cut in enumerate(slab.queries))]


def mask_tile(mask: Tensor, rows: slice, cols: slice) -> Tensor:
    return mask[..., _ALL if mask.size(-2) == 1 else rows, _ALL if mask.size(-1) == 1 else cols]
