"""Says so whenever attention leaves the fused kernels."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from types import FrameType

import torch

from .program.registers import Unsupported

_refusing = ContextVar("refusing", default=False)
_LIBRARIES = tuple(f"{folder}/" for folder in (Path(__file__).parents[1], *torch.__path__))


class SlowPathWarning(UserWarning):
    """An attention call on `cpu`, `sim` or `npu` has left the fused kernels for a slower loop."""


@contextlib.contextmanager
def refusing_slow_path() -> Iterator[None]:
    """Raises Unsupported in place of the warning, for a caller that has a better way."""
    token = _refusing.set(True)
    try:
        yield
    finally:
        _refusing.reset(token)


def warn_of_slow_path(backend: str, cause: str) -> None:
    """`cause` names the argument and the remedy."""
    if backend == "reference":
        return
    if _refusing.get():
        raise Unsupported(cause)
    message = f"attention leaves the fused kernels of backend {backend} for a slower loop: {cause}."
    if backend == "sim":
        message += " sim.record() does not see that loop's cost."
    level, frame = 1, sys._getframe()
    while (caller := frame.f_back) is not None and _is_in_a_library(frame):
        level, frame = level + 1, caller
    warnings.warn(message, SlowPathWarning, stacklevel=level)


def _is_in_a_library(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_LIBRARIES)
