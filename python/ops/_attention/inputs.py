"""Checks the tensors of an attention call and brings them into the form that the loops take."""

import contextlib
import math
import numbers
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from .._runtime.checks import FLOATS, check_dtype
from .._runtime.torch_private import has_tangent


def check_tensor(op: str, name: str, tensor: Tensor, dtypes: Sequence[torch.dtype]) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{op}: {name} must be a Tensor, got {type(tensor).__name__}")
    if tensor.is_nested or tensor.layout != torch.strided:
        got = "a nested tensor" if tensor.is_nested else tensor.layout
        raise TypeError(f"{op}: {name} must be dense, got {got}")
    check_dtype(op, name, tensor, dtypes)


def check_beside(
    op: str, name: str, tensor: Tensor, query: Tensor, dtypes: Sequence[torch.dtype] = FLOATS
) -> None:
    check_tensor(op, name, tensor, dtypes)
    if tensor.device != query.device:
        raise ValueError(
            f"{op}: {name} must be on query's device, {query.device}, got {tensor.device}"
        )


def check_number(op: str, name: str, value: float) -> float:
    """Like torch, takes a tensor with no axes too, unless its derivative would be lost."""
    if isinstance(value, Tensor) and (value.dim() or value.requires_grad or has_tangent(value)):
        raise TypeError(f"{op}: {name} must be a number, got a tensor with axes or a derivative")
    if not isinstance(value, (float, int, numbers.Real, torch.SymFloat, Tensor)):
        raise TypeError(f"{op}: {name} must be a number, got {type(value).__name__}")
    if not -math.inf < (value := float(value)) < math.inf:
        raise ValueError(f"{op}: {name} must be finite, got {value}")
    return value


def scale_or_default(op: str, scale: float | None, query: Tensor) -> float:
    if scale is None:
        return 1 / math.sqrt(max(query.size(-1), 1))
    return check_number(op, "scale", scale)


def prepare(
    op: str, query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Applies autocast and broadcasts, as scaled_dot_product_attention does.

    Returns query as [..., Hq, L, E], key as [N, S, E], value as [N, S, Ev], and how many
    consecutive query heads share each of the N key heads.
    """
    least = 3 if enable_gqa else 2
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_beside(op, name, tensor, query)
        if tensor.dim() < least:
            form = "[..., heads, tokens, width]" if enable_gqa else "[..., tokens, width]"
            raise ValueError(f"{op}: {name} must be {form}, got shape {list(tensor.shape)}")
        if torch.compiler.is_compiling():
            # The loops are unrolled for one length anyway, and symbolic heads and widths make
            # every view slow to trace. Reading a size as an index fixes it.
            for size in tensor.shape[-3 if tensor.dim() > 3 else -2 :]:
                operator.index(size)
    if _autocast_enabled(query):
        low = torch.get_autocast_dtype(query.device.type)
        query, key, value = (
            t if t.dtype == torch.float64 else t.to(low) for t in (query, key, value)
        )
    if not query.dtype == key.dtype == value.dtype:
        raise TypeError(
            f"{op}: query, key and value must have one dtype, "
            f"got {query.dtype}, {key.dtype} and {value.dtype}"
        )
    if key.size(-1) != query.size(-1):
        raise _shape_error(op, "query and key must have one width", query, key, value)
    if key.size(-2) != value.size(-2):
        raise _shape_error(op, "key and value must have one length", query, key, value)

    groups = 1
    if not query.shape[:-2] == key.shape[:-2] == value.shape[:-2]:
        query, key, value, groups = _broadcast(op, query, key, value, enable_gqa)
    heads = math.prod(key.shape[:-2])
    return (
        query,
        key.reshape(heads, *key.shape[-2:]),
        value.reshape(heads, *value.shape[-2:]),
        groups,
    )


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    if _autocast_enabled(tensor):
        return torch.autocast(tensor.device.type, enabled=False)
    return contextlib.nullcontext()


def _autocast_enabled(tensor: Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def _broadcast(
    op: str, query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Gives all three one batch shape, and key and value the fewest heads that serve."""
    given = query, key, value
    rank = max(t.dim() for t in given)
    query, key, value = (t[(None,) * (rank - t.dim())] for t in given)
    batch = [
        _common(sizes) for sizes in zip(*(t.shape[:-3] for t in (query, key, value)), strict=True)
    ]
    if -1 in batch:
        raise _shape_error(op, "the batch axes must broadcast", *given)

    q_heads, k_heads, v_heads = (t.size(-3) for t in (query, key, value))
    if not enable_gqa:
        q_heads = _common((q_heads, k_heads, v_heads))
        if q_heads == -1:
            raise _shape_error(op, "without enable_gqa the heads must broadcast", *given)
    elif any(n != q_heads and (n == 0 or q_heads % n) for n in (k_heads, v_heads)):
        raise _shape_error(op, "key's and value's heads must divide query's", *given)
    kv_heads = k_heads if k_heads == v_heads else q_heads

    def spread(tensor: Tensor, heads: int) -> Tensor:
        if tensor.size(-3) not in (1, heads):
            tensor = tensor.repeat_interleave(heads // tensor.size(-3), -3)
        return tensor.expand(*batch, heads, -1, -1)

    groups = q_heads // kv_heads if kv_heads else 1
    return spread(query, q_heads), spread(key, kv_heads), spread(value, kv_heads), groups


def _common(sizes: Sequence[int]) -> int:
    """The size to which `sizes` broadcast, or -1."""
    others = [size for size in sizes if size != 1] or [1]
    return others[0] if all(size == others[0] for size in others) else -1


def _shape_error(op: str, rule: str, query: Tensor, key: Tensor, value: Tensor) -> ValueError:
    return ValueError(
        f"{op}: {rule}, got query {list(query.shape)}, key {list(key.shape)} "
        f"and value {list(value.shape)}"
    )
