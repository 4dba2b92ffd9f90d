"""attn_implementation="ascend" in small random models, against "eager"."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_ascend_ops
from torch_ascend_ops import register_transformers_attention

from .models import (
    DECODERS,
    OTHERS,
    assert_same,
    decoders,
    generate,
    random_inputs,
    random_pair,
    transformers,
)


@pytest.mark.parametrize("padding", [0, 4])
@pytest.mark.parametrize("kind", DECODERS)
def test_other_decoders(kind, padding):
    ours, theirs = decoders(kind)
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


@pytest.mark.backends("cpu", "sim")
@pytest.mark.parametrize("kind", ["t5", "bert"])
def test_a_position_bias_and_dropout_train_on_the_kernels(backend, kind):
    sizes = {**OTHERS[kind], "dropout_rate": 0.0, "hidden_dropout_prob": 0.0}
    ours, theirs = random_pair(transformers.AutoModel, kind, sizes)
    inputs, direction = random_inputs(4), torch.randn(2, 9, 32)
    if kind == "t5":
        inputs["decoder_input_ids"] = inputs["input_ids"]
    chosen = "relative_attention_bias" if kind == "t5" else "query.weight"

    def gradient(model):
        parameters = [p for name, p in model.named_parameters() if chosen in name]
        loss = (model(**inputs).last_hidden_state * direction).sum()
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, parameters)]).float()

    exact = gradient(theirs)
    theirs.set_attn_implementation("sdpa")  # Like ours, its backward reads the rounded output.
    rounding = (gradient(theirs.half()) - exact).norm()
    with warnings.catch_warnings():
        warnings.simplefilter("error", torch_ascend_ops.SlowPathWarning)
        assert (gradient(ours.half()) - exact).norm() <= 2 * rounding
        trained = gradient(ours.train())
    assert trained.isfinite().all()
    assert ((trained - exact).norm() > 10 * rounding) == (kind == "bert")  # It alone drops weights.


@pytest.mark.parametrize("padding", [0, 4])
@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss", "gpt2", "opt"])
def test_attention_weights(kind, padding):
    inputs = random_inputs(padding)
    results = [model(**inputs, output_attentions=True).attentions for model in decoders(kind)]
    assert_same(*([layer[:, :, padding:] for layer in layers] for layers in results))
    assert len(results[0]) == 2


@pytest.mark.parametrize("rows", [1, 2])
def test_attention_weights_of_packed_documents(rows):
    inputs = {
        "input_ids": torch.randint(3, 64, (rows, 5)),
        "position_ids": torch.tensor([[0, 1, 2, 0, 1]]),
        "use_cache": False,
        "output_attentions": True,
    }
    assert_same(*(model(**inputs).attentions for model in decoders("llama")))


def test_attention_weights_that_the_config_asks_for():
    ours, theirs = decoders("llama")
    for model, name in (ours, "ascend"), (theirs, "eager"):
        model.set_attn_implementation("eager")  # The config takes the option under this name alone.
        model.config.output_attentions = True
        model.set_attn_implementation(name)
    inputs = random_inputs(0)
    expected = theirs(**inputs).attentions
    assert_same(ours(**inputs).attentions, expected)
    torch.compiler.reset()
    assert_same(torch.compile(ours, backend="eager", fullgraph=True)(**inputs).attentions, expected)


def test_a_loss_on_the_weights_under_checkpointing():
    sizes = {**DECODERS["gpt2"], "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    inputs = random_inputs(0)

    def gradients(model):
        model.train().gradient_checkpointing_enable({"use_reentrant": False})
        result = model(**inputs, output_attentions=True, use_cache=False)
        loss = result[0].sin().sum() + torch.stack(result.attentions).square().sum()
        return torch.autograd.grad(loss, list(model.parameters()))

    assert_same(*map(gradients, random_pair(transformers.AutoModel, "gpt2", sizes)))


def test_threads_share_a_model():
    ours, theirs = decoders("gpt2")
    calls = [{**random_inputs(0), "output_attentions": i % 2 == 0} for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda inputs: ours(**inputs), calls))
    for inputs, result in zip(calls, results, strict=True):
        expected = theirs(**inputs)
        assert_same(*([x.logits, *(x.attentions or ())] for x in (result, expected)))


def test_continuous_batching(monkeypatch):
    functions = transformers.AttentionInterface._global_mapping
    monkeypatch.setitem(functions, "paged|eager", functions["paged|eager"])  # Puts it back after.
    monkeypatch.setitem(transformers.AttentionMaskInterface._global_mapping, "paged|eager", None)
    register_transformers_attention(continuous_batching=True)
    ours, theirs = decoders("gemma2")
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
