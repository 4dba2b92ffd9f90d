"""The op's two passes, one at a time, with tensors in flash-attn's layouts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.operator import backend_report
from ..checks import check_shape
from ..ops import attention_backward, fused_attention
from ..problem import LSE, Problem
from .inputs import check_number
from .refusals import refuses_like_flash_attn


@refuses_like_flash_attn
def forward(p: Problem) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    out, statistics = fused_attention(p.replace(statistics=True))  # As for any backward.
    out, lse = out.transpose(1, 2), statistics[..., LSE].clone()
    if p.query_bounds is not None:
        out, lse = out.squeeze(0), lse.squeeze(0)
    seeds = out.new_empty(0, dtype=torch.int32) if p.dropout_seeds is None else p.dropout_seeds
    return out, lse, out.new_empty(0), seeds


@refuses_like_flash_attn
def backward(
    op: str,
    p: Problem,
    grad_out: Tensor,
    out: Tensor,
    lse: Tensor,
    targets: Sequence[Tensor | None],
    dropout_p: float,
    seeds: Any,
) -> Tensor:
    """Writes the gradients of query, key and value to `targets`, and returns delta."""
    query, skipped = p.query, int(p.query_bounds is not None)  # Packed tensors have no batch axis.
    batch, heads, tokens, _ = query.shape
    for name, tensor in (("dout", grad_out), ("out", out)):
        shape = batch, tokens, heads, p.value.shape[3]
        check_shape(op, name, tensor, query, shape[skipped:], (query.dtype,))
    check_shape(op, "softmax_lse", lse, query, (batch, heads, tokens)[skipped:])
    inputs = query, p.key, p.value  # torch 2.7 cannot trace a slice of a named tuple.
    for name, target, tensor in zip(("dq", "dk", "dv"), targets, inputs, strict=True):
        if target is not None:
            check_shape(op, name, target, query, tensor.transpose(1, 2).shape[skipped:])
    if dropout_p := check_number(op, "dropout_p", dropout_p):
        if seeds is None:
            raise ValueError(f"{op}: dropout_p={dropout_p} needs the forward's rng_state")
        check_shape(op, "rng_state", seeds, query, (batch,), (torch.int32,))
        p = p.replace(dropout_p=dropout_p, dropout_seeds=seeds)
    if skipped:
        grad_out, out, lse = grad_out[None], out[None], lse[None]
    with torch.no_grad():
        given = out.transpose(1, 2), lse, backend_report(None, out), grad_out.transpose(1, 2)
        grads = attention_backward(p, *given, None, False, False)
        for target, grad in zip(targets, (grads.query, grads.key, grads.value), strict=True):
            if target is not None:
                target.copy_(grad.transpose(1, 2).view(target.shape))
    return grads.delta.squeeze(0) if skipped else grads.delta
