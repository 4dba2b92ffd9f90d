"""Both overloads of torch.ops.ascend.pows, and their typed wrapper."""

from __future__ import annotations

import ctypes
import numbers
from typing import Any

import torch
from torch import Tensor

from ._runtime.checks import FLOATS, check_dtype, compute_dtype
from ._runtime.launch import DTYPE_CODES, kernels
from ._runtime.layout import as_rows, empty
from ._runtime.operator import Call, Operator, batch_first, save, saved_primals
from ._runtime.registration import register


def pows(x: Tensor, exponent: float | Tensor) -> Tensor:
    """Every element to one power: `torch.pow(x.float(), exponent)`, rounded once to x's dtype.

    Args:
        x: a floating-point tensor. The result has its shape and is contiguous.
        exponent: a real number, or a tensor of one element on x's device, which is read there
            and gets a gradient. It is rounded to float32 unless x is float64.
    """
    if isinstance(exponent, Tensor):
        return torch.ops.ascend.pows.Tensor(x, exponent)
    # A tuple, because torch 2.7 cannot trace `int | float`.
    if not isinstance(exponent, (int, float)) and isinstance(exponent, numbers.Real):
        exponent = float(exponent)  # The dispatcher does not take NumPy's scalars.
    return torch.ops.ascend.pows.default(x, exponent)


@register
class Pows(Operator):
    schema = "pows(Tensor x, Scalar exponent) -> Tensor"

    def check(self, call: Call) -> None:
        x, exponent = call
        check_dtype(self.name, "x", x, FLOATS)
        if isinstance(exponent, complex):
            raise TypeError(f"pows: exponent must be real, got {exponent}")

    def fake(self, call: Call) -> Tensor:
        return empty(call.x, call.x.shape, call.x.dtype)

    def reference(self, call: Call) -> Tensor:
        x, exponent = call
        exponent = float(exponent) if x.dtype is torch.float64 else _to_float32(exponent)
        return _widened(x).pow(exponent).to(x.dtype).contiguous()

    def native(self, backend: str, call: Call) -> Tensor:
        x, exponent = call
        y = self.fake(call)
        if count := x.numel():
            cols = pitch = count
            if not x.is_contiguous():
                x, pitch = as_rows(x)
                cols = x.shape[-1]
            number, on_device = self.exponent_fields(exponent)
            kernels[backend].pows(
                dtype=DTYPE_CODES[x.dtype],
                rows=count // cols,
                cols=cols,
                x=x,
                x_pitch=pitch,
                y=y,
                exponent=number,
                exponent_on_device=on_device,
            )
        return y

    def exponent_fields(self, exponent: Any) -> tuple[float, Tensor | None]:
        return _to_float32(exponent), None

    def forward(self, ctx: Any, call: Call) -> Tensor:
        ctx.exponent = call.exponent
        save(ctx, call.x)
        return self(call)

    def backward(self, ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        return (_times_slope(grads[0], ctx.saved_tensors[0], ctx.exponent),)

    def jvp(self, ctx: Any, tangents: Call) -> Tensor:
        return _times_slope(tangents.x, saved_primals(ctx)[0], ctx.exponent)

    def vmap(self, size: int, dims: Call, call: Call) -> tuple[Tensor, int]:
        return self(call), dims.x


@register
class PowsTensor(Pows):
    schema = "pows.Tensor(Tensor x, Tensor exponent) -> Tensor"

    def check(self, call: Call) -> None:
        x, exponent = call
        check_dtype(self.name, "x", x, FLOATS)
        if exponent.is_complex():
            raise TypeError(f"pows: exponent must be real, got {exponent.dtype}")
        if exponent.numel() != 1:
            raise ValueError(
                f"pows: exponent must have one element, got shape {tuple(exponent.shape)}"
            )

    def reference(self, call: Call) -> Tensor:
        x, exponent = call
        base, power = _operands(x, exponent)
        # torch takes roots only for a number, and they differ from pow at -0 and -inf.
        y = torch.where(power == -0.5, base.rsqrt(), base.pow(power))
        return torch.where(power == 0.5, base.sqrt(), y).to(x.dtype).contiguous()

    def exponent_fields(self, exponent: Tensor) -> tuple[float, Tensor | None]:
        return 0.0, exponent.float()

    def forward(self, ctx: Any, call: Call) -> Tensor:
        save(ctx, *call)
        return self(call)

    def backward(self, ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        x, exponent = ctx.saved_tensors
        base, power = _operands(x, exponent)
        grad_x = grad_exponent = None
        if ctx.needs_input_grad[0]:
            grad_x = (grads[0] * _slope_by_base(base, power)).to(x.dtype)
        if ctx.needs_input_grad[1]:
            total = (grads[0] * _slope_by_power(base, power)).sum()
            grad_exponent = total.to(exponent.dtype).reshape(exponent.shape)
        return grad_x, grad_exponent

    def jvp(self, ctx: Any, tangents: Call) -> Tensor:
        x, exponent = saved_primals(ctx)
        base, power = _operands(x, exponent)
        result = torch.zeros_like(base)
        if tangents.x is not None:
            result = result + tangents.x * _slope_by_base(base, power)
        if tangents.exponent is not None:
            result = result + tangents.exponent.reshape(()) * _slope_by_power(base, power)
        return result.to(x.dtype)

    def vmap(self, size: int, dims: Call, call: Call) -> tuple[Tensor, int]:
        x, exponent = call
        if dims.exponent is None:
            return self.op(x, exponent), dims.x
        x = batch_first(x, dims.x, size)
        if size == 0:
            return self.op(x, exponent.sum()), 0
        pairs = zip(x, exponent.movedim(dims.exponent, 0), strict=True)
        return torch.stack([self.op(*pair) for pair in pairs]), 0


def _to_float32(number: float) -> float:
    return ctypes.c_float(number).value


def _widened(x: Tensor) -> Tensor:
    return x.to(compute_dtype(x.dtype))


def _operands(x: Tensor, exponent: Tensor) -> tuple[Tensor, Tensor]:
    return _widened(x), exponent.reshape(()).to(compute_dtype(x.dtype))


def _times_slope(values: Tensor, x: Tensor, exponent: float) -> Tensor:
    if exponent == 0:
        return torch.zeros_like(values)
    return (values * (exponent * _widened(x).pow(exponent - 1))).to(x.dtype)


def _slope_by_base(base: Tensor, power: Tensor) -> Tensor:
    # base^0 is flat everywhere, also where base^-1 is not finite.
    flat = (power == 0) & ~base.reciprocal().isfinite()
    return power * torch.where(flat, 1, base).pow(power - 1)


def _slope_by_power(base: Tensor, power: Tensor) -> Tensor:
    base = torch.where((base == 0) & (power >= 0), 1, base)  # As in torch, the slope is 0 there.
    return base.pow(power) * base.log()
