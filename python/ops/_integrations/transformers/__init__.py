"""The fused op as an attention implementation of Hugging Face transformers.

The other modules of this package import transformers, so only registering loads them.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

_NAME = "ascend"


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
    from .attention import attend
    from .mask import make_mask

    for name in [_NAME, "paged|eager"] if continuous_batching else [_NAME]:
        AttentionInterface.register(name, attend)
        AttentionMaskInterface.register(name, make_mask)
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
