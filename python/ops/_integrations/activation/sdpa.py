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
from torch.nn.attention import SDPBackend

from ..._attention.frontends.sdpa import flash_attention
from ..._attention.ops import attention_backward, fused_attention
from ..._attention.problem import Problem
from ..._runtime import npu
from ..._runtime import torch_private as private
from ..._runtime.backend import backend_for
from ..._runtime.operator import backend_report
from . import gate
from .choice import FORMULA, FUSED, TRAINED_FORMULA, has_kernel, is_ours
from .dispatcher import hook, hook_before_device, laid_out_like, with_strides

_WHOLE = torch.ops.aten.scaled_dot_product_attention.default
_FORMULA = private.aten_op("_scaled_dot_product_attention_math")
_FORWARD = private.aten_op("_scaled_dot_product_flash_attention_for_cpu")
_BACKWARD = private.aten_op("_scaled_dot_product_flash_attention_for_cpu_backward")

_torch_formula = private.kernel_at(_FORMULA, "CompositeImplicitAutograd")
_torch_npu_whole = private.kernel_at(_WHOLE, "PrivateUse1")
_torch_choice = private.kernel_at(private.aten_op("_fused_sdp_choice"), "CPU")
_REFUSALS = TypeError, ValueError  # torch then serves the call, or says what is wrong its own way.


def install(undo: ExitStack) -> None:
    passes = (_FORWARD, _forward), (_BACKWARD, _backward)
    if gate.is_available():
        gate.install(undo, passes)
    else:
        for op, kernel in passes:
            hook_before_device(undo, op, kernel)
    hook(undo, _FORMULA, _formula, "CPU", "AutogradCPU")
    undo.enter_context(private.decomposed_by(_FORMULA, _formula))
    if npu.cards():
        hook(undo, _WHOLE, _whole, "AutogradPrivateUse1")
        hook_before_device(undo, _WHOLE, _on_npu)  # For inference mode.


def _forward(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor] | None:
    if (p := _fused_problem(*args, **kwargs)) is None:
        return None
    try:
        with torch.no_grad():  # torch's node is the one that records the call.
            out, lse = fused_attention(p)
    except _REFUSALS:
        return None
    if p.mask is not None:  # torch's backward expects 0 where a query sees no key.
        lse.nan_to_num_(nan=math.nan, posinf=math.inf, neginf=0)
    _, heads, tokens = lse.shape
    return laid_out_like(out, p.query), with_strides(lse, (tokens * heads, 1, heads))


def _backward(grad: Tensor | None, *args: Any, **kwargs: Any) -> tuple[Tensor, ...] | None:
    query, key, value, out, lse, dropout_p, is_causal = args
    p = _fused_problem(query, key, value, dropout_p, is_causal, **kwargs)
    if p is None or grad is None:
        return None
    given = out, lse, backend_report(backend_for(query), query), grad, None, False, False
    try:
        return attention_backward(p.replace(tokens_first=True), *given)[:3]
    except _REFUSALS:
        return None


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
    out = (
        _attend(*args[:6], **kwargs) if _is_ours(*args) and _comes_from_sdpa(args, kwargs) else None
    )
    if out is None:
        return _torch_formula(*args, **kwargs)
    # Our backward reads the result. The formula's does not, so a caller may change it in place.
    if out.requires_grad:
        return out.clone(memory_format=torch.contiguous_format), None
    return out.contiguous(), None


def _comes_from_sdpa(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Export calls the formula too, to take the fused op apart, and needs the weights."""
    mask, _, _, dropout_mask = (*args, *[None] * 4)[3:7]
    if dropout_mask is not None or (mask is not None and mask.dtype is torch.bool):
        return False
    return not args[0].is_cpu or SDPBackend(_torch_choice(*args[:6], **kwargs)) == SDPBackend.MATH


def _whole(*args: Any, **kwargs: Any) -> Tensor:
    out = _on_npu(*args, **kwargs)
    return _torch_npu_whole(*args, **kwargs) if out is None else out


def _on_npu(*args: Any, **kwargs: Any) -> Tensor | None:
    out = _attend(*args, **kwargs) if not args[0].is_cpu and _is_ours(*args) else None
    return None if out is None else out.contiguous()


def on_shards(*args: Any, **kwargs: Any) -> Tensor | None:
    """For DTensors, whatever their size: torch has no sharding rule for its fused CPU op."""
    query, key, value = args[:3]
    mask, dropout_p, is_causal = (*args, *[None] * 3)[3:6]
    if not query.dim() == key.dim() == value.dim() == 4 or _needs_torch():
        return None
    if mask is not None and (is_causal or not _takes_mask(mask, query, dropout_p or 0)):
        return None
    served = has_kernel(backend_for(query), query.dtype, query.shape[3], value.shape[3])
    return _attend(*args, **kwargs) if served else None


def _attend(*args: Any, **kwargs: Any) -> Tensor | None:
    """The whole function, with our derivatives."""
    try:
        return flash_attention(*args, **kwargs)
    except _REFUSALS:
        return None


def _is_ours(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *_: Any,
) -> bool:
    """flash_attention takes some calls for which torch has to raise."""
    if query.is_nested or key.is_nested or min(query.dim(), key.dim(), value.dim()) < 2:
        return False
    # A reentrant checkpoint runs without gradients and then with them. Both runs must drop the
    # same weights, so with dropout the choice may not depend on what needs a gradient.
    trains = dropout_p > 0 or (query.requires_grad and torch.is_grad_enabled())
    if not is_ours(query, key, value, TRAINED_FORMULA if trains else FORMULA) or _needs_torch():
        return False
    tensors = (query, key, value) if mask is None else (query, key, value, mask)
    return (
        all(private.is_plain(tensor) and tensor.numel() != 0 for tensor in tensors)
        and key.shape[:-2] == value.shape[:-2]
        and (mask is None or (not is_causal and _takes_mask(mask, query, dropout_p)))
    )


def _needs_torch() -> bool:
    """The user has asked for the formula, for a file of torch's own ops, or for its derivatives."""
    return (
        not torch.backends.cuda.flash_sdp_enabled()  # sdpa_kernel sets it for every device.
        or torch.compiler.is_exporting()
        or torch.jit.is_tracing()
        or private.dual_level_active()
        or private.transform_active()
    )


def _takes_mask(mask: Tensor, query: Tensor, dropout_p: float) -> bool:
    may_be_learned = mask.requires_grad or (dropout_p > 0 and mask.is_floating_point())
    if may_be_learned and torch.are_deterministic_algorithms_enabled():
        return mask.dtype in (torch.float32, query.dtype) and backend_for(query) == "cpu"
    return mask.dtype in (torch.bool, torch.float32, query.dtype)
