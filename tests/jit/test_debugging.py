"""Chains of calls, waived rules, cycles by line, waits in the trace, and gdb."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from csrc import build
from torch_ascend_ops import jit, sim
from torch_ascend_ops._jit import rules

from .conftest import place

FILE = Path(__file__).with_name("debugged.asc")


def line(comment):
    return int(re.search(r":(\d+):", place(comment, FILE))[1])


@pytest.fixture(scope="module")
def double():
    return jit.load(FILE, "Double")


def test_a_race_shows_both_chains(double):
    with pytest.raises(RuntimeError) as error:
        double.launch(1, torch.zeros(64), torch.zeros(64), 64, False)
    frames = re.findall(r"^  .*debugged\.asc:(\d+) in (\w+)$", str(error.value), re.MULTILINE)
    assert [(int(number), name) for number, name in frames] == [
        *[(line("calls Process"), "Double"), (line("calls Compute"), "Process")],
        *[(line("adds"), "Compute"), (line("calls Process"), "Double")],
        *[(line("calls Load"), "Process"), (line("loads"), "Load")],
    ]


def test_a_read_past_a_tensor_names_the_argument_and_its_size(double):
    with pytest.raises(RuntimeError, match="bytes 0 to 256 of argument 1, which has 240 bytes"):
        double.launch(1, torch.zeros(60), torch.zeros(64), 64, True)


def test_waived_rules_warn_once_a_line_and_spare_other_memory():
    kernel = jit.load(FILE, "Double", allow=["global-bounds", "race"])
    x, y = torch.ones(64), torch.full([64], -1.0)
    with pytest.warns(jit.ViolationWarning) as caught:
        kernel.launch(1, x[:50], y[:60], 64, False)
    found = [re.search(r":(\d+): .*\[(.*?)\]", str(each.message)).groups() for each in caught]
    expected = [("loads", "global-bounds"), ("adds", "race"), ("stores", "global-bounds")]
    assert found == [(str(line(comment)), rule) for comment, rule in expected]
    assert y.tolist() == [2] * 50 + [0] * 10 + [-1] * 4
    with pytest.raises(RuntimeError, match=r"\[field\]"):
        kernel.launch(1, x, y, 63, True)


def test_a_store_through_a_pointer_cannot_be_waived():
    kernel = jit.load(FILE, "Scalars", allow=["global-bounds"])
    x = torch.full([8], 3, dtype=torch.half)
    with pytest.warns(jit.ViolationWarning):
        kernel.launch(1, x[:4], 6, False)
    message = f"{place('copies', FILE)} store: .* cannot go on"
    with pytest.warns(jit.ViolationWarning), pytest.raises(RuntimeError, match=message):
        kernel.launch(1, x[:4], 6, True)
    assert x.tolist() == [5] + [3] * 7


def test_allow_names_the_models_rules():
    source = (build.CSRC / "sim/violation.cpp").read_text()
    assert (
        tuple(re.findall(r'"([\w-]+)"', re.search(r"kRules.*?\}", source, re.S)[0])) == rules.NAMES
    )
    with pytest.raises(ValueError, match="no rule called 'bounds'; there are alignment"):
        jit.load(FILE, "Double", allow=["bounds"])
    with pytest.raises(TypeError, match="allow must be a sequence"):
        jit.load(FILE, "Double", allow="race")


def test_lines_and_the_trace_account_for_work_conflicts_and_waits(double, tmp_path):
    with sim.record(trace=tmp_path / "trace.json") as launches:
        double.launch(1, torch.zeros(4096), torch.zeros(4096), 4096, True)
    ((lines, pipes),) = [(each.lines, each.pipe_cycles) for each in launches]
    assert [each.cycles for each in lines] == sorted((each.cycles for each in lines), reverse=True)
    by_pipe = {each.pipe: each for each in lines if each.pipe != "S"}
    assert {pipe: (each.file, each.line, each.cycles) for pipe, each in by_pipe.items()} == {
        pipe: (str(FILE), line(comment), pipes[pipe])
        for pipe, comment in (("MTE2", "loads"), ("V", "adds"), ("MTE3", "stores"))
    }
    # Both sources of each of the 64 repeats are in the same banks.
    assert by_pipe["V"].bank_conflict_cycles == 2 * 64
    assert by_pipe["V"].wait_cycles >= pipes["MTE2"]
    assert re.search(rf"^debugged\.asc:{line('adds')} +V +[\d,]+ +128 +[\d,]+$", str(lines), re.M)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    waits = [event["args"] for event in events if event["ph"] == "B"]
    waited = sum(wait["cycles"] for wait in waits if wait["call"] == "Add")
    assert waited == pytest.approx(by_pipe["V"].wait_cycles, abs=2)


PROGRAM = """#include "acl/acl.h"
#include "%s"
int main() {
  float *x, values[8] = {1, 2, 3};
  aclInit(nullptr);
  aclrtSetDevice(0);
  aclrtMalloc((void**)&x, 32, ACL_MEM_MALLOC_HUGE_FIRST);
  aclrtMemcpy(x, 32, values, 32, ACL_MEMCPY_HOST_TO_DEVICE);
  Double<<<1>>>(x, x, 8, false);
  return aclrtSynchronizeDevice();
}
"""


@pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")
def test_gdb_stops_at_a_line_and_prints_a_tensor(tmp_path):
    (tmp_path / "main.asc").write_text(PROGRAM % FILE)
    steps = [
        "set breakpoint pending on",
        f"break debugged.asc:{line('adds')}",
        "run",
        "print count",
    ]
    steps += ["call (void) ascend_ops_print(&tile, 9)", "delete", "continue"]
    command = ["gdb", "-batch", *(word for step in steps for word in ("-ex", step)), "--args"]
    command += [
        sys.executable,
        "-m",
        "torch_ascend_ops",
        "run",
        "--allow=race",
        tmp_path / "main.asc",
    ]
    environment = {**os.environ, "CXXFLAGS": "-g"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    if "ptrace" in done.stderr:
        pytest.skip("may not trace processes")
    assert "$1 = 8" in done.stdout
    assert re.search(r"\[1.0+, 2.0+, 3.0+, (0.0+, ){5}undefined\]", done.stdout)
    assert "exited normally" in done.stdout
    assert len(re.findall(r"^warning: .*\[race\]", done.stderr, re.MULTILINE)) == 1
