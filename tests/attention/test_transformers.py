"""attn_implementation="ascend" against the implementations that transformers ships."""

import copy

import pytest
import torch

from torch_ascend_ops import register_transformers_attention, sim, use_backend

transformers = pytest.importorskip("transformers")

PROMPTS = ["The capital of France is", "When the river rose in the night, the miller", "Hello"]


@pytest.fixture(scope="module", autouse=True)
def registered():
    register_transformers_attention()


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
    with use_backend("sim"), sim.record() as launches:
        ours = generate(model, inputs, tokens=3)
    assert len(launches) == 3 * model.config.num_hidden_layers
    assert_same(ours, generate(using("sdpa"), inputs, tokens=3))


SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = {**SIZES, "num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 32}
# Each uses something that an attention function could silently drop.
DECODERS = {
    "bloom": SIZES,  # adds the mask to scores of its own
    "mpt": {"vocab_size": 64, "d_model": 32, "n_layers": 2, "n_heads": 4},
    "opt": {**SIZES, "ffn_dim": 32, "word_embed_proj_dim": 32},
    "mistral": {**LLAMA, "sliding_window": 3},
    "gemma2": {**LLAMA, "sliding_window": 3, "attn_logit_softcapping": 0.5},
    "gpt_oss": {**LLAMA, "sliding_window": 3, "num_local_experts": 4},  # sinks
    "llama4_text": {**LLAMA, "attention_chunk_size": 3, "intermediate_size_mlp": 32},
}
OTHERS = {
    "bert": {**SIZES, "intermediate_size": 32},  # not causal
    "t5": {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2},  # a bias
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


def random_inputs(padding):
    mask = torch.ones(2, 9, dtype=torch.long)
    mask[0, :padding] = 0
    return {"input_ids": torch.randint(3, 64, mask.shape), "attention_mask": mask}


@pytest.mark.parametrize("padding", [0, 4])
@pytest.mark.parametrize("kind", DECODERS)
def test_other_decoders(kind, padding):
    ours, theirs = random_pair(transformers.AutoModelForCausalLM, kind, DECODERS[kind])
    inputs = random_inputs(padding)
    assert_same(generate(ours, inputs), generate(theirs, inputs))


@pytest.mark.parametrize("padding", [0, 4])
@pytest.mark.parametrize("kind", OTHERS)
def test_encoders_and_cross_attention(kind, padding):
    ours, theirs = random_pair(transformers.AutoModel, kind, OTHERS[kind])
    inputs = random_inputs(padding)
    if ours.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.randint(3, 64, (2, 5))
    assert_same([ours(**inputs).last_hidden_state], [theirs(**inputs).last_hidden_state])


def test_an_argument_that_would_be_dropped_is_refused():
    attention = transformers.AttentionInterface()["ascend"]
    x = torch.randn(1, 2, 3, 4)
    with pytest.raises(NotImplementedError, match="block-sparse attention"):
        attention(torch.nn.Identity(), x, x, x, None, block_indices=torch.zeros(1))
