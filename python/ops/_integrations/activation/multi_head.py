"""The inference path of nn.MultiheadAttention and nn.TransformerEncoder.

It is one op of torch's, which forms the whole matrix of scores. Their other path calls
scaled_dot_product_attention.
"""

from __future__ import annotations

import itertools
import math
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, linear, relu

from ..._attention.ops import fused_attention
from ..._attention.problem import Problem
from ..._runtime import npu
from ..._runtime import torch_private as private
from .choice import FORMULA, is_ours
from .dispatcher import hook_before_device

_ATTENTION = private.aten_op("_native_multi_head_attention")
_LAYER = private.aten_op("_transformer_encoder_layer_fwd")
_BY_QUERY_AND_KEY, _BY_BATCH_AND_KEY, _BY_ALL = range(3)  # torch's mask_type.


def install(undo: ExitStack) -> None:
    hook_before_device(undo, _ATTENTION, _attention)
    if npu.cards():  # torch's layer calls the op above, but torch_npu would move it to the CPU.
        hook_before_device(undo, _LAYER, _layer)


def _layer(x: Tensor, *args: Any) -> Tensor | None:
    """nn.TransformerEncoderLayer. The dispatcher leaves out trailing arguments that are None."""
    uses_gelu, norm_first, eps = args[6:9]
    norms, dense = (args[9:11], args[11:13]), args[13:17]
    mask, mask_type = (*args[17:], None, None)[:2]
    attention: tuple[Any, ...] = (*args[:6], mask, False, False, mask_type)

    def norm(x: Tensor, number: int) -> Tensor:
        weight, bias = norms[number]
        return layer_norm(x, [x.size(-1)], weight, bias, eps)

    def feed_forward(x: Tensor) -> Tensor:
        return linear((gelu if uses_gelu else relu)(linear(x, *dense[:2])), *dense[2:])

    y = norm(x, 0) if norm_first else x
    if (attended := _attend(y, y, y, *attention)) is None:
        return None
    x = x + attended if norm_first else norm(x + attended, 0)
    return x + feed_forward(norm(x, 1)) if norm_first else norm(x + feed_forward(x), 1)


def _attention(*args: Any) -> tuple[Tensor, None] | None:
    out = _attend(*args)
    return None if out is None else (out, None)


def _attend(
    x: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> Tensor | None:
    """x is [batch, tokens, width], or nested. None if the call stays with torch."""
    if need_weights or x.dim() != 3 or x.size(2) != width:
        return None
    if heads < 1 or width % heads or in_weight.shape != (3 * width, width) or not x.numel():
        return None
    alone = x is key is value  # Not under autocast, which converts each.
    if x.is_nested or key.is_nested or value.is_nested:
        if mask is not None or not alone:
            return None
    elif not x.shape == key.shape == value.shape:
        return None
    rows = x.unbind() if x.is_nested else ()
    split = (max(rows, key=len)[None] if rows else x).unflatten(2, (heads, -1)).transpose(1, 2)
    if not is_ours(split, split, split, FORMULA):
        return None
    if mask is not None and (mask := _visible(mask, mask_type, split)) is None:
        return None

    if alone:
        parts = linear(torch.cat(rows)[None] if rows else x, in_weight, in_bias).chunk(3, 2)
    else:
        parts = tuple(map(linear, (x, key, value), in_weight.chunk(3), in_bias.chunk(3)))
    q, k, v = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in parts)
    lengths, bounds = [len(row) for row in rows], None
    if rows:
        bounds = torch.tensor(
            [0, *itertools.accumulate(lengths)], dtype=torch.int32, device=x.device
        )
    p = Problem(q, k, v, mask, query_bounds=bounds, key_bounds=bounds, tokens_first=True)
    out, lse = fused_attention(p)
    if mask is not None:  # As in torch, on this path a query that sees no key gives NaN.
        out.masked_fill_((lse == -math.inf)[..., None], math.nan)
    out = linear(out.transpose(1, 2).flatten(2), out_weight, out_bias)
    return torch.nested.as_nested_tensor(list(out[0].split(lengths))) if rows else out


def _visible(mask: Tensor, mask_type: int | None, query: Tensor) -> Tensor | None:
    """Here torch hides a key wherever the mask is not zero, whatever its dtype."""
    batch, heads, tokens, _ = query.shape
    if mask_type == _BY_BATCH_AND_KEY and mask.shape == (batch, tokens):
        mask = mask[:, None, None]
    elif mask_type == _BY_QUERY_AND_KEY and mask.shape == (tokens, tokens):
        mask = mask[None, None]
    elif mask_type != _BY_ALL or mask.shape != (batch, heads, tokens, tokens):
        return None
    return mask[tuple(slice(None if stride else 1) for stride in mask.stride())] == 0
