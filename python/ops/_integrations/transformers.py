"""The fused op as an attention implementation of Hugging Face transformers.

"eager" is the truth. Like it, we take causality from the mask alone, never from a module's flag.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from .._attention.frontends.inputs import dropout_options, prepare
from .._attention.frontends.sdpa import flash_attention
from .._attention.ops import fused_attention
from .._attention.problem import Problem
from .transformers_mask import LazyMask, Visible, make_mask

_NAME = "ascend"
# Arguments that change the result and that the op has no counterpart for.
_REFUSED = {
    "block_indices": "block-sparse attention",
    "sinks": "sinks that vary by token",
}


def register_transformers_attention(*, continuous_batching: bool = False) -> None:
    """Lets transformers models take `attn_implementation="ascend"`.

    Args:
        continuous_batching: also serve the name "paged|eager", in the whole process.
            `generate_batch` takes that name, and none of ours.
    """
    try:
        from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
    except ImportError as error:
        raise ImportError(
            "register_transformers_attention needs transformers: pip install 'transformers>=5'"
        ) from error
    for name in [_NAME, "paged|eager"] if continuous_batching else [_NAME]:
        AttentionInterface.register(name, _attention)
        AttentionMaskInterface.register(name, make_mask)  # Without it, padding is silently ignored.
    _extend_class_tables(PreTrainedModel)


@functools.cache
def _extend_class_tables(base: Any) -> None:
    """Gives our name the "eager" class in models, like GPT-Neo, that look one up by the name.

    transformers has no hook for that, so this wraps the method that vets the name.
    """
    vet = base.get_correct_attn_implementation

    @functools.wraps(vet)
    def extend_and_vet(model: Any, *args: Any, **kwargs: Any) -> str:
        if (name := vet(model, *args, **kwargs)) == _NAME:
            for cls in type(model).__mro__:
                for key, table in getattr(sys.modules.get(cls.__module__), "__dict__", {}).items():
                    if key.endswith("_ATTENTION_CLASSES") and "eager" in table:
                        table.setdefault(_NAME, table["eager"])
        return name

    base.get_correct_attn_implementation = extend_and_vet


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    _refuse(module, kwargs)
    mask, wants_weights = attention_mask, kwargs.get("output_attentions")
    if "read_index" in kwargs and mask is not None:
        p = _problem(query, key, value, 0.0, scaling, softcap, s_aux)
        return _attend_requests(p, _add_bias(mask, position_bias), kwargs), None
    if isinstance(mask, LazyMask) and mask.hides_nothing and mask.filled is None:
        mask = None  # As in most steps of decoding.
    elif isinstance(mask, LazyMask):
        fits = mask.shape == (query.shape[0], 1, query.shape[2], key.shape[2])
        if (
            fits
            and mask.filled is None
            and not wants_weights
            and (position_bias is None or mask.visible.bounds is None)
        ):
            p = _problem(query, key, value, dropout, scaling, softcap, s_aux)
            return _attend(p, mask.visible, position_bias), None
        mask = mask.values()[..., : key.shape[2]]
    mask = _add_bias(mask, position_bias)
    out = flash_attention(
        query,
        key,
        value,
        mask,
        dropout,
        False,
        scaling,
        query.shape[-3] > key.shape[-3],
        softcap=softcap,
        sinks=s_aux,
    )
    weights = _weights(query, key, mask, scaling, softcap, s_aux) if wants_weights else None
    return out.transpose(1, 2).contiguous(), weights


def _attend_requests(p: Problem, mask: Tensor | None, kwargs: dict[str, Any]) -> Tensor:
    """Continuous batching packs its requests, and tells of a window only through the mask."""
    p = p.replace(
        query_bounds=kwargs["cu_seq_lens_q"].int(),
        key_bounds=kwargs["cu_seq_lens_k"].int(),
        mask=mask,
        max_diagonal=0,
        align_ends=True,
    )
    return fused_attention(p)[0].transpose(1, 2)


def _refuse(module: torch.nn.Module, kwargs: dict[str, Any]) -> None:
    for name, feature in _REFUSED.items():
        if kwargs.get(name) is not None:
            raise NotImplementedError(
                f'attn_implementation="{_NAME}" does not support {feature}, but '
                f'{type(module).__name__} passes {name}; use "eager"'
            )


def _problem(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Problem:
    tensors = prepare(_NAME, query, key, value, query.shape[1] > key.shape[1])
    return Problem(
        *tensors, sinks=sinks, scale=scale, softcap=softcap, dropout_p=dropout, tokens_first=True
    )


def _attend(p: Problem, visible: Visible, bias: Tensor | None) -> Tensor:
    """[batch, tokens, heads, width]."""
    batch, heads, tokens, _ = p.query.shape
    first, last, align_ends, begins, ends, bounds, mask = visible
    if bounds is not None:
        p = Problem(*[t.transpose(1, 2).flatten(0, 1).transpose(0, 1)[None] for t in p[:3]], *p[3:])
    if p.dropout_p:
        p = p.replace(**dropout_options(_NAME, p.dropout_p, p.query))
    p = p.replace(
        mask=_add_bias(mask, bias),
        query_bounds=bounds,
        key_bounds=bounds,
        key_begins=begins,
        key_ends=ends,
        min_diagonal=first,
        max_diagonal=last,
        align_ends=align_ends,
    )
    out = fused_attention(p)[0].transpose(1, 2)
    return out if bounds is None else out.view(batch, tokens, heads, -1)


def _add_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask


def _weights(
    query: Tensor,
    key: Tensor,
    mask: Tensor | None,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """The probabilities before dropout, which the kernels never hold all at once."""
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = query.float() @ key.float().mT * (query.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    if mask is not None:
        scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], 3)
    return scores.softmax(3)[..., : key.shape[2]].to(query.dtype)
