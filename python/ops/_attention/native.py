"""Launches the attention kernels of csrc/api/attention.h, or says why they cannot be used."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._runtime.launch import DTYPE_CODES, kernels
from .._runtime.layout import with_adjacent_columns
from .._runtime.libraries import loaded
from .checks import check_size
from .problem import Problem, split_like
from .program import integers
from .program.builtin import whole_program
from .program.derivative import differentiate
from .program.graph import Program
from .program.launch import NO_PROGRAM, broadcasting, program_fields
from .program.registers import Unsupported
from .program.steps import lower_backward, lower_forward
from .reference.dropout import threshold_and_scale
from .sequences import read_spans

_OPEN = 1 << 40  # A diagonal this far out hides nothing.
_MAX_ASCEND_WIDTH = 256  # kMaxAscendAttentionWidth
_MAX_SCATTERED = 1 << 16  # kMaxScatteredTable


def is_empty(p: Problem) -> bool:
    """Whether there is nothing for a kernel to do."""
    table = p.block_table
    if not (p.query.numel() and p.value.numel() and (table is None or table.numel())):
        return True
    return p.query_bounds is not None and not p.sequences()


def forward(backend: str, p: Problem) -> tuple[Tensor, Tensor]:
    """Raises Unsupported, before any launch, if the backend has no kernel for the problem."""
    _check(backend, p)
    fields, exceeded = NO_PROGRAM, None
    if p.program or p.alibi_slopes is not None or _is_by_row(p.mask):
        program, tensors = _program(p)
        fields = program_fields(lower_forward(program), tensors, _constants(backend))
        exceeded = integers.exceeded(program, tensors)
    out, lse = p.new_outputs()
    statistics = lse.unbind(3) if p.statistics else (lse, None, None)
    own = {"lse": statistics[0], "max_scores": statistics[1], "weight_sums": statistics[2]}
    _launch(kernels[backend].attention, backend, p, out, own | fields)
    if exceeded is not None:
        out.masked_fill_(exceeded, torch.nan), lse.masked_fill_(exceeded, torch.nan)
    return out, lse


def backward(backend: str, p: Problem, call: Any) -> list[Tensor | None]:
    """The same for the backward op. Its sums are float32, or None if not asked for."""
    _check(backend, p)
    deterministic = p.deterministic or torch.are_deterministic_algorithms_enabled()
    fields, totals = NO_PROGRAM | {"sums": ()}, dict[Any, Tensor]()
    if p.program or p.alibi_slopes is not None or _is_by_row(p.mask) or call.mask_grad:
        fields, totals = _backward_program(backend, p, call, deterministic)
    grads = [*(p.new_result(t, t.shape) for t in p[:3]), call.lse.new_empty(call.lse.shape)]
    own = {
        **dict(zip(("grad_query", "grad_key", "grad_value", "delta"), grads, strict=True)),
        **{name: _contiguous(getattr(call, name)) for name in ("lse", "grad_lse", "weight_sums")},
        "grad_out": with_adjacent_columns(call.grad_out),
        "deterministic": deterministic,
    }
    out = with_adjacent_columns(call.out)
    _launch(kernels[backend].attention_backward, backend, p, out, own | fields)
    slopes = totals[len(p.captured)][..., 0, 0] if call.alibi_grad else None
    return [*grads, totals.get("mask"), slopes, totals.get("captured")]


def _check(backend: str, p: Problem) -> None:
    check_size(p)
    query = p.query
    if backend != "cpu" and query.itemsize != 2:
        raise Unsupported(f"query is {query.dtype}; convert the inputs to bfloat16 or float16")
    if backend != "cpu" and (width := max(query.shape[3], p.value.shape[3])) > _MAX_ASCEND_WIDTH:
        raise Unsupported(f"query or value has width {width}; keep it to {_MAX_ASCEND_WIDTH}")
    if query.is_cpu and p.is_ragged():
        read_spans(p)


def _is_by_row(mask: Tensor | None) -> bool:
    """Whether a mask is the same for every key, so that a program reads it best."""
    return mask is not None and (mask.shape[3] == 1 or not mask.stride(3))


def _program(p: Problem) -> tuple[Program, list[Tensor]]:
    program, tensors = whole_program(p, p.mask if _is_by_row(p.mask) else None)
    if cause := integers.obstacle(program, tensors):
        raise Unsupported(cause)
    return program, tensors


def _backward_program(
    backend: str, p: Problem, call: Any, deterministic: bool
) -> tuple[dict[str, Any], dict[Any, Tensor]]:
    """The program's fields and sums, and those sums by their tensors' numbers."""
    program, tensors = _program(p)
    wanted = {*call.captured_grads, *[len(p.captured)] * call.alibi_grad}
    derivative = differentiate(program, frozenset(wanted))
    if backend != "cpu" and deterministic and (derivative.sums or call.mask_grad):
        raise Unsupported(
            "a mask, slopes or a captured tensor needs a deterministic gradient; turn "
            "deterministic and torch.use_deterministic_algorithms off"
        )
    for read, _ in derivative.sums:
        if read.op == "gather" and (
            backend != "cpu" or tensors[read.value].numel() > _MAX_SCATTERED
        ):
            raise Unsupported(
                "the mod computes an index from both query and key, into a tensor that needs a "
                "gradient; index it by the query, the key or their difference, or detach it"
            )
    lowered = lower_backward(derivative, call.mask_grad)
    zeros = functools.partial(p.query.new_zeros, dtype=torch.float32)
    totals: dict[Any, Tensor] = {}
    if captured := [p.captured[i] for i in call.captured_grads]:
        joined = totals["captured"] = zeros(sum(tensor.numel() for tensor in captured))
        totals |= zip(call.captured_grads, split_like(joined, captured), strict=True)
    if call.alibi_grad:
        totals[len(p.captured)] = zeros(tensors[len(p.captured)].shape)
    sums = [totals[read.value] for read, _ in derivative.sums]
    if call.mask_grad and p.mask is not None:
        sums.append(totals.setdefault("mask", zeros(p.mask.shape)))
    fields = program_fields(lowered, tensors, _constants(backend))
    return fields | {"sums": [broadcasting(total) for total in sums]}, totals


def _constants(backend: str) -> dict[str, int]:
    return loaded[backend].interface["constants"]


def _launch(
    kernel: Callable[..., None], backend: str, p: Problem, out: Tensor, rest: dict[str, Any]
) -> None:
    query, key, value, mask, sinks, _, query_bounds, key_bounds, begins, ends, table, seeds = p[:12]
    batch, heads, query_tokens, width = query.shape
    key_batch, key_heads, key_tokens, value_width = value.shape
    dtype, low, high = query.dtype, p.min_diagonal, p.max_diagonal
    if backend != "cpu":
        key, value = (t if t.stride(2) == 1 else with_adjacent_columns(t) for t in (key, value))
    if mask is not None and not _is_by_row(mask):
        mask_dtype = mask.dtype if mask.dtype in (torch.bool, dtype) else torch.float32
        if backend != "cpu" or mask_dtype != mask.dtype:
            mask = with_adjacent_columns(mask, mask_dtype)
        mask = mask.expand(batch, heads, query_tokens, -1)
    else:
        mask = None
    threshold, kept = (0, 1.0) if seeds is None else threshold_and_scale(p.dropout_p)
    kernel(
        dtype=DTYPE_CODES[dtype],
        sequences=batch if query_bounds is None else query_bounds.shape[0] - 1,
        heads=heads,
        key_heads=key_heads,
        query_tokens=query_tokens,
        key_batch=key_batch,
        key_tokens=key_tokens,
        width=width,
        value_width=value_width,
        query=with_adjacent_columns(query),
        key=key,
        value=value,
        query_bounds=None if query_bounds is None else query_bounds.contiguous(),
        key_bounds=None if key_bounds is None else key_bounds.contiguous(),
        key_begins=None if begins is None else begins.contiguous(),
        key_ends=None if ends is None else ends.contiguous(),
        block_table=None if table is None else table.contiguous(),
        table_width=1 if table is None else table.shape[1],
        scale=p.score_scale(),
        softcap=p.softcap or 0.0,
        align_ends=p.align_ends,
        min_diagonal=-_OPEN if low is None else _near(low),
        max_diagonal=_OPEN if high is None else _near(high),
        alibi_diagonal=p.alibi_diagonal and _near(p.alibi_diagonal),
        alibi_slopes=None,
        alibi_pitch=0,
        sinks=None if sinks is None else sinks.float().contiguous(),
        mask=mask,
        mask_dtype=DTYPE_CODES[torch.bool if mask is None else mask.dtype],
        blocks=None if p.blocks is None else broadcasting(with_adjacent_columns(p.blocks)),
        block_queries=p.block_queries,
        block_keys=p.block_keys,
        dropout_seeds=None if seeds is None else seeds.contiguous(),
        dropout_threshold=threshold,
        dropout_scale=kept,
        out=out,
        **rest,
    )


def _near(diagonal: int) -> int:
    return max(-_OPEN, min(diagonal, _OPEN))


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
