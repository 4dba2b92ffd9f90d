"""jit.load: names, options, errors and the cache."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch

from torch_ascend_ops import jit, sim

FILL = """#include "kernel_operator.h"
#include "value.h"
namespace mine {
template <typename T, int kFactor> __global__ __vector__ void Fill(__gm__ T* out) {
  *out = kFactor * (VALUE);
}
}
void Host(float*) {}
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder with an awkward name, and its own cache."""
    folder = tmp_path / """a "b" 'c' $(d),é"""
    (folder / "include").mkdir(parents=True)
    (folder / "fill.asc").write_text(FILL)
    (folder / "include/value.h").write_text("#ifndef VALUE\n#define VALUE 1\n#endif\n")
    monkeypatch.setenv("TORCH_ASCEND_OPS_CACHE", str(folder / "cache"))
    return folder


def load(project, name="mine::Fill<float, 2>", **options):
    return jit.load(project / "fill.asc", name, include_dirs=[project / "include"], **options)


def value(kernel):
    out = torch.zeros(1)
    kernel.launch(1, out)
    return out.item()


def test_the_cache_follows_the_content(project, monkeypatch):
    def builds():
        return {path: path.stat().st_mtime_ns for path in (project / "cache").iterdir()}

    first = load(project)
    before = builds()
    (project / "fill.asc").touch()
    assert value(load(project)) == 2
    assert builds() == before

    header = project / "include/value.h"
    times = header.stat()
    header.write_text(header.read_text().replace("1", "3"))
    os.utime(header, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert value(load(project)) == 6
    (project / "value.h").write_text("#define VALUE 4\n")  # It hides the other.
    assert value(load(project)) == 8
    assert value(first) == 2

    monkeypatch.setenv("CXXFLAGS", "-fwrapv")
    load(project)
    assert len(builds()) == 4


def test_a_damaged_entry_is_built_again(project):
    (project / "main.asc").write_text("int main() { return 5; }")
    command = [sys.executable, "-m", "torch_ascend_ops", "run", project / "main.asc"]
    assert subprocess.call(command) == 5
    (entry,) = (project / "cache").iterdir()
    whole = entry.read_bytes()
    for damaged in whole[: len(whole) // 2], bytes(64) + whole[64:]:
        entry.write_bytes(damaged)
        assert subprocess.call(command) == 5


def test_utf_16_is_named(project):
    (project / "fill.asc").write_text(FILL, "utf-16")
    with pytest.raises(jit.CompileError, match="saved as UTF-16"):
        load(project)


def test_paths_and_definitions_stay_text(project):
    kernel = load(project, defines={"VALUE": """sizeof("a 'b' $(c) <<<;") + 1"""})
    with sim.record(trace=project / "trace.json") as launches:
        assert value(kernel) == 2 * 17
    assert launches[0].kernel == "mine::Fill<float, 2>"
    event, *_ = json.loads((project / "trace.json").read_text())["traceEvents"]
    assert event["args"]["source"] == "fill.asc:5"
    with pytest.raises(RuntimeError, match=re.escape(f"{project}/fill.asc:5: store")):
        kernel.launch(1, None)


def test_processes_share_an_empty_cache(project):
    (project / "main.asc").write_text("int main() { return 5; }")
    command = [sys.executable, "-m", "torch_ascend_ops", "run", project / "main.asc"]
    processes = [subprocess.Popen(command) for _ in range(3)]
    assert [process.wait(timeout=120) for process in processes] == [5, 5, 5]
    assert len(list((project / "cache").iterdir())) == 1


@pytest.mark.parametrize(
    ("name", "defines", "message"),
    [
        ("mine::Fill<float, 2>", {"VALUE": "typo"}, r"fill\.asc:5:\d+: error: .*typo"),
        ("mine::Fill", None, "mine::Fill, which must name one function, with all its template"),
        ("Host", None, "no __global__ function called Host; it has Fill"),
    ],
)
def test_a_compile_error_leaves_nothing_behind(project, name, defines, message):
    with pytest.raises(jit.CompileError, match=message):
        load(project, name, defines=defines)
    assert not list((project / "cache").iterdir())


def test_bad_options_are_refused(project, monkeypatch):
    for name in ("", "Fill); int x = (1", 'Fill<"">', "Fill<1>\n", "Fill<1>), Other(2<3>"):
        with pytest.raises(ValueError, match="name must be a function's"):
            load(project, name)
    with pytest.raises(ValueError, match="'A B' is not the name of a macro"):
        load(project, defines={"A B": 1})
    with pytest.raises(ValueError, match="must be one line"):
        load(project, defines={"VALUE": "1\n2"})
    with pytest.raises(TypeError, match="include_dirs must be a sequence"):
        jit.load(project / "fill.asc", "Fill", include_dirs="include")
    with pytest.raises(FileNotFoundError, match=r"absent\.asc"):
        jit.load("absent.asc", "Fill")
    with pytest.raises(jit.CompileError, match=r"fill\.asc:2:\d+: .*value\.h"):
        jit.load(project / "fill.asc", "Fill")
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match="no C\\+\\+ compiler called no-such-compiler"):
        load(project)


@pytest.mark.parametrize(("position", "cores"), [("A1", 1), ("VECIN", 3)])
def test_a_lone_kernel_with_a_product_needs_no_marker(tmp_path, position, cores):
    (tmp_path / "lone.asc").write_text(f"""#include "kernel_operator.h"
        using namespace AscendC;
        __global__ __aicore__ void Lone(__gm__ int32_t* out, bool multiply) {{
          LocalTensor<half> a;
          if (multiply) Mmad(LocalTensor<float>(TPosition::{position}, 0, 8), a, a, {{}});
          out[16 * (ASCEND_IS_AIC ? 0 : 1 + GetBlockIdx())] = 1;
        }}""")
    out = torch.zeros(3, 16, dtype=torch.int32)
    jit.load(tmp_path / "lone.asc", "Lone").launch(1, out, False)
    assert out[:cores, 0].sum() == out.sum() == cores


@pytest.mark.parametrize(("both", "cores"), [("false", [1, 0, 0]), ("true", [1, 2, 2])])
def test_an_unmarked_template_gets_the_cores_that_its_instance_uses(tmp_path, both, cores):
    (tmp_path / "lone.asc").write_text("""#include "kernel_operator.h"
        template <bool kBoth> __global__ __aicore__ void Lone(__gm__ int32_t* out, bool run) {
          AscendC::LocalTensor<half> a;
          if ASCEND_IS_AIC { if (run) Mmad(a.ReinterpretCast<float>(), a, a, {}); }
          else if constexpr (kBoth) { if (run) Abs(a, a, 16); }
          out[16 * (ASCEND_IS_AIC ? 0 : 1 + AscendC::GetBlockIdx())] = g_coreType;
        }""")
    out = torch.zeros(3, 16, dtype=torch.int32)
    jit.load(tmp_path / "lone.asc", f"Lone<{both}>").launch(1, out, False)
    assert out[:, 0].tolist() == cores


@pytest.mark.parametrize(
    ("line", "defines"), [("", {"T": "half", "M": 2}), ("#define T half\n#define M 2", {})]
)
def test_a_short_macro_leaves_the_models_templates_alone(tmp_path, line, defines):
    (tmp_path / "short.asc").write_text(f"""#include "kernel_operator.h"
        using namespace AscendC;
        {line}
        __global__ __vector__ void Short(__gm__ T* out, bfloat16_t n) {{
          *out = M * ToFloat(n);
        }}""")
    out = torch.zeros(1, dtype=torch.half)
    jit.load(tmp_path / "short.asc", "Short", defines=defines).launch(1, out, 3)
    assert out == 6
