"""Builds a user's kernel with bisheng, behind an entry point like those of the npu backend."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

from .._runtime import toolkit
from .._runtime.libraries import Library, loaded
from . import cache, host
from .parameters import Parameter
from .source import LIBRARIES, Source, compile_with

ENTRY = "jit"

_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)', re.MULTILINE)


def build(source: Source, name: str, parameters: Sequence[Parameter], digest: str) -> Library:
    """The parameters and the digest are those of the file's build for the host model."""
    ours = loaded["npu"]  # It has the task queue's glue, and loads CANN.
    cann = toolkit.find()
    wrapper = _wrapper(source, name, parameters)
    flags = [*cann.kernel_flags, "-shared", *source.flags]
    files = _included(source)

    def make(result: Path) -> None:
        file = result.with_name("kernel.asc")
        file.write_bytes(os.fsencode(wrapper))
        compile_with([*cann.compiler, *flags, file, *cann.link_flags, "-o", result], source)
        if _included(source) != files:
            raise RuntimeError(f"{source.path} changed while it was being built; load it again")

    inputs = (wrapper, flags, cann, cache.identity(cann.compiler), digest, files)
    library = Library(str(cache.built("card.so", inputs, make)), "npu")
    library.interface = ours.interface  # For AscendOpsDevice.
    return library


def _wrapper(source: Source, name: str, parameters: Sequence[Parameter]) -> str:
    """It spells out each argument: bisheng gives a kernel another type in host code."""
    offsets = list(accumulate((parameter.size for parameter in parameters), initial=8))[:-1]
    arguments = ", ".join(f"jit::Argument{{ascend_ops_arguments + {at}}}" for at in offsets)
    # The header's folder must not be searched, since it holds the model's kernel_operator.h.
    entry = (host.HEADERS / "jit/entry.h").read_text().replace("#pragma once", "")
    return f"""{source.directive}
{entry}
ASCEND_OPS_JIT_EXPORT int64_t ascend_ops_{ENTRY}(
    const char* ascend_ops_arguments, const ascend_ops::jit::Device* ascend_ops_device) {{
  namespace jit = ascend_ops::jit;
  jit::Status();
  const uint32_t ascend_ops_blocks = jit::Blocks(ascend_ops_arguments);
  void* ascend_ops_stream = ascend_ops_device->stream;
  ::{name.removeprefix("::")}<<<ascend_ops_blocks, nullptr, ascend_ops_stream>>>({arguments});
  return jit::Status();
}}
"""


def _included(source: Source) -> dict[Path, bytes]:
    """Whatever the file might include, on either side of an #if: bisheng takes other branches."""
    folders = (*source.include_dirs, LIBRARIES / "include")
    found: dict[Path, bytes] = {}
    waiting = [source.path]
    while waiting:
        file = waiting.pop()
        if file.is_file() and file.resolve() not in found:
            found[file.resolve()] = text = file.read_bytes()
            names = map(os.fsdecode, _INCLUDE.findall(text))
            waiting += [folder / name for name in names for folder in (file.parent, *folders)]
    return found
