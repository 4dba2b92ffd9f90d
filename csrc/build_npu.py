"""The npu library: the kernels, compiled by the CANN toolkit's bisheng."""

from __future__ import annotations

import os
import platform
import shutil
from pathlib import Path

from .build import KERNEL_INCLUDES, BuildError, Library, Unit, api_sources, kernel_sources

NPU_ARCH = "dav-2201"  # Atlas A2 and A3.


def npu_library(cann: Path) -> Library:
    """The kernels for the CANN toolkit installed at `cann`."""
    folders = ("bin", f"{platform.machine()}-linux/ccec_compiler/bin", "compiler/ccec_compiler/bin")
    bisheng = shutil.which("bisheng", path=os.pathsep.join(str(cann / f) for f in folders))
    if bisheng is None:
        raise BuildError(
            f"ASCEND_HOME_PATH is {cann}, which holds no bisheng compiler. Install the CANN "
            "toolkit (8.5 or newer), or unset ASCEND_HOME_PATH to build without the npu backend."
        )
    arch = f"--npu-arch={NPU_ARCH}"
    flags = ("-x", "asc", arch, "-std=c++17", "-O2", "-fPIC", *KERNEL_INCLUDES)
    units = tuple(Unit(path, flags) for path in (*api_sources(), *kernel_sources()))
    return Library("npu", (bisheng,), units, (arch,))
