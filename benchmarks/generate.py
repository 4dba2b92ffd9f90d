"""A real model generating with attn_implementation="ascend" and with "sdpa". Needs transformers."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from torch_ascend_ops import register_transformers_attention

from .harness import Case, Contest

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NEW_TOKENS = 16


def _prepare(prompt_tokens: int, device: torch.device) -> Contest:
    from transformers import AutoModelForCausalLM, DynamicCache

    register_transformers_attention()
    model = AutoModelForCausalLM.from_pretrained(_MODEL, dtype=torch.float32).to(device)
    prompt = torch.randint(3, 10_000, (1, prompt_tokens)).to(device)
    cache = DynamicCache(config=model.config)
    with torch.no_grad():
        model.base_model(prompt[:, :-1], past_key_values=cache)

    def generate(implementation: str) -> Tensor:
        """Goes on from the prompt's cache, so the prompt's own pass is not timed."""
        model.set_attn_implementation(implementation)
        tokens = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            past_key_values=cache,
            do_sample=False,
            min_new_tokens=_NEW_TOKENS,
            max_new_tokens=_NEW_TOKENS,
        )
        cache.crop(-_NEW_TOKENS)
        return tokens

    return Contest(partial(generate, "ascend"), {"sdpa": partial(generate, "sdpa")})


CASES = [
    Case(
        f"generate {_NEW_TOKENS} tokens with SmolLM2 after {tokens}",
        partial(_prepare, tokens),
        {"sdpa": target},
        ("cpu",),
    )
    for tokens, target in ((32, 1.0), (2048, 1.1))
]
