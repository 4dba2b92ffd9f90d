"""Launches the attention kernels of csrc/api/attention.h, or says why they cannot be used."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._runtime.launch import DTYPE_CODES, kernels
from .._runtime.layout import with_adjacent_columns
from .._runtime.libraries import loaded
from .problem import Problem, split_like
from .program import integers
from .program.builtin import whole_program
from .program.derivative import differentiate
from .program.graph import Program
from .program.launch import broadcasting, program_fields
from .program.registers import Unsupported
from .program.steps import lower_backward, lower_forward
from .reference.dropout import threshold_and_scale
from .sequences import read_spans, with_mask_by_slot

OPEN = 1 << 40  # A diagonal this far out hides nothing.
_MAX_ASCEND_WIDTHS = {"query": 576, "value": 512}  # kMaxAscendKeyWidth, kMaxAscendValueWidth
_MAX_SCATTERED = 1 << 16  # kMaxScatteredTable
_RANGES = "query_bounds", "key_bounds", "key_begins", "key_ends", "block_table"
_ALWAYS = (
    *("dtype", "sequences", "heads", "key_heads", "query_tokens", "key_batch", "key_tokens"),
    *("width", "value_width", "query", "key", "value", "scale", "out"),
)
# What a field holds if the call does not use its feature.
_ABSENT = {
    **dict.fromkeys((*_RANGES, "sinks", "mask", "blocks", "dropout_seeds"), None),
    **dict.fromkeys(("max_scores", "weight_sums", "grad_lse"), None),
    **dict.fromkeys(("table_width", "block_queries", "block_keys", "dropout_scale"), 1),
    **dict.fromkeys(("softcap", "align_ends", "alibi_diagonal", "dropout_threshold"), 0),
    "mask_keys": 0,
    **dict.fromkeys(
        ("score_steps", "mask_steps", "gradient_steps", "registers", "mask_register"), 0
    ),
    **dict.fromkeys(("steps", "operands", "sums"), ()),
    **{"min_diagonal": -OPEN, "max_diagonal": OPEN, "mask_dtype": DTYPE_CODES[torch.bool]},
}


def fits_ascend(dtype: torch.dtype, width: int, value_width: int) -> bool:
    """Whether the Ascend kernels take such tensors, in both passes."""
    widest, widest_value = _MAX_ASCEND_WIDTHS.values()
    return dtype.itemsize == 2 and width <= widest and value_width <= widest_value


def is_empty(p: Problem) -> bool:
    """Whether there is nothing for a kernel to do."""
    table = p.block_table
    if not (p.query.numel() and p.value.numel() and (table is None or table.numel())):
        return True
    return p.query_bounds is not None and not p.sequences()


def forward(backend: str, p: Problem) -> tuple[Tensor, Tensor]:
    """Raises Unsupported, before any launch, if the backend has no kernel for the problem."""
    if backend != "cpu":
        _check_for_ascend(p)
    fields: dict[str, Any] = {}
    if p.mask_last_keys:
        p = _with_last_keys_mask(backend, p, fields)
    exceeded = None
    if p.program or p.alibi_slopes is not None or (p.mask is not None and _is_by_row(p.mask)):
        program, tensors = _program(p)
        fields = program_fields(lower_forward(program), tensors, _constants(backend))
        exceeded = integers.exceeded(program, tensors)
    out, lse = p.new_outputs()
    if p.statistics:
        fields["lse"], fields["max_scores"], fields["weight_sums"] = lse.unbind(3)
    else:
        fields["lse"] = lse
    _launch(kernels[backend].attention, backend, p, out, fields)
    if exceeded is not None:
        out.masked_fill_(exceeded, torch.nan), lse.masked_fill_(exceeded, torch.nan)
    return out, lse


def backward(backend: str, p: Problem, call: Any) -> list[Tensor | None]:
    """The same for the backward op. Its sums are float32, or None if not asked for."""
    if backend != "cpu":
        _check_for_ascend(p)
    p = with_mask_by_slot(p)
    deterministic = p.deterministic or torch.are_deterministic_algorithms_enabled()
    fields, totals = dict[str, Any](), dict[Any, Tensor]()
    if p.program or p.alibi_slopes is not None or _is_by_row(p.mask) or call.mask_grad:
        fields, totals = _backward_program(backend, p, call, deterministic)
    grads = [*(p.new_result(t, t.shape) for t in p[:3]), call.lse.new_empty(call.lse.shape)]
    fields.update(zip(("grad_query", "grad_key", "grad_value", "delta"), grads, strict=True))
    fields.update(grad_out=with_adjacent_columns(call.grad_out), deterministic=deterministic)
    for name in ("lse", "grad_lse", "weight_sums"):
        if (statistic := getattr(call, name)) is not None:
            fields[name] = statistic.contiguous()
    _launch(
        kernels[backend].attention_backward, backend, p, with_adjacent_columns(call.out), fields
    )
    slopes = totals[len(p.captured)][..., 0, 0] if call.alibi_grad else None
    return [*grads, totals.get("mask"), slopes, totals.get("captured")]


def _check_for_ascend(p: Problem) -> None:
    if p.query.itemsize != 2:
        raise Unsupported(f"query is {p.query.dtype}; convert the inputs to bfloat16 or float16")
    for name, most in _MAX_ASCEND_WIDTHS.items():
        if (width := getattr(p, name).shape[3]) > most:
            raise Unsupported(f"{name} has width {width}; keep it to {most}")


def _with_last_keys_mask(backend: str, p: Problem, fields: dict[str, Any]) -> Problem:
    """Ascend's forward reads such a mask as it is, and leaves the earlier keys alone."""
    mask: Any = p.mask
    if backend == "cpu" or p.blocks is not None or not mask.shape[3]:
        return with_mask_by_slot(p)
    fields["mask_keys"], fields["mask_dtype"] = mask.shape[3], DTYPE_CODES[torch.bool]
    rows = mask.expand(-1, -1, p.query.shape[2], -1).contiguous()
    fields["mask"] = rows.expand(*p.query.shape[:2], -1, -1)
    return p.replace(mask=None, mask_last_keys=False)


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


