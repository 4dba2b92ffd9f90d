"""Keeps what has been built, under a digest of all that went into it."""

from __future__ import annotations

import hashlib
import os
import shutil
import struct
import tempfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

_MAGIC = b"ascendop"
_TRAILER = struct.Struct("<8sII")  # The magic, the note's length, and the checksum.


def folder() -> Path:
    if chosen := os.environ.get("TORCH_ASCEND_OPS_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torch_ascend_ops"


def identity(compiler: Sequence[str]) -> object:
    """Changes when the command does, or the program that it runs."""
    program = os.stat(shutil.which(compiler[0]) or compiler[0])
    return tuple(compiler), program.st_size, program.st_mtime_ns


def built(name: str, inputs: object, make: Callable[[Path], str | None]) -> Path:
    """The file that `make(path)` writes from `inputs`. It may use the rest of `path`'s folder.

    A file appears whole or not at all, so processes that race only repeat each other's work. It
    ends with a checksum, and is built again if that fails. `make` may return a note to keep in it.
    """
    target = folder() / f"{digest(inputs)}-{name}"
    if note(target) is None:
        target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="building-", dir=target.parent) as scratch:
            result = Path(scratch, name)
            text = (make(result) or "").encode()
            with result.open("rb+") as file:
                checksum = zlib.crc32(text, zlib.crc32(file.read()))
                file.write(text + _TRAILER.pack(_MAGIC, len(text), checksum))
                file.flush()
                os.fsync(file.fileno())
            result.replace(target)
    return target


def note(path: Path) -> str | None:
    """What `make` returned for a built file. None if that is missing or damaged."""
    try:
        data = path.read_bytes()
        magic, length, checksum = _TRAILER.unpack(data[-_TRAILER.size :])
    except (FileNotFoundError, struct.error):
        return None
    body = data[: -_TRAILER.size]
    whole = magic == _MAGIC and zlib.crc32(body) == checksum
    return body[len(body) - length :].decode(errors="replace") if whole else None


def digest(inputs: object) -> str:
    return hashlib.sha256(ascii(inputs).encode()).hexdigest()[:32]
