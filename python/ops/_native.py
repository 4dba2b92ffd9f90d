"""Calls the entry points of csrc/api on the cpu, sim and npu libraries."""

from __future__ import annotations

import contextlib
import functools
import struct
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _npu, sim
from ._libraries import loaded

DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int32: 3}

# AscendOpsDevice: workspace, its bytes, cores, cube cores, UB bytes, L2 bytes, stream.
_DEVICE = struct.Struct("PqqqqqP")


class _Watch(threading.local):
    launches: list[tuple[Entry, tuple[Any, ...]]] | None = None


watch = _Watch()  # While `watch.launches` is a list, this thread's cpu launches are added to it.


class Entry:
    """One entry point. `layout` has a letter per field of its struct, and may have spaces.

    `q` is an int64, `d` a double, and `P` a tensor or None. The first tensor gives the device.
    """

    def __init__(self, name: str, layout: str) -> None:
        layout = layout.replace(" ", "")
        self._name = name
        self._symbol = f"ascend_ops_{name}"
        self._pack = struct.Struct(layout).pack
        self._pointers = [i for i, letter in enumerate(layout) if letter == "P"]

    def __call__(self, backend: str, *fields: Any) -> None:
        values = list(fields)
        for i in self._pointers:
            tensor = values[i]
            values[i] = 0 if tensor is None else tensor.data_ptr()
        if backend == "cpu":
            if watch.launches is not None:
                watch.launches.append((self, fields))
            if (status := self.on_cpu(values)) == 0:
                return
        args = self._pack(*values)
        tensors = [fields[i] for i in self._pointers if fields[i] is not None]
        if backend != "cpu":
            status = self._launch(backend, args, tensors, None)
        if status > 0:
            workspace = tensors[0].new_empty(status, dtype=torch.uint8)
            status = self._launch(backend, args, [*tensors, workspace], workspace)
        if status != 0:
            reason = loaded[backend].text("ascend_ops_last_error")
            raise RuntimeError(f"{self._name} failed on the {backend} backend: {reason}")

    def on_cpu(self, values: Sequence[float]) -> int:
        """The common case of `_launch`, without its context managers. Tensors are addresses."""
        function = getattr(loaded["cpu"], self._symbol)
        return function(self._pack(*values), _cpu_device(torch.get_num_threads()))

    def _launch(
        self, backend: str, args: bytes, tensors: list[Tensor], workspace: Tensor | None
    ) -> int:
        memory = (0, 0) if workspace is None else (workspace.data_ptr(), workspace.numel())
        with _launching(backend, tensors, workspace is not None) as chip_and_stream:
            device = _DEVICE.pack(*memory, *chip_and_stream)
            return getattr(loaded[backend], self._symbol)(args, device)


@contextlib.contextmanager
def _launching(backend: str, tensors: Sequence[Tensor], workspace: bool) -> Iterator[Sequence[int]]:
    """Yields the fields of AscendOpsDevice from `cores` on."""
    if backend == "npu":
        with _npu.launching(tensors[0].get_device()) as chip_and_stream:
            yield chip_and_stream
    elif backend == "sim":
        with sim._launching(loaded["sim"], tensors, workspace=workspace) as chip:
            yield (*chip, 0)
    else:
        yield torch.get_num_threads(), 0, 0, 0, 0


@functools.cache
def _cpu_device(threads: int) -> bytes:
    return _DEVICE.pack(0, 0, threads, 0, 0, 0, 0)
