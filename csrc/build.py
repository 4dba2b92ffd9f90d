"""Compiles the native libraries, in parallel and incrementally. It needs only the standard library.

setup.py calls it, and so do the tests that compile kernels of their own.
"""

from __future__ import annotations

import filecmp
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from . import interface

ROOT = Path(__file__).resolve().parent.parent
CSRC = ROOT / "csrc"
KERNELS = ROOT / "ascend_kernels"
GENERATED = ROOT / "build/generated"

# Results are specified as separately rounded steps, so only explicit calls may fuse them.
HOST_FLAGS = ("-std=c++17", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-Wall")
KERNEL_INCLUDES = (f"-I{CSRC}", f"-I{KERNELS}", f"-I{KERNELS / 'include'}")
SIM_FLAGS = (*HOST_FLAGS, "-O2", "-pthread", *KERNEL_INCLUDES, f"-I{CSRC / 'sim' / 'include'}")

_AVX2 = ("-DASCEND_OPS_AVX2", "-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-DASCEND_OPS_AVX512", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
_NEON = ("-DASCEND_OPS_NEON",)


@dataclass(frozen=True)
class InstructionSet:
    """The files in cpu/kernels are compiled once for each set that has flags."""

    flags: tuple[str, ...] | None  # None if the kernels choose its instructions at run time.
    families: tuple[str, ...] = ("*",)  # The kernels' folders that differ from the set before.


# Narrowest first: the linker keeps the first copy of an inline function that objects share.
_WIDER_SETS = {
    "x86_64": {
        "avx2": InstructionSet(_AVX2),
        "avx512": InstructionSet(_AVX512),
        "avx512_vnni": InstructionSet(
            (*_AVX512, "-DASCEND_OPS_VNNI", "-mavx512vnni", "-mavx512vbmi"), ("sparse",)
        ),
        "avx512_bf16": InstructionSet(None, ("attention",)),
        "amx": InstructionSet(None, ("attention", "sparse")),
    },
    "aarch64": {
        "neon": InstructionSet(_NEON),
        "neon_dotprod": InstructionSet(
            (*_NEON, "-DASCEND_OPS_DOTPROD", "-march=armv8.2-a+dotprod"), ("sparse",)
        ),
        "neon_bf16": InstructionSet(None, ("attention",)),
    },
}


def instruction_sets(machine: str) -> dict[str, InstructionSet]:
    return {"portable": InstructionSet(()), **_WIDER_SETS.get(machine, {})}


class BuildError(Exception):
    """A compiler or linker failed."""


@dataclass(frozen=True)
class Unit:
    """One run of the compiler. `variant` tells apart the objects made from one source."""

    source: Path
    flags: tuple[str, ...]
    variant: str = ""


@dataclass(frozen=True)
class Library:
    name: str
    compiler: tuple[str, ...]
    units: tuple[Unit, ...]
    link_flags: tuple[str, ...] = ()
    needs: tuple[Library, ...] = ()  # They are built with it, and found beside it.

    @property
    def filename(self) -> str:
        return f"libascend_ops_{self.name}.so"


def host_compiler() -> tuple[str, ...] | None:
    """The command in CXX, or c++; None if there is no such program."""
    command = tuple(shlex.split(os.environ.get("CXX") or "c++"))
    return command if shutil.which(command[0]) else None


def cpu_library(compiler: tuple[str, ...], machine: str = platform.machine()) -> Library:
    flags = (*HOST_FLAGS, "-O3", "-fno-math-errno", f"-I{CSRC}")
    units = [Unit(path, flags) for path in (*api_sources(), *_find(CSRC / "cpu", "*.cpp"))]
    for name, each in instruction_sets(machine).items():
        if each.flags is not None:
            isa_flags = (*flags, *each.flags, f"-DASCEND_OPS_ISA={name}")
            for family in each.families:
                kernels = _find(CSRC / "cpu/kernels", f"{family}/*.cpp")
                units += [Unit(path, isa_flags, name) for path in kernels]
    return Library("cpu", compiler, tuple(units), ("-pthread",))


def model_library(compiler: tuple[str, ...]) -> Library:
    """The host model and its ACL stand-in, which our kernels and users' share."""
    flags = (*SIM_FLAGS, "-fvisibility=default", "-fno-semantic-interposition")
    units = tuple(Unit(path, flags) for path in _find(CSRC / "sim", "**/*.cpp"))
    link_flags = ("-pthread", "-ldl", "-Wl,-Bsymbolic", "-Wl,-soname,libascend_ops_model.so")
    return Library("model", compiler, units, link_flags)


def sim_library(compiler: tuple[str, ...]) -> Library:
    sources = (*api_sources(), *kernel_sources())
    units = tuple(Unit(path, (*SIM_FLAGS, "-x", "c++")) for path in sources)
    return Library("sim", compiler, units, ("-Wl,-rpath,$ORIGIN",), (model_library(compiler),))


def api_sources(generated: Path = GENERATED) -> list[Path]:
    """What every library holds: the error report, and the interface's description of itself."""
    described, text = generated / "interface.cpp", interface.source()
    if not described.exists() or described.read_text() != text:
        described.parent.mkdir(parents=True, exist_ok=True)
        described.write_text(text)
    return [CSRC / "api/error.cpp", described]


def kernel_sources() -> list[Path]:
    return _find(KERNELS, "**/*.asc")


def build(library: Library, objects: Path, destination: Path) -> Path:
    """Brings the library in the folder `destination` up to date and returns its path."""
    needed = [build(each, objects, destination) for each in library.needs]
    objects = objects.resolve() / library.name
    objects.mkdir(parents=True, exist_ok=True)
    destination.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS", os.cpu_count() or 1))) as pool:
        compiled = list(pool.map(lambda unit: _compile(library, unit, objects), library.units))
    linked = objects / library.filename
    command = [*library.compiler, "-shared", *map(str, compiled + needed), *library.link_flags]
    _make(
        linked, [*command, *_user_flags("LDFLAGS", library), "-o", str(linked)], compiled + needed
    )
    target = destination / library.filename
    if not (target.exists() and filecmp.cmp(linked, target)):
        target.unlink(missing_ok=True)  # A running process may have the old file mapped.
        shutil.copy2(linked, target)
    return target


def _find(folder: Path, pattern: str) -> list[Path]:
    return sorted(folder.glob(pattern))


def _user_flags(variable: str, library: Library) -> list[str]:
    """CXXFLAGS and LDFLAGS are meant for the host compiler, not for bisheng."""
    return [] if library.name == "npu" else shlex.split(os.environ.get(variable, ""))


def _compile(library: Library, unit: Unit, objects: Path) -> Path:
    source = unit.source.relative_to(os.path.commonpath([unit.source, ROOT]))
    target = objects / unit.variant / f"{source}.o"
    target.parent.mkdir(parents=True, exist_ok=True)
    rule = target.with_suffix(".d")
    command = [*library.compiler, *unit.flags, *_user_flags("CXXFLAGS", library)]
    if library.name == "npu":  # bisheng documents no dependency output for .asc files.
        inputs = _find(CSRC / "api", "*.h") + _find(KERNELS, "**/*.h")
    else:
        command += ["-MMD", "-MF", str(rule), "-MT", "object"]
        words = shlex.split(rule.read_text().replace("\\\n", " ")) if rule.exists() else []
        inputs = [Path(word) for word in words[1:]]
    _make(target, [*command, "-c", str(unit.source), "-o", str(target)], [unit.source, *inputs])
    return target


def _make(target: Path, command: list[str], inputs: Sequence[Path]) -> None:
    """Runs `command`, unless that very command made `target` after its inputs last changed."""
    stamp = target.with_suffix(".command")
    line = shlex.join(command)
    if target.exists() and stamp.exists() and stamp.read_text() == line:
        made = target.stat().st_mtime_ns
        if all(path.exists() and path.stat().st_mtime_ns <= made for path in inputs):
            return
    stamp.unlink(missing_ok=True)
    print(f"building {target.parent.name}/{target.name}", flush=True)
    if subprocess.run(command, check=False).returncode != 0:
        raise BuildError(f"this command failed: {line}")
    stamp.write_text(line)
