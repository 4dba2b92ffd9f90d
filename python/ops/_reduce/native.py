"""Runs a reduction over any axes as calls of the one-axis kernel in csrc/api/reduce.h."""

from __future__ import annotations

import functools
import itertools
import math

import torch
from torch import Tensor

from .._runtime.launch import DTYPE_CODES, kernels
from .axes import Axes, AxisView, axis_view, in_memory_order, reduced_shape

SUM, MAX, MIN = range(3)  # AscendOpsReduction.

# Axes that are not adjacent leave float32 partial results between calls. After a first axis this
# long they take at most an eighth of the input's bytes; with shorter axes the input is cut up.
_LONG_AXIS = 16
_PARTS = 16
_SMALL_BYTES = 1 << 20


def reduce(backend: str, kind: int, divisor: int, x: Tensor, axes: Axes, out: Tensor) -> None:
    """Fills the contiguous `out`. x is not empty."""
    in_memory_order(functools.partial(_in_parts, backend, kind, divisor), x, axes, out)


def _in_parts(
    backend: str,
    kind: int,
    divisor: int,
    x: Tensor,
    axes: Axes,
    out: Tensor,
    part_bytes: int | None = None,
) -> None:
    runs = _adjacent_runs(x.shape, axes)
    if len(runs) > 1 and math.prod(x.shape[slice(*runs[0])]) < _LONG_AXIS:
        part_bytes = part_bytes or max(x.nbytes // _PARTS, _SMALL_BYTES)
        if x.nbytes > part_bytes:
            out = out.view(reduced_shape(x.shape, axes))
            widest = out.shape.index(max(out.shape))
            for part, target in zip(x.chunk(2, widest), out.chunk(2, widest), strict=True):
                result = out.new_empty(target.shape)
                _in_parts(backend, kind, divisor, part, axes, result, part_bytes)
                target.copy_(result)
            return
    for start, stop in runs[:-1]:
        shape = reduced_shape(x.shape, tuple(range(start, stop)))
        partial = x.new_empty(shape, dtype=torch.float32 if x.is_floating_point() else x.dtype)
        launch(backend, kind, 1, *axis_view(x, start, stop), partial)
        x = partial
    launch(backend, kind, divisor, *axis_view(x, *runs[-1]), out)


def launch(backend: str, kind: int, divisor: int, x: Tensor, view: AxisView, out: Tensor) -> None:
    outer, length, inner, outer_pitch, length_pitch = view
    kernels[backend].reduce(
        data=x,
        dtype=DTYPE_CODES[x.dtype],
        outer=outer,
        length=length,
        inner=inner,
        outer_pitch=outer_pitch,
        length_pitch=length_pitch,
        reduction=kind,
        divisor=divisor,
        out=out,
        out_dtype=DTYPE_CODES[out.dtype],
    )


def _adjacent_runs(shape: Axes, axes: Axes) -> tuple[tuple[int, int], ...]:
    """[start, stop) of each run of reduced axes, longest first. Axes of size 1 break no run."""
    long_axes = [axis for axis, size in enumerate(shape) if size > 1]
    groups = [
        list(run) for reduced, run in itertools.groupby(long_axes, axes.__contains__) if reduced
    ]
    runs = [(group[0], group[-1] + 1) for group in groups] or [(0, 0)]
    return tuple(sorted(runs, key=lambda run: -math.prod(shape[slice(*run)])))
