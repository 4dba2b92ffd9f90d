"""Finds and loads the native libraries that setup.py built."""

from __future__ import annotations

import ctypes
import json
from pathlib import Path

_FOLDER = Path(__file__).parent / "_lib"


class Library(ctypes.CDLL):
    """A library with the C interface of csrc/api."""

    _func_restype_ = ctypes.c_int64

    def text(self, function: str) -> str:
        """The string that an exported function without arguments returns."""
        return ctypes.string_at(getattr(self, function)()).decode(errors="replace")


class _Loaded(dict[str, Library]):
    """Loads at first use: loading CANN at import would defeat ASCEND_RT_VISIBLE_DEVICES."""

    def __missing__(self, backend: str) -> Library:
        require(backend)
        try:
            library = Library(str(_path(backend)))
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
