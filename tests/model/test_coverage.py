"""The page of calls is true, and a kernel that needs another call is told so."""

import re
import shutil
from pathlib import Path

import pytest

from csrc import build
from torch_ascend_ops import jit

PAGE = (build.ROOT / "docs/host-model-calls.md").read_text()
INCLUDE = build.CSRC / "sim/include"
# Without the glue that only the vendor's library calls.
HEADERS = [path for path in INCLUDE.rglob("*.h") if not path.name.startswith("library")]


def listed(heading):
    """The names in the middle column of a section's table."""
    section = PAGE.split(f"## {heading}\n")[1].split("\n## ")[0]
    cells = [row.split("|")[2] for row in section.splitlines() if row.startswith("|")]
    return set(re.findall(r"`(\w+)`", " ".join(cells)))


def code(paths):
    return re.sub(r"//.*", "", "\n".join(path.read_text() for path in paths))


def functions_of_ascend_c():
    """Those that the headers define at the top of namespace AscendC, some of them by a macro."""
    parts = re.findall(r"^namespace AscendC \{$(.*?)^\}  *$", code(HEADERS), re.S | re.M)
    text = "\n".join(parts)
    plain = re.findall(r"^(?!template|static_assert)\w[\w:<>*& ]* (\w+)\(", text, re.M)
    return {*plain, *re.findall(r"^ASCEND_SIM_\w+\((\w+)", text, re.M)}


def test_every_function_is_listed():
    functions = functions_of_ascend_c()
    assert {"Add", "Fixpipe", "GetBlockIdx"} <= functions
    assert functions - listed("In the model") == set()


def test_listed_names_exist_and_the_lacking_ones_do_not():
    words = set(re.findall(r"\w+", code(HEADERS)))
    assert listed("In the model") - words == set()
    assert listed("Not in the model") & words == set()


def test_every_listed_name_is_used_by_a_tested_kernel():
    tests = Path(__file__).parent.parent
    files = [
        *tests.rglob("*.asc"),
        *tests.rglob("*.h"),
        *build.KERNELS.rglob("*.h"),
        *build.kernel_sources(),
    ]
    assert listed("In the model") - set(re.findall(r"\w+", code(files))) == set()


LACKING = """
#include "kernel_operator.h"
__global__ __vector__ void Kernel() {
  AscendC::LocalTensor<float> x;
  AscendC::SoftMax<float, true>(x, x);
  x.SetUserTag(1);
  AscendC::GroupBarrier<0> barrier;
  using namespace AscendC;
  Sigmoid(x, x);
}
"""


def complaint(tmp_path, text):
    (tmp_path / "kernel.asc").write_text(text)
    with pytest.raises(jit.CompileError) as error:
        jit.load(tmp_path / "kernel.asc", "Kernel")
    return str(error.value)


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_a_lacking_call_is_named(tmp_path, monkeypatch, compiler):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    monkeypatch.setenv("CXX", compiler)
    message = complaint(tmp_path, LACKING)
    for name in "SoftMax", "SetUserTag", "GroupBarrier":
        assert f"\n{name} is not in the host model." in message
    assert "If Sigmoid is a name of Ascend C, it is not in the host model." in message
    message = complaint(tmp_path, '#include "lib/math/erf.h"')
    assert "lib/math/erf.h is not in the host model" in message
    assert "The high-level API needs the vendor's headers" in message


def test_a_lacking_form_is_named_and_a_slip_is_not(tmp_path):
    kernel = LACKING[: LACKING.index("  AscendC::SoftMax")] + "%s; }"
    message = complaint(tmp_path, kernel % "AscendC::CreateVecIndex(x, 0.0f, 64, 1, 1, 8)")
    assert "If Ascend C has this form of CreateVecIndex, it is not in the host model." in message
    assert "host model" not in complaint(tmp_path, kernel % "x = y")
