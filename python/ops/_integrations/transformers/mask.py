"""transformers' attention masks, kept as the op's arguments for as long as nobody reads them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from ..._attention.problem import Problem
from ..._attention.reference import dense
from ..._runtime.torch_private import VIEW_QUERIES
from .configs import has_causal_layers, note_causal_mask
from .fields import Fields, describe
from .pattern import read_pattern

# What models and Dynamo ask of a tensor without reading it.
_PROPERTIES = (
    "shape ndim dtype device layout requires_grad grad "
    "is_leaf is_mkldnn is_nested is_quantized is_sparse"
)
_METHODS = "dim size stride storage_offset untyped_storage is_conj is_neg"
_READ_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    *VIEW_QUERIES,
}


class LazyMask(Tensor):
    """To a model, the additive mask of "eager". It is filled in if the model computes with it."""

    fields: Fields
    extent: tuple[int, ...]  # Its shape, which takes microseconds to ask a subclass for.
    documents: Tensor | None  # [batch, tokens], each token's, if they are packed.
    may_be_packed: bool  # Causal, and made with no attention_mask and no earlier tokens.
    chunked: bool  # Its chunks count from a row's first token, not from a document's.
    packing: Any  # What the first layer found out about documents, for the others.
    filled: Tensor | None  # Once there, it is the truth: the model may have written to it.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.contiguous and args[0].filled is None:
            return args[0]
        if func in _READ_NO_VALUES:
            return super().__torch_function__(func, types, args, kwargs or {})
        return func(*_filled(args), **{name: _filled(x) for name, x in (kwargs or {}).items()})

    def values(self) -> Tensor:
        if self.filled is None:
            like = torch.empty((), dtype=self.dtype, device=self.device)
            self.filled = _additive(self.fields, self.documents, self.shape, like).contiguous()
        return self.filled


def _filled(argument: Any) -> Any:
    if isinstance(argument, LazyMask):
        return argument.values()
    if type(argument) in (list, tuple):
        return type(argument)([_filled(x) for x in argument])
    return argument


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **kwargs: Any,
) -> Tensor | None:
    """A function for AttentionMaskInterface."""
    config, causal = kwargs.get("config"), "allow_is_bidirectional_skip" not in kwargs
    if causal:
        note_causal_mask(type(config).__name__)
    fields = documents = None
    if (pattern := read_pattern(mask_function, kwargs.get("use_vmap", False))) is not None:
        fields = describe(pattern, batch_size, q_length, kv_length, device, **kwargs)
        documents = pattern.documents
    if fields is None:
        options = {**kwargs, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        seen = masking_utils.sdpa_mask(
            batch_size=batch_size,
            q_length=q_length,
            kv_length=kv_length,
            mask_function=mask_function,
            device=device,
            **options,
        )
        fields, documents = {"mask": seen}, None

    may_skip = kwargs.get("allow_is_bidirectional_skip") and not fields and documents is None
    if may_skip and not has_causal_layers(config):  # Else None would pass for a dropped mask.
        return None
    shape = batch_size, 1, q_length, kv_length
    # NaN gives away any reader that gets round __torch_function__.
    unfilled = torch.full((), torch.nan, dtype=dtype, device=device)
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return _additive(fields, documents, shape, unfilled)
    mask = unfilled.expand(shape).as_subclass(LazyMask)
    mask.fields, mask.documents, mask.packing, mask.filled = fields, documents, None, None
    mask.extent = shape
    chunk = kwargs.get("local_size") if pattern is None else None
    mask.chunked = (
        chunk is not None
        and chunk == getattr(config, "attention_chunk_size", None)
        and kwargs.get("allow_is_causal_skip", True)  # transformers clears it when it packs.
        and chunk < kv_length
    )
    mask.may_be_packed = causal and kwargs.get("attention_mask") is None and q_length == kv_length
    return mask


def _additive(fields: Fields, documents: Tensor | None, shape: Any, like: Tensor) -> Tensor:
    zero = like.new_zeros(())
    if not fields and documents is None:
        return zero.expand(shape)
    batch, _, queries, keys = shape
    query, key = zero.expand(batch, 1, queries, 1), zero.expand(batch, 1, keys, 1)
    seen = dense.visible(Problem(query, key, key, **fields))
    if documents is not None:
        seen = seen & (documents[:, None, :, None] == documents[:, None, None])
    return torch.where(seen, zero, torch.finfo(like.dtype).min).expand(shape)
