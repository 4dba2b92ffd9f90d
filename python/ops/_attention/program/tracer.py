"""Runs a mod once, on stand-ins. torch evaluates what is linear in length, and the rest becomes a
program.

A mod is written either for one score, so that its arguments have no axes, or for a tile of scores.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.checks import widen
from . import hoisting, lookups
from .functions import COMPARISONS, FUNCTIONS, converted, lacking, type_of
from .graph import BOOL, FLOAT, INT32, INT64, READS, Graph, Program, Term
from .hoisting import BOTH, DIAGONAL, KEY, NEITHER, QUERY, Known, found, replaced
from .stand_ins import AutogradWatch, StandIn, Untraceable

_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "bool"}
_FILLS = {"zeros_like": 0, "ones_like": 1, "full_like": None, "new_zeros": 0, "new_ones": 1}
_LINEAR = {"add", "sub", "rsub", "neg", "where", "masked_fill", "clone"}
_NARROW = (torch.int8, torch.uint8, torch.int16)
_INT32_MAX = (1 << 31) - 1


class Tracer:
    lacking = staticmethod(lacking)

    def __init__(
        self, shape: Sequence[int], device: torch.device, dtype: torch.dtype, per_score: bool
    ) -> None:
        """Takes a description of all the scores."""
        self.shape, self.rank, self.per_score = shape, len(shape), per_score
        self.device, self.dtype = device, dtype
        self.graph, self.captured = Graph(), list[Tensor]()
        self.wide_copies: dict[int, tuple[Tensor, Tensor]] = {}
        self._watch, self._has_views = AutogradWatch(), False

    def score(self) -> StandIn:
        return self.stand_in(self.graph.add("score", FLOAT), () if self.per_score else self.shape)

    def index(self, axis: int, offset: int) -> StandIn:
        """The index along an axis of the scores, plus `offset`."""
        size = self.shape[axis]
        limit = size - 1 + abs(offset) if type(size) is type(offset) is int else None
        tensor = torch.arange(offset, offset + size, device=self.device).view(
            -1, *[1] * (self.rank - 1 - axis)
        )
        along = {self.rank - 2: QUERY, self.rank - 1: KEY}.get(axis, NEITHER)
        known = Known(self._padded(tensor), along, 1, limit)
        if type(offset) is int and not offset:
            known.axis, known.limit = axis, (1 << 30) - 1 if limit is None else limit
        shape = (size, 1) if along == QUERY else (1, size)
        return self.stand_in(known, () if self.per_score else shape)

    def program(self, score: Tensor, visible: Tensor | None) -> tuple[Program, list[Tensor]]:
        """With the tensors that it reads."""
        mask = None if visible is None else self.term(self.value_of(visible))
        mask = None if mask is None or mask.equals(True) else mask
        program = self.graph.program(self.term(self.value_of(score)), mask)
        numbers = list(dict.fromkeys(read.value for read in program.reads()))
        nodes = [
            n._replace(value=numbers.index(n.value)) if n.op in READS else n for n in program.nodes
        ]
        return program._replace(nodes=tuple(nodes)), [self.captured[i] for i in numbers]

    def in_place(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> StandIn:
        target = args[0]
        if func is None or self._has_views or not isinstance(target, StandIn):
            raise Untraceable("writes in place to a captured tensor or to a view")
        target.value = self.value_of(func(*args, **kwargs).to(target.dtype))
        return target

    def call(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._watch.check()
        if func is Tensor.where:
            func, args = torch.where, (args[1], args[0], *args[2:])
        if name in ("max", "min") and len(args) == 2 and isinstance(args[1], Tensor):
            name += "imum"
        if name in ("getitem", "index.Tensor", "embedding"):
            table, key = args[1::-1] if name == "embedding" else args[:2]
            key = tuple(key) if name == "index.Tensor" else key
            plain = (
                name != "embedding" or kwargs.get("padding_idx") is kwargs.get("max_norm") is None
            )
            if plain and (result := lookups.look_up(self, table, key)) is not None:
                return result
        if name in _CASTS or name in ("contiguous", "positive", "pos"):
            return self._converted(func, args, kwargs)
        if name in _FILLS or name.startswith("new_"):
            return self._filled(name, func, args, kwargs)
        if name == "unbind" and self.per_score and args[1:] in ((), (0,)) and not kwargs:
            return tuple(args[0][i] for i in range(args[0].shape[0]))
        if name in ("expand", "expand_as", "broadcast_to") and not self.per_score:
            self._has_views = True
            shape = func(*replaced(Tensor, _on_meta, args)).shape
            return self.stand_in(self.value_of(args[0]), shape)
        return self._applied(name, func, args, kwargs)

    def _applied(self, name: str, func: Any, args: Any, kwargs: Any) -> StandIn:
        shapes = [tensor.shape for tensor in found(Tensor, args, kwargs)]
        scalars = not (self.per_score and any(shapes))
        elementwise = scalars and (name in FUNCTIONS or _is_pointwise(name))
        # An op from outside torch is taken to be elementwise too, if it has only scalars.
        custom = scalars and self.per_score and _is_custom(func)
        shape = () if self.per_score or not elementwise else torch.broadcast_shapes(*shapes)
        args, kwargs = replaced(Tensor, self.value_of, (args, kwargs))
        if not found(Term, args, kwargs) and (elementwise or self.per_score):
            if not kwargs and self.common_along(found(Known, args)) is None:
                args = hoisting.on_diagonals(name, args, self._diagonals) or args
            if (along := self.common_along(found(Known, args, kwargs))) is not None:
                self._has_views |= not elementwise
                known = self._hoisted(name, func, args, kwargs, along, elementwise or custom)
                return self.stand_in(known, known.tensor.shape[self.rank :] or shape)
        if not (elementwise and name in FUNCTIONS):
            raise lacking(str(func) if _is_custom(func) else name)
        return self.stand_in(self._term_of_call(name, args, kwargs), shape)

    def _hoisted(
        self, name: str, func: Any, args: Any, kwargs: Any, along: str, whole: bool
    ) -> Known:
        """`whole` says that `func` can take all scores' values at once."""
        values = found(Known, args, kwargs)

        def call(*tensors: Tensor) -> Tensor:
            given = iter(tensors)
            new_args, new_kwargs = replaced(Known, lambda _: next(given), (args, kwargs))
            if not isinstance(result := func(*new_args, **new_kwargs), Tensor):
                raise Untraceable(f"calls {name}, which returns no single tensor")
            return result

        def mapped(*tensors: Tensor) -> Tensor:
            if not whole:
                return hoisting.for_each_score(call, tensors, self.rank)
            tensors = torch.broadcast_tensors(*tensors) if _is_custom(func) else tensors
            result = call(*tensors)
            if _is_custom(func) and result.shape != tensors[0].shape:
                raise Untraceable(f"calls {func}, which is not elementwise")
            return result

        tensors = [widen(x.tensor) if x.tensor.is_floating_point() else x.tensor for x in values]
        scales = name == "mul" and sum(t.is_floating_point() for t in tensors) < 2
        linear = name in _LINEAR or scales
        tensor = (
            mapped(*tensors) if linear else hoisting.without_stray_nan(mapped, tensors, self.rank)
        )
        known = self.known(tensor, along)
        if tensor.dtype in (torch.int32, torch.int64) and whole:
            bounds = (*args, *(kwargs.get(key) for key in ("min", "max")))
            known.limit = hoisting.limit_of(name, bounds) if {*kwargs} <= {"min", "max"} else None
            known.slope = None if kwargs else hoisting.slope_of(name, args)
        return known

    def _term_of_call(self, name: str, args: Any, kwargs: Any) -> Term:
        values = found((Known, Term), args, kwargs)
        if name in COMPARISONS and not kwargs and any(map(_is_wide, args)):
            if all(isinstance(x, Known) and not x.tensor.is_floating_point() for x in args):
                return self._compared_in_words(name, *args)
        args, kwargs = replaced((Known, torch.SymInt, torch.SymFloat), self.term, (args, kwargs))
        if args and not isinstance(args[0], Term):
            args = self.graph.promoted(args[0], *found(Term, args, kwargs))[0], *args[1:]
        try:
            inspect.signature(FUNCTIONS[name]).bind(*args, **kwargs)
        except TypeError:
            raise lacking(f"{name} with these arguments") from None
        term = FUNCTIONS[name](*args, **kwargs)
        integers = [x for x in values if isinstance(x, Term) and x.type != BOOL]
        dtypes = {x.tensor.dtype for x in values if isinstance(x, Known)} - {torch.bool}
        if term.type == INT32 and not integers and dtypes <= {*_NARROW}:
            raise lacking("arithmetic on integers of 8 or 16 bits")
        return term

    def _compared_in_words(self, name: str, a: Known, b: Known) -> Term:
        """Compares integers that may need 64 bits, in the kernels' 32."""
        if any(x.limit is not None and x.limit < _INT32_MAX for x in (a, b)):
            clamped = [x.tensor.long().clamp(-_INT32_MAX, _INT32_MAX).int() for x in (a, b)]
            words = [self.term(Known(t, x.along)) for t, x in zip(clamped, (a, b), strict=True)]
            return FUNCTIONS[name](*words)
        (high_a, low_a), (high_b, low_b) = self._words(a), self._words(b)
        tied, by_low = high_a.binary("eq", high_b), FUNCTIONS[name](low_a, low_b)
        return (
            tied & by_low if name == "eq" else tied.where(by_low, FUNCTIONS[name](high_a, high_b))
        )

    def _words(self, x: Known) -> tuple[Term, Term]:
        high = x.tensor.long() // (1 << 32)
        low = x.tensor - high * (1 << 32) - (1 << 31)
        return self.term(Known(high.int(), x.along)), self.term(Known(low.int(), x.along))

    def _converted(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        stubs = replaced(
            StandIn, lambda x: torch.empty(0, dtype=x.dtype, device=x.device), (args, kwargs)
        )
        result, source = func(*stubs[0], **stubs[1]), args[0]
        if not isinstance(source, StandIn) or not isinstance(result, Tensor):
            return result
        if result.dtype == source.dtype:
            return source
        value = self.value_of(source)
        if isinstance(value, Term):
            return self.stand_in(converted(value, result.dtype), source.shape)
        known = self.known(value.tensor.to(result.dtype), value.along)
        if result.dtype is torch.int64 or (result.dtype is torch.int32 and not _is_wide(value)):
            known.slope, known.limit, known.axis = value.slope, value.limit, value.axis
        return self.stand_in(known, source.shape)

    def _filled(self, name: str, func: Any, args: Any, kwargs: Any) -> Tensor:
        source = args[0]
        if name.startswith("new_"):
            made = func(torch.empty(0, dtype=source.dtype, device=self.device), *args[1:], **kwargs)
            if name not in _FILLS or made.dim() or made.dtype is not torch.bool:
                return made
            return self.stand_in(self._constant(_FILLS[name], torch.bool), ())
        fill = kwargs.get("fill_value", args[1] if len(args) > 1 else _FILLS[name])
        return self.stand_in(
            self._constant(fill, kwargs.get("dtype") or source.dtype), source.shape
        )

    def _constant(self, value: Any, dtype: torch.dtype) -> Known:
        known = self.known(
            self._padded(torch.full((), value, dtype=dtype, device=self.device)), NEITHER
        )
        known.constant = value if isinstance(value, (int, float)) else None
        return known

    def common_along(self, values: Sequence[Known]) -> str | None:
        return hoisting.common_along(values)

    def stand_in(self, value: Any, shape: Sequence[int]) -> StandIn:
        if isinstance(value, Term):
            dtype = {BOOL: torch.bool, INT32: torch.int32, INT64: torch.int64}.get(
                value.type, self.dtype
            )
        else:
            dtype = (value.tensor if isinstance(value, Known) else value.table).dtype
            dtype = torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
        return StandIn(self, value, shape, dtype)

    def value_of(self, tensor: Tensor) -> Known | Term:
        if isinstance(tensor, StandIn):
            if isinstance(tensor.value, lookups.Lookup):
                tensor.value = lookups.evaluate(self, tensor.value)
            return tensor.value
        if (
            tensor.device != self.device and not tensor.dim()
        ):  # As in torch, a CPU scalar may join in.
            tensor = torch.ones((), dtype=tensor.dtype, device=self.device) * tensor
        if self.per_score:
            return self.known(self.widened(tensor)[(None,) * self.rank], NEITHER)
        if tensor.dim() > self.rank:
            raise lacking("tensors with more axes than the scores")
        rows, cols = (size != 1 for size in self._padded(tensor).shape[-2:])
        return self.known(
            self._padded(tensor), BOTH if rows and cols else QUERY if rows else KEY * cols
        )

    def known(self, tensor: Tensor, along: str) -> Known:
        """16-bit floats are computed in float32."""
        return Known(
            widen(tensor) if tensor.is_floating_point() and along != BOTH else tensor, along
        )

    def widened(self, tensor: Tensor) -> Tensor:
        """One float32 copy of a captured tensor, in which its gradient is summed."""
        if not tensor.is_floating_point():
            return tensor
        if id(tensor) not in self.wide_copies:
            self.wide_copies[id(tensor)] = tensor, widen(tensor)
        return self.wide_copies[id(tensor)][1]

    def term(self, value: Any) -> Term:
        if isinstance(value, (torch.SymInt, torch.SymFloat)):
            dtype = torch.int64 if isinstance(value, torch.SymInt) else self.dtype
            value = Known(self._padded(torch.ones((), dtype=dtype, device=self.device) * value))
        if isinstance(value, Term):
            return value
        tensor, kind = value.tensor, type_of(value.tensor.dtype)
        if value.constant is not None:
            return self.graph.constant(value.constant, kind)
        # A power of two, so that one program serves many lengths.
        limit = None if value.limit is None else (1 << value.limit.bit_length()) - 1
        number = self.capture(tensor.int() if tensor.dtype in _NARROW else tensor)
        op = "diagonal" if value.along == DIAGONAL else "operand"
        return self.graph.add(op, kind, value=number, limit=limit)

    def capture(self, tensor: Tensor) -> int:
        if not any(tensor is other for other in self.captured):
            self.captured.append(tensor)
        return [tensor is other for other in self.captured].index(True)

    @functools.cached_property
    def _diagonals(self) -> Tensor:
        return torch.arange(1 - self.shape[-2], self.shape[-1], device=self.device)

    def _padded(self, tensor: Tensor) -> Tensor:
        return tensor[(None,) * (self.rank - tensor.dim())]


class Evaluator(Tracer):
    """Leaves no program: with real scores, it evaluates a mod for one score on a whole tile."""

    def common_along(self, values: Sequence[Known]) -> str | None:
        return BOTH


def _is_wide(x: Any) -> bool:
    is_long = isinstance(x, Known) and x.tensor.dtype is torch.int64
    return is_long and (x.limit is None or x.limit >= _INT32_MAX)


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, device="meta")


def _is_custom(func: Any) -> bool:
    module = getattr(func, "__module__", None) or ""
    return module.startswith("torch._ops.") and not module.endswith(".aten")


@functools.cache
def _is_pointwise(name: str) -> bool:
    op = getattr(torch.ops.aten, name, None)
    overloads = op.overloads() if hasattr(op, "overloads") and name not in ("max", "min") else ()
    return any(torch.Tag.pointwise in getattr(op, overload).tags for overload in overloads)
