"""Argument checks that the ops share. Each error names the argument, the rule and the value."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def check_dtype(op: str, name: str, tensor: Tensor, allowed: Sequence[torch.dtype]) -> None:
    if tensor.dtype not in allowed:
        names = " or ".join(str(dtype).removeprefix("torch.") for dtype in dict.fromkeys(allowed))
        raise TypeError(f"{op}: {name} must be {names}, got {tensor.dtype}")


def check_devices(op: str, call: Any) -> None:
    """That all the tensors of an operator's call are on the first one's device."""
    device = call[0].device
    for i, argument in enumerate(call):
        if i and isinstance(argument, Tensor) and argument.device != device:
            raise ValueError(
                f"{op}: {call._fields[i]} must be on {call._fields[0]}'s device, {device}, "
                f"got {argument.device}"
            )


def is_dtensor(tensor: Any) -> bool:
    """Without importing torch.distributed.tensor, which is slow."""
    if tensor is None or type(tensor) is Tensor:
        return False
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which floating-point data of `dtype` is computed."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(compute_dtype(tensor.dtype))
