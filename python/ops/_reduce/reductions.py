"""torch.ops.ascend.reduce_sum, reduce_mean, reduce_max and reduce_min, and their typed wrappers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._runtime.checks import FLOATS, check_dtype, compute_dtype
from .._runtime.operator import Call, Operator, save, saved_primals
from .._runtime.registration import register
from . import native
from .axes import (
    FLOATS_AND_INT32,
    LENGTH,
    Axes,
    as_dims,
    check_not_empty,
    prepare,
    reduced_axes,
    reduced_shape,
)

_SIGNATURE = "(Tensor x, int[1]? dim=None, bool keepdim=False) -> Tensor"


def reduce_sum(x: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    """`torch.sum` in x's dtype. Floats are added pairwise in float32 and rounded once; int32 wraps.

    Args:
        x: a floating-point or int32 tensor.
        dim: the axis or axes to reduce. None, or no axis, means all.
        keepdim: whether the reduced axes stay, with size 1.
    """
    return torch.ops.ascend.reduce_sum.default(x, as_dims(dim), keepdim)


def reduce_mean(x: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    """`torch.mean` of a floating-point tensor: `reduce_sum`, divided before it is rounded."""
    return torch.ops.ascend.reduce_mean.default(x, as_dims(dim), keepdim)


def reduce_max(x: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    """`torch.amax`, with the arguments of `reduce_sum`. NaN spreads; ties share the gradient."""
    return torch.ops.ascend.reduce_max.default(x, as_dims(dim), keepdim)


def reduce_min(x: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
    """`torch.amin`, with the arguments of `reduce_sum`. NaN spreads; ties share the gradient."""
    return torch.ops.ascend.reduce_min.default(x, as_dims(dim), keepdim)


class _Reduce(Operator):
    """Each reduction is locally a weighted sum over a divisor, which gives both derivatives."""

    kind: ClassVar[int]
    averages: ClassVar[bool] = False
    dtypes: ClassVar[Sequence[torch.dtype]] = FLOATS_AND_INT32

    def divisor(self, shape: Sequence[int], axes: Axes) -> int:
        return math.prod(shape[axis] for axis in axes) if self.averages else 1

    def weighted(self, ctx: Any, values: Tensor, saved: Sequence[Tensor]) -> Tensor:
        """`values` times the weight of each element of x."""
        return values

    def check(self, call: Call) -> None:
        x, dim, _ = call
        check_dtype(self.name, "x", x, self.dtypes)
        reduced_axes(self.name, dim, x.dim())

    def fake(self, call: Call) -> Tensor:
        x, dim, keepdim = call
        return x.new_empty(reduced_shape(x.shape, reduced_axes(self.name, dim, x.dim()), keepdim))

    def native(self, backend: str, call: Call) -> Tensor:
        x, dim, keepdim = call
        x, axes, view, out = prepare(self.name, backend, x, dim or (), keepdim, x.dtype)
        if view is not None:
            native.launch(backend, self.kind, view[LENGTH] if self.averages else 1, x, view, out)
        elif x.numel():
            native.reduce(backend, self.kind, self.divisor(x.shape, axes), x, axes, out)
        else:
            out.fill_(0 if self.divisor(x.shape, axes) else math.nan)
        return out

    def forward(self, ctx: Any, call: Call) -> Tensor:
        x, dim, keepdim = call
        ctx.shape, ctx.axes, ctx.keepdim = x.shape, reduced_axes(self.name, dim, x.dim()), keepdim
        return self(call)

    def backward(self, ctx: Any, *grads: Any) -> tuple[Tensor]:
        (grad,) = grads
        values = grad.reshape(reduced_shape(ctx.shape, ctx.axes)).to(compute_dtype(grad.dtype))
        values = self.weighted(ctx, values / self.divisor(ctx.shape, ctx.axes), ctx.saved_tensors)
        return (values.to(grad.dtype).expand(ctx.shape),)

    def jvp(self, ctx: Any, tangents: Call) -> Tensor:
        tangent = tangents.x
        values = self.weighted(ctx, tangent.to(compute_dtype(tangent.dtype)), saved_primals(ctx))
        total = values.sum(ctx.axes, ctx.keepdim)
        return (total / self.divisor(ctx.shape, ctx.axes)).to(tangent.dtype)

    def vmap(self, size: int, dims: Call, call: Call) -> tuple[Tensor, int]:
        x, dim, keepdim = call
        x = x.movedim(dims.x, 0)
        axes = [axis + 1 for axis in reduced_axes(self.name, dim, x.dim() - 1)]
        return (self.op(x, axes, keepdim) if axes else self.op(x.unsqueeze(1), 1)), 0


@register
class ReduceSum(_Reduce):
    schema = f"reduce_sum{_SIGNATURE}"
    kind = native.SUM

    def reference(self, call: Call) -> Tensor:
        x, dim, keepdim = call
        wide = compute_dtype(x.dtype) if x.is_floating_point() else x.dtype
        return x.sum(dim, keepdim, dtype=wide).to(x.dtype).contiguous()


@register
class ReduceMean(_Reduce):
    schema = f"reduce_mean{_SIGNATURE}"
    kind = native.SUM
    averages = True
    dtypes = FLOATS

    def reference(self, call: Call) -> Tensor:
        x, dim, keepdim = call
        return x.mean(dim, keepdim, dtype=compute_dtype(x.dtype)).to(x.dtype).contiguous()


class _Extreme(_Reduce):
    def weighted(self, ctx: Any, values: Tensor, saved: Sequence[Tensor]) -> Tensor:
        x, out = saved
        ties = x == out.reshape(reduced_shape(ctx.shape, ctx.axes))
        return values / ties.sum(ctx.axes, keepdim=True) * ties

    def check(self, call: Call) -> None:
        x, dim, _ = call
        check_dtype(self.name, "x", x, self.dtypes)
        error = IndexError if dim else RuntimeError  # As in torch.
        check_not_empty(self.name, x, reduced_axes(self.name, dim, x.dim()), error)

    def forward(self, ctx: Any, call: Call) -> Tensor:
        out = super().forward(ctx, call)
        save(ctx, call.x, outputs=[out])
        return out


@register
class ReduceMax(_Extreme):
    schema = f"reduce_max{_SIGNATURE}"
    kind = native.MAX

    def reference(self, call: Call) -> Tensor:
        x, dim, keepdim = call
        return x.amax(dim or (), keepdim).contiguous()


@register
class ReduceMin(_Extreme):
    schema = f"reduce_min{_SIGNATURE}"
    kind = native.MIN

    def reference(self, call: Call) -> Tensor:
        x, dim, keepdim = call
        return x.amin(dim or (), keepdim).contiguous()
