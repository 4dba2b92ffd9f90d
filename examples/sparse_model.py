"""Prunes a language model to 2:4 with calibration, converts it to int8, saves it and loads it.

    python examples/sparse_model.py [--model NAME] [--text FILE] [--save FOLDER]

It needs transformers, and takes a few minutes. Each layer is pruned by the alternating direction
method of multipliers, calibrated on text that the model writes itself. Perplexity is measured on
another text: by default sparse_text.txt, which a language model wrote for this example.
"""

import argparse
import copy
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_ascend_ops as ops


def prune_layer(weight: Tensor, covariance: Tensor) -> Tensor:
    """A 2:4 weight whose outputs stay close to `weight`'s, for inputs of that covariance.

    A dense copy minimises the outputs' error while it is pulled, ever harder, towards a 2:4 one.
    """
    norms = covariance.diag().sqrt().clamp(min=1e-6)  # In these units all inputs are equally large.
    identity = torch.eye(len(norms))
    covariance = covariance / norms / norms[:, None] + 0.05 * identity
    target = (weight * norms) @ covariance
    sparse, multiplier = weight * norms, torch.zeros_like(weight)
    for pull in (0.1, 0.2, 0.4, 0.8, 1.6, 3.2):
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance + pull * identity))
        for _ in range(5):
            dense = (target + pull * sparse - multiplier) @ inverse
            sparse = ops.sparse4to2_prune(dense + multiplier / pull)
            multiplier += pull * (dense - sparse)
    return sparse / norms


def prune_model(model: Any, tokens: Tensor) -> None:
    """Prunes each layer as the tokens reach it, so for the inputs that the pruned ones give."""

    def prune_linear(linear: nn.Linear, args: tuple[Tensor]) -> None:
        inputs = args[0].flatten(0, -2)
        linear.weight.copy_(prune_layer(linear.weight, inputs.T @ inputs))

    linears = [m for m in model.base_model.modules() if isinstance(m, nn.Linear)]
    hooks = [linear.register_forward_pre_hook(prune_linear) for linear in linears]
    model.base_model(tokens, use_cache=False)
    for hook in hooks:
        hook.remove()


def write_text(model: Any, tokenizer: Any, rows: int, length: int) -> Tensor:
    openings = ["The", "In", "It", "When", "She", "We", "A", "For"]
    first = torch.tensor([tokenizer.encode(openings[i % 8])[-1:] for i in range(rows)])
    return model.generate(
        first,
        attention_mask=torch.ones_like(first),
        do_sample=True,
        top_k=50,
        min_length=length,
        max_length=length,
    )


def report(name: str, model: Any, tokens: Tensor) -> None:
    megabytes = sum({t.data_ptr(): t.nbytes for t in model.state_dict().values()}.values()) / 1e6
    perplexity = model(tokens, labels=tokens).loss.exp()
    print(f"{name:36}{megabytes:7.1f}{perplexity:12.1f}", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("sparse_text.txt"))
    parser.add_argument("--save", type=Path, help="keep the converted model in this folder")
    parser.add_argument("--rows", type=int, default=32, help="of 256 tokens, for calibration")
    options = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = options.text.read_text(encoding="utf-8")
    tokens = tokenizer(text, truncation=True, max_length=2048, return_tensors="pt").input_ids
    if tokens.shape[1] < 2:
        parser.error("the text must have at least two tokens")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)

    print(f"{f'on {tokens.shape[1]} tokens':36}{'MB':>7}{'perplexity':>12}")
    report("dense float32", model, tokens)
    by_magnitude = ops.sparse4to2_convert(copy.deepcopy(model), prune=True, skip=["lm_head"])
    report("pruned by magnitude, int8", by_magnitude, tokens)
    prune_model(model, write_text(model, tokenizer, options.rows, 256))
    report("pruned with calibration, float32", model, tokens)
    ops.sparse4to2_convert(model, skip=["lm_head"])
    with tempfile.TemporaryDirectory() as temporary:
        model.save_pretrained(folder := options.save or temporary)
        ops.register_transformers_quantization()
        report(
            "the same in int8, saved and loaded",
            AutoModelForCausalLM.from_pretrained(folder),
            tokens,
        )


if __name__ == "__main__":
    main()
