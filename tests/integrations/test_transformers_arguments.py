"""What models and wrappers pass to the attention function is honoured or refused."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention

from .models import (
    LLAMA,
    SIZES,
    assert_same,
    decoders,
    generate,
    random_inputs,
    random_pair,
    transformers,
)


def attend(*args, **kwargs):
    return transformers.AttentionInterface._global_mapping["ascend"](*args, **kwargs)


def drop_the_mask(module, query, key, value, attention_mask, *args, **kwargs):
    return attend(module, query, key, value, None, *args, **kwargs)


@pytest.fixture(params=["ascend", "wrapper"])
def wrap(request, monkeypatch):
    """Keeps a model's masks from the function: by dropping them, or by a name that has none."""
    functions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    function = drop_the_mask if request.param == "ascend" else attend
    monkeypatch.setitem(functions._local_mapping, request.param, function)

    def wrapped(model):
        model.set_attn_implementation(request.param)
        return model

    return wrapped


def logits_and_gradients(model, **inputs):
    logits = model(**inputs).logits
    return logits, *torch.autograd.grad(logits.sin().sum(), list(model.parameters()))


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend="eager", fullgraph=True)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2"])
def test_generation_without_a_mask(wrap, kind):
    ours, theirs = decoders(kind)
    inputs = random_inputs(0)
    assert_same(generate(wrap(ours), inputs, prefill_chunk_size=4), generate(theirs, inputs))


@pytest.mark.parametrize("how", ["plain", "compiled", "checkpointed"])
def test_packed_training_without_a_mask(wrap, how):
    ours, theirs = decoders("gemma2")
    inputs = {
        "input_ids": torch.randint(3, 64, (2, 9)),
        "position_ids": torch.tensor([[0, 1, 2, 3, 4, 0, 1, 0, 1], [0, 0, *range(1, 8)]]),
        "use_cache": False,
    }
    ours = wrap(ours)
    if how == "checkpointed":
        ours.train().gradient_checkpointing_enable({"use_reentrant": False})
    ours = compiled(ours) if how == "compiled" else ours
    assert_same(logits_and_gradients(ours, **inputs), logits_and_gradients(theirs, **inputs))


def test_a_decoder_that_has_no_flag_and_no_mask(wrap):
    ours, theirs = decoders("llama")
    for layer in ours.model.layers:
        del layer.self_attn.is_causal
    inputs = random_inputs(0)
    assert_same(wrap(ours)(**inputs)[:1], theirs(**inputs)[:1])


def test_an_encoder_without_a_mask_keeps_its_window(wrap):
    sizes = {**SIZES, "intermediate_size": 32, "local_attention": 4}
    ours, theirs = random_pair(transformers.AutoModel, "modernbert", sizes)
    tokens = torch.randint(3, 64, (2, 9))
    assert_same(wrap(ours)(tokens)[:1], theirs(tokens)[:1])


def test_what_only_the_lost_mask_knew_is_refused(wrap):
    llama = wrap(decoders("llama")[0])
    with pytest.raises(ValueError, match="padding or a static cache"):
        generate(llama, random_inputs(4))
    with pytest.raises(ValueError, match="padding or a static cache"):
        generate(llama, random_inputs(0), cache_implementation="static")
    with pytest.raises(ValueError, match="attention_chunk_size of 3"):
        wrap(decoders("llama4_text")[0])(**random_inputs(0))


def test_cross_attention_that_has_no_flag_and_no_mask():
    sizes = {**LLAMA, "cross_attention_layers": [1], "pad_token_id": 0}
    config = transformers.MllamaTextConfig(**sizes, bos_token_id=1, eos_token_id=2)
    model = transformers.MllamaTextModel(config).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    tokens, states = torch.randint(3, 64, (2, 9)), torch.randn(2, 9, 32)
    results = []
    for name in ("ascend", "eager"):
        model.set_attn_implementation(name)
        results.append(model(tokens, cross_attention_states=states)[:1])
    assert_same(*results)


def flagged_pair(kind, sizes):
    models = random_pair(transformers.AutoModel, kind, sizes)
    for module in models[0].modules():
        if hasattr(module, "is_causal"):
            module.is_causal = True
    return models


