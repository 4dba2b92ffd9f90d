"""What an op consists of. registration.py makes one callable."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from . import torch_private as private
from .backend import CPU_BACKENDS

# A named tuple of all of an op's arguments, with the names and defaults of its schema.
Call = Any


class Operator:
    """One overload of torch.ops.ascend. Its first argument is the tensor that picks the backend.

    A subclass states its signature once, in `schema`, and gives the methods below.
    """

    schema: ClassVar[str]
    differentiable: ClassVar[bool] = True  # False if every output is an integer.

    check: Callable[[Call], None]
    """Raises on bad arguments. It runs on every backend and on fake tensors, all on one device."""
    check_addresses: Callable[[Call], None]
    """For an op that writes its inputs, the checks that need real tensors."""
    fake: Callable[[Call], Any]
    """Uninitialised outputs, with the strides of the real ones."""
    reference: Callable[[Call], Any]
    """The op in pure torch."""
    native: Callable[[str, Call], Any]
    """(backend, call): the op on "cpu", "sim" or "npu". It returns no views."""
    vmap: Callable[[int, Call, Call], Any]
    """(batch size, each argument's batch axis or None, call): the outputs and their batch axes."""

    def __init__(self, op: Any) -> None:
        self.op = op
        self.name = op._schema.name.removeprefix("ascend::")
        arguments = op._schema.arguments
        self.Call: Any = namedtuple("Call", [argument.name for argument in arguments])  # type: ignore[misc]
        self.Call.__new__.__defaults__ = tuple(argument.default_value for argument in arguments)
        self._keywords = [argument.name for argument in arguments if argument.kwarg_only]

    def __call__(self, call: Call) -> Any:
        """Goes through the dispatcher."""
        positional = len(call) - len(self._keywords)
        keywords = dict(zip(self._keywords, call[positional:], strict=True))
        return self.op(*call[:positional], **keywords)

    def compute(self, backend: str, call: Call) -> Any:
        if backend == "reference":
            return self.in_torch(call)
        if call[0].dtype is torch.float64:
            raise TypeError(
                f"{self.name}: the {backend} backend has no float64; convert the input to float32, "
                "or run it as a CPU tensor on the reference backend"
            )
        return self.native(backend, call)

    def in_torch(self, call: Call) -> Any:
        # Without view tracking, an output that is a view of a temporary is an ordinary tensor.
        with private.no_autocast(), private.below_view_tracking():
            return self.reference(call)

    def check_derivatives(self, call: Call) -> None:
        """Raises, before anything runs, if a derivative is wanted that cannot be given."""

    def forward(self, ctx: Any, call: Call) -> Any:
        """Returns `self(call)`, and saves what `backward` and `jvp` need with `save`."""
        return self(call)

    def backward(self, ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        """Gradients for the leading arguments. An unused output's grad is None."""
        raise NotImplementedError(f"{self.name} has no gradient; detach its inputs")

    def jvp(self, ctx: Any, tangents: Call) -> Any:
        """Takes a tangent or None for each argument, and reads `saved_primals(ctx)`."""
        raise NotImplementedError(f"{self.name} has no forward derivative; detach its inputs")


class ReportsBackend(Operator):
    """Put before an op's class, it adds the last output that a `FollowsBackend` op takes.

    The backend travels as a tensor, so that a compiled backward follows its forward too.
    """

    def compute(self, backend: str, call: Call) -> Any:
        code = CPU_BACKENDS.index(backend) if backend in CPU_BACKENDS else -1
        return *super().compute(backend, call), call[0].new_full((), code, dtype=torch.int32)

    def fake(self, call: Call) -> Any:
        return *super().fake(call), call[0].new_empty((), dtype=torch.int32)


class FollowsBackend(Operator):
    """A backward op, which runs where its argument `backend` says that the forward did."""

    differentiable = False

    def check(self, call: Call) -> None:
        """The forward has checked the inputs, and autograd the gradients."""

    def compute(self, backend: str, call: Call) -> Any:
        if call.backend.is_cpu and (code := int(call.backend)) >= 0:
            backend = CPU_BACKENDS[code]
        return super().compute(backend, call)


def save(ctx: Any, *tensors: Tensor | None) -> None:
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)


def saved_primals(ctx: Any) -> list[Any]:
    return [None if tensor is None else private.primal(tensor) for tensor in ctx.saved_tensors]


def derivatives_are_tracked() -> bool:
    """Whether what a backward computes now may itself be differentiated or batched."""
    return torch.is_grad_enabled() or private.dual_level_active() or private.transform_active()


def batch_first(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    """For vmap rules: the tensor with its batch dimension in front, expanded if it had none."""
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
