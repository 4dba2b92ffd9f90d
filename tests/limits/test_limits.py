"""The shared helpers, on both sides of each limit of an instruction's fields."""

import functools
import shutil
from pathlib import Path

import pytest
import torch

import torch_ascend_ops as ops
from csrc import build
from tests.softmax.oracle import from_nz, to_nz
from tests.softmax.test_values import run_and_check
from torch_ascend_ops import jit


@functools.cache
def kernel(file, name, tree=build.KERNELS):
    folders = [tree, tree / "include", build.ROOT / "csrc"]
    path = Path(__file__).parent / file
    return jit.load(path, name, include_dirs=folders, defines={"ASCEND_OPS_STRICT": 1})


def run_rows(x, valid, *, nz=False, skew=0, tree=build.KERNELS):
    y, sums = torch.empty(x.shape), torch.empty(len(x))
    given = to_nz(x).reshape(x.shape) if nz else x
    options = *x.shape, valid, given.stride(0), nz, skew
    kernel("helpers.asc", "Rows", tree).launch(1, given, y, sums, *options)
    return from_nz(y.view(-1, len(x), 16)) if nz else y, sums


def check_rows(rows, cols, valid, pitch=None, **options):
    """Only the rows are touched, so a huge pitch takes no memory. The sums are exact."""
    x = torch.empty_strided((rows, cols), (pitch or cols, 1)).copy_(torch.randint(99, (rows, cols)))
    y, sums = run_rows(x, valid, **options)
    x = x[:, :valid]
    assert torch.equal(sums, x.sum(1))
    assert torch.equal(y[:, :valid], x if options.get("skew") else x - sums[:, None])


# limit: its file, its value, the least that is too much, and check_rows' arguments on both sides
LIMITS = {
    "kMaxRepeats": ("hardware.h", "248", "256", [(248, 72, 72), (256, 72, 72), (2055, 8, 5)]),
    "kMaxRepeatStride": ("hardware.h", "255", "256", [(4, 2040, 200), (4, 2048, 200)]),
    "kMaxGapBlocks": (
        "copy.h",
        "65535",
        "65536",
        [(4, 64, 64, 64 + n * 8) for n in (65535, 65536)],
    ),
    "kMaxGapBytes": ("copy.h", "0xFFFFFFFF", "0x100000000", [(2, 8, 8, 2**30 + n) for n in (7, 8)]),
    "kMaxBursts": ("copy.h", "4095", "4096", [(4095, 8, 8, 9), (4096, 8, 8, 9)]),
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_limit_holds_and_cannot_be_raised(name, tmp_path):
    file, value, too_much, shapes = LIMITS[name]

    def check(tree):
        for shape in shapes:
            check_rows(*shape, tree=tree, skew=name == "kMaxBursts")  # No room to subtract.

    check(build.KERNELS)
    tree = shutil.copytree(build.KERNELS, tmp_path / "kernels")
    (path,) = tree.rglob(file)
    text = path.read_text()
    assert text.count(f"{name} = {value};") == 1
    path.write_text(text.replace(f"{name} = {value};", f"{name} = {too_much};"))
    with pytest.raises((RuntimeError, AssertionError), match=r"\[[a-z-]+\] \(Rows|assert"):
        check(tree)


@pytest.mark.parametrize("nz", [False, True])
@pytest.mark.parametrize("valid", [1, 8, 9, 16, 17, 64, 65, 128, 129, 512, 513])
def test_a_rows_sum_depends_on_its_valid_columns_alone(valid, nz):
    cols = -(-valid // 16) * 16
    check_rows(19, cols, valid, nz=nz)
    x = torch.randn(19, cols + 64)
    _, sums = run_rows(x, valid, nz=nz)
    for rows, skew in [(1, 0), (8, 0), (19, 3)]:
        assert torch.equal(run_rows(x[:rows, :cols], valid, nz=nz, skew=skew)[1], sums[:rows])


def test_the_ops_reach_the_limits():
    apart = torch.randn(4, 64 + 65536 * 8)[:, :64]
    with ops.use_backend("sim"):
        run_and_check(torch.randn(800, 2048), (None, None), valid_cols=2041)
        run_and_check(apart, (None, None))


@pytest.mark.parametrize(
    ("items", "ends"), [(100, [50, 100, 25, 50, 75, 100]), (3, [2, 3, 1, 2, 3, 3])]
)
def test_each_kind_of_core_in_a_mixed_kernel_shares_all_the_work(items, ends):
    shares = torch.zeros(2 + 4, 8, dtype=torch.int64)
    kernel("share.asc", "Share").launch(2, shares, items)
    assert shares[:, 0].tolist() == [0, ends[0], 0, *ends[2:5]]
    assert shares[:, 1].tolist() == ends
