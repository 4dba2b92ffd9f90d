"""Compiles every kernel with bisheng, and prints a report in Markdown. See docs/atlas.md.

    python3 -m csrc.check_bisheng

It needs the CANN toolkit and binutils, but neither a card nor torch, and it leaves the checkout as
it is. The exit status is 1 if any step failed.
"""

from __future__ import annotations

import os
import platform
import re
import runpy
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .build import CSRC, KERNELS, ROOT, BuildError, Library
from .build_npu import find_toolkit, npu_library

_EXAMPLE = ROOT / "examples/masked_softmax.asc"
_EXAMPLE_KERNEL, _EXAMPLE_ARGUMENT_BYTES = "MaskedSoftmax<128>", [8] * 5
_MESSAGE_LINES = 60  # For each failed step, so that the report fits a bug tracker's form.
_ELF_MAGIC = b"\x7fELF"
_FUNCTION = re.compile(r"^ *\d+: \w+ +(\w+) FUNC +\w+ +\w+ +\d+ (.+)$", re.MULTILINE)


class Step(NamedTuple):
    name: str
    command: Sequence[str]
    failed: bool
    message: str
    seconds: float
    code_bytes: dict[str, int]


def device_code_bytes(file: Path) -> dict[str, int]:
    """The size of each function in the ELF images that bisheng embeds in a host object.

    The section that holds them differs between releases of CANN, so this goes by their first bytes.
    """
    data, sizes = file.read_bytes(), dict[str, int]()
    for image in re.finditer(_ELF_MAGIC, data):
        if image.start() > 0:
            file.with_suffix(".device").write_bytes(data[image.start() :])
            symbols = _run(["readelf", "-sWC", str(file.with_suffix(".device"))]).stdout
            sizes |= {name: int(size, 0) for size, name in _FUNCTION.findall(symbols)}
    return sizes


def _run(command: Sequence[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", check=False
    )


def _step(name: str, command: Sequence[str], with_kernels: Path | None = None) -> Step:
    start = time.monotonic()
    done = _run(command)
    seconds, failed = time.monotonic() - start, done.returncode != 0
    sizes = device_code_bytes(with_kernels) if with_kernels and not failed else {}
    return Step(name, command, failed, done.stdout or f"status {done.returncode}", seconds, sizes)


def _backend_steps(library: Library, scratch: Path) -> Iterator[Step]:
    """The commands of an installation. Whatever compiles is linked, even if a file failed."""
    objects = []
    for number, unit in enumerate(library.units):
        target = scratch / f"{number}.o"
        name = unit.source.relative_to(scratch if scratch in unit.source.parents else ROOT)
        command = [*library.compiler, *unit.flags, "-c", str(unit.source), "-o", str(target)]
        yield (step := _step(str(name), command, target))
        objects += [str(target)] * (not step.failed)
    linked = str(scratch / library.filename)
    command = [*library.compiler, "-shared", *objects, *library.link_flags, "-o", linked]
    yield (step := _step(library.filename, command))
    if not step.failed:
        # Loading the library would need a driver. This only resolves its symbols.
        step = _step("its symbols", ["ldd", "-r", linked])
        lines = step.message.splitlines()
        missing = [line for line in lines if "undefined symbol" in line and linked in line]
        yield step._replace(
            failed=step.failed or bool(missing), message="\n".join(missing or lines)
        )


def _users_kernel_step(toolkit: Any, scratch: Path) -> Step:
    """The command of jit.load."""
    entry_source = runpy.run_path(str(ROOT / "python/ops/_jit/card_entry.py"))["entry_source"]
    file, result = scratch / "kernel.asc", scratch / "kernel.so"
    directive, headers = f'#include "{_EXAMPLE}"', CSRC / "sim/include"
    file.write_text(entry_source(directive, _EXAMPLE_KERNEL, _EXAMPLE_ARGUMENT_BYTES, headers))
    command = toolkit.shared_command(file, [f"-I{KERNELS / 'include'}"], result)
    return _step(f"{_EXAMPLE.relative_to(ROOT)}, as in jit.load", command, result)


def _steps(toolkit: Any, scratch: Path) -> Iterator[Step]:
    yield from _backend_steps(npu_library(generated=scratch), scratch)
    yield _users_kernel_step(toolkit, scratch)


def _print_details(steps: Sequence[Step]) -> None:
    if sizes := {name: size for step in steps for name, size in step.code_bytes.items()}:
        print("\n| Device function | Code, KB |\n|---|---:|")
        for name, size in sizes.items():
            print(f"| `{name}` | {size / 1024:.1f} |")
    else:
        print("\nNo device code was found in the compiler's output.")
    for step in steps:
        if step.failed:
            lines = step.message.splitlines()
            if (more := len(lines) - _MESSAGE_LINES) > 0:
                lines[_MESSAGE_LINES:] = [f"... and {more} more lines"]
            print(
                f"\n### {step.name}\n\n```\n$ {shlex.join(step.command)}", *lines, "```", sep="\n"
            )


def main() -> int:
    toolkit = find_toolkit()
    # Without a driver, the toolkit's stubs stand in for its libraries.
    stubs = Path(os.environ["ASCEND_HOME_PATH"], f"{platform.machine()}-linux/devlib")
    folders = filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(stubs)])
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(folders)

    compiler = _run([*toolkit.compiler, "--version"]).stdout.partition("\n")[0]
    print(f"- CANN {toolkit.version or 'of an unknown version'} on {platform.machine()}")
    print(f"- Compiler: {compiler}\n- BISHENG_FLAGS: {shlex.join(toolkit.user_flags) or 'none'}")
    print("\n| Step | Result | Seconds |\n|---|---|---:|", flush=True)
    steps = []
    with tempfile.TemporaryDirectory() as scratch:
        for step in _steps(toolkit, Path(scratch)):
            steps.append(step)
            result = "FAILED" if step.failed else "ok"
            print(f"| {step.name} | {result} | {step.seconds:.0f} |", flush=True)
    _print_details(steps)
    return any(step.failed for step in steps)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BuildError as error:
        sys.exit(str(error))
