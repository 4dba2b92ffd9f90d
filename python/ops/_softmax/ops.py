"""torch.ops.ascend.softmax_flashv2, its two variants, and the private pair that autograd uses."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._runtime import torch_private as private
from .._runtime.backend import CPU_BACKENDS
from .._runtime.checks import compute_dtype
from .._runtime.registration import (
    Operator,
    batch_first,
    derivatives_are_tracked,
    register,
    save,
    saved_primals,
)
from . import native
from .checks import check_disjoint, check_rank, check_state, check_tile, leading_shape
from .reference import Step

_OPTIONS = '*, str layout="nd", SymInt? valid_cols=None'
_ARGUMENTS = f"Tensor x, Tensor? in_sum=None, Tensor? in_max=None, {_OPTIONS}"
_RESULTS = "Tensor y, Tensor sum, Tensor max, Tensor exp_max"

Outputs = tuple[Tensor, ...]


@register
class SoftmaxFlashv2(Operator):
    schema = f"softmax_flashv2({_ARGUMENTS}) -> ({_RESULTS})"
    outputs = 4
    state_prefix = "in_"

    def check(
        self,
        x: Tensor,
        in_sum: Tensor | None = None,
        in_max: Tensor | None = None,
        layout: str = "nd",
        valid_cols: int | None = None,
    ) -> None:
        check_tile(self.name, x, layout, valid_cols)
        check_state(self.name, x, layout, in_sum, in_max, self.state_prefix)

    def fake(
        self,
        x: Tensor,
        in_sum: Tensor | None = None,
        in_max: Tensor | None = None,
        layout: str = "nd",
        valid_cols: int | None = None,
    ) -> Any:
        if in_sum is None:
            total = x.new_empty((*leading_shape(x, layout), 1), dtype=compute_dtype(x.dtype))
        else:
            total = _dense_like(in_sum)
        return _dense_like(x), total, *[torch.empty_like(total) for _ in range(self.outputs - 2)]

    def reference(
        self,
        x: Tensor,
        in_sum: Tensor | None = None,
        in_max: Tensor | None = None,
        layout: str = "nd",
        valid_cols: int | None = None,
    ) -> Any:
        return Step(x, in_sum, in_max, layout, valid_cols).outputs()[: self.outputs]

    def native(
        self,
        backend: str,
        x: Tensor,
        in_sum: Tensor | None = None,
        in_max: Tensor | None = None,
        layout: str = "nd",
        valid_cols: int | None = None,
    ) -> Any:
        outputs = SoftmaxFlashv2.fake(self, x, in_sum, in_max, layout)
        native.forward(backend, x, in_sum, in_max, outputs, layout, valid_cols)
        return outputs

    def forward(
        self,
        ctx: Any,
        x: Tensor,
        in_sum: Tensor | None = None,
        in_max: Tensor | None = None,
        layout: str = "nd",
        valid_cols: int | None = None,
    ) -> Outputs:
        options: dict[str, Any] = {"layout": layout, "valid_cols": valid_cols}
        ctx.options = options
        if any(ctx.needs_input_grad) and not private.transform_active():
            self.check(x, in_sum, in_max, **options)  # So that errors name the op that was called.
            outputs = torch.ops.ascend._softmax_flashv2_forward(x, in_sum, in_max, **options)
        else:
            outputs = self.op(x, in_sum, in_max, **options)
        save(ctx, x, in_sum, in_max, *(outputs[4:] if len(outputs) == 6 else ()))
        return outputs[: self.outputs]

    def backward(self, ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        # y is recomputed from x: its rounding to 16 bits would spoil the gradient.
        x, in_sum, in_max, *for_kernel = ctx.saved_tensors
        if for_kernel and not derivatives_are_tracked():
            grad_x, *grad_state = torch.ops.ascend._softmax_flashv2_backward(
                x, in_sum, in_max, *for_kernel, *(*grads, None)[:5], **ctx.options
            )
        else:
            grad_x, *grad_state = Step(x, in_sum, in_max, **ctx.options).gradients(*grads[:5])
        if in_sum is None:
            return (grad_x,)
        if unread := in_sum.shape[-1] - 1:
            grad_state = [torch.nn.functional.pad(grad, (0, unread)) for grad in grad_state]
        return grad_x, *(grad.to(in_sum.dtype) for grad in grad_state)

    def jvp(self, ctx: Any, *tangents: Any) -> Outputs:
        x, in_sum, in_max, *_ = saved_primals(ctx)
        return Step(x, in_sum, in_max, **ctx.options).tangents(*tangents)[: self.outputs]

    def vmap(self, info: Any, in_dims: Any, *tensors: Any, **options: Any) -> tuple[Any, int]:
        batched: list[Any] = [
            tensor if tensor is None else batch_first(tensor, dim, info.batch_size)
            for tensor, dim in zip(tensors, in_dims, strict=True)
        ]
        check_rank(self.name, batched[0].dim() - 1, options.get("layout", "nd"))
        return self.op(*batched, **options), 0


@register
class SoftmaxFlashv2TileMax(SoftmaxFlashv2):
    schema = f"softmax_flashv2_tile_max({_ARGUMENTS}) -> ({_RESULTS}, Tensor tile_max)"
    outputs = 5


@register
class SoftmaxFlashv2InPlace(SoftmaxFlashv2):
    schema = (
        f"softmax_flashv2_(Tensor(a!) x, Tensor(b!) sum, Tensor(c!) max, {_OPTIONS})"
        " -> Tensor exp_max"
    )
    differentiable = False
    state_prefix = ""

    def fake(self, *tensors: Any, **options: Any) -> Tensor:
        return _dense_like(tensors[1])

    def check_addresses(self, x: Tensor, sum: Tensor, max: Tensor) -> None:
        check_disjoint(self.name, x=x, sum=sum, max=max)

    def reference(self, *tensors: Any, **options: Any) -> Tensor:
        *results, exp_max = super().reference(*tensors, **options)
        for tensor, result in zip(tensors, results, strict=True):
            tensor.copy_(result)
        return exp_max

    def native(self, backend: str, *tensors: Any, **options: Any) -> Tensor:
        return native.forward_in_place(backend, *tensors, **options)

    def differentiate(self, *tensors: Any, **options: Any) -> Any:
        for name, tensor in zip(("x", "sum", "max"), tensors, strict=True):
            if (tensor.requires_grad and torch.is_grad_enabled()) or private.has_tangent(tensor):
                raise RuntimeError(
                    f"{self.name} has no derivatives, but {name} requires grad or carries a "
                    "tangent; use softmax_flashv2, or detach it"
                )
        return super().differentiate(*tensors, **options)

    def vmap(self, info: Any, in_dims: Any, *tensors: Any, **options: Any) -> tuple[Any, int]:
        if None in in_dims:
            raise ValueError(
                f"{self.name}: x, sum and max are written in place, so vmap must batch all three, "
                f"got in_dims {in_dims}"
            )
        return super().vmap(info, in_dims, *tensors, **options)


@register
class _Forward(SoftmaxFlashv2TileMax):
    """The step, and what its backward kernel needs besides the inputs.

    The backend travels as a tensor, so that a compiled backward follows its forward too.
    """

    schema = (
        f"_softmax_flashv2_forward({_ARGUMENTS}) -> ({_RESULTS}, Tensor tile_max, Tensor backend)"
    )
    differentiable = False

    def fake(self, *args: Any, **options: Any) -> Outputs:
        return *super().fake(*args, **options), args[0].new_empty((), dtype=torch.int32)

    def compute(self, backend: str, *args: Any, **options: Any) -> Outputs:
        x = args[0]
        code = CPU_BACKENDS.index(backend) if backend in CPU_BACKENDS else -1
        return *super().compute(backend, *args, **options), x.new_full((), code, dtype=torch.int32)


@register
class _Backward(Operator):
    """The state's gradients are [..., M, 1] in the compute type, and empty without a state."""

    schema = (
        "_softmax_flashv2_backward(Tensor x, Tensor? in_sum, Tensor? in_max, Tensor tile_max, "
        "Tensor backend, Tensor? grad_y, Tensor? grad_sum, Tensor? grad_max, Tensor? grad_exp_max, "
        "Tensor? grad_tile_max, *, str layout, SymInt? valid_cols) -> (Tensor, Tensor, Tensor)"
    )
    differentiable = False

    def check(self, *args: Any, **options: Any) -> None:
        """The forward has checked the inputs, and autograd the gradients."""

    def fake(self, x: Tensor, in_sum: Tensor | None, *rest: Any, **options: Any) -> Outputs:
        shape = (0,) if in_sum is None else (*in_sum.shape[:-1], 1)
        grad_in_sum = x.new_empty(shape, dtype=compute_dtype(x.dtype))
        return _dense_like(x), grad_in_sum, torch.empty_like(grad_in_sum)

    def compute(self, backend: str, *args: Any, **options: Any) -> Outputs:
        x, in_sum, in_max, tile_max, forward_backend, *grads = args
        if backend != "npu" and x.is_cpu:
            backend = CPU_BACKENDS[int(forward_backend)]
        if backend == "reference":
            grad_x, *grad_state = Step(x, in_sum, in_max, **options).gradients(*grads)
            return grad_x, *(
                g.new_empty(0) if in_sum is None else g.contiguous() for g in grad_state
            )
        outputs = self.fake(x, in_sum)
        statistics = tile_max, in_sum, in_max
        native.backward(backend, x, statistics, grads[0], tuple(grads[1:]), outputs, **options)
        return outputs


def _dense_like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)
