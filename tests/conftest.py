"""One set of tests for every backend.

A test that takes `backend` runs once on each, inside `use_backend`, and puts its tensors on
`device`. `@pytest.mark.backends("cpu", "sim")` narrows the choice. By default the backends are
those of CPU tensors, and npu if a card is present; `--device npu` or `--device cuda` tests that
device alone.
"""

import hypothesis
import pytest
import torch

import torch_ascend_ops
from torch_ascend_ops import _libraries, _npu
from torch_ascend_ops._attention_tiling import TileShape

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", help="test on this device alone: cpu, npu, npu:1, cuda, ...")


def targets(config):
    """(backend, device) pairs."""
    device = config.getoption("--device")
    on_cpu = [(name, "cpu") for name in ("reference", "cpu", "sim")]
    if device == "cpu":
        return on_cpu
    if device:
        return [("npu" if device.startswith("npu") else "reference", device)]
    return on_cpu + [("npu", "npu")] * bool(_npu.cards())


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        only = metafunc.definition.get_closest_marker("backends")
        chosen = [t for t in targets(metafunc.config) if only is None or t[0] in only.args]
        metafunc.parametrize("target", chosen, ids=[name for name, _ in chosen])


@pytest.fixture
def backend(target):
    name, device = target
    if device != "cpu":
        yield name
        return
    if reason := _libraries.why_missing(name):
        pytest.skip(reason)
    with torch_ascend_ops.use_backend(name):
        yield name


@pytest.fixture
def device(target, backend):
    return torch.device(target[1])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def small_tiles(monkeypatch):
    """Makes flash_attention cut tiny inputs into many ragged tiles."""

    def tile_shape(query, kv_len, groups, causal, split):
        return TileShape(3 * groups if split else 1000, 4, 6)

    monkeypatch.setattr(torch_ascend_ops._attention, "tile_shape", tile_shape)
