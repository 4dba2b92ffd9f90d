"""torch's flex_attention.

It refuses gradients on a CPU and starts a compiler before it reaches the dispatcher. So the
function itself gets a new body, which also serves whoever imported it earlier.
"""

from __future__ import annotations

import types
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as torch_module

from ..._attention.frontends.flex import flex_attention
from ..._attention.program.registers import Unsupported
from ..._attention.slow_path import refusing_slow_path
from ..._runtime import torch_private as private
from ..._runtime.backend import backend_for
from .choice import has_kernel

_FUNCTION: Any = torch_module.flex_attention
_torch_flex_attention = types.FunctionType(
    _FUNCTION.__code__, _FUNCTION.__globals__, argdefs=_FUNCTION.__defaults__
)
_torch_flex_attention.__kwdefaults__ = _FUNCTION.__kwdefaults__


def install(undo: ExitStack) -> None:
    # The new body looks its one global up in torch's module.
    _FUNCTION.__globals__[_ascend_flex_attention.__name__] = _ascend_flex_attention
    undo.callback(setattr, _FUNCTION, "__code__", _FUNCTION.__code__)
    _FUNCTION.__code__ = _body.__code__


def _body(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any,
    block_mask: Any,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
    kernel_options: Any,
    **options: Any,
) -> Any:
    """The defaults remain those of torch's function."""
    args = query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options
    return _ascend_flex_attention(args, options)


def _ascend_flex_attention(args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    query, key, value, _, block_mask, _, enable_gqa, *_ = args
    if _is_ours(query, key, value, block_mask, enable_gqa):
        trains = query.requires_grad or key.requires_grad or value.requires_grad
        try:
            # Our loop is the only way to train on a CPU, and a traced call cannot turn back.
            if (trains and query.is_cpu) or torch.compiler.is_dynamo_compiling():
                return flex_attention(*args, **options)
            with refusing_slow_path():
                return flex_attention(*args, **options)
        except (TypeError, ValueError, Unsupported):
            pass  # torch serves the call, or says what is wrong its own way.
    return _torch_flex_attention(*args, **options)


def _is_ours(query: Any, key: Any, value: Any, block_mask: Any, enable_gqa: bool) -> bool:
    """Ours broadcasts more freely than torch's, which has to raise for those calls."""
    tensors = query, key, value
    if not all(private.is_plain(t) and t.dim() == 4 and t.dtype == query.dtype for t in tensors):
        return False
    if key.shape[:2] != value.shape[:2] or not (enable_gqa or query.shape[1] == key.shape[1]):
        return False
    if query.shape[0] != key.shape[0] and (
        key.shape[0] != 1 or block_mask is None or block_mask.shape[0] != query.shape[0]
    ):
        return False
    device = query.device.type
    autocast = device in ("cpu", "npu") and torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if autocast else query.dtype
    return query.dtype != torch.float64 and has_kernel(
        _backend_of(query.device, dtype), dtype, query.shape[3], value.shape[3]
    )


@private.run_while_tracing
def _backend_of(device: torch.device, dtype: torch.dtype) -> str:
    return backend_for(torch.empty(0, dtype=dtype, device=device))
