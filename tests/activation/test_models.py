"""Models that were not written for us, with no edit but activate()."""

import pytest
import torch
from torch import nn

from torch_ascend_ops import activate

from .watch import BOTH_PASSES, assert_agree, compare, launches, randn

pytestmark = [pytest.mark.backends("cpu", "sim", "npu"), pytest.mark.usefixtures("any_size")]
PADDING = torch.arange(10) >= torch.tensor([[10], [4], [7]])
FUTURE = torch.ones(10, 10, dtype=torch.bool).triu(1)
MASKS = {
    "none": {},
    "padding": {"src_key_padding_mask": PADDING},
    "causal": {"mask": FUTURE},
    "both": {"mask": FUTURE, "src_key_padding_mask": PADDING},
}


def encoder(nested=False, **options):
    layer = nn.TransformerEncoderLayer(32, 2, 48, 0.0, batch_first=True, **options)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=nested)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}], ids=len)
def test_transformer_encoder(masks, options, device, dtype):
    model = encoder(**options).to(device, dtype)
    masks = {name: mask.to(device) for name, mask in MASKS[masks].items()}
    (x,) = randn((3, 10, 32), dtype=dtype, device=device)
    expected = model(x, **masks)
    x.requires_grad_(bool(options))  # One rounding can flip a ReLU, and so change a gradient.
    assert compare(lambda x: model(x, **masks), x) == (BOTH_PASSES if options else {"forward"})
    with torch.no_grad(), activate(), launches() as seen:
        assert_agree([model.eval()(x, **masks)], [expected])
    assert seen == {"forward": 2}


@pytest.mark.backends("cpu", "sim")
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_transformer_encoder_with_nested_tensors(dtype):
    model = encoder(nested=True).to(dtype).eval()
    with torch.no_grad():
        x = torch.randn(3, 10, 32, dtype=dtype)
        assert compare(lambda: model(x, src_key_padding_mask=PADDING)) == {"forward"}


@pytest.mark.backends("cpu", "sim")
def test_multi_head_attention(dtype):
    module = nn.MultiheadAttention(32, 2, batch_first=True, dtype=dtype).eval()
    x, blind = torch.randn(3, 10, 32, dtype=dtype), PADDING | (torch.arange(3)[:, None] == 1)
    with torch.no_grad():
        assert not compare(lambda: module(x, x, x))
        assert compare(lambda: module(x, x, x, blind, need_weights=False)[0])
        assert compare(lambda: module(x[:, :3], x, x, need_weights=False)[0])
        with torch.autocast("cpu", torch.float16):
            wide = x.float()
            assert compare(lambda: module.float()(wide, wide, wide, need_weights=False)[0])
        with activate():
            assert module.to(dtype)(x, x, x, need_weights=False)[1] is None


def test_a_transformers_model_left_on_sdpa(device, dtype):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    model = transformers.AutoModel.from_config(config, attn_implementation="sdpa").to(device, dtype)
    (x,) = randn((3, 10, 64), dtype=dtype, device=device)
    for mask in None, (~PADDING).to(device):
        run = lambda x, mask=mask: model(inputs_embeds=x, attention_mask=mask)[0]  # noqa: E731
        assert compare(run, x) == BOTH_PASSES


def test_a_diffusers_transformer(device, dtype):
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.Transformer2DModel(
        activation_fn="gelu",
        num_attention_heads=2,
        attention_head_dim=16,
        in_channels=32,
        cross_attention_dim=24,
    ).to(device, dtype)
    inputs = randn((3, 32, 4, 4), (3, 10, 24), dtype=dtype, device=device)
    visible = (~PADDING).to(device)
    assert compare(lambda *x: model(*x, encoder_attention_mask=visible)[0], *inputs) == BOTH_PASSES
