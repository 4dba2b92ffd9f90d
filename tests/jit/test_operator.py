"""Operator projects: tiling structs and keys, workspaces, lists, and the vendor's library."""

import shutil
from pathlib import Path

import pytest
import torch

from torch_ascend_ops import jit

PROJECT = Path(__file__).with_name("operator")
SHIFT, HEADER = PROJECT / "op_kernel/shift.asc", PROJECT / "op_host/shift_tiling.h"
SCALING = {"factor": 0.5, "enabled": True}
TILING = {"base": 1, "shifts": [10, 20], "scaling": SCALING}


def load(key):
    return jit.load(SHIFT, "shift", defines={"DTYPE_Y": "half"}, tiling=HEADER, tiling_key=key)


@pytest.fixture(scope="module")
def shift():
    return load(1)


def launch(kernel, tiling):
    xs, y = [torch.arange(6.0).view(2, 3), torch.arange(4.0)], torch.zeros(2, dtype=torch.half)
    workspace = torch.zeros(1, dtype=torch.uint8)
    kernel.launch(1, xs, y, workspace, tiling)
    return y.tolist(), workspace.item()


def test_a_dict_becomes_the_host_headers_struct(shift):
    assert launch(shift, TILING) == ([(5 + 1 + 10) / 2, (3 + 1 + 20) / 2], 1)


def test_a_key_chooses_the_branch_the_struct_and_the_cores():
    kernel = load(2)
    assert launch(kernel, SCALING) == ([2, 0], 0)
    with pytest.raises(ValueError, match=r"another tiling struct.*the fields are factor, enabled"):
        launch(kernel, TILING)


def test_a_key_that_nothing_asks_for_warns():
    with pytest.warns(jit.CompileWarning, match="tiling_key is 0, but .* only for 1, 2"):
        load(0)


@pytest.mark.parametrize(
    ("tiling", "error", "message"),
    [
        ({"base": 1, "shifts": []}, ValueError, "lacks the fields scaling"),
        ({**TILING, "old": 1}, ValueError, "has the unknown fields old"),
        ({**TILING, "scaling": {"factor": 1}}, ValueError, "lacks the fields scaling.enabled"),
        ({**TILING, "base": 256}, ValueError, r"base \(uint8_t\), which must be from 0 to 255"),
        ({**TILING, "shifts": [1] * 4}, ValueError, "4 elements in shifts, which holds 3"),
        ({**TILING, "shifts": 1}, TypeError, "shifts, which must be a list"),
        ({**TILING, "shifts": [0.5]}, TypeError, r"shifts\[0\] .* must be an integer"),
    ],
)
def test_a_wrong_field_is_named(shift, tiling, error, message):
    with pytest.raises(error, match=f"^shift: argument 4 .*{message}"):
        launch(shift, tiling)


def test_a_define_sizes_an_array_of_the_host_header():
    kernel = jit.load(
        SHIFT, "shift", defines={"DTYPE_Y": "half", "PAIRS": 2}, tiling=HEADER, tiling_key=1
    )
    with pytest.raises(ValueError, match="6 elements in shifts, which holds 5"):
        launch(kernel, {**TILING, "shifts": [1] * 6})


def test_a_plain_struct_needs_no_header(tmp_path):
    folder = tmp_path / "c++"  # Named as the standard library's is.
    shutil.copytree(PROJECT / "op_kernel", folder)
    kernel = jit.load(folder / "plain.asc", "plain<1>", tiling_key=5)
    ranges = [{"first": 0, "last": 0}, {"first": 0, "last": 100}]
    out = torch.zeros(1)
    kernel.launch(1, out, {"count": 3, "scale": 0.5, "ranges": ranges, "grid": [[0, 0], [20, 0]]})
    assert out == 3 + 100 + 20 + 1


def test_what_the_framework_would_give_is_asked_for():
    with pytest.raises(jit.CompileError, match=r"pass the host header .* as `tiling`"):
        jit.load(SHIFT, "shift")
    with pytest.raises(jit.CompileError, match="declares no struct with BEGIN_TILING_DATA_DEF"):
        jit.load(SHIFT, "shift", tiling=SHIFT)
    with pytest.raises(jit.CompileError, match=r"CANN defines DTYPE_Y .* give it in defines"):
        jit.load(SHIFT, "shift", tiling=HEADER)
    with pytest.raises(TypeError, match="tiling_key must be an integer"):
        jit.load(SHIFT, "shift", tiling_key="1")


# A stand-in with the layout of the vendor's headers, and a call of our own invention.
VENDOR = {
    "include/kernel_operator.h": "#ifndef TOP\n#define TOP\n#error\n#endif\n",
    "include/basic_api/kernel_tensor.h": "#ifndef TENSOR\n#define TENSOR\n#error\n#endif\n",
    "impl/basic_api/utils/kernel_utils_constants.h": """namespace AscendC {
const int ONE_BLK_SIZE = 0;
const float LENT = 3;
enum class BlockMode {};
enum class DeqScale {};
}""",
    "include/adv_api/kernel_api.h": '#include "math/triple.h"\n',
    "include/adv_api/math/triple_tilingdata.h": """BEGIN_TILING_DATA_DEF(TripleTiling)
        TILING_DATA_FIELD_DEF(int32_t, count); END_TILING_DATA_DEF""",
    "include/adv_api/math/triple.h": """#pragma once
        #include "../../basic_api/kernel_tensor.h"
        namespace AscendC {
        inline void Triple(const LocalTensor<float>& x, TripleTiling tiling) {
          if ASCEND_IS_AIV { Muls(x, x, LENT, tiling.count); }
        }}""",
}
USER = """#include "lib/math/triple.h"
using namespace AscendC;
__global__ __aicore__ void Kernel(__gm__ float* out, int32_t count) {
  TPipe pipe;
  TBuf<> buffer;
  pipe.InitBuffer(buffer, ONE_BLK_SIZE);
  Duplicate(buffer.Get<float>(), 2.0f, 8);
  Triple(buffer.Get<float>(), {count});
  *out = buffer.Get<float>().GetValue(7);
}
"""


def test_the_vendors_library_runs_on_the_models_basic_api(tmp_path):
    for name, text in {**VENDOR, "../user.asc": USER}.items():
        (tmp_path / "asc" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "asc" / name).write_text(text)
    with pytest.raises(jit.CompileError, match=r"needs the vendor's headers: get .*asc-devkit"):
        jit.load(tmp_path / "user.asc", "Kernel")
    kernel = jit.load(tmp_path / "user.asc", "Kernel", include_dirs=[tmp_path / "asc/include"])
    out = torch.zeros(1)
    kernel.launch(1, out, 8)
    assert out == 6
    with pytest.raises(RuntimeError, match=r"(?s)user\.asc:8: Muls: .*triple\.h:5 in Triple"):
        kernel.launch(1, out, 9)
