"""One set of tests for every backend.

A test that takes `backend` runs once on each, inside `use_backend`, and puts its tensors on
`device`. `@pytest.mark.backends("cpu", "sim")` narrows the choice. By default the backends are
those of CPU tensors, and npu if a card is present; `--device npu` or `--device cuda` tests that
device alone.

Tests marked `kernels` also run on each narrower instruction set for which their family's kernels
differ. `--build aarch64` and `--build sanitized` run those tests alone, on another build of the
native libraries.
"""

import contextlib
import functools
import importlib.util
import os
import platform
from typing import NamedTuple

import hypothesis
import pytest
import torch

import torch_ascend_ops
from csrc import build
from torch_ascend_ops._runtime import libraries
from torch_ascend_ops._runtime import npu as npu_module

from .support.foreign import client as foreign

os.environ.setdefault("TORCH_ASCEND_OPS_CACHE", str(build.ROOT / "build/tests/jit"))

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


class Target(NamedTuple):
    backend: str
    device: str = "cpu"
    isa: str | None = None

    @property
    def name(self):
        return f"{self.backend}-{self.isa}" if self.isa else self.backend


def pytest_addoption(parser):
    parser.addoption("--device", help="test on this device alone: cpu, npu, npu:1, cuda, ...")
    parser.addoption("--build", choices=foreign.TOOLCHAINS, help="test this build of the kernels")


@functools.cache
def instruction_sets(machine, family, models_amx=False):
    """Those that can run here and change this family's kernels, narrowest first."""
    sets = build.instruction_sets(machine)
    names = list(sets)
    if machine == platform.machine():
        if libraries.why_missing("cpu"):
            return []
        best = libraries.loaded["cpu"].text("ascend_ops_cpu_isa")
        names = names[: names.index("amx" if models_amx and best == "avx512_bf16" else best) + 1]
    return [name for name in names if {"*", family} & {*sets[name].families}]


def targets(config, family, tests_kernels):
    if toolchain := foreign.TOOLCHAINS.get(config.getoption("--build")):
        sets = instruction_sets(toolchain.machine, family, toolchain.models_amx)
        return [*(Target("cpu", isa=isa) for isa in sets), Target("sim")]
    device = config.getoption("--device")
    if device not in (None, "cpu"):
        return [Target("npu" if device.startswith("npu") else "reference", device)]
    capped = instruction_sets(platform.machine(), family)[:-1] if tests_kernels else []
    return [
        *map(Target, ("reference", "cpu", "sim")),
        *(Target("cpu", isa=isa) for isa in capped),
        *[Target("npu", "npu")] * bool(device is None and npu_module.cards()),
    ]


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        only, kernels = map(metafunc.definition.get_closest_marker, ("backends", "kernels"))
        offered = targets(metafunc.config, metafunc.definition.path.parent.name, kernels)
        chosen = [target for target in offered if not only or target.backend in only.args]
        metafunc.parametrize("target", chosen, ids=[target.name for target in chosen])


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow_path"):
            item.add_marker(pytest.mark.filterwarnings("ignore::torch_ascend_ops.SlowPathWarning"))
    if config.getoption("--device") not in (None, "cpu"):
        items[:] = [item for item in items if "target" in item.fixturenames]
    if config.getoption("--build"):
        items[:] = [
            item
            for item in items
            if item.get_closest_marker("kernels") and "target" in item.fixturenames
        ]


@pytest.fixture
def backend(target, request, monkeypatch):
    if target.device != "cpu":
        yield target.backend
        return
    if reason := libraries.why_missing(target.backend):
        pytest.skip(reason)
    if toolchain := request.config.getoption("--build"):
        foreign.redirect(monkeypatch, toolchain, target.backend, target.isa)
    with (
        torch_ascend_ops.use_backend(target.backend),
        capped_at(target.isa) if target.isa and not toolchain else contextlib.nullcontext(),
    ):
        yield target.backend


@contextlib.contextmanager
def capped_at(isa):
    library = libraries.loaded["cpu"]
    usual = library.text("ascend_ops_cpu_isa")
    library.ascend_ops_cpu_cap_isa(isa.encode())
    assert library.text("ascend_ops_cpu_isa") == isa
    yield
    library.ascend_ops_cpu_cap_isa(usual.encode())


@pytest.fixture
def device(target, backend):
    return torch.device(target.device)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def within_what_torch_npu_supports():
    with pytest.MonkeyPatch.context() as patch:
        # Under torch_npu, Inductor needs triton-ascend even for CPU tensors. AOTAutograd does not.
        if importlib.util.find_spec("torch_npu") and not importlib.util.find_spec("triton"):
            patch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
        if npu_module.cards():  # opcheck's test of the autograd registration refuses NPU tensors.
            checks = "test_schema", "test_faketensor", "test_aot_dispatch_dynamic"
            opcheck = functools.partial(torch.library.opcheck, test_utils=checks)
            patch.setattr(torch.library, "opcheck", opcheck)
        yield
