"""The online softmax step and its derivatives in pure torch: the definition of the op."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._runtime.checks import compute_dtype

NZ_WIDTH = 16


class Step:
    """One step, in the compute type, on the valid columns as ND rows with [..., M, 1] state.

    Everything here is differentiable, so autograd through `gradients` and `tangents` gives the
    higher derivatives.
    """

    def __init__(
        self,
        x: Tensor,
        in_sum: Tensor | None,
        in_max: Tensor | None,
        layout: str,
        valid_cols: int | None,
    ) -> None:
        self._like, self._nz, self._valid_cols = x, layout == "nz", valid_cols
        self._dtype = compute_dtype(x.dtype)
        self._state_dtype = self._dtype if in_sum is None else in_sum.dtype
        self._state_width = 1 if in_sum is None else in_sum.shape[-1]

        self.x = self._read_tile(x)
        nothing = self.x.new_full((*self.x.shape[:-1], 1), -math.inf)
        self.in_sum = torch.zeros_like(nothing) if in_sum is None else self._read_state(in_sum)
        self.in_max = nothing if in_max is None else self._read_state(in_max)

        self.tile_max = self.x.amax(-1, keepdim=True) if self.x.shape[-1] else nothing
        self.max = torch.maximum(self.tile_max, self.in_max)
        self.masked = self.max == -math.inf
        shift = self.max.masked_fill(self.masked, 0)  # Keeps -inf - -inf out of masked rows.
        self.y = (self.x - shift).exp()
        self.exp_max = (self.in_max - shift).exp()

    def outputs(self) -> tuple[Tensor, ...]:
        """y, sum, max, exp_max and tile_max, in the caller's forms."""
        total = self.exp_max * self.in_sum + self.y.sum(-1, keepdim=True)
        return self._write(self.y, total, self.max, self.exp_max, self.tile_max)

    def gradients(
        self,
        grad_y: Tensor | None,
        grad_sum: Tensor | None,
        grad_max: Tensor | None,
        grad_exp_max: Tensor | None,
        grad_tile_max: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For x, in_sum and in_max. The last two are [..., M, 1], in the compute type."""
        d_y = self._unmasked(None if grad_y is None else self._read_tile(grad_y))
        d_sum, d_max, d_exp_max, d_tile_max = (
            self._unmasked(None if grad is None else grad.to(self._dtype).sum(-1, keepdim=True))
            for grad in (grad_sum, grad_max, grad_exp_max, grad_tile_max)
        )
        through_y = (d_y + d_sum) * self.y
        through_exp = (d_exp_max + d_sum * self.in_sum) * self.exp_max
        to_max = d_max - through_y.sum(-1, keepdim=True) - through_exp
        ties, count, share = self._routes_of_max()
        grad_x = through_y + torch.where(ties, (d_tile_max + share * to_max) / count, 0)
        return self._write_tile(grad_x), d_sum * self.exp_max, through_exp + (1 - share) * to_max

    def tangents(
        self, x: Tensor | None = None, in_sum: Tensor | None = None, in_max: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Of the five outputs, given those of the inputs."""
        d_x = self._unmasked(None if x is None else self._read_tile(x))
        d_in_sum = self._unmasked(None if in_sum is None else self._read_state(in_sum))
        d_in_max = self._unmasked(None if in_max is None else self._read_state(in_max))
        ties, count, share = self._routes_of_max()
        d_tile_max = torch.where(ties, d_x, 0).sum(-1, keepdim=True) / count
        d_max = share * d_tile_max + (1 - share) * d_in_max
        d_y = self.y * (d_x - d_max)
        d_exp_max = self.exp_max * (d_in_max - d_max)
        d_sum = d_exp_max * self.in_sum + self.exp_max * d_in_sum + d_y.sum(-1, keepdim=True)
        return self._write(d_y, d_sum, d_max, d_exp_max, d_tile_max)

    def _routes_of_max(self) -> tuple[Tensor, Tensor, Tensor]:
        """Where tile_max is attained, how often, and its share of max, as torch splits ties."""
        ties = self.x == self.tile_max
        count = ties.sum(-1, keepdim=True).clamp(min=1)
        above, level = self.tile_max > self.in_max, self.tile_max == self.in_max
        return ties, count, above.to(self._dtype) + level.to(self._dtype) / 2

    def _unmasked(self, derivative: Tensor | None) -> Tensor:
        if derivative is None:
            return torch.zeros_like(self.max)
        return torch.where(self.masked, 0, derivative)

    def _read_tile(self, tile: Tensor) -> Tensor:
        if self._nz:
            *batch, blocks, rows, _ = tile.shape
            tile = tile.transpose(-3, -2).reshape(*batch, rows, blocks * NZ_WIDTH)
        if self._valid_cols is not None:
            tile = tile.narrow(-1, 0, self._valid_cols)
        return tile.to(self._dtype)

    def _read_state(self, state: Tensor) -> Tensor:
        return state.narrow(-1, 0, 1).to(self._dtype)

    def _write_tile(self, tile: Tensor) -> Tensor:
        shape: Any = self._like.shape
        cols = shape[-3] * NZ_WIDTH if self._nz else shape[-1]
        tile = tile.to(self._like.dtype)
        if self._valid_cols is not None:
            tile = torch.nn.functional.pad(tile, (0, cols - self._valid_cols))
        if self._nz:
            tile = tile.reshape(*tile.shape[:-1], shape[-3], NZ_WIDTH).transpose(-3, -2)
        return tile.contiguous()

    def _write(self, tile: Tensor, *statistics: Tensor) -> tuple[Tensor, ...]:
        repeats = [1] * (self.x.dim() - 1) + [self._state_width]
        return self._write_tile(tile), *(
            s.to(self._state_dtype).repeat(repeats) for s in statistics
        )
