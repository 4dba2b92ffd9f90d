"""The attention examples."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from examples.flash_attention import causal_attention, plain_step
from tests.attention.oracle import assert_matches, with_gradients

EXAMPLES = Path(__file__).parents[2] / "examples"


def printed_error(*command, **environment):
    output = subprocess.check_output(
        [sys.executable, *command], env=os.environ | environment, text=True, timeout=300
    )
    return output, float(re.search(r"largest error .*: (\S+)", output)[1])


@pytest.mark.backends("cpu", "sim", "npu")
def test_flash_attention_example_runs(backend, device):
    choice = {"TORCH_ASCEND_OPS_BACKEND": backend} if device.type == "cpu" else {}
    output, error = printed_error(EXAMPLES / "flash_attention.py", f"--device={device}", **choice)
    assert f"backend {backend}" in output
    assert error < 1e-5


def test_a_new_variant_is_right_and_learns():
    output, error = printed_error(EXAMPLES / "new_variant.py")
    assert error < 4e-3  # Of float16.
    assert float(re.search(r"(\S+) at the end", output)[1]) < 0.1
    assert re.search(r"modelled cycles: \d", output)


def test_ring_attention_example_runs():
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    command = *torchrun, "--nproc-per-node=2", EXAMPLES / "ring_attention.py"
    output, error = printed_error(*command, GLOO_SOCKET_IFNAME="lo")
    assert "2 ranks" in output
    assert error < 1e-4


def test_the_plain_loop_that_it_races_is_attention_too():
    q, k, v = torch.randn(3, 1, 2, 40, 8)
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    assert_matches([causal_attention(q, k, v, plain_step, tile=16)], [expected])


@pytest.fixture(scope="module")
def distilgpt2_layer():
    """The queries, keys and values that the third layer computes for a real text."""
    transformers = pytest.importorskip("transformers")
    name = "distilbert/distilgpt2"
    model = transformers.AutoModel.from_pretrained(name)
    text = (
        "The river rose all night, and by morning the lower field was a lake. Nobody in the "
        "village could remember such a spring, although the miller, who kept a notebook of "
        "everything, said that it had happened twice before. They moved the sheep up the hill, "
        "carried the flour into the loft, and sat down to wait for the water to fall."
    )
    seen = []
    model.h[2].attn.c_attn.register_forward_hook(lambda module, args, out: seen.append(out))
    with torch.no_grad():
        model(**transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt"))
    return seen[0].unflatten(-1, (3, 12, 64)).permute(2, 0, 3, 1, 4)


@pytest.mark.download
def test_the_loop_on_a_real_layer(distilgpt2_layer, device):
    ours = [t.to(device, copy=True).requires_grad_() for t in distilgpt2_layer]
    exact = [t.double().requires_grad_() for t in distilgpt2_layer]
    assert ours[0].size(-2) > 2 * 32  # Three tiles, the last of them ragged.
    assert_matches(
        with_gradients([causal_attention(*ours, tile=32)], ours),
        with_gradients([F.scaled_dot_product_attention(*exact, is_causal=True)], exact),
    )


@pytest.mark.download
def test_paged_serving_gives_the_tokens_of_generate():
    pytest.importorskip("transformers")
    command = [sys.executable, EXAMPLES / "paged_serving.py", "--tokens=12"]
    output = subprocess.check_output(command, text=True, timeout=300)
    assert "Paris" in output
    assert "3 of 3 answers" in output
