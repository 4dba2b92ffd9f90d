"""flash-attn's seven functions, and its separate passes, which ring libraries call.

ring-flash-attn reads the passes' parameters with `inspect.getfullargspec`, so they are plain
functions.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .._attention.frontends import flash_attn as _calls
from .._attention.frontends import flash_attn_passes as _passes
from .._attention.frontends.refusals import RefusedValue
from ._functions import *  # noqa: F403
from ._functions import __all__ as __all__

USE_TRITON_ROCM = False


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`flash_attn_func`'s forward pass.

    Returns:
        `out`, `lse`, an empty tensor in place of the probabilities, and the `rng_state` with which
        `_flash_attn_backward` drops the same weights.
    """
    window = window_size_left, window_size_right
    shared = dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, False, None
    p = _calls.dense_problem(_calls.Options("_flash_attn_forward", *shared), q, k, v)
    return _passes.forward(p)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`flash_attn_varlen_func`'s forward pass, with the results of `_flash_attn_forward`.

    Args:
        leftpad_k, seqused_k: int32 `[batch]`. Counting from its first key, a sequence uses those
            from `leftpad_k` up to `seqused_k`.
        zero_tensors: not read. Every element of the results is written.
        num_splits: 0 or 1 with a `block_table`, as in flash-attn. The kernels choose the splits.
    """
    op, window = "_flash_attn_varlen_forward", (window_size_left, window_size_right)
    if block_table is not None and num_splits > 1:
        raise RefusedValue(f"{op}: num_splits > 1 is not supported with pages, got {num_splits}")
    shared = dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, False, None
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    packing = _calls.Packing(*lengths, block_table, seqused_k, leftpad_k)
    return _passes.forward(_calls.varlen_problem(_calls.Options(op, *shared), q, k, v, packing))


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Writes the gradients to dq, dk and dv, and returns `(dout * out).sum(-1)` in lse's shape.

    `out` and `softmax_lse` may be those of more keys than k. The gradients are then k's share.
    """
    op, window = "_flash_attn_backward", (window_size_left, window_size_right)
    shared = 0.0, softmax_scale, causal, window, softcap, alibi_slopes, deterministic, None
    p = _calls.dense_problem(_calls.Options(op, *shared), q, k, v)
    return _passes.backward(op, p, dout, out, softmax_lse, (dq, dk, dv), dropout_p, rng_state)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """`_flash_attn_backward` for sequences that lie end to end."""
    op, window = "_flash_attn_varlen_backward", (window_size_left, window_size_right)
    shared = 0.0, softmax_scale, causal, window, softcap, alibi_slopes, deterministic, None
    packing = _calls.Packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    p = _calls.varlen_problem(_calls.Options(op, *shared), q, k, v, packing)
    return _passes.backward(op, p, dout, out, softmax_lse, (dq, dk, dv), dropout_p, rng_state)


# flash-attn's names for the passes as torch.compile sees them.
_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


def _get_block_size_n(
    device: torch.device, head_dim: int, is_dropout: bool, is_causal: bool
) -> int:
    """Callers import it to decode the matrix of probabilities."""
    raise NotImplementedError("the kernels return no matrix of probabilities, so it has no blocks")
