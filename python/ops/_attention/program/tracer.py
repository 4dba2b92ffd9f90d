"""Answers each torch function that a mod calls on stand-ins. torch evaluates what is linear in
length, and the rest becomes a program.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.checks import widen
from . import ai_cores, hoisting
from .functions import COMPARISONS, FUNCTIONS, converted, lacking
from .graph import BOOL, INT32, Term
from .hoisting import BOTH, Known, found, is_wide, replaced
from .lookups import look_up
from .stand_ins import AutogradWatch, StandIn, Untraceable
from .values import NARROW, Values

_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "bool"}
_IDENTITIES = {"contiguous", "positive", "pos"}
_FILLS = {"zeros_like": 0, "ones_like": 1, "full_like": None, "new_zeros": 0, "new_ones": 1}
_LINEAR = {"add", "sub", "rsub", "neg", "where", "masked_fill"}


class Tracer(Values):
    def __init__(self, *description: Any) -> None:
        super().__init__(*description)
        self._watch, self._has_views = AutogradWatch(), False

    def in_place(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> StandIn:
        """Takes the function's form that is not in place."""
        target = args[0]
        if func is None or self._has_views or not isinstance(target, StandIn):
            raise Untraceable("writes in place to a captured tensor or to a view")
        target.value = self.value_of(func(*args, **kwargs).to(target.dtype))
        return target

    def call(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._watch.check()
        if func is Tensor.where and len(args) > 1:
            func, args = torch.where, (args[1], args[0], *args[2:])
        if name in ("max", "min") and len(args) == 2 and isinstance(args[1], Tensor):
            name += "imum"
        if (indexing := _indexing(name, args, kwargs)) and (
            x := look_up(self, *indexing)
        ) is not None:
            return x
        if name in _CASTS or name in _IDENTITIES:
            return self._converted(func, args, kwargs)
        if name in _FILLS or name.startswith("new_"):
            return self._filled(name, func, args, kwargs)
        if name == "clone":
            return self.stand_in(self.value_of(args[0]), args[0].shape)
        if name == "unbind" and self.per_score and args[1:] in ((), (0,)) and not kwargs:
            return tuple(args[0][i] for i in range(args[0].shape[0]))
        if name in ("expand", "expand_as", "broadcast_to") and not self.per_score:
            self._has_views = True
            on_meta = replaced(Tensor, lambda x: torch.empty(x.shape, device="meta"), args)
            return self.stand_in(self.value_of(args[0]), func(*on_meta).shape)
        return self._applied(name, func, args, kwargs)

    def _applied(self, name: str, func: Any, args: Any, kwargs: Any) -> StandIn:
        shapes = [tensor.shape for tensor in found(Tensor, args, kwargs)]
        scalars = not (self.per_score and any(shapes))
        elementwise = scalars and (name in FUNCTIONS or _is_pointwise(name))
        shape = () if self.per_score or not elementwise else torch.broadcast_shapes(*shapes)
        args, kwargs = replaced(Tensor, self.value_of, (args, kwargs))
        if not found(Term, args, kwargs) and (elementwise or self.per_score):
            if not kwargs and self.common_along(found(Known, args)) is None:
                args = hoisting.on_diagonals(name, args, *self.shape[-2:]) or args
            if (along := self.common_along(found(Known, args, kwargs))) is not None:
                self._has_views |= not elementwise
                whole = elementwise or (scalars and _is_custom(func))
                known = self.known(self._evaluated(name, func, args, kwargs, whole), along)
                if elementwise:
                    hoisting.describe_integer(known, name, args, kwargs)
                return self.stand_in(known, known.tensor.shape[self.rank :] or shape)
        if name in FUNCTIONS and not scalars:
            raise lacking(f"{name} on rows of numbers")
        if not (elementwise and name in FUNCTIONS):
            raise lacking(str(func) if _is_custom(func) else name)
        return self.stand_in(self._recorded(name, args, kwargs), shape)

    def _evaluated(self, name: str, func: Any, args: Any, kwargs: Any, whole: bool) -> Tensor:
        """`whole` says that `func` can take all scores' values at once.

        As in torch's compiled flex_attention, an op from outside torch must be elementwise.
        """

        if self.device.type == "npu":
            func = ai_cores.substitute(name, args, kwargs) or func

        def call(*tensors: Tensor) -> Tensor:
            given = iter(tensors)
            new_args, new_kwargs = replaced(Known, lambda _: next(given), (args, kwargs))
            if not isinstance(result := func(*new_args, **new_kwargs), Tensor):
                raise Untraceable(f"calls {name}, which returns no single tensor")
            return result

        def mapped(*tensors: Tensor) -> Tensor:
            if not (whole and _is_custom(func)):
                return hoisting.for_each_score(call, tensors, 0 if whole else self.rank)
            tensors = torch.broadcast_tensors(*tensors)
            if (result := call(*tensors)).shape != tensors[0].shape:
                raise Untraceable(f"calls {func}, which is not elementwise")
            return result

        tensors = [x.tensor for x in found(Known, args, kwargs)]
        tensors = [widen(tensor) if tensor.is_floating_point() else tensor for tensor in tensors]
        is_quotient = name in ("div", "rdiv") and kwargs.get("rounding_mode") is None
        if is_quotient and not any(t.is_floating_point() for t in tensors):
            # torch 2.7's fake tensors take a quotient of integers for an integer.
            tensors = [tensor.to(torch.get_default_dtype()) for tensor in tensors]
        if name in _LINEAR or (name == "mul" and sum(t.is_floating_point() for t in tensors) < 2):
            return mapped(*tensors)
        return hoisting.without_stray_nan(mapped, tensors, self.rank)

    def _recorded(self, name: str, args: Any, kwargs: Any) -> Term:
        integers = all(isinstance(x, Known) and not x.tensor.is_floating_point() for x in args)
        if name in COMPARISONS and not kwargs and integers and any(map(is_wide, args)):
            return self.compared_in_words(name, *args)
        if name in ("add", "sub", *COMPARISONS) and not kwargs and self._would_round(args):
            return self.combined_in_halves(name, *args)
        values = found((Known, Term), args, kwargs)
        args, kwargs = replaced((Known, torch.SymInt, torch.SymFloat), self.term, (args, kwargs))
        if args and not isinstance(args[0], Term):
            args = self.graph.promoted(args[0], *found(Term, args, kwargs))[0], *args[1:]
        try:
            inspect.signature(FUNCTIONS[name]).bind(*args, **kwargs)
        except TypeError:
            raise lacking(f"{name} with these arguments") from None
        term = FUNCTIONS[name](*args, **kwargs)
        if term.type == INT32 and all(map(_is_narrow, values)):
            raise lacking("arithmetic on integers of 8 or 16 bits")
        return term

    def _would_round(self, args: Any) -> bool:
        """Whether torch would combine these hoisted values in float64, and the kernels not."""
        dtypes = [x.tensor.dtype for x in args if isinstance(x, Known)]
        return len(dtypes) == 2 and torch.float64 in dtypes and self.dtype is not torch.float64

    def _converted(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        empty_args, empty_kwargs = replaced(StandIn, self._empty_like, (args, kwargs))
        result, source = func(*empty_args, **empty_kwargs), args[0]
        if not isinstance(source, StandIn) or not isinstance(result, Tensor):
            return result
        if result.dtype == source.dtype:
            return source
        value = self.value_of(source)
        if isinstance(value, Term):
            return self.stand_in(converted(value, result.dtype), source.shape)
        known = self.known(value.tensor.to(result.dtype), value.along)
        if result.dtype is torch.int64 or (result.dtype is torch.int32 and not is_wide(value)):
            known.slope, known.limit, known.axis = value.slope, value.limit, value.axis
        return self.stand_in(known, source.shape)

    def _filled(self, name: str, func: Any, args: Any, kwargs: Any) -> Tensor:
        source = args[0]
        if name.startswith("new_"):
            made = func(self._empty_like(source), *args[1:], **kwargs)
            if name not in _FILLS or made.dim() or made.dtype is not torch.bool:
                return made
            return self.stand_in(self.constant(_FILLS[name], torch.bool), ())  # As in noop_mask.
        fill = kwargs.get("fill_value", args[1] if len(args) > 1 else _FILLS[name])
        return self.stand_in(self.constant(fill, kwargs.get("dtype") or source.dtype), source.shape)

    def _empty_like(self, tensor: Tensor) -> Tensor:
        return torch.empty(0, dtype=tensor.dtype, device=self.device)


class Evaluator(Tracer):
    """Leaves no program: with real scores, it evaluates a mod for one score on a whole tile."""

    def common_along(self, values: Sequence[Known]) -> str | None:
        return BOTH


def _indexing(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Tensor, Any] | None:
    """The table and the key, if the call is `table[key]` in some form."""
    if name == "embedding" and kwargs.get("padding_idx") is kwargs.get("max_norm") is None:
        return args[1], args[0]
    if name == "index.Tensor":
        return args[0], tuple(slice(None) if index is None else index for index in args[1])
    return (args[0], args[1]) if name == "getitem" else None


def _is_narrow(x: Known | Term) -> bool:
    return x.type == BOOL if isinstance(x, Term) else x.tensor.dtype in (*NARROW, torch.bool)


def _is_custom(func: Any) -> bool:
    module = getattr(func, "__module__", None) or ""
    return module.startswith("torch._ops.") and not module.endswith(".aten")


@functools.cache
def _is_pointwise(name: str) -> bool:
    op: Any = getattr(torch.ops.aten, name, None)
    overloads = op.overloads() if hasattr(op, "overloads") and name not in ("max", "min") else ()
    return any(torch.Tag.pointwise in getattr(op, overload).tags for overload in overloads)
