"""The parts of a mod that torch evaluates before the launch, because they are linear in length."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from .functions import COMPARISONS

# What a value varies with, besides the batch and the head.
NEITHER, QUERY, KEY, DIAGONAL, BOTH = "", "query", "key", "diagonal", "both"
INT32_MAX = (1 << 31) - 1


@dataclass(eq=False)
class Known:
    """A value that torch has computed."""

    tensor: Tensor  # The axes of the scores come first. Any others are the value's own.
    along: str = NEITHER  # With DIAGONAL, the keys' axis has a place for each diagonal.
    slope: int | None = None  # If it is an integer that rises by this much with each index.
    limit: int | None = None  # A bound on its magnitude, if it is an integer.
    axis: int | None = None  # If it is the very index along this axis of the scores.
    constant: float | None = None  # If Python knows it too.


def found(kind: Any, *arguments: Any) -> list[Any]:
    """The instances among arguments, however they are nested."""
    instances: list[Any] = []
    map_aggregate(arguments, lambda x: instances.append(x) if isinstance(x, kind) else None)
    return instances


def replaced(kind: Any, function: Callable[[Any], Any], arguments: Any) -> Any:
    return map_aggregate(arguments, lambda x: function(x) if isinstance(x, kind) else x)


def common_along(values: Sequence[Known]) -> str | None:
    """None if a function of them all would be quadratic in length."""
    alongs = {value.along for value in values} - {NEITHER}
    return None if len(alongs) > 1 or BOTH in alongs else next(iter(alongs), NEITHER)


def is_wide(x: Any) -> bool:
    """Whether it is an integer that may need more than 32 bits."""
    is_long = isinstance(x, Known) and x.tensor.dtype is torch.int64
    return is_long and (x.limit is None or x.limit >= INT32_MAX)


def on_diagonals(name: str, args: Sequence[Any], queries: int, keys: int) -> list[Known] | None:
    """For a sum, difference or comparison that depends on key - query alone, its new arguments.

    They are those of query 0, and of keys that run on past both ends.
    """
    if name not in ("add", "sub", *COMPARISONS) or len(args) != 2:
        return None
    a, b = args
    if not all(isinstance(x, Known) and x.slope for x in args) or a.along == b.along:
        return None
    if a.slope != (-b.slope if name == "add" else b.slope):
        return None
    of_query, of_key = (a, b) if a.along == QUERY else (b, a)
    steps = torch.arange(1 - queries, keys, device=a.tensor.device) * of_key.slope
    limit = None if a.limit is None or b.limit is None else a.limit + b.limit
    # Limits add up, so one of the two carries the whole.
    first = Known(of_query.tensor[..., :1, :], limit=0)
    line = Known(of_key.tensor[..., :1] + steps.to(of_key.tensor.dtype), DIAGONAL, limit=limit)
    return [first, line] if of_query is a else [line, first]


def describe_integer(result: Known, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Gives an elementwise function's result its slope and its limit, if it has them."""
    dtype = result.tensor.dtype
    if dtype not in (torch.int32, torch.int64) or not {*kwargs} <= {"min", "max"}:
        return
    result.limit = _limit(name, [x for x in (*args, *kwargs.values()) if x is not None])
    if dtype is torch.int64 or (result.limit is not None and result.limit < INT32_MAX // 2):
        result.slope = _slope(name, args)  # Otherwise it may have wrapped round.


def _slope(name: str, args: Sequence[Any]) -> int | None:
    slopes: list[Any] = [x.slope if isinstance(x, Known) and x.along else 0 for x in args]
    if None in slopes:
        return None
    if name == "mul" and type(args[1]) is int:
        return slopes[0] * args[1]
    signs = {"add": (1, 1), "sub": (1, -1), "rsub": (-1, 1), "neg": (-1,)}.get(name)
    return sum(map(operator.mul, signs, slopes)) if signs else None


def _limit(name: str, args: Sequence[Any]) -> int | None:
    limits: list[Any] = [abs(x) if type(x) is int else getattr(x, "limit", None) for x in args]
    if name in ("remainder", "where") or (name == "clamp" and len(limits) == 3):
        limits = limits[1:]
    if None in limits:
        return None
    if name == "floor_divide":
        return limits[0] // limits[1] + 1 if type(args[1]) is int else limits[0]
    if name in ("add", "sub", "rsub", "mul"):
        return limits[0] * limits[1] if name == "mul" else sum(limits)
    bounded = ("remainder", "clamp", "minimum", "maximum", "where", "abs", "neg")
    return max(limits) if name in bounded else None


def for_each_score(function: Callable[..., Tensor], tensors: Sequence[Tensor], axes: int) -> Tensor:
    """Maps a function over the leading axes, which broadcast."""
    if not axes:
        return function(*tensors)
    mapped = [tensor.shape[0] != 1 for tensor in tensors]
    tensors = [t if varies else t[0] for t, varies in zip(tensors, mapped, strict=True)]
    if not any(mapped):
        return for_each_score(function, tensors, axes - 1)[None]
    dims = tuple(0 if varies else None for varies in mapped)
    return torch.vmap(lambda *parts: for_each_score(function, parts, axes - 1), dims)(*tensors)


def without_stray_nan(
    function: Callable[..., Tensor], tensors: Sequence[Tensor], axes: int
) -> Tensor:
    """`function(*tensors)`. Where its gradient is 0, so are theirs, even if its slope is infinite.

    A mod may be undefined on a diagonal or a key that is hidden, and 0 * NaN would spread.
    """
    if (
        not (torch.is_grad_enabled() and any(t.requires_grad for t in tensors))
        or torch.jit.is_tracing()
    ):
        return function(*tensors)
    outer = torch.broadcast_shapes(*(tensor.shape[:axes] for tensor in tensors))
    entered, tokens = list(tensors), []
    for i, tensor in enumerate(tensors):
        if tensor.requires_grad:
            entered[i], token = _Enter.apply(tensor.expand(*outer, *tensor.shape[axes:]), axes)
            tokens.append(token)
    result = function(*entered)
    return _Leave.apply(result, sum(tokens)) if result.requires_grad else result


class _Enter(torch.autograd.Function):
    """The identity, and a token whose gradient tells where the function's result had one."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, axes: int) -> tuple[Tensor, Tensor]:
        return tensor.view_as(tensor), tensor.new_zeros(tensor.shape[:axes])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, outputs: Any) -> None:
        ctx.axes = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor, used: Tensor) -> tuple[Tensor, None]:
        unused = (used == 0).reshape((*used.shape, *[1] * (grad.dim() - ctx.axes)))
        return grad.masked_fill(unused & grad.isnan(), 0), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> tuple[Tensor, Tensor]:
        return tangent.view_as(tangent), tangent.new_zeros(tangent.shape[: ctx.axes])


class _Leave(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(result: Tensor, token: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.outer = inputs[1].shape

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, (grad != 0).reshape(*ctx.outer, -1).any(-1).to(grad.dtype)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: Tensor) -> Tensor:
        return tangent.clone()
