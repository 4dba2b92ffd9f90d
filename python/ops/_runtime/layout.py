"""How tensors lie in memory: allocation, row pitches and overlap."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from .torch_private import empty_on_cpu


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`like.new_empty(shape, dtype=dtype)`, in a third of the time for an ordinary CPU tensor."""
    if type(like) is Tensor and like.is_cpu:
        shape = tuple(shape)
        return empty_on_cpu(shape, _dense_strides(shape), dtype)
    return like.new_empty(shape, dtype=dtype)


def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) <= 2:
        return (1,) * len(shape) if len(shape) < 2 else (shape[1] or 1, 1)
    strides = _dense_strides(shape[1:])
    return strides[0] * (shape[1] or 1), *strides


def row_pitch(x: Tensor) -> int | None:
    """The elements from row to row, if x is equally spaced rows with a unit inner stride."""
    if x.is_contiguous():
        return x.shape[-1]
    *leading, (cols, inner_stride) = zip(x.shape, x.stride(), strict=True)
    if cols > 1 and inner_stride != 1:
        return None
    leading = [(size, stride) for size, stride in leading if size > 1]
    pitch = span = leading[-1][1] if leading else cols
    for size, stride in reversed(leading):
        if stride != span:
            return None
        span *= size
    return pitch


def as_rows(x: Tensor) -> tuple[Tensor, int]:
    """x and its row pitch, copied first if it has none. The pitch of expanded rows is 0."""
    pitch = row_pitch(x)
    return (x.contiguous(), x.shape[-1]) if pitch is None else (x, pitch)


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
    if a.data_ptr() > b.data_ptr():
        a, b = b, a
    if a.is_contiguous() and a.data_ptr() + a.nbytes <= b.data_ptr():
        return False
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
