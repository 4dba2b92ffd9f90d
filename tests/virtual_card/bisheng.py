"""Takes bisheng's arguments, and compiles for the host model with the host's compiler.

The files are the ones that a card would get, <<<>>> included. With automatic synchronisation
switched off, they come under the model's strict rules.
"""

import os
import runpy
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LIBRARIES = ROOT / "build/virtual_card/package/torch_ascend_ops/_lib"
ARCH = "--npu-arch=dav-2201"
COMPILER = [*shlex.split(os.environ.get("CXX") or "c++"), "-ffp-contract=off"]
MODEL = f"-I{ROOT / 'csrc/sim/include'}", "-DASCEND_SIM_TRANSLATED", "-D__NPU_ARCH__=2201"
RUNTIME = f"-L{LIBRARIES}", f"-Wl,-rpath,{LIBRARIES}", "-lascend_ops_model", "-Wl,--no-undefined"
translate = runpy.run_path(str(ROOT / "python/ops/_jit/translate.py"))["translate"]


def run(*arguments):
    if status := subprocess.call([*COMPILER, *arguments]):
        sys.exit(status)


def main(arguments, scratch):
    flags, sources, output, language = [], [], "a.out", None
    for word in arguments:
        if word == "-x":
            language = next(arguments)
        elif word == "-o":
            output = next(arguments)
        elif word == "-mllvm":
            next(arguments)
        elif word in ("-I", "-D", "-include", "-Xlinker"):
            flags += [word, next(arguments)]
        elif word.startswith("-"):
            flags.append(word)
        else:
            sources.append((word, language == "asc" or word.endswith(".asc")))
    if any(is_kernel for _, is_kernel in sources) and ARCH not in flags:
        sys.exit(f"bisheng: Ascend C needs {ARCH}")
    strict = ["-DASCEND_OPS_STRICT=1"] * ("--cce-auto-sync=off" in flags)
    # The time goes into the model's library, so optimising the kernels would only slow the build.
    flags = [flag for flag in flags if flag not in (ARCH, "-O2") and not flag.startswith("--cce-")]
    inputs, links = [], "-c" not in flags
    for number, (source, is_kernel) in enumerate(sources):
        if is_kernel:
            text = Path(scratch, f"{number}.ii")
            run("-E", *flags, *MODEL, *strict, "-x", "c++", source, "-o", text)
            text.write_text(translate(text.read_text("latin-1")), "latin-1")  # Any bytes survive.
        inputs.append(text if is_kernel else source)
    run(*inputs, *flags, *(RUNTIME if links else ()), "-o", output)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(iter(sys.argv[1:]), folder)
