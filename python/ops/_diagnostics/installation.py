"""What is installed, for a bug report."""

from __future__ import annotations

import os
import platform
from importlib import metadata

import torch

from .._runtime import libraries, npu


def describe() -> str:
    rows = {
        "torch-ascend-ops": _version("torch-ascend-ops"),
        "torch": torch.__version__,
        "torch_npu": _version("torch_npu"),
        "CANN": os.path.realpath(cann) if (cann := os.environ.get("ASCEND_HOME_PATH")) else "none",
        "Python": f"{platform.python_version()} on {platform.platform()}",
        **{f"backend {name}": _state(name) for name in ("reference", "cpu", "sim", "npu")},
        **{f"npu:{i}": npu.torch_npu().npu.get_device_properties(i).name for i in npu.cards()},
    }
    return "\n".join(f"{name:<19}{value}" for name, value in rows.items())


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def _state(backend: str) -> str:
    if reason := libraries.why_missing(backend):
        return f"missing: {reason}"
    if backend != "cpu":
        return "built"
    try:
        library = libraries.loaded["cpu"]
    except RuntimeError as error:
        return f"unusable: {error}"
    if not library.ascend_ops_cpu_isa():
        return f"unusable: {library.text('ascend_ops_last_error')}"
    return f"built, using {library.text('ascend_ops_cpu_isa')} on {torch.get_num_threads()} threads"
