"""Tiny transformers models."""

import pytest
import torch

import torch_ascend_ops as ops

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
MODELS = {
    "llama": (transformers.AutoModelForCausalLM, {**SIZES, "intermediate_size": 48}, ()),
    "gpt2": (
        transformers.AutoModelForCausalLM,
        {**SIZES, "bos_token_id": 0, "eos_token_id": 0},
        (),
    ),
    "bert": (transformers.AutoModelForMaskedLM, {**SIZES, "intermediate_size": 48}, ()),
    "t5": (transformers.AutoModelForSeq2SeqLM, {**SIZES, "d_ff": 48, "d_kv": 8}, ["*.wo"]),
}
TOKENS = torch.arange(3, 21).view(2, 9)


def sparse_names(model):
    return [name for name, m in model.named_modules() if isinstance(m, ops.Sparse4to2Linear)]


def dense(kind):
    auto_class, sizes, _ = MODELS[kind]
    return auto_class.from_config(transformers.AutoConfig.for_model(kind, **sizes)).eval()


def logits(model):
    decoder = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return model(TOKENS, **decoder)[0].detach()
