"""Argument checks that the ops share. Each error names the argument, the rule and the value."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def check_dtype(op: str, name: str, tensor: Tensor, allowed: Sequence[torch.dtype]) -> None:
    if tensor.dtype not in allowed:
        names = " or ".join(str(dtype).removeprefix("torch.") for dtype in dict.fromkeys(allowed))
        raise TypeError(f"{op}: {name} must be {names}, got {tensor.dtype}")


def check_device(op: str, name: str, tensor: Tensor, x: Tensor) -> None:
    if tensor.device != x.device:
        raise ValueError(f"{op}: {name} must be on x's device, {x.device}, got {tensor.device}")


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which floating-point data of `dtype` is computed."""
    return torch.float64 if dtype is torch.float64 else torch.float32
