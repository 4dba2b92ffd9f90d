"""The calibrated pruning of examples/sparse_model.py."""

import runpy
from pathlib import Path

import pytest
import torch

import torch_ascend_ops as ops

transformers = pytest.importorskip("transformers")
example = runpy.run_path(str(Path(__file__).parents[2] / "examples/sparse_model.py"))


def test_calibration_halves_the_error_on_other_inputs():
    mixing = torch.randn(200, 200) * torch.logspace(0, -2, 200)[:, None]
    seen, unseen = torch.randn(2, 2000, 200) @ mixing
    weight = torch.randn(30, 200)
    pruned = example["prune_layer"](weight, seen.T @ seen)
    assert ((pruned != 0).view(30, 50, 4).sum(-1) <= 2).all()
    calibrated, plain = (
        (unseen @ (w - weight).T).norm() for w in (pruned, ops.sparse4to2_prune(weight))
    )
    assert calibrated < plain / 2


@pytest.mark.download
def test_the_whole_example_on_a_small_model(tmp_path, monkeypatch, capsys):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    for part in (tokenizer, transformers.LlamaForCausalLM(config)):
        part.save_pretrained(tmp_path)
    monkeypatch.setattr("sys.argv", ["example", "--model", str(tmp_path), "--rows", "1"])
    example["main"]()
    pruned, loaded = (float(row.split()[-1]) for row in capsys.readouterr().out.splitlines()[-2:])
    assert loaded == pytest.approx(pruned, rel=0.01)
