"""A model with sparse layers goes through save_pretrained and from_pretrained."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import torch_ascend_ops as ops
from tests.sparse.models import MODELS, TOKENS, dense, logits, sparse_names, transformers

LAYER = "model.layers.0.mlp.up_proj"
Auto = transformers.AutoModelForCausalLM


@pytest.fixture(autouse=True)
def _registered():
    ops.register_transformers_quantization()


def convert(model, **options):
    return ops.sparse4to2_convert(model, prune=True, **options)


def assert_loads_as(model, folder):
    loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert sparse_names(loaded) == sparse_names(model)
    assert torch.equal(logits(loaded), logits(model))
    return loaded


def assert_survives(model, folder):
    model.save_pretrained(folder, max_shard_size="20KB")
    return assert_loads_as(model, folder)


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_is_converted_saved_and_loaded(kind, tmp_path):
    _, _, skip = MODELS[kind]
    pruned = dense(kind)
    model = ops.sparse4to2_convert(copy.deepcopy(pruned), prune=True, skip=skip)
    assert len(sparse_names(model)) >= 8
    for layer in map(pruned.get_submodule, sparse_names(model)):
        weight = layer.weight.data if isinstance(layer, nn.Linear) else layer.weight.data.T
        weight.copy_(ops.sparse4to2_prune(weight))
    expected = logits(pruned)
    assert (logits(model) - expected).norm() < 0.05 * expected.norm()

    assert_survives(assert_survives(model, tmp_path / "first"), tmp_path / "again")


def by_hand(model, name):
    layer = ops.Sparse4to2Linear.from_linear(model.get_submodule(name), prune=True)
    model.set_submodule(name, layer)


WAYS = {
    "block by block": lambda model: [convert(block) for block in model.model.layers],
    "the base model": lambda model: convert(model.model),
    "a wrapper": lambda model: convert(nn.Sequential(model)),
    "in two steps": lambda model: [convert(model, skip=["*.mlp.*"]), convert(model.model.layers)],
    "by hand": lambda model: by_hand(model, LAYER),
    "one swapped back": lambda m: convert(m).set_submodule(LAYER, nn.Linear(32, 48, bias=False)),
}


@pytest.mark.parametrize("way", WAYS)
def test_however_the_layers_came_in(way, tmp_path):
    model = dense("llama")
    WAYS[way](model)
    assert sparse_names(model)
    assert_survives(model, tmp_path / "whole")
    assert_survives(copy.deepcopy(model), tmp_path / "copy")
    assert_survives(model.model, tmp_path / "part")


@pytest.mark.parametrize(
    ("kind", "head"), [("gpt2", "lm_head"), ("bert", "cls.predictions.decoder")]
)
def test_a_sparse_layer_in_the_place_of_a_tied_head(kind, head, tmp_path):
    model = dense(kind)
    by_hand(model, head)
    assert_survives(assert_survives(model, tmp_path / "first"), tmp_path / "again")


def test_a_loaded_model_is_changed_and_saved_again(tmp_path):
    model = dense("llama")
    by_hand(model, LAYER)
    loaded = assert_survives(model, tmp_path)
    by_hand(loaded, "lm_head")
    assert_survives(loaded, tmp_path)
    for name in (LAYER, "lm_head"):
        loaded.set_submodule(name, dense("llama").get_submodule(name))
    assert_survives(loaded, tmp_path)
    assert "sparse" not in (tmp_path / "config.json").read_text()


def test_a_config_that_is_shared(tmp_path):
    first = dense("llama")
    second = Auto.from_config(first.config).eval()
    loaded = assert_survives(convert(first), tmp_path / "sparse")
    assert not hasattr(second.config, "quantization_config")
    assert_survives(second, tmp_path / "dense")
    assert_survives(Auto.from_config(loaded.config).eval(), tmp_path / "dense")
    assert_survives(convert(second, skip=["*.mlp.*"]), tmp_path / "other")


@pytest.mark.parametrize("sparse", [False, True])
def test_the_state_dict_that_is_given_is_saved(saved, sparse):
    other = convert(dense("llama"), skip=["*.mlp.*"]) if sparse else dense("llama")
    Auto.from_pretrained(saved).save_pretrained(saved / "other", state_dict=other.state_dict())
    assert_loads_as(other, saved / "other")


def test_two_methods_are_refused_at_the_save(tmp_path):
    model = convert(dense("llama"))
    model.config.quantization_config = {"quant_method": "gptq"}
    with pytest.raises(ValueError, match="both sparse4to2 layers and gptq"):
        model.save_pretrained(tmp_path)


@pytest.mark.parametrize("auto_class", [Auto, transformers.AutoModel])
def test_sparse_tensors_under_a_dense_config_are_refused(auto_class, tmp_path):
    model = convert(dense("llama"))
    model.config.save_pretrained(tmp_path)
    save_file(model.state_dict(), tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match="which its configuration does not list"):
        auto_class.from_pretrained(tmp_path)


@pytest.fixture
def saved(tmp_path):
    ops.sparse4to2_convert(dense("llama"), prune=True).save_pretrained(tmp_path)
    return tmp_path


def test_loading_builds_no_dense_weight(saved):
    with torch.profiler.profile(profile_memory=True) as profile:
        model = Auto.from_pretrained(saved, dtype=torch.bfloat16)
    assert not [
        e for e in profile.events() if e.self_cpu_memory_usage in (48 * 32 * 2, 48 * 32 * 4)
    ]
    assert model.get_submodule(LAYER).weight_scale.dtype is torch.float32
    assert model.generate(TOKENS, max_new_tokens=2, min_new_tokens=2).shape == (2, 11)


def test_it_loads_without_its_head(saved):
    whole = Auto.from_pretrained(saved)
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
        Auto.from_pretrained(saved)


NEW_PROCESS = """
import sys, pytest, torch, torch_ascend_ops as ops
layer = ops.Sparse4to2Linear.from_linear(torch.nn.Linear(32, 64, bias=False), prune=True)
assert "transformers" not in sys.modules
from transformers import AutoConfig, AutoModelForCausalLM as Auto

config = AutoConfig.from_pretrained(sys.argv[1])
model = Auto.from_config(config)
model.lm_head = layer
model.save_pretrained(sys.argv[2])
for folder in sys.argv[1:]:
    for ignore in (False, True):
        with pytest.raises(ValueError, match="register_transformers_quantization"):
            Auto.from_pretrained(folder, ignore_mismatched_sizes=ignore)
del config.quantization_config
with pytest.raises(RuntimeError, match="mismatch"):
    Auto.from_pretrained(sys.argv[1], config=config)

ops.register_transformers_quantization()
assert isinstance(Auto.from_pretrained(sys.argv[1]).lm_head, ops.Sparse4to2Linear)
assert torch.equal(Auto.from_pretrained(sys.argv[2]).lm_head.packed, layer.packed)
"""


def test_a_new_process_saves_unregistered_but_must_register_to_load(saved):
    command = [sys.executable, "-c", NEW_PROCESS, saved, saved / "by hand"]
    subprocess.run(command, check=True, timeout=300)
