"""Leaving the fused kernels is never silent. In every other test, the warning is an error."""

import warnings

import pytest
import torch

from torch_ascend_ops import SlowPathWarning, flash_attention, flex_attention

from .oracle import qkv


@pytest.mark.backends("sim", "npu")
@pytest.mark.parametrize(
    ("width", "dtype", "message"),
    [(8, torch.float32, "query is torch.float32; convert"), (1024, torch.half, "width 1024; keep")],
)
def test_what_ascend_lacks_warns_in_both_passes(device, width, dtype, message):
    q = torch.ones(1, 1, 2, width, dtype=dtype, device=device, requires_grad=True)
    with pytest.warns(SlowPathWarning, match=message) as caught:
        out = flash_attention(q, q, q)
    assert caught[0].filename == __file__
    with pytest.warns(SlowPathWarning, match=message):
        out.sum().backward()


@pytest.mark.backends("sim")
def test_a_compiled_call_warns_when_it_runs(backend):
    compiled = torch.compile(flash_attention, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        with pytest.warns(SlowPathWarning, match=r"float32.*sim\.record"):
            compiled(*qkv())


@pytest.mark.backends("cpu", "sim", "npu")
def test_other_derivatives_warn(device, dtype):
    q, k, v = qkv(dtype=dtype, device=device)
    with pytest.warns(SlowPathWarning, match="forward-mode"):
        torch.func.jvp(lambda q: flash_attention(q, k, v), (q,), (q,))
    out = flash_attention(q.requires_grad_(), k, v)
    (grad,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    with pytest.warns(SlowPathWarning, match="second derivative"):
        grad.sum().backward()


@pytest.mark.backends("cpu", "sim", "npu")
def test_the_operation_that_the_kernels_lack_is_named(device, dtype):
    inputs = qkv(dtype=dtype, device=device)
    with pytest.warns(SlowPathWarning, match="the kernels lack erfc"):
        flex_attention(*inputs, lambda s, b, h, q, kv: s.erfc())
    flex_attention(*inputs, lambda s, b, h, q, kv: s + ((q - kv) / 2).erfc())


@pytest.mark.backends("sim", "npu")
def test_a_deterministic_sum_on_ascend_warns(device, dtype):
    mask = torch.zeros(1, 1, 11, 13, device=device, requires_grad=True)
    inputs = qkv(dtype=dtype, device=device)
    out, *_ = torch.ops.ascend.fused_attention(*inputs, mask, deterministic=True)
    with pytest.warns(SlowPathWarning, match="deterministic gradient"):
        out.sum().backward()


@pytest.mark.backends("reference", "cpu")
def test_float64_and_the_reference_never_warn(backend):
    q, k, v = qkv(dtype=torch.float64 if backend == "cpu" else torch.float32)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        flex_attention(q.requires_grad_(), k, v, lambda s, *_: s.erfc()).sum().backward()
        torch.func.jvp(lambda q: flash_attention(q, k, v), (q,), (q,))
    assert SlowPathWarning not in [warning.category for warning in caught]
