"""torch.nn.attention.varlen. Its ops have no kernel for a CPU or an NPU, so every call is ours."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ..._attention.checks import check_shape
from ..._attention.ops import attention_backward, fused_attention
from ..._attention.problem import Problem
from ..._runtime import torch_private as private
from ..._runtime.backend import backend_for
from ..._runtime.operator import backend_report
from .dispatcher import hook, laid_out_like

_OP = "varlen_attn"


def install(undo: ExitStack) -> None:
    for name, kernel in (
        ("_flash_attention_forward", _forward),
        ("_flash_attention_forward_no_dropout_inplace", _forward_into),
        ("_flash_attention_backward", _backward),
    ):
        if (op := private.aten_op(name)) is not None:
            hook(undo, op, kernel, "CPU", "PrivateUse1")


def _forward(query: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """The last three results are for dropout."""
    out, lse = fused_attention(_problem(query, *args, **kwargs))
    state = [query.new_empty(shape, dtype=torch.uint64) for shape in ((2,), ())]
    return laid_out_like(out[0].transpose(0, 1), query), lse[0], *state, query.new_empty(0)


def _forward_into(out: Tensor, query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    check_shape(_OP, "out", out, query, query.shape, (query.dtype,))
    result, lse, *_ = _forward(query, *args, **kwargs)
    out.copy_(result)
    return lse


def _backward(grad: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    query, key, value, out, lse, *sequences, _, _ = args
    p = _problem(query, key, value, *sequences, **kwargs)
    report = backend_report(backend_for(query), query)
    given = _heads_first(out), lse[None], report, _heads_first(grad), None, False, False
    pairs = zip(attention_backward(p, *given)[:3], (query, key, value), strict=True)
    return tuple(laid_out_like(result[0].transpose(0, 1), like) for result, like in pairs)


def _problem(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor | None,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool = False,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Problem:
    if cu_seq_q is None or dropout_p or return_debug_mask or alibi_slopes is not None:
        raise NotImplementedError(
            f"on {query.device.type}, torch's flash attention ops serve only what {_OP} asks of "
            "them; call torch_ascend_ops.flash_attn"
        )
    rank = 3 if block_table is None else 4
    if (query.dim(), key.dim()) != (3, rank) or key.shape != value.shape:
        raise ValueError(
            f"{_OP}: query must be [tokens, heads, width], and key and value alike, with {rank} "
            f"axes, got {list(query.shape)}, {list(key.shape)} and {list(value.shape)}"
        )
    # As in flash-attn, a side that is negative or reaches over all keys is open.
    left, right = (
        side if side is not None and 0 <= side < max_k else None
        for side in (window_size_left, window_size_right)
    )
    query, key, value = map(_heads_first, (query, key, value))
    p = Problem(
        query,
        key,
        value,
        query_bounds=cu_seq_q,
        scale=scale,
        min_diagonal=None if left is None else -left,
        max_diagonal=0 if is_causal else right,
        align_ends=True,
        tokens_first=True,
    )
    return _with_key_ranges(p, cu_seq_k, seqused_k, block_table)


def _with_key_ranges(
    p: Problem, bounds: Tensor | None, used: Tensor | None, table: Tensor | None
) -> Problem:
    if table is not None:
        if used is None:
            raise ValueError(f"{_OP}: block_table needs seqused_k")
        return p.replace(key_ends=used, block_table=table)
    if bounds is None:
        raise ValueError(f"{_OP}: cu_seq_k may be None only with a block_table")
    if used is None:
        return p.replace(key_bounds=bounds)
    # All the packed keys are one page, which each sequence reads a part of.
    check_shape(_OP, "seqused_k", used, p.query, bounds[1:].shape, (torch.int32,))
    begins, table = bounds[:-1], used.new_zeros(len(used), 1)
    return p.replace(key_begins=begins, key_ends=begins + used, block_table=table)


def _heads_first(tensor: Tensor) -> Tensor:
    return (tensor[None] if tensor.dim() == 3 else tensor).transpose(1, 2)
