"""Sparse4to2Linear against the nn.Linear that it replaces."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from torch_ascend_ops import Sparse4to2Linear, sparse4to2_prune, sparse4to2_unpack

from .cases import assert_same, sparse_weight


def sparse_linear(in_features=70, out_features=19, bias=True):
    linear = nn.Linear(in_features, out_features, bias).requires_grad_(False)
    linear.weight *= sparse_weight(out_features, in_features) != 0
    return linear


@pytest.fixture
def layer():
    return Sparse4to2Linear.from_linear(sparse_linear())


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("leading", [(), (0,), (7,), (2, 3, 4)])
def test_is_within_rounding_of_the_linear_layer(device, leading, bias):
    linear = sparse_linear(bias=bias)
    linear.weight *= torch.logspace(-3, 3, 19)[:, None]  # One scale for all would lose rows.
    x = torch.randn(*leading, 70) * 10 ** torch.randn(*leading, 1)
    out = Sparse4to2Linear.from_linear(linear).to(device)(x.to(device)).cpu()
    x, weight = x.double(), linear.double().weight
    x_error, weight_error = (t.abs().amax(-1, keepdim=True) / 254 for t in (x, weight))
    bound = x_error * weight.abs().sum(-1) + (x.abs() + x_error) @ (weight_error * (weight != 0)).T
    assert out.shape == (*leading, 19)
    assert ((out - linear(x)).abs() <= bound + 1e-6 * linear(x).abs()).all()


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("tokens", "width"), [(1, 3), (5, 70), (40, 1029)])
def test_the_input_is_rounded_as_torch_rounds_it(device, dtype, tokens, width):
    layer = Sparse4to2Linear.from_linear(sparse_linear(width))
    x = (torch.randn(tokens, width + 2) * 10 ** torch.randn(tokens, 1)).to(dtype)[:, 1:-1]
    x[0] = torch.arange(width) % 254 / 2  # Ties, once the scale is 1.
    x[0, 0] = -127
    scale = x.float().abs().amax(1, keepdim=True) / 127
    weight = sparse4to2_unpack(layer.packed, layer.index, 19, width)
    product = ((x.float() / scale).round().double() @ weight.double().T).float()
    expected = (product * layer.weight_scale * scale + layer.bias).to(dtype)
    assert_same(layer.to(device)(x.to(device)), expected)
    assert_same(torch.vmap(layer, 1)(x.T.to(device)), expected)


def test_rounds_to_the_nearest_step(device):
    linear = nn.Linear(4, 1, bias=False).requires_grad_(False)
    linear.weight.copy_(torch.tensor([0, -254, 0, 5.2]))  # Steps of 2: -127 and 3.
    x = torch.tensor([63.5, 0.9, 0, -1.4], device=device)  # Steps of 0.5: 2 and -3.
    assert Sparse4to2Linear.from_linear(linear).to(device)(x).item() == -127 * 2 + 3 * -3


def test_a_token_affects_only_its_own_row(device, layer):
    layer.to(device)
    x = torch.randn(5, 70, device=device)
    x[0], x[1], x[2, 3], x[3, 5] = 0, 1e-44, torch.nan, torch.inf
    out = layer(x)
    assert_same(out[:2], layer.bias.expand(2, -1))
    assert not out[2:4].isfinite().any()
    assert_same(out[4], layer(x[4]))


def test_a_dense_layer_is_pruned_only_on_request():
    linear = sparse_linear()
    linear.weight[3, 8:12] = torch.tensor([1, 1e-9, -1, 0])  # 2:4 only after rounding.
    before = linear.weight.clone()
    with pytest.raises(ValueError, match="row 3, column 8; prune=True"):
        Sparse4to2Linear.from_linear(linear)
    layer = Sparse4to2Linear.from_linear(linear, prune=True)
    weight = sparse4to2_unpack(layer.packed, layer.index, 19, 70) * layer.weight_scale[:, None]
    torch.testing.assert_close(weight, sparse4to2_prune(before), rtol=0, atol=1 / 254)
    assert_same(linear.weight, before)


def test_bad_arguments_are_named(layer):
    class Doubled(nn.Linear):
        def forward(self, input):
            return 2 * super().forward(input)

    infinite = sparse_linear()
    infinite.weight[0, 0] = torch.inf
    for error, message, function, *args in [
        (TypeError, "plain nn.Linear, got .*Conv1d", layer.from_linear, nn.Conv1d(4, 4, 1)),
        (TypeError, "plain nn.Linear, got .*Doubled", layer.from_linear, Doubled(4, 4)),
        (ValueError, "weight must be finite", layer.from_linear, infinite),
        (ValueError, "in_features must be from 1 to 65535, got 65536", Sparse4to2Linear, 65536, 1),
        (ValueError, "out_features must not be negative", Sparse4to2Linear, 4, -1),
        (ValueError, r"input must be \[..., 70\], got \[2, 69\]", layer, torch.ones(2, 69)),
        (TypeError, "input must be .* got torch.float64", layer, torch.ones(70).double()),
    ]:
        with pytest.raises(error, match=message):
            function(*args)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("method", ["to", "type"])
def test_conversions_leave_the_scales_alone(device, layer, dtype, method):
    layer.to(device)
    layer.bias.copy_(layer.bias.to(dtype))
    x = torch.randn(3, 70, device=device).to(dtype)
    converted = getattr(nn.Sequential(copy.deepcopy(layer)), method)(dtype)[0]
    assert converted.bias.dtype == dtype
    assert_same(converted.weight_scale, layer.weight_scale)
    assert_same(converted(x), layer(x.float()).to(dtype))


def test_moves_and_converts_at_once(layer):
    layer.to("meta", torch.float16)
    assert all(buffer.is_meta for buffer in layer.buffers())
    assert layer.weight_scale.dtype == torch.float32
    assert layer(torch.empty(3, 70, device="meta")).shape == (3, 19)


def test_follows_autocast(device, layer):
    layer, x = layer.to(device), torch.randn(3, 70, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        out = layer(x)
    assert_same(out, layer(x).bfloat16())


def test_backward_raises(layer):
    with pytest.raises(NotImplementedError, match="no gradient"):
        layer(torch.randn(3, 70, requires_grad=True)).sum().backward()


def test_the_state_dict_is_pinned():
    """Saved models hold exactly this."""
    saved = {
        "packed": torch.zeros(1, 1, 16, 32, dtype=torch.int8),
        "index": torch.zeros(1, 1, 16, 8, dtype=torch.uint8),
        "weight_scale": torch.tensor([0.5]),
        "weight_shape": torch.tensor([1, 7]),
        "bias": torch.tensor([0.25]),
    }
    saved["packed"][0, 0, 0, :4] = torch.tensor([5, -127, 3, 0])
    saved["index"][0, 0, 0, 0] = 0x29
    linear = nn.Linear(7, 1).requires_grad_(False)
    linear.weight[:], linear.bias[:] = torch.tensor([0, 2.5, 0, -63.5, 0, 0, 1.5]), 0.25
    state = Sparse4to2Linear.from_linear(linear).state_dict()
    torch.testing.assert_close(state, saved, rtol=0, atol=0)
    layer = Sparse4to2Linear(7, 1)
    layer.load_state_dict(saved)
    assert layer(torch.tensor([127.0, 2, 9, 1, 9, 9, 4])).item() == 5 - 63.5 + 6 + 0.25


@pytest.mark.parametrize("on_meta", [False, True])
def test_survives_safetensors(layer, on_meta):
    safetensors = pytest.importorskip("safetensors.torch")
    loaded = nn.Sequential(Sparse4to2Linear(70, 19, device="meta" if on_meta else None))
    state = safetensors.load(safetensors.save(nn.Sequential(layer).state_dict()))
    loaded.load_state_dict(state, assign=on_meta)
    x = torch.randn(3, 70)
    assert_same(loaded(x), layer(x))


def test_a_wrong_state_dict_is_refused_whole(layer):
    narrower = Sparse4to2Linear(68, 19)  # Every other tensor has the same shape.
    with pytest.raises(RuntimeError, match=r"this layer's \[19, 68\], got \[19, 70\]"):
        narrower.load_state_dict(layer.state_dict())
    same = Sparse4to2Linear(70, 19)
    with pytest.raises(TypeError, match=r"weight_scale must be float32, got torch\.float16"):
        same.load_state_dict({**layer.state_dict(), "weight_scale": layer.weight_scale.half()})
    assert not narrower.packed.any()
    assert not same.packed.any()


@pytest.mark.backends("cpu", "npu")
def test_compiles_and_exports(device, layer):
    layer.to(device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    tokens = {"input": {0: torch.export.Dim("tokens")}}
    example = torch.randn(3, 70, device=device)
    file = io.BytesIO()
    torch.export.save(torch.export.export(layer, (example,), dynamic_shapes=tokens), file)
    exported = torch.export.load(file).module()
    for count in 3, 8:
        x = torch.randint(-100, 100, (count, 70), device=device).float()
        x[:, 0] = 127  # No value is near a tie, which a compiled division could round otherwise.
        torch.testing.assert_close(compiled(x), layer(x))
        assert_same(exported(x), layer(x))


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("hook", ["prune", "weight_norm"])
def test_a_weight_that_a_hook_computes_is_the_loaded_one(hook):
    def hooked():
        linear, mask = torch.nn.Linear(8, 3), torch.tensor([1.0, 0, 0, 1] * 2).expand(3, 8)
        if hook == "weight_norm":
            linear.weight.data *= mask
            return torch.nn.utils.weight_norm(linear)
        prune.custom_from_mask(linear, "bias", torch.tensor([1.0, 0, 1]))
        return prune.custom_from_mask(linear, "weight", mask)

    saved, loaded, x = hooked(), hooked(), torch.randn(5, 8)
    loaded.load_state_dict(saved.state_dict())
    torch.testing.assert_close(Sparse4to2Linear.from_linear(loaded)(x), saved(x), rtol=0, atol=0.03)


def test_the_stored_weight_stays_contiguous():
    layer = Sparse4to2Linear(128, 32).to(memory_format=torch.channels_last)
    assert all(buffer.is_contiguous() for buffer in layer.buffers())
    state = layer.state_dict()
    state["packed"] = state["packed"].contiguous(memory_format=torch.channels_last)
    layer.load_state_dict(state, assign=True)
    assert all(buffer.is_contiguous() for buffer in layer.buffers())


@pytest.mark.parametrize("name", ["packed", "index", "weight_scale", "bias"])
@pytest.mark.parametrize("way", ["parameter", "parametrized"])
def test_a_tensor_need_not_stay_a_buffer(layer, name, way):
    x = torch.randn(3, 70)
    expected = layer(x)
    if way == "parameter":
        setattr(layer, name, nn.Parameter(getattr(layer, name), requires_grad=False))
    else:
        nn.utils.parametrize.register_parametrization(layer, name, nn.Identity())
    assert torch.equal(layer(x), expected)
