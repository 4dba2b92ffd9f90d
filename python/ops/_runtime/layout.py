"""How tensors lie in memory: allocation, row pitches and overlap."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .torch_private import empty_on_cpu


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, span = [], 1
    for size in reversed(shape):
        strides.append(span)
        span *= size or 1
    return tuple(strides[::-1])


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype, strides: Any = None) -> Tensor:
    """An uninitialised tensor beside `like`, in half of torch's time for an ordinary CPU tensor.

    It is contiguous unless `strides` is given. Then that and `shape` must be tuples.
    """
    if type(like) is Tensor and like.is_cpu:
        if strides is None:
            return empty_on_cpu(shape := tuple(shape), dense_strides(shape), dtype)
        return empty_on_cpu(shape, strides, dtype)
    if strides is None:
        return like.new_empty(shape, dtype=dtype)
    return like.new_empty_strided(shape, strides, dtype=dtype)


def as_one_axis(
    shape: Sequence[int], strides: Sequence[int], axes: Iterable[int], if_single: int
) -> tuple[int, int | None]:
    """The length of these axes, innermost first, and the one stride that walks them, if any."""
    length, pitch = 1, if_single
    for axis in axes:
        if length == 1:
            pitch = if_single if shape[axis] == 1 else strides[axis]
        elif shape[axis] != 1 and strides[axis] != length * pitch:
            return length, None
        length *= shape[axis]
    return length, pitch


def as_rows(x: Tensor) -> tuple[Tensor, int]:
    """x and the elements from row to row. It is copied unless it is equally spaced rows."""
    shape = x.shape
    cols = shape[-1]
    if x.is_contiguous():
        return x, cols
    strides = x.stride()
    if strides[-1] == 1 or cols == 1:
        _, pitch = as_one_axis(shape, strides, range(len(shape) - 2, -1, -1), cols)
        if pitch is not None:
            return x, pitch
    return x.contiguous(), cols


def with_adjacent_columns(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """If that takes a copy, what was expanded along the outer axes stays expanded."""
    strides = tensor.stride()
    if (strides[-1] == 1 or tensor.shape[-1] == 1) and (dtype is None or dtype is tensor.dtype):
        return tensor
    stored = tensor[tuple(slice(None) if stride else slice(1) for stride in strides[:-1])]
    copy = stored.to(dtype or tensor.dtype, memory_format=torch.contiguous_format, copy=True)
    return copy.expand(tensor.shape)


def lie_apart(tensors: Iterable[Tensor]) -> bool:
    """A quick proof that nothing overlaps: each is contiguous, and ends before the next starts."""
    end = 0
    for start, size, contiguous in sorted(
        [(t.data_ptr(), t.nbytes, t.is_contiguous()) for t in tensors]
    ):
        if start < end or not contiguous:
            return False
        end = start + size
    return True


def overlaps_itself(x: Tensor) -> bool:
    """Exact for slices, transposes and expansions; True for interleaved as_strided views."""
    if x.is_contiguous():
        return False
    span = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += stride * (size - 1)
    return False


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors share a byte. Interleaved slices of one buffer do not."""
    return a.numel() > 0 and b.numel() > 0 and np.shares_memory(_addresses(a), _addresses(b))


def _addresses(x: Tensor) -> np.ndarray:
    """An array at x's addresses, on whatever device. It must never be read."""
    interface = {
        "version": 3,
        "data": (x.data_ptr(), True),
        "typestr": f"|V{x.itemsize}",
        "shape": tuple(x.shape),
        "strides": tuple(stride * x.itemsize for stride in x.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
