"""Finds and loads the native libraries that setup.py built."""

from __future__ import annotations

import ctypes
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .chips import Chip
from .structs import by_name

_FOLDER = Path(__file__).parents[1] / "_lib"


class Library(ctypes.CDLL):
    """A library with the C interface of csrc/api."""

    _func_restype_ = ctypes.c_int64

    def __init__(self, path: str, backend: str = "sim") -> None:
        super().__init__(path)
        self.backend = backend
        # ctypes remembers a function that it finds, but searches again for one that is absent.
        self._measure = functools.cache(
            lambda entry: getattr(self, f"ascend_ops_{entry}_workspace", None)
        )

    @functools.cached_property
    def interface(self) -> dict[str, Any]:
        """Its structs, entry points and constants, as csrc/interface.py describes them."""
        return json.loads(self.text("ascend_ops_interface"))

    @functools.cached_property
    def _pack_device(self) -> Callable[..., bytes]:
        return by_name("device", self.interface["structs"]["AscendOpsDevice"], lambda data, _: data)

    def device(self, chip: Chip, workspace: Tensor | None = None, stream: int = 0) -> bytes:
        """An AscendOpsDevice."""
        return self._pack_device(
            cores=chip.cores,
            cube_cores=chip.cube_cores,
            l2_bytes=chip.l2_bytes,
            ub_bytes=chip.ub_bytes,
            stream=stream,
            workspace=workspace,
        )

    def new_workspace(self, entry: str, args: bytes, chip: Chip, like: Tensor) -> Tensor | None:
        """What `entry` needs for these arguments, on `like`'s device."""
        measure = self._measure(entry)
        size = measure(args, self.device(chip)) if measure else 0
        return like.new_empty(size, dtype=torch.uint8) if size else None

    def run(self, entry: str, args: bytes, device: bytes) -> None:
        if getattr(self, f"ascend_ops_{entry}")(args, device):
            raise self.failure(entry)

    def failure(self, entry: str) -> RuntimeError:
        reason = self.text("ascend_ops_last_error")
        return RuntimeError(f"{entry} failed on the {self.backend} backend: {reason}")

    def text(self, function: str) -> str:
        """The string that an exported function without arguments returns."""
        return ctypes.string_at(getattr(self, function)()).decode(errors="replace")


class _Loaded(dict[str, Library]):
    """Loads at first use: loading CANN at import would defeat ASCEND_RT_VISIBLE_DEVICES."""

    def __missing__(self, backend: str) -> Library:
        require(backend)
        try:
            library = Library(str(_path(backend)), backend)
        except OSError as error:
            hint = "source CANN's set_env.sh" if backend == "npu" else "reinstall torch-ascend-ops"
            raise RuntimeError(f"the {backend} backend does not load ({error}); {hint}") from error
        return self.setdefault(backend, library)


loaded = _Loaded()


def get_include() -> str:
    """The include folder of the Ascend C tile headers, such as torch_ascend_ops/softmax.h."""
    return str(_FOLDER / "include")


def why_missing(backend: str) -> str | None:
    """None if the backend is built."""
    if backend == "reference" or backend in loaded or _path(backend).exists():
        return None
    notes = _FOLDER / "missing.json"
    reasons = json.loads(notes.read_text()) if notes.exists() else {}
    return reasons.get(backend, "its library is absent; install the package with pip")


def require(backend: str) -> None:
    if reason := why_missing(backend):
        raise RuntimeError(f"the {backend} backend of torch_ascend_ops is not built: {reason}")


def _path(backend: str) -> Path:
    return _FOLDER / f"libascend_ops_{backend}.so"
