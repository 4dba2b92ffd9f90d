"""The usual call gives what the op gives, and leaves every other call to the op."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from torch_ascend_ops import flash_attention
from torch_ascend_ops._attention.usual import attend_if_usual

from .oracle import assert_agrees, qkv

pytestmark = pytest.mark.backends("cpu", "sim", "npu")

KEY_LAYOUTS = {
    "dense": lambda t: t,
    "of a longer cache": lambda t: torch.cat([t, t], 2)[:, :, : t.shape[2]],
    "tokens first": lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
    "shared by the batch": lambda t: t[:1].expand_as(t),
}


def attend(query, key, value, grouped=True):
    return attend_if_usual(query, key, value, grouped, None, None)


@given(
    queries=st.sampled_from([1, 2, 17]),
    keys=st.integers(1, 40),
    key_heads=st.sampled_from([1, 2, 4]),
    scale=st.sampled_from([None, 0.0, -0.3]),
    diagonal=st.sampled_from([None, 0, -1, 5, -(1 << 60), 1 << 60]),
    layout=st.sampled_from(list(KEY_LAYOUTS)),
)
def test_it_has_the_bits_and_strides_of_the_op(
    device, dtype, queries, keys, key_heads, scale, diagonal, layout
):
    query, key, value = qkv(queries, keys, 4, key_heads, dtype, device)
    inputs = query, *map(KEY_LAYOUTS[layout], (key, value))
    actual = attend_if_usual(*inputs, True, scale, diagonal)
    expected = torch.ops.ascend.fused_attention(*inputs, scale=scale, max_diagonal=diagonal)[:2]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize(
    "options", [{}, {"scale": 0.7}, {"q_offset": 3}, {"is_causal": True, "q_offset": 3}], ids=str
)
def test_flash_attention_without_gradients(device, dtype, options):
    inputs = qkv(kv_heads=2, dtype=dtype)
    options = {"enable_gqa": True, **options}
    actual = flash_attention(*(t.to(device) for t in inputs), return_lse=True, **options)
    assert_agrees(actual, dtype, lambda oracle: oracle(*inputs, **options))


UNUSUAL = {
    "no tensor": lambda t: None,
    "a parameter": lambda t: torch.nn.Parameter(t, requires_grad=False),
    "a gradient": lambda t: t.requires_grad_(),
    "a lazy negation": torch._neg_view,
    "another device": lambda t: torch.empty_like(t, device="meta"),
    "another type": lambda t: t.to(torch.float16 if t.dtype != torch.float16 else torch.bfloat16),
    "three axes": lambda t: t[0],
    "five axes": lambda t: t[None],
    "another batch": lambda t: t[:1],
    "three heads": lambda t: t[:, :3].contiguous(),
    "no tokens": lambda t: t[:, :, :0],
    "no width": lambda t: t[..., :0],
}


@pytest.mark.parametrize("change", UNUSUAL)
@pytest.mark.parametrize("place", range(3))
def test_an_unusual_tensor_is_declined(device, dtype, change, place):
    inputs = qkv(dtype=dtype, device=device)
    assert attend(*inputs) is not None
    inputs[place] = UNUSUAL[change](inputs[place])
    assert attend(*inputs) is None


def test_sizes_that_do_not_fit_are_declined(device, dtype):
    query, key, value = qkv(kv_heads=2, dtype=dtype, device=device)
    assert attend(query, key, value, grouped=False) is None
    assert attend(query, key[..., :7], value) is None
    assert attend(query, key, value[:, :, :12]) is None
    assert attend(KEY_LAYOUTS["tokens first"](query), key, value) is None
    assert attend(query, *(t[:, :, :1].expand(-1, -1, 2**30 + 1, -1) for t in (key, value))) is None


@pytest.mark.backends("sim", "npu")
def test_what_the_ascend_kernels_cannot_read_is_declined(device, dtype):
    query, key, value = qkv(dtype=dtype, device=device)
    assert attend(query.float(), key.float(), value.float()) is None
    assert attend(query, key, value.repeat(1, 1, 1, 103)) is None
    assert attend(query, key.repeat(1, 1, 1, 2)[..., ::2], value) is None


@pytest.mark.backends("cpu")
@pytest.mark.parametrize(
    "watcher",
    [
        lambda: FlopCounterMode(display=False),
        lambda: torch.autocast("cpu"),
        lambda: torch.device("cpu"),
        torch.profiler.profile,
        forward_ad.dual_level,
    ],
)
def test_a_watched_call_is_declined(backend, watcher):
    inputs = qkv()
    with watcher():
        assert attend(*inputs) is None
    with torch.inference_mode():
        assert attend(*qkv()) is not None
