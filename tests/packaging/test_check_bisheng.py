"""The report on bisheng, made with the virtual card's stand-in for that compiler."""

import os
import shlex
import shutil
import subprocess
import sys

import pytest

from csrc import build
from csrc.check_bisheng import device_code_bytes
from torch_ascend_ops._jit import host

pytestmark = pytest.mark.skipif(
    not (host.MODEL.exists() and shutil.which("readelf")),
    reason="needs the host model and binutils",
)


def check(checkout, **variables):
    return subprocess.run(
        [sys.executable, "-B", "-m", "csrc.check_bisheng"],
        cwd=checkout,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        check=False,
    )


def test_the_report_goes_on_past_a_failing_file(tmp_path):
    checkout, compiler = tmp_path / "source", tmp_path / "cann/bin/bisheng"
    for part in ("ascend_kernels", "csrc", "python", "examples"):
        ignored = shutil.ignore_patterns("_lib", *["*.asc"] * (part != "examples"))
        shutil.copytree(build.ROOT / part, checkout / part, ignore=ignored)
    shutil.copy(build.KERNELS / "pows/pows.asc", checkout / "ascend_kernels/pows")
    (checkout / "ascend_kernels/pows/broken.asc").write_text("#error on purpose\n")
    compiler.parent.mkdir(parents=True)
    stand_in = shlex.join([sys.executable, str(build.ROOT / "tests/virtual_card/bisheng.py")])
    compiler.write_text(f'#!/bin/sh\nexec {stand_in} "$@"\n')
    compiler.chmod(0o755)
    files = set(checkout.rglob("*"))

    flags = shlex.join([f"-L{host.LIBRARIES}", f"-Wl,-rpath,{host.LIBRARIES}"])  # For the model.
    done = check(checkout, ASCEND_HOME_PATH=str(tmp_path / "cann"), BISHENG_FLAGS=flags)
    rows = [line.split(" | ") for line in done.stdout.splitlines() if line.startswith("| ")]
    assert {name[2:]: result for name, result, _ in rows[1:]} == {
        "csrc/api/error.cpp": "ok",
        "interface.cpp": "ok",
        "csrc/npu/task_queue.cpp": "ok",
        "ascend_kernels/pows/broken.asc": "FAILED",
        "ascend_kernels/pows/pows.asc": "ok",
        "libascend_ops_npu.so": "ok",
        "its symbols": "ok",
        "examples/masked_softmax.asc, as in jit.load": "ok",
    }, done.stdout + done.stderr
    assert "on purpose" in done.stdout.partition("### ascend_kernels/pows/broken.asc")[2]
    assert done.returncode == 1
    assert set(checkout.rglob("*")) == files


def test_without_a_toolkit_it_says_what_to_do():
    done = check(build.ROOT, ASCEND_HOME_PATH="")
    assert done.returncode == 1
    assert done.stderr == "ASCEND_HOME_PATH is not set; source CANN's set_env.sh\n"


def test_code_sizes_come_from_the_embedded_images(tmp_path):
    def function(name, size):
        return (
            f".globl {name}\n.type {name}, %function\n{name}: .skip {size}\n.size {name}, {size}\n"
        )

    sources = {
        "cube": function("_Z6KernelILi2EEvv", 4096),
        "vector": function("large_mix_aiv", 200_000),  # readelf prints this size in hexadecimal.
        "host": function("stub", 64)
        + '.section .aicore_binary\n.incbin "cube.o"\n.incbin "vector.o"\n',
    }
    for name, text in sources.items():
        (tmp_path / f"{name}.s").write_text(text)
        subprocess.run([*build.host_compiler(), "-c", f"{name}.s"], cwd=tmp_path, check=True)
    sizes = device_code_bytes(tmp_path / "host.o")
    assert sizes == {"void Kernel<2>()": 4096, "large_mix_aiv": 200_000}
