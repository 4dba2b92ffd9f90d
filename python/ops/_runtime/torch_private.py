"""Every private name of torch that the package leans on, so that an upgrade touches one file."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad, profiler
from torch.overrides import has_torch_function

_F = TypeVar("_F", bound=Callable[..., Any])
_C: Any = torch._C
_PLAIN_TYPES = Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor

any_autocast_enabled = _C._is_any_autocast_enabled  # It covers the CPU and the NPU, but not MPS.
check_value = torch._check_value  # Raises ValueError, and takes symbolic conditions.
empty_on_cpu = _C._dynamo.guards._empty_strided_cpu  # (shape, strides, dtype), undispatched.
has_amx = torch.cpu._is_amx_tile_supported
parse_schema = _C.parse_schema
tensor_without_data = Tensor._make_wrapper_subclass  # (class, shape, dtype=, device=)
transform_active = _C._are_functorch_transforms_active
forward_grad_enabled = _C._is_fwd_grad_enabled
set_forward_grad = forward_ad._set_fwd_grad_enabled


def _one_requires_grad(*args: Any) -> bool:
    return any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)


# torch 2.7 lacks the native one, which is quicker.
_any_requires_grad = getattr(_C, "_any_requires_grad", _one_requires_grad)

# Under torch.func, register_autograd gives zero tangents and an ordinary Function raises.
Function: Any = torch.autograd.function._SingleLevelFunction
allow_function = enable_single_level_autograd_function


def key_set(*names: str) -> Any:
    sets = (_C.DispatchKeySet(getattr(_C.DispatchKey, name)) for name in names)
    return functools.reduce(operator.or_, sets)


def key_bits(*names: str) -> int:
    return key_set(*names).raw_repr()


def _without(*names: str) -> Callable[[], Any]:
    return functools.partial(_C._ExcludeDispatchKeyGuard, key_set(*names))


_AUTOGRAD_KEYS = "AutogradFunctionality", "AutogradOther", "AutogradNestedTensor"
below_autograd = _without(*_AUTOGRAD_KEYS)
below_view_tracking = _without(*_AUTOGRAD_KEYS, "ADInplaceOrView")
no_autocast = _without(*(name for name in dir(_C.DispatchKey) if name.startswith("Autocast")))

# Dispatch keys that our ops fall through, and with them those of a call that nothing else watches.
UNSEEN = key_bits("ADInplaceOrView", "BackendSelect", "AutocastCPU", "AutocastPrivateUse1")
PLAIN_CPU, PLAIN_NPU = (key_bits(key, f"Autograd{key}") | UNSEEN for key in ("CPU", "PrivateUse1"))
_AUTOGRAD = PLAIN_CPU & ~key_bits("CPU")


def dispatch_keys(tensors: Sequence[Tensor | None]) -> int:
    """Those of a call with these tensors, or 0 if autograd, a mode or the profiler sees it."""
    if has_torch_function(tensors) or profiler._is_profiler_enabled or dual_level_active():
        return 0
    keys = _C._dispatch_tls_local_include_set().raw_repr() | _AUTOGRAD
    for tensor in tensors:
        if tensor is not None:
            if tensor.requires_grad and torch.is_grad_enabled():
                return 0
            keys |= _C._dispatch_keys(tensor).raw_repr()
    return keys


def may_differentiate(args: Sequence[Any]) -> bool:
    return forward_ad._current_level >= 0 or (_any_requires_grad(*args) and torch.is_grad_enabled())


def dual_level_active() -> bool:
    return forward_ad._current_level >= 0


def primal(tensor: Tensor) -> Tensor:
    """The tensor without its tangent at the innermost level."""
    return forward_ad.unpack_dual(tensor, level=0).primal


def dual(primal: Tensor, tangent: Tensor) -> Tensor:
    """The tensor with this tangent at the innermost level."""
    return forward_ad.make_dual(primal, tangent, level=0)


def has_tangent(tensor: Tensor) -> bool:
    # Unpacking is an op, which a tracer would record and Inductor cannot lower.
    return dual_level_active() and forward_ad.unpack_dual(tensor, level=0).tangent is not None


def pin_symbolic_floats(arguments: Sequence[Any]) -> None:
    """Has Dynamo put into its graph, as constants, the Python floats that a traced call depends on.

    No op can take a float symbolically. But if the float also enters tensor arithmetic, torch
    fixes its value only after looking the graph up in its cache, and every later value then finds
    the first one's code.
    """
    shape_env = getattr(getattr(arguments[0], "fake_mode", None), "shape_env", None)
    if shape_env is None:
        return
    from torch._dynamo.symbolic_convert import TensorifyState

    # A Scalar or SymInt arrives as a symbol. For any other number the dispatcher has left a guard.
    symbolic = (torch.SymFloat, torch.SymInt)
    expressions = [value.node._expr for value in arguments if isinstance(value, symbolic)]
    expressions += [guard.expr for guard in shape_env.guards if guard.expr.is_Equality]
    for expression in expressions:
        for symbol in expression.free_symbols:
            if not symbol.is_integer:
                TensorifyState.specialize(symbol.name)


def has_values(tensor: Tensor) -> bool:
    return not (tensor.is_meta or torch._subclasses.fake_tensor.is_fake(tensor))


def run_while_tracing(function: _F) -> _F:
    """torch.compiler.assume_constant_result, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def can_read(tensor: Tensor) -> bool:
    """Whether Python may branch on the tensor's values."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    inner = torch.func.debug_unwrap(tensor)
    return has_values(inner) and inner.dim() == tensor.dim()  # Under vmap it has more axes.


def version_of(tensor: Tensor) -> int:
    """How often it has been written in place."""
    return 0 if tensor.is_inference() else tensor._version


def after_tracing(function: Callable[[], Any]) -> None:
    """Calls `function` when Dynamo finishes or abandons the frame that it is tracing."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    InstructionTranslator.current_tx().output.add_cleanup_hook(function)


