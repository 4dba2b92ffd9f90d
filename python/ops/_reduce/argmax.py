"""torch.ops.ascend.argmax and its typed wrapper."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from .._runtime.checks import check_dtype
from .._runtime.launch import DTYPE_CODES, kernels
from .._runtime.layout import empty
from .._runtime.operator import Call, Operator
from .._runtime.registration import register
from .axes import (
    FLOATS_AND_INT32,
    LENGTH,
    Axes,
    AxisView,
    axis_view,
    check_not_empty,
    in_memory_order,
    prepare,
    reduced_axes,
    reduced_shape,
)

_MAX_LENGTH = 1 << 30  # kMaxArgmaxLength in csrc/api/argmax.h.


def argmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The int64 index of the first largest element, as `torch.argmax` gives it.

    NaN is larger than every number, and -0 equals +0.

    Args:
        x: a floating-point or int32 tensor.
        dim: the axis to search, which must not be empty. None searches the flattened tensor.
        keepdim: whether the searched axes stay, with size 1.
    """
    return torch.ops.ascend.argmax.default(x, dim, keepdim)


@register
class Argmax(Operator):
    schema = "argmax(Tensor x, int? dim=None, bool keepdim=False) -> Tensor"
    differentiable = False

    def check(self, call: Call) -> None:
        x, dim, _ = call
        check_dtype(self.name, "x", x, FLOATS_AND_INT32)
        check_not_empty(self.name, x, _axes(dim, x.dim()))

    def fake(self, call: Call) -> Tensor:
        x, dim, keepdim = call
        return empty(x, reduced_shape(x.shape, _axes(dim, x.dim()), keepdim), torch.int64)

    def reference(self, call: Call) -> Tensor:
        x, dim, keepdim = call
        return x.argmax(dim, keepdim).contiguous()

    def native(self, backend: str, call: Call) -> Tensor:
        x, dim, keepdim = call
        dims = () if dim is None else (dim,)
        x, _, view, out = prepare(self.name, backend, x, dims, keepdim, torch.int64)
        if view is not None and view[LENGTH] <= _MAX_LENGTH:
            _launch(backend, x, view, out)
        elif dim is None or x.dim() == 0:  # The index counts in x's logical order.
            _search(backend, x.reshape(-1), (0,), out)
        elif out.numel() > 0:
            in_memory_order(functools.partial(_search, backend), x, (dim % x.dim(),), out)
        return out

    def vmap(self, size: int, dims: Call, call: Call) -> tuple[Tensor, int]:
        x, dim, keepdim = call
        x = x.movedim(dims.x, 0)
        axes = tuple(axis + 1 for axis in _axes(dim, x.dim() - 1))
        if len(axes) == 1:
            return self.op(x, axes[0], keepdim), 0
        flat = self.op(x.unsqueeze(-1).flatten(1), 1)
        return flat.view(reduced_shape(x.shape, axes, keepdim)), 0


def _axes(dim: int | None, rank: int) -> Axes:
    return reduced_axes("argmax", None if dim is None else (dim,), rank)


def _search(backend: str, x: Tensor, axes: Axes, out: Tensor) -> None:
    (axis,) = axes
    if x.shape[axis] <= _MAX_LENGTH:
        _launch(backend, *axis_view(x, axis, axis + 1), out)
        return
    # The winner of each part, then the first of the best among those.
    winners = []
    for number, part in enumerate(x.split(_MAX_LENGTH, axis)):
        _search(backend, part, axes, out)
        winners.append(out.view(reduced_shape(x.shape, axes)) + number * _MAX_LENGTH)
    indices = torch.cat(winners, axis)
    _search(backend, x.gather(axis, indices), axes, out)
    out.copy_(indices.gather(axis, out.view_as(winners[0])).view_as(out))


def _launch(backend: str, x: Tensor, view: AxisView, out: Tensor) -> None:
    outer, length, inner, outer_pitch, length_pitch = view
    kernels[backend].argmax(
        data=x,
        dtype=DTYPE_CODES[x.dtype],
        outer=outer,
        length=length,
        inner=inner,
        outer_pitch=outer_pitch,
        length_pitch=length_pitch,
        out=out,
    )
