"""How launches meet torch_npu's task queue, and what a user sees when one fails."""

import os
import subprocess
import sys

import pytest
import torch

from torch_ascend_ops._diagnostics import installation
from torch_ascend_ops._runtime import npu

card_runtime = pytest.importorskip("card_runtime", reason="needs tests/virtual_card/python")
ascend = torch.ops.ascend
pytestmark = [pytest.mark.backends("npu"), pytest.mark.usefixtures("backend")]


@pytest.fixture
def without_run_op_api(monkeypatch):
    monkeypatch.setattr(npu, "_RUN_OP_API", "renamed in this release")
    npu.why_draining.cache_clear()
    yield
    npu.why_draining.cache_clear()


def count_to(limit, seconds):
    """Each call needs the torch op before it, and has arguments of its own."""
    x = torch.zeros(1, 8, device="npu")
    ascend.pows(x, 1.0)
    with card_runtime.held_queue("npu", seconds) as held:
        results = [ascend.pows(x.add_(1), float(i % 3)) for i in range(limit)]
    assert torch.cat(results)[:, 0].tolist() == [(i + 1) ** (i % 3) for i in range(limit)]
    return held


def in_new_process(code, **environment):
    command = sys.executable, "-c", f"import torch, torch_ascend_ops as ops\n{code}"
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_a_hundred_calls_behind_a_slow_op_do_not_wait_for_it():
    assert not count_to(100, seconds=60).waited
    assert "join the task queue" in installation.describe()


def test_the_same_where_torch_npu_has_no_getter_that_does_not_wait(monkeypatch):
    monkeypatch.delattr(npu.torch_npu()._C, "_npu_getCurrentRawStreamNoWait", raising=False)
    assert not count_to(5, seconds=60).waited


@pytest.mark.usefixtures("without_run_op_api")
def test_without_its_entry_point_a_launch_drains_the_queue():
    assert count_to(5, seconds=0.2).waited
    assert "drain the task queue: this torch_npu does not export" in installation.describe()


@pytest.mark.usefixtures("without_run_op_api")
def test_a_draining_launch_raises_at_once(monkeypatch):
    x, wrong = torch.ones(3, device="npu:1"), torch.npu.current_stream(0).npu_stream
    monkeypatch.setattr(npu, "_drained_handle", lambda stream: wrong)
    with pytest.raises(RuntimeError, match=r"kernel pows gave error 107003.* card 1 is current"):
        ascend.pows(x, 2.0)
    assert torch.npu.current_device() == 0


@pytest.mark.parametrize("blocking", ["0", "1"])
def test_a_refused_launch_reaches_the_user_with_its_name(blocking):
    """It ends torch_npu's queue, so it needs a process of its own."""
    result = in_new_process(
        """
x, wrong = torch.ones(3, device="npu:1"), torch.npu.current_stream(0).npu_stream
ops._runtime.npu._handle = lambda stream: wrong
try:
    ops.pows(x, 2.0).cpu()
except RuntimeError as error:
    print(error)
""",
        ASCEND_LAUNCH_BLOCKING=blocking,
    )
    assert "ascend::pows" in result.stdout, result.stderr
    assert "kernel pows gave error 107003" in result.stderr


def test_the_cards_core_limit_holds_on_every_stream():
    result = in_new_process("""
torch.npu.set_device(0)
torch.npu.set_device_limit(0, 2, 3)
x, stream = torch.ones(200, 900, device="npu"), torch.npu.Stream()
print(ops.pows(x, 2.0).sum().item())
with torch.npu.stream(stream):
    print(ops.pows(x, 2.0).sum().item())
""")
    assert result.stdout.split() == ["180000.0"] * 2, result.stderr


@pytest.mark.parametrize(
    ("chip", "supported"),
    [
        *(
            (chip, True)
            for chip in ("Ascend910B1", "Ascend910B2C", "Ascend910B4-1", "Ascend910_9362")
        ),
        *(
            (chip, False)
            for chip in ("Ascend910B", "Ascend910ProB", "Ascend310P3", "Ascend950PR_9599")
        ),
    ],
)
def test_only_a2_and_a3_are_accepted(monkeypatch, chip, supported):
    x, card = torch.full((3,), 3.0, device="npu"), torch.npu.get_device_properties(0)
    fields = {name: getattr(card, name) for name in dir(card) if not name.startswith("_")}
    renamed = type("Properties", (), fields | {"name": chip})
    monkeypatch.setattr(npu.torch_npu().npu, "get_device_properties", lambda index: renamed)
    monkeypatch.setattr(npu, "_chip", npu._chip.__wrapped__)
    if supported:
        assert ascend.pows(x, 2.0).tolist() == [9] * 3
    else:
        with pytest.raises(RuntimeError, match=f"npu:0 is an {chip}, .* for Atlas A2 and A3"):
            ascend.pows(x, 2.0)
