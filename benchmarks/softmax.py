"""One online softmax step with a running state, against the same formula in torch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .harness import Case, Contest, describe, random_tensor, shrunk

Tensors = tuple[Tensor, ...]


def formula(x: Tensor, in_sum: Tensor, in_max: Tensor) -> Tensors:
    """As one would write it by hand, so without our op's care for fully masked rows."""
    scores = x.float()
    new_max = torch.maximum(scores.amax(-1, keepdim=True), in_max)
    y = torch.exp(scores - new_max)
    exp_max = torch.exp(in_max - new_max)
    return y.to(x.dtype), exp_max * in_sum + y.sum(-1, keepdim=True), new_max, exp_max


def _inputs(shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> Tensors:
    x = random_tensor(shape, dtype, device)
    return x, (torch.rand(shape[0], 1) + 1).to(device), (torch.randn(shape[0], 1) + 3).to(device)


def _peers(device: torch.device) -> dict[str, Callable[..., Tensors]]:
    compiled = {"torch.compile": torch.compile(formula)} if device.type == "cpu" else {}
    return {"eager": formula, **compiled}


def _forward(shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> Contest:
    inputs = x, in_sum, _ = _inputs(shape, dtype, device)
    peers = {name: partial(step, *inputs) for name, step in _peers(device).items()}
    normalised = {"torch.softmax": partial(torch.softmax, x, -1)}
    return Contest(
        ours=partial(torch.ops.ascend.softmax_flashv2, *inputs),
        peers=peers | normalised,
        min_bytes=2 * x.nbytes + 5 * in_sum.nbytes,
        unchecked=normalised,
    )


def _training(shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> Contest:
    inputs = x, in_sum, _ = tuple(each.requires_grad_() for each in _inputs(shape, dtype, device))
    grads = torch.randn_like(x), *(torch.randn_like(in_sum) for _ in range(3))

    def differentiate(step: Callable[..., Tensors]) -> Tensors:
        return torch.autograd.grad(step(*inputs), inputs, grads)

    # The gradient of a row's maximum is a sum over the row, so its error grows with the terms.
    tolerance = {"rtol": 4 * torch.finfo(dtype).eps, "atol": shape[1] * torch.finfo().eps}
    return Contest(
        ours=partial(differentiate, torch.ops.ascend.softmax_flashv2),
        peers={name: partial(differentiate, step) for name, step in _peers(device).items()},
        min_bytes=5 * x.nbytes + 12 * in_sum.nbytes,
        check=partial(torch.testing.assert_close, **tolerance),
    )


def _case(name: str, shape: tuple[int, int], dtype: torch.dtype, **options: Any) -> Case:
    prepare = _forward if name == "forward" else _training
    full, small = (partial(prepare, size, dtype) for size in (shape, shrunk(shape)))
    return Case(f"softmax {name} {describe(shape, dtype)}", full, prepare_small=small, **options)


_DTYPES = (torch.float32, torch.bfloat16)
_FORWARD_TARGETS = {
    (1024, 1024): {"torch.compile": 3.0},
    (128, 512): {"torch.compile": 1.8},
    (8, 64): {"eager": 1.0},
}

CASES = [
    *(
        _case("forward", shape, dtype, targets=targets)
        for shape, targets in _FORWARD_TARGETS.items()
        for dtype in _DTYPES
    ),
    *(
        _case("with backward", (1024, 1024), dtype, targets={"torch.compile": 2.0})
        for dtype in _DTYPES
    ),
    *(
        _case(name, (4096, 1024), dtype, devices=("sim", "npu"))
        for name in ("forward", "with backward")
        for dtype in _DTYPES
    ),
]
