"""Registers an `Operator` with torch.library: kernels, fake, autograd and vmap."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from . import npu
from . import torch_private as private
from .backend import cpu_backend

_LIBRARY = torch.library.Library("ascend", "FRAGMENT")


class Operator:
    """One overload of torch.ops.ascend. Its first argument is the tensor that picks the backend.

    A subclass gives `schema` and the methods below. They take the op's arguments, with the
    schema's defaults, since the dispatcher drops trailing arguments that equal their default.
    """

    schema: ClassVar[str]
    differentiable: ClassVar[bool] = True  # False if every output is an integer.

    check: Callable[..., None]
    """(*args): raises on bad arguments. It runs first on every backend and on fake tensors."""
    check_addresses: Callable[..., None]
    """(*positional args): for an op that writes its inputs, the checks that need real tensors."""
    fake: Callable[..., Any]
    """(*args): uninitialised outputs, with the strides of the real ones."""
    reference: Callable[..., Any]
    """(*args): the op in pure torch."""
    native: Callable[..., Any]
    """(backend, *args): the op on "cpu", "sim" or "npu"."""
    vmap: Callable[..., Any]
    """(info, in_dims, *args), as for torch.library.register_vmap."""

    def __init__(self) -> None:
        _LIBRARY.define(self.schema)
        self.name, _, overload = self.schema.partition("(")[0].partition(".")
        self.op = getattr(getattr(torch.ops.ascend, self.name), overload or "default")
        self._function = _autograd_function(self)

    def compute(self, backend: str, *args: Any, **kwargs: Any) -> Any:
        if backend == "reference":
            with private.no_autocast():
                return self.reference(*args, **kwargs)
        if args[0].dtype is torch.float64:
            raise TypeError(
                f"{self.name}: the {backend} backend has no float64; convert the input to float32, "
                "or run it as a CPU tensor on the reference backend"
            )
        return self.native(backend, *args, **kwargs)

    def forward(self, ctx: Any, *args: Any, **kwargs: Any) -> Any:
        """Calls `self.op`, and saves what `backward` and `jvp` need with `save`."""
        return self.op(*args, **kwargs)

    def backward(self, ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        """Gradients for the leading positional arguments. An unused output's grad is None."""
        raise NotImplementedError(f"{self.name} has no gradient; detach its inputs")

    def jvp(self, ctx: Any, *tangents: Any) -> Any:
        """Takes a tangent or None per positional argument, and reads `saved_primals(ctx)`."""
        raise NotImplementedError(f"{self.name} has no forward derivative; detach its inputs")

    def differentiate(self, *args: Any, **kwargs: Any) -> Any:
        """The op on the Autograd key, whenever a derivative may be wanted."""
        if not self.differentiable:
            with private.below_autograd():
                return self.op(*args, **kwargs)
        modes = torch.is_grad_enabled(), private.forward_grad_enabled()
        with private.allow_function():
            return self._function.apply(*args, (kwargs, modes))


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


_O = TypeVar("_O", bound=type[Operator])


def register(cls: _O) -> _O:
    """Class decorator that makes the op callable."""
    operator = cls()
    op, check, compute = operator.op, operator.check, operator.compute
    written = [i for i, a in enumerate(op._schema.arguments) if a.alias_info is not None]

    def prepare_to_write(*args: Any) -> None:
        operator.check_addresses(*args)
        torch.autograd.graph.increment_version([args[i] for i in written])

    def run(backend: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if written:
            prepare_to_write(*args)
        # Without view tracking, an output that is a view of a temporary is an ordinary tensor.
        with private.below_view_tracking():
            return compute(backend, *args, **kwargs)

    def check_and_run(backend: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        check(*args, **kwargs)
        return run(backend, args, kwargs)

    def on_cpu(*args: Any, **kwargs: Any) -> Any:
        return check_and_run(cpu_backend(args[0]), args, kwargs)

    def on_npu(*args: Any, **kwargs: Any) -> Any:
        check(*args, **kwargs)
        plain = tuple(npu.in_plain_format(a) if isinstance(a, Tensor) else a for a in args)
        result = run("npu", plain, kwargs)
        for i in written:
            if plain[i] is not args[i]:
                args[i].copy_(plain[i])
        return result

    def elsewhere(*args: Any, **kwargs: Any) -> Any:
        return check_and_run("reference", args, kwargs)

    def fake(*args: Any, **kwargs: Any) -> Any:
        check(*args, **kwargs)
        return operator.fake(*args, **kwargs)

    # With plain tensors and no derivative to take, a second trip through the dispatcher is saved.
    short_cuts = {private.plain_keys("CPU"): on_cpu, private.plain_keys("PrivateUse1"): on_npu}

    def autograd(keys: Any, *args: Any, **kwargs: Any) -> Any:
        kernel = short_cuts.get(keys.raw_repr())
        needs_grad = torch.is_grad_enabled() and private.any_requires_grad(*args)
        if kernel is None or needs_grad or private.dual_level_active():
            return operator.differentiate(*args, **kwargs)
        return kernel(*args, **kwargs)

    _LIBRARY.impl(op, on_cpu, "CPU")
    _LIBRARY.impl(op, on_npu, "PrivateUse1")
    _LIBRARY.impl(op, elsewhere, "CompositeExplicitAutograd")
    _LIBRARY.impl(op, autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(op, fake, lib=_LIBRARY)
    if hasattr(operator, "vmap"):
        torch.library.register_vmap(op, operator.vmap, lib=_LIBRARY)
    return cls


def _autograd_function(operator: Operator) -> Any:
    # A Function switches both grad modes off. They are put back because, under nested torch.func
    # transforms, the outer levels still have to record what runs here.
    def forward(ctx: Any, *inputs: Any) -> Any:
        *args, (kwargs, (grad, forward_grad)) = inputs
        ctx.set_materialize_grads(False)
        with (
            torch.set_grad_enabled(grad),
            private.set_forward_grad(forward_grad),
            private.below_autograd(),
        ):
            return operator.forward(ctx, *args, **kwargs)

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad
        if all(grad is None for grad in grads):
            return (None,) * len(needed)
        results = (*operator.backward(ctx, *grads), *(None,) * len(needed))
        return tuple(
            result if need else None for result, need in zip(results, needed, strict=False)
        )

    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        with private.set_forward_grad(True):
            return operator.jvp(ctx, *tangents[:-1])

    methods = {method.__name__: staticmethod(method) for method in (forward, backward, jvp)}
    return type(type(operator).__name__.lstrip("_"), (private.Function,), methods)