def test_a_causal_flag_that_a_vision_tower_does_not_mean(wrap):
    sizes = {**SIZES, "intermediate_size": 32, "image_size": 8, "patch_size": 2}
    ours, theirs = flagged_pair("clip_vision_model", sizes)
    image = torch.randn(2, 3, 8, 8)
    if wrap(ours).config._attn_implementation == "ascend":
        assert_same(ours(image)[:1], theirs(image)[:1])
    else:
        with pytest.raises(ValueError, match="whether it is causal"):
            ours(image)


def test_a_causal_flag_that_an_encoder_does_not_mean():
    from transformers.models.bridgetower.modeling_bridgetower import BridgeTowerBertCrossLayer

    config = transformers.BridgeTowerTextConfig(**SIZES, intermediate_size=32)
    layer, states = BridgeTowerBertCrossLayer(config).eval(), torch.randn(2, 1, 5, 32)
    results = []
    for name in ("ascend", "eager"):
        config._attn_implementation = name
        results.append(layer(*states)[:1])
    assert_same(*results)


def test_a_causal_flag_yields_to_a_mask_that_hides_nothing():
    ours, theirs = flagged_pair("bert", {**SIZES, "intermediate_size": 32})
    tokens = torch.randint(3, 64, (2, 9))
    assert_same(ours(tokens)[:1], theirs(tokens)[:1])


def test_a_causal_model_that_has_no_cache():
    """That it made a causal mask is all that tells it from a vision tower."""
    config = type("NoCacheConfig", (transformers.PreTrainedConfig,), {})(
        attn_implementation="ascend"
    )
    layer, x = torch.nn.Identity(), torch.randn(1, 2, 5, 4)
    layer.config, layer.is_causal = config, True
    for causal in False, True:
        if causal:
            transformers.masking_utils.create_causal_mask(config, x[:, 0], None, None)
        out = attend(layer, x, x, x, None)[0].transpose(1, 2)
        assert_same([out], [scaled_dot_product_attention(x, x, x, is_causal=causal)])


QUERY, KEY = torch.arange(6)[:, None], torch.arange(6)
TOGETHER = (QUERY < 2) == (KEY < 2)
BOUNDS = {name: torch.tensor([0, 2, 6]) for name in ("cu_seq_lens_q", "cu_seq_lens_k")}
# name: (the layer's flag, arguments, what is visible)
WITHOUT_A_MASK = {
    "flag": (True, {}, KEY <= QUERY),
    "argument": (False, {"is_causal": True}, KEY <= QUERY),
    "argument over flag": (True, {"is_causal": False}, None),
    "window": (True, {"sliding_window": 2}, (KEY <= QUERY) & (KEY > QUERY - 2)),
    "window both ways": (False, {"sliding_window": 2}, (KEY - QUERY).abs() < 2),
    "window as a pair": (False, {"sliding_window": (-1, 1)}, KEY <= QUERY + 1),
    "bounds": (False, BOUNDS, TOGETHER),
    "causal bounds": (True, BOUNDS, TOGETHER & (KEY <= QUERY)),
    "seq_idx": (False, {"seq_idx": torch.tensor([[7, 7, 3, 3, 3, 3]])}, TOGETHER),
}


@pytest.mark.parametrize("case", WITHOUT_A_MASK)
def test_arguments_without_a_mask(case):
    layer, (q, k, v) = torch.nn.Identity(), torch.randn(3, 1, 2, 6, 4)
    layer.is_causal, arguments, visible = WITHOUT_A_MASK[case]
    out = attend(layer, q, k, v, None, **arguments)[0].transpose(1, 2)
    assert_same([out], [scaled_dot_product_attention(q, k, v, visible)])


@pytest.mark.parametrize(
    ("rows", "told_by", "how"),
    [
        *itertools.product([1, 2], ["cu_seq_lens", "seq_idx", "position_ids"], ["plain"]),
        (1, "cu_seq_lens", "compiled"),
        (2, "cu_seq_lens", "compiled"),
        (2, "seq_idx", "compiled"),
    ],
)
def test_flattened_documents_are_each_as_if_alone(rows, told_by, how):
    """With the default use_cache, transformers' own mask lets them mix."""
    ours, theirs = decoders("gemma2")
    documents = [[5, 6, 7, 8, 9], [10, 11]] * rows
    collate = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=told_by == "cu_seq_lens",
        return_seq_idx=told_by == "seq_idx",
        return_position_ids=told_by == "position_ids",
    )
    batch = collate([{"input_ids": tokens} for tokens in documents])
    for name in batch.keys() & {"input_ids", "labels", "position_ids", "seq_idx"}:
        batch[name] = batch[name].view(rows, -1)
    logits = (compiled(ours) if how == "compiled" else ours)(**batch).logits
    alone = [theirs(torch.tensor([tokens])).logits[0] for tokens in documents]
    assert_same([logits.flatten(0, 1)], [torch.cat(alone)])


