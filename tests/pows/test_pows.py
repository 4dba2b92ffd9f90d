"""pows against float64, on every backend."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.axis_cases import (
    FLOATS,
    INF,
    NAN,
    assert_same,
    largest_allocation,
    layouts,
    name,
)
from torch_ascend_ops import pows

pytestmark = pytest.mark.kernels

SHORT_PATHS = [0, 1, 2, 3, -1, -2, 0.5, -0.5]
GENERAL = [1.7, -1.7, 0.01, 4, 5, -3, -4, 15.5, 16, -16]
EXTREME = [2**24 - 1, -(2**24) + 1, 2**24, 2**23 - 0.5, 1e-30, 1e30, 1e300, INF, -INF, NAN]
# Relative error in float32 for |exponent| <= 16. Ascend's bound assumes Exp and Ln good to 1 ulp.
ERROR = {"reference": 2e-6, "cpu": 2e-6, "sim": 2e-5, "npu": 2e-5}


def in_float32(number):
    return torch.tensor(number, dtype=torch.float64).float()


def exact(x, exponent):
    return x.cpu().double().pow(in_float32(exponent).item())


def assert_rounded_from(result, expected, error):
    """The result is some number within `error` of the expected one, rounded once."""
    bounds = torch.stack([expected * (1 - error), expected * (1 + error)]).to(result.dtype)
    numbers = result.cpu().nan_to_num(0, INF, -INF)
    assert_same(result, numbers.clamp(bounds.amin(0), bounds.amax(0)))


@pytest.mark.parametrize("exponent", SHORT_PATHS + GENERAL)
def test_accuracy_over_all_normal_numbers(backend, device, exponent):
    largest_log = 87 / max(abs(exponent), 1)
    x = torch.linspace(-largest_log, largest_log, 30001).exp()
    x[::7] *= -1
    error = 3e-7 if exponent in SHORT_PATHS else ERROR[backend]
    assert_rounded_from(pows(x.to(device), exponent), exact(x, exponent), error)


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("exponent", [16.5, 17, -20.5, 125, -1000.25, 1e6, 1e9, 2**31, -(2**32)])
def test_accuracy_of_large_exponents(backend, exponent):
    near_one = 1 + torch.arange(-20, 20) * 2**-24
    x = torch.cat([(torch.linspace(-110, 110, 30001).double() / exponent).exp().float(), near_one])
    x[::7] *= -1
    assert_rounded_from(pows(x, exponent), exact(x, exponent), 3e-7)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=name)
@pytest.mark.parametrize("exponent", [3, -2, -0.5, 1.7, 5])
def test_16_bit_results_are_rounded_once(backend, device, dtype, exponent):
    x = torch.arange(-(2**15), 2**15).short().view(dtype)
    x = x[(x.float().abs().log2() * max(abs(exponent), 1)).abs() < 125]
    assert_rounded_from(pows(x.to(device), exponent), exact(x, exponent), ERROR[backend])


@pytest.mark.parametrize("exponent", SHORT_PATHS + GENERAL + EXTREME)
def test_signs_zeros_and_infinities(backend, device, exponent):
    x = torch.tensor([0.0, -0.0, 1, -1, 2, -2, 0.5, -0.5, INF, -INF, NAN]).repeat(7)
    expected = exact(x, exponent)
    for form in (exponent, in_float32(exponent).to(device)):
        result = pows(x.to(device), form)
        assert_rounded_from(result, expected, ERROR[backend])
        numbers = ~expected.isnan()
        assert_same(result.cpu().signbit()[numbers], expected.signbit()[numbers])


@given(tensor=layouts(FLOATS), exponent=st.sampled_from([1, 2, -1, 5, 1.7]))
def test_any_layout(backend, device, tensor, exponent):
    x = tensor(device)
    result = pows(x, exponent)
    assert result.is_contiguous()
    assert (result.dtype, result.shape) == (x.dtype, x.shape)
    assert_rounded_from(result, exact(x, exponent), ERROR[backend])
    result.zero_()
    assert_same(x, tensor("cpu"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=name)
@pytest.mark.parametrize(("rows", "cols"), [(1, 900_001), (3, 20_001), (9000, 5), (0, 8)])
def test_many_tiles(device, dtype, rows, cols):
    x = torch.randn(rows, cols + 3).to(dtype)
    assert_same(pows(x.to(device)[:, 3:], 2), x[:, 3:].float().square().to(dtype))


def test_forms_of_the_exponent(device):
    x = torch.tensor([3.0, -2.0], dtype=torch.float16, device=device)
    tensors = [torch.tensor([[2]], dtype=t) for t in (torch.int64, torch.bfloat16, torch.float32)]
    for exponent in (np.float32(2), np.int64(2), *(t.to(device) for t in tensors)):
        assert_same(pows(x, exponent), torch.tensor([9.0, 4.0], dtype=torch.float16))


def test_tensor_exponent_is_not_read_on_the_host(device):
    x, exponent = torch.ones(3, device=device), torch.tensor(0.5, device=device)
    with torch.profiler.profile() as profile:
        pows(x, exponent)
    calls = {event.name for event in profile.events()}
    assert "ascend::pows" in calls
    assert not calls & {"aten::item", "aten::_local_scalar_dense"}


def test_bad_arguments(device):
    x = torch.ones(3, device=device)
    for arguments, error, message in [
        ((x.int(), 2), TypeError, "x must be .*got torch.int32"),
        ((x, 2j), TypeError, "exponent must be real, got 2j"),
        ((x, x[:1].cfloat()), TypeError, "exponent must be real, got torch.complex64"),
        ((x, x), ValueError, r"exponent must have one element, got shape \(3,\)"),
        ((x, torch.ones(1, device="meta")), ValueError, "exponent must be on x's device"),
    ]:
        with pytest.raises(error, match=f"pows: {message}"):
            pows(*arguments)


@pytest.mark.backends("cpu", "sim")
def test_makes_no_temporary(backend):
    x = torch.rand(512, 512, dtype=torch.bfloat16)
    assert largest_allocation(lambda: pows(x, 1.7)) == x.nbytes  # The result.


@pytest.mark.backends("reference")
@pytest.mark.parametrize("exponent", [0, 1, 2, -0.5, 1.7])
def test_gradcheck(device, exponent):
    x = (torch.rand(2, 3, dtype=torch.float64, device=device) + 0.5).requires_grad_()
    for inputs in [(x, exponent), (x, x.new_tensor([exponent]).requires_grad_())]:
        assert torch.autograd.gradcheck(pows, inputs, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(pows, inputs, check_fwd_over_rev=True)


@pytest.mark.parametrize("dtype", FLOATS, ids=name)
@pytest.mark.parametrize("exponent", [0.0, 1.0, 2.0, 0.5, 1.75])
def test_derivatives_at_zero_and_elsewhere(device, dtype, exponent):
    x, weights = torch.tensor([0, 0.3, 1, 7], dtype=dtype), torch.randn(4).to(dtype)

    def derivatives(function, x, weights, power):
        by_number = torch.func.vjp(lambda t: function(t, exponent), x)[1](weights)
        by_tensor = torch.func.vjp(function, x, power)[1](weights)
        tangent = torch.func.jvp(function, (x, power), (weights, torch.ones_like(power)))[1]
        return *by_number, *by_tensor, tangent

    inputs = x, weights, torch.tensor(exponent)
    actual = derivatives(pows, *(t.to(device) for t in inputs))
    expected = derivatives(torch.pow, *(t.double() for t in inputs))
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours.cpu(), theirs.to(ours.dtype))


def test_hessian(device):
    inputs = torch.rand(3) + 0.5, torch.tensor(1.7)

    def hessian(function, *inputs):
        return torch.func.hessian(lambda x, e: function(x, e).square().sum(), (0, 1))(*inputs)

    actual = hessian(pows, *(t.to(device) for t in inputs))
    torch.testing.assert_close(actual, hessian(torch.pow, *inputs), check_device=False)


@pytest.mark.parametrize("in_dims", [(1, None), (None, 0), (1, 0)])
def test_vmap(device, in_dims):
    x, exponents = torch.rand(4, 3) + 0.5, torch.tensor([2, 0.5, 1.7])
    inputs = x, exponents[0] if in_dims[1] is None else exponents
    actual = torch.vmap(pows, in_dims)(*(t.to(device) for t in inputs))
    torch.testing.assert_close(actual.cpu(), torch.vmap(torch.pow, in_dims)(*inputs))
    torch.testing.assert_close(torch.vmap(pows, (1, None))(x.to(device), 3).cpu(), x.T**3)


def test_opcheck(device):
    x = (torch.rand(4, 5, device=device) + 0.5).T.requires_grad_()
    torch.library.opcheck(torch.ops.ascend.pows.default, (x, 1.7))
    torch.library.opcheck(torch.ops.ascend.pows.Tensor, (x, x.new_tensor([1.7]).requires_grad_()))


@pytest.mark.huge
@pytest.mark.backends("cpu", "npu")
def test_over_2_to_the_31_elements(device):
    x = torch.ones(2**31 + 64, dtype=torch.bfloat16, device=device)
    x[2**31 + 5], x[-1] = 2, -3
    assert pows(x, 3)[[0, 2**31, 2**31 + 5, -1]].tolist() == [1, 1, 8, -27]
