"""The mask register, and the compound, whole-tensor and rearranging calls, against torch."""

import pytest
import torch

from .results import results, same

COMPOUND = [
    lambda x, y, z: (x + y).relu(),
    lambda x, y, z: (x - y).relu(),
    lambda x, y, z: torch.nn.functional.leaky_relu(x, 0.25),
    lambda x, y, z: 3 * x + z,
    lambda x, y, z: x * y + z,
    lambda x, y, z: x * z + y,
    lambda x, y, z: (x * z + y).relu(),
    lambda x, y, z: (x * z + y).relu(),
    lambda x, y, z: x.reciprocal(),
    lambda x, y, z: x.rsqrt(),
    lambda x, y, z: x.clamp(min=1),
    lambda x, y, z: x.clamp(max=1),
]


def whole(*shape, dtype=torch.float32):
    """Small integers, whose sums and products are exact in any order."""
    return torch.randint(-20, 20, shape).to(dtype)


@pytest.mark.parametrize("name", ["float32", "float16"])
def test_compound_calls(run, name):
    x, y = whole(2, 1024, dtype=getattr(torch, name))
    for option, function in enumerate(COMPOUND):
        expected = function(x[:512].double(), y[:512].double(), x[512:].double()).to(x.dtype)
        actual = results(run, f"Compound_{name}", x, y, count=512, option=option)
        same(actual, expected, torch.finfo(x.dtype).eps)


def test_axpy_widens(run):
    x, y = whole(256), whole(200, dtype=torch.half)
    same(results(run, "WideningAxpy", x, y, count=256), torch.cat([x[:200] + 3 * y, x[200:]]))


ALTERNATE_BLOCKS = [i // 8 * 16 + i % 8 for i in range(130)]
MASKED = [
    [0, 2, 64, 66],
    [*range(5), *range(64, 69)],
    range(128),
    range(130),
    *[ALTERNATE_BLOCKS] * 2,
]


@pytest.mark.parametrize("option", range(len(MASKED)))
def test_mask_register(run, option):
    x = whole(1024)
    changes = results(run, "MaskRegister", x, count=1024, option=option) - x
    assert changes.nonzero().flatten().tolist() == list(MASKED[option])


def test_copy_counts_each_repeat_in_counter_mode(run):
    x = torch.randn(1024)
    same(results(run, "CountedCopy", x, count=216), x.as_strided((3, 9, 8), (256, 16, 1)).flatten())


def test_reductions(run):
    x = whole(1024)
    index = lambda at: at.int().view(torch.float32)  # noqa: E731
    scalars = [x[:1000].sum(), x[:100].sum(), x[:1000].max(), index(x[:1000].argmax())]
    scalars += [x.min(), index(x.argmin()), x.view(8, 128)[:7, :10].sum(), x[:100].sum()]
    pairs, maxima = x.view(-1, 2).sum(1), x.view(-1, 8).amax(1)[:8]
    repeats = torch.stack([part.sum() for part in x[:130].split(64)])
    rest = [pairs[:64], pairs[:8], maxima, maxima, x.view(-1, 64).amin(1)[:8], repeats]
    same(results(run, "Reductions", x, count=107), torch.cat([torch.stack(scalars), *rest]))


@pytest.mark.parametrize("option", range(3))
def test_select_by_the_compare_register(run, option):
    x, y = torch.randn(2, 64)
    expected = torch.where(x > 0, x, y[0]) if option == 1 else torch.maximum(x, y)
    same(results(run, "CompareRegister", x, y, count=64, option=option), expected)


def test_casts_of_int4_and_with_a_scale(run):
    x, y = (6 * torch.randn(256)).half(), torch.randint(-(10**5), 10**5, (64,), dtype=torch.int32)
    packed, unpacked, scaled = results(run, "Int4AndBack", x, y, count=384).split([64, 256, 64])
    expected = x.floor().clamp(-8, 7)
    low, high = (expected.int() & 15).view(-1, 2).T
    same(packed.view(torch.uint8).int(), low + 16 * high)
    same(unpacked, expected)
    same(scaled, (y / 8).half())


def test_arithmetic_with_a_cast_rounds_and_saturates(run):
    x, y = whole(160), whole(160) / 2
    expected = torch.cat([x * y, (x + y).relu(), (x - y).relu()]).round().clamp(-128, 127)
    actual = results(run, "ComputedAndCast", x.half(), y.half(), count=480, dtype=torch.int8)
    same(actual.float(), expected)


def test_gather_of_blocks(run):
    x, blocks = torch.arange(1024).int(), torch.randint(128, (16,)).int()
    same(results(run, "Blocks", x, 32 * blocks, count=128), x.view(-1, 8)[blocks].flatten())


def test_transposes(run):
    x = torch.randn(256).half()
    expected = [x.view(16, 16).T, x[:96].view(2, 3, 16).mT, x[:96].view(2, 16, 3).mT]
    same(results(run, "Transposes", x, count=448), torch.cat([t.flatten() for t in expected]))


@pytest.mark.parametrize("name", ["int8", "int16", "int32"])
def test_transposed_blocks(run, name):
    x = torch.randint(-128, 128, (16, 64), dtype=torch.int8).view(getattr(torch, name))
    expected = x.T
    if name == "int8":
        expected = torch.nn.functional.pad(x.T.view(2, 32, 16)[:, 16:], (0, 16))
    same(results(run, f"Columns_{name}", x, count=x.numel()), expected.flatten())


@pytest.mark.parametrize("stops", [False, True])
def test_sort_is_stable_and_descending(run, stops):
    x = whole(128)
    scores, order = x.sort(descending=True, stable=True)
    taken = torch.nn.functional.one_hot(order // 32).cumsum(0)
    count = int((taken.amax(1) < 32).sum()) + 1 if stops else 128
    records, counts = results(run, "Sort", x, count=260, option=stops).split([256, 4])
    same(records[::2][:count], scores[:count])
    same(records.view(torch.int32)[1::2][:count].long(), order[:count])
    assert not records[2 * count :].any()
    same(counts.long(), taken[count - 1] * stops)


def test_reshaping_copies(run):
    x = torch.randn(256).half()
    sliced, nz, padded, nd = results(run, "ReshapingCopies", x, count=352).split([64, 128, 32, 128])
    rows = x[:200].view(4, 50)[1::2]
    same(sliced, torch.cat([rows[:, 8:24], rows[:, 32:48]], 1).flatten())
    same(nz, x[:128].view(4, 2, 16).transpose(0, 1).flatten())
    same(padded, torch.nn.functional.pad(x[:8].view(2, 4)[:, :3], (1, 12), value=1).flatten())
    same(nd, x[:128])


def test_scalar_calls(run):
    actual = results(run, "Scalars", torch.zeros(1).int(), count=14)
    assert actual.tolist() == [6, -1, 7, 64, 8, -1, 56, 3, 2, 256, 260, 3, 0, 32]
