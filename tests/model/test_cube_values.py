"""The cube unit's products, loads and ways out, against torch."""

import pytest
import torch
from torch.nn import functional as F

from .results import results, same

PER_BLOCK = {"int4": 64, "int8": 32, "float16": 16, "bfloat16": 16, "float32": 8}


def whole(*shape):
    return torch.randint(-8, 8, shape).float()


def stored(values, name):
    if name != "int4":
        return values.flatten().to(getattr(torch, name))
    low, high = (values.int() & 15).reshape(-1, 2).T
    return (low + 16 * high).to(torch.uint8)


def fractals(matrix, name, *, rows_first):
    """Fractals of 16 rows of 32 bytes, which run along the rows of fractals or down the columns."""
    width = PER_BLOCK[name]
    matrix = F.pad(matrix, (0, -matrix.shape[1] % width, 0, -len(matrix) % 16), value=5)
    tiles = matrix.view(len(matrix) // 16, 16, -1, width)
    return stored(tiles.permute((0, 2, 1, 3) if rows_first else (2, 0, 1, 3)), name)


def left(a, name):
    return fractals(a, name, rows_first=True)


def right(b, name):
    """B given as [n, k], or any matrix in NZ order."""
    return fractals(b, name, rows_first=False)


def check_product(run, kernel, x, y, expected, option=0):
    dtype = torch.float32 if x.is_floating_point() else torch.int32
    actual = results(run, kernel, x, y, count=expected.numel(), dtype=dtype, option=option)
    same(actual.float(), expected.flatten())


@pytest.mark.parametrize("name", ["int4", "int8", "bfloat16", "float32"])
def test_ragged_products(run, name):
    a, b = whole(44, 3 * PER_BLOCK[name] - 1).split([20, 24])
    check_product(run, f"Product_{name}", left(a, name), right(b, name), a @ b.T)


def test_k_direction_align_skips_a_fractal(run):
    a, b = whole(20, 32), whole(24, 23)
    x, y = left(a, "float32"), right(b, "float32")
    check_product(run, "Product_float32", x, y, a[:, :23] @ b.T, option=1)


def test_one_row_is_a_plain_vector(run):
    a, b = whole(50), whole(32, 50)
    check_product(run, "Gemv", a.half(), right(b, "float16"), b @ a)


@pytest.mark.parametrize("by_flag", [False, True])
def test_bias_and_unit_flags(run, by_flag):
    x, b = whole(2048), whole(32, 16)
    expected = 2 * x[:256].view(16, 16) @ b.T + x[-32:]
    check_product(run, "BiasAndUnitFlags", x.half(), b.half(), expected, by_flag)


def test_fill(run):
    check_product(run, "Filled", torch.zeros(1), None, torch.full((16, 32), 2.0 * 3 * 16))


@pytest.mark.parametrize("name", ["int4", "int8", "bfloat16", "float32"])
def test_load_with_transpose(run, name):
    side = max(PER_BLOCK[name], 16)
    a, b = whole(16, side), whole(side, side)
    check_product(run, f"Transposed_{name}", left(a, name), right(b, name), a @ b)


@pytest.mark.parametrize("by_registers", [False, True])
def test_image_to_column_is_a_convolution(run, by_registers):
    image, filters = whole(32, 7, 6), whole(16, 32, 2, 2)
    padded = F.pad(image, (1, 0, 2, 1), value=2)
    expected = F.conv2d(padded, filters, stride=(2, 1), dilation=(1, 2)).flatten(1).T
    x = image.view(2, 16, 7, 6).permute(0, 2, 3, 1).half()
    b = filters.view(16, 2, 16, 2, 2).permute(0, 1, 3, 4, 2).flatten(1)
    check_product(run, "Convolution", x, right(b, "float16"), expected, by_registers)


@pytest.mark.parametrize("name", ["float16", "float32"])
def test_image_loads_transpose(run, name):
    a, b = whole(2, 32, 32)
    check_product(run, f"TransposedImages_{name}", right(a, name), right(b, name), a.T @ b)


@pytest.mark.parametrize(
    ("option", "width", "convert"),
    [
        (0, 8, lambda c: c),
        (1, 16, lambda c: c.relu().bfloat16()),
        (2, 32, lambda c: (c / 4).round().clamp(-128, 127).to(torch.int8)),
        (3, 16, lambda c: c),
    ],
)
def test_layouts_of_a_product(run, option, width, convert):
    a, b = (2 * whole(80, 16) + 1).split([32, 48])
    b[0, 0] += 1  # An odd column, which bfloat16 has to round.
    expected = torch.cat([strip.flatten() for strip in convert(a @ b.T).split(width, 1)])
    x, y = a.half(), b.half()
    same(results(run, "Layouts", x, y, count=1536, dtype=expected.dtype, option=option), expected)


@pytest.mark.parametrize("option", range(3))
def test_scales_keep_ten_bits_and_have_a_shift_and_an_offset(run, option):
    a, b = whole(2, 16, 32)
    factors = torch.rand(16) + 0.5
    shifts, offset = torch.arange(16) % 3, 100
    fields = torch.where(shifts > 0, (1 << 36) | (shifts - 1) << 32, 0) | offset << 37
    scales = factors.view(torch.int32) | fields
    kept = (factors.view(torch.int32) & -(1 << 13)).view(torch.float32)
    if option == 2:
        kept, shifts = kept[0], shifts[0]
    scaled = ((a @ b.T).long() >> shifts) * kept
    expected = (scaled.round() + offset).clamp(0, 255).byte() if option else scaled.half()
    y = torch.cat([b.to(torch.int8).flatten(), scales.view(torch.int8)])
    x = a.to(torch.int8)
    actual = results(run, "Scaled", x, y, count=256, dtype=expected.dtype, option=option)
    same(actual, expected.flatten())
