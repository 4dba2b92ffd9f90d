"""The C++ and the calls that shipped kernels use, with each compiler."""

import re
import shutil
import warnings
from pathlib import Path

import pytest
import torch

from torch_ascend_ops import jit
from torch_ascend_ops._jit import source

from .conftest import place

FILE = Path(__file__).with_name("dialect.asc")


@pytest.fixture(scope="module", params=["clang++", "g++"])
def compiler(request):
    if not shutil.which(request.param):
        pytest.skip(f"needs {request.param}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", request.param)
        yield request.param


@pytest.fixture(scope="module")
def kernels(compiler):
    names = re.findall(r"__global__.*? ([A-Z]\w+)\(", FILE.read_text())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return jit._load_all(source.checked(FILE, (), None), names)


def test_each_kind_of_core_has_its_macros_and_each_core_its_variables(kernels):
    for _ in range(2):
        out = torch.zeros(3, 8, dtype=torch.int64)
        kernels["Macros"].launch(1, out, 1, None, 9)
        expected = [[10, ord("c"), 5, 9], [20, ord("v"), 5, 9], [20, ord("v"), 6, 9]]
        assert out[:, :4].tolist() == expected


@pytest.mark.parametrize(("n", "expected"), [(4, [3, 1]), (0, [7, 17])])
def test_a_remainder_by_zero_is_the_dividend(kernels, n, expected):
    out = torch.zeros(2, dtype=torch.int32)
    kernels["Remainder"].launch(1, out, n)
    assert out.tolist() == expected


def test_whole_memories_outlive_their_pipe(kernels):
    data = torch.ones(16, dtype=torch.int64)
    kernels["WholeMemories"].launch(1, data, (512 << 10) - 128, 2048 - 128)
    with pytest.raises(RuntimeError, match=rf"{place('scales', FILE)}.*has 2048 \[overflow\]"):
        kernels["WholeMemories"].launch(1, data, 0, 2048)


def computed(kernels, which):
    x, y = inputs = torch.randn(2, 192, generator=torch.Generator().manual_seed(0))
    out = torch.zeros(192)
    kernels["Compute"].launch(1, inputs, out, which)
    return x, y, out


def reductions(x, _):
    rows, out = x.view(3, 64), torch.zeros(192)
    out[:3], out[8:11], out[16:19] = rows[:, :10].sum(1), rows[:, :10].amax(1), rows[:, :20].sum(1)
    return out


CASES = {
    "an address of a call": lambda x, y: x.abs(),
    "operators": torch.add,
    "the mask after Brcb": torch.add,
    "Compare in counter mode": torch.maximum,
    "pointers": lambda x, y: 2 * torch.maximum(x, y),
    "intrinsics": lambda x, y: (x * y + 1).abs(),
    "reductions": reductions,
    "sorted values": lambda x, y: x.sort(descending=True).values,
    "sorted indices": lambda x, y: x.argsort(descending=True).float(),
    "widening the upper half": lambda x, y: x.half().float(),
}


@pytest.mark.parametrize(("which", "formula"), list(enumerate(CASES.values())), ids=list(CASES))
def test_values(kernels, which, formula):
    x, y, out = computed(kernels, which)
    torch.testing.assert_close(out, formula(x, y))


@pytest.mark.parametrize(
    ("which", "line", "message"),
    [
        (10, "races", r"load: reads UB .* V_S flag \[race\]"),
        (11, "offset", "offset in local memory that was not cast to a __ubuf__ pointer"),
        (12, "lacks", r"lacks HF32 \[undocumented\]"),
    ],
)
def test_refusals(kernels, which, line, message):
    with pytest.raises(RuntimeError, match=f"{place(line, FILE)} .*{message}"):
        computed(kernels, which)


def test_vector_kernels_may_meet(kernels):
    out, seen = torch.zeros(60000, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
    kernels["FillAndMeet"].launch(2, out, seen, 59999)
    assert (out.sum(), out[-1], seen) == (7 * 59999, 0, 7)


def test_small_helpers(kernels):
    out = torch.zeros(7, dtype=torch.int64)
    kernels["Helpers"].launch(1, out)
    assert out.tolist() == [3, 3, 63, 1, 5, 9, 4]


CARELESS = b"""\xef\xbb\xbf#include "kernel_operator.h"\r
#define TILE 64\r
__aicore__ inline int Sign(int x) { if (x) return 1; }\r
__global__ __vector__ void Kernel(__gm__ int* out) {\r
  // \xb1\xed\x95\\\r
  out[1] = 1;\r
#if ORIG_DTYPE_X == DT_FLOAT\r
  out[0] = Sign(TILE);\r
#endif\r
}\r
"""


def test_warnings_reach_the_user_also_from_the_cache(compiler, tmp_path):
    (tmp_path / "k.asc").write_bytes(CARELESS)
    for _ in range(2):
        with pytest.warns(jit.CompileWarning) as caught:
            jit.load(tmp_path / "k.asc", "Kernel", defines={"TILE": 128, "DTYPE_Y": "half"})
        lines = [re.search(r"k\.asc:(\d+)", str(each.message))[1] for each in caught]
        assert sorted(lines) == ["2", "3", "5", "7"]


ONLY_CLANG = """#include "kernel_operator.h"
struct Scale {
  template <typename T> __aicore__ static int Of() { return 1; }
  template <> __aicore__ int Of<half>() { return 2; }
};
__global__ __attribute__((aiv)) void Kernel(__gm__ float* out) {
  AscendC::TPipe pipe;
  AscendC::TBuf<> buffer;
  pipe.InitBuffer(buffer, 768);
  auto x = buffer.Get<float>();
  Duplicate(x, float(Scale::Of<half>()), 64);
  ReduceSum<float>(x[64], x, x[128], 64);
  *out = x.GetValue(64);
}
"""


def test_clang_takes_what_bisheng_does_and_gcc_says_so(compiler, tmp_path):
    (tmp_path / "k.asc").write_text(ONLY_CLANG)
    if compiler == "g++":
        with pytest.raises(jit.CompileError, match="bisheng is a clang"):
            jit.load(tmp_path / "k.asc", "Kernel")
        return
    out = torch.zeros(1)
    jit.load(tmp_path / "k.asc", "Kernel").launch(1, out)
    assert out == 128
