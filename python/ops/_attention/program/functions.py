"""torch's elementwise functions, as terms of a program. These are what the kernels can run."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from .derivative import power
from .graph import BOOL, FLOAT, INT32, INT64, Term
from .registers import Unsupported

COMPARISONS = ("lt", "le", "eq", "ne", "ge", "gt")
# Other names of the same functions. Python's operators come without their underscores.
_ALIASES = {
    "mul": "multiply rmul",
    "sub": "subtract",
    "div": "divide true_divide truediv",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "neg": "negative",
    "abs": "absolute",
    "clamp": "clip",
    "sigmoid": "expit special_expit",
    "exp2": "special_exp2",
    "log_sigmoid": "logsigmoid",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "ne": "not_equal",
    "bitwise_and": "and rand",
    "bitwise_or": "or ror",
    "bitwise_xor": "xor rxor",
    "bitwise_not": "invert",
    "bitwise_left_shift": "lshift",
    "bitwise_right_shift": "rshift",
    "rdiv": "rtruediv",
    "add": "radd",
}
NAMES = {alias: name for name, aliases in _ALIASES.items() for alias in aliases.split()}


def lacking(what: str) -> Unsupported:
    return Unsupported(
        f"the kernels lack {what}, which the mod applies to the score, or to both indices; use "
        "other operations there, or let that part depend on the query, the key or their difference"
    )


def type_of(dtype: torch.dtype) -> str:
    if dtype.is_floating_point or dtype is torch.bool:
        return BOOL if dtype is torch.bool else FLOAT
    return INT64 if dtype is torch.int64 else INT32


def converted(x: Term, dtype: torch.dtype) -> Term:
    kind = type_of(dtype)
    if kind in (INT32, INT64) and x.type != BOOL and (x.type == FLOAT or dtype.itemsize < 4):
        raise lacking(f"a conversion to {dtype}")
    x = x.to(kind)
    if kind != FLOAT or dtype.itemsize >= 4:
        return x
    # Veltkamp's splitting rounds to the type's significant bits.
    info = torch.finfo(dtype)
    scaled = x * (info.eps * 2**23 + 1)
    rounded = x + (scaled - (scaled - x) - x).unary("detach")
    if dtype is torch.bfloat16:
        return (abs(x) < 1e33).where(rounded, x)
    return (abs(x) < info.max * (1 + info.eps / 4)).where(rounded, x * math.inf)


def _term(x: Any, beside: Term) -> Term:
    return beside.graph.promoted(x, beside)[0]


def _floor(x: Term) -> Term:
    return x.unary("floor") if x.type == FLOAT else x


def _trunc(x: Term) -> Term:
    return (x < 0).where(-_floor(-x), _floor(x))


def _div(input: Term, other: Any, *, rounding_mode: str | None = None) -> Term:
    a, b = input.graph.promoted(input, other, least=INT32)
    if rounding_mode is None or a.type == FLOAT:
        ratio = a / b
        return (
            _floor(ratio) if rounding_mode == "floor" else _trunc(ratio) if rounding_mode else ratio
        )
    if rounding_mode == "trunc":
        return ((a < 0).binary("eq", b < 0)).where(1, -1) * _div(
            abs(a), abs(b), rounding_mode="floor"
        )
    return (
        (-a).binary("floor_divide", -other)
        if type(other) is int and other < 0
        else a.binary("floor_divide", b)
    )


def _remainder(input: Term, other: Any, rounding_mode: str = "floor") -> Term:
    by_constant = input.type != FLOAT and type(other) is int and other > 0
    if by_constant and rounding_mode == "floor" and not other & (other - 1):
        return input.binary("bitwise_and", other - 1)
    rest = input - _div(input, other, rounding_mode=rounding_mode) * other
    # The clamp changes nothing, but tells integers.py the range.
    return (
        _clamp(rest, 0 if rounding_mode == "floor" else 1 - other, other - 1)
        if by_constant
        else rest
    )


def _clamp(input: Term, min: Any = None, max: Any = None) -> Term:
    """Unlike maximum and minimum, it gives the whole gradient to an input that is on a bound."""
    x = input.graph.promoted(input, *(bound for bound in (min, max) if bound is not None))[0]
    if min is not None:
        x = (x < min).where(min, x) if x.type == FLOAT else x.binary("maximum", min)
    if max is not None:
        x = (x > max).where(max, x) if x.type == FLOAT else x.binary("minimum", max)
    return x


def _pow(input: Term, exponent: Any) -> Term:
    if input.node.op == "constant" and input.node.value > 0 and isinstance(exponent, Term):
        if FLOAT in (input.type, exponent.type):
            return (exponent * math.log(input.node.value)).unary("exp")
    elif not isinstance(exponent, Term):
        if input.type == FLOAT or isinstance(exponent, float):
            return power(input.to(FLOAT), exponent)
        if 1 <= exponent <= 4:
            return input if exponent == 1 else input * _pow(input, exponent - 1)
    raise lacking("pow with these arguments")


def _bitwise(logical: Callable[..., Term], twice: int) -> Callable[..., Term]:
    """On integers, or is a + b - (a & b), and xor takes (a & b) off twice."""

    def apply(input: Term, other: Any) -> Term:
        a, b = input.graph.promoted(input, other)
        if a.type == BOOL:
            return logical(a, b)
        both = a.binary("bitwise_and", b)
        return a + b - both * twice if twice else both

    return apply


def _shift(other: Any) -> int:
    if type(other) is not int:
        raise lacking("a shift by a tensor")
    return 1 << other


def _corrected(rough: Term, where: Term, error: Term) -> Term:
    """Restores digits that `rough` lost. Its derivative is right as it is."""
    return rough + where.where(error, 0).unary("detach")


def _log1p(input: Term) -> Term:
    rounded = input + 1.0
    return _corrected(rounded.unary("log"), abs(input) < 0.5, input - (rounded - 1.0))


def _expm1(input: Term) -> Term:
    x = input.to(FLOAT)
    rough, series = x.unary("exp") - 1, x * (x * (x * (1 / 6) + 0.5) + 1)
    return _corrected(rough, abs(x) < 2**-6, series - rough)


def _softplus(input: Term, beta: float = 1.0, threshold: float = 20.0) -> Term:
    x = input * float(beta)
    return (x > threshold).where(input, _log1p(_clamp(x, max=threshold).unary("exp")) / beta)


def _gelu(input: Term, approximate: str = "none") -> Term:
    if approximate != "tanh":
        raise lacking("erf")
    inner = (input + power(input, 3) * 0.044715) * math.sqrt(2 / math.pi)
    return input * 0.5 * (inner.unary("tanh") + 1)


def _truth(x: Any, beside: Term) -> Term:
    return _term(x, beside).to(BOOL)


def _xor(a: Term, b: Term) -> Term:
    return (a | b) & ~(a & b)


# Each takes torch's parameters. The first is always a term.
FUNCTIONS: dict[str, Callable[..., Term]] = {
    **{
        op: lambda input, op=op: input.unary(op) for op in ("exp", "log", "sqrt", "tanh", "sigmoid")
    },
    **{
        op: lambda input, other, op=op: input.binary(op, other)
        for op in ("mul", "minimum", "maximum", "lt", "le", "eq")
    },
    "gt": lambda input, other: input > other,
    "ge": lambda input, other: input.binary("le", other, reflected=True),
    "ne": lambda input, other: ~input.binary("eq", other),
    "add": lambda input, other, *, alpha=1: input + (other if alpha == 1 else other * alpha),
    "sub": lambda input, other, *, alpha=1: input - (other if alpha == 1 else other * alpha),
    "rsub": lambda input, other: other - input,
    "div": _div,
    "rdiv": lambda input, other: _term(other, input) / input,
    "floor_divide": lambda input, other: _div(input, other, rounding_mode="floor"),
    "rfloordiv": lambda input, other: _div(_term(other, input), input, rounding_mode="floor"),
    "remainder": _remainder,
    "rmod": lambda input, other: _remainder(_term(other, input), input),
    "fmod": lambda input, other: _remainder(input, other, "trunc"),
    "pow": _pow,
    "rpow": lambda input, other: _pow(_term(other, input), input),
    "neg": lambda input: -input,
    "abs": abs,
    "sign": lambda input: (input > 0).to(input.type) - (input < 0).to(input.type),
    "floor": _floor,
    "ceil": lambda input: -_floor(-input),
    "trunc": _trunc,
    "square": lambda input: input * input,
    "reciprocal": lambda input: power(input, -1),
    "rsqrt": lambda input: power(input, -0.5),
    "exp2": lambda input: (input * math.log(2)).unary("exp"),
    "expm1": _expm1,
    "log2": lambda input: input.unary("log") * (1 / math.log(2)),
    "log10": lambda input: input.unary("log") * (1 / math.log(10)),
    "log1p": _log1p,
    "clamp": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min),
    "clamp_max": lambda input, max: _clamp(input, max=max),
    "hardtanh": lambda input, min_val=-1.0, max_val=1.0: _clamp(input, min_val, max_val),
    "relu": lambda input: input.binary("le", 0).where(0, input),
    "leaky_relu": lambda input, negative_slope=0.01: (input > 0).where(
        input, input * negative_slope
    ),
    "elu": lambda input, alpha=1.0: (input > 0).where(
        input, (_clamp(input, max=0).unary("exp") - 1) * alpha
    ),
    "silu": lambda input: input * input.unary("sigmoid"),
    "gelu": _gelu,
    "softplus": _softplus,
    "log_sigmoid": lambda input: -_softplus(-input),
    "lerp": lambda input, end, weight: input + (end - input) * weight,
    "addcmul": lambda input, tensor1, tensor2, *, value=1: input + tensor1 * tensor2 * value,
    "where": lambda condition, input, other: condition.to(BOOL).where(input, other),
    "masked_fill": lambda input, mask, value: mask.where(value, input),
    "isnan": lambda input: ~input.binary("eq", input),
    "isinf": lambda input: abs(input.to(FLOAT)).binary("eq", math.inf),
    "isfinite": lambda input: abs(input.to(FLOAT)) < math.inf,
    "logical_and": lambda input, other: input.to(BOOL) & _truth(other, input),
    "logical_or": lambda input, other: input.to(BOOL) | _truth(other, input),
    "logical_xor": lambda input, other: _xor(input.to(BOOL), _truth(other, input)),
    "logical_not": lambda input: ~input.to(BOOL),
    "bitwise_and": _bitwise(Term.__and__, 0),
    "bitwise_or": _bitwise(Term.__or__, 1),
    "bitwise_xor": _bitwise(_xor, 2),
    "bitwise_not": lambda input: ~input if input.type == BOOL else -1 - input,
    "bitwise_left_shift": lambda input, other: input * _shift(other),
    "bitwise_right_shift": lambda input, other: input.binary("floor_divide", _shift(other)),
    "detach": lambda input: input.unary("detach") if input.type == FLOAT else input,
}
