"""Each rule of the host model refuses a faulty kernel, at the right line, and passes its twin."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from csrc import build


def find_faults():
    for path in sorted(Path(__file__).parent.glob("*_faults.asc")):
        name = None
        for number, line in enumerate(path.read_text().splitlines(), 1):
            if case := re.match(r"\w*CASE\w*\((\w+)", line):
                assert name is None, f"{name} has no line with a rule"
                name = case[1]
            if rule := re.search(r"// \[([\w-]+)\]$", line):
                yield name, f"{path.name}:{number}: ", rule[1]
                name = None


FAULTS = list(find_faults())


def launch(run, name, fault):
    return run(name, torch.ones(16384), torch.zeros(4, 1024)[:, :1000], fault)


@pytest.mark.parametrize(("name", "place", "rule"), FAULTS, ids=[name for name, *_ in FAULTS])
def test_fault_is_refused_and_its_twin_passes(run, name, place, rule):
    refusal = launch(run, name, True)
    assert refusal is not None
    assert place in refusal
    assert f"[{rule}]" in refusal
    assert launch(run, name, False) is None


def test_every_rule_has_a_faulty_kernel():
    source = (build.CSRC / "sim/violation.h").read_text()
    rules = re.findall(r"k(\w+),", re.search(r"enum class Rule \{.*?\}", source, re.S)[0])
    assert {rule.replace("-", "") for *_, rule in FAULTS} == {rule.lower() for rule in rules}


def test_race_names_both_calls_the_cure_and_the_core(run):
    assert re.search(
        r"Exp: reads UB at 8192 while DataCopy at \S+sync_faults.asc:\d+ may still be writing it; "
        r"order them with a MTE2_V flag \[race\] \(ComputeBeforeLoad, vector core 0\)",
        launch(run, "ComputeBeforeLoad", True),
    )


def test_refused_store_changes_nothing(run):
    whole = torch.zeros(4, 1024)
    assert run("LastBurstPastTensor", torch.ones(16384), whole[:, :1000], True)
    assert not whole.any()


def test_threads_keep_their_own_errors(run):
    jobs = [(name, fault) for name, *_ in FAULTS for fault in (True, False)] * 2
    with ThreadPoolExecutor(4) as pool:
        refusals = pool.map(lambda job: launch(run, *job), jobs)
    for (name, fault), refusal in zip(jobs, refusals, strict=True):
        assert f"kernel {name} " in refusal if fault else refusal is None


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_mixed_kernel_runs_after_fork(run):
    tensors = torch.ones(16384), torch.zeros(4096)
    assert run("ReadBeforeTheFlag", *tensors) is None
    if (child := os.fork()) == 0:
        os._exit(run("ReadBeforeTheFlag", *tensors) is not None)
    assert os.waitpid(child, 0)[1] == 0
