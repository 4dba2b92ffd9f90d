"""The host model's arithmetic, against torch and the quirks that the vendor documents."""

import functools
import math
import operator

import pytest
import torch

from .results import results, same

INF, NAN = math.inf, math.nan
ROUND_MODES = ["none", "rint", "floor", "ceil", "round", "trunc", "odd"]


@pytest.fixture
def compute(run):
    return functools.partial(results, run)


def pairs(dtype):
    """Random values, led by every pair of special ones."""
    if dtype == torch.int32:
        return torch.randint(-(2**31), 2**31, (2, 1024), dtype=dtype)
    values = (4 * torch.randn(2, 4096 // dtype.itemsize)).to(dtype)
    info = torch.finfo(dtype)
    special = torch.tensor([0.0, -0.0, 1, -1, INF, -INF, NAN, info.max, info.tiny / 4], dtype=dtype)
    values[:, :81] = torch.cartesian_prod(special, special).T
    return values


BINARY = [torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum, torch.div]
ARITHMETIC = [*BINARY[:5], torch.relu, torch.div, torch.exp, torch.log, torch.sqrt, torch.abs]


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
def test_arithmetic(compute, dtype):
    x, y = pairs(getattr(torch, dtype))
    for option, function in enumerate(ARITHMETIC[:6] if dtype == "int32" else ARITHMETIC):
        wide = [t.long() if dtype == "int32" else t.double() for t in (x, y)]
        expected = function(*wide[: 1 + (function in BINARY)]).to(x.dtype)
        ulp = torch.finfo(x.dtype).eps if function in (torch.exp, torch.log) else 0
        same(compute(f"Arithmetic_{dtype}", x, y, count=len(x), option=option), expected, ulp)


def test_max_and_min_order_the_zeros(compute):
    x, y = torch.tensor([[0.0, -0.0], [-0.0, 0.0]])
    for function, negative in (torch.maximum, False), (torch.minimum, True):
        result = compute("Arithmetic_float32", x, y, count=1024, option=ARITHMETIC.index(function))
        assert result[:2].signbit().tolist() == [negative, negative]


def test_bits(compute):
    x, y = torch.randint(-(2**15), 2**15, (2, 128), dtype=torch.int16)
    expected = torch.cat([x & y, x | y, ~x, x << 3, x >> 3, x >> 3 & 0x1FFF])
    same(compute("Bits", x, y, count=768), expected)


def rounded(value, low, high, low_is_even, mode):
    """Chooses between the neighbours low <= value <= high, all in float64."""
    inner, outer = torch.where(value < 0, high, low), torch.where(value < 0, low, high)
    even, odd = torch.where(low_is_even, low, high), torch.where(low_is_even, high, low)
    nearest = torch.where(value - low < high - value, low, high)
    tie = value - low == high - value
    directed = {"floor": low, "ceil": high, "trunc": inner, "odd": odd}
    return directed.get(mode, torch.where(tie, outer if mode == "round" else even, nearest))


@pytest.mark.parametrize(
    ("name", "mode"),
    [("float16", mode) for mode in ROUND_MODES] + [("bfloat16", m) for m in ROUND_MODES[1:6]],
)
def test_cast_to_16_bits(compute, name, mode):
    dtype = getattr(torch, name)
    top = torch.tensor(torch.finfo(dtype).max, dtype=dtype).view(torch.int16)
    bits = torch.cat([torch.randint(top, (504,)), torch.arange(8)]).short()
    inner, outer = bits.view(dtype).double(), (bits + 1).view(dtype).double()
    x = torch.lerp(inner, outer, torch.randint(1, 4, (512,)).double() / 4)
    negative = torch.rand(512) < 0.5
    x, low, high = (
        x.where(~negative, -x),
        inner.where(~negative, -outer),
        outer.where(~negative, -inner),
    )
    expected = rounded(x, low, high, (bits % 2 == 0) != negative, mode)
    option = ROUND_MODES.index(mode)
    actual = compute(f"Cast_float32_{name}", x.float(), count=512, dtype=dtype, option=option)
    same(actual.double(), expected)


@pytest.mark.parametrize("mode", ROUND_MODES[1:6])
def test_cast_between_integers_and_floats(compute, mode):
    option = ROUND_MODES.index(mode)
    x = torch.arange(-256, 256).double() / 4
    expected = rounded(x, x.floor(), x.ceil(), x.floor() % 2 == 0, mode)
    for name, dtype in ("int32", torch.int32), ("float32", torch.float32):
        actual = compute(f"Cast_float32_{name}", x.float(), count=512, dtype=dtype, option=option)
        same(actual.double(), expected)
    # From 2^25 on, floats are 4 apart.
    x = (x.abs() + 2**23) * torch.where(x < 0, -1, 1)
    expected = 4 * rounded(x, x.floor(), x.ceil(), x.floor() % 2 == 0, mode)
    actual = compute(
        "Cast_int32_float32", (4 * x).int(), count=512, dtype=torch.float, option=option
    )
    same(actual.double(), expected)


def test_cast_limits(compute):
    x = torch.tensor([NAN, INF, -INF, 3e9, 65519.0, 65520.0, -0.0])
    to_int = compute("Cast_float32_int32", x, count=512, dtype=torch.int32, option=1)
    assert to_int[:4].tolist() == [0, 2**31 - 1, -(2**31), 2**31 - 1]
    same(compute("Cast_float32_float16", x, count=512, dtype=torch.half)[:7], x.half())
    assert not compute("Cast_float32_float32", x, count=512, option=1)[6].signbit()
    ints = pairs(torch.int32)[0, :512]
    same(compute("Cast_int32_int64", ints, count=512, dtype=torch.int64), ints.long())


@pytest.mark.parametrize(("option", "name"), list(enumerate(["lt", "gt", "eq", "le", "ge", "ne"])))
def test_every_comparison_with_nan_is_false(compute, option, name):
    x, y = pairs(torch.float32)[:, :512]
    expected = getattr(operator, name)(x, y) & ~x.isnan() & ~y.isnan()
    same(compute("SelectByComparison", x, y, count=512, option=option), expected.float())


def test_masks_and_strides(compute):
    x, y = torch.randn(2, 1024)
    expected = torch.full((1024,), -1.0)
    shape = (3, 8, 4)  # Repeats, blocks, even lanes.
    sums = x.as_strided(shape, (128, 16, 2)) + y.as_strided(shape, (8, 0, 2))
    expected.as_strided(shape, (72, 8, 2)).copy_(sums)
    same(compute("MasksAndStrides", x, y, count=1024), expected)


def test_half_sums_are_pairwise_and_round_at_each_step(compute):
    x = torch.randn(16, 128).half()
    expected = x * (torch.arange(128) < 100)
    while expected.shape[1] > 1:
        expected = expected[:, ::2] + expected[:, 1::2]
    same(compute("SumsInHalf", x, count=16), expected[:, 0])


def test_ties_give_the_lowest_index_as_integer_bits(compute):
    x = torch.randint(1, 9, (16, 64)).float()
    x[:, 50:] = 99
    values, indices = compute("MaximaWithIndices", x, count=32).view(16, 2).T
    same(values, x[:, :50].amax(1))
    same(indices.contiguous().view(torch.int32).long(), x[:, :50].argmax(1))


def test_masked_out_blocks_keep_old_data(compute):
    x = torch.randn(64)
    minima = [x[:8].min(), x[8:16].min(), x[16:20].min()]
    same(compute("MaskedBlockMinima", x, count=8), torch.tensor(minima + [7.0] * 5))


def test_default_filler_is_the_first_element(compute):
    result = compute("DefaultFiller", torch.arange(1.0, 9), count=16)
    assert result.tolist() == [1, 2, 3, 1, 1, 1, 1, 1, 5, 6, 7, 5, 5, 5, 5, 5]


def test_product_of_ragged_fractals(compute):
    both = torch.randint(-9, 9, (44, 40)).half()
    result = compute("RaggedProduct", both, count=480, dtype=torch.float32)
    same(result.view(20, 24), both[:20].float() @ both[20:].float().T)