@functools.cache
def launcher(kernel: Any, *optional: str) -> Callable[..., None]:
    """It takes the fields of `_ALWAYS`, and then these."""
    return kernel.taking(*_ALWAYS, *optional, **_ABSENT)


def _launch(
    kernel: Callable[..., None], backend: str, p: Problem, out: Tensor, fields: dict[str, Any]
) -> None:
    """`fields` are those that only this pass has."""
    query, key, value = p.query, p.key, p.value
    batch, heads, query_tokens, width = query.shape
    key_batch, key_heads, key_tokens, value_width = value.shape
    if backend != "cpu":
        key, value = (t if t.stride(2) == 1 else with_adjacent_columns(t) for t in (key, value))
    _add_options(backend, p, fields)
    launcher(kernel, *fields)(
        DTYPE_CODES[query.dtype],
        batch if p.query_bounds is None else p.sequences(),
        heads,
        key_heads,
        query_tokens,
        key_batch,
        key_tokens,
        width,
        value_width,
        with_adjacent_columns(query),
        key,
        value,
        1 / math.sqrt(width) if p.scale is None else p.scale,
        out,
        *fields.values(),
    )


def _add_options(backend: str, p: Problem, fields: dict[str, Any]) -> None:
    if p.is_ragged():
        if p.query.is_cpu:
            read_spans(p)
        for name in _RANGES:
            if (tensor := getattr(p, name)) is not None:
                fields[name] = tensor.contiguous()
        if p.block_table is not None:
            fields["table_width"] = p.block_table.shape[1]
    if p.min_diagonal is not None:
        fields["min_diagonal"] = near(p.min_diagonal)
    if p.max_diagonal is not None:
        fields["max_diagonal"] = near(p.max_diagonal)
    if p.align_ends:
        fields["align_ends"] = True
    if p.alibi_diagonal:
        fields["alibi_diagonal"] = near(p.alibi_diagonal)
    if p.softcap is not None:
        fields["softcap"] = p.softcap
    if p.sinks is not None:
        fields["sinks"] = p.sinks.float().contiguous()
    if (mask := p.mask) is not None and not _is_by_row(mask):
        dtype = mask.dtype if mask.dtype in (torch.bool, p.query.dtype) else torch.float32
        if backend != "cpu" or dtype != mask.dtype:
            mask = with_adjacent_columns(mask, dtype)
        fields.update(mask=mask.expand(*p.query.shape[:3], -1), mask_dtype=DTYPE_CODES[dtype])
    if p.blocks is not None:
        states = broadcasting(with_adjacent_columns(p.blocks))
        fields.update(blocks=states, block_queries=p.block_queries, block_keys=p.block_keys)
    if p.dropout_seeds is not None:
        fields["dropout_seeds"] = p.dropout_seeds.contiguous()
        fields["dropout_threshold"], fields["dropout_scale"] = threshold_and_scale(p.dropout_p)


def near(diagonal: int) -> int:
    return max(-OPEN, min(diagonal, OPEN))
