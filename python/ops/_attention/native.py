"""Launches the attention kernels of csrc/api/attention.h."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._runtime.launch import DTYPE_CODES, kernels
from .._runtime.libraries import loaded
from .checks import check_size
from .problem import Gradients, Problem
from .sequences import read_spans

_OPEN = 1 << 40  # A diagonal this far out hides nothing.
_MAX_ASCEND_WIDTH = 256  # kMaxAscendAttentionWidth


def serves(backend: str, p: Problem, entry: str = "attention") -> bool:
    """Whether the backend has a kernel for the problem."""
    query, value, mask = p.query, p.value, p.mask
    if backend == "reference" or p.dropout_seeds is not None:
        return False
    if not hasattr(loaded[backend], f"ascend_ops_{entry}"):
        return False
    if not (query.numel() and value.numel() and (not p.ragged or (p.sequences and p.slots))):
        return False
    if mask is not None and mask.shape[3] != p.slots:
        return False
    return backend == "cpu" or (
        query.itemsize == 2 and max(query.shape[3], value.shape[3]) <= _MAX_ASCEND_WIDTH
    )


def forward(backend: str, p: Problem) -> tuple[Tensor, Tensor]:
    fields = _fields(p)
    out, lse = p.new_outputs()
    kernels[backend].attention(**fields, out=out, lse=lse)
    return out, lse


def backward(
    backend: str, p: Problem, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None
) -> Gradients:
    rows = p.key.shape[:3] if p.block_table is None else (p.sequences, p.key.shape[1], p.slots)
    grads = Gradients(
        p.new_result(p.query, p.query.shape),
        p.new_result(p.key, (*rows, p.key.shape[3])),
        p.new_result(p.value, (*rows, p.value.shape[3])),
        lse.new_empty(lse.shape),
    )
    kernels[backend].attention_backward(
        **_fields(p),
        out=_with_adjacent_columns(out),
        lse=lse.contiguous(),
        grad_out=_with_adjacent_columns(grad_out),
        grad_lse=_contiguous(grad_lse),
        deterministic=p.deterministic or torch.are_deterministic_algorithms_enabled(),
        grad_query=grads.query,
        grad_key=grads.key,
        grad_value=grads.value,
        delta=grads.delta,
    )
    return grads


def _fields(p: Problem) -> dict[str, Any]:
    """An AttentionProblem."""
    query, mask, slopes, table = p.query, p.mask, p.alibi_slopes, p.block_table
    batch, heads, query_tokens, width = query.shape
    key_batch, key_heads, key_tokens, value_width = p.value.shape
    check_size(p)
    if p.ragged and query.is_cpu:
        read_spans(p)
    if mask is not None:
        dtype = mask.dtype if mask.dtype in (torch.bool, query.dtype) else torch.float32
        mask = _with_adjacent_columns(mask, dtype).expand(batch, heads, query_tokens, -1)
    if slopes is not None:
        slopes = slopes.float().expand(-1, heads).contiguous()
    return {
        "dtype": DTYPE_CODES[query.dtype],
        "sequences": p.sequences,
        "heads": heads,
        "key_heads": key_heads,
        "query_tokens": query_tokens,
        "key_batch": key_batch,
        "key_tokens": key_tokens,
        "width": width,
        "value_width": value_width,
        "query": _with_adjacent_columns(query),
        "key": _with_adjacent_columns(p.key),
        "value": _with_adjacent_columns(p.value),
        "query_bounds": _contiguous(p.query_bounds),
        "key_bounds": _contiguous(p.key_bounds),
        "key_begins": _contiguous(p.key_begins),
        "key_ends": _contiguous(p.key_ends),
        "block_table": _contiguous(table),
        "table_width": 1 if table is None else table.shape[1],
        "scale": p.score_scale,
        "softcap": p.softcap or 0.0,
        "align_ends": p.align_ends,
        "min_diagonal": -_OPEN if p.min_diagonal is None else _near(p.min_diagonal),
        "max_diagonal": _OPEN if p.max_diagonal is None else _near(p.max_diagonal),
        "alibi_diagonal": _near(p.alibi_diagonal),
        "alibi_slopes": slopes,
        "alibi_pitch": 0 if slopes is None or slopes.shape[0] == 1 else heads,
        "sinks": None if p.sinks is None else p.sinks.float().contiguous(),
        "mask": mask,
        "mask_dtype": DTYPE_CODES[torch.bool if mask is None else mask.dtype],
    }


def _near(diagonal: int) -> int:
    return max(-_OPEN, min(diagonal, _OPEN))


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _with_adjacent_columns(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """If that takes a copy, what was expanded along the outer axes stays expanded."""
    strides = tensor.stride()
    if (strides[3] == 1 or tensor.shape[3] == 1) and dtype in (None, tensor.dtype):
        return tensor
    stored = tensor[tuple(slice(None) if stride else slice(1) for stride in strides[:3])]
    copy = stored.to(dtype or tensor.dtype, memory_format=torch.contiguous_format, copy=True)
    return copy.expand(tensor.shape)
