"""Serves prompts of different lengths from one paged cache, and checks the tokens against generate.

    python examples/paged_serving.py [--device npu] [--dtype bfloat16] [PROMPT ...]

It needs transformers, and downloads HuggingFaceTB/SmolLM2-135M-Instruct. No prompt is padded, a
request takes pages as it grows, and one that has finished gives them back.
"""

import argparse
import sys
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from torch_ascend_ops.flash_attn import flash_attn_with_kvcache

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE_TOKENS = 16
PROMPTS = [
    "Hello!",
    "What is the capital of France?",
    "A farmer has twelve sheep, and the river carries off the fence in the night. What should she "
    "do first, and why?",
]


@dataclass
class Request:
    tokens: list[int]  # The prompt, and then the answer so far.
    limit: int
    cached: int = 0
    pages: list[int] = field(default_factory=list)


def paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    pool: Tensor,
    table: Tensor,
    cached: Tensor,
    scaling: float,
    **_: Any,
) -> tuple[Tensor, None]:
    """Appends the new keys and values to the requests' pages, and attends to all of them."""
    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    out = flash_attn_with_kvcache(
        q,
        *pool[module.layer_idx],
        k,
        v,
        cache_seqlens=cached,
        block_table=table,
        softmax_scale=scaling,
        causal=True,
    )
    return out, None


class Server:
    def __init__(self, model: Any, pages: int) -> None:
        config = model.config
        page = PAGE_TOKENS, config.num_key_value_heads, config.head_dim
        self.pool = torch.empty(
            config.num_hidden_layers, 2, pages, *page, dtype=model.dtype, device=model.device
        )
        self.model, self.free = model, list(range(pages))

    def serve(self, requests: list[Request]) -> None:
        for request in requests:
            self.step([request])
        while requests := [request for request in requests if not self.retire(request)]:
            self.step(requests)

    def step(self, requests: list[Request]) -> None:
        """Adds a token to each request. All have the same number of tokens that are not cached."""
        for request in requests:
            while len(request.pages) * PAGE_TOKENS < len(request.tokens):
                request.pages.append(self.free.pop())
        width = max(len(request.pages) for request in requests)
        new = self.tensor([r.tokens[r.cached :] for r in requests])
        cached = self.tensor([r.cached for r in requests])
        logits = self.model(
            new,
            position_ids=cached[:, None] + torch.arange(new.shape[1], device=new.device),
            use_cache=False,
            logits_to_keep=1,
            pool=self.pool,
            table=self.tensor([r.pages + [-1] * (width - len(r.pages)) for r in requests]),
            cached=cached,
        ).logits
        for request, token in zip(requests, logits[:, -1].argmax(-1).tolist(), strict=True):
            request.cached = len(request.tokens)
            request.tokens.append(token)

    def retire(self, request: Request) -> bool:
        done = (
            request.tokens[-1] == self.model.config.eos_token_id
            or len(request.tokens) == request.limit
        )
        if done:
            self.free += request.pages
        return done

    def tensor(self, numbers: list[Any]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.int32, device=self.model.device)


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", help="16 bits may break a near tie")
    parser.add_argument("--tokens", type=int, default=24, help="the most in one answer")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")

    AttentionInterface.register("paged", paged_attention)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=options.dtype, attn_implementation="paged"
    ).to(options.device)
    chats = [[{"role": "user", "content": prompt}] for prompt in options.prompts]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    requests = [Request(list(prompt), len(prompt) + options.tokens) for prompt in prompts]
    Server(model, pages=sum(request.limit // PAGE_TOKENS + 1 for request in requests)).serve(
        requests
    )

    model.set_attn_implementation("sdpa")
    same = 0
    for text, prompt, request in zip(options.prompts, prompts, requests, strict=True):
        answer = request.tokens[len(prompt) :]
        print(f"> {text}\n{tokenizer.decode(answer, skip_special_tokens=True)}\n")
        inputs = torch.tensor([prompt], device=model.device)
        expected = model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=options.tokens,
            do_sample=False,
        )
        same += request.tokens == expected[0].tolist()
    print(f"{same} of {len(requests)} answers have the tokens that generate gives")
    return same != len(requests)


if __name__ == "__main__":
    sys.exit(main())
