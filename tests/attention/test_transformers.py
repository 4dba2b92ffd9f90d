"""attn_implementation="ascend" against the implementations that transformers ships."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torch_ascend_ops import register_transformers_attention, sim, use_backend
from torch_ascend_ops._attention.problem import Problem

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


SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = {**SIZES, "num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 32}
# Each uses something that an attention function could silently drop.
DECODERS = {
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
    # A padding token whose window holds only padding gets 0, where "eager" averages the padding.
    rows = slice(padding if kind == "modernbert" else 0, None)
    assert_same(*([model(**inputs).last_hidden_state[:, rows]] for model in (ours, theirs)))


def test_an_argument_that_would_be_dropped_is_refused():
    attention = transformers.AttentionInterface()["ascend"]
    x = torch.randn(1, 2, 3, 4)
    with pytest.raises(NotImplementedError, match="block-sparse attention"):
        attention(torch.nn.Identity(), x, x, x, None, block_indices=torch.zeros(1))


def test_causality_comes_from_the_mask_alone():
    """The cross-attention layer has no is_causal flag, and gets no mask."""
    sizes = {
        **LLAMA,
        "cross_attention_layers": [1],
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    model = transformers.MllamaTextModel(transformers.MllamaTextConfig(**sizes)).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    inputs = {
        "input_ids": torch.randint(3, 64, (2, 9)),
        "cross_attention_states": torch.randn(2, 9, 32),
    }
    results = []
    for name in ("ascend", "eager"):
        model.set_attn_implementation(name)
        results.append([model(**inputs).last_hidden_state])
    assert_same(*results)


class Calls(TorchDispatchMode):
    """The arguments, by name, of each call of the fused op."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args, kwargs=None):
        if func is torch.ops.ascend.fused_attention.default:
            self.seen.append(Problem(*args, **kwargs or {}))
        return func(*args, **kwargs or {})


def padded(*rows):
    return {"attention_mask": torch.tensor([[int(mark) for mark in row] for row in rows])}


# name: (inputs, the shape of the mask that the op gets)
LAYOUTS = {
    "unpadded": ({}, None),
    "left": (padded("000011111", "111111111"), None),
    "right": (padded("111110000", "111111100"), None),
    "both": (padded("001111100", "111111111"), (2, 1, 1, 9)),
    "gaps": (padded("110011111", "111111111"), (2, 1, 1, 9)),
    "packed": (
        {"position_ids": torch.tensor([[0, 1, 2, 3, 4, 0, 1, 0, 1], [0, 0, *range(1, 8)]])},
        None,
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_op_gets_lengths_and_windows(layout):
    inputs, mask_shape = LAYOUTS[layout]
    inputs = {**inputs, "input_ids": torch.randint(3, 64, (2, 9)), "use_cache": False}
    tokens = inputs.get("attention_mask", torch.ones(2, 9)).bool()

    def logits_and_gradients(model):
        logits = model(**inputs).logits[tokens]
        return logits, *torch.autograd.grad(logits.square().sum(), list(model.parameters()))

    ours, theirs = random_pair(transformers.AutoModelForCausalLM, "gemma2", DECODERS["gemma2"])
    with Calls() as calls:
        assert_same(logits_and_gradients(ours), logits_and_gradients(theirs))
    assert [p.mask is not None and p.mask.shape for p in calls.seen] == [mask_shape or False] * 2
    assert [p.min_diagonal is not None for p in calls.seen] == [True, False]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_decoding_gets_no_mask(cache):
    ours, theirs = random_pair(transformers.AutoModelForCausalLM, "gemma2", DECODERS["gemma2"])
    inputs = random_inputs(4)
    with Calls() as calls:
        assert_same(generate(ours, inputs, cache_implementation=cache), generate(theirs, inputs))
    assert [p.mask for p in calls.seen] == [None] * 12


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_model_that_reads_the_mask_sees_that_of_eager(layout):
    from transformers.masking_utils import create_sliding_window_causal_mask as create

    arguments = {"attention_mask": None, "position_ids": None, **LAYOUTS[layout][0]}
    ours, theirs = (
        create(
            model.config,
            torch.empty(2, 9, 0),
            arguments["attention_mask"],
            None,
            arguments["position_ids"],
        )
        for model in random_pair(transformers.AutoModel, "mistral", DECODERS["mistral"])
    )
    assert torch.equal(ours, theirs)
    ours[..., 0] = theirs[..., 0] = 0  # What it writes counts too.
    x = torch.randn(2, 1, 9, 4)
    out, _ = transformers.AttentionInterface()["ascend"](None, x, x, x, ours)
    assert_same(
        [out.transpose(1, 2)], [torch.nn.functional.scaled_dot_product_attention(x, x, x, theirs)]
    )


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["gemma2", "bloom"])
def test_compiled_generation_needs_no_more_graphs(kind, cache):
    ours, theirs = random_pair(transformers.AutoModelForCausalLM, kind, DECODERS[kind])
    inputs = random_inputs(4)
    expected = generate(theirs, inputs, 12)

    def compiled(model):
        torch.compiler.reset()
        graphs = []
        model.forward = torch.compile(
            model.forward, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
        )
        return generate(model, inputs, 12, cache_implementation=cache), len(graphs)

    result, graphs = compiled(ours)
    assert_same(result, expected)
    assert graphs <= compiled(theirs)[1]


@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss"])
def test_attention_weights(kind):
    ours, theirs = random_pair(transformers.AutoModelForCausalLM, kind, DECODERS[kind])
    inputs = random_inputs(0)
    assert_same(*(model(**inputs, output_attentions=True).attentions for model in (ours, theirs)))


def test_continuous_batching(monkeypatch):
    functions = transformers.AttentionInterface._global_mapping
    monkeypatch.setitem(functions, "paged|eager", functions["paged|eager"])  # Puts it back after.
    monkeypatch.setitem(transformers.AttentionMaskInterface._global_mapping, "paged|eager", None)
    register_transformers_attention(continuous_batching=True)
    ours, theirs = random_pair(transformers.AutoModelForCausalLM, "gemma2", DECODERS["gemma2"])
    ours.set_attn_implementation("paged|eager")
    prompts = [torch.randint(3, 64, (length,)).tolist() for length in (2, 9, 20)]
    results = ours.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=16),
    )
    expected = [
        generate(theirs, {"input_ids": torch.tensor([p])})[0][0, -6:].tolist() for p in prompts
    ]
    assert [result.generated_tokens for result in results.values()] == expected
