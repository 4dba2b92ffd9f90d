"""Reads FlexAttention's BlockMask: which tiles to compute, and which scores of each are visible."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .problem import Problem
from .sequences import to_list
from .strips import Strip, broadcast_index, pieces, positions
from .tile import Index

HIDDEN, PARTIAL, FULL = 0, 1, 2
_LEAST = 128  # Smaller blocks are pooled: each tile costs a few calls of torch.
_SHORT_RUN = 3  # Masking this many blocks needlessly costs less than one more tile.


class Blocks:
    def __init__(self, block_mask: Any, mask_of_tile: Callable[[Index], Tensor]) -> None:
        self.size: tuple[int, int] = tuple(block_mask.BLOCK_SIZE)
        self.mask_of_tile = mask_of_tile
        self.full_tiles: set[tuple[int, ...]] = set()
        lengths = block_mask.shape[-2:]
        rows, cols = [-(-length // size) for length, size in zip(lengths, self.size, strict=True)]
        listed = _listed(block_mask.kv_num_blocks, block_mask.kv_indices, cols)
        self.states = listed * PARTIAL  # [batch or 1, heads or 1, rows, cols]
        if block_mask.full_kv_num_blocks is not None:
            full = _listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, cols)
            self.states = torch.maximum(self.states, full * FULL)
        self.states = self.states[(None,) * (4 - self.states.dim())][:, :, :rows]

    def visible(self, index: Index) -> Tensor | None:
        if self.full_tiles and tuple(part.start for part in index) in self.full_tiles:
            return None
        states = self.states[broadcast_index(self.states.shape, index[:2])]
        for axis, size in enumerate(self.size, 2):
            first = index[axis].start // size
            if index[axis].stop <= (first + 1) * size:
                states = states.narrow(axis, first, 1)
            else:
                states = states.index_select(axis, positions(index[axis], states) // size)
        return (states == FULL) | ((states == PARTIAL) & self.mask_of_tile(index))

    def strips(self, p: Problem, most_scores: int) -> list[Strip]:
        """Each tile is a run of visible blocks. On a card, reading them waits."""
        height, width = [size * max(_LEAST // size, 1) for size in self.size]
        states = to_list(self._pooled(p.groups, height // self.size[0], width // self.size[1]))
        batches = pieces(0, p.sequences, p.sequences if len(states) == 1 else 1)
        key_heads = p.key.shape[1]
        head_runs = pieces(0, key_heads, key_heads if len(states[0]) == 1 else 1)
        heads = batches[0].stop * head_runs[0].stop * p.groups
        rows = max(min(height, p.query.shape[2]), p.key.shape[3] // p.groups)
        most = width * max(most_scores // (heads * rows * width), 1)

        strips = []
        for batch, by_head in zip(batches, states, strict=True):
            for head_run, by_row in zip(head_runs, by_head, strict=True):
                for top, row in zip(pieces(0, p.query.shape[2], height), by_row, strict=True):
                    strip, stop = Strip(batch, head_run, top, []), 0
                    corner = tuple(part.start for part in strip.queries(p))
                    for state, blocks in _runs(row):
                        start, stop = stop, min(stop + width * blocks, p.slots)
                        tiles = pieces(start, stop, most) if state != HIDDEN else []
                        strip.tiles.extend(tiles)
                        if state == FULL:
                            self.full_tiles.update((*corner, cols.start) for cols in tiles)
                    if strip.tiles:
                        strips.append(strip)
        return strips

    def _pooled(self, groups: int, rows: int, cols: int) -> Tensor:
        """The states of larger blocks, each of the heads that share a key head."""
        pool = groups if self.states.shape[1] > 1 else 1, rows, cols
        if pool == (1, 1, 1):
            return self.states
        states = self.states.cpu().float()
        most, least = [
            sign * torch.nn.functional.max_pool3d(sign * states, pool, ceil_mode=True)
            for sign in (1, -1)
        ]
        return torch.where(most == least, most, PARTIAL).int()


def _runs(row: list[int]) -> list[tuple[int, int]]:
    """(state, number of blocks). A short run of full blocks joins the partial ones beside it."""
    runs: list[tuple[int, int]] = []
    for state, run in itertools.groupby(row):
        blocks = len(list(run))
        if runs and _joins(state, blocks) and _joins(*runs[-1]):
            state, blocks = PARTIAL, blocks + runs.pop()[1]
        runs.append((state, blocks))
    return runs


def _joins(state: int, blocks: int) -> bool:
    return state == PARTIAL or (state == FULL and blocks <= _SHORT_RUN)


def _listed(counts: Tensor, indices: Tensor, cols: int) -> Tensor:
    """1 for each block among the first `counts` of a row of `indices`, and else 0."""
    used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    places = torch.where(used & (indices >= 0) & (indices < cols), indices, cols).long()
    listed = indices.new_zeros((*places.shape[:-1], cols + 1), dtype=torch.uint8)
    return listed.scatter(-1, places, 1)[..., :cols]
