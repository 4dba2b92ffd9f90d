"""The npu library: the kernels, compiled by the CANN toolkit's bisheng."""

from __future__ import annotations

import runpy
from pathlib import Path

from .build import (
    CSRC,
    KERNEL_INCLUDES,
    ROOT,
    BuildError,
    Library,
    Unit,
    api_sources,
    kernel_sources,
)


def npu_library(cann: Path) -> Library:
    """The kernels for the CANN toolkit installed at `cann`."""
    find = runpy.run_path(str(ROOT / "python/ops/_runtime/toolkit.py"))["find"]
    try:
        toolkit = find(cann)
    except RuntimeError as error:
        raise BuildError(str(error)) from None
    host_sources = (*api_sources(), CSRC / "npu/task_queue.cpp")
    units = (
        *(Unit(path, (*toolkit.host_flags, f"-I{CSRC}")) for path in host_sources),
        *(Unit(path, (*toolkit.kernel_flags, *KERNEL_INCLUDES)) for path in kernel_sources()),
    )
    return Library("npu", toolkit.compiler, units, toolkit.link_flags)
