"""Sends the package's launches to another build of a native library, through server.cpp.

The ordinary tests, with their float64 answers, thereby check the Arm kernels under qemu, and both
libraries under AddressSanitizer and UBSan. That build runs the AMX kernels on a model of the unit.
"""

import ctypes
import dataclasses
import functools
import os
import platform
import struct
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest
import torch

from csrc import build
from tests.support.builds import CACHE, lock
from torch_ascend_ops import sim
from torch_ascend_ops._runtime import launch as launch_module
from torch_ascend_ops._runtime import libraries
from torch_ascend_ops._runtime.chips import Chip
from torch_ascend_ops._runtime.host_model import current_chip


@dataclasses.dataclass(frozen=True)
class Toolchain:
    compiler: str
    machine: str
    flags: tuple[str, ...] = ()
    emulator: tuple[str, ...] = ()
    models_amx: bool = False


TOOLCHAINS = {
    "aarch64": Toolchain(
        "aarch64-linux-gnu-g++",
        "aarch64",
        emulator=("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"),
    ),
    "sanitized": Toolchain(
        "g++",
        platform.machine(),
        ("-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"),
        models_amx=platform.machine() == "x86_64",
    ),
}
# What qemu emulates for each set: no more than it needs, so that a stray instruction is illegal.
_PROCESSORS = {"neon_bf16": "max,sve=off,pauth=off"}
_USUAL_PROCESSOR = "neoverse-n1"

AMX_MODEL = build.Unit(
    Path(__file__).with_name("amx") / "model.cpp",
    (*build.HOST_FLAGS, "-O3", "-mavx2", "-mfma"),
)


def redirect(monkeypatch, toolchain, backend, isa):
    server = _running_server(toolchain, backend, _PROCESSORS.get(isa, _USUAL_PROCESSOR))
    monkeypatch.setitem(launch_module.LAUNCHERS, backend, functools.partial(server.launch, isa))
    monkeypatch.setitem(launch_module.kernels, backend, None)
    del launch_module.kernels[backend]  # Its functions are bound to the usual launcher.
    monkeypatch.setattr(sim, "record", lambda **_: pytest.skip("the server records no launches"))


@functools.cache
def _running_server(name, backend, processor):
    toolchain = TOOLCHAINS[name]
    emulator = toolchain.emulator and (*toolchain.emulator, "-cpu", processor)
    return Server([*emulator, *_built(toolchain, backend, CACHE / name)], backend)


def _built(toolchain, backend, folder):
    """The command that starts a server."""
    compiler = (toolchain.compiler,)
    library = _with_flags(
        build.cpu_library(compiler, toolchain.machine)
        if backend == "cpu"
        else build.sim_library(compiler),
        toolchain.flags,
    )
    if backend == "cpu" and toolchain.models_amx:
        library = dataclasses.replace(library, units=(*library.units, AMX_MODEL))
        library = _with_flags(library, ("-iquote", str(AMX_MODEL.source.parent)))
    source, server = Path(__file__).with_name("server.cpp"), folder / "server"
    openmp = "-Wl,--no-as-needed", "-fopenmp"  # The cpu library borrows its host's runtime.
    command = [*compiler, "-std=c++17", *toolchain.flags, *openmp, f"-I{build.CSRC}", str(source)]
    with lock():
        path = build.build(library, folder, folder)
        build._make(server, [*command, "-o", str(server)], [source, build.CSRC / "api/entry.h"])
    return [server, path]


def _with_flags(library, flags):
    return dataclasses.replace(
        library,
        units=tuple(dataclasses.replace(unit, flags=unit.flags + flags) for unit in library.units),
        link_flags=library.link_flags + flags,
        needs=tuple(_with_flags(needed, flags) for needed in library.needs),
    )


class Server:
    def __init__(self, command, backend):
        self._command, self._backend = command, backend
        self._turn = threading.Lock()
        self._start()

    def _start(self):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        pipe = subprocess.PIPE
        # Fresh heap memory holds NaN, so a kernel that reads its scratch too early is wrong.
        environment = os.environ | {
            "ASAN_OPTIONS": "malloc_fill_byte=255:max_malloc_fill_size=1073741824"
        }
        self._process = subprocess.Popen(
            self._command, stdin=pipe, stdout=pipe, stderr=self._log, env=environment
        )

    def launch(self, isa, entry, args, tensors):
        library = libraries.loaded[self._backend]
        fields = library.interface["structs"][library.interface["entries"][entry]]
        letters = "".join(letters * (length or 1) for _, letters, length in fields)
        words = list(struct.unpack(f"{len(letters)}q", args))
        pointers = [i for i, letter in enumerate(letters) if letter == "P" and words[i]]
        tensors = [tensor for tensor in tensors if tensor is not None and tensor.data_ptr()]
        spans, buffers = _spans(zip(pointers, tensors, strict=True)), []
        for start, stop, inside in spans:
            for i in inside:
                words[i] -= start
            buffers += [_numbers(start % 64), _blob(ctypes.string_at(start, stop - start))]
            buffers += [_numbers(len(inside), *inside)]
        chip = Chip(torch.get_num_threads(), 0) if self._backend == "cpu" else current_chip()
        request = [
            _blob(entry.encode()),
            _blob((isa or "").encode()),
            library.device(chip),
            _numbers(len(words), *words),
            _numbers(len(spans)),
            *buffers,
        ]
        with self._turn:
            self._process.stdin.write(b"".join(request))
            self._process.stdin.flush()
            error = self._reply().decode()
            for start, stop, _ in spans:
                ctypes.memmove(start, self._reply(), stop - start)
        if error:
            raise RuntimeError(error)

    def _reply(self):
        if size := self._process.stdout.read(8):
            return self._process.stdout.read(*struct.unpack("q", size))
        self._log.seek(0)
        report = f"the server ended with status {self._process.wait()}:\n{self._log.read()}"
        self._start()
        pytest.fail(report, pytrace=False)


def _spans(fields):
    """(start, stop, the words that point there) for each run of memory that tensors cover."""
    spans = []
    for start, i, tensor in sorted((t.data_ptr(), i, t) for i, t in fields):
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        stop = start + (last + 1) * tensor.element_size() * bool(tensor.numel())
        if spans and start < spans[-1][1]:
            first, previous_stop, pointers = spans.pop()
            spans.append((first, max(stop, previous_stop), [*pointers, i]))
        else:
            spans.append((start, stop, [i]))
    return spans


def _numbers(*numbers):
    return struct.pack(f"{len(numbers)}q", *numbers)


def _blob(data):
    return _numbers(len(data)) + data
