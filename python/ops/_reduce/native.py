"""Runs a reduction over any axes as calls of the one-axis kernel in csrc/api/reduce.h."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .._runtime.launch import DTYPE_CODES, kernels
from .axes import Axes, axis_view, in_memory_order, reduced_shape

SUM, MAX, MIN = range(3)  # AscendOpsReduction.

# Axes that are not adjacent leave float32 partial results between calls. After a first axis this
# long they take at most an eighth of the input's bytes; with shorter axes the input is cut up.
_LONG_AXIS = 16
_PARTS = 16
_SMALL_BYTES = 1 << 20


@dataclass
class Reduction:
    backend: str
    kind: int
    divisor: int

    def __call__(self, x: Tensor, axes: Axes, out: Tensor) -> None:
        """Fills the contiguous `out`. x is not empty."""
        in_memory_order(self._in_parts, x, axes, out)

    def _in_parts(self, x: Tensor, axes: Axes, out: Tensor, part_bytes: int | None = None) -> None:
        runs = _adjacent_runs(x.shape, axes)
        if len(runs) > 1 and math.prod(x.shape[slice(*runs[0])]) < _LONG_AXIS:
            part_bytes = part_bytes or max(x.nbytes // _PARTS, _SMALL_BYTES)
            if x.nbytes > part_bytes:
                out = out.view(reduced_shape(x.shape, axes))
                widest = out.shape.index(max(out.shape))
                for part, target in zip(x.chunk(2, widest), out.chunk(2, widest), strict=True):
                    result = out.new_empty(target.shape)
                    self._in_parts(part, axes, result, part_bytes)
                    target.copy_(result)
                return
        for start, stop in runs[:-1]:
            shape = reduced_shape(x.shape, tuple(range(start, stop)))
            partial = x.new_empty(shape, dtype=torch.float32 if x.is_floating_point() else x.dtype)
            self._launch(x, start, stop, 1, partial)
            x = partial
        self._launch(x, *runs[-1], self.divisor, out)

    def _launch(self, x: Tensor, start: int, stop: int, divisor: int, out: Tensor) -> None:
        view = axis_view(x, start, stop)
        kernels[self.backend].reduce(
            **view, reduction=self.kind, divisor=divisor, out=out, out_dtype=DTYPE_CODES[out.dtype]
        )


@functools.lru_cache(maxsize=256)
def _adjacent_runs(shape: Axes, axes: Axes) -> tuple[tuple[int, int], ...]:
    """[start, stop) of each run of reduced axes, longest first. Axes of size 1 break no run."""
    long_axes = [axis for axis, size in enumerate(shape) if size > 1]
    groups = [
        list(run) for reduced, run in itertools.groupby(long_axes, axes.__contains__) if reduced
    ]
    runs = [(group[0], group[-1] + 1) for group in groups] or [(0, 0)]
    return tuple(sorted(runs, key=lambda run: -math.prod(shape[slice(*run)])))
