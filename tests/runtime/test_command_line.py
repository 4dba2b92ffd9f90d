"""The command torch-ascend-ops, and its self-test."""

import math
import os
import platform
import re
import subprocess
import sys
import sysconfig

import pytest
import torch

from csrc.build import BuildError
from csrc.build_npu import npu_library
from torch_ascend_ops._diagnostics import installation, selftest
from torch_ascend_ops._diagnostics.case import Case


def test_the_selftest_passes_on_every_op_and_backend():
    command = [os.path.join(sysconfig.get_path("scripts"), "torch-ascend-ops"), "selftest"]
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


def pretend_installed(folder, name, version, requires=""):
    record = folder / f"{name}-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n{requires}")
    return record


@pytest.mark.parametrize(
    ("torch_version", "cuda", "torch_npu", "pin", "cann", "expected"),
    [
        ("2.7.1+cpu", None, "2.7.1.post2", "2.7.1+cpu", "8.5.0", None),
        ("2.13.0", None, "2.13.0", "2.13.0.*", "9.1.0", None),
        ("2.7.1", "12.6", "2.7.1.post2", "2.7.1", "8.5.0", "CUDA build.*torch==2.7.1\\+cpu"),
        ("2.9.1+cpu", None, "2.9.0", "2.9.0", "8.5.0", "needs torch 2.9.0, not 2.9.1"),
        ("2.7.1", None, "2.7.1", "2.7.1", "8.5.0", "for CANN 8.3; install 2.7.1.post2"),
        ("2.14.0", None, "2.14.0", "2.14.0.*", "8.5.0", "for CANN 9.1, but CANN is 8.5.0"),
        ("2.9.0", None, "2.9.0", "2.9.0", "8.3.RC1", "CANN is 8.3.RC1, but the kernels need 8.5"),
    ],
)
def test_the_report_names_versions_that_do_not_fit(
    monkeypatch, tmp_path, torch_version, cuda, torch_npu, pin, cann, expected
):
    pretend_installed(tmp_path, "torch", torch_version)
    pretend_installed(tmp_path, "torch_npu", torch_npu, f"Requires-Dist: torch=={pin}\n")
    for name, text in {
        "torch/version.py": f"cuda = {cuda!r}",
        f"{platform.machine()}-linux/ascend_toolkit_install.info": f"arch=x\nversion={cann}\n",
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    named = [line for line in installation.describe().splitlines() if line.startswith("MISMATCH")]
    assert len(named) == bool(expected)
    assert not expected or re.search(expected, named[0])


def test_an_old_toolkit_is_refused_before_anything_is_compiled(tmp_path):
    record = tmp_path / f"{platform.machine()}-linux/ascend_toolkit_install.info"
    record.parent.mkdir()
    record.write_text("package_name=Ascend-cann-toolkit\nversion=8.1.RC1\ninnerversion=V100\n")
    with pytest.raises(BuildError, match=r"CANN 8\.1\.RC1, but the kernels need 8\.5"):
        npu_library(tmp_path)


def test_a_torch_npu_that_breaks_importing_torch_is_explained(tmp_path):
    record = pretend_installed(tmp_path, "torch_npu", "1.2.3", "Requires-Dist: torch==1.2.3\n")
    (record / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = absent:load\n")
    command = [sys.executable, "-m", "torch_ascend_ops"]
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{os.getenv('PYTHONPATH', '')}"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode
    assert f"torch_npu 1.2.3 needs torch 1.2.3, not {torch.__version__[:3]}" in result.stderr