def test_a_vision_tower_leaves_the_boundaries_to_the_text():
    vision = {**SIZES, "intermediate_size": 32, "image_size": 4, "patch_size": 2}
    sizes = {"vision_config": vision, "text_config": LLAMA, "image_token_index": 1}
    ours, theirs = random_pair(transformers.AutoModel, "llava", sizes)
    tokens, image = torch.tensor([[5, 6, 1, 1, 1, 1]]), torch.randn(1, 3, 4, 4)
    states = ours(tokens, image, **BOUNDS)[0]
    assert_same([states[:, 2:]], theirs(tokens[:, 2:], image)[:1])


def test_chunks_that_would_not_start_with_a_document_are_refused():
    ours, theirs = decoders("llama4_text")
    tokens, positions = torch.randint(3, 64, (1, 6)), torch.tensor([[0, 1, 0, 1, 2, 3]])
    with pytest.raises(ValueError, match="use_cache=False"):
        ours(tokens, **BOUNDS)
    logits = ours(tokens, position_ids=positions, use_cache=False, **BOUNDS).logits
    assert_same([logits[:, 2:]], [theirs(tokens[:, 2:]).logits])


def test_boundaries_with_padding():
    ours, theirs = decoders("llama")
    tokens, marks = torch.randint(3, 64, (1, 6)), torch.tensor([[1, 1, 0, 1, 1, 1]])
    logits = ours(tokens, attention_mask=marks, **BOUNDS).logits
    assert_same([logits[:, 3:]], [theirs(tokens[:, 3:]).logits])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"block_indices": torch.zeros(1)}, NotImplementedError, "block-sparse attention"),
        ({"block_table": torch.zeros(1)}, NotImplementedError, "block_table"),
        ({"head_mask": torch.zeros(2)}, NotImplementedError, "head_mask"),
        ({"indices": torch.zeros(1)}, NotImplementedError, "indices"),
        ({"sinks": torch.zeros(1)}, NotImplementedError, "sinks that vary"),
        ({"cache": object(), "read_index": []}, NotImplementedError, "passes cache"),
        ({"attention_mask": torch.ones(1, 6, dtype=torch.bool)}, TypeError, "padding mask"),
        ({"cu_seq_lens_q": torch.tensor([0, 6])}, ValueError, "together"),
        (dict.fromkeys(BOUNDS, torch.tensor([0, 3])), ValueError, "number of queries"),
        ({"seq_idx": torch.zeros(1, 3)}, ValueError, "seq_idx"),
    ],
)
def test_an_argument_that_would_be_dropped_is_refused(arguments, error, message):
    x = torch.randn(1, 2, 6, 4)
    with pytest.raises(error, match=message):
        attend(torch.nn.Identity(), x, x, x, **{"attention_mask": None, **arguments})


def test_a_compiled_graph_checks_the_boundaries():
    x = torch.randn(1, 2, 6, 4)
    function = compiled(transformers.AttentionInterface()["ascend"])
    with pytest.raises(RuntimeError, match="number of queries"):
        function(None, x, x, x, None, **dict.fromkeys(BOUNDS, torch.tensor([0, 3])))


def test_context_parallel_is_refused():
    """As rank 0 of 2. Nothing is sent before the error, so the other rank need not run."""
    from torch.distributed.tensor.experimental import context_parallel
    from torch.testing._internal.distributed.fake_pg import FakeStore

    ours, _ = decoders("llama")
    tokens = torch.randint(3, 64, (1, 8))
    traced = compiled(ours)
    traced(tokens[:, :4].clone())
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        mesh = dist.init_device_mesh("cpu", (2,))
        with context_parallel(mesh, buffers=[tokens], buffer_seq_dims=[1]), torch.enable_grad():
            for model in ours, traced:
                with pytest.raises(RuntimeError, match="context_parallel"):
                    model(tokens)
    finally:
        dist.destroy_process_group()
    ours(tokens)
