"""The values of a mod that is being traced. Each is known to torch, or is a term of the program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.checks import widen
from . import ai_cores, hoisting
from .functions import COMPARISONS, FUNCTIONS, lacking, type_of
from .graph import BOOL, FLOAT, INT32, INT64, READS, Graph, Program, Term
from .hoisting import BOTH, DIAGONAL, INT32_MAX, KEY, NEITHER, QUERY, Known
from .stand_ins import StandIn

NARROW = (torch.int8, torch.uint8, torch.int16)
_DTYPES = {BOOL: torch.bool, INT32: torch.int32, INT64: torch.int64}


class Values:
    def __init__(
        self, shape: Sequence[int], device: torch.device, dtype: torch.dtype, per_score: bool
    ) -> None:
        """Takes a description of all the scores.

        A mod is written either for one score, so that its arguments have no axes, or for a tile.
        """
        self.shape, self.rank, self.per_score = shape, len(shape), per_score
        self.device, self.dtype = device, dtype
        self.graph, self.operands = Graph(), list[Tensor]()
        self.captured: dict[int, Tensor] = {}  # The real tensors that the mod has used, by id.
        self._wide_copies: dict[int, Tensor] = {}

    def score(self) -> StandIn:
        return self.stand_in(self.graph.add("score", FLOAT), () if self.per_score else self.shape)

    def index(self, axis: int, offset: int) -> StandIn:
        """The index along an axis of the scores, plus `offset`."""
        size = self.shape[axis]
        tensor = torch.arange(offset, offset + size, device=self.device)
        tensor = self.padded(tensor.view(-1, *[1] * (self.rank - 1 - axis)))
        along = {self.rank - 2: QUERY, self.rank - 1: KEY}.get(axis, NEITHER)
        known = Known(tensor, along, slope=1)
        if type(offset) is int:
            known.limit = (size if type(size) is int else 1 << 30) - 1 + abs(offset)
            known.axis = None if offset else axis
        shape = (size, 1) if along == QUERY else (1, size)
        return self.stand_in(known, () if self.per_score else shape)

    def program(self, score: Tensor, visible: Tensor | None) -> tuple[Program, list[Tensor]]:
        """With the tensors that it reads."""
        mask = None if visible is None else self.term(self.value_of(visible))
        mask = None if mask is None or mask.equals(True) else mask
        program = self.graph.program(self.term(self.value_of(score)), mask)
        used = list(dict.fromkeys(read.value for read in program.reads()))
        nodes = [
            n._replace(value=used.index(n.value)) if n.op in READS else n for n in program.nodes
        ]
        return program._replace(nodes=tuple(nodes)), [self.operands[i] for i in used]

    def common_along(self, values: Sequence[Known]) -> str | None:
        return hoisting.common_along(values)

    def stand_in(self, value: Any, shape: Sequence[int]) -> StandIn:
        if isinstance(value, Term):
            return StandIn(self, value, shape, _DTYPES.get(value.type, self.dtype))
        dtype = (value.tensor if isinstance(value, Known) else value.table).dtype
        is_widened = dtype.is_floating_point and dtype.itemsize < 4
        return StandIn(self, value, shape, torch.float32 if is_widened else dtype)

    def value_of(self, tensor: Tensor) -> Any:
        """A Known or a Term."""
        if isinstance(tensor, StandIn):
            if not isinstance(tensor.value, (Known, Term)):
                tensor.value = tensor.value.evaluated(self)
            return tensor.value
        self.captured[id(tensor)] = tensor
        if tensor.device != self.device and not tensor.dim():  # A CPU scalar may join in.
            tensor = torch.ones((), dtype=tensor.dtype, device=self.device) * tensor
        if self.per_score:
            return Known(self.widened(tensor)[(None,) * self.rank])
        if tensor.dim() > self.rank:
            raise lacking("tensors with more axes than the scores")
        tensor = self.padded(tensor)
        rows, cols = tensor.shape[-2:]
        if rows != 1:
            return self.known(tensor, QUERY if cols == 1 else BOTH)
        return self.known(tensor, NEITHER if cols == 1 else KEY)

    def known(self, tensor: Tensor, along: str) -> Known:
        """16-bit floats are computed in float32."""
        widens = tensor.is_floating_point() and along != BOTH
        return Known(widen(tensor) if widens else tensor, along)

    def constant(self, value: Any, dtype: torch.dtype) -> Known:
        tensor = torch.full((1,) * self.rank, value, dtype=dtype, device=self.device)
        known = self.known(tensor, NEITHER)
        known.constant = value if isinstance(value, (int, float)) else None
        return known

    def widened(self, tensor: Tensor) -> Tensor:
        """One float32 copy of a captured tensor, in which its gradient is summed."""
        if not tensor.is_floating_point():
            return tensor
        if id(tensor) not in self._wide_copies:
            self.captured[id(tensor)], self._wide_copies[id(tensor)] = tensor, widen(tensor)
        return self._wide_copies[id(tensor)]

    def term(self, value: Any) -> Term:
        if isinstance(value, (torch.SymInt, torch.SymFloat)):
            dtype = torch.int64 if isinstance(value, torch.SymInt) else self.dtype
            one: Any = torch.ones((1,) * self.rank, dtype=dtype, device=self.device)
            value = Known(one * value)
        if isinstance(value, Term):
            return value
        tensor, kind = value.tensor, type_of(value.tensor.dtype)
        if value.constant is not None:
            return self.graph.constant(value.constant, kind)
        # Rounded up to a power of two, so that one program serves many lengths.
        limit = None if value.limit is None else (1 << value.limit.bit_length()) - 1
        number = self.operand(tensor.int() if tensor.dtype in NARROW else tensor)
        op = "diagonal" if value.along == DIAGONAL else "operand"
        return self.graph.add(op, kind, value=number, limit=limit)

    def operand(self, tensor: Tensor) -> int:
        if not any(tensor is other for other in self.operands):
            self.operands.append(tensor)
        return [tensor is other for other in self.operands].index(True)

    def compared_in_words(self, name: str, a: Known, b: Known) -> Term:
        """Compares integers that may need 64 bits, in the kernels' 32."""
        compare = FUNCTIONS[name]
        if any(x.limit is not None and x.limit < INT32_MAX for x in (a, b)):
            return compare(*(self._word(x, x.tensor.clamp(-INT32_MAX, INT32_MAX)) for x in (a, b)))
        halves = zip(ai_cores.words(a.tensor), ai_cores.words(b.tensor), strict=True)
        high, low = [list(map(self._word, (a, b), tensors)) for tensors in halves]
        return _compared_in_turn(name, high, low)

    def combined_in_halves(self, name: str, a: Known, b: Known) -> Term:
        """Adds, subtracts or compares float64 values, each as the sum of two float32s.

        Timestamps and long cumulative sums differ only in digits that one float32 would lose.
        """
        high, low = [], []
        for x in (a, b):
            rounded = x.tensor.float()
            rest = (x.tensor.double() - rounded).detach().nan_to_num(0, 0, 0).float()
            high.append(self.term(Known(rounded, x.along)))
            low.append(self.term(Known(rest, x.along)))
        if name in COMPARISONS:
            return _compared_in_turn(name, high, low)
        return FUNCTIONS[name](*high) + FUNCTIONS[name](*low)

    def _word(self, like: Known, tensor: Tensor) -> Term:
        return self.term(Known(tensor.int(), like.along))

    def padded(self, tensor: Tensor) -> Tensor:
        return tensor[(None,) * (self.rank - tensor.dim())]


def _compared_in_turn(name: str, high: Sequence[Term], low: Sequence[Term]) -> Term:
    compare, tied = FUNCTIONS[name], high[0].binary("eq", high[1])
    return tied & compare(*low) if name == "eq" else tied.where(compare(*low), compare(*high))
