"""What argmax and the reductions share: the meaning of `dim`, and the kernels' view of a tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._runtime.checks import FLOATS

FLOATS_AND_INT32 = (*FLOATS, torch.int32)

Axes = tuple[int, ...]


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
        sizes[axis : axis + 1] = [1] * keepdim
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


class AxisView(NamedTuple):
    """The sizes and pitches of csrc/api/axis.h."""

    outer: int
    length: int
    inner: int
    outer_pitch: int
    length_pitch: int


def axis_view(x: Tensor, start: int, stop: int) -> tuple[Tensor, AxisView]:
    """x and the view whose length is its axes [start, stop). x is copied if it has none."""
    view = _view(tuple(x.shape), x.stride(), start, stop)
    return axis_view(x.contiguous(), start, stop) if view is None else (x, view)


@functools.lru_cache(maxsize=256)
def plan_dense(
    op: str, shape: torch.Size, keepdim: bool, *dim: int
) -> tuple[Axes, tuple[int, ...], AxisView | None]:
    """The reduced axes, the result's shape, and the view that serves if the tensor is contiguous.

    There is no such view if the tensor is empty, or the axes are not adjacent.
    """
    sizes, axes, view = tuple(shape), reduced_axes(op, dim, len(shape)), None
    if axes and axes[-1] - axes[0] < len(axes) and 0 not in sizes:
        start, stop = axes[0], axes[-1] + 1
        length, inner = prod(sizes[start:stop]), prod(sizes[stop:])
        view = AxisView(prod(sizes[:start]), length, inner, length * inner, inner)
    return axes, tuple(reduced_shape(sizes, axes, keepdim)), view


def _view(shape: Axes, strides: Axes, start: int, stop: int) -> AxisView | None:
    groups = slice(start), slice(start, stop), slice(stop, None)
    outer, length, inner = (prod(shape[group]) for group in groups)
    outer_pitch, length_pitch, inner_pitch = (
        _common_pitch(shape[group], strides[group], dense)
        for group, dense in zip(groups, (length * inner, inner, 1), strict=True)
    )
    if (
        outer_pitch is None
        or length_pitch is None
        or inner_pitch != 1
        or inner == 1 != length_pitch
    ):
        return None
    return AxisView(outer, length, inner, outer_pitch, length_pitch)


def _common_pitch(shape: Axes, strides: Axes, if_single: int) -> int | None:
    """The stride with which several axes can be walked as one, if there is such a stride."""
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size > 1]
    pitch = span = axes[-1][1] if axes else if_single
    for size, stride in reversed(axes):
        if stride != span:
            return None
        span *= size
    return pitch
