"""The npu library: the kernels, compiled by the CANN toolkit's bisheng."""

from __future__ import annotations

import runpy
from pathlib import Path
from typing import Any

from .build import (
    CSRC,
    GENERATED,
    KERNEL_INCLUDES,
    ROOT,
    BuildError,
    Library,
    Unit,
    api_sources,
    kernel_sources,
)

# Our kernels state every barrier themselves, and the compiler's would double them. A kernel with
# everything inlined can outgrow the 16 bits of a short jump.
_KERNEL_FLAGS = ("--cce-auto-sync=off", "-mllvm", "-cce-aicore-jump-expand=true")


def find_toolkit(cann: Path | None = None) -> Any:
    """The package's own Toolkit, from its file alone: importing the package would need torch."""
    try:
        return runpy.run_path(str(ROOT / "python/ops/_runtime/toolkit.py"))["find"](cann)
    except RuntimeError as error:
        raise BuildError(str(error)) from None


def npu_library(cann: Path | None = None, generated: Path = GENERATED) -> Library:
    """The kernels for the CANN toolkit installed at `cann`, or else at ASCEND_HOME_PATH."""
    toolkit = find_toolkit(cann)
    host_flags = (*toolkit.host_flags, f"-I{CSRC}", *toolkit.user_flags)
    kernel_flags = (*toolkit.kernel_flags, *_KERNEL_FLAGS, *KERNEL_INCLUDES, *toolkit.user_flags)
    units = (
        *(
            Unit(path, host_flags)
            for path in (*api_sources(generated), CSRC / "npu/task_queue.cpp")
        ),
        *(Unit(path, kernel_flags) for path in kernel_sources()),
    )
    return Library("npu", toolkit.compiler, units, (*toolkit.link_flags, *toolkit.user_flags))
