"""python -m torch_ascend_ops, and its self-test."""

import math
import os
import subprocess
import sys

import pytest
import torch

from torch_ascend_ops._diagnostics import selftest
from torch_ascend_ops._diagnostics.case import Case


def test_the_selftest_passes_on_every_op_and_backend():
    command = [sys.executable, "-m", "torch_ascend_ops", "selftest"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert torch.__version__ in result.stdout
    rows = [[cell.strip() for cell in line.split("|")] for line in result.stdout.splitlines()]
    passed = {(row[1], row[2]) for row in rows if row[-2:] == ["ok", ""]}
    for backend in ("reference", "cpu", "sim"):
        for op in ("softmax_flashv2", "argmax", "reduce_min", "pows", "sparse4to2_quant_matmul"):
            assert (backend, op) in passed


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        (lambda x: x + 1e-4, "times the allowed error"),
        (lambda x: x * math.nan, "times the allowed error"),
        (lambda x: x.nan_to_num(), "times the allowed error"),
        (lambda x: x[None], "shape [1, 2], expected [2]"),
        (lambda x: x[5], "IndexError"),
    ],
)
def test_the_selftest_reports_a_wrong_op(monkeypatch, capsys, fault, report):
    x = torch.tensor([1.0, math.inf])
    case = Case("identity", "two values", lambda x: [fault(x)], [x], [x], 1e-6)
    monkeypatch.setattr(selftest, "cases", lambda: [case])
    assert not selftest.run()
    printed = capsys.readouterr().out
    assert "FAILED" in printed
    assert "reference, identity, two values" in printed
    assert report in printed


@pytest.mark.parametrize(
    ("cap", "report"),
    [("portable", "built, using portable"), ("mmx", "must be one of portable")],
)
def test_the_instruction_set_can_be_capped(cap, report):
    environment = os.environ | {"TORCH_ASCEND_OPS_MAX_ISA": cap}
    command = [sys.executable, "-m", "torch_ascend_ops"]
    assert report in subprocess.check_output(command, env=environment, text=True)
