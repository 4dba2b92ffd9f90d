"""Converts distilgpt2's MLP layers to 2:4 sparse int8, and prints what that gains and costs.

    python examples/sparse_gpt2.py [TEXT_FILE]

It needs transformers, and downloads distilbert/distilgpt2. The default text, sparse_text.txt, was
written by a language model for this example. It is short, so its perplexities are rough.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from torch_ascend_ops import Sparse4to2Linear, sparse4to2_prune

MODEL = "distilbert/distilgpt2"


def convert_mlps(model: nn.Module, convert: Callable[[nn.Linear], nn.Module]) -> nn.Module:
    """A copy of the model with every MLP layer converted."""
    model = copy.deepcopy(model)
    for block in model.transformer.h:
        for name in "c_fc", "c_proj":
            conv = getattr(block.mlp, name)  # GPT-2's Conv1D is a linear layer, transposed.
            linear = nn.Linear(*conv.weight.shape, device="meta")
            linear.weight, linear.bias = nn.Parameter(conv.weight.T.contiguous()), conv.bias
            setattr(block.mlp, name, convert(linear))
    return model


def prune_only(linear: nn.Linear) -> nn.Module:
    linear.weight.copy_(sparse4to2_prune(linear.weight))
    return linear


def mlp_milliseconds(models: dict[str, nn.Module], tokens: int) -> dict[str, float]:
    """The median time through all of a model's MLPs. The models take turns."""
    x = torch.randn(1, tokens, 768)
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(9):
        for name, model in models.items():
            start = time.perf_counter()
            for block in model.transformer.h:
                block.mlp(x)
            times[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(samples) for name, samples in times.items()}


def mlp_megabytes(model: nn.Module) -> float:
    return sum(t.nbytes for name, t in model.state_dict().items() if ".mlp." in name) / 1e6


def perplexity(model: nn.Module, ids: Tensor) -> float:
    return nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:]).exp().item()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    default_text = Path(__file__).with_name("sparse_text.txt")
    parser.add_argument("text_file", nargs="?", type=Path, default=default_text)
    text = parser.parse_args().text_file.read_text(encoding="utf-8")
    ids = AutoTokenizer.from_pretrained(MODEL)(text, truncation=True, return_tensors="pt").input_ids
    if ids.shape[1] < 2:
        parser.error("the text must have at least two tokens")

    dense = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    models = {
        "dense float32": dense,
        "pruned float32": convert_mlps(dense, prune_only),
        "2:4 sparse int8": convert_mlps(
            dense, lambda linear: Sparse4to2Linear.from_linear(linear, prune=True)
        ),
    }
    one, many = mlp_milliseconds(models, 1), mlp_milliseconds(models, 128)
    print(f"{'MLP layers':16}{'MB':>7}{'1 token, ms':>13}{'128 tokens, ms':>16}{'perplexity':>12}")
    for name, model in models.items():
        size, score = mlp_megabytes(model), perplexity(model, ids)
        print(f"{name:16}{size:7.1f}{one[name]:13.2f}{many[name]:16.1f}{score:12.1f}")
    print(
        f"\nPerplexity is over {ids.shape[1]} tokens; lower is better. Pruning without retraining "
        "hurts:\ntrain or fine-tune with the 2:4 mask before you convert a model for real use."
    )


if __name__ == "__main__":
    main()
