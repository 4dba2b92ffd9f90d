"""Checks the arguments of fused_attention, once for every backend."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.checks import FLOATS, check_dtype, compute_dtype
from .problem import Problem
from .program.graph import BOOL, FLOAT, INT32, INT64, parse

OP = "fused_attention"
MAX_TOKENS = 1 << 30  # kMaxAttentionTokens
_INDEX = (torch.int32,)
_CAPTURED = {BOOL: (torch.bool,), INT32: _INDEX, INT64: (torch.int64,), FLOAT: FLOATS}


def check_problem(p: Problem) -> None:
    """What shapes and numbers can tell. It adds no guard on a symbolic length."""
    query, key, value = p.query, p.key, p.value
    q_shape, k_shape, v_shape = query.shape, key.shape, value.shape
    if not len(q_shape) == len(k_shape) == len(v_shape) == 4:
        raise shape_error(OP, "query, key and value must be [batch, heads, tokens, width]", *p[:3])
    dtype = query.dtype
    if not (dtype in FLOATS and key.dtype is value.dtype is dtype):
        check_dtype(OP, "query", query, FLOATS)
        raise dtype_error(OP, query, key, value)
    batch, heads, tokens, width = q_shape
    key_batch, key_heads, key_tokens, key_width = k_shape
    if key_width != width:
        raise shape_error(OP, "query and key must have one width", query, key, value)
    if v_shape[0] != key_batch or v_shape[1] != key_heads or v_shape[2] != key_tokens:
        raise shape_error(OP, "key and value must differ in width alone", query, key, value)
    if heads % key_heads if key_heads else heads:
        raise shape_error(OP, "key's heads must divide query's", query, key, value)

    if p.is_ragged():
        _check_ranges(p)
    elif key_batch != batch:
        raise shape_error(OP, "query and key must have one batch size", query, key, value)
    check_size(tokens, key_tokens if p.block_table is None else p.slots())
    if p.mask_last_keys:
        _check_mask_of_last_keys(p)
    elif p.mask is not None:
        _check_broadcast(
            "mask", p.mask, p, (batch, heads, tokens, p.slots()), (torch.bool, *FLOATS)
        )
    if p.sinks is not None:
        check_shape(OP, "sinks", p.sinks, query, (heads,))
    if p.alibi_slopes is not None:
        _check_broadcast("alibi_slopes", p.alibi_slopes, p, (p.sequences(), heads), FLOATS)
    if p.scale is not None and not -math.inf < p.scale < math.inf:
        raise ValueError(f"{OP}: scale must be finite, got {p.scale}")
    if p.softcap is not None and not 0 < p.softcap < math.inf:
        raise ValueError(f"{OP}: softcap must be positive and finite, or None, got {p.softcap}")
    if p.dropout_seeds is not None:
        check_shape(OP, "dropout_seeds", p.dropout_seeds, query, (batch,), _INDEX)
        check_probability(OP, p.dropout_p)
    elif p.dropout_p:
        raise ValueError(f"{OP}: dropout_p={p.dropout_p} needs dropout_seeds")
    if p.program:
        _check_program(p)
    if p.blocks is not None:
        _check_blocks(p)


def check_backward(p: Problem, call: Any) -> None:
    check_problem(p)
    op, query, rows = f"{OP}_backward", p.query, tuple(p.query.shape[:3])
    for name in ("out", "grad_out"):
        check_shape(op, name, getattr(call, name), query, (*rows, p.value.shape[3]), (query.dtype,))
    for name in ("lse", "grad_lse", "weight_sums"):
        if (statistic := getattr(call, name)) is not None:
            check_shape(op, name, statistic, query, rows, (compute_dtype(query.dtype),))
    if call.mask_grad and (p.mask is None or p.mask.dtype == torch.bool):
        raise ValueError(f"{op}: mask_grad needs an additive mask")
    if call.alibi_grad and p.alibi_slopes is None:
        raise ValueError(f"{op}: alibi_grad needs alibi_slopes")
    if not {*call.captured_grads} <= {i for i, t in enumerate(p.captured) if t.dtype in FLOATS}:
        raise ValueError(f"{op}: captured_grads must name float tensors, got {call.captured_grads}")


def check_size(queries: int, slots: int) -> None:
    """A symbolic length is passed over, since the limit would become a guard."""
    if type(queries) is type(slots) is int and (queries > MAX_TOKENS or slots > MAX_TOKENS):
        raise ValueError(
            f"{OP}: there may be at most 2^30 queries and 2^30 keys in a row, "
            f"got {queries} and {slots}"
        )


def _check_ranges(p: Problem) -> None:
    query, key, value = p[:3]
    if p.query_bounds is not None:
        check_beside(OP, "query_bounds", p.query_bounds, query, _INDEX)
        if p.query_bounds.dim() != 1 or p.query_bounds.shape[0] == 0:
            got = list(p.query_bounds.shape)
            raise ValueError(f"{OP}: query_bounds must have shape [sequences + 1], got {got}")
        if query.shape[0] != 1:
            raise shape_error(OP, "packed queries must have a batch of 1", query, key, value)
    count = p.sequences()
    if p.key_bounds is not None:
        check_shape(OP, "key_bounds", p.key_bounds, query, (count + 1,), _INDEX)
        if not (p.key_begins is None and p.key_ends is None and p.block_table is None):
            raise ValueError(f"{OP}: key_bounds excludes key_begins, key_ends and block_table")
        if key.shape[0] != 1:
            raise shape_error(OP, "packed keys must have a batch of 1", query, key, value)
        return
    if p.key_begins is not None:
        check_shape(OP, "key_begins", p.key_begins, query, (count,), _INDEX)
    if p.key_ends is not None:
        check_shape(OP, "key_ends", p.key_ends, query, (count,), _INDEX)
    if p.block_table is not None:
        check_beside(OP, "block_table", p.block_table, query, _INDEX)
        if p.block_table.dim() != 2 or p.block_table.shape[0] != count:
            got = list(p.block_table.shape)
            raise ValueError(f"{OP}: block_table must have shape [{count}, pages], got {got}")
    elif key.shape[0] != count:
        raise shape_error(OP, f"key must have a batch entry for each of {count} sequences", *p[:3])


def _check_program(p: Problem) -> None:
    reads = parse(p.program).reads()
    if not {read.value for read in reads} <= {*range(len(p.captured))}:
        raise ValueError(
            f"{OP}: the program reads more than the {len(p.captured)} captured tensors"
        )
    leading, tokens, slots = (p.sequences(), p.query.shape[1]), p.query.shape[2], p.slots()
    for read in reads:
        name, tensor, dtypes = (
            f"captured[{read.value}]",
            p.captured[read.value],
            _CAPTURED[read.type],
        )
        if read.op == "operand":
            _check_broadcast(name, tensor, p, (*leading, tokens, slots), dtypes)
        elif read.op == "diagonal":
            _check_broadcast(name, tensor, p, (*leading, 1, tokens + slots - 1), dtypes)
            check_shape(OP, name, tensor, p.query, (*tensor.shape[:3], tokens + slots - 1), dtypes)
        else:
            check_shape(OP, name, tensor, p.query, (torch.sym_max(tensor.numel(), 1),), dtypes)


def _check_blocks(p: Problem) -> None:
    assert p.blocks is not None
    if p.is_ragged():
        raise ValueError(f"{OP}: blocks excludes bounds, begins, ends and block_table")
    sizes = p.block_queries, p.block_keys
    if not all(1 <= size <= MAX_TOKENS for size in sizes):
        raise ValueError(f"{OP}: a block's sides must be from 1 to 2^30, got {sizes}")
    rows, cols = (
        (p.query.shape[2] + sizes[0] - 1) // sizes[0],
        (p.slots() + sizes[1] - 1) // sizes[1],
    )
    _check_broadcast("blocks", p.blocks, p, (*p.query.shape[:2], rows, cols), (torch.uint8,))
    check_shape(OP, "blocks", p.blocks, p.query, (*p.blocks.shape[:2], rows, cols), (torch.uint8,))


def _check_mask_of_last_keys(p: Problem) -> None:
    if p.mask is None or p.query_bounds is not None or p.key_bounds is not None:
        raise ValueError(f"{OP}: mask_last_keys needs a mask, and sequences that are not packed")
    _check_broadcast("mask", p.mask, p, (*p.query.shape[:3], *p.mask.shape[-1:]), (torch.bool,))


def _check_broadcast(
    name: str, tensor: Tensor, p: Problem, full: Sequence[int], dtypes: Sequence[torch.dtype]
) -> None:
    check_beside(OP, name, tensor, p.query, dtypes)
    if tensor.dim() != len(full) or not broadcasts(tensor.shape, full):
        raise ValueError(
            f"{OP}: {name} must have {len(full)} axes and broadcast to {list(full)}, "
            f"got {list(tensor.shape)}"
        )


def broadcasts(shape: Sequence[int], full: Sequence[int]) -> bool:
    missing = len(full) - len(shape)  # torch 2.7 cannot trace a zip of unequal lengths.
    return missing >= 0 and all(n == 1 or n == full[missing + i] for i, n in enumerate(shape))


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


def check_shape(
    op: str,
    name: str,
    tensor: Tensor,
    query: Tensor,
    shape: tuple[Any, ...],
    dtypes: Sequence[torch.dtype] = FLOATS,
) -> None:
    check_beside(op, name, tensor, query, dtypes)
    if tensor.shape != shape:
        raise ValueError(f"{op}: {name} must have shape {list(shape)}, got {list(tensor.shape)}")


def check_probability(op: str, dropout_p: float) -> None:
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"{op}: dropout_p must be from 0 to 1, got {dropout_p}")


def dtype_error(op: str, query: Tensor, key: Tensor, value: Tensor) -> TypeError:
    return TypeError(
        f"{op}: query, key and value must have one dtype, "
        f"got {query.dtype}, {key.dtype} and {value.dtype}"
    )


def shape_error(op: str, rule: str, query: Tensor, key: Tensor, value: Tensor) -> ValueError:
    return ValueError(
        f"{op}: {rule}, got query {list(query.shape)}, key {list(key.shape)} "
        f"and value {list(value.shape)}"
    )
