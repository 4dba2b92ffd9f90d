"""The usual call: dense sequences with no option but a scale and causality, and no derivative.

Between a model's layers every line of Python comes from memory again, and the op's general way then
takes longer than the kernel of a decoding step. This way reaches the same kernel in half the time.
It decides nothing: on any doubt it declines, and the op serves the call or says what is wrong.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._runtime.launch import DTYPE_CODES, kernels
from .._runtime.layout import empty
from .._runtime.registration import backend_if_plain
from . import native
from .checks import MAX_TOKENS

_TYPES = torch.float32, torch.bfloat16, torch.float16


def attend_if_usual(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    grouped: bool,
    scale: float | None,
    max_diagonal: int | None,
) -> tuple[Tensor, Tensor] | None:
    """out and lse, both contiguous, or None. Only the two numbers need have been checked."""
    if (backend := backend_if_plain(query, key, value)) is None:
        return None
    try:
        batch, heads, tokens, width = query.shape
        key_batch, key_heads, keys, key_width = key.shape
        value_batch, value_heads, values, value_width = value.shape
    except ValueError:  # Another rank.
        return None
    dtype, rows = query.dtype, heads * tokens
    if not (
        dtype is key.dtype is value.dtype in _TYPES
        and batch == key_batch == value_batch > 0
        and key_heads == value_heads > 0
        and (heads == key_heads or (grouped and heads > 0 and heads % key_heads == 0))
        and 0 < tokens <= MAX_TOKENS
        and 0 < keys == values <= MAX_TOKENS
        and width == key_width > 0
        and value_width > 0
        and query.is_contiguous()
        and (backend == "cpu" or _suits_ascend(key, value))
    ):
        return None
    strides = rows * value_width, tokens * value_width, value_width, 1
    out = empty(query, (batch, heads, tokens, value_width), dtype, strides)
    lse = empty(query, (batch, heads, tokens), torch.float32, (rows, tokens, 1))
    native.launcher(kernels[backend].attention, "lse", "max_diagonal")(
        DTYPE_CODES[dtype], batch, heads, key_heads, tokens, batch, keys, width, value_width,
        query, key, value, 1 / math.sqrt(width) if scale is None else scale, out, lse,
        native.OPEN if max_diagonal is None else native.near(max_diagonal),
    )  # fmt: skip
    return out, lse


def _suits_ascend(key: Tensor, value: Tensor) -> bool:
    adjacent = key.stride(3) == value.stride(3) == 1
    return adjacent and native.fits_ascend(key.dtype, key.shape[3], value.shape[3])
