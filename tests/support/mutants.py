"""Plants a fault in an Ascend kernel, and checks that it is noticed."""

import dataclasses
import functools
import hashlib
import shutil

import pytest

import torch_ascend_ops as ops
from csrc import build
from torch_ascend_ops._jit import host
from torch_ascend_ops._runtime import libraries

from .builds import CACHE, lock

WRONG_VALUE = AssertionError, "(?i)expected|not equal|not close"


def violation(rule):
    return RuntimeError, rf"\.(h|asc):\d+.*\[{rule}\]"


def assert_caught(monkeypatch, file, old, new, tests, failure):
    """`tests()` pass, but fail as `failure` says once `old` in ascend_kernels/`file` is `new`."""
    error, message = failure
    with ops.use_backend("sim"):
        tests()
        monkeypatch.setitem(libraries.loaded, "sim", mutant(file, old, new))
        with pytest.raises(error, match=message):
            tests()


def mutant(file, old, new):
    """A stand-in for the sim library, with the one `old` in ascend_kernels/`file` made `new`."""
    original = build.KERNELS / file
    text = original.read_text()
    assert text.count(old) == 1, f"{file} has {text.count(old)} matches for {old!r}"
    folder = CACHE / hashlib.sha256(repr([file, old, new]).encode()).hexdigest()[:12]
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
    """Those of the package's own build. A mutant keeps the ones that its fault leaves alone."""
    objects = build.ROOT / "build/native"
    return {unit: build._compile(_sim(), unit, objects / "sim") for unit in _sim().units}


def _link(folder, sources, objects, includes):
    # A kernel's own code takes little of the run time, so it is not worth optimising.
    flags = (*includes, *build.SIM_FLAGS, "-O0", "-x", "c++")
    library = dataclasses.replace(
        _sim(),
        units=tuple(build.Unit(source, flags) for source in sources),
        link_flags=(*map(str, objects), f"-Wl,-rpath,{host.LIBRARIES}", str(host.MODEL)),
        needs=(),  # It shares the model that is loaded.
    )
    (folder / "sim" / library.filename).unlink(missing_ok=True)  # `objects` may have changed.
    return libraries.Library(str(build.build(library, folder, folder)))
