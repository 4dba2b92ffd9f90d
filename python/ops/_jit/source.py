"""A user's file with its options, checked so that each stays one plain argument of a compiler."""

from __future__ import annotations

import errno
import os
import re
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

LIBRARIES = Path(__file__).absolute().parents[1] / "_lib"
StrPath = str | os.PathLike[str]


class Source(NamedTuple):
    path: Path
    include_dirs: tuple[Path, ...]
    defines: tuple[str, ...]

    @property
    def directive(self) -> str:
        """The line that includes the file."""
        return f"#include <{self.path}>" if '"' in str(self.path) else f'#include "{self.path}"'

    @property
    def flags(self) -> list[str]:
        folders = (*self.include_dirs, LIBRARIES / "include")
        return [*(f"-I{folder}" for folder in folders), *(f"-D{each}" for each in self.defines)]


def checked(
    path: StrPath, include_dirs: Iterable[StrPath], defines: Mapping[str, object] | None
) -> Source:
    if isinstance(include_dirs, str | os.PathLike):
        raise TypeError(f"include_dirs must be a sequence of folders, got {include_dirs!r}")
    if not isinstance(defines, Mapping | None):
        raise TypeError(f"defines must map names to values, got {type(defines).__name__}")
    file, folders = Path(path).absolute(), tuple(Path(each).absolute() for each in include_dirs)
    if not file.is_file():
        raise FileNotFoundError(errno.ENOENT, "there is no such Ascend C file", os.fspath(path))
    if re.search(r'[\r\n]|".*>|>.*"', str(file)):
        raise ValueError(f"C++ has no way to include {str(file)!r}; rename it")
    for folder in folders:
        if not folder.is_dir():
            raise FileNotFoundError(errno.ENOENT, "there is no such include folder", str(folder))
    return Source(file, folders, tuple(_definition(*each) for each in (defines or {}).items()))


def _definition(name: str, value: object) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*(\([\w\s,.]*\))?", name)):
        raise ValueError(f"{name!r} is not the name of a macro")
    text = str(1 if value is None else int(value) if isinstance(value, bool) else value)
    if re.search(r"[\r\n\0]", name + text):
        raise ValueError(f"the definition of {name} must be one line, got {text!r}")
    return f"{name}={text}"


class CompileError(RuntimeError):
    """The compiler refused a file. The message is the compiler's own."""


def compile_with(command: Sequence[StrPath], source: Source, text: str = "") -> str:
    """Runs a compiler with `text` as its input, and returns its output."""
    done = subprocess.run(command, input=os.fsencode(text), capture_output=True, check=False)
    if done.returncode:
        message = done.stderr.decode(errors="replace").rstrip()
        raise CompileError(f"{source.path} does not compile:\n{message}")
    return os.fsdecode(done.stdout)
