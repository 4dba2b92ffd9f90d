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
_UNKNOWN = (1 << 30) - 1  # The limit of an index along an axis of symbolic length.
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
    assumed = _assumed(program, _widest(program))
    doubtful = [n.value for n in _integer_reads(program) if _declared(n)[1] > assumed[n.value][1]]
    flags = [(tensors[i].clamp(*assumed[i]) != tensors[i]).any() for i in doubtful]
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
    """It narrows only the tensors whose range is unknown, and that enter arithmetic."""
    nodes, intervals = program.nodes, {}
    arguments = [nodes[i] for node in nodes if node.type in (INT32, INT64) for i in node.args]
    computed_with = {node.value for node in arguments if node.op in READS}
    for read in _integer_reads(program):
        low, high = _declared(read)
        narrows = read.value in computed_with and high >= _UNKNOWN
        most = (1 << (bits if narrows else max(bits, 31))) - 1
        intervals[read.value] = max(low, -most), min(high, most)
    return intervals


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
        if (divisor := _divisor_of_remainder(program, node)) is not None:
            low, high = 0, intervals[divisor][1] - 1
        if low < _INT32[0] or high > _INT32[1]:
            if node.type == INT64:
                return _TOO_WIDE
            low, high = _INT32  # It wraps round, in torch too.
        intervals[place] = low, high
    return None


def _divisor_of_remainder(program: Program, node: Node) -> int | None:
    """The place of c, if the node is a - a // c * c. Its parts' intervals would be far too wide."""
    if node.op == "sub" and (product := program.nodes[node.args[1]]).op == "mul":
        quotient, divisor = program.nodes[product.args[0]], product.args[1]
        if quotient.op == "floor_divide" and quotient.args == (node.args[0], divisor):
            return divisor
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
