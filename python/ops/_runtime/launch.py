"""Calls the entry points of csrc/api: `kernels[backend].pows(dtype=..., x=..., ...)`.

The keywords are the fields of the entry point's struct, those of inner structs included. The first
tensor gives the device.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace

import torch

from . import host_model, npu
from .chips import Chip
from .libraries import loaded
from .structs import Tensors, by_name

DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int32: 3, torch.bool: 4}


def _on_cpu(entry: str, args: bytes, tensors: Tensors) -> None:
    function, device = _cpu_call(entry, torch.get_num_threads())
    if function(args, device):
        raise loaded["cpu"].failure(entry)


@functools.cache
def _cpu_call(entry: str, threads: int) -> tuple[Callable[[bytes, bytes], int], bytes]:
    library = loaded["cpu"]
    return library[f"ascend_ops_{entry}"], library.device(Chip(threads, 0, 0, 0))


def _on_sim(entry: str, args: bytes, tensors: Tensors) -> None:
    library, chip = loaded["sim"], host_model.current_chip()
    used = [tensor for tensor in tensors if tensor is not None]
    workspace = library.new_workspace(entry, args, chip, used[0])
    if workspace is not None:
        used.append(workspace)
    with host_model.launching(library, used, workspace=workspace is not None):
        library.run(entry, args, library.device(chip, workspace))


LAUNCHERS: dict[str, Callable[[str, bytes, Tensors], None]] = {
    "cpu": _on_cpu,
    "sim": _on_sim,
    "npu": npu.launch,
}


class _Kernels(dict[str, SimpleNamespace]):
    def __missing__(self, backend: str) -> SimpleNamespace:
        interface, launch = loaded[backend].interface, LAUNCHERS[backend]
        functions = {
            entry: by_name(entry, interface["structs"][struct], functools.partial(launch, entry))
            for entry, struct in interface["entries"].items()
        }
        return self.setdefault(backend, SimpleNamespace(**functions))


kernels = _Kernels()
