"""Plants a fault in an Ascend kernel, and checks that it is noticed."""

import pytest

import torch_ascend_ops as ops
from torch_ascend_ops._runtime import libraries

from . import sim_build

WRONG_VALUE = AssertionError, "(?i)expected|not equal|not close"


def violation(rule):
    return RuntimeError, rf"\.(h|asc):\d+.*\[{rule}\]"


def assert_caught(monkeypatch, file, old, new, tests, failure):
    """`tests()` pass, but fail as `failure` says once `old` in ascend_kernels/`file` is `new`."""
    error, message = failure
    with ops.use_backend("sim"):
        tests()
        monkeypatch.setitem(libraries.loaded, "sim", sim_build.mutant(file, old, new))
        with pytest.raises(error, match=message):
            tests()
