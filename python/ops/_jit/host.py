"""Builds Ascend C against the host model.

The cache goes by the preprocessed text, so it sees every included file, and a header that newly
hides another, with no bookkeeping. A hit costs one run of the preprocessor.
"""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from . import cache, lacking
from .source import LIBRARIES, CompileError, Source, compile_with
from .translate import kernel_names, translate

MODEL = LIBRARIES / "libascend_ops_model.so"
HEADERS = LIBRARIES / "model"

# A kernel's own code takes little of a launch's time, so it is not worth optimising.
_FLAGS = ("-std=c++17", "-O0", "-fPIC", "-pthread", "-ffp-contract=off", "-w")
# For csrc/sim/launch/instrumentation.cpp and source_lines.cpp. The sanitizer's runtime is not used.
_WATCHED = ("-fsanitize=thread", "-fsanitize-coverage=trace-pc", "-gdwarf-4", "-g1")
# What a kernel does not need, such as a sample's main and its libraries, is left out.
_TRIMMED = ("-fvisibility=hidden", "-ffunction-sections", "-fdata-sections")
_LINK = (
    *("-pthread", "-Wl,--gc-sections", "-Wl,--no-undefined", str(MODEL)),
    *("-Xlinker", f"-rpath={LIBRARIES}"),
    *("-Xlinker", f"--version-script={HEADERS / 'jit/exports.map'}"),
)


def preprocess(source: Source, epilogue: str) -> str:
    """The user's file and then `epilogue`."""
    command = [*_compiler(), *_FLAGS, *_user_flags("CXXFLAGS"), "-E", "-DASCEND_SIM_TRANSLATED"]
    command += ["-D__NPU_ARCH__=2201", *source.flags, f"-I{HEADERS}"]
    # The version is for the cache, which cannot see through a wrapper such as ccache.
    version = "static const char* const ascend_ops_compiler = __VERSION__;"
    text = f"{source.directive}\n{version}\n{epilogue}"
    return _compile([*command, "-x", "c++", "-"], source, text)


def build(
    source: Source, text: str, name: str, link_flags: Sequence[str], kernels: Sequence[str] = ()
) -> Path:
    """A file called `name`, linked from the preprocessed `text`, which must define `kernels`."""
    compiler = _compiler()
    flags = [*_FLAGS, *_WATCHED, *_TRIMMED, *_user_flags("CXXFLAGS"), "-x", "c++-cpp-output", "-c"]
    link = [*_LINK, *link_flags, *_user_flags("LDFLAGS")]

    def make(result: Path) -> None:
        _check_defined(source, text, kernels)
        code = result.with_name("kernel.o")
        _compile([*compiler, *flags, "-", "-o", code], source, translate(text))
        _compile([*compiler, code, *link, "-o", result], source)

    translation = Path(translate.__code__.co_filename).read_bytes()
    return cache.built(name, (text, flags, link, cache.identity(compiler), translation), make)


def _compile(command: Sequence[str | Path], source: Source, text: str = "") -> str:
    try:
        return compile_with(command, source, text)
    except CompileError as error:
        raise CompileError(f"{error}\n{lacking.explain(str(error))}".rstrip()) from None


def _check_defined(source: Source, text: str, kernels: Sequence[str]) -> None:
    defined = kernel_names(text) if kernels else []
    for name in kernels:
        if name not in defined:
            raise CompileError(
                f"{source.path} defines no __global__ function called {name}; "
                f"it has {', '.join(defined) or 'none'}"
            )


def _compiler() -> list[str]:
    if not MODEL.exists():
        raise RuntimeError("the host model is not built; install g++, then reinstall the package")
    command = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(command[0]):
        raise RuntimeError(f"there is no C++ compiler called {command[0]}; install g++ or set CXX")
    return command


def _user_flags(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))
