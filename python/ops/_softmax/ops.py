"""torch.ops.ascend.softmax_flashv2, its two variants, and the private pair that autograd uses."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._runtime import torch_private as private
from .._runtime.checks import compute_dtype
from .._runtime.layout import empty
from .._runtime.operator import (
    Call,
    FollowsBackend,
    Operator,
    ReportsBackend,
    batch_first,
    derivatives_are_tracked,
    save,
    saved_primals,
)
from .._runtime.registration import register
from . import native
from .checks import check_disjoint, check_rank, check_step, leading_shape
from .reference import Step

_OPTIONS = '*, str layout="nd", SymInt? valid_cols=None'
_ARGUMENTS = f"Tensor x, Tensor? in_sum=None, Tensor? in_max=None, {_OPTIONS}"
_RESULTS = "Tensor y, Tensor sum, Tensor max, Tensor exp_max"

Outputs = tuple[Tensor, ...]


class _Step(Operator):
    """An op whose arguments are a tile, a sum, a max and the options."""

    check = check_step

    def vmap(self, size: int, dims: Call, call: Call) -> tuple[Any, int]:
        batched = self.Call._make(
            batch_first(arg, dim, size) if isinstance(arg, Tensor) else arg
            for arg, dim in zip(call, dims, strict=True)
        )
        check_rank(self.name, batched.x.dim() - 1, call.layout)
        return self(batched), 0


@register
class SoftmaxFlashv2(_Step):
    schema = f"softmax_flashv2({_ARGUMENTS}) -> ({_RESULTS})"
    outputs = 4

    def fake(self, call: Call) -> Outputs:
        x, like = call.x, call.in_sum
        if like is None:
            like = x.new_empty(
                (*leading_shape(x.shape, call.layout), 1), dtype=compute_dtype(x.dtype)
            )
        return x.new_empty(x.shape), *[like.new_empty(like.shape) for _ in range(1, self.outputs)]

    def reference(self, call: Call) -> Outputs:
        return Step(*call).outputs()[: self.outputs]

    def native(self, backend: str, call: Call) -> Outputs:
        return native.forward(backend, call, wants_tile_max=self.outputs == 5)

    def forward(self, ctx: Any, call: Call) -> Outputs:
        tensors, ctx.options = call[:3], {"layout": call.layout, "valid_cols": call.valid_cols}
        if any(ctx.needs_input_grad) and not private.transform_active():
            self.check(call)  # So that errors name the op that was called.
            outputs = torch.ops.ascend._softmax_flashv2_forward(*tensors, **ctx.options)
            save(ctx, *tensors, outputs=outputs[4:])
            return outputs[: self.outputs]
        save(ctx, *tensors)
        return self(call)

    def backward(self, ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        # y is recomputed from x: its rounding to 16 bits would spoil the gradient.
        x, in_sum, in_max, *for_kernel = ctx.saved_tensors
        if for_kernel and not derivatives_are_tracked():
            grad_x, *grad_state = torch.ops.ascend._softmax_flashv2_backward(
                x, in_sum, in_max, *for_kernel, *(*grads, None)[:5], **ctx.options
            )
        else:
            grad_x, *grad_state = Step(x, in_sum, in_max, **ctx.options).gradients(*grads)
        if in_sum is None:
            return (grad_x,)
        if unread := in_sum.shape[-1] - 1:
            grad_state = [torch.nn.functional.pad(grad, (0, unread)) for grad in grad_state]
        return grad_x, *(grad.to(in_sum.dtype) for grad in grad_state)

    def jvp(self, ctx: Any, tangents: Call) -> Outputs:
        x, in_sum, in_max, *_ = saved_primals(ctx)
        return Step(x, in_sum, in_max, **ctx.options).tangents(*tangents[:3])[: self.outputs]


@register
class SoftmaxFlashv2TileMax(SoftmaxFlashv2):
    schema = f"softmax_flashv2_tile_max({_ARGUMENTS}) -> ({_RESULTS}, Tensor tile_max)"
    outputs = 5


@register
class SoftmaxFlashv2InPlace(_Step):
    schema = (
        f"softmax_flashv2_(Tensor(a!) x, Tensor(b!) sum, Tensor(c!) max, {_OPTIONS})"
        " -> Tensor exp_max"
    )
    differentiable = False

    def fake(self, call: Call) -> Tensor:
        return call.sum.new_empty(call.sum.shape)

    def check_addresses(self, call: Call) -> None:
        check_disjoint(self.name, x=call.x, sum=call.sum, max=call.max)

    def check_derivatives(self, call: Call) -> None:
        for name, tensor in zip(call._fields, call[:3], strict=False):
            if (tensor.requires_grad and torch.is_grad_enabled()) or private.has_tangent(tensor):
                raise RuntimeError(
                    f"{self.name} has no derivatives, but {name} requires grad or carries a "
                    "tangent; use softmax_flashv2, or detach it"
                )

    def reference(self, call: Call) -> Tensor:
        return _write_back(call, Step(*call).outputs())

    def native(self, backend: str, call: Call) -> Tensor:
        return _write_back(call, native.forward(backend, call, in_place=True))

    def vmap(self, size: int, dims: Call, call: Call) -> tuple[Any, int]:
        if None in dims[:3]:
            raise ValueError(
                f"{self.name}: x, sum and max are written in place, so vmap must batch all three, "
                f"got in_dims {dims[:3]}"
            )
        return super().vmap(size, dims, call)


@register
class _Forward(ReportsBackend, SoftmaxFlashv2TileMax):
    """The step, and what its backward kernel needs besides the inputs."""

    schema = (
        f"_softmax_flashv2_forward({_ARGUMENTS}) -> ({_RESULTS}, Tensor tile_max, Tensor backend)"
    )
    differentiable = False


@register
class _Backward(FollowsBackend):
    """The state's gradients are [..., M, 1] in the compute type, and empty without a state."""

    schema = (
        "_softmax_flashv2_backward(Tensor x, Tensor? in_sum, Tensor? in_max, Tensor tile_max, "
        "Tensor backend, Tensor? grad_y, Tensor? grad_sum, Tensor? grad_max, Tensor? grad_exp_max, "
        "Tensor? grad_tile_max, *, str layout, SymInt? valid_cols) -> (Tensor, Tensor, Tensor)"
    )

    def fake(self, call: Call) -> Outputs:
        x, dtype = call.x, compute_dtype(call.x.dtype)
        shape = (0,) if call.in_sum is None else (*call.in_sum.shape[:-1], 1)
        return empty(x, x.shape, x.dtype), empty(x, shape, dtype), empty(x, shape, dtype)

    def reference(self, call: Call) -> Outputs:
        step = Step(call.x, call.in_sum, call.in_max, call.layout, call.valid_cols)
        grad_x, *grad_state = step.gradients(
            call.grad_y, call.grad_sum, call.grad_max, call.grad_exp_max, call.grad_tile_max
        )
        stateless = call.in_sum is None
        return grad_x, *(g.new_empty(0) if stateless else g.contiguous() for g in grad_state)

    def native(self, backend: str, call: Call) -> Outputs:
        outputs = self.fake(call)
        native.backward(backend, call, *outputs)
        return outputs


def _write_back(call: Call, step: Outputs) -> Tensor:
    """Leaves y, sum and max in the call's tensors, and returns exp_max."""
    for i in range(3):
        if step[i] is not call[i]:
            call[i].copy_(step[i])
    return step[3]
