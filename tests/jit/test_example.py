"""examples/own_kernel.py."""

import json
import math
import re
import sys

import pytest
import torch

from examples import own_kernel


def test_it_runs_and_finds_its_race(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["own_kernel.py"])
    own_kernel.main()
    output = capsys.readouterr().out
    assert float(re.search(r"largest error .*: (\S+)", output)[1]) < 1e-6
    assert re.search(r"masked_softmax.asc:\d+: Muls: .* DataCopy at .*\[race\]", output)
    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    assert {"DataCopy", "Exp"} <= {event["name"] for event in events}


@pytest.mark.backends("sim", "npu")
@pytest.mark.parametrize("shape", [(0, 128), (3, 128), (2, 333, 128), (9, 512)])
def test_its_op_is_softmax(shape, device):
    x, mask = torch.randn(shape), torch.randn(shape[-1])
    mask[5::3] = -math.inf
    y = own_kernel.masked_softmax(x.to(device), mask.to(device), 0.5)
    torch.testing.assert_close(y.cpu(), torch.softmax(0.5 * x.double() + mask, -1).float())


def test_its_op_is_well_registered():
    torch.library.opcheck(own_kernel.masked_softmax, (torch.randn(128, 5).T, torch.zeros(128), 1.0))
