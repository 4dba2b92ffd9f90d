"""Hoisted integer arithmetic, in the forms that stay on a card's AI cores.

CANN runs shifts and the complement of wide integers on its AICPU, and version 8.5 runs 64-bit
division there too. That is slow, and 8.5 cannot capture a shift in a graph.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .hoisting import Known, is_wide


def substitute(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    """A function that gives what torch's does for these arguments, if that one leaves the cores."""
    x, *rest = args or (None,)
    if not isinstance(x, Known) or x.tensor.dtype not in (torch.int32, torch.int64):
        return None
    if name == "bitwise_not":
        return lambda tensor: -1 - tensor
    if name == "div" and kwargs == {"rounding_mode": "floor"}:
        name, kwargs = "floor_divide", {}
    if kwargs or len(rest) != 1 or type(number := rest[0]) is not int:
        return None
    if name.endswith("_shift") and 0 <= number < 8 * x.tensor.itemsize - 1:
        name, number = "mul" if name == "bitwise_left_shift" else "floor_divide", 1 << number
        if name == "mul":
            return lambda tensor, _: tensor * number
    if name != "floor_divide":
        return None
    dtype = torch.int32 if 0 < number < 1 << 31 and not is_wide(x) else x.tensor.dtype

    def quotient(tensor: Tensor, *_: Any, **__: Any) -> Tensor:
        return (tensor.to(dtype) // number).to(tensor.dtype)

    return quotient


def words(x: Tensor) -> tuple[Tensor, Tensor]:
    """The high and the low half of 64-bit integers, as int32 values that compare in that order."""
    x = x.long()
    if x.device.type != "npu" or torch.jit.is_tracing():  # A trace cannot hold a view as int32.
        high = x // (1 << 32)
        return high.int(), (x - high * (1 << 32) - (1 << 31)).int()
    pairs = x.unsqueeze(-1).clone(memory_format=torch.contiguous_format).view(torch.int32)
    low, high = pairs.unbind(-1)
    return high.contiguous(), low ^ -(1 << 31)
