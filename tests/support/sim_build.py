"""Builds a test's own kernels, or mutants of the real ones, against the host model.

Both reuse the objects of the package's build, and keep their own under build/tests.
"""

import contextlib
import dataclasses
import fcntl
import functools
import hashlib
import shutil
from pathlib import Path

import pytest

from csrc import build
from torch_ascend_ops._jit import host
from torch_ascend_ops._runtime.libraries import Library

CACHE = build.ROOT / "build/tests"


def load(*sources):
    """A library of the model and `sources`, whose entry points run inside `sim._launching`."""
    paths = [Path(source).resolve() for source in sources]
    with lock():
        model = [made for unit, made in _objects().items() if unit.source.suffix != ".asc"]
        return _link(_folder(paths), paths, model, ())


def mutant(file, old, new):
    """A stand-in for the sim library, with the one `old` in ascend_kernels/`file` made `new`."""
    original = build.KERNELS / file
    text = original.read_text()
    assert text.count(old) == 1, f"{file} has {text.count(old)} matches for {old!r}"
    folder = _folder([file, old, new])
    tree = folder / "ascend_kernels"
    with lock():
        shutil.copytree(build.KERNELS, tree, dirs_exist_ok=True)
        (tree / file).write_text(text.replace(old, new))
        shutil.copystat(original, tree / file)  # So that an unchanged mutant is not rebuilt.
        sources, kept = [], []
        for unit, made in _objects().items():
            if str(original.relative_to(build.ROOT)) in made.with_suffix(".d").read_text():
                sources.append(tree / unit.source.relative_to(build.KERNELS))
            else:
                kept.append(made)
        return _link(folder, sources, kept, (f"-I{tree}", f"-I{tree / 'include'}"))


@functools.cache
def _sim():
    compiler = build.host_compiler() or pytest.skip("there is no C++ compiler")
    return build.sim_library(compiler)


@functools.cache
def _objects():
    objects = build.ROOT / "build/native"
    return {unit: build._compile(_sim(), unit, objects / "sim") for unit in _sim().units}


def _folder(key):
    return CACHE / hashlib.sha256(repr(key).encode()).hexdigest()[:12]


@contextlib.contextmanager
def lock():
    """Keeps parallel test processes from building at once."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _link(folder, sources, objects, includes):
    # A kernel's own code takes little of the run time, so it is not worth optimising.
    flags = (*includes, *build.SIM_FLAGS, "-O0", "-x", "c++")
    library = dataclasses.replace(
        _sim(),
        units=tuple(build.Unit(source, flags) for source in sources),
        link_flags=(*map(str, objects), f"-Wl,-rpath,{host.LIBRARIES}", str(host.MODEL)),
        needs=(),
    )
    (folder / "sim" / library.filename).unlink(missing_ok=True)  # `objects` may have changed.
    return Library(str(build.build(library, folder, folder)))
