"""What argmax and the reductions share: the meaning of `dim`, and the kernels' view of a tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._runtime.checks import FLOATS
from .._runtime.layout import as_one_axis, dense_strides, empty

FLOATS_AND_INT32 = (*FLOATS, torch.int32)
_CHEAP_COPY_BYTES = 1 << 15  # Copying this much is quicker than looking for a way round it.
# The cpu kernels read a row with a step one element at a time. Past this many, a copy is quicker.
_MOST_STEPPED_ELEMENTS = 1 << 10

Axes = tuple[int, ...]
# Of csrc/api/axis.h: outer, length, inner, outer_pitch and length_pitch.
AxisView = tuple[int, int, int, int, int]
LENGTH = 1


def as_dims(dim: Any) -> Any:
    """The dispatcher takes a NumPy or symbolic integer in a list, but not in a list's place."""
    return [dim] if isinstance(dim, (int, np.integer, torch.SymInt)) else dim


def reduced_axes(op: str, dim: Sequence[int] | None, rank: int) -> Axes:
    """The axes that `dim` names, in order. As in torch, none means all, and a scalar has dim 0."""
    if not dim:
        return tuple(range(rank))
    if len(dim) == 1 and -rank <= dim[0] < rank:
        return (dim[0] % rank,)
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
    sizes = list(shape)
    for axis in reversed(axes):
        if keepdim:
            sizes[axis] = 1
        else:
            del sizes[axis]
    return sizes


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


def axis_view(x: Tensor, start: int, stop: int) -> tuple[Tensor, AxisView]:
    """x and the view whose length is its axes [start, stop). x is copied if it has none."""
    view = _view(x.shape, x.stride(), tuple(range(start, stop)))
    return axis_view(x.contiguous(), start, stop) if view is None else (x, view)


def prepare(
    op: str, backend: str, x: Tensor, dim: Sequence[int], keepdim: bool, dtype: torch.dtype
) -> tuple[Tensor, Axes, AxisView | None, Tensor]:
    """x or a copy, the reduced axes, the view with which one launch serves, and the result."""
    axes, view, shape, strides = _plan(op, backend, x.shape, x.stride(), keepdim, *dim)
    if view is None and x.nbytes <= _CHEAP_COPY_BYTES and not x.is_contiguous():
        x = x.contiguous()
        view = _plan(op, backend, x.shape, x.stride(), keepdim, *dim)[1]
    return x, axes, view, empty(x, shape, dtype, strides)


@functools.lru_cache(maxsize=256)
def _plan(
    op: str, backend: str, shape: torch.Size, strides: Axes, keepdim: bool, *dim: int
) -> tuple[Axes, AxisView | None, Axes, Axes]:
    sizes, axes = tuple(shape), reduced_axes(op, dim, len(shape))
    result = tuple(reduced_shape(sizes, axes, keepdim))
    any_step = backend == "cpu" and shape.numel() <= _MOST_STEPPED_ELEMENTS
    view = None if 0 in sizes else _view(sizes, strides, axes, any_step)
    return axes, view, result, dense_strides(result)


def _view(
    shape: Sequence[int], strides: Axes, axes: Axes, any_step: bool = False
) -> AxisView | None:
    """The last kept axes that are dense in memory are the inner ones, wherever `axes` stand."""
    kept, inner = reduced_shape(range(len(shape)), axes, keepdim=False), 1
    while kept and (strides[kept[-1]] == inner or shape[kept[-1]] == 1):
        inner *= shape[kept.pop()]
    length, length_pitch = as_one_axis(shape, strides, axes[::-1], inner)
    outer, outer_pitch = as_one_axis(shape, strides, kept[::-1], length * inner)
    if outer_pitch is None or length_pitch is None or (inner == 1 != length_pitch and not any_step):
        return None
    return outer, length, inner, outer_pitch, length_pitch
