"""What argmax and the reductions share: the meaning of `dim`, and the kernels' view of a tensor."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._runtime.checks import FLOATS
from .._runtime.launch import DTYPE_CODES

FLOATS_AND_INT32 = (*FLOATS, torch.int32)

Axes = tuple[int, ...]


def as_dims(dim: Any) -> Any:
    """The dispatcher takes a NumPy integer in a list, but not in a list's place."""
    return [dim] if isinstance(dim, np.integer) else dim


def reduced_axes(op: str, dim: Sequence[int] | None, rank: int) -> Axes:
    """The axes that `dim` names, in order. As in torch, none means all, and a scalar has dim 0."""
    if not dim:
        return tuple(range(rank))
    limit = rank or 1
    for axis in dim:
        if not -limit <= axis < limit:
            raise IndexError(f"{op}: dim must be in [{-limit}, {limit - 1}], got {axis}")
    axes = sorted({axis % limit for axis in dim})
    if len(axes) < len(dim):
        raise RuntimeError(f"{op}: dim must not name an axis twice, got {list(dim)}")
    return tuple(axes[:rank])


def check_not_empty(op: str, x: Tensor, axes: Axes, error: type[Exception] = IndexError) -> None:
    for axis in axes:
        if x.shape[axis] == 0:
            raise error(
                f"{op}: x must not be empty along a reduced axis, got axis {axis} of shape "
                f"{tuple(x.shape)}"
            )


def reduced_shape(shape: Sequence[int], axes: Axes, keepdim: bool = True) -> list[int]:
    if keepdim:
        return [1 if axis in axes else size for axis, size in enumerate(shape)]
    return [size for axis, size in enumerate(shape) if axis not in axes]


def in_memory_order(
    compute: Callable[[Tensor, Axes, Tensor], None], x: Tensor, axes: Axes, out: Tensor
) -> None:
    """Calls `compute(x, axes, out)`, but on the contiguous tensor if x is a permutation of one.

    That saves a copy of a transposed or channels-last x. `out` is contiguous, of any rank.
    """
    if not x.is_contiguous():
        order = sorted(range(x.dim()), key=x.stride, reverse=True)
        if (dense := x.permute(order)).is_contiguous():
            target = out.view(reduced_shape(x.shape, axes)).permute(order)
            result = target if target.is_contiguous() else out.new_empty(target.shape)
            compute(dense, tuple(i for i, axis in enumerate(order) if axis in axes), result)
            if result is not target:
                target.copy_(result)
            return
    compute(x, axes, out)


def axis_view(x: Tensor, start: int, stop: int) -> dict[str, Any]:
    """The AxisView whose length is axes [start, stop) of x. x is copied if it has none."""
    geometry = _geometry(x.shape, x.stride(), start, stop)
    if geometry is None:
        return axis_view(x.contiguous(), start, stop)
    names = "outer", "length", "inner", "outer_pitch", "length_pitch"
    return dict(zip(names, geometry, strict=True), data=x, dtype=DTYPE_CODES[x.dtype])


@functools.lru_cache(maxsize=256)
def _geometry(shape: Axes, strides: Axes, start: int, stop: int) -> tuple[int, ...] | None:
    groups = slice(start), slice(start, stop), slice(stop, None)
    outer, length, inner = (math.prod(shape[group]) for group in groups)
    outer_pitch, length_pitch, inner_pitch = (
        _common_pitch(shape[group], strides[group], dense)
        for group, dense in zip(groups, (length * inner, inner, 1), strict=True)
    )
    if outer_pitch is None or length_pitch is None or inner_pitch != 1:
        return None
    return None if inner == 1 != length_pitch else (outer, length, inner, outer_pitch, length_pitch)


def _common_pitch(shape: Axes, strides: Axes, if_single: int) -> int | None:
    """The stride with which several axes can be walked as one, if there is such a stride."""
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size > 1]
    pitch = span = axes[-1][1] if axes else if_single
    for size, stride in reversed(axes):
        if stride != span:
            return None
        span *= size
    return pitch
