"""Lowers a program to the steps of csrc/api/attention_program.h, which are named as there."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .derivative import Derivative
from .graph import BOOL, FLOAT, READS, Node, Program, needed
from .registers import IMMEDIATE, Lists, Step, TooLarge, Value, allocate

MAX_OPERANDS, MAX_SUMS = 16, 8

_ON_FLOATS = {
    **{"add": "Add", "sub": "Subtract", "mul": "Multiply", "div": "Divide", "abs": "Abs"},
    **{"minimum": "Minimum", "maximum": "Maximum", "exp": "Exp", "log": "Log", "sqrt": "Sqrt"},
    **{"tanh": "Tanh", "floor": "Floor", "lt": "Less", "le": "LessEqual", "eq": "Equal"},
}
_ON_INTEGERS = {
    **{
        op: f"Int{_ON_FLOATS[op]}" for op in ("add", "sub", "mul", "minimum", "maximum", "le", "eq")
    },
    "bitwise_and": "IntAnd",
}
_ON_TRUTHS = {"logical_and": "And", "logical_or": "Or", "logical_not": "Not"}
# What gives the same result with the two sources exchanged.
_MIRRORED = {"Less": "Greater", "LessEqual": "GreaterEqual", "IntAnd": "IntAnd"} | {
    prefix + name: prefix + name
    for prefix in ("", "Int")
    for name in ("Add", "Multiply", "Minimum", "Maximum", "Equal")
}
INT = "int"  # The kernels have one type of integer.


class Lowered(NamedTuple):
    lists: Lists
    operands: tuple[Node, ...]  # What reads each, which tells the tensor.


@functools.lru_cache(maxsize=256)
def lower_forward(program: Program) -> Lowered:
    return _lower(program, None, False)


@functools.lru_cache(maxsize=256)
def lower_backward(derivative: Derivative, sums_gradient: bool) -> Lowered:
    """The sums are those of the derivative, and then, if asked for, that of the gradient itself."""
    if (count := len(derivative.sums) + sums_gradient) > MAX_SUMS:
        raise TooLarge(f"{count} captured tensors that need gradients", MAX_SUMS)
    try:
        return _lower(derivative.program, derivative, sums_gradient)
    except TooLarge:
        return _lower(derivative.program, derivative, sums_gradient, recomputes=True)


def _lower(
    program: Program, derivative: Derivative | None, sums_gradient: bool, recomputes: bool = False
) -> Lowered:
    """With `recomputes`, the gradient steps keep only the score, which takes fewer registers."""
    operands: dict[Node, int] = {}
    score, mask = _Writer(program, operands), _Writer(program, operands)
    modified = score.in_register(score.value(program.score), FLOAT)
    visible = None if program.mask is None else mask.value(program.mask)
    gradient, result = _Writer(program, operands), None
    if derivative is not None:
        # What does not depend on the score is cheaper to make again than to keep in a register.
        gradient.values = {
            i: x
            for i, x in score.values.items()
            if x is score.input or (not recomputes and _varies(program.nodes, i))
        }
        if sums_gradient:
            gradient.write("Sum", None, gradient.input, fields={"b": len(derivative.sums)})
        for number, (read, place) in enumerate(derivative.sums):
            gradient.sum(read, number, gradient.in_register(gradient.value(place), FLOAT))
        result = gradient.in_register(gradient.value(derivative.score_gradient), FLOAT)
    if len(operands) > MAX_OPERANDS:
        raise TooLarge(f"{len(operands)} tensors to read", MAX_OPERANDS)
    lists = allocate(score.ending(modified), mask.ending(visible), gradient.ending(result))
    return Lowered(lists, tuple(operands))


def _varies(nodes: tuple[Node, ...], place: int) -> bool:
    """Whether a node depends on the score or its gradient."""
    return any(nodes[i].op in ("score", "gradient") for i in needed(nodes, [place]))


class _Writer:
    """Writes one list of steps, in which every value is assigned once."""

    def __init__(self, program: Program, operands: dict[Node, int]) -> None:
        self.nodes, self.operands = program.nodes, operands
        self.input = Value(FLOAT)  # The score, or its gradient.
        self.steps: list[Step] = []
        self.values: dict[int, Any] = {}

    def ending(self, result: Value | None) -> tuple[Value, list[Step], Value | None]:
        return self.input, self.steps, result

    def value(self, place: int) -> Any:
        if place not in self.values:
            node = self.nodes[place]
            self.values[place] = self._of(node, [self.value(arg) for arg in node.args])
        return self.values[place]

    def write(self, opcode: str, type: str | None, *sources: Any, **rest: Any) -> Any:
        result = None if type is None else Value(type)
        self.steps.append(Step(opcode, result, sources, **rest))
        return result

    def in_register(self, x: Any, type: str) -> Value:
        return x if isinstance(x, Value) else self.write("Fill", type, immediate=x)

    def sum(self, read: Node, number: int, terms: Value) -> None:
        if read.op == "gather":
            index = self.in_register(self.value(read.args[0]), INT)
            size = ("size", read.value)
            self.write("Scatter", None, terms, fields={"b": number, "to": index}, immediate=size)
        else:
            opcode = "Sum" if read.op == "operand" else "SumDiagonal"
            self.write(opcode, None, terms, fields={"b": number})

    def _of(self, node: Node, args: list[Any]) -> Any:
        kind = node.type if node.type in (FLOAT, BOOL) else INT
        if node.op in ("score", "gradient"):
            return self.input
        if node.op == "constant":
            return self.integer("eq", 0, int(not node.value)) if kind == BOOL else node.value
        if node.op in READS:
            return self._read(node, kind, args)
        if node.op in ("cast", "detach"):
            converts = node.op == "cast" and kind == FLOAT
            return self.to_float(args[0]) if converts else args[0]
        if node.op == "where":
            return self.select(kind, *args)
        if node.op == "distance":
            return self.write("Distance", FLOAT)
        if node.op in _ON_TRUTHS:
            return self.write(_ON_TRUTHS[node.op], BOOL, *args)
        divides = node.op == "div" and isinstance(args[1], float) and 1e-30 < abs(args[1]) < 1e30
        if divides and _varies(self.nodes, node.args[0]):  # An index's quotient may be floored.
            return self.real("mul", args[0], 1 / args[1])
        if node.op in ("pow", "position"):
            args.append(node.value)
        return (self.real if self.nodes[node.args[0]].type == FLOAT else self.integer)(
            node.op, *args
        )

    def _read(self, node: Node, kind: str, args: list[Any]) -> Value:
        number = self.operands.setdefault(node._replace(args=()), len(self.operands))
        if node.op == "gather":
            index, size = self.in_register(args[0], INT), ("size", node.value)
            return self.write("Gather", kind, index, fields={"b": number}, immediate=size)
        opcode = "Load" if node.op == "operand" else "LoadDiagonal"
        return self.write(opcode, kind, fields={"a": number, "b": ("dtype", number)})

    def _arithmetic(self, opcode: str, type: str, a: Any, *others: Any) -> Value:
        if others and not isinstance(a, Value) and opcode in _MIRRORED:
            opcode, a, others = _MIRRORED[opcode], others[0], (a,)
        result = BOOL if opcode.endswith(("Less", "Equal", "Greater")) else type
        a = self.in_register(a, type)
        if others and not isinstance(others[0], Value):
            return self.write(opcode, result, a, fields={"b": IMMEDIATE}, immediate=others[0])
        return self.write(opcode, result, a, *others)

    def select(self, type: str, condition: Value, chosen: Any, other: Any) -> Value:
        if isinstance(other, Value) and not isinstance(chosen, Value):
            condition, chosen, other = self.write("Not", BOOL, condition), other, chosen
        opcode = "Select" if isinstance(other, Value) else "SelectOrConstant"
        return self.write(opcode, type, condition, self.in_register(chosen, type), immediate=other)

    def to_float(self, x: Any) -> Any:
        return self.write("IntToFloat", FLOAT, x) if isinstance(x, Value) else float(x)

    def real(self, op: str, *args: Any) -> Any:
        if op in _ON_FLOATS:
            return self._arithmetic(_ON_FLOATS[op], FLOAT, *args)
        x, real = args[0], self.real
        if op == "sigmoid":
            return real("div", 1.0, real("add", real("exp", real("mul", x, -1.0)), 1.0))
        return _power(real, x, args[1])

    def integer(self, op: str, *args: Any) -> Any:
        if op in _ON_INTEGERS:
            return self._arithmetic(_ON_INTEGERS[op], INT, *args)
        x, y, integer = args[0], args[-1], self.integer
        if op == "lt":
            return self.write("Not", BOOL, integer("le", y, x))
        if op == "abs":
            return integer("maximum", x, integer("mul", x, -1))
        if op == "position":
            return self.select(INT, integer("le", x, -1), integer("add", x, y), x)
        # The first quotient may be off by 2^8, so its remainder is small enough to be exact.
        rough = self._quotient(x, y)
        return integer("add", rough, self._quotient(integer("sub", x, integer("mul", rough, y)), y))

    def _quotient(self, x: Any, divisor: Any) -> Value:
        """The half keeps the quotient clear of whole numbers, and the limit keeps it in range."""
        ratio = self.real("div", self.real("add", self.to_float(x), 0.5), self.to_float(divisor))
        if isinstance(divisor, Value) or divisor == 1:
            ratio = self.real("minimum", ratio, 2.0**31 - 128)
        return self.write("FloorToInt", INT, ratio)


def _power(real: Callable[..., Any], x: Any, exponent: float) -> Any:
    if exponent < 0:
        return real("div", 1.0, _power(real, x, -exponent))
    if exponent in (0.5, 1):
        return x if exponent == 1 else real("sqrt", x)
    if not math.isfinite(exponent) or exponent != int(exponent):
        return real("exp", real("mul", real("log", x), float(exponent)))
    half = _power(real, x, exponent // 2)
    square = real("mul", half, half)
    return real("mul", square, x) if exponent % 2 else square