def add_to_cache_keys(tag: str) -> None:
    """Makes `tag` a part of torch.compiler.config.cache_key_tag, even while that is forced."""
    config: Any = torch.compiler.config
    if tag not in config.cache_key_tag:
        config.cache_key_tag += tag
    if tag not in config.cache_key_tag:
        config._config["cache_key_tag"].env_value_force += tag


def subgraph_operator(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """An operator `(f, *args)`. Dynamo makes a graph of f, and lifts what f captures to arguments.

    When the outer graph runs, the operator is `function(that graph, *its arguments)`. torch does
    not support subclasses of BaseHOP outside its tree, but 2.7 has no other hook for this.
    """
    from torch._higher_order_ops import BaseHOP

    return type(name, (BaseHOP,), {"__call__": staticmethod(function)})(name)


def is_plain(tensor: Any) -> bool:
    """Whether it is a dense tensor of no subclass, or what a tracer puts in the place of one."""
    return type(tensor) in _PLAIN_TYPES and not tensor.is_nested and tensor.layout == torch.strided


def aten_op(name: str) -> Any:
    """The default overload, or None if this torch lacks the op."""
    return getattr(getattr(torch.ops.aten, name, None), "default", None)


def redispatch(op: Any) -> Callable[..., Any]:
    """(keys, *arguments), for a kernel at BackendSelect: the op's kernel for the device."""
    call, devices = (
        op._handle.redispatch_boxed,
        _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect),
    )
    return lambda keys, *args, **kwargs: call(keys & devices, *args, **kwargs)


def kernel_at(op: Any, key: str) -> Callable[..., Any]:
    """Calls whatever is registered for that key, with no dispatch."""
    return functools.partial(op._op_dk, getattr(_C.DispatchKey, key))


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def forget_dispatch(op: Any) -> None:
    """Tracers remember which of an op's kernels they took."""
    op._dispatch_cache.clear()


@contextlib.contextmanager
def decomposed_by(op: Any, function: Callable[..., Any]) -> Iterator[None]:
    """For tracers, which take a composite op apart themselves when autograd is off."""
    op.py_impl(_C.DispatchKey.CompositeImplicitAutograd)(function)
    try:
        yield
    finally:
        del op.py_kernels[_C.DispatchKey.CompositeImplicitAutograd]
        forget_dispatch(op)


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """torch.compiler.disable, without the microsecond that its wrapper adds to a call."""
    from torch._dynamo.eval_frame import set_code_exec_strategy
    from torch._dynamo.types import FrameAction, FrameExecStrategy

    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


@contextlib.contextmanager
def cache_keys_tagged(tag: str) -> Iterator[None]:
    """Adds to torch.compiler.config.cache_key_tag, which a plain assignment sets for one thread."""
    config: Any = torch.compiler.config
    entry = config._config["cache_key_tag"]
    previous, entry.env_value_force = entry.env_value_force, config.cache_key_tag + tag
    try:
        yield
    finally:
        entry.env_value_force = previous


def context_parallel_balances(tensor: Tensor) -> bool | None:
    """For a DTensor inside context_parallel, whether each rank holds an early and a late slice."""
    if (dispatcher := getattr(type(tensor), "_op_dispatcher", None)) is None:
        return None
    ring = dispatcher._custom_op_handlers.get(aten_op("_scaled_dot_product_flash_attention"))
    return ring and sys.modules[ring.__module__]._cp_options.enable_load_balance


def register_named_tuple(cls: type) -> None:
    """Lets torch.export.save store a program that returns `cls`."""
    torch.utils._pytree._register_namedtuple(
        cls, serialized_type_name=f"torch_ascend_ops.{cls.__name__}"
    )


def require(condition: Tensor, message: str) -> None:
    """Raises ValueError unless it holds. A compiled graph raises RuntimeError when it runs."""
    if not can_read(condition):
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(message)


# How Dynamo asks a subclass of Tensor whether it is a view, as __torch_function__ sees it.
VIEW_QUERIES = Tensor._base.__get__, Tensor._is_view  # type: ignore[union-attr]
