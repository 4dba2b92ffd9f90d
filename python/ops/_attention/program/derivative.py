"""The derivative of a program, as more nodes of its graph."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from .graph import FLOAT, READS, Graph, Node, Program, Term


class Sum(NamedTuple):
    """A node's values add up to the gradient of what `read` reads."""

    read: Node
    place: int


class Derivative(NamedTuple):
    program: Program  # The original, with more nodes at its end.
    score_gradient: int  # The node of the unmodified score's gradient.
    sums: tuple[Sum, ...]


def _shared(first_wins: Term, tied: Term, g: Term) -> tuple[Term, Term]:
    first = tied.where(g * 0.5, first_wins.where(g, 0))
    return first, g - first


# (the result's gradient, the result, the arguments) -> the arguments' gradients, as in torch.
_RULES: dict[str, Callable[..., tuple[Term | None, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -(g / b) * y),
    "minimum": lambda g, y, a, b: _shared(a < b, a.binary("eq", b), g),
    "maximum": lambda g, y, a, b: _shared(a > b, a.binary("eq", b), g),
    "abs": lambda g, y, a: ((a > 0).where(g, (a < 0).where(-g, 0)),),
    "exp": lambda g, y, a: (g * y,),
    "log": lambda g, y, a: (g / a,),
    "sqrt": lambda g, y, a: (g / y * 0.5,),
    "tanh": lambda g, y, a: (g - g * (y * y),),
    "sigmoid": lambda g, y, a: (g * y * (1 - y),),
    "pow": lambda g, y, a: (g * power(a, y.node.value - 1) * y.node.value,),
    "where": lambda g, y, c, a, b: (None, c.where(g, 0), c.where(0, g)),
}


def power(x: Term, exponent: float) -> Term:
    if exponent in (0, 1):
        return x if exponent else x.graph.constant(1, FLOAT)
    return x.unary("pow", exponent)


@functools.lru_cache(maxsize=256)
def differentiate(program: Program, wanted: frozenset[int]) -> Derivative:
    """With respect to the score, and to the captured tensors with these numbers."""
    nodes, graph = program.nodes, Graph(program.nodes)
    varying: set[int] = set()
    for place, node in enumerate(nodes):
        is_source = node.op == "score" or (node.op in READS and node.value in wanted)
        if is_source or (node.op in _RULES and node.type == FLOAT and varying & set(node.args)):
            varying.add(place)

    gradients = {program.score: graph.add("gradient", FLOAT)}
    of_score, sums = graph.constant(0, FLOAT), []
    for place in sorted(varying, reverse=True):
        if (gradient := gradients.get(place)) is None:
            continue
        node = nodes[place]
        if node.op == "score":
            of_score = gradient
        elif node.op in READS:
            sums.append(Sum(node, gradient.place))
        else:
            shares = _RULES[node.op](gradient, graph[place], *[graph[arg] for arg in node.args])
            for arg, share in zip(node.args, shares, strict=True):
                if share is not None:
                    gradients[arg] = gradients[arg] + share if arg in gradients else share
    return Derivative(program._replace(nodes=tuple(graph.nodes)), of_score.place, tuple(sums))
