"""The four reductions against float64 and int64, on every backend."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.axis_cases import (
    DTYPES,
    FLOATS,
    INF,
    NAN,
    PEERS,
    SHAPES,
    assert_same,
    largest_allocation,
    layouts,
    name,
    sample,
)
from torch_ascend_ops import reduce_max, reduce_mean, reduce_min, reduce_sum

pytestmark = pytest.mark.kernels


def check(op, x, dim=(), keepdim=False):
    """Exact, but for a float sum: a few float32 roundings of its terms, then one to x's dtype."""
    result = op(x, dim, keepdim)
    assert result.is_contiguous()
    wide = x.cpu().double() if x.is_floating_point() else x.cpu().long()
    expected = PEERS[op](wide, dim, keepdim)
    if op in (reduce_max, reduce_min) or not x.is_floating_point():
        assert_same(result, expected.to(x.dtype))
        return
    slack = 3 * torch.finfo(torch.float32).eps * PEERS[op](wide.abs(), dim, keepdim).nan_to_num()
    low, high = (expected - slack).to(x.dtype), (expected + slack).to(x.dtype)
    assert_same(result, result.cpu().nan_to_num(0, INF, -INF).clamp(low, high))


def ops_for(dtype):
    return [op for op in PEERS if dtype.is_floating_point or op is not reduce_mean]


@pytest.mark.parametrize("dtype", DTYPES, ids=name)
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_every_tiling(device, shape, dtype):
    x = sample(shape, dtype).to(device)
    for op in ops_for(dtype):
        check(op, x, 1)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_every_element_counts_once_and_padding_never(device, shape):
    x = torch.randint(1, 8, shape, device=device).float()
    assert_same(reduce_sum(x, 1), x.cpu().long().sum(1).float())
    check(reduce_min, x.int(), 1)
    x[:, -1, ::2] = NAN
    check(reduce_max, -x, 1)


@given(tensor=layouts(), data=st.data(), keepdim=st.booleans())
def test_any_layout_and_axes(device, tensor, data, keepdim):
    x = tensor(device)
    rank = max(x.dim(), 1)
    dims = data.draw(st.lists(st.integers(-rank, rank - 1), unique_by=lambda dim: dim % rank))
    for op in ops_for(x.dtype):
        check(op, x, dims, keepdim)
    assert_same(x, tensor("cpu"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32], ids=name)
@pytest.mark.parametrize(
    ("shape", "dims"),
    [((6, 5, 9, 11), (0, 2, 3)), ((3, 4, 5, 2, 7), (0, 2, 4)), ((2, 300, 2, 450, 2), (2, 4))],
)
def test_axes_that_are_not_adjacent_round_once(device, shape, dims, dtype):
    x = sample(shape, dtype).to(device)
    check(reduce_mean if dtype.is_floating_point else reduce_sum, x, dims)
    check(reduce_max, x, dims, keepdim=True)


def test_16_bit_data_is_added_in_float32(device):
    assert reduce_mean(torch.ones(100000, dtype=torch.float16, device=device)).item() == 1
    x = torch.tensor([6e4, 6e4, -6e4, -6e4], dtype=torch.float16, device=device)
    assert reduce_sum(x).item() == 0
    assert reduce_sum(x.view(2, 1, 2).repeat(1, 3, 1), (0, 2)).tolist() == [0, 0, 0]


@pytest.mark.parametrize("dtype", FLOATS, ids=name)
def test_nan_spreads(device, dtype):
    x = torch.tensor([[INF, NAN, NAN], [INF, -INF, 1], [INF, 2, 1]], dtype=dtype, device=device)
    for op in PEERS:
        check(op, x, 0)
        check(op, x, 1)


def test_int32_sum_wraps(device):
    x = torch.tensor([2**31 - 1, 1, 1], dtype=torch.int32, device=device)
    assert_same(reduce_sum(x), torch.tensor(-(2**31) + 1, dtype=torch.int32))


