"""Packed causal documents, through flash_attn_varlen_func and flex_attention."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.functional import scaled_dot_product_attention as sdpa

from torch_ascend_ops import flex_attention
from torch_ascend_ops.flash_attn import flash_attn_varlen_func

from .harness import Case, Contest, random_tensor

DOCUMENTS, LENGTH, HEADS, WIDTH = 16, 256, 8, 64
TOKENS = DOCUMENTS * LENGTH

_LOOP, _MASKED, _COMPILED = "sdpa on each", "sdpa with a mask", "compiled flex_attention"


def _inputs(device: torch.device) -> list[Tensor]:
    return [random_tensor((1, HEADS, TOKENS, WIDTH), torch.float32, device) for _ in range(3)]


def _each_document(*inputs: Tensor) -> list[Tensor]:
    documents = zip(*(tensor.split(LENGTH, 2) for tensor in inputs), strict=True)
    return [sdpa(*document, is_causal=True) for document in documents]


def _varlen(device: torch.device) -> Contest:
    inputs = _inputs(device)
    packed = [tensor[0].transpose(0, 1).contiguous() for tensor in inputs]
    bounds = torch.arange(0, TOKENS + 1, LENGTH, dtype=torch.int32, device=device)

    def check(ours: Tensor, outs: list[Tensor]) -> None:
        torch.testing.assert_close(ours, torch.cat(outs, 2)[0].transpose(0, 1))

    ours = partial(flash_attn_varlen_func, *packed, bounds, bounds, LENGTH, LENGTH, causal=True)
    return Contest(ours, {_LOOP: partial(_each_document, *inputs)}, check=check)


def _flex(device: torch.device) -> Contest:
    inputs, document = _inputs(device), torch.arange(TOKENS, device=device) // LENGTH

    def visible(batch: Tensor, head: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (document[q_idx] == document[kv_idx]) & (q_idx >= kv_idx)

    mask = torch_flex.create_mask(visible, 1, 1, TOKENS, TOKENS, device)
    blocks = torch_flex.create_block_mask(visible, None, None, TOKENS, TOKENS, device)
    peers = {
        _MASKED: partial(sdpa, *inputs, mask),
        _COMPILED: partial(torch.compile(torch_flex.flex_attention), *inputs, block_mask=blocks),
    }
    return Contest(partial(flex_attention, *inputs, block_mask=blocks), peers)


_SHAPE = f"{DOCUMENTS} of {LENGTH} tokens, {HEADS} heads of {WIDTH}, float32"
CASES = [
    Case(f"documents varlen {_SHAPE}", _varlen, {_LOOP: 1.2}, devices=("cpu",)),
    Case(f"documents flex {_SHAPE}", _flex, {_MASKED: 4.0}, devices=("cpu",)),
]
