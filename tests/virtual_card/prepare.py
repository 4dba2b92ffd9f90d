"""Sets the virtual card up under build/virtual_card, and keeps it up to date.

torch_npu-*/  the wheel that matches this torch, outside the environment, where it would autoload
cann/         a toolkit whose bisheng is the host compiler and whose runtime is our stand-in
package/      python/ops, with the libraries that setup.py builds for that toolkit
"""

import fcntl
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from csrc import build

HERE = Path(__file__).resolve().parent
HOME = build.ROOT / "build/virtual_card"
CANN, PACKAGE = HOME / "cann", HOME / "package/torch_ascend_ops"
CANN_VERSION = "9.1.0"
# For these torch versions, the torch_npu of the same name is too old for CANN 8.5.
POST_RELEASES = {"2.7.1": "2.7.1.post2", "2.8.0": "2.8.0.post2"}
VARIABLES = {
    "ASCEND_HOME_PATH": str(CANN),
    "ASCEND_OPP_PATH": str(CANN / "opp"),
    "VIRTUAL_CARD": "1",
}
# libtorch_npu.so opens these too. They are empty, and lead on to libascendcl.so.
OTHER_LIBRARIES = "acl_op_compiler acl_tdt_channel ge_runner graph hccl hcomm mspti opapi"

MODEL_HEADERS = build.CSRC / "sim/include"
COMPILER_SOURCES = HERE / "bisheng.py", MODEL_HEADERS, build.ROOT / "python/ops/_jit/translate.py"
PACKAGE_SOURCES = build.CSRC, build.KERNELS, build.ROOT / "setup.py", HOME / "toolkit.stamp"
RUNTIME_SOURCES = *HERE.glob("*.cpp"), HERE / "prepare.py", MODEL_HEADERS / "acl"


def prepare():
    """The environment of a Python that runs on the virtual card."""
    environment = os.environ | VARIABLES
    HOME.mkdir(parents=True, exist_ok=True)
    with (HOME / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        wheel = _install_torch_npu()
        _update("toolkit", COMPILER_SOURCES, _make_toolkit)
        _update("package", PACKAGE_SOURCES, lambda: _build_package(environment))
        _update("runtime", [*RUNTIME_SOURCES, *HOME.glob("torch_npu-*/*-info")], _build_runtime)
        _link_sources()
    first = {
        "PYTHONPATH": (HERE / "site", PACKAGE.parent, wheel),
        "LD_LIBRARY_PATH": [CANN / "lib64"],
    }
    for name, folders in first.items():
        environment[name] = os.pathsep.join(map(str, filter(None, [*folders, os.getenv(name)])))
    return environment


def _run(*command, **options):
    """Keeps standard output for the user's program."""
    if subprocess.run(
        list(map(str, command)), stdout=sys.stderr, check=False, **options
    ).returncode:
        sys.exit(f"the virtual card could not be set up: {shlex.join(map(str, command))} failed")


def _update(name, sources, make):
    """Calls `make` unless the files in `sources` are as they were when it last succeeded."""
    files = sorted(file for source in sources for file in (source, *source.rglob("*")))
    files = [file for file in files if file.is_file() and file.suffix != ".pyc"]
    listing = "\n".join(f"{file} {file.stat().st_mtime_ns}" for file in files)
    stamp = HOME / f"{name}.stamp"
    if not stamp.exists() or stamp.read_text() != listing:
        print(f"virtual card: building the {name}", file=sys.stderr, flush=True)
        make()
        stamp.write_text(listing)


def _install_torch_npu():
    try:
        torch = metadata.version("torch").partition("+")[0]
    except metadata.PackageNotFoundError:
        sys.exit(
            f"the virtual card needs torch, which {sys.executable} lacks; activate your environment"
        )
    version = POST_RELEASES.get(torch, f"{torch.rpartition('.')[0]}.0")
    folder = HOME / f"torch_npu-{version}-{sys.implementation.cache_tag}"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=HOME) as partial:
            pip = sys.executable, "-m", "pip", "install", "-q", "--no-deps"
            _run(*pip, "--target", f"{partial}/wheel", f"torch_npu=={version}", "pyyaml")
            os.rename(f"{partial}/wheel", folder)
    return folder


