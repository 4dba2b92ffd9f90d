"""What a call costs: each small op on 8x64 elements, and on a shape that no recent call has had."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .harness import Case, Contest

ascend = torch.ops.ascend
_OPS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "reduce_sum": (lambda x: ascend.reduce_sum(x, -1), lambda x: torch.sum(x, -1)),
    "argmax": (lambda x: ascend.argmax(x, -1), lambda x: torch.argmax(x, -1)),
    "pows": (lambda x: ascend.pows(x, 2), lambda x: torch.pow(x, 2)),
    "softmax step": (lambda x: ascend.softmax_flashv2(x), lambda x: torch.softmax(x, -1)),
}
_SHAPES = {
    "8x64": [(8, 64)],
    # More than any cache of plans holds.
    "new shapes near 8x64": list(itertools.product(range(2, 15), range(16, 112))),
}


def _prepare(op: str, shapes: list[tuple[int, int]], device: torch.device) -> Contest:
    inputs = [torch.rand(shape).to(device) for shape in shapes]
    ours, peer = (partial(next, map(call, itertools.cycle(inputs))) for call in _OPS[op])
    return Contest(ours, {"torch": peer}, unchecked=["torch"] if op == "softmax step" else ())


CASES = [
    Case(
        f"call {op} {name}",
        partial(_prepare, op, shapes),
        {"torch": 1 / 5 if len(shapes) == 1 else 1 / 8},
    )
    for op in _OPS
    for name, shapes in _SHAPES.items()
]
