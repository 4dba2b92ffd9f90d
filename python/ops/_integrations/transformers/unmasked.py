"""What a layer sees when it gets no mask.

Either the model made none, because the layer sees everything, or the mask was lost: a wrapper
dropped it, or goes by a name for which transformers makes none. Then the layer's flag, window and
positions are all that is left, as with flash attention.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..._runtime.torch_private import require
from .configs import has_causal_layers, makes_masks
from .fields import Fields, diagonals

_REMEDY = (
    "A wrapper must pass the mask on. One with a name of its own also needs "
    'AttentionMaskInterface.register(name, AttentionMaskInterface()["ascend"])'
)


def without_mask(
    module: Any, is_causal: bool | None, queries: int, keys: int, kwargs: dict[str, Any]
) -> tuple[Fields, bool]:
    """The fields, and whether positions that start again mean packed documents."""
    config, flag = getattr(module, "config", None), _flag(module)
    causal = _means_its_flag(module, config) if is_causal is None and flag else bool(is_causal)
    window = kwargs.get("sliding_window")
    if window is None or (queries != keys and not causal):  # Those queries have no diagonal.
        left = right = None
    else:
        left, right = window if isinstance(window, (tuple, list)) else (window - 1, window - 1)
    first = None if left is None or left < 0 else -left
    last = 0 if causal else None if right is None or right < 0 else right
    fields = diagonals(first, last)
    if not causal:
        return fields, flag is not None and hasattr(config, "use_cache")
    if window is None:
        _refuse_lost_window(module, config, keys)
    if queries != keys and kwargs.get("cu_seq_lens_q") is None:
        positions = kwargs.get("position_ids")
        if positions is not None and positions.dim() == 2:
            _check_keys_are_tokens(positions, keys)
        elif queries > 1 and is_causal:
            return fields, False  # From the first key on, as "sdpa" reads this argument.
        elif queries > 1:
            raise _lost(module, f"where its {queries} queries lie among {keys} keys")
    return {**fields, "align_ends": True}, True


def _flag(module: Any) -> bool | None:
    """A decoder's self-attention is causal even if it has no flag, as with "sdpa"."""
    if hasattr(module, "is_causal"):
        return bool(module.is_causal)
    return (hasattr(module, "layer_idx") and "Cross" not in type(module).__name__) or None


def _means_its_flag(module: Any, config: Any) -> bool:
    if has_causal_layers(config):
        return bool(getattr(config, "is_causal", True))
    if makes_masks(config._attn_implementation):
        return False
    raise _lost(module, "whether it is causal")


def _refuse_lost_window(module: Any, config: Any, keys: int) -> None:
    """Some models tell of a window or of chunks through the mask alone."""
    kinds, layer = getattr(config, "layer_types", None), getattr(module, "layer_idx", None)
    kind = kinds[layer] if kinds and layer is not None and layer < len(kinds) else None
    for local, name in (("sliding", "sliding_window"), ("chunked", "attention_chunk_size")):
        size = getattr(config, name, None)
        if isinstance(size, int) and 0 < size < keys and (kind is None or local in kind):
            raise _lost(module, f"how its {name} of {size} applies")


def _check_keys_are_tokens(positions: Tensor, keys: int) -> None:
    require(
        (positions[:, -1] >= keys - 1).all(),
        "attention got no mask, but more keys than position_ids accounts for, as with padding or "
        f"a static cache. {_REMEDY}",
    )


def _lost(module: Any, what: str) -> ValueError:
    return ValueError(f"{type(module).__name__} got no mask, so nothing tells {what}. {_REMEDY}")
