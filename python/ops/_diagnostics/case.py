"""One case of the self-test."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Case:
    op: str
    label: str
    run: Callable[..., Sequence[Tensor]]
    inputs: Sequence[Tensor]
    expected: Sequence[Tensor]
    tolerance: float  # Times 1 + |expected|, on top of the output type's own rounding.


def make_case(
    op: str, run: Any, exact: Any, inputs: Sequence[Tensor], tolerance: float, note: str = ""
) -> Case:
    """`run` and `exact` return one tensor or several."""

    def listed(result: Any) -> Sequence[Tensor]:
        return [result] if isinstance(result, Tensor) else result

    label = f"{inputs[0].dtype} {list(inputs[0].shape)} {note}".strip()
    expected = listed(exact(*(tensor.double() for tensor in inputs)))
    return Case(op, label, lambda *args: listed(run(*args)), inputs, expected, tolerance)


def gradients(function: Callable[..., Tensor], *tensors: Tensor) -> tuple[Tensor, ...]:
    """Of all tensors but the last, which is the result's gradient."""
    *inputs, grad = (tensor.detach() for tensor in tensors)
    with torch.enable_grad():
        return torch.autograd.grad(function(*(t.requires_grad_() for t in inputs)), inputs, grad)
