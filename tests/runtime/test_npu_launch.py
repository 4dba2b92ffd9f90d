"""The NPU launch logic, with a stand-in for torch_npu and the sim library in the npu one's place.

This shows what is called, and in which order. It cannot show that a card agrees.
"""

import contextlib
import struct
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.softmax.oracle import assert_step, make_state
from torch_ascend_ops import sim
from torch_ascend_ops._runtime import launch as launch_module
from torch_ascend_ops._runtime import libraries
from torch_ascend_ops._runtime import npu as npu_module

ascend = torch.ops.ascend
ND, FRACTAL_NZ = 2, 29


class StandIn:
    """torch_npu's few calls, as its source has them, and the library that they lead to."""

    def __init__(self):
        self.chip, self.current, self.streams = "Ascend910B3", 0, {0: 0x100, 1: 0x200}
        self.queues = {0: [], 1: []}  # Torch ops that the host has not yet submitted.
        self.formats, self.launches, self.tensors = {}, [], []
        self.library = libraries.loaded["sim"]
        self.npu = SimpleNamespace(device=self.on_card, get_device_properties=self.properties)
        self._C = SimpleNamespace(_npu_getCurrentRawStream=self.raw_stream)

    @contextlib.contextmanager
    def on_card(self, index):
        previous, self.current = self.current, index
        try:
            yield
        finally:
            self.current = previous

    def properties(self, index):
        return SimpleNamespace(
            name=self.chip, vector_core_num=40, cube_core_num=20, L2_cache_size=192 << 20
        )

    def raw_stream(self, index):
        queue = self.queues[self.current]  # The current card's, whichever stream is asked for.
        while queue:
            queue.pop(0)()
        return self.streams[index]

    def get_npu_format(self, tensor):
        return FRACTAL_NZ if tensor.data_ptr() in self.formats else ND

    def npu_format_cast(self, tensor, target):
        assert target == ND
        return self.formats[tensor.data_ptr()].clone()

    def in_fractal_format(self, values):
        scrambled = values.flip(0)
        self.formats[scrambled.data_ptr()] = values
        return scrambled

    def __getattr__(self, name):
        return getattr(self.library, name)

    def run(self, entry, args, device):
        cores, cube_cores, _, _, stream, workspace = struct.unpack("qqqqqP", device)
        self.launches.append((self.current, stream, cores, cube_cores))
        with sim._launching(self.library, self.tensors, workspace=bool(workspace)):
            self.library.run(entry, args, device)


@pytest.fixture
def npu(monkeypatch):
    """CPU tensors pass for tensors on npu:1, while npu:0 is current."""
    stand_in = StandIn()

    def tell_the_model(entry, args, tensors):
        stand_in.tensors = [tensor for tensor in tensors if tensor is not None]
        npu_module.launch(entry, args, tensors)

    monkeypatch.setitem(launch_module.LAUNCHERS, "npu", tell_the_model)
    monkeypatch.setitem(launch_module.kernels, "npu", None)
    del launch_module.kernels["npu"]
    monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: 1)
    monkeypatch.setitem(sys.modules, "torch_npu", stand_in)
    monkeypatch.setitem(libraries.loaded, "npu", stand_in)
    npu_module._chip.cache_clear()
    yield stand_in
    npu_module._chip.cache_clear()


def on_npu(op, *args, **options):
    """Runs the kernel that is registered for NPU tensors."""
    keys = torch.DispatchKeySet(torch.DispatchKey.PrivateUse1)
    return op.default.redispatch(keys, *args, **options)


def test_each_launch_takes_the_tensors_card_and_its_current_stream(npu):
    x = torch.randn(400, 700)
    with sim.record(cube_cores=20) as recorded:
        assert_step(on_npu(ascend.softmax_flashv2, x), x)
    npu.streams[1] = 0x300
    on_npu(ascend.softmax_flashv2, x[:1])
    assert npu.launches == [(1, 0x200, 40, 20), (1, 0x300, 40, 20)]
    assert recorded[0].cores == 40
    assert npu.current == 0


def test_queued_torch_ops_are_submitted_first(npu):
    x, values = torch.zeros(4, 9), torch.randn(4, 9)
    npu.queues[1].append(lambda: x.copy_(values))
    assert_step(on_npu(ascend.softmax_flashv2, x), values)


def test_fractal_tensors_are_converted(npu):
    values = torch.randn(4, 9)
    assert_step(on_npu(ascend.softmax_flashv2, npu.in_fractal_format(values)), values)

    before = values, *make_state((4,), "plain", values.dtype, "cpu")
    tensors = npu.in_fractal_format(values), before[1].clone(), before[2].clone()
    assert_step((*tensors, on_npu(ascend.softmax_flashv2_, *tensors)), *before)


def test_a_failed_launch_raises_and_restores_the_card(npu, monkeypatch):
    launching = sim._launching  # With no memory made known to it, the model fails the kernel.
    monkeypatch.setattr(
        sim, "_launching", lambda library, _, **flag: launching(library, [], **flag)
    )
    with pytest.raises(RuntimeError, match="backend: kernel softmax_flashv2 gave error"):
        on_npu(ascend.softmax_flashv2, torch.ones(2, 3))
    assert npu.current == 0


def test_a_null_stream_is_refused(npu):
    npu.streams[1] = 0
    with pytest.raises(RuntimeError, match="no current stream for npu:1"):
        on_npu(ascend.softmax_flashv2, torch.ones(2, 3))
    assert not npu.launches


@pytest.mark.parametrize("chip", ["Ascend910B", "Ascend910ProB", "Ascend310P3", "Ascend950PR_9599"])
def test_other_chips_are_refused(npu, chip):
    npu.chip = chip
    with pytest.raises(RuntimeError, match=f"npu:1 is an {chip}, .* built for Atlas A2 and A3"):
        on_npu(ascend.softmax_flashv2, torch.ones(2, 3))
    assert not npu.launches


@pytest.mark.parametrize("chip", ["Ascend910B1", "Ascend910B2C", "Ascend910B4-1", "Ascend910_9362"])
def test_a2_and_a3_are_accepted(npu, chip):
    npu.chip = chip
    assert on_npu(ascend.softmax_flashv2, torch.ones(2, 3))[1].tolist() == [[3], [3]]


def test_a_missing_or_broken_library_says_what_to_do(npu, monkeypatch, tmp_path):
    monkeypatch.delitem(libraries.loaded, "npu")
    monkeypatch.setattr(libraries, "_FOLDER", tmp_path)
    (tmp_path / "missing.json").write_text('{"npu": "set ASCEND_HOME_PATH"}')
    with pytest.raises(RuntimeError, match=r"npu backend .* is not built: set ASCEND_HOME_PATH"):
        on_npu(ascend.softmax_flashv2, torch.ones(2, 3))
    (tmp_path / "libascend_ops_npu.so").write_text("not a library")
    with pytest.raises(RuntimeError, match=r"does not load .* source CANN's set_env\.sh"):
        on_npu(ascend.softmax_flashv2, torch.ones(2, 3))


def test_importing_loads_no_library():
    code = "import torch_ascend_ops as ops; print(dict(ops._runtime.libraries.loaded))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "{}"
