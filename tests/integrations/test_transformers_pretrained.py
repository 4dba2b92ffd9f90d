"""attn_implementation="ascend" in trained models, against what transformers ships."""

import pytest
import torch

from torch_ascend_ops import SlowPathWarning, sim, use_backend

from .models import assert_same, generate, transformers

PROMPTS = ["The capital of France is", "When the river rose in the night, the miller", "Hello"]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=pytest.mark.download)
        for name in ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
    ],
)
def pretrained(request):
    """A function that gives the model with an attention implementation, and its tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(request.param, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(
        request.param, dtype=torch.float32, attn_implementation="ascend"
    )

    def using(implementation):
        model.set_attn_implementation(implementation)
        assert model.config._attn_implementation == implementation
        return model

    return using, lambda prompts: tokenizer(prompts, return_tensors="pt", padding=True)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("prompts", [PROMPTS[:1], PROMPTS], ids=["single", "left-padded"])
def test_logits_and_greedy_tokens(pretrained, prompts, cache):
    using, encode = pretrained
    ours, theirs = (
        generate(using(name), encode(prompts), cache_implementation=cache)
        for name in ("ascend", "sdpa")
    )
    assert_same(ours, theirs)


def test_several_tokens_after_a_cached_prefix(pretrained):
    using, encode = pretrained
    ours = generate(using("ascend"), encode(PROMPTS[1]), prefill_chunk_size=4)
    assert_same(ours, generate(using("sdpa"), encode(PROMPTS[1])))


@pytest.mark.parametrize("prompts", [PROMPTS[1:2], PROMPTS[:2]], ids=["single", "left-padded"])
def test_a_training_step(pretrained, prompts):
    using, encode = pretrained
    inputs = encode(prompts)
    # A token is predicted from the one before it, which must not be padding either.
    labels = inputs.input_ids.masked_fill(inputs.attention_mask.cumsum(-1) < 2, -100)

    def gradients(model):  # In eval mode, for no dropout.
        return torch.autograd.grad(model(**inputs, labels=labels).loss, list(model.parameters()))

    assert_same(gradients(using("ascend")), gradients(using("sdpa")))


def test_a_generation_through_the_ascend_kernel(pretrained):
    using, encode = pretrained
    model, inputs = using("ascend"), encode(PROMPTS[:2])
    with use_backend("sim"), sim.record() as launches, pytest.warns(SlowPathWarning):
        ours = generate(model, inputs, tokens=3)
    # float32 takes the loop, with a softmax step for each of the two lengths.
    assert len(launches) == 3 * 2 * model.config.num_hidden_layers
    assert_same(ours, generate(using("sdpa"), inputs, tokens=3))


def test_float16_goes_through_the_fused_ascend_kernel(pretrained):
    using, encode = pretrained
    inputs = encode(PROMPTS[:2])

    @torch.no_grad()
    def states(name):
        return using(name).base_model(**inputs)[0][inputs.attention_mask.bool()].float()

    exact = states("eager")
    with torch.autocast("cpu", torch.float16):
        plain = states("eager")
        with use_backend("sim"), sim.record() as launches:
            ours = states("ascend")
    layers = using("ascend").config.num_hidden_layers
    assert [launch.kernel for launch in launches] == ["attention"] * layers
    assert (ours - exact).norm() <= 2 * (plain - exact).norm()
