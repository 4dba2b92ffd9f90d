"""A user's file with its options, checked so that each stays one plain argument of a compiler."""

from __future__ import annotations

import errno
import numbers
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
    tiling: Path | None = None
    tiling_key: int = 0

    @property
    def directive(self) -> str:
        """The line that includes the file."""
        return f"#include <{self.path}>" if '"' in str(self.path) else f'#include "{self.path}"'

    @property
    def macros(self) -> dict[str, str]:
        """The values of `defines`, by name."""
        return dict(definition.split("=", 1) for definition in self.defines)

    @property
    def flags(self) -> list[str]:
        folders = (*self.include_dirs, LIBRARIES / "include")
        return [*(f"-I{folder}" for folder in folders), *(f"-D{each}" for each in self.defines)]


def checked(
    path: StrPath,
    include_dirs: Iterable[StrPath],
    defines: Mapping[str, object] | None,
    tiling: StrPath | None = None,
    tiling_key: int = 0,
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
    header = None if tiling is None else Path(tiling).absolute()
    if header and not header.is_file():
        raise FileNotFoundError(errno.ENOENT, "there is no such tiling header", str(header))
    if not isinstance(tiling_key, numbers.Integral):
        raise TypeError(f"tiling_key must be an integer, got {type(tiling_key).__name__}")
    if not 0 <= int(tiling_key) < 1 << 64:
        raise ValueError(f"tiling_key must be from 0 to 2**64 - 1, got {tiling_key}")
    read(file)
    definitions = tuple(_definition(*each) for each in (defines or {}).items())
    return Source(file, folders, definitions, header, int(tiling_key))


def read(path: Path) -> str:
    """A source file's text. Its comments may be in any encoding that keeps ASCII as it is."""
    data = path.read_bytes()
    if data.startswith((b"\xff\xfe", b"\xfe\xff")) or b"\0" in data[:2]:
        raise CompileError(f"{path} is saved as UTF-16, which compilers cannot read; use UTF-8")
    return os.fsdecode(data.removeprefix(b"\xef\xbb\xbf"))


def _definition(name: str, value: object) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*(\([\w\s,.]*\))?", name)):
        raise ValueError(f"{name!r} is not the name of a macro")
    text = str(1 if value is None else int(value) if isinstance(value, bool) else value)
    if re.search(r"[\r\n\0]", name + text):
        raise ValueError(f"the definition of {name} must be one line, got {text!r}")
    return f"{name}={text}"


class CompileError(RuntimeError):
    """The compiler refused a file. The message is the compiler's own."""


class CompileWarning(UserWarning):
    """What the compiler, or `jit.load` itself, has to say about a file that it accepts."""


def compile_with(
    command: Sequence[StrPath], source: Source, text: str = "", warnings: list[str] | None = None
) -> str:
    """Runs a compiler with `text` as its input. Returns its output, and adds to `warnings`."""
    done = subprocess.run(command, input=os.fsencode(text), capture_output=True, check=False)
    message = done.stderr.decode(errors="replace").rstrip()
    if done.returncode:
        raise CompileError(f"{source.path} does not compile:\n{message}")
    if warnings is not None:
        warnings += [line for line in message.splitlines() if ": warning: " in line]
    return os.fsdecode(done.stdout)
