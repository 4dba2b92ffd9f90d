"""The host model compiles host and device code alike, so clang checks that they are kept apart."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from csrc import build

pytestmark = pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++")


def complaints(source):
    command = [
        *("clang++", "-x", "cuda", "-nocudainc", "-nocudalib", "-std=c++17"),
        *("-Xclang", "-fno-cuda-host-device-constexpr", "-fsyntax-only", "-w"),
        f"-I{Path(__file__).parent / 'two_sided'}",
        *(flag for flag in build.SIM_FLAGS if flag.startswith("-I")),
        source,
    ]
    return subprocess.run(command, capture_output=True, text=True, check=False).stderr


@pytest.mark.parametrize(
    "source", build.kernel_sources(), ids=lambda p: f"{p.parent.name}/{p.name}"
)
def test_kernels_keep_host_and_device_apart(source):
    assert complaints(source) == ""


@pytest.mark.parametrize(
    "fault",
    [
        '__global__ void Kernel() { std::strcoll("a", "b"); }',
        "constexpr int Host() { return 1; } __aicore__ inline int Device() { return Host(); }",
        "void Host() { ascend_ops::VectorBarrier(); }",
    ],
)
def test_a_call_across_is_noticed(tmp_path, fault):
    source = tmp_path / "fault.asc"
    source.write_text(f'#include "common/launch.h"\n{fault}\n')
    assert re.search(
        r"__(host|device)__ function .*(from|in) __(device|global|host)__", complaints(source)
    )
