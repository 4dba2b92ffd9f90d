"""Unchanged code with activate() and without. The two models need transformers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, bfloat16, float32
from torch.nn.functional import scaled_dot_product_attention as sdpa

from torch_ascend_ops import activate

from .attention import Size, assert_agree
from .harness import Case, Contest, random_tensor

_TORCH = "not activated"
_TOKENS = 1, 8, 32, 128, 512, 2048, 8192


def _contest(call: Callable[[], Any], **options: Any) -> Contest:
    return Contest(call, {_TORCH: call}, check=assert_agree, around_ours=activate, **options)


def _forward(size: Size, device: torch.device) -> Contest:
    return _contest(partial(sdpa, *size.inputs(device), enable_gqa=size.key_heads < size.heads))


def _causal_training(size: Size, device: torch.device) -> Contest:
    inputs = [tensor.requires_grad_() for tensor in size.inputs(device)]
    grad = random_tensor(inputs[0].shape, size.dtype, device)
    return _contest(lambda: torch.autograd.grad(sdpa(*inputs, is_causal=True), inputs, grad))


def _vit(device: torch.device) -> Contest:
    """A class token, and 32 x 32 patches."""
    from transformers import ViTConfig, ViTModel

    model = ViTModel(ViTConfig(image_size=512, attn_implementation="sdpa")).to(device).eval()
    image = random_tensor((1, 3, 512, 512), float32, device)
    return _contest(torch.no_grad()(lambda: model(image).last_hidden_state))


def _bert(device: torch.device) -> Contest:
    """Both passes with the default dropout, whose draws differ between the two."""
    from transformers import BertConfig, BertForSequenceClassification

    model = BertForSequenceClassification(BertConfig(attn_implementation="sdpa")).to(device).train()
    tokens, labels = torch.randint(1000, (2, 512)).to(device), torch.tensor([0, 1]).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = model(tokens, labels=labels).loss
        loss.backward()
        optimizer.step()
        return loss

    return _contest(step, unchecked=[_TORCH])


CASES = [
    *(
        Case(f"activate sdpa {kind} {size}", partial(prepare, size), {_TORCH: 0.95}, ("cpu",))
        for dtype in (float32, bfloat16)
        for tokens in _TOKENS
        for kind, prepare, size in (
            ("forward", _forward, Size(1, 8, 8, tokens, tokens, 64, dtype)),
            ("decoding", _forward, Size(1, 32, 8, 1, tokens, 128, dtype)),
            ("decoding", _forward, Size(1, 8, 8, 1, tokens, 64, dtype)),
            ("causal training", _causal_training, Size(1, 8, 8, tokens, tokens, 64, dtype)),
        )
    ),
    Case("activate ViT-B forward, 1025 tokens", _vit, {_TORCH: 1.0}, ("cpu",)),
    Case("activate BERT-base training step, 2x512 tokens", _bert, {_TORCH: 1.0}, ("cpu",)),
]
