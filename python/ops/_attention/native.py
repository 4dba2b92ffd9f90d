"""Launches the attention kernels of csrc/api/attention.h."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from .._runtime.launch import DTYPE_CODES, kernels
from .checks import check_size
from .problem import Gradients, Problem
from .sequences import read_spans

_OPEN = 1 << 40  # A diagonal this far out hides nothing.
_MAX_ASCEND_WIDTH = 256  # kMaxAscendAttentionWidth


def serves(backend: str, p: Problem) -> bool:
    """Whether the backend has a kernel for the problem."""
    query, value, mask, table = p.query, p.value, p.mask, p.block_table
    if backend == "reference" or p.dropout_seeds is not None:
        return False
    if not (query.numel() and value.numel() and (table is None or table.numel())):
        return False
    if p.query_bounds is not None and not p.sequences:
        return False
    if mask is not None and mask.shape[3] != p.slots:
        return False
    return backend == "cpu" or (
        query.itemsize == 2 and max(query.shape[3], value.shape[3]) <= _MAX_ASCEND_WIDTH
    )


def forward(backend: str, p: Problem) -> tuple[Tensor, Tensor]:
    return launch(functools.partial(kernels[backend].attention, max_scores=None, weight_sums=None), p)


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
    kernel = functools.partial(
        kernels[backend].attention_backward,
        grad_out=_with_adjacent_columns(grad_out),
        grad_lse=_contiguous(grad_lse),
        deterministic=p.deterministic or torch.are_deterministic_algorithms_enabled(),
        grad_query=grads.query,
        grad_key=grads.key,
        grad_value=grads.value,
        delta=grads.delta,
        weight_sums=None,
        sums=(),
    )
    launch(kernel, p, (_with_adjacent_columns(out), lse.contiguous()))
    return grads


def launch(
    kernel: Callable[..., None], p: Problem, outputs: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """Passes an AttentionProblem, out and lse."""
    query, key, value, mask, sinks, slopes, q_bounds, k_bounds, begins, ends, table = p.tensors[:11]
    batch, heads, query_tokens, width = query.shape
    key_batch, key_heads, key_tokens, value_width = value.shape
    dtype, table_width = query.dtype, 1 if table is None else table.shape[1]
    check_size(p)
    if p.ragged and query.is_cpu:
        read_spans(p)
    if outputs is None:
        outputs = p.new_outputs()
    if mask is not None:
        mask_dtype = mask.dtype if mask.dtype in (torch.bool, dtype) else torch.float32
        mask = _with_adjacent_columns(mask, mask_dtype).expand(batch, heads, query_tokens, -1)
    if slopes is not None:
        slopes = slopes.float().expand(-1, heads).contiguous()
    kernel(
        dtype=DTYPE_CODES[dtype],
        sequences=p.sequences,
        heads=heads,
        key_heads=key_heads,
        query_tokens=query_tokens,
        key_batch=key_batch,
        key_tokens=key_tokens,
        width=width,
        value_width=value_width,
        query=_with_adjacent_columns(query),
        key=_with_adjacent_columns(key),
        value=_with_adjacent_columns(value),
        query_bounds=_contiguous(q_bounds),
        key_bounds=_contiguous(k_bounds),
        key_begins=_contiguous(begins),
        key_ends=_contiguous(ends),
        block_table=_contiguous(table),
        table_width=table_width,
        scale=p.score_scale,
        softcap=p.softcap or 0.0,
        align_ends=p.align_ends,
        min_diagonal=-_OPEN if p.min_diagonal is None else _near(p.min_diagonal),
        max_diagonal=_OPEN if p.max_diagonal is None else _near(p.max_diagonal),
        alibi_diagonal=_near(p.alibi_diagonal),
        alibi_slopes=slopes,
        alibi_pitch=0 if slopes is None or slopes.shape[0] == 1 else heads,
        sinks=None if sinks is None else sinks.float().contiguous(),
        mask=mask,
        mask_dtype=DTYPE_CODES[torch.bool if mask is None else mask.dtype],
        blocks=None,
        block_queries=1,
        block_keys=1,
        dropout_seeds=None,
        dropout_threshold=0,
        dropout_scale=1.0,
        score_steps=0,
        mask_steps=0,
        gradient_steps=0,
        registers=0,
        mask_register=0,
        steps=(),
        operands=(),
        out=outputs[0],
        lse=outputs[1],
    )
    return outputs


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
