"""Which backend serves a tensor."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from . import libraries
from .torch_private import run_while_tracing

CPU_BACKENDS = ("reference", "cpu", "sim")
_VARIABLE = "TORCH_ASCEND_OPS_BACKEND"

# If threads share a process's first exp or log, torch's MKL may give one of them only four digits
# (pytorch/pytorch#188792). The reference backend needs both, so make that call on one thread.
torch.ones(1, dtype=torch.float32, device="cpu").exp()


class _Choice(threading.local):
    backend: str | None = None


_choice = _Choice()
sim_users = ctypes.c_int64()  # Open blocks that have chosen "sim", for csrc/cpu/gate.cpp to read.


def use_backend(name: str) -> contextlib.AbstractContextManager[None]:
    """Runs this thread's ops on CPU tensors on "reference", "cpu" or "sim", inside a `with`.

    A backward pass uses the backend of its forward pass, wherever it is started. Put the block
    around a call of a compiled function, not inside the function.
    """
    if torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
        _refuse_tracing()
    return choose(_checked(name, "use_backend: name"))


def backend_for(tensor: Tensor) -> str:
    """The backend on which an op would run for `tensor`, now and on this thread."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"backend_for: tensor must be a Tensor, got {type(tensor).__name__}")
    if tensor.is_cpu:
        return cpu_backend(tensor)
    return "npu" if tensor.device.type == "npu" else "reference"


def cpu_backend(tensor: Tensor) -> str:
    backend = _choice.backend or default_backend()
    return "reference" if backend == "cpu" and tensor.dtype is torch.float64 else backend


@contextlib.contextmanager
def choose(backend: str) -> Iterator[None]:
    """Returns to a backend that `backend_for` gave. "npu" is no choice, and changes nothing."""
    previous = _choice.backend
    _choice.backend = backend if backend in CPU_BACKENDS else previous
    sim_users.value += backend == "sim"
    try:
        yield
    finally:
        sim_users.value -= backend == "sim"
        _choice.backend = previous


@functools.cache
def default_backend() -> str:
    if name := os.environ.get(_VARIABLE):
        return _checked(name, _VARIABLE)
    return "reference" if libraries.why_missing("cpu") else "cpu"


def _checked(name: str, source: str) -> str:
    if name not in CPU_BACKENDS:
        raise ValueError(
            f"{source} must be one of {CPU_BACKENDS}, got {name!r}; NPU tensors always run on npu"
        )
    libraries.require(name)
    return name


@run_while_tracing  # Dynamo would turn an ordinary raise into a silent graph break.
def _refuse_tracing() -> None:
    raise RuntimeError("use_backend cannot be traced: put it around the call of the compiled code")
