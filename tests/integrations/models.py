"""Small random transformers models, and ways to run and compare them."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torch_ascend_ops._attention.problem import Problem

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = {**SIZES, "num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 32}
# Each uses something that an attention function could silently drop.
DECODERS = {
    "llama": LLAMA,
    "gpt2": SIZES,  # does not pass output_attentions on
    "bloom": SIZES,  # adds the mask to scores of its own
    "mpt": {"vocab_size": 64, "d_model": 32, "n_layers": 2, "n_heads": 4},
    "gpt_neo": {
        **SIZES,
        "attention_types": [[["global", "local"], 1]],
        "window_size": 3,
    },  # a table
    "opt": {**SIZES, "ffn_dim": 32, "word_embed_proj_dim": 32},
    "mistral": {**LLAMA, "sliding_window": 3},
    "gemma2": {**LLAMA, "sliding_window": 3, "attn_logit_softcapping": 0.5},
    "gpt_oss": {**LLAMA, "sliding_window": 3, "num_local_experts": 4},  # sinks
    "llama4_text": {**LLAMA, "attention_chunk_size": 3, "intermediate_size_mlp": 32},
}
OTHERS = {
    "bert": {**SIZES, "intermediate_size": 32},  # not causal
    "t5": {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2},  # a bias
    "modernbert": {**SIZES, "intermediate_size": 32, "local_attention": 4},  # a window both ways
    "bart": {"vocab_size": 64, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1},
}


def random_pair(auto_class, kind, sizes):
    """One random model as "ascend" and as "eager", with weights large enough to matter."""
    config = transformers.AutoConfig.for_model(kind, **sizes, pad_token_id=0, eos_token_id=None)
    ours, theirs = (
        auto_class.from_config(copy.deepcopy(config), attn_implementation=name).eval()
        for name in ("ascend", "eager")
    )
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def decoders(kind):
    return random_pair(transformers.AutoModelForCausalLM, kind, DECODERS[kind])


def random_inputs(padding):
    mask = torch.ones(2, 9, dtype=torch.long)
    mask[0, :padding] = 0
    return {"input_ids": torch.randint(3, 64, mask.shape), "attention_mask": mask}


def generate(model, inputs, tokens=6, **options):
    result = model.generate(
        **inputs,
        **options,
        max_new_tokens=tokens,
        do_sample=False,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return result.sequences, torch.stack(result.logits)


def assert_same(actual, expected):
    """To float32 rounding through many layers, relative to the largest value of each tensor."""
    for a, e in zip(actual, expected, strict=True):
        tolerance = 1e-4 * e.abs().max().item() if e.is_floating_point() else 0
        torch.testing.assert_close(a, e, rtol=0, atol=tolerance)


class Calls(TorchDispatchMode):
    """The arguments, by name, of each call of the fused op."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args, kwargs=None):
        if func is torch.ops.ascend.fused_attention.default:
            self.seen.append(Problem(*args, **kwargs or {}))
        return func(*args, **kwargs or {})
