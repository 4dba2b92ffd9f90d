"""Registers csrc/cpu/gate.cpp, which keeps small calls of torch's fused CPU ops out of Python."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from ctypes import c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch

from ..._runtime import backend, libraries
from ..._runtime import torch_private as private
from . import choice
from .dispatcher import hook, keep_alive

# The Python kernels wait at a key that no tensor has. They stay, for a call that is under way.
_ASIDE = "PrivateUse3"
_for_good = ExitStack()

_NAME = "_scaled_dot_product_flash_attention_for_cpu"
_TORCH_NAMES = (
    "aoti_torch_get_dim",
    "aoti_torch_get_dtype",
    "aoti_torch_get_sizes",
    "aoti_torch_delete_tensor_object",
    "torch_delete_stable_ivalue",  # From torch 2.13.
    # at::cpu::NAME and at::_ops::NAME::redispatch, for each pass. The names spell out the types.
    f"_ZN2at3cpu43{_NAME}ERKNS_6TensorES3_S3_dbRKSt8optionalIS1_ES4_IdE",
    f"_ZN2at3cpu52{_NAME}_backwardERKNS_6TensorES3_S3_S3_S3_S3_dbRKSt8optionalIS1_ES4_IdE",
    f"_ZN2at4_ops43{_NAME}10redispatchEN3c1014DispatchKeySetE"
    "RKNS_6TensorES6_S6_dbRKSt8optionalIS4_ES7_IdE",
    f"_ZN2at4_ops52{_NAME}_backward10redispatchEN3c1014DispatchKeySetE"
    "RKNS_6TensorES6_S6_S6_S6_S6_dbRKSt8optionalIS4_ES7_IdE",
)


class _Settings(ctypes.Structure):
    _fields_ = (
        ("least_gain", c_int64),
        ("float32", c_int64 * 3),
        ("halves", c_int64 * 3),
        ("sim_users", ctypes.POINTER(c_int64)),
        ("python_keys", ctypes.c_uint64),
        ("functions", c_void_p * len(_TORCH_NAMES)),
    )


@functools.cache
def _torch() -> ctypes.PyDLL | None:
    path = Path(torch.__path__[0], "lib", "libtorch_cpu.so")
    library = ctypes.PyDLL(str(path)) if path.exists() else None
    return library if all(hasattr(library, name) for name in _TORCH_NAMES) else None


def is_available() -> bool:
    return backend.default_backend() == "cpu" and _torch() is not None


def install(undo: ExitStack, kernels: Sequence[tuple[Any, Callable[..., Any]]]) -> None:
    """Takes the forward op and the backward op, each with a kernel that may return None."""
    ours, theirs, handle = libraries.loaded["cpu"], _torch(), c_void_p()
    assert theirs is not None
    functions = tuple(ctypes.cast(getattr(theirs, name), c_void_p) for name in _TORCH_NAMES)
    rule = choice.least_gain(choice.FUSED), tuple(choice.FLOAT32), tuple(choice.HALVES)
    settings = *rule, ctypes.pointer(backend.sim_users), private.key_bits(_ASIDE), functions
    ours.ascend_ops_gate_configure(ctypes.byref(_Settings(*settings)))

    _check(theirs.aoti_torch_library_init_impl(b"aten", b"CPU", b"gate", 0, ctypes.byref(handle)))
    undo.callback(theirs.aoti_torch_delete_library_object, handle)
    gates = ours.ascend_ops_gate_forward, ours.ascend_ops_gate_backward
    for (op, kernel), gate in zip(kernels, gates, strict=True):
        _set_aside(op, kernel)
        _check(theirs.aoti_torch_library_impl(handle, op.name().encode(), gate))
        keep_alive(op, "CPU")


@functools.cache
def _set_aside(op: Any, kernel: Callable[..., Any]) -> None:
    torch_kernel = functools.partial(
        torch.library.get_kernel(op, "CPU").call_boxed, private.key_set("CPU")
    )

    def either(*args: Any, **kwargs: Any) -> Any:
        return kernel(*args, **kwargs) or torch_kernel(*args, **kwargs)

    hook(_for_good, op, either, _ASIDE)
    # torch warns once that a kernel is overridden. Only from Python can that be filtered.
    with ExitStack() as at_once:
        hook(at_once, op, either, "CPU")


def _check(status: int) -> None:
    if status:
        raise RuntimeError("activate: torch refused a kernel for its fused attention op")
