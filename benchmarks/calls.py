"""What a call costs: each small op on 8x64 elements in several layouts, and on ever new shapes."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from torch_ascend_ops import flash_attention

from .harness import Case, Contest

Make = Callable[..., Tensor]

ascend = torch.ops.ascend
_OPS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "reduce_sum": (lambda x: ascend.reduce_sum(x, -1), lambda x: torch.sum(x, -1)),
    "argmax": (lambda x: ascend.argmax(x, -1), lambda x: torch.argmax(x, -1)),
    "pows": (lambda x: ascend.pows(x, 2), lambda x: torch.pow(x, 2)),
    "softmax step": (lambda x: ascend.softmax_flashv2(x), lambda x: torch.softmax(x, -1)),
}
_INPUTS: dict[str, Callable[[Make], list[Tensor]]] = {
    "8x64": lambda make: [make(8, 64)],
    "8x64 of a wider tensor": lambda make: [make(8, 128)[:, :64]],
    "8x64 transposed": lambda make: [make(64, 8).T],
    "8x64 with a step": lambda make: [make(8, 128)[:, ::2]],
    # More than any cache of plans holds.
    "new shapes near 8x64": lambda make: [make(m, n) for m in range(2, 15) for n in range(16, 112)],
}


def _in_turn(call: Callable[..., Any], inputs: Sequence[Any]) -> Callable[[], Any]:
    return partial(next, map(call, itertools.cycle(inputs)))


def _small_op(op: str, layout: str, device: torch.device) -> Contest:
    inputs = _INPUTS[layout](lambda *shape: torch.rand(shape).to(device))
    ours, peer = (_in_turn(call, inputs) for call in _OPS[op])
    return Contest(ours, {"torch": peer}, unchecked=["torch"] if op == "softmax step" else ())


def _growing_cache(cold: bool, device: torch.device) -> Contest:
    """A step of SmolLM2-135M's attention. In a model, the weights evict the keys between steps."""
    query, (key, value) = torch.randn(1, 9, 1, 64), torch.randn(2, 1, 3, 300, 64)
    caches = [(key[:, :, :n], value[:, :, :n]) for n in range(100, 300)]
    if cold:  # Together the copies outgrow the processor's caches.
        caches = [(key.clone(), value.clone()) for key, value in caches]
    random.Random(0).shuffle(caches)  # So that every sample has the same mix of lengths.
    ours, peer = (
        _in_turn(
            lambda cache, attention=attention: attention(query, *cache, enable_gqa=True), caches
        )
        for attention in (flash_attention, scaled_dot_product_attention)
    )
    folded = _in_turn(
        lambda cache: scaled_dot_product_attention(query.view(1, 3, 3, 64), *cache).view_as(query),
        caches,
    )
    return Contest(ours, {"sdpa": peer, "sdpa with folded heads": folded})


CASES = [
    *(
        Case(f"call {op} {layout}", partial(_small_op, op, layout), {"torch": 1 / 5})
        for op in _OPS
        for layout in _INPUTS
    ),
    *(
        Case(
            f"call attention, one token and 100 to 300 {'cold' if cold else 'cached'} keys",
            partial(_growing_cache, cold),
            {"sdpa": 1},
            ("cpu",),
        )
        for cold in (False, True)
    ),
]
