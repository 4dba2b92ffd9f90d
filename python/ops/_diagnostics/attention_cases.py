"""The self-test's cases for attention."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

from .._attention.flash import flash_attention
from .case import Case, make_case


def attention_cases() -> Iterator[Case]:
    fused = torch.nn.functional.scaled_dot_product_attention
    inputs = [torch.randn(1, 2, 300, 64) for _ in range(3)]
    ours, exact = partial(flash_attention, is_causal=True), partial(fused, is_causal=True)
    yield make_case("flash_attention", ours, exact, inputs, 1e-5)
