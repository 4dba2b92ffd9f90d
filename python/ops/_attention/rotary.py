"""Rotary position embedding in pure torch, as the kernels of csrc/api/append.h apply it."""

from __future__ import annotations

import torch
from torch import Tensor

from .._runtime.checks import widen


def rotate(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, first: Tensor, step: int
) -> Tensor:
    """x is [batch, tokens, heads, width]. Token t uses the tables' row first + t * step.

    Each column of the tables turns one pair of x's leading columns: two neighbours if
    `interleaved`, and else one from each half.
    """
    places = first[:, None] + torch.arange(x.shape[1], device=x.device) * step
    places = places.clamp(0, cos.shape[0] - 1)  # A place past the end is refused by the append.
    return turn(x, cos[places][:, :, None], sin[places][:, :, None], interleaved)


def turn(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """cos and sin have a column for each pair, and their other axes broadcast to x's."""
    cos, sin = widen(cos), widen(sin)
    pairs, axis = cos.shape[-1], -1 if interleaved else -2
    turned = x[..., : 2 * pairs].unflatten(-1, (pairs, 2) if interleaved else (2, pairs))
    a, b = widen(turned).unbind(axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2).to(x.dtype)
    return turned if 2 * pairs == x.shape[-1] else torch.cat([turned, x[..., 2 * pairs :]], -1)
