"""Finds the CANN toolkit and its compiler. The build loads this file too, without the package."""

from __future__ import annotations

import os
import platform
import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

OLDEST = (8, 5)  # The first with .asc files and <<<>>> launches in full.
_ARCH = "--npu-arch=dav-2201"  # Atlas A2 and A3.
_HOST_FLAGS = ("-std=c++17", "-O2", "-fPIC")


class Toolkit(NamedTuple):
    compiler: tuple[str, ...]
    version: str | None
    user_flags: tuple[str, ...]  # BISHENG_FLAGS. They come last, so that they override ours.
    kernel_flags: tuple[str, ...] = ("-x", "asc", _ARCH, *_HOST_FLAGS)
    host_flags: tuple[str, ...] = _HOST_FLAGS  # For a .cpp file without kernels.
    link_flags: tuple[str, ...] = (_ARCH, "-lstdc++")

    def shared_command(self, file: Path, flags: Sequence[str], result: Path) -> list[str]:
        """The command that turns one Ascend C file into a shared library."""
        own = (*self.kernel_flags, "-shared", *flags, str(file), *self.link_flags)
        return [*self.compiler, *own, *self.user_flags, "-o", str(result)]


def home() -> Path | None:
    return Path(path) if (path := os.environ.get("ASCEND_HOME_PATH")) else None


def find(cann: Path | None = None) -> Toolkit:
    """The toolkit at `cann`, or else at ASCEND_HOME_PATH, if it can compile our kernels."""
    cann = cann or home()
    if cann is None:
        raise RuntimeError("ASCEND_HOME_PATH is not set; source CANN's set_env.sh")
    version = version_of(cann)
    if version and release(version) < OLDEST:
        raise RuntimeError(
            f"ASCEND_HOME_PATH is {cann}, which is CANN {version}, but the kernels need 8.5 or "
            "newer. Upgrade it, or unset ASCEND_HOME_PATH to build without the npu backend."
        )
    folders = ("bin", f"{platform.machine()}-linux/ccec_compiler/bin", "compiler/ccec_compiler/bin")
    bisheng = shutil.which("bisheng", path=os.pathsep.join(str(cann / f) for f in folders))
    if bisheng is None:
        raise RuntimeError(
            f"ASCEND_HOME_PATH is {cann}, which holds no bisheng compiler. Install the CANN "
            "toolkit (8.5 or newer), or unset ASCEND_HOME_PATH to build without the npu backend."
        )
    try:
        user_flags = shlex.split(os.environ.get("BISHENG_FLAGS", ""))
    except ValueError as error:
        raise RuntimeError(f"BISHENG_FLAGS cannot be split into arguments: {error}") from None
    return Toolkit((bisheng,), version, tuple(user_flags))


def version_of(cann: Path) -> str | None:
    """Such as "8.3.RC1" or "9.0.0"; None if the installation does not say."""
    record = cann / f"{platform.machine()}-linux/ascend_toolkit_install.info"
    text = record.read_text(errors="replace") if record.is_file() else ""
    found = re.search(r"^version=(\d+\.\d+\S*)", text, re.MULTILINE)
    return found[1] if found else None


def release(version: str) -> tuple[int, ...]:
    """The first two numbers of a version."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
