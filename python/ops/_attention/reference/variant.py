"""Runs a program on one tile at a time, with torch's ops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ..._runtime.checks import compute_dtype
from ..problem import Problem
from ..program.derivative import Derivative
from ..program.graph import BOOL, FLOAT, INT32, READS, Node, Program
from .strips import Strip, broadcast_index, positions


class TileVariant(Protocol):
    def visible(self) -> Tensor | None:
        """Where the blocks are partial. None if every score is."""

    def modified(self, scores: Tensor, visible: Tensor | None) -> Tensor:
        """Whatever it gives at a score that is not visible reaches no derivative."""


Variant = Callable[[Strip, slice], TileVariant]


def only_where(visible: Tensor | None, tensor: Tensor) -> Tensor:
    """The same values. Elsewhere their derivative is 0, even if a later step's is NaN."""
    return tensor if visible is None else torch.where(visible, tensor, tensor.detach())


class TileProgram:
    def __init__(
        self, p: Problem, program: Program, tensors: Sequence[Tensor], tracked: bool,
        strip: Strip, cols: slice,
    ) -> None:  # fmt: skip
        """`tracked` says that autograd follows these steps."""
        self.p, self.program, self.tensors, self.tracked = p, program, tensors, tracked
        self.strip, self.cols = strip, cols
        self.index = (strip.sequences, *strip.queries(p)[1:], cols)
        self.values: dict[int, Tensor] = {}
        self.inputs: dict[str, Tensor] = {}
        self.guard: Tensor | None = None

    def visible(self) -> Tensor | None:
        return None if self.program.mask is None else self._value(self.program.mask)

    def modified(self, scores: Tensor, visible: Tensor | None) -> Tensor:
        self.inputs["score"] = scores
        if self.tracked and len(self.program.nodes) > 1:
            self.values = {}
            shown = self._value(self.program.score) != -torch.inf
            self.values, self.guard = {}, shown if visible is None else shown & visible
        return self._value(self.program.score).expand(scores.shape)

    def pull_back(
        self, derivative: Derivative, gradient: Tensor, weighs: Tensor
    ) -> tuple[Tensor, Iterator[tuple[int, tuple[Any, ...], Tensor]]]:
        """The scores' gradient, and (tensor, index, what to add there). It follows `modified`."""
        self.inputs["gradient"] = gradient

        def share(place: int) -> Tensor:
            return torch.where(weighs, self._value(place), 0)

        sums = ((read.value, self._place(read), share(place)) for read, place in derivative.sums)
        return share(derivative.score_gradient), sums

    def _value(self, place: int) -> Tensor:
        if place not in self.values:
            node = self.program.nodes[place]
            value = self._compute(node, *map(self._value, node.args))
            is_source = node.type == FLOAT and node.op in ("score", "gradient", *READS)
            self.values[place] = only_where(self.guard, value) if is_source else value
        return self.values[place]

    def _compute(self, node: Node, *args: Tensor) -> Tensor:
        query = self.p.query
        kinds = {BOOL: torch.bool, INT32: torch.int32, FLOAT: compute_dtype(query.dtype)}
        dtype = kinds.get(node.type, torch.int64)
        if node.op in self.inputs:
            return self.inputs[node.op]
        if node.op == "constant":
            wide = {torch.float32: torch.float64, torch.int32: torch.int64}.get(dtype, dtype)
            value = torch.tensor(node.value, dtype=wide, device="cpu").to(dtype)  # It may overflow.
            return torch.ones((), dtype=dtype, device=query.device) * value
        if node.op in READS:
            return self.tensors[node.value][self._place(node)].to(dtype)
        if node.op == "distance":
            diagonals = self.strip.diagonals(self.cols, query)
            return (diagonals - self.p.alibi_diagonal).abs().to(dtype)
        if node.op == "position":
            return torch.arange(node.value, dtype=dtype, device=query.device)[args[0]]
        if node.op in ("cast", "pow"):
            return args[0].to(dtype) if node.op == "cast" else args[0] ** node.value
        return getattr(torch, node.op)(*args)

    def _place(self, read: Node) -> tuple[Any, ...]:
        """Where the tile lies in a tensor that the program reads."""
        if read.op == "gather":
            return (self._value(read.args[0]),)
        index = broadcast_index(self.tensors[read.value].shape, self.index)
        return index if read.op == "operand" else (*index[:2], 0, self._diagonal_columns)

    @functools.cached_property
    def _diagonal_columns(self) -> Tensor:
        query = self.p.query
        rows, cols = positions(self.strip.rows, query), positions(self.cols, query)
        return cols - rows[:, None] + (query.shape[2] - 1)
