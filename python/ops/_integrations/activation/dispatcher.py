"""Puts Python kernels in front of torch's own, and takes them away again."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ..._runtime import torch_private as private

# Every call passes this key after autograd, tensor subclasses and modes, just before its device's
# kernel. torch's attention ops have nothing there, so their kernels stay in place behind ours.
BEFORE_DEVICE = "BackendSelect"
# Only a call with a tensor subclass or under a mode passes this one, and before autograd.
SUBCLASSES = "PythonTLSSnapshot"

_recent_kernels: deque[Any] = deque(maxlen=1024)


def hook(undo: ExitStack, op: Any, kernel: Callable[..., Any], *keys: str) -> None:
    """A kernel at either key above takes the call's dispatch keys first."""
    library = torch.library.Library("aten", "IMPL")
    undo.callback(private.forget_dispatch, op)
    undo.callback(private.unregister, library)
    private.hide_from_dynamo(kernel)
    for key in keys:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl(op, kernel, key, with_keyset=key in (BEFORE_DEVICE, SUBCLASSES))
        keep_alive(op, key)
    private.forget_dispatch(op)


def hook_before_device(undo: ExitStack, op: Any, kernel: Callable[..., Any]) -> None:
    """`kernel` returns None for a call that stays with torch."""
    torch_kernel = private.redispatch(op)

    def either(keys: Any, *args: Any, **kwargs: Any) -> Any:
        result = kernel(*args, **kwargs)
        return torch_kernel(keys, *args, **kwargs) if result is None else result

    hook(undo, op, either, BEFORE_DEVICE)


def keep_alive(op: Any, key: str) -> None:
    """A thread may be inside the dispatcher, waiting for the GIL, while its kernel is removed."""
    if hasattr(torch.library, "get_kernel"):  # From torch 2.9.
        _recent_kernels.append(torch.library.get_kernel(op, key))


def with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """Compiled code asserts that an op's results have the strides that torch gives them."""
    if tensor.stride() == strides:
        return tensor
    if all(
        n == 1 or a == b for n, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True)
    ):
        return tensor.as_strided(tensor.shape, strides)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def laid_out_like(tensor: Tensor, like: Tensor) -> Tensor:
    """With the strides of `empty_like(like)`."""
    if tensor.stride() == like.stride():
        return tensor
    return with_strides(tensor, torch.empty_like(like, device="meta").stride())
