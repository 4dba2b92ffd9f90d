"""argmax against torch.argmax, on every backend."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.axis_cases import (
    DTYPES,
    FLOATS,
    INF,
    NAN,
    SHAPES,
    assert_same,
    largest_allocation,
    layouts,
    name,
    sample,
)
from torch_ascend_ops import argmax
from torch_ascend_ops._reduce import argmax as argmax_module

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("dtype", DTYPES, ids=name)
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_every_tiling(device, shape, dtype):
    x = sample(shape, dtype)
    assert_same(argmax(x.to(device), 1), x.argmax(1))


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_first_of_several_winners(device, shape):
    """Winners about a third of the axis apart meet across vectors, tiles and cores."""
    chosen = torch.rand(shape) < 3 / shape[1]
    zeros = torch.where(torch.rand(shape) < 0.5, 0.0, -0.0)
    for x in (
        torch.where(chosen, zeros, -1.0),
        torch.where(chosen, NAN, INF),
        torch.where(chosen, -(2**31) + 1, -(2**31)).int(),
    ):
        assert_same(argmax(x.to(device), 1), chosen.byte().argmax(1))


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_padding_neither_wins_nor_hides_the_last_element(device, shape):
    x = torch.full(shape, -INF, dtype=torch.bfloat16)
    x[:, -1, ::2] = -1e30
    assert_same(argmax(x.to(device), 1), x.argmax(1))


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=name)
@pytest.mark.parametrize("shape", [(1, 2, 65536), (1, 777, 255), (50, 3, 128), (2, 1, 384)])
def test_any_16_bit_patterns_down_wide_columns(device, shape, dtype):
    """Each column draws from three patterns, so that they meet ties and neighbours."""
    outer, _, inner = shape
    edges = torch.tensor([0, 0x7C00, 0x7F80, 0x8000, 0xFC00, 0xFF80])
    near_edges = edges[torch.randint(6, (outer, 3, inner))] + torch.randint(
        -1, 2, (outer, 3, inner)
    )
    for patterns in (near_edges, torch.randint(2**16, (outer, 3, inner))):
        x = patterns.gather(1, torch.randint(3, shape)).short().view(dtype)
        assert_same(argmax(x.to(device), 1), x.argmax(1))


@pytest.mark.parametrize("length", [2**16, 2**16 + 1])
def test_the_last_index_of_long_16_bit_columns(device, length):
    x = torch.zeros(length, 128, dtype=torch.bfloat16)
    x[-1, ::3] = x[40000, 1::3] = 1
    assert_same(argmax(x.to(device), 0), x.argmax(0))


@given(tensor=layouts(), data=st.data(), keepdim=st.booleans())
def test_any_layout(device, tensor, data, keepdim):
    x = tensor(device)
    rank = max(x.dim(), 1)
    dim = data.draw(st.none() | st.integers(-rank, rank - 1))
    result = argmax(x, dim, keepdim)
    assert result.is_contiguous()
    assert_same(result, tensor("cpu").argmax(dim, keepdim))
    assert_same(x, tensor("cpu"))


@pytest.mark.parametrize("dtype", FLOATS, ids=name)
def test_nan_ties_and_signed_zeros(device, dtype):
    across_vectors = [0.0] * 63 + [1.0, 1.0] + [0.0] * 65
    for row, index in [([INF, NAN, NAN], 1), (across_vectors, 63), ([-0.0, 0.0], 0)]:
        assert argmax(torch.tensor(row, dtype=dtype, device=device)).item() == index


def test_int32_values_beyond_float32(device):
    x = torch.tensor([2**24, 2**24 + 1], dtype=torch.int32, device=device)
    assert argmax(x).item() == 1


def test_indices_beyond_float32(device):
    x = torch.zeros(2**24 + 100, dtype=torch.bfloat16)
    x[2**24 + 1] = x[2**24 + 3] = 1
    assert argmax(x.to(device)).item() == 2**24 + 1


@pytest.mark.backends("cpu", "sim", "npu")
@pytest.mark.parametrize("dim", [None, 0, 1])
def test_axis_longer_than_one_call_takes(device, dim, monkeypatch):
    monkeypatch.setattr(argmax_module, "_MAX_LENGTH", 64)
    x = torch.randint(0, 90, (130, 21)).float().T
    x[3, 70] = x[3, 129] = NAN
    assert_same(argmax(x.to(device), dim), x.argmax(dim))


def test_no_rows(device):
    assert_same(argmax(torch.ones(0, 8, device=device), 1), torch.empty(0, dtype=torch.int64))


@pytest.mark.parametrize(
    ("shape", "dtype", "dim", "error", "message"),
    [
        ((2, 0), torch.float32, 1, IndexError, r"not be empty.*axis 1 of shape \(2, 0\)"),
        ((0, 8), torch.float32, None, IndexError, "not be empty.*axis 0"),
        ((2, 3), torch.float32, 2, IndexError, r"dim must be in \[-2, 1\], got 2"),
        ((), torch.float32, -2, IndexError, r"dim must be in \[-1, 0\], got -2"),
        ((2, 3), torch.int64, 0, TypeError, "x must be .*int32, got torch.int64"),
    ],
)
def test_bad_arguments(device, shape, dtype, dim, error, message):
    for place in (device, "meta"):
        with pytest.raises(error, match=f"argmax: .*{message}"):
            argmax(torch.ones(shape, dtype=dtype, device=place), dim)


@pytest.mark.backends("cpu", "sim")
@pytest.mark.parametrize("dim", [0, 1])
def test_makes_no_temporary(backend, dim):
    x = torch.randn(1024, 512, dtype=torch.bfloat16)
    for view in (x, x.T, x[:, 1:]):
        assert largest_allocation(lambda view=view: argmax(view, dim)) <= x.nbytes / 8


@pytest.mark.backends("cpu")
def test_a_small_tensor_with_a_step_is_read_in_place(backend):
    x = torch.randn(8, 128)[:, ::2]
    assert_same(argmax(x, 1), x.argmax(1))
    assert largest_allocation(lambda: argmax(x, 1)) < x.nbytes


@pytest.mark.parametrize("dim", [None, 0, -1])
@pytest.mark.parametrize("keepdim", [False, True])
def test_vmap(device, dim, keepdim):
    for x in (torch.randn(4, 5, 6), torch.randn(5)):
        result = torch.vmap(lambda t: argmax(t, dim, keepdim), in_dims=-1)(x.to(device))
        assert_same(result, torch.stack([t.argmax(dim, keepdim) for t in x.unbind(-1)]))


def test_opcheck(device):
    x = torch.randn(5, 7, device=device, requires_grad=True)
    torch.library.opcheck(torch.ops.ascend.argmax.default, (x.T.detach(), 0, True))
    torch.library.opcheck(torch.ops.ascend.argmax.default, (x,))


@pytest.mark.huge
@pytest.mark.backends("cpu", "npu")
def test_over_2_to_the_31_elements(device):
    x = torch.zeros(2**31 + 64, dtype=torch.bfloat16, device=device)
    x[2**31 + 5] = x[-1] = 1
    assert argmax(x).item() == 2**31 + 5
    assert argmax(x.view(-1, 64), 0)[[4, 5, 63]].tolist() == [0, 2**25, 2**25]
    assert argmax(x.view(-1, 64), 1)[-2:].tolist() == [0, 5]


@pytest.mark.kernels
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_long_16_bit_rows_are_compared_as_integers(device, dtype):
    x = torch.randn(70, 20_000).to(dtype)
    x[1:5] = -x[1:5].abs() - 1
    x[2, 777], x[2, 9000], x[3], x[4, 15_000] = -0.0, 0.0, -torch.inf, torch.inf
    x[4:6].view(torch.int16)[:, 17_001] = -1  # A negative NaN.
    x[6, 19_999] = torch.nan
    assert torch.equal(argmax(x, 1), x.double().argmax(1))