def _make_toolkit():
    for folder in ("bin", "lib64", "opp", "runtime", "compiler", f"{platform.machine()}-linux"):
        (CANN / folder).mkdir(parents=True, exist_ok=True)
    record = CANN / f"{platform.machine()}-linux/ascend_toolkit_install.info"
    record.write_text(f"version={CANN_VERSION}\n")
    bisheng = CANN / "bin/bisheng"
    bisheng.write_text(
        f'#!/bin/sh\nexec python3 -IS {shlex.quote(str(HERE / "bisheng.py"))} "$@"\n'
    )
    bisheng.chmod(0o755)
    # The build cannot know that its compiler has changed.
    shutil.rmtree(build.ROOT / "build/native/npu", ignore_errors=True)


def _build_package(environment):
    command = sys.executable, "setup.py", "-q", "build_ext", "--build-lib", PACKAGE.parent
    _run(*command, cwd=build.ROOT, env=environment)


def _link_sources():
    sources = {path.name: path for path in (build.ROOT / "python/ops").iterdir()}
    for name in sources.keys() - {"_lib", "__pycache__", *os.listdir(PACKAGE)}:
        (PACKAGE / name).symlink_to(sources[name])


def _build_runtime():
    compiler, libraries, folder = build.host_compiler(), PACKAGE / "_lib", CANN / "lib64"
    (HOME / "exports.cpp").write_text(_exports())
    with tempfile.TemporaryDirectory(dir=HOME) as partial:  # The old files may be in use.
        shared = *compiler, "-std=c++17", "-O0", "-shared", "-fPIC", "-Wl,--no-as-needed"
        sources = *HERE.glob("*.cpp"), HOME / "exports.cpp", f"-I{build.CSRC}", f"-I{MODEL_HEADERS}"
        defines = (
            f'-DCANN_VERSION="{CANN_VERSION}"',
            f"-DMAIL_FOLDER={json.dumps(str(HOME / 'hccl'))}",
        )
        model = f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lascend_ops_model"
        _run(*shared, *sources, *defines, *model, "-o", f"{partial}/libascendcl.so")
        for name in OTHER_LIBRARIES.split():
            _run(*shared, f"-L{partial}", "-lascendcl", "-o", f"{partial}/lib{name}.so")
        for library in Path(partial).iterdir():
            library.replace(folder / library.name)


def _exports():
    """The stand-in under the C names, and a loud end for each other call that torch_npu links.

    They are weak, so that the C++ files here can replace any of them.
    """
    header = (MODEL_HEADERS / "acl/acl.h").read_text()
    prototypes = re.findall(r"^([\w *]+) (acl\w+)\(([^)]*)\);", header, re.MULTILINE)
    lines = ['#include "acl/acl.h"', "[[noreturn]] void Lacks(const char* function);"]
    for result, name, parameters in prototypes:
        arguments = ", ".join(re.findall(r"(\w+)(?:,|$)", parameters))
        lines += [
            f'[[gnu::weak]] {result} C_{name}({parameters}) asm("{name}");',
            f"{result} C_{name}({parameters}) {{ return {name}({arguments}); }}",
        ]
    users = [
        *HOME.glob("torch_npu-*/torch_npu/_C*.so"),
        *HOME.glob("torch_npu-*/*/lib/libtorch_npu.so"),
    ]
    symbols = subprocess.check_output(["nm", "-Du", *users], text=True)
    linked = set(re.findall(r" U ((?:acl|rt[A-Z]|Hccl|Msprof)\w+)", symbols))
    for name in sorted(linked - {name for _, name, _ in prototypes}):
        lines.append(f'extern "C" [[gnu::weak]] void {name}() {{ Lacks("{name}"); }}')
    return "\n".join(lines)
