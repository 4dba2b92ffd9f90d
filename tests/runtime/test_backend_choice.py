"""use_backend, backend_for and TORCH_ASCEND_OPS_BACKEND."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import torch_ascend_ops as ops
from torch_ascend_ops._runtime import backend as backend_module


@pytest.fixture(autouse=True)
def default(monkeypatch):
    monkeypatch.delenv("TORCH_ASCEND_OPS_BACKEND", raising=False)
    backend_module.default_backend.cache_clear()
    yield
    backend_module.default_backend.cache_clear()


def kernels(launches):
    return [launch.kernel for launch in launches]


def test_backend_for():
    x = torch.ones(2)
    assert [ops.backend_for(t) for t in (x, x.double(), x.to("meta"))] == [
        "cpu",
        *["reference"] * 2,
    ]
    with ops.use_backend("sim"):
        with pytest.raises(ZeroDivisionError), ops.use_backend("reference"):
            _ = 1 / (ops.backend_for(x) != "reference")
        assert ops.backend_for(x) == "sim"
    assert ops.backend_for(x) == "cpu"


@pytest.mark.parametrize("name", ["npu", "CPU", None])
def test_an_unknown_backend_is_refused(name):
    with pytest.raises(ValueError, match=f"must be one of .* got {name!r}"):
        ops.use_backend(name)


def test_the_variable_sets_the_default(monkeypatch):
    monkeypatch.setenv("TORCH_ASCEND_OPS_BACKEND", "gpu")
    with pytest.raises(ValueError, match=r"TORCH_ASCEND_OPS_BACKEND must be .* got 'gpu'"):
        ops.softmax_flashv2(torch.ones(2))
    monkeypatch.setenv("TORCH_ASCEND_OPS_BACKEND", "sim")
    with ops.sim.record() as launches:
        ops.softmax_flashv2(torch.ones(2))
    assert kernels(launches) == ["softmax_flashv2"]


def test_the_choice_is_local_to_its_thread():
    with ops.use_backend("sim"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(ops.backend_for, torch.ones(2)).result() == "cpu"


def loss(x):
    return ops.softmax_flashv2(x).sum.sum()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_backward_uses_its_forwards_backend(compiled):
    torch.compiler.reset()
    function = torch.compile(loss, fullgraph=True) if compiled else loss
    x = torch.randn(3, 5, requires_grad=True)
    with ops.sim.record() as launches:
        on_cpu = function(x)
        with ops.use_backend("sim"):
            on_cpu.backward()
            assert launches == []
            on_sim = function(x)
        on_sim.backward()
    assert kernels(launches) == ["softmax_flashv2", "softmax_flashv2_backward"]


def test_choosing_inside_compiled_code_is_an_error():
    def choosing(x):
        with ops.use_backend("reference"):
            return loss(x)

    with pytest.raises(RuntimeError, match="use_backend cannot be traced"):
        torch.compile(choosing, backend="eager")(torch.ones(2))


def test_the_tile_headers_are_installed():
    assert Path(ops.get_include(), "torch_ascend_ops/softmax.h").is_file()
