"""Every private name of torch that the package leans on, so that an upgrade touches one file."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

_F = TypeVar("_F", bound=Callable[..., Any])
_C: Any = torch._C

below_autograd = _C._AutoDispatchBelowAutograd
below_view_tracking = _C._AutoDispatchBelowADInplaceOrView
check_value = torch._check_value  # Raises ValueError, and takes symbolic conditions.
empty_on_cpu = _C._dynamo.guards._empty_strided_cpu  # (shape, strides, dtype), undispatched.
no_autocast = _C._DisableAutocast
transform_active = _C._are_functorch_transforms_active
forward_grad_enabled = _C._is_fwd_grad_enabled
set_forward_grad = forward_ad._set_fwd_grad_enabled


def _any_requires_grad(*args: Any) -> bool:
    return any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)


# torch 2.7 lacks the native one, which is quicker.
any_requires_grad = getattr(_C, "_any_requires_grad", _any_requires_grad)

# Under torch.func, register_autograd gives zero tangents and an ordinary Function raises.
try:
    from torch._functorch.utils import enable_single_level_autograd_function as allow_function
    from torch.autograd.function import _SingleLevelFunction

    Function: Any = _SingleLevelFunction
except ImportError:
    Function = torch.autograd.Function

    def allow_function() -> contextlib.AbstractContextManager[None]:  # type: ignore[misc]
        if transform_active():
            raise NotImplementedError(
                f"torch_ascend_ops does not support torch.func on torch {torch.__version__}, "
                "which lacks single-level autograd functions; torch.autograd still works"
            )
        return contextlib.nullcontext()


def plain_keys(device_key: str) -> int:
    """The dispatch keys that an Autograd kernel sees when no mode, view bit or subclass is due."""
    names = (device_key, f"Autograd{device_key}")
    device, autograd = (_C.DispatchKeySet(getattr(_C.DispatchKey, name)) for name in names)
    return (device | autograd).raw_repr()


def dual_level_active() -> bool:
    return forward_ad._current_level >= 0


def primal(tensor: Tensor) -> Tensor:
    """The tensor without its tangent at the innermost level."""
    return torch._unpack_dual(tensor, 0)[0]


def has_tangent(tensor: Tensor) -> bool:
    return torch._unpack_dual(tensor, 0)[1] is not None


def run_while_tracing(function: _F) -> _F:
    """torch.compiler.assume_constant_result, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def register_named_tuple(cls: type) -> None:
    """Lets torch.export.save store a program that returns `cls`."""
    torch.utils._pytree._register_namedtuple(
        cls, serialized_type_name=f"torch_ascend_ops.{cls.__name__}"
    )
