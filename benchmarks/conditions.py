"""What a reader must know to trust a run: the machine, the versions, and what else was running."""

from __future__ import annotations

import os
import platform
import re
import shutil
import subprocess
import time
from datetime import datetime
from pathlib import Path

import numpy as np
import torch

import torch_ascend_ops
from torch_ascend_ops import _versions
from torch_ascend_ops._runtime import libraries, npu

_PEERS = "onnxruntime", "openvino"


def describe(device: str) -> dict[str, str | int]:
    return {
        **_device(device),
        "torch-ascend-ops": _versions.installed("torch-ascend-ops") or "not installed",
        "commit": _commit(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        **{name: found for name in _PEERS if (found := _versions.installed(name))},
        "Python": platform.python_version(),
        "date": datetime.now().astimezone().isoformat(timespec="seconds"),
    }


class LoadMeter:
    """Watches the processor time that other processes take, or the hypervisor, on Linux."""

    def __init__(self) -> None:
        self._last, self._busy, self._stretches = self._read(), 0, 0

    def warning(self) -> str | None:
        """Ends a stretch of the run, and says if any so far had a fifth of the machine taken."""
        (started, before), (now, after) = self._last, self._read()
        self._last = now, after
        self._stretches += 1
        # The counters tick a hundred times a second, so a short stretch needs some slack.
        self._busy += after - before > 0.05 + 0.2 * (os.cpu_count() or 1) * (now - started)
        if not self._busy:
            return None
        return f"the machine was busy with other work in {self._busy} of {self._stretches} cases"

    @staticmethod
    def _read() -> tuple[float, float]:
        """The time, and the seconds that others have used."""
        stat = Path("/proc/stat")
        if not stat.exists():
            return time.monotonic(), 0
        user, nice, system, _, _, _, _, steal = map(int, stat.read_text().split()[1:9])
        everyone = (user + nice + system + steal) / os.sysconf("SC_CLK_TCK")
        return time.monotonic(), everyone - sum(os.times()[:4])


def _device(device: str) -> dict[str, str | int]:
    if device == "sim":
        return {"device": "the host model; every figure is modelled, none measured"}
    if device == "cpu":
        backend = torch_ascend_ops.backend_for(torch.empty(0))
        if backend == "cpu":
            backend += f" ({libraries.loaded['cpu'].text('ascend_ops_cpu_isa')})"
        return {"device": _processor(), "backend": backend, "threads": torch.get_num_threads()}
    name = torch.get_device_module(device).get_device_name(device)
    if os.environ.get("VIRTUAL_CARD"):
        name = "the virtual card, whose times say nothing of a real one"
    return {
        "device": name,
        "host": _processor(),
        "launches": "drain the task queue" if npu.why_draining() else "join the task queue",
        "CANN": _versions.cann() or "unknown",
        "torch_npu": npu.torch_npu().__version__,
    }


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return name[1] if name else platform.machine()


def _commit() -> str:
    """With "-dirty" if the checkout has changed since."""
    root = Path(__file__).parents[1]
    if not (root / ".git").exists() or not shutil.which("git"):
        return "unknown"
    command = "git", "describe", "--always", "--dirty", "--exclude=*"
    found = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    return found.stdout.strip() or "unknown"
