"""A program: a graph of elementwise operations on a score, and the text that stands for it.

Exported files hold that text, so an operation's name and meaning may never change.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable
from typing import Any, NamedTuple

TYPES = BOOL, INT32, INT64, FLOAT = "bool", "int32", "int64", "float"  # In order of promotion.

# Each operation's number of arguments. Those without a comment are torch's functions of that name.
ARITY = {
    "score": 0,
    "gradient": 0,  # Of the modified score. Only derivatives have it.
    "distance": 0,  # |d - alibi_diagonal|
    "constant": 0,  # `value`
    "operand": 0,  # captured[value], which broadcasts to the scores.
    "diagonal": 0,  # The same, with a column for each diagonal, from the lowest up.
    "gather": 1,  # captured[value][argument]
    "position": 1,  # The argument as an index into `value` elements, where -1 is the last.
    "cast": 1,  # From an integer to another type of number.
    "pow": 1,  # To the power `value`.
    **dict.fromkeys(("abs", "exp", "log", "sqrt", "tanh", "sigmoid", "floor", "detach"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "floor_divide", "minimum", "maximum"), 2),
    **dict.fromkeys(("lt", "le", "eq", "bitwise_and", "logical_and", "logical_or"), 2),
    "logical_not": 1,
    "where": 3,
}
READS = ("operand", "diagonal", "gather")


class Node(NamedTuple):
    op: str
    type: str
    args: tuple[int, ...] = ()  # Earlier nodes. All have one type, but for the condition of where.
    value: Any = None
    limit: int | None = None  # For an integer that is read, a bound on its magnitude.


class Program(NamedTuple):
    nodes: tuple[Node, ...]
    score: int  # The node of the modified score.
    mask: int | None = None  # That of whether a score in a partial block is visible.

    def text(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    def reads(self) -> list[Node]:
        return [node for node in self.nodes if node.op in READS]


@functools.lru_cache(maxsize=256)
def parse(text: str) -> Program:
    if not text:
        return Program((Node("score", FLOAT),), 0)
    try:
        rows, score, mask = json.loads(text)
        nodes = tuple(Node(op, kind, tuple(args), *rest) for op, kind, args, *rest in rows)
        valid = all(
            node.type in TYPES
            and ARITY[node.op] == len(node.args)
            and set(node.args) <= {*range(i)}
            for i, node in enumerate(nodes)
        )
        if valid and nodes[score].type == FLOAT and (mask is None or nodes[mask].type == BOOL):
            return Program(nodes, score, mask)
    except (ValueError, TypeError, LookupError):
        pass
    raise ValueError(f"fused_attention: this release cannot read the program {text!r}")


class Graph:
    """A program under construction, in which equal nodes are one."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.nodes = list(nodes)
        self._places = {repr(node): i for i, node in enumerate(self.nodes)}

    def __getitem__(self, place: int) -> Term:
        return Term(self, place)

    def add(self, op: str, type: str, *args: Term, value: Any = None, limit: Any = None) -> Term:
        node = Node(op, type, tuple(arg.place for arg in args), value, limit)
        place = self._places.setdefault(repr(node), len(self.nodes))  # repr tells 0.0 from -0.0.
        if place == len(self.nodes):
            self.nodes.append(node)
        return Term(self, place)

    def promoted(self, *values: Any, least: str = BOOL) -> list[Term]:
        """Terms and Python numbers as terms of one type, by torch's rules."""
        kinds = [least, *(x.type for x in values if isinstance(x, Term))]
        if any(isinstance(x, float) for x in values):
            kinds.append(FLOAT)
        elif set(kinds) == {BOOL} and any(type(x) is int for x in values):
            kinds.append(INT64)
        kind = max(kinds, key=TYPES.index)
        return [x.to(kind) if isinstance(x, Term) else self.constant(x, kind) for x in values]

    def constant(self, value: float, type: str) -> Term:
        return self.add("constant", type, value={BOOL: bool, FLOAT: float}.get(type, int)(value))

    def program(self, score: Term, mask: Term | None) -> Program:
        """Without the nodes that neither result needs."""
        kept = needed(self.nodes, [score.place] if mask is None else [score.place, mask.place])
        new = {old: place for place, old in enumerate(kept)}
        nodes = [self.nodes[old] for old in kept]
        nodes = [node._replace(args=tuple(new[arg] for arg in node.args)) for node in nodes]
        return Program(tuple(nodes), new[score.place], None if mask is None else new[mask.place])


def needed(nodes: Any, results: Iterable[int]) -> list[int]:
    """The places of `results` and of all that they depend on, in order."""
    found = set(results)
    for place in reversed(range(len(nodes))):
        if place in found:
            found.update(nodes[place].args)
    return sorted(found)


class Term:
    """A node of a graph, with Python's operators."""

    def __init__(self, graph: Graph, place: int) -> None:
        self.graph, self.place = graph, place
        self.node = graph.nodes[place]
        self.type = self.node.type

    def equals(self, constant: float) -> bool:
        return self.node.op == "constant" and self.node.value == constant

    def to(self, type: str) -> Term:
        """Any conversion but that of a float to an integer."""
        if type == self.type:
            return self
        if type == BOOL:
            return ~self.binary("eq", 0)
        if self.type == BOOL:
            return self.where(self.graph.constant(1, type), 0)
        return self.graph.add("cast", type, self)

    def unary(self, op: str, value: Any = None) -> Term:
        """A function of floats."""
        return self.graph.add(op, FLOAT, self.to(FLOAT), value=value)

    def binary(self, op: str, other: Any, reflected: bool = False) -> Term:
        a, b = self.graph.promoted(self, other, least=FLOAT if op == "div" else BOOL)
        if a.type == BOOL and op in ("add", "maximum", "mul", "minimum"):
            return a | b if op in ("add", "maximum") else a & b
        a, b = self.graph.promoted(*((b, a) if reflected else (a, b)), least=INT32)
        if (op == "mul" and b.equals(1)) or (op == "add" and b.equals(0)):
            return a
        return self.graph.add(op, BOOL if op in ("lt", "le", "eq") else a.type, a, b)

    def where(self, chosen: Any, other: Any) -> Term:
        a, b = self.graph.promoted(chosen, other)
        return (
            (self & a) | (~self & b)
            if a.type == BOOL
            else self.graph.add("where", a.type, self, a, b)
        )

    def _logical(self, op: str, other: Any, neutral: bool) -> Term:
        a, b = self.graph.promoted(self, other)
        if a.equals(neutral) or b.equals(neutral):
            return b if a.equals(neutral) else a
        return self.graph.add(op, BOOL, a, b)

    def __and__(self, other: Any) -> Term:
        return self._logical("logical_and", other, True)

    def __or__(self, other: Any) -> Term:
        return self._logical("logical_or", other, False)

    def __invert__(self) -> Term:
        return self.graph.add("logical_not", BOOL, self)

    def __abs__(self) -> Term:
        return self.graph.add("abs", self.type, self)

    def __neg__(self) -> Term:
        return self * -1

    def __add__(self, other: Any) -> Term:
        return self.binary("add", other)

    def __sub__(self, other: Any) -> Term:
        return self.binary("sub", other)

    def __rsub__(self, other: Any) -> Term:
        return -self + other

    def __mul__(self, other: Any) -> Term:
        return self.binary("mul", other)

    def __truediv__(self, other: Any) -> Term:
        return self.binary("div", other)

    def __lt__(self, other: Any) -> Term:
        return self.binary("lt", other)

    def __gt__(self, other: Any) -> Term:
        return self.binary("lt", other, reflected=True)

    __radd__, __rmul__ = __add__, __mul__
