"""Builds a user's kernel with bisheng, behind an entry point like those of the npu backend."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from .._runtime import toolkit
from .._runtime.libraries import Library, loaded
from . import cache, host
from .card_entry import ENTRY, entry_source
from .parameters import Parameter
from .source import LIBRARIES, Source, compile_with

__all__ = ["ENTRY", "build"]

_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)', re.MULTILINE)


def build(source: Source, name: str, parameters: Sequence[Parameter], digest: str) -> Library:
    """The parameters and the digest are those of the file's build for the host model."""
    ours = loaded["npu"]  # It has the task queue's glue, and loads CANN.
    cann = toolkit.find()
    sizes = [parameter.size for parameter in parameters]
    wrapper = entry_source(source.directive, name, sizes, host.HEADERS)
    files = _included(source)

    def make(result: Path) -> None:
        file = result.with_name("kernel.asc")
        file.write_bytes(os.fsencode(wrapper))
        compile_with(cann.shared_command(file, source.flags, result), source)
        if _included(source) != files:
            raise RuntimeError(f"{source.path} changed while it was being built; load it again")

    inputs = (wrapper, source.flags, cann, cache.identity(cann.compiler), digest, files)
    library = Library(str(cache.built("card.so", inputs, make)), "npu")
    library.interface = ours.interface  # For AscendOpsDevice.
    return library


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
