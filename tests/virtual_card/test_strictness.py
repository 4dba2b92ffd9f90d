"""The virtual card shows the mistakes that it is there to show."""

import ctypes

import pytest
import torch

from tests.attention.variants import dense_variant
from torch_ascend_ops import flex_attention
from torch_ascend_ops._runtime import npu
from torch_ascend_ops._runtime.launch import kernels

from .test_task_queue import ascend, in_new_process, pytestmark  # noqa: F401


def raw(tensor):
    """What the card's memory holds right now, with no wait."""
    data = bytearray(ctypes.string_at(tensor.data_ptr(), tensor.untyped_storage().nbytes()))
    return torch.frombuffer(data, dtype=tensor.dtype)


@pytest.mark.parametrize("square", [lambda x: ascend.pows(x, 2.0), lambda x: x * x])
@pytest.mark.parametrize("waits", [False, True])
def test_a_missing_wait_shows(square, waits):
    x, side = torch.full((5,), 2.0).npu(), torch.npu.Stream()
    x.add_(1)
    if waits:
        side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        assert square(x).tolist() == [9 if waits else 4] * 5


def test_work_runs_only_as_far_as_it_is_waited_for():
    x = torch.zeros(4).npu()
    x.add_(1)
    event = torch.npu.current_stream().record_event()
    x.add_(1)
    torch.npu.current_stream().npu_stream  # noqa: B018 (it drains the task queue)
    assert not event.query()
    assert raw(x).tolist() == [0] * 4
    event.synchronize()
    assert raw(x).tolist() == [1] * 4
    assert x.tolist() == [2] * 4


@pytest.mark.skipif(not hasattr(torch.library, "get_kernel"), reason="needs torch 2.9")
def test_a_block_that_is_handed_out_again_holds_junk():
    x = torch.ones(100).npu()
    address = x.data_ptr()
    del x
    x = torch.empty(100, device="npu")
    assert x.data_ptr() == address
    assert x.cpu().isnan().all()


def test_fractal_tensors_really_lie_in_tiles():
    values = torch.arange(20 * 40).view(20, 40).half()
    x = npu.in_fractal_format(values.npu())
    assert torch.equal(x.cpu(), values)
    assert torch.equal(raw(x).view(3, 32, 16)[1, :20], values[:, 16:32])


def test_tensors_from_two_cards_are_refused():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="npu:0") + torch.ones(2, device="npu:1")


def test_a_kernel_cannot_touch_another_cards_memory():
    x, y = torch.ones(3, device="npu:1"), torch.empty(3, device="npu:0")
    kernels["npu"].pows(
        dtype=0, rows=1, cols=3, x_pitch=3, x=x, y=y, exponent=2.0, exponent_on_device=None
    )
    with pytest.raises(RuntimeError, match=r"(?s)kernel Pows.*global"):
        torch.npu.synchronize(1)


def test_a_launch_over_the_core_limit_is_a_fault(monkeypatch):
    monkeypatch.setattr(npu, "_within_limits", lambda chip, stream: chip)
    stream = torch.npu.Stream()
    torch.npu.set_stream_limit(stream, 1, 2)
    try:
        with torch.npu.stream(stream), pytest.raises(RuntimeError, match="from 1 to 2"):
            ascend.pows(torch.ones(200, 900, device="npu"), 2.0).cpu()
    finally:
        torch.npu.reset_stream_limit(stream)


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("i >> 1", "AICPU"),
        ("i // 2", "in torch.int64 it runs on the AICPU"),
        ("(i > 0).cumsum(0)", "in torch.int64"),
        ("i.byte() & 1", "in torch.uint8"),
        ("x[i, i[:, None]]", "of one shape"),
        ("x[i, :, i]", "adjacent"),
        ("x.transpose(0, 1)[i]", "copies the whole"),
        ("x.transpose(0, 1)[i] = x[0, 0, 0]", "copies the whole"),
    ],
)
def test_the_package_alone_may_not_use_slow_ops(code, reason):
    names = {"x": torch.ones(20, 20, 20).npu(), "i": torch.arange(3).npu()}
    exec(compile(code, "/user/program.py", "exec"), names)
    with pytest.raises(RuntimeError, match=rf"refuses .* at new\.py:1: .*{reason}"):
        exec(compile(code, "/torch_ascend_ops/new.py", "exec"), names)


def test_a_mods_integers_stay_on_the_ai_cores(monkeypatch):
    monkeypatch.setattr("card_rules._FOR_MODS", set())
    qkv, labels = torch.randn(3, 2, 1, 20, 16).half(), torch.randint(-2, 2, (2, 20)) << 31

    def biased(labels):
        def mod(s, b, h, q, kv):
            hoisted = (q - kv) // 3 + (q - 9 >> 2) * (kv << 1 & 3) + ~kv % 3
            return s + (hoisted + (labels[b, q] < labels[b, kv])) / 4

        return mod

    expected, _ = dense_variant(*qkv.double(), biased(labels))
    actual = flex_attention(*qkv.npu(), biased(labels.npu()))
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=3e-3)


def test_a_vendor_kernel_that_it_lacks_says_so():
    x = torch.ones(2, 8, device="npu")
    with pytest.raises(NotImplementedError, match=r"virtual card lacks .*npu_rms_norm"):
        npu.torch_npu().npu_rms_norm(x, x[0])


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import ctypes; ctypes.CDLL('libascendcl.so').aclopCreateAttr()", "lacks aclopCreateAttr"),
        ("torch.ones(2, device='npu')[torch.tensor([5], device='npu')]", "out of bounds"),
    ],
)
def test_a_missing_call_or_an_unseen_fault_fails_the_process(code, message):
    result = in_new_process(code)
    assert result.returncode
    assert message in result.stderr
