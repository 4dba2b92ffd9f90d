"""flash_attention as an attention implementation of Hugging Face transformers."""

from typing import Any

import torch
from torch import Tensor

from .._runtime.torch_private import run_while_tracing
from .flash import flash_attention

_NAME = "ascend"
# Arguments that change the result and that flash_attention has no counterpart for.
_REFUSED = {
    "block_indices": "block-sparse attention",
    "sinks": "sinks that vary by token",
}


def register_transformers_attention() -> None:
    """Lets transformers models take `attn_implementation="ascend"`."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
    except ImportError as error:
        raise ImportError(
            "register_transformers_attention needs transformers: pip install 'transformers>=5'"
        ) from error
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _mask)  # Without it, padding is silently ignored.


def _mask(*, config: Any = None, **kwargs: Any) -> Tensor | None:
    from transformers.masking_utils import eager_mask, sdpa_mask

    if not _takes_sdpa_masks(type(config)):
        return eager_mask(**kwargs)
    # No mask is to mean that the last query sees the last key, which is untrue of a static cache.
    if kwargs["q_length"] not in (1, kwargs["kv_length"]):
        kwargs["allow_is_causal_skip"] = False
    return sdpa_mask(**kwargs)


@run_while_tracing
def _takes_sdpa_masks(config_class: type) -> bool:
    """Whether the model copes with boolean masks, and with None in place of a causal one.

    The others, such as Bloom, may add the mask to scores of their own. They get the additive mask
    of "eager", which is right for every model but hides causality from the tile loop.
    """
    from transformers import PreTrainedModel

    models, pending = [], [PreTrainedModel]
    while pending:
        model = pending.pop()
        pending += model.__subclasses__()
        if model.config_class is config_class:
            models.append(model)
    return bool(models) and all(
        m._supports_sdpa and m._can_set_attn_implementation() for m in models
    )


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
) -> tuple[Tensor, None]:
    for name, feature in _REFUSED.items():
        if kwargs.get(name) is not None:
            raise NotImplementedError(
                f'attn_implementation="{_NAME}" does not support {feature}, but '
                f'{type(module).__name__} passes {name}; use "eager"'
            )
    is_causal = attention_mask is None and _causal_without_mask(module, is_causal)
    if position_bias is not None:
        attention_mask = _add_bias(attention_mask, position_bias)
    out = flash_attention(
        query,
        key,
        value,
        attention_mask,
        dropout,
        is_causal,
        scaling,
        enable_gqa=query.size(-3) > key.size(-3),
        q_offset=key.size(-2) - query.size(-2) if is_causal else 0,
        softcap=softcap,
        sinks=s_aux,
    )
    return out.transpose(1, 2).contiguous(), None


def _causal_without_mask(module: torch.nn.Module, is_causal: bool | None) -> bool:
    config = getattr(module, "config", None)
    if is_causal is None:
        is_causal = getattr(module, "is_causal", config is not None)
    # A model that gets the masks of "eager" never leaves causality to this flag.
    return bool(is_causal) and (config is None or _takes_sdpa_masks(type(config)))


def _add_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask
