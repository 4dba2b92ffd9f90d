"""What a layer's config tells of the model around it."""

from __future__ import annotations

from typing import Any

from transformers import AttentionMaskInterface, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ..._runtime.torch_private import run_while_tracing

# Names of config classes. It only grows, so threads and recomputed layers all find the same.
_MADE_CAUSAL_MASKS: set[str] = set()


@run_while_tracing
def note_causal_mask(config_class: str) -> None:
    _MADE_CAUSAL_MASKS.add(config_class)


@run_while_tracing
def _is_known_as_causal(config_class: str, model_type: str) -> bool:
    return config_class in _MADE_CAUSAL_MASKS or model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def has_causal_layers(config: Any) -> bool:
    """False for vision towers and other encoders, some of which carry a causal flag by mistake."""
    return (
        not isinstance(config, PreTrainedConfig)
        or _is_known_as_causal(type(config).__name__, type(config).model_type)
        or (hasattr(config, "use_cache") and getattr(config, "is_decoder", True))
    )


def gets_foreign_boundaries(config: Any) -> bool:
    """A vision or audio tower is handed the text's. It passes its own to flash attention alone."""
    return (
        (hasattr(config, "patch_size") or hasattr(config, "num_mel_bins"))
        and not has_causal_layers(config)
        and "flash" not in (config._attn_implementation or "")
    )


@run_while_tracing
def makes_masks(implementation: str | None) -> bool:
    return implementation is None or implementation in AttentionMaskInterface()
