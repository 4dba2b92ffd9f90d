"""Lays out the softmax step's tensors for csrc/api/softmax.h and launches it."""

from __future__ import annotations

import torch
from torch import Tensor

from ._layout import as_rows, row_pitch
from ._native import DTYPE_CODES, Entry
from ._softmax_reference import NZ_WIDTH

_FORWARD = Entry("softmax", "qqqqq Pq Pq qq PP PPPP")
_BACKWARD = Entry("softmax_backward", "qqqqq Pq Pq P PPP PPPP PP")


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
    _FORWARD(
        backend,
        *_shape(x, rows, layout, valid_cols),
        *_tile(x, layout),
        y,
        row_pitch(y),
        DTYPE_CODES[out_sum.dtype],
        width,
        in_sum,
        in_max,
        out_sum,
        out_max,
        exp_max,
        tile_max[0] if tile_max else None,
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
    grad_x, *grad_state = outputs
    first_elements = [s if s is None else s[..., :1].float().contiguous() for s in statistics]
    rows = first_elements[0].numel()  # type: ignore[union-attr]
    if rows == 0:
        return
    _BACKWARD(
        backend,
        *_shape(x, rows, layout, valid_cols),
        *_tile(x, layout),
        *((None, 0) if grad_y is None else _tile(grad_y, layout)),
        grad_x,
        *first_elements,
        *(grad if grad is None else _sum_of_repeats(grad) for grad in grad_statistics),
        *((None, None) if statistics[1] is None else grad_state),
    )


def _shape(x: Tensor, rows: int, layout: str, valid_cols: int | None) -> tuple[int, ...]:
    """The fields of SoftmaxShape."""
    shape = x.shape
    cols, nz_rows = (shape[-1], 0) if layout == "nd" else (shape[-3] * NZ_WIDTH, shape[-2])
    return DTYPE_CODES[x.dtype], rows, cols, cols if valid_cols is None else valid_cols, nz_rows


def _tile(tile: Tensor, layout: str) -> tuple[Tensor, int]:
    return as_rows(tile) if layout == "nd" else (tile.contiguous(), NZ_WIDTH)


def _sum_of_repeats(grad: Tensor) -> Tensor:
    if grad.shape[-1] > 1:
        grad = grad.sum(-1, dtype=torch.float32)
    return grad.float().contiguous()
