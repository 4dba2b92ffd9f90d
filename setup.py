"""Builds the native libraries. Metadata is in pyproject.toml, compiler flags in csrc/build.py."""

import json
import os
import shutil
import sys
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

sys.path.insert(0, str(Path(__file__).resolve().parent))

from csrc import build as native
from csrc.build_npu import npu_library

# The tile functions, and the host model's Ascend C, for users' own kernels.
HEADERS = {"include": native.KERNELS / "include", "model": native.CSRC / "sim/include"}


def plan() -> tuple[list[native.Library], dict[str, str]]:
    """The libraries that this machine can build, and why it cannot build the others."""
    libraries, missing = [], {}
    if compiler := native.host_compiler():
        libraries += [native.cpu_library(compiler), native.sim_library(compiler)]
    else:
        missing["cpu"] = missing["sim"] = (
            "no C++ compiler was found at install time; install g++ or set CXX, then reinstall"
        )
    if cann := os.environ.get("ASCEND_HOME_PATH"):
        libraries.append(npu_library(Path(cann)))
    else:
        missing["npu"] = (
            "ASCEND_HOME_PATH was not set at install time; source CANN's set_env.sh, then reinstall"
        )
    return libraries, missing


class BuildNative(build_ext):
    def run(self) -> None:
        in_place = self.inplace or self.editable_mode
        package = (
            native.ROOT / "python/ops" if in_place else Path(self.build_lib, "torch_ascend_ops")
        )
        folder = package / "_lib"
        folder.mkdir(parents=True, exist_ok=True)
        try:
            libraries, missing = plan()
            for library in libraries:
                native.build(library, native.ROOT / "build/native", folder)
        except native.BuildError as error:
            raise CompileError(str(error)) from None
        wanted = {each.filename for library in libraries for each in (library, *library.needs)}
        for path in folder.glob("*.so"):
            if path.name not in wanted:
                path.unlink()
        for name, headers in HEADERS.items():
            shutil.rmtree(folder / name, ignore_errors=True)
            shutil.copytree(headers, folder / name)
        (folder / "missing.json").write_text(json.dumps(missing))
        for name, reason in missing.items():
            print(f"torch-ascend-ops: the {name} backend is not built: {reason}", file=sys.stderr)
        if "cpu" in missing:
            print("torch-ascend-ops: CPU tensors will use the pure-torch fallback", file=sys.stderr)


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class AnyPythonWheel(bdist_wheel):
    """The libraries use no Python API, so one wheel serves every Python on a platform."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    packages=["torch_ascend_ops", *(f"torch_ascend_ops.{p}" for p in find_packages("python/ops"))],
    distclass=PlatformDistribution,
    cmdclass={"build_ext": BuildNative, "bdist_wheel": AnyPythonWheel},
)
