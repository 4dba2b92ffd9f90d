"""Lays out the softmax step's tensors for csrc/api/softmax.h and launches it."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from .._runtime.launch import DTYPE_CODES, kernels
from .._runtime.layout import as_rows, dense_strides, empty
from .._runtime.operator import Call
from .checks import leading_shape
from .reference import NZ_WIDTH

Dense = tuple[tuple[int, ...], torch.dtype, tuple[int, ...]]  # Shape, dtype and strides.


def forward(
    backend: str, call: Call, *, in_place: bool = False, wants_tile_max: bool = False
) -> tuple[Tensor, ...]:
    """y, sum, max, exp_max and perhaps tile_max. In place, the first three may be copies."""
    x, in_sum, in_max, layout, valid_cols = call
    state = () if in_sum is None else (in_sum.shape[-1], in_sum.dtype)
    rows, cols, nz_rows, dtype, state_dtype, width, tile, statistic = _plan(
        x.shape, x.dtype, layout, *state
    )
    shape, kind, strides = statistic
    x_pitch = cols
    if not x.is_contiguous():
        x, x_pitch = _tile(x, layout)
    if state:
        in_sum, in_max = in_sum.contiguous(), in_max.contiguous()
    if in_place:
        y, y_pitch, sum, max = x, x_pitch, in_sum, in_max
    else:
        y, y_pitch = empty(x, *tile), cols
        sum, max = empty(x, shape, kind, strides), empty(x, shape, kind, strides)
    exp_max = empty(x, shape, kind, strides)
    tile_max = empty(x, shape, kind, strides) if wants_tile_max else None
    if rows:
        kernels[backend].softmax(
            dtype,  # Python passes more than 15 keywords by way of a dict, which is slow.
            rows=rows,
            cols=cols,
            valid_cols=cols if valid_cols is None else valid_cols,
            nz_rows=nz_rows,
            x=x,
            x_pitch=x_pitch,
            y=y,
            y_pitch=y_pitch,
            state_dtype=state_dtype,
            state_width=width,
            in_sum=in_sum,
            in_max=in_max,
            sum=sum,
            max=max,
            exp_max=exp_max,
            tile_max=tile_max,
        )
    return (y, sum, max, exp_max) if tile_max is None else (y, sum, max, exp_max, tile_max)


@functools.lru_cache(maxsize=256)
def _plan(
    shape: torch.Size,
    dtype: torch.dtype,
    layout: str,
    width: int = 1,
    state_dtype: torch.dtype = torch.float32,
) -> tuple[int, int, int, int, int, int, Dense, Dense]:
    leading = leading_shape(shape, layout)
    statistic = *leading, width
    return (
        math.prod(leading),
        *_columns_and_nz_rows(shape, layout),
        DTYPE_CODES[dtype],
        DTYPE_CODES[state_dtype],
        width,
        (tuple(shape), dtype, dense_strides(shape)),
        (statistic, state_dtype, dense_strides(statistic)),
    )


def backward(
    backend: str, call: Call, grad_x: Tensor, grad_in_sum: Tensor, grad_in_max: Tensor
) -> None:
    if not (rows := call.tile_max.shape[:-1].numel()):
        return
    cols, nz_rows = _columns_and_nz_rows(call.x.shape, call.layout)
    x, x_pitch = _tile(call.x, call.layout)
    grad_y, grad_y_pitch = (None, 0) if call.grad_y is None else _tile(call.grad_y, call.layout)
    kernels[backend].softmax_backward(
        dtype=DTYPE_CODES[x.dtype],
        rows=rows,
        cols=cols,
        valid_cols=cols if call.valid_cols is None else call.valid_cols,
        nz_rows=nz_rows,
        x=x,
        x_pitch=x_pitch,
        grad_y=grad_y,
        grad_y_pitch=grad_y_pitch,
        grad_x=grad_x,
        tile_max=_first_of_repeats(call.tile_max),
        in_sum=_first_of_repeats(call.in_sum),
        in_max=_first_of_repeats(call.in_max),
        grad_sum=_sum_of_repeats(call.grad_sum),
        grad_max=_sum_of_repeats(call.grad_max),
        grad_exp_max=_sum_of_repeats(call.grad_exp_max),
        grad_tile_max=_sum_of_repeats(call.grad_tile_max),
        grad_in_sum=None if call.in_sum is None else grad_in_sum,
        grad_in_max=None if call.in_sum is None else grad_in_max,
    )


def _columns_and_nz_rows(shape: torch.Size, layout: str) -> tuple[int, int]:
    return (shape[-1], 0) if layout == "nd" else (shape[-3] * NZ_WIDTH, shape[-2])


def _tile(tile: Tensor, layout: str) -> tuple[Tensor, int]:
    return as_rows(tile) if layout == "nd" else (tile.contiguous(), NZ_WIDTH)


def _first_of_repeats(statistic: Tensor | None) -> Tensor | None:
    return None if statistic is None else statistic[..., :1].float().contiguous()


def _sum_of_repeats(grad: Tensor | None) -> Tensor | None:
    if grad is not None and grad.shape[-1] > 1:
        grad = grad.sum(-1, dtype=torch.float32)
    return None if grad is None else grad.float().contiguous()
