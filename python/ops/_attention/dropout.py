"""Dropout as a hash of a seed and a score's place, so that any tiling drops the same weights."""

from __future__ import annotations

import torch
from torch import Tensor

# Odd, with well-spread bits: 2^32 times the fractions of the golden ratio and of sqrt(3).
_MULTIPLIERS = 0x9E3779B9 - (1 << 32), 0xBB67AE85 - (1 << 32)


def draw_seeds(query: Tensor) -> Tensor:
    """One for each batch entry, from the default generator of query's device."""
    shape = query.shape[:1]
    return torch.randint(-(1 << 31), (1 << 31) - 1, shape, dtype=torch.int32, device=query.device)


def keep_factors(
    p: float, seeds: Tensor, heads: Tensor, rows: Tensor, cols: Tensor, dtype: torch.dtype
) -> Tensor:
    """[seeds, heads, rows, cols]: 0 for a dropped weight and 1 / (1 - p) for a kept one."""
    by_head = _mix(_mix(seeds)[:, None] + heads.int())[..., None]
    by_row, by_col = _mix(by_head + rows.int()), _mix(_mix(by_head) + cols.int())
    bits = _scramble(by_row[..., :, None] + by_col[..., None, :])
    threshold = min(int(p * (1 << 32)) - (1 << 31), (1 << 31) - 1)
    return (bits >= threshold).to(dtype) * (1 / (1 - p) if p < 1 else 0.0)


def _mix(x: Tensor) -> Tensor:
    """Every bit of the result depends on every bit of x."""
    return _fold(_scramble(_fold(x)))


def _scramble(x: Tensor) -> Tensor:
    """The high bits of the result depend on every bit of x."""
    return _fold(x * _MULTIPLIERS[0]) * _MULTIPLIERS[1]


def _fold(x: Tensor) -> Tensor:
    return x ^ ((x >> 16) & 0xFFFF)
