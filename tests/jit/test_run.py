"""torch-ascend-ops run."""

import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from .conftest import place

PROGRAM = Path(__file__).with_name("program.asc")
SCRIPT = Path(sysconfig.get_path("scripts"), "torch-ascend-ops")


def run(*arguments, start=(SCRIPT,)):
    command = [sys.executable, *start, "run", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


@pytest.mark.parametrize(("status", "start"), [(0, [SCRIPT]), (7, ["-m", "torch_ascend_ops"])])
def test_a_program_runs_and_keeps_its_status(status, start):
    done = run("-D", "TERM=100", PROGRAM, "--help", str(status), start=start)
    assert (done.returncode, done.stdout, done.stderr) == (status, 'k<<<1>>>(" 3311\n', "")


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("bounds", 0, rf"{place('adds', PROGRAM)} .*\[global-bounds\] \(Add, vector core 2\)"),
        ("bounds", 7, "global-bounds"),
        ("exit", 256, "global-bounds"),
        ("_exit", 0, "global-bounds"),
        ("host memory", 0, "global-bounds"),
        ("no blocks", 0, r"from 1 to 65535, got 0 \[launch\]"),
        ("no brackets", 0, "Add is __global__, but is called without <<<>>>"),
        ("no kernel", 0, f"{place('is no kernel', PROGRAM)} <<<>>> needs a __global__ function"),
        ("freed twice", 0, "aclrtFree"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_fault_that_the_program_ignores_still_fails_it(fault, status, message):
    done = run("-DTERM=100", PROGRAM, fault, str(status))
    assert done.returncode == (status % 256 or 1)
    (line,) = done.stderr.splitlines()
    assert re.search(message, line)


def test_a_program_may_use_the_names_of_an_operators_type_codes(tmp_path):
    (tmp_path / "names.cpp").write_text(
        '#include "kernel_operator.h"\nenum { DT_UNDEFINED = 5 };\n'
        "int main() { return DT_UNDEFINED; }\n"
    )
    assert run(tmp_path / "names.cpp").returncode == 5


def test_it_needs_no_torch_and_shows_no_traceback(tmp_path):
    (tmp_path / "broken.asc").write_text("int main() {\n  return typo;\n}\n")
    done = run("-I", tmp_path, tmp_path / "broken.asc", start=["-X", "importtime", SCRIPT])
    assert done.returncode == 1
    assert re.search(r"broken\.asc:2:\d+: error: .*typo", done.stderr)
    assert not re.search(r"\| +torch$|Traceback", done.stderr, re.MULTILINE)
