"""Registers an `Operator` with torch.library: kernels, fake, autograd and vmap."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import npu
from . import torch_private as private
from .backend import cpu_backend
from .checks import check_devices, is_dtensor
from .operator import TENSOR_LIST, Call, Operator

_LIBRARY = torch.library.Library("ascend", "FRAGMENT")
_O = TypeVar("_O", bound=type[Operator])


def register(cls: _O) -> _O:
    """Class decorator that makes the op callable."""
    operator = cls(_define(cls.schema))
    op, check, compute = operator.op, operator.check, operator.compute
    make_call = operator.Call if operator.list_place is None else operator.parse
    written, differentiated = operator.written, _with_autograd(operator)
    native = operator.native if cls.compute is Operator.compute else compute  # A call less.

    def prepare_to_write(call: Call) -> None:
        operator.check_addresses(call)
        for i in written:
            if call[i].is_inference() and not torch.is_inference_mode_enabled():
                raise RuntimeError(
                    f"{operator.name}: {call._fields[i]} is an inference tensor, which can be "
                    "written only under torch.inference_mode()"
                )
        torch.autograd.graph.increment_version([call[i] for i in written])

    # A tensor on any other device would have outranked the CPU.
    def on_cpu(call: Call, native: Any = native) -> Any:
        check(call)
        if written:
            prepare_to_write(call)
        backend = cpu_backend(call[0])
        return native(backend, call) if backend == "cpu" else compute(backend, call)

    def on_npu(call: Call) -> Any:
        tensors = [tensor for tensor in operator.tensors(call) if tensor is not None]
        if len({tensor.device for tensor in tensors}) > 1:
            check_devices(operator.name, call)
        check(call)
        plain = call if npu.are_plain(tensors) else make_call(*map(_in_plain_format, call))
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

    # The one short cut: a call that nothing watches or differentiates goes straight to its kernel.
    kernels = {private.PLAIN_CPU: on_cpu, private.PLAIN_NPU: on_npu}

    def run(call: Call) -> Any:
        keys = private.dispatch_keys(operator.tensors(call))
        if keys == private.PLAIN_CPU:
            return on_cpu(call, operator.native)  # No backward follows, to be told the backend.
        return kernels.get(keys, operator)(call)

    def autograd(keys: Any, *args: Any, **kwargs: Any) -> Any:
        call, kernel = make_call(*args, **kwargs), kernels.get(keys.raw_repr() | private.UNSEEN)
        if kernel and not private.may_differentiate(args):
            return kernel(call)
        if hasattr(operator, "sharded") and any(map(is_dtensor, operator.tensors(call))):
            return operator.sharded(call)
        operator.check_derivatives(call)
        if operator.differentiable:
            return differentiated(call)
        with private.below_autograd():
            return op(*args, **kwargs)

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
    cls.run = staticmethod(run)
    return cls


def backend_if_plain(*tensors: Any) -> str | None:
    """The short cut's test, for a caller that has no `Call`: the backend on which it may launch.

    None unless they are dense, on one device, and neither watched, differentiated nor autocast.
    """
    if torch.compiler.is_dynamo_compiling() or private.any_autocast_enabled():
        return None
    for tensor in tensors:
        if type(tensor) is not Tensor:
            return None
    keys = private.dispatch_keys(tensors)
    if keys == private.PLAIN_CPU:
        backend = cpu_backend(tensors[0])
        return None if backend == "reference" else backend
    on_one_card = keys == private.PLAIN_NPU and len({tensor.device for tensor in tensors}) == 1
    return "npu" if on_one_card and npu.are_plain(tensors) else None


def _in_plain_format(argument: Any) -> Any:
    if isinstance(argument, (list, tuple)):
        return list(map(_in_plain_format, argument))
    return npu.in_plain_format(argument) if isinstance(argument, Tensor) else argument


def _define(schema: str) -> Any:
    name, _, overload = schema.partition("(")[0].partition(".")
    lists = 0
    for argument in private.parse_schema(schema).arguments:
        kind = str(argument.type)
        lists += kind == TENSOR_LIST
        other_list = "List" in kind and kind != TENSOR_LIST
        if "Tensor" in kind and (argument.kwarg_only or other_list or lists > 1):
            raise TypeError(
                f"{name}: {argument.name} would get no derivatives; a tensor must be a positional "
                "argument, or in the op's one Tensor[]?"
            )
    _LIBRARY.define(schema)
    return getattr(getattr(torch.ops.ascend, name), overload or "default")


def _with_autograd(operator: Operator) -> Callable[[Call], Any]:
    """A Function sees no tensor inside a list. So a list's go at the end."""
    place = operator.list_place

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
            return operator.forward(ctx, operator.regrouped(args))

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad
        if all(grad is None for grad in grads):
            return (None,) * len(needed)
        results: Any = operator.backward(ctx, *grads)
        results = *results, *(() if place is None else results[place]), *(None,) * len(needed)
        return tuple(x if need else None for x, need in zip(results, needed, strict=False))

    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        with private.set_forward_grad(True):
            return operator.jvp(ctx, operator.regrouped(tangents[:-1]))

    methods = {method.__name__: staticmethod(method) for method in (forward, backward, jvp)}
    function: Any = type(type(operator).__name__.lstrip("_"), (private.Function,), methods)

    def apply(call: Call) -> Any:
        modes = torch.is_grad_enabled(), private.forward_grad_enabled()
        args = call if place is None else (*call[:place], None, *call[place + 1 :], *call[place])
        with private.allow_function():
            return function.apply(*args, modes)

    return apply
