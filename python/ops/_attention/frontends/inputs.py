"""What the public attention functions share: checks, autocast and broadcasting."""

from __future__ import annotations

import contextlib
import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.checks import FLOATS
from ..._runtime.torch_private import any_autocast_enabled, has_tangent
from ..checks import check_beside, check_probability, dtype_error, shape_error

_FAR = 1 << 60  # Two such integers still add up within 64 bits.


def check_number(op: str, name: str, value: float) -> float:
    """Like torch, takes a tensor with no axes too, unless its derivative would be lost."""
    if type(value) is float and -math.inf < value < math.inf:
        return value
    if isinstance(value, Tensor) and (value.dim() or value.requires_grad or has_tangent(value)):
        raise TypeError(f"{op}: {name} must be a number, got a tensor with axes or a derivative")
    if not isinstance(value, (float, int, numbers.Real, torch.SymFloat, Tensor)):
        raise TypeError(f"{op}: {name} must be a number, got {type(value).__name__}")
    if not -math.inf < (value := float(value)) < math.inf:
        raise ValueError(f"{op}: {name} must be finite, got {value}")
    return value


def is_zero(value: Any) -> bool:
    """Tells a default of 0.0 without `check_number`, after which Dynamo would trace twice."""
    return type(value) is float and not value


def check_integer(op: str, name: str, value: int) -> int:
    if type(value) is int and (torch.compiler.is_dynamo_compiling() or -_FAR < value < _FAR):
        return value
    if isinstance(value, torch.SymInt):
        return value
    if isinstance(value, Tensor) and not value.dim():
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, (numbers.Integral, torch.SymInt)):
        raise TypeError(f"{op}: {name} must be an int, got {type(value).__name__}")
    return max(-_FAR, min(operator.index(value), _FAR))


def check_sinks(op: str, sinks: Tensor, query: Tensor, heads: int) -> None:
    check_beside(op, "sinks", sinks, query)
    if sinks.shape != (heads,):
        raise ValueError(
            f"{op}: sinks must have shape [{heads}], a logit for each query head, "
            f"got {list(sinks.shape)}"
        )


def dropout_options(op: str, dropout_p: float, query: Tensor) -> dict[str, Any]:
    """The op's two arguments for dropout. The seeds come from the generator of query's device."""
    if is_zero(dropout_p):
        return {}
    dropout_p = check_number(op, "dropout_p", dropout_p)
    check_probability(op, dropout_p)
    if not dropout_p:
        return {}
    bound = (1 << 31) - 1
    seeds = torch.randint(
        -bound - 1, bound, query.shape[:1], dtype=torch.int32, device=query.device
    )
    return {"dropout_p": dropout_p, "dropout_seeds": seeds}


def prepare(
    op: str, query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Applies autocast and broadcasts, as scaled_dot_product_attention does.

    Returns query as [..., Hq, L, E], key as [..., Hk, S, E] and value as [..., Hk, S, Ev].
    """
    if _are_ready(query, key, value, enable_gqa):
        return query, key, value
    least = 3 if enable_gqa else 2
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_beside(op, name, tensor, query)
        if tensor.dim() < least:
            form = "[..., heads, tokens, width]" if enable_gqa else "[..., tokens, width]"
            raise ValueError(f"{op}: {name} must be {form}, got shape {list(tensor.shape)}")
    query, key, value = follow_autocast(query, key, value)
    if not query.dtype == key.dtype == value.dtype:
        raise dtype_error(op, query, key, value)
    if key.shape[-1] != query.shape[-1]:
        raise shape_error(op, "query and key must have one width", query, key, value)
    if key.shape[-2] != value.shape[-2]:
        raise shape_error(op, "key and value must have one length", query, key, value)
    if query.shape[:-2] == key.shape[:-2] == value.shape[:-2]:
        return query, key, value
    return _broadcast(op, query, key, value, enable_gqa)


def _are_ready(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    """The usual call, told in a tenth of the time that naming a fault takes."""
    if not (
        type(query) is type(key) is type(value) is Tensor
        and query.layout is key.layout is value.layout is torch.strided
        and not (query.is_nested or key.is_nested or value.is_nested)
        and not (any_autocast_enabled() if query.is_cpu else _autocast_enabled(query))
        and query.dtype is key.dtype is value.dtype in FLOATS
        and query.device == key.device == value.device
    ):
        return False
    q, k, v = query.shape, key.shape, value.shape
    return (
        len(q) == len(k) == len(v) == 4
        and q[0] == k[0] == v[0]
        and k[1] == v[1]
        and k[2] == v[2]
        and q[3] == k[3]
        and (q[1] == k[1] or (enable_gqa and k[1] > 0 and q[1] % k[1] == 0))
    )


def as_batch(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """With four axes, for a tensor of the rank of `shape`, to whose batch axes it broadcasts."""
    if len(shape) <= 4:
        return _with_rank(tensor, 4)
    if all(size == 1 for size in tensor.shape[:-3]):
        return tensor.flatten(0, -4)
    return tensor.expand(*shape[:-3], -1, -1, -1).flatten(0, -4)


def follow_autocast(*tensors: Tensor) -> Sequence[Tensor]:
    if not _autocast_enabled(tensors[0]):
        return tensors
    low = torch.get_autocast_dtype(tensors[0].device.type)
    return [t if t.dtype == torch.float64 else t.to(low) for t in tensors]


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    if _autocast_enabled(tensor):
        return torch.autocast(tensor.device.type, enabled=False)
    return contextlib.nullcontext()


def _autocast_enabled(tensor: Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def _broadcast(
    op: str, query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives all three one batch shape, and key and value the fewest heads that serve."""
    given = query, key, value
    rank = max(t.dim() for t in given)
    query, key, value = (_with_rank(t, rank) for t in given)
    batch = [
        _common(sizes) for sizes in zip(*(t.shape[:-3] for t in (query, key, value)), strict=True)
    ]
    if -1 in batch:
        raise shape_error(op, "the batch axes must broadcast", *given)

    q_heads, k_heads, v_heads = (t.size(-3) for t in (query, key, value))
    if not enable_gqa:
        q_heads = _common((q_heads, k_heads, v_heads))
        if q_heads == -1:
            raise shape_error(op, "without enable_gqa the heads must broadcast", *given)
    elif any(n != q_heads and (n == 0 or q_heads % n) for n in (k_heads, v_heads)):
        raise shape_error(op, "key's and value's heads must divide query's", *given)
    kv_heads = k_heads if k_heads == v_heads else q_heads

    def spread(tensor: Tensor, heads: int) -> Tensor:
        if tensor.size(-3) not in (1, heads):
            tensor = tensor.repeat_interleave(heads // tensor.size(-3), -3)
        return tensor.expand(*batch, heads, -1, -1)

    return spread(query, q_heads), spread(key, kv_heads), spread(value, kv_heads)


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    missing = rank - tensor.dim()  # In torch 2.7 a DTensor cannot be indexed by ().
    return tensor[(None,) * missing] if missing else tensor


def _common(sizes: Sequence[int]) -> int:
    """The size to which `sizes` broadcast, or -1."""
    others = [size for size in sizes if size != 1] or [1]
    return others[0] if all(size == others[0] for size in others) else -1
