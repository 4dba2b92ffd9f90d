"""Says so whenever attention leaves the fused kernels."""

from __future__ import annotations

import sys
import warnings
from pathlib import Path
from types import FrameType

import torch

_LIBRARIES = tuple(f"{folder}/" for folder in (Path(__file__).parents[1], *torch.__path__))


class SlowPathWarning(UserWarning):
    """An attention call on `cpu`, `sim` or `npu` has left the fused kernels for a slower loop."""


def warn_of_slow_path(backend: str, cause: str) -> None:
    """`cause` names the argument and the remedy."""
    if backend == "reference":
        return
    message = f"attention leaves the fused kernels of backend {backend} for a slower loop: {cause}."
    if backend == "sim":
        message += " sim.record() does not see that loop's cost."
    level, frame = 1, sys._getframe()
    while (caller := frame.f_back) is not None and _is_in_a_library(frame):
        level, frame = level + 1, caller
    warnings.warn(message, SlowPathWarning, stacklevel=level)


def _is_in_a_library(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_LIBRARIES)
