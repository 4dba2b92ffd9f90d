"""Lays out the softmax step's tensors for csrc/api/softmax.h and launches it."""

from __future__ import annotations

import torch
from torch import Tensor

from .._runtime.launch import DTYPE_CODES, kernels
from .._runtime.layout import as_rows, row_pitch
from .._runtime.operator import Call
from .reference import NZ_WIDTH


def forward(
    backend: str,
    call: Call,
    y: Tensor,
    sum: Tensor,
    max: Tensor,
    exp_max: Tensor,
    tile_max: Tensor | None = None,
) -> None:
    """Fills the outputs. y needs a row pitch; the rest are dense."""
    x, in_sum, in_max, layout, valid_cols = call
    width = sum.shape[-1]
    if not (rows := sum.numel() // width):
        return
    cols, nz_rows = _columns_and_nz_rows(x, layout)
    x, x_pitch = _tile(x, layout)
    kernels[backend].softmax(
        dtype=DTYPE_CODES[x.dtype],
        rows=rows,
        cols=cols,
        valid_cols=cols if valid_cols is None else valid_cols,
        nz_rows=nz_rows,
        x=x,
        x_pitch=x_pitch,
        y=y,
        y_pitch=row_pitch(y),
        state_dtype=DTYPE_CODES[sum.dtype],
        state_width=width,
        in_sum=None if in_sum is None else in_sum.contiguous(),
        in_max=None if in_max is None else in_max.contiguous(),
        sum=sum,
        max=max,
        exp_max=exp_max,
        tile_max=tile_max,
    )


def forward_in_place(backend: str, call: Call, exp_max: Tensor) -> None:
    dense = _tile(call.x, call.layout)[0], call.sum.contiguous(), call.max.contiguous()
    forward(backend, (*dense, call.layout, call.valid_cols), *dense, exp_max)
    for original, result in zip(call, dense, strict=False):
        if result is not original:
            original.copy_(result)


def backward(
    backend: str, call: Call, grad_x: Tensor, grad_in_sum: Tensor, grad_in_max: Tensor
) -> None:
    if not (rows := call.tile_max.shape[:-1].numel()):
        return
    cols, nz_rows = _columns_and_nz_rows(call.x, call.layout)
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


def _columns_and_nz_rows(x: Tensor, layout: str) -> tuple[int, int]:
    shape = x.shape
    return (shape[-1], 0) if layout == "nd" else (shape[-3] * NZ_WIDTH, shape[-2])


def _tile(tile: Tensor, layout: str) -> tuple[Tensor, int]:
    return as_rows(tile) if layout == "nd" else (tile.contiguous(), NZ_WIDTH)


def _first_of_repeats(statistic: Tensor | None) -> Tensor | None:
    return None if statistic is None else statistic[..., :1].float().contiguous()


def _sum_of_repeats(grad: Tensor | None) -> Tensor | None:
    if grad is not None and grad.shape[-1] > 1:
        grad = grad.sum(-1, dtype=torch.float32)
    return None if grad is None else grad.float().contiguous()
