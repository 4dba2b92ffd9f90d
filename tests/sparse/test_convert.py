"""sparse4to2_convert, and a converted model's way through save_pretrained and from_pretrained."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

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
LAYER = "model.layers.0.mlp.up_proj"


def sparse_names(model):
    return [name for name, m in model.named_modules() if isinstance(m, ops.Sparse4to2Linear)]


def dense(kind):
    auto_class, sizes, _ = MODELS[kind]
    return auto_class.from_config(transformers.AutoConfig.for_model(kind, **sizes)).eval()


def logits(model):
    decoder = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return model(TOKENS, **decoder)[0].detach()


def test_what_is_replaced_and_what_stays():
    shared, embedding, head = nn.Linear(8, 8), nn.Embedding(5, 8), nn.Linear(8, 5)
    head.weight = embedding.weight
    model = nn.Sequential(
        embedding, shared, nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), shared, head
    )
    assert ops.sparse4to2_convert(model, prune=True, skip=["2.[1-9]"]) is model
    assert sparse_names(model) == ["1", "2.0"]
    assert model[3] is model[1]
    assert model[4] is head


class Adapter(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("last", "prune", "message"),
    [
        (lambda: nn.Linear(8, 8), False, "'1'.*at most two non-zeros"),
        (lambda: Adapter(8, 8), True, "'1'.*plain nn.Linear"),
        (lambda: nn.Linear(65536, 1), True, "'1'.*65535"),
        (lambda: nn.MultiheadAttention(8, 2), True, "'1.out_proj'.*MultiheadAttention reads its"),
        (lambda: dense("t5"), True, r"T5DenseActDense reads its weight.*'\*\.wo' in skip"),
    ],
)
def test_a_failure_names_the_layer_and_changes_nothing(last, prune, message):
    model = nn.Sequential(nn.Linear(8, 8), last())
    model[0].weight.data = ops.sparse4to2_prune(model[0].weight.data)
    before = list(model.modules())
    with pytest.raises((TypeError, ValueError), match=message):
        ops.sparse4to2_convert(model, prune=prune)
    assert list(model.modules()) == before


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_is_converted_saved_and_loaded(kind, tmp_path):
    auto_class, _, skip = MODELS[kind]
    pruned = dense(kind)
    model = ops.sparse4to2_convert(copy.deepcopy(pruned), prune=True, skip=skip)
    assert len(sparse_names(model)) >= 8
    for layer in map(pruned.get_submodule, sparse_names(model)):
        weight = layer.weight.data if isinstance(layer, nn.Linear) else layer.weight.data.T
        weight.copy_(ops.sparse4to2_prune(weight))
    expected = logits(pruned)
    assert (logits(model) - expected).norm() < 0.05 * expected.norm()

    ops.register_transformers_quantization()
    loaded = model
    for folder in (tmp_path / "first", tmp_path / "again"):
        loaded.save_pretrained(folder, max_shard_size="20KB")
        loaded, report = auto_class.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
        assert sparse_names(loaded) == sparse_names(model)
        assert torch.equal(logits(loaded), logits(model))


@pytest.fixture
def saved(tmp_path):
    ops.sparse4to2_convert(dense("llama"), prune=True).save_pretrained(tmp_path)
    return tmp_path


def test_loading_builds_no_dense_weight(saved):
    with torch.profiler.profile(profile_memory=True) as profile:
        model = transformers.AutoModelForCausalLM.from_pretrained(saved, dtype=torch.bfloat16)
    assert not [
        e for e in profile.events() if e.self_cpu_memory_usage in (48 * 32 * 2, 48 * 32 * 4)
    ]
    assert model.get_submodule(LAYER).weight_scale.dtype is torch.float32
    assert model.generate(TOKENS, max_new_tokens=2, min_new_tokens=2).shape == (2, 11)


def test_it_loads_without_its_head(saved):
    whole = transformers.AutoModelForCausalLM.from_pretrained(saved)
    assert torch.equal(logits(transformers.AutoModel.from_pretrained(saved)), logits(whole.model))


DAMAGE = {
    "index is missing": lambda tensors, _: tensors.pop(f"{LAYER}.index"),
    "packed must be int8": lambda t, _: t.update({f"{LAYER}.packed": t[f"{LAYER}.packed"].byte()}),
    "weight_shape must be": lambda tensors, _: tensors[f"{LAYER}.weight_shape"].sub_(1),
    "positive and finite": lambda tensors, _: tensors[f"{LAYER}.weight_scale"].fill_(torch.nan),
    "configuration lists 14": lambda _, config: config["layers"].remove(LAYER),
    "has no layer nowhere": lambda _, config: config["layers"].append("nowhere"),
    "no linear layer": lambda _, config: config["layers"].append("model.norm"),
    "format_version 2": lambda _, config: config.update(format_version=2),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_is_refused(saved, message):
    tensors = {name: t.clone() for name, t in load_file(saved / "model.safetensors").items()}
    config = json.loads((saved / "config.json").read_text())
    DAMAGE[message](tensors, config["quantization_config"])
    save_file(tensors, saved / "model.safetensors", {"format": "pt"})
    (saved / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        transformers.AutoModelForCausalLM.from_pretrained(saved)


def test_a_new_process_must_register_first(saved):
    code = (
        "import sys, pytest, torch_ascend_ops as ops\n"
        "from transformers import AutoModelForCausalLM as Auto\n"
        "pytest.raises(RuntimeError, Auto.from_pretrained, sys.argv[1]).match('mismatch')\n"
        "ops.register_transformers_quantization()\n"
        "assert isinstance(Auto.from_pretrained(sys.argv[1]).lm_head, ops.Sparse4to2Linear)"
    )
    subprocess.run([sys.executable, "-c", code, saved], check=True, timeout=300)
