"""What the op gets for transformers' masks, in eager mode and compiled."""

import pytest
import torch

from ..attention.oracle import assert_matches, oracle, qkv
from .models import (
    DECODERS,
    Calls,
    assert_same,
    decoders,
    generate,
    random_inputs,
    random_pair,
    transformers,
)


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

    ours, theirs = decoders("gemma2")
    with Calls() as calls:
        assert_same(logits_and_gradients(ours), logits_and_gradients(theirs))
    assert [p.mask is not None and p.mask.shape for p in calls.seen] == [mask_shape or False] * 2
    assert [p.min_diagonal is not None for p in calls.seen] == [True, False]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_decoding_gets_no_mask(cache):
    ours, theirs = decoders("gemma2")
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
    ours, theirs = decoders(kind)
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


@pytest.mark.skipif(torch.__version__ < "2.13", reason="there the mask is dense")
@pytest.mark.parametrize("use_cache", [False, True])
def test_compiled_documents_and_windows_are_no_dense_mask(use_cache):
    ours, theirs = decoders("gemma2")
    lengths = [[150, 20, 130], [1, 299]]
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths])
    inputs = {"input_ids": torch.randint(3, 64, (2, 300)), "position_ids": positions}
    seen = []

    def record(graph, _):
        def run(*tensors):
            with Calls() as calls:
                results = graph(*tensors)
            seen.extend(calls.seen)
            return results

        return run

    torch.compiler.reset()
    logits = torch.compile(ours, backend=record, fullgraph=True)(
        **inputs, use_cache=use_cache
    ).logits
    assert_same([logits], [theirs(**inputs, use_cache=False).logits])
    assert [(p.mask, p.min_diagonal, p.max_diagonal) for p in seen] == [
        (None, -2, 0),
        (None, None, 0),
    ]
    assert all(p.blocks[0, 0, -1, 0] == 0 for p in seen)


def test_packed_training_under_inductor():
    """One graph serves any number of documents."""
    ours, theirs = (model.config for model in decoders("mistral"))
    create = transformers.masking_utils.create_sliding_window_causal_mask
    attend = transformers.AttentionInterface()["ascend"]
    x, direction = torch.randn(1, 2, 9, 4, requires_grad=True), torch.randn(1, 9, 2, 4)

    def layer(x, positions):
        return attend(None, x, x, x, create(ours, x[:, 0], None, None, positions))[0]

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True)
    for positions in torch.tensor([[[0, 1, 2, 3, 4, 0, 1, 0, 1]], [[0, *range(8)]]]):
        mask = create(theirs, x[:, 0], None, None, positions)
        expected = torch.nn.functional.scaled_dot_product_attention(x, x, x, mask).transpose(1, 2)
        with torch._dynamo.config.patch(error_on_recompile=True):
            out = compiled(x, positions.clone())
        assert_same(*([y, *torch.autograd.grad(y, x, direction)] for y in (out, expected)))


@pytest.mark.parametrize("kind", ["gemma2", "llama4_text"])
def test_an_exported_model(kind):
    ours, theirs = decoders(kind)
    inputs = {**random_inputs(4), "use_cache": False}
    exported = torch.export.export(ours.model, (), inputs).module()
    assert_same(*([model(**inputs)[0][:, 4:]] for model in (exported, theirs.model)))


@pytest.mark.parametrize(
    "overlay",
    [
        lambda b, h, q, k: q - k <= 2,
        lambda b, h, q, k: (q - k) % 2 == 0,
        lambda b, h, q, k: (k > q - 4) & (k > q - 2),
        lambda b, h, q, k: k >= 2,
        lambda b, h, q, k: q - k <= 1.5,
        lambda b, h, q, k: q - b <= k,
        lambda b, h, q, k, ids=torch.tensor([[0, 1, 0] * 3] * 2): ids[b, q] == ids[b, k],  # noqa: B008
    ],
)
def test_a_mask_function_of_the_model(overlay):
    ours, theirs = (
        transformers.masking_utils.create_causal_mask(
            model.config, torch.empty(2, 9, 0), None, None, and_mask_function=overlay
        )
        for model in decoders("llama")
    )
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize(
    "option", [None, "softcap", "s_aux", "position_bias", "dropout", "output_attentions", "written"]
)
def test_a_step_that_sees_the_whole_cache_keeps_every_option(option):
    query, key, value = qkv(1, 9, kv_heads=2)
    mask = transformers.AttentionMaskInterface()["ascend"](
        batch_size=2, q_length=1, kv_length=9, q_offset=8
    )
    bias, sinks = torch.randn(2, 1, 1, 9), torch.randn(4)
    given, meant = {
        "softcap": ({"softcap": 0.5}, {"softcap": 0.5}),
        "s_aux": ({"s_aux": sinks}, {"sinks": sinks}),
        "position_bias": ({"position_bias": bias}, {"attn_mask": bias}),
        "dropout": ({"dropout": 1.0}, {"dropout_factors": 0.0}),
        "output_attentions": ({"output_attentions": True}, {}),
        "written": ({}, {"attn_mask": bias}),
    }.get(option, ({}, {}))
    if option == "written":
        mask += bias
    attend = transformers.AttentionInterface()["ascend"]
    out, weights = attend(torch.nn.Module(), query, key, value, mask, scaling=0.6, **given)
    expected, _ = oracle(query, key, value, scale=0.6, enable_gqa=True, **meant)
    assert_matches([out], [expected.transpose(1, 2)])
    assert (weights is not None) == (option == "output_attentions")
