"""The attention function. A mask says what is visible, as in "eager", whatever the flags say."""

from __future__ import annotations

from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._attention.frontends.inputs import check_number, dropout_options, is_zero, prepare
from ..._attention.ops import fused_attention
from ..._attention.problem import Problem
from ..._attention.program.builtin import same_document
from ..._attention.reference import dense
from ..._attention.usual import attend_if_usual
from ..._runtime.torch_private import run_while_tracing
from .capture import is_capturing_weights, outside_checkpoints
from .configs import gets_foreign_boundaries
from .fields import Fields
from .mask import LazyMask
from .packing import ARGUMENTS, Packing, find_packing, refuse_documents
from .unmasked import without_mask

_OP = 'attn_implementation="ascend"'
# Arguments that change the result and that the op is not given.
_REFUSED = {
    "block_indices": "block-sparse attention",
    "block_table": "reading transformers' pages in place",
    "head_mask": "masking heads",
    "sinks": "sinks that vary by token",
}
_BOUNDARIES = "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx"
_PACKED_CHUNKS = "chunked attention over packed documents needs position_ids and use_cache=False"


def attend(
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
    """A function for AttentionInterface. It gives [batch, tokens, heads, width], and weights."""
    _refuse(module, attention_mask, kwargs)
    scale = None if scaling is None else check_number(_OP, "scaling", scaling)
    if (
        position_bias is softcap is s_aux is None
        and is_zero(dropout)
        and _is_plain_step(attention_mask, query, key, kwargs)
        and (result := attend_if_usual(query, key, value, True, scale, None))
    ):
        return result[0].transpose(1, 2), None
    query, key, value = prepare(_OP, query, key, value, query.shape[1] > key.shape[1])
    fields, (documents, bounds) = _visible(module, query, key, attention_mask, is_causal, kwargs)
    if position_bias is not None:
        fields = {**fields, "mask": _combine(fields.get("mask"), _with_four_axes(position_bias))}
    p = Problem(
        query,
        key,
        value,
        sinks=s_aux,
        scale=scale,
        softcap=softcap,
        tokens_first=True,
        deterministic=bool(kwargs.get("deterministic")),
        **fields,
    )
    weights = None
    if kwargs.get("output_attentions"):
        weights = _weights(p, documents, bounds)
    elif is_capturing_weights():
        with outside_checkpoints(module):
            weights = _weights(p, documents, bounds)

    flatten = bounds is not None and (query.shape[0] == 1 or p.mask is None)
    if flatten:
        p = _in_one_row(p, bounds)
    elif documents is not None:
        p = same_document(p, documents)
    if dropping := dropout_options(_OP, dropout, p.query):
        p = p.replace(**dropping)
    out = fused_attention(p)[0].transpose(1, 2)
    return out.view(query.shape[0], query.shape[2], *out.shape[2:]) if flatten else out, weights


def _is_plain_step(mask: Any, query: Tensor, key: Tensor, kwargs: dict[str, Any]) -> bool:
    """Whether this is one new token that sees the whole cache, and no weights are wanted."""
    if torch.compiler.is_dynamo_compiling() or type(mask) is not LazyMask:
        return False
    if mask.fields or mask.filled is not None or not kwargs.keys().isdisjoint(_BOUNDARIES):
        return False
    if kwargs.get("output_attentions") or is_capturing_weights():
        return False
    shape = query.shape
    return shape[2] == 1 and mask.extent == (shape[0], 1, 1, key.shape[2])


def _refuse(module: torch.nn.Module, mask: Tensor | None, kwargs: dict[str, Any]) -> None:
    for name, feature in _REFUSED.items():
        if kwargs.get(name) is not None:
            raise _unsupported(module, feature, name)
    if mask is None and kwargs.get("indices") is not None:  # Models also put them into the mask.
        raise _unsupported(module, "choosing keys without a mask", "indices")
    if kwargs.get("cache") is not None and "read_index" in kwargs:
        raise _unsupported(module, "appending to transformers' pages", "cache")
    # context_parallel shards the tokens, and replaces this function by one that gathers them.
    if isinstance(functional.scaled_dot_product_attention, FunctionType) and _is_context_parallel():
        raise NotImplementedError(
            f"{_OP} does not support torch's context_parallel, under which each rank would see "
            'only its own tokens; use "sdpa", or torch_ascend_ops.ring_attention'
        )


@run_while_tracing
def _is_context_parallel() -> bool:
    module = getattr(functional.scaled_dot_product_attention, "__module__", None)
    return str(module).startswith("torch.distributed")


def _unsupported(module: torch.nn.Module, feature: str, name: str) -> NotImplementedError:
    return NotImplementedError(
        f'{_OP} does not support {feature}, but {type(module).__name__} passes {name}; use "eager"'
    )


def _visible(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    mask: Tensor | None,
    is_causal: bool | None,
    kwargs: dict[str, Any],
) -> tuple[Fields, Packing]:
    batch, _, queries, _ = query.shape
    keys = key.shape[2]
    bounded = any(name in kwargs for name in _BOUNDARIES)
    if bounded and gets_foreign_boundaries(getattr(module, "config", None)):
        kwargs = {name: value for name, value in kwargs.items() if name not in ARGUMENTS}
    if mask is None:
        fields, by_position = without_mask(module, is_causal, queries, keys, kwargs)
        return fields, find_packing(query, keys, None, by_position, kwargs)
    if not isinstance(mask, LazyMask):
        fields = {"mask": _read_mask(mask)}
        if "read_index" not in kwargs:
            return fields, find_packing(query, keys, None, False, kwargs)
        # Continuous batching pads its requests, and tells of a window only through the mask.
        bounds = kwargs["cu_seq_lens_q"].int(), kwargs["cu_seq_lens_k"].int()
        return {**fields, "max_diagonal": 0, "align_ends": True}, (None, bounds)

    # Dynamo would compile again for each extent, but can leave a shape open.
    shape = mask.shape if torch.compiler.is_compiling() else mask.extent
    fields, fits = mask.fields, shape == (batch, 1, queries, keys) and mask.filled is None
    if fits and queries == 1 and not bounded:
        return fields, (None, None)
    packing = _packing(mask, query, keys, kwargs)
    if mask.chunked:
        refuse_documents(packing, batch, _PACKED_CHUNKS)
    if packing[0] is not None or packing[1] is not None:
        fits = fits and queries == keys and "key_begins" not in fields and "key_ends" not in fields
    elif not fields and mask.filled is None:
        fits = True  # It hides nothing, whatever its shape.
    return fields if fits else {"mask": mask.values()[..., :keys]}, packing


def _packing(mask: LazyMask, query: Tensor, keys: int, kwargs: dict[str, Any]) -> Packing:
    """Reading boundaries waits for the device, so the layers that share a mask do it once."""
    documents = mask.documents if mask.filled is None else None  # Else its values have them.
    by_position = mask.may_be_packed and mask.documents is None
    if torch.compiler.is_compiling():
        return find_packing(query, keys, documents, by_position, kwargs)
    given = [documents, *map(kwargs.get, ARGUMENTS)]
    source = query.shape, keys, [id(x) for x in given]
    if (known := mask.packing) is None or known[0] != source:
        packing = find_packing(query, keys, documents, by_position, kwargs)
        known = mask.packing = source, packing, given  # `given` keeps the ids in use.
    return known[1]


def _read_mask(mask: Tensor) -> Tensor:
    if not isinstance(mask, Tensor) or (mask.dim() == 2 and not mask.is_floating_point()):
        got = "a padding mask with 2 axes" if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(
            f"{_OP}: attention_mask must be made by the mask function of that name, or broadcast "
            f"to [batch, heads, queries, keys], got {got}"
        )
    return _with_four_axes(mask)


def _with_four_axes(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() >= 4 else tensor[(None,) * (4 - tensor.dim())]


def _combine(mask: Tensor | None, other: Tensor) -> Tensor:
    """One mask that does what both do. `other` is boolean only if `mask` is."""
    if mask is None:
        return other
    if mask.dtype != torch.bool:
        return mask + other
    return mask & other if other.dtype == torch.bool else torch.where(mask, other, -torch.inf)


def _in_one_row(p: Problem, bounds: Any) -> Problem:
    query, key, value = [
        t.transpose(1, 2).flatten(0, 1).transpose(0, 1)[None] for t in (p.query, p.key, p.value)
    ]
    return p.replace(
        query=query, key=key, value=value, query_bounds=bounds[0], key_bounds=bounds[1]
    )


def _weights(p: Problem, documents: Tensor | None, bounds: Any) -> Tensor:
    """The probabilities before dropout, which the kernels never hold all at once."""
    if documents is not None:
        together = documents[:, None, :, None] == documents[:, None, None]
        p = p.replace(mask=together if p.mask is None else _combine(together, p.mask))
    elif bounds is not None:
        p = _in_one_row(p, bounds)
    return dense.weights(p)
