"""Keeps what has been built, under a digest of all that went into it."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path


def folder() -> Path:
    if chosen := os.environ.get("TORCH_ASCEND_OPS_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torch_ascend_ops"


def identity(compiler: Sequence[str]) -> object:
    """Changes when the command does, or the program that it runs."""
    program = os.stat(shutil.which(compiler[0]) or compiler[0])
    return tuple(compiler), program.st_size, program.st_mtime_ns


def built(name: str, inputs: object, make: Callable[[Path], None]) -> Path:
    """The file that `make(path)` writes from `inputs`. It may use the rest of `path`'s folder.

    A file appears whole or not at all, so processes that race only repeat each other's work.
    """
    digest = hashlib.sha256(ascii(inputs).encode()).hexdigest()[:32]
    target = folder() / f"{digest}-{name}"
    if not target.exists():
        target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="building-", dir=target.parent) as scratch:
            result = Path(scratch, name)
            make(result)
            with result.open("rb") as file:
                os.fsync(file.fileno())
            result.replace(target)
    return target
