"""Dropout as a hash of a seed and a score's place. csrc/api/attention.h defines it."""

from __future__ import annotations

import torch
from torch import Tensor

# Odd, with well-spread bits: 2^32 times the fractions of the golden ratio and of sqrt(3).
_MULTIPLIERS = 0x9E3779B9 - (1 << 32), 0xBB67AE85 - (1 << 32)
_INVERSES = [(pow(m, -1, 1 << 32) + (1 << 31)) % (1 << 32) - (1 << 31) for m in _MULTIPLIERS]


def threshold_and_scale(p: float) -> tuple[int, float]:
    """The least draw that is kept, and the factor for it."""
    return min(round(p * (1 << 24)), (1 << 24) - 1) * 256 - (1 << 31), 1 / (1 - p) if p < 1 else 0.0


def keep_factors(
    p: float, seeds: Tensor, heads: Tensor, rows: Tensor, cols: Tensor, dtype: torch.dtype
) -> Tensor:
    """[seeds, heads, rows, cols]: 0 for a dropped weight and 1 / (1 - p) for a kept one."""
    base = _mix(_mix(seeds)[:, None] + heads.int())[..., None]
    by_row, by_col = _mix(base + rows.int()) | 1, _mix(_mix(base) + cols.int()) | 1
    threshold, scale = threshold_and_scale(p)
    return (by_row[..., :, None] * by_col[..., None, :] >= threshold).to(dtype) * scale


def seeds_from_head(seeds: Tensor, first: int) -> Tensor:
    """The seeds that drop for head h what `seeds` drop for head `first + h`."""
    # This undoes _mix step by step. _fold is its own inverse.
    return _fold(_fold(_fold(_mix(seeds) + first) * _INVERSES[1]) * _INVERSES[0])


def _mix(x: Tensor) -> Tensor:
    """Every bit of the result depends on every bit of x."""
    return _fold(_fold(_fold(x) * _MULTIPLIERS[0]) * _MULTIPLIERS[1])


def _fold(x: Tensor) -> Tensor:
    return x ^ (x // 0x10000 & 0xFFFF)  # On a card, a shift would leave the AI cores.
