"""setup.py, driven as pip drives it, with compilers that record their arguments."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile

import pytest

from csrc import build

# Writes an empty output, and a dependency file that names api/entry.h if the source includes it.
RECORDER = """#!/bin/sh
echo "$(basename "$0") $*" >> "$COMPILER_LOG"
while [ $# -gt 0 ]; do
  case $1 in -o) output=$2 ;; -MF) rule=$2 ;; -c) source=$2 ;; esac
  shift
done
case $source in *"$FAIL_ON") [ -z "$FAIL_ON" ] || { echo "error: on purpose" >&2; exit 1; } ;; esac
: > "$output"
[ -z "$rule" ] || echo "object: $(grep -q api/entry.h "$source" && echo csrc/api/entry.h)" > "$rule"
"""


class Checkout:
    def __init__(self, folder):
        self.root, self.cann, self.log = folder / "source", folder / "cann", folder / "log"
        for part in ("ascend_kernels", "csrc", "python"):
            shutil.copytree(
                build.ROOT / part, self.root / part, ignore=shutil.ignore_patterns("_lib")
            )
        for name in ("setup.py", "pyproject.toml", "README.md", "MANIFEST.in"):
            shutil.copy(build.ROOT / name, self.root)
        self.cxx = folder / "c++"
        for compiler in (self.cxx, self.cann / "bin/bisheng"):
            compiler.parent.mkdir(parents=True, exist_ok=True)
            compiler.write_text(RECORDER)
            compiler.chmod(0o755)

    def wheel(self, **variables):
        """Builds a wheel, in a process that cannot import torch."""
        self.log.write_text("")
        code = (
            "import sys; sys.modules['torch'] = None\n"
            "from setuptools import build_meta; build_meta.build_wheel('dist')"
        )
        environment = {"PATH": os.environ["PATH"], "CXX": self.cxx, "COMPILER_LOG": self.log}
        return subprocess.run(
            [sys.executable, "-c", code],
            cwd=self.root,
            env=environment | variables,
            capture_output=True,
            text=True,
            check=False,
        )

    def commands(self, compiler):
        lines = [shlex.split(line) for line in self.log.read_text().splitlines()]
        return [line for line in lines if line[0] == compiler]

    def contents(self):
        (path,) = (self.root / "dist").glob("*-py3-none-*.whl")
        with zipfile.ZipFile(path) as wheel:
            return {n.removeprefix("torch_ascend_ops/"): wheel.read(n) for n in wheel.namelist()}

    def libraries(self):
        return sorted(re.findall(r"libascend_ops_(\w+)\.so", " ".join(self.contents())))


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


def test_with_cann_every_kernel_goes_through_bisheng(checkout):
    flags = {"CXXFLAGS": "-march=native", "BISHENG_FLAGS": "-O3 '-DPRICE=$(exit)'"}
    result = checkout.wheel(ASCEND_HOME_PATH=checkout.cann, **flags)
    assert result.returncode == 0, result.stderr
    assert checkout.libraries() == ["cpu", "model", "npu", "sim"]
    headers = "include/torch_ascend_ops/softmax.h", "model/kernel_operator.h", "model/acl/acl.h"
    assert {"py.typed", *(f"_lib/{name}" for name in headers)} <= set(checkout.contents())

    *compiles, link = checkout.commands("bisheng")
    sources = {command[command.index("-c") + 1] for command in compiles}
    assert {str(path) for path in checkout.root.rglob("*.asc")} < sources
    for command in compiles:
        assert "-fPIC" in command
        is_kernel = command[command.index("-c") + 1].endswith(".asc")
        assert ("--npu-arch=dav-2201" in command) == ("asc" in command) == is_kernel
        assert ("--cce-auto-sync=off" in command) == is_kernel
        assert command.index("-O2") < command.index("-O3")
        assert "-march=native" not in command
        assert not any("csrc/sim" in word for word in command)
    assert {"-shared", "--npu-arch=dav-2201"} <= set(link)
    assert all("-DPRICE=$(exit)" in command for command in (*compiles, link))
    assert not any("-DPRICE=$(exit)" in command for command in checkout.commands("c++"))
    assert sum(word.endswith(".o") for word in link) == len(compiles)


def test_a_rebuild_compiles_only_what_changed(checkout):
    checkout.wheel(ASCEND_HOME_PATH=checkout.cann)
    everything = len(checkout.commands("c++"))
    assert checkout.wheel().returncode == 0
    assert checkout.commands("c++") == []
    assert checkout.libraries() == ["cpu", "model", "sim"]  # No stale npu library is left.

    (checkout.root / "csrc/api/entry.h").touch()
    checkout.wheel()
    rebuilt = [" ".join(command) for command in checkout.commands("c++")]
    assert any("error.cpp" in command for command in rebuilt)
    assert len(rebuilt) < everything


def test_without_a_compiler_the_fallback_installs_and_works(checkout, tmp_path):
    result = checkout.wheel(CXX="no-such-compiler")
    assert result.returncode == 0, result.stderr
    assert "pure-torch fallback" in result.stderr
    assert checkout.libraries() == []
    assert "no C++ compiler" in json.loads(checkout.contents()["_lib/missing.json"])["cpu"]

    shutil.unpack_archive(next((checkout.root / "dist").iterdir()), tmp_path / "site", "zip")
    code = (
        "import torch, torch_ascend_ops as ops\n"
        "x = torch.zeros(3)\n"
        "print(ops.backend_for(x), ops.softmax_flashv2(x).sum.item())\n"
        "ops.use_backend('cpu')"
    )
    run = subprocess.run(
        [sys.executable, "-c", code],
        cwd=tmp_path / "site",
        capture_output=True,
        text=True,
        check=False,
    )
    assert run.stdout.split() == ["reference", "3.0"]
    assert "cpu backend of torch_ascend_ops is not built: no C++ compiler" in run.stderr


def test_a_compile_error_fails_the_install(checkout):
    result = checkout.wheel(FAIL_ON="softmax/forward.asc")
    assert result.returncode != 0
    assert "error: on purpose" in result.stderr
    assert not list(checkout.root.glob("dist/*.whl"))


def test_cann_without_bisheng_fails_the_install(checkout, tmp_path):
    result = checkout.wheel(ASCEND_HOME_PATH=tmp_path)
    assert result.returncode != 0
    assert "holds no bisheng compiler" in result.stderr


def test_bisheng_flags_with_an_open_quote_fail_the_install(checkout):
    result = checkout.wheel(ASCEND_HOME_PATH=checkout.cann, BISHENG_FLAGS="'-O3")
    assert result.returncode != 0
    assert "BISHENG_FLAGS cannot be split" in result.stderr
