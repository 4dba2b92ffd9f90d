"""Lays out the softmax step's tensors for csrc/api/softmax.h and launches it."""

from __future__ import annotations

import torch
from torch import Tensor

from .._runtime.launch import DTYPE_CODES, kernels
from .._runtime.layout import as_rows, row_pitch
from .reference import NZ_WIDTH


def forward(
    backend: str,
    x: Tensor,
    in_sum: Tensor | None,
    in_max: Tensor | None,
    outputs: tuple[Tensor, ...],
    layout: str,
    valid_cols: int | None,
) -> None:
    """Fills y, sum, max, exp_max and perhaps tile_max. y needs a row pitch; the rest are dense."""
    y, out_sum, out_max, exp_max, *tile_max = outputs
    width = out_sum.shape[-1]
    rows = out_sum.numel() // width
    if rows == 0:
        return
    if in_sum is not None and in_max is not None:
        in_sum, in_max = in_sum.contiguous(), in_max.contiguous()
    shape = _shape(x, rows, layout, valid_cols)
    x, x_pitch = _tile(x, layout)
    kernels[backend].softmax(
        **shape,
        x=x,
        x_pitch=x_pitch,
        y=y,
        y_pitch=row_pitch(y),
        state_dtype=DTYPE_CODES[out_sum.dtype],
        state_width=width,
        in_sum=in_sum,
        in_max=in_max,
        sum=out_sum,
        max=out_max,
        exp_max=exp_max,
        tile_max=tile_max[0] if tile_max else None,
    )


def forward_in_place(
    backend: str,
    x: Tensor,
    sum: Tensor,
    max: Tensor,
    layout: str = "nd",
    valid_cols: int | None = None,
) -> Tensor:
    exp_max = sum.new_empty(sum.shape)
    dense = _tile(x, layout)[0], sum.contiguous(), max.contiguous()
    forward(backend, *dense, (*dense, exp_max), layout, valid_cols)
    for original, result in zip((x, sum, max), dense, strict=True):
        if result is not original:
            original.copy_(result)
    return exp_max


def backward(
    backend: str,
    x: Tensor,
    statistics: tuple[Tensor | None, ...],
    grad_y: Tensor | None,
    grad_statistics: tuple[Tensor | None, ...],
    outputs: tuple[Tensor, ...],
    layout: str,
    valid_cols: int | None,
) -> None:
    """`statistics` are tile_max, in_sum and in_max. Fills grad_x, grad_in_sum and grad_in_max."""
    grad_x, grad_in_sum, grad_in_max = outputs
    tile_max, in_sum, in_max = (
        s if s is None else s[..., :1].float().contiguous() for s in statistics
    )
    rows = tile_max.numel()  # type: ignore[union-attr]
    if rows == 0:
        return
    shape = _shape(x, rows, layout, valid_cols)
    x, x_pitch = _tile(x, layout)
    grad_y, grad_y_pitch = (None, 0) if grad_y is None else _tile(grad_y, layout)
    grad_sum, grad_max, grad_exp_max, grad_tile_max = (
        grad if grad is None else _sum_of_repeats(grad) for grad in grad_statistics
    )
    kernels[backend].softmax_backward(
        **shape,
        x=x,
        x_pitch=x_pitch,
        grad_y=grad_y,
        grad_y_pitch=grad_y_pitch,
        grad_x=grad_x,
        tile_max=tile_max,
        in_sum=in_sum,
        in_max=in_max,
        grad_sum=grad_sum,
        grad_max=grad_max,
        grad_exp_max=grad_exp_max,
        grad_tile_max=grad_tile_max,
        grad_in_sum=None if in_sum is None else grad_in_sum,
        grad_in_max=None if in_sum is None else grad_in_max,
    )


def _shape(x: Tensor, rows: int, layout: str, valid_cols: int | None) -> dict[str, int]:
    """The fields of SoftmaxShape."""
    shape = x.shape
    cols, nz_rows = (shape[-1], 0) if layout == "nd" else (shape[-3] * NZ_WIDTH, shape[-2])
    return dict(
        dtype=DTYPE_CODES[x.dtype],
        rows=rows,
        cols=cols,
        valid_cols=cols if valid_cols is None else valid_cols,
        nz_rows=nz_rows,
    )


def _tile(tile: Tensor, layout: str) -> tuple[Tensor, int]:
    return as_rows(tile) if layout == "nd" else (tile.contiguous(), NZ_WIDTH)


def _sum_of_repeats(grad: Tensor) -> Tensor:
    if grad.shape[-1] > 1:
        grad = grad.sum(-1, dtype=torch.float32)
    return grad.float().contiguous()