def test_small_shapes_and_slices(device):
    assert reduce_sum(torch.ones(248, 65, device=device), -1).tolist() == [65] * 248
    assert reduce_sum(torch.ones(2, 3, device=device), 0).tolist() == [2, 2, 2]
    assert reduce_sum(torch.arange(8.0, device=device).view(2, 4)[:, 1:3], 1).tolist() == [3, 11]


@pytest.mark.parametrize("shape", [(1, 4_000_000, 1), (1, 1_000_000, 3), (1, 60_000, 64)])
def test_long_sums_do_not_drift(device, shape):
    """Adding equal terms in a row is the worst case: every rounding errs the same way."""
    x = torch.full(shape, 0.1)
    expected = x[:, 0].double() * shape[1]
    torch.testing.assert_close(
        reduce_sum(x.to(device), 1).cpu().double(), expected, rtol=1e-6, atol=0
    )


@pytest.mark.backends("reference", "cpu", "npu")
def test_a_hundred_million_values(device):
    block = torch.rand(10**6)
    total = reduce_sum(block.to(device).repeat(100)).item()
    assert total == pytest.approx(100 * block.double().sum().item(), rel=1e-6)


def test_empty_tensors(device):
    for op in PEERS:
        assert_same(op(torch.ones(0, 8, device=device), 1), torch.empty(0))
    assert_same(reduce_sum(torch.ones(2, 0, device=device), 1), torch.zeros(2))
    assert_same(reduce_mean(torch.ones(2, 0, device=device), 1), torch.full((2,), NAN))


@pytest.mark.parametrize(
    ("op", "shape", "dtype", "dim", "error", "message"),
    [
        (reduce_max, (2, 0), torch.float32, 1, IndexError, r"empty.*axis 1 of shape \(2, 0\)"),
        (reduce_min, (2, 0), torch.float32, None, RuntimeError, "not be empty"),
        (reduce_sum, (2, 3), torch.float32, -3, IndexError, r"dim must be in \[-2, 1\], got -3"),
        (reduce_max, (2, 3), torch.float32, (0, -2), RuntimeError, r"twice, got \[0, -2\]"),
        (reduce_mean, (2, 3), torch.int32, 0, TypeError, "x must be .*got torch.int32"),
        (reduce_sum, (2, 3), torch.bool, 0, TypeError, "x must be .*got torch.bool"),
    ],
)
def test_bad_arguments(device, op, shape, dtype, dim, error, message):
    for place in (device, "meta"):
        with pytest.raises(error, match=f"{op.__name__}: .*{message}"):
            op(torch.ones(shape, dtype=dtype, device=place), dim)


@pytest.mark.backends("cpu", "sim")
@pytest.mark.parametrize(
    ("shape", "dims"),
    [((1024, 512), 0), ((1024, 512), 1), ((32, 64, 256), (0, 2)), ((3, 250_000, 3), (0, 2))],
)
def test_makes_no_temporary(backend, shape, dims):
    x = torch.randn(shape, dtype=torch.bfloat16)
    for view in (x, x.transpose(0, -1)):
        assert largest_allocation(lambda view=view: reduce_mean(view, dims)) <= x.nbytes / 4


@pytest.mark.huge
@pytest.mark.backends("cpu", "npu")
def test_over_2_to_the_31_elements(device):
    x = torch.zeros(2**31 + 64, dtype=torch.bfloat16, device=device)
    x[0], x[2**31 + 5], x[-1] = 1, 2, -7
    assert (reduce_sum(x).item(), reduce_max(x).item(), reduce_min(x).item()) == (-4, 2, -7)
    assert reduce_sum(x.view(-1, 64), 0)[[0, 5, 63]].tolist() == [1, 2, -7]
    assert reduce_sum(x.view(-1, 64), 1)[[0, 1, -1]].tolist() == [1, 0, -5]
