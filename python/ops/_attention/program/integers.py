"""Whether the kernels' 32-bit integers give what torch's would."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .graph import INT32, INT64, READS, Node, Program

Interval = tuple[int, int]

MAX_DIVISOR = 1 << 20  # steps.py divides by way of floats.
_INT32: Interval = -(1 << 31), (1 << 31) - 1
_TOO_WIDE = (
    "the mod computes with integers that may need more than 32 bits; keep them smaller, or let "
    "that part depend on the query, the key or their difference alone"
)
_DIVISOR = "the mod divides by an integer that may lie outside 1 to 2^20; divide by a constant"
_INDEX = "the mod indexes a tensor in a way that may be out of range; clamp the index"


def obstacle(program: Program, tensors: Sequence[Tensor]) -> str | None:
    """Why the kernels cannot run the program on these tensors. A card's are not read."""
    if _holds_for_all(program):
        return None
    if not tensors or tensors[0].is_cpu:
        read = {node.value: tensors[node.value] for node in _integer_reads(program)}
        found = {i: (int(tensor.min()), int(tensor.max())) for i, tensor in read.items()}
        return _obstacle(program, found, checks_indices=True)
    return _obstacle(program, _assumed(program, _widest(program)))


def exceeded(program: Program, tensors: Sequence[Tensor]) -> Tensor | None:
    """On a card, whether a tensor holds more than `obstacle` assumed. None if none can."""
    if _holds_for_all(program) or not tensors or tensors[0].is_cpu:
        return None
    widest = _widest(program)
    most = (1 << widest) - 1
    doubtful = [n for n in _integer_reads(program) if _declared(n)[1] > most]
    flags = [(tensors[n.value].clamp(-most, most) != tensors[n.value]).any() for n in doubtful]
    return functools.reduce(torch.logical_or, flags) if flags else None


@functools.lru_cache(maxsize=256)
def _holds_for_all(program: Program) -> bool:
    return _obstacle(program, _assumed(program, 63), checks_indices=True) is None


@functools.lru_cache(maxsize=256)
def _widest(program: Program) -> int:
    """The most bits that the tensors' integers may have."""
    fitting = (bits for bits in range(31, 0, -1) if not _obstacle(program, _assumed(program, bits)))
    return next(fitting, 0)


def _integer_reads(program: Program) -> list[Node]:
    return [node for node in program.reads() if node.type in (INT32, INT64)]


def _declared(read: Node) -> Interval:
    if read.limit is not None:
        return -read.limit, read.limit
    return _INT32 if read.type == INT32 else (-(1 << 63), (1 << 63) - 1)


def _assumed(program: Program, bits: int) -> dict[int, Interval]:
    most, reads = (1 << bits) - 1, _integer_reads(program)
    return {n.value: (max(_declared(n)[0], -most), min(_declared(n)[1], most)) for n in reads}


def _obstacle(
    program: Program, reads: Mapping[int, Interval], checks_indices: bool = False
) -> str | None:
    intervals: dict[int, Interval] = {}
    for place, node in enumerate(program.nodes):
        if node.type not in (INT32, INT64):
            continue
        args = [intervals[arg] for arg in node.args if arg in intervals]
        if node.op == "floor_divide" and not 1 <= args[1][0] <= args[1][1] <= MAX_DIVISOR:
            return _DIVISOR
        if node.op == "position" and checks_indices:
            low, high = args[0]
            if low < -node.value or high >= node.value:
                return _INDEX
        low, high = reads[node.value] if node.op in READS else _interval(node, args)
        if low < _INT32[0] or high > _INT32[1]:
            if node.type == INT64:
                return _TOO_WIDE
            low, high = _INT32  # It wraps round, in torch too.
        intervals[place] = low, high
    return None


def _interval(node: Node, args: list[Interval]) -> Interval:
    if node.op in ("constant", "position"):
        return (node.value, node.value) if node.op == "constant" else (0, node.value - 1)
    (a, b), (c, d) = args[0], args[-1]
    corners = {
        "add": lambda: (a + c, b + d),
        "sub": lambda: (a - d, b - c),
        "mul": lambda: (a * c, a * d, b * c, b * d),
        "floor_divide": lambda: (a // c, a // d, b // c, b // d),
        "minimum": lambda: (min(a, c), min(b, d)),
        "maximum": lambda: (max(a, c), max(b, d)),
        "abs": lambda: (max(a, -b, 0), max(-a, b)),
        "bitwise_and": lambda: (
            (0, d if c >= 0 else b) if max(a, c) >= 0 else (2 * min(a, c), max(b, d))
        ),
    }.get(node.op, lambda: (a, b, c, d))()
    return min(corners), max(corners)
