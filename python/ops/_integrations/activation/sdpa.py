"""scaled_dot_product_attention.

On a CPU, torch checks the arguments and then picks its fused op or its formula, and we stand in for
each. The fused op keeps torch's autograd node and its place in compiled graphs, so either pass may
be ours or torch's. torch_npu replaces the whole function, so on an NPU we do too.
"""

from __future__ import annotations

import math
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ..._attention.frontends.sdpa import flash_attention
from ..._attention.ops import attention_backward, fused_attention
from ..._attention.problem import Problem
from ..._runtime import npu
from ..._runtime import torch_private as private
from ..._runtime.backend import backend_for, cpu_backend
from ..._runtime.operator import backend_report
from . import choice
from .choice import FUSED, UNFUSED, is_ours
from .dispatcher import BEFORE_DEVICE, hook, laid_out_like, with_strides

_WHOLE = torch.ops.aten.scaled_dot_product_attention.default
_FORMULA = private.aten_op("_scaled_dot_product_attention_math")
_FORWARD = private.aten_op("_scaled_dot_product_flash_attention_for_cpu")
_BACKWARD = private.aten_op("_scaled_dot_product_flash_attention_for_cpu_backward")

_torch_forward, _torch_backward, _torch_whole = map(
    private.redispatch, (_FORWARD, _BACKWARD, _WHOLE)
)
_torch_formula = private.kernel_at(_FORMULA, "CompositeImplicitAutograd")
_torch_npu_whole = private.kernel_at(_WHOLE, "PrivateUse1")
_REFUSALS = TypeError, ValueError  # torch then serves the call, or says what is wrong its own way.


def install(undo: ExitStack) -> None:
    hook(undo, _FORWARD, _forward, BEFORE_DEVICE)
    hook(undo, _BACKWARD, _backward, BEFORE_DEVICE)
    hook(undo, _FORMULA, _formula, "CPU", "AutogradCPU")
    undo.enter_context(private.decomposed_by(_FORMULA, _formula))
    if npu.cards():
        hook(undo, _WHOLE, _whole, "AutogradPrivateUse1")
        hook(undo, _WHOLE, _whole_without_autograd, BEFORE_DEVICE)


def _forward(keys: Any, query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Any:
    if key.numel() < choice.TINY > query.numel() and cpu_backend(query) != "sim":
        return _torch_forward(keys, query, key, *args, **kwargs)
    if (p := _fused_problem(query, key, *args, **kwargs)) is not None:
        try:
            out, lse = fused_attention(p)
        except _REFUSALS:
            pass
        else:
            if p.mask is not None:  # torch's backward expects 0 where a query sees no key.
                lse.nan_to_num_(nan=math.nan, posinf=math.inf, neginf=0)
            _, heads, tokens = lse.shape
            return laid_out_like(out, query), with_strides(lse, (tokens * heads, 1, heads))
    return _torch_forward(keys, query, key, *args, **kwargs)


def _backward(keys: Any, grad: Tensor, *args: Any, **kwargs: Any) -> Any:
    query, key, value, out, lse, dropout_p, is_causal = args
    p = _fused_problem(query, key, value, dropout_p, is_causal, **kwargs)
    if p is not None and grad is not None:
        given = out, lse, backend_report(backend_for(query), query), grad, None, False, False
        try:
            return attention_backward(p.replace(tokens_first=True), *given)[:3]
        except _REFUSALS:
            pass
    return _torch_backward(keys, grad, *args, **kwargs)


def _fused_problem(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Problem | None:
    """From the arguments of torch's fused op. None if the call stays with torch."""
    if dropout_p or not (query.is_cpu and query.dim() == key.dim() == value.dim() == 4):
        return None
    if not is_ours(query, key, value, FUSED) or key.shape != value.shape or not key.numel():
        return None
    if attn_mask is not None:
        if attn_mask.dtype not in (query.dtype, torch.float32):
            return None
        attn_mask = attn_mask[None, None] if attn_mask.dim() == 2 else attn_mask
    last = 0 if is_causal else None
    keep = not query.is_contiguous()
    return Problem(query, key, value, attn_mask, scale=scale, max_diagonal=last, keep_layout=keep)


def _formula(*args: Any, **kwargs: Any) -> Any:
    """Its second result is the weights, which scaled_dot_product_attention does not read."""
    out = None if _is_called_directly(*args, **kwargs) else _attend(*args[:6], **kwargs)
    return _torch_formula(*args, **kwargs) if out is None else (out, None)


def _is_called_directly(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    dropout_mask: Tensor | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> bool:
    """Whether torch would not have brought this call to the formula. Export's decompositions do."""
    if dropout_mask is not None or (attn_mask is not None and attn_mask.dtype is torch.bool):
        return True
    if dropout_p or not (query.is_cpu and query.dim() == key.dim() == value.dim() == 4):
        return False
    if attn_mask is not None and (attn_mask.requires_grad or attn_mask.dim() not in (2, 4)):
        return False
    return not query.is_nested and (
        query.shape[0] == key.shape[0]
        and (enable_gqa or query.shape[1] == key.shape[1])
        and key.shape == value.shape
        and query.stride(3) == key.stride(3) == value.stride(3) == 1
    )


def _whole(*args: Any, **kwargs: Any) -> Tensor:
    out = _attend(*args, **kwargs)
    return _torch_npu_whole(*args, **kwargs) if out is None else out


def _whole_without_autograd(keys: Any, query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    out = _attend(query, *args, **kwargs) if query.device.type == "npu" else None
    return _torch_whole(keys, query, *args, **kwargs) if out is None else out


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """The whole function, with our derivatives. None if the call stays with torch."""
    tensors = (query, key, value) if attn_mask is None else (query, key, value, attn_mask)
    if not all(map(private.is_plain, tensors)) or min(query.dim(), key.dim(), value.dim()) < 2:
        return None
    if not is_ours(query, key, value, UNFUSED) or _needs_torch():
        return None
    if key.shape[:-2] != value.shape[:-2] or not all(t.numel() != 0 for t in tensors):
        return None
    if attn_mask is not None and (is_causal or not _takes_mask(attn_mask, query)):
        return None
    try:
        out = flash_attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    except _REFUSALS:
        return None
    return out.contiguous()


def _needs_torch() -> bool:
    """The user has asked for the formula, for a file of torch's own ops, or for its derivatives."""
    return (
        not torch.backends.cuda.flash_sdp_enabled()  # sdpa_kernel sets it for every device.
        or torch.compiler.is_exporting()
        or torch.jit.is_tracing()
        or private.dual_level_active()
        or private.transform_active()
    )


def _takes_mask(mask: Tensor, query: Tensor) -> bool:
    if mask.requires_grad and torch.are_deterministic_algorithms_enabled():
        return mask.dtype in (torch.float32, query.dtype) and backend_for(query) == "cpu"
    return mask.dtype in (torch.bool, torch.float32, query.dtype)
