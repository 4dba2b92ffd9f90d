"""Registers an `Operator` with torch.library: kernels, fake, autograd and vmap."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import Tensor

from . import npu
from . import torch_private as private
from .backend import cpu_backend
from .checks import check_devices
from .operator import Call, Operator

_LIBRARY = torch.library.Library("ascend", "FRAGMENT")
_O = TypeVar("_O", bound=type[Operator])


def register(cls: _O) -> _O:
    """Class decorator that makes the op callable."""
    operator = cls(_define(cls.schema))
    op, make_call, check, compute = operator.op, operator.Call, operator.check, operator.compute
    written = [i for i, a in enumerate(op._schema.arguments) if a.alias_info is not None]
    function = _autograd_function(operator)
    native = operator.native if cls.compute is Operator.compute else compute  # A call less.

    def prepare_to_write(call: Call) -> None:
        operator.check_addresses(call)
        torch.autograd.graph.increment_version([call[i] for i in written])

    def on_cpu(call: Call) -> Any:  # A tensor on any other device would have outranked the CPU.
        check(call)
        if written:
            prepare_to_write(call)
        backend = cpu_backend(call[0])
        return native(backend, call) if backend == "cpu" else compute(backend, call)

    def on_npu(call: Call) -> Any:
        check_devices(operator.name, call)
        check(call)
        plain = make_call(*[npu.in_plain_format(a) if isinstance(a, Tensor) else a for a in call])
        if written:
            prepare_to_write(plain)
        result = compute("npu", plain)
        for i in written:
            if plain[i] is not call[i]:
                call[i].copy_(plain[i])
        return result

    def elsewhere(call: Call) -> Any:
        check_devices(operator.name, call)
        check(call)
        if written:
            prepare_to_write(call)
        return compute("reference", call)

    def fake(call: Call) -> Any:
        private.pin_symbolic_floats(call)
        check_devices(operator.name, call)
        check(call)
        return operator.fake(call)

    # With plain tensors and no derivative to take, a second trip through the dispatcher is saved.
    short_cuts = {private.plain_keys("CPU"): on_cpu, private.plain_keys("PrivateUse1"): on_npu}

    def autograd(keys: Any, *args: Any, **kwargs: Any) -> Any:
        call, kernel = make_call(*args, **kwargs), short_cuts.get(keys.raw_repr())
        needs_grad = torch.is_grad_enabled() and private.any_requires_grad(*args)
        if kernel is not None and not needs_grad and not private.dual_level_active():
            return kernel(call)
        operator.check_derivatives(call)
        if not operator.differentiable:
            with private.below_autograd():
                return op(*args, **kwargs)
        modes = torch.is_grad_enabled(), private.forward_grad_enabled()
        with private.allow_function():
            return function.apply(*call, modes)

    def vmap(info: Any, in_dims: Any, *args: Any, **kwargs: Any) -> Any:
        call = make_call(*args, **kwargs)
        dims = make_call(*in_dims, *[None] * (len(call) - len(in_dims)))
        return operator.vmap(info.batch_size, dims, call)

    def unpacked(kernel: Any) -> Any:
        return lambda *args, **kwargs: kernel(make_call(*args, **kwargs))

    _LIBRARY.impl(op, unpacked(on_cpu), "CPU")
    _LIBRARY.impl(op, unpacked(on_npu), "PrivateUse1")
    _LIBRARY.impl(op, unpacked(elsewhere), "CompositeExplicitAutograd")
    _LIBRARY.impl(op, autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(op, unpacked(fake), lib=_LIBRARY)
    if hasattr(operator, "vmap"):
        torch.library.register_vmap(op, vmap, lib=_LIBRARY)
    return cls


def _define(schema: str) -> Any:
    name, _, overload = schema.partition("(")[0].partition(".")
    for argument in private.parse_schema(schema).arguments:
        kind = str(argument.type)
        if "Tensor" in kind and (argument.kwarg_only or "List" in kind):
            raise TypeError(
                f"{name}: {argument.name} would get no derivatives; a tensor must be a positional "
                "argument of its own"
            )
    _LIBRARY.define(schema)
    return getattr(getattr(torch.ops.ascend, name), overload or "default")


def _autograd_function(operator: Operator) -> Any:
    # A Function switches both grad modes off. They are put back because, under nested torch.func
    # transforms, the outer levels still have to record what runs here.
    def forward(ctx: Any, *inputs: Any) -> Any:
        *args, (grad, forward_grad) = inputs
        ctx.set_materialize_grads(False)
        with (
            torch.set_grad_enabled(grad),
            private.set_forward_grad(forward_grad),
            private.below_autograd(),
        ):
            return operator.forward(ctx, operator.Call(*args))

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
            return operator.jvp(ctx, operator.Call(*tangents[:-1]))

    methods = {method.__name__: staticmethod(method) for method in (forward, backward, jvp)}
    return type(type(operator).__name__.lstrip("_"), (private.Function,), methods)
