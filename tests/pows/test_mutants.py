"""Faults planted in the Ascend kernels. The host model or the ordinary checks must find each."""

import pytest
import torch

import torch_ascend_ops as ops
from tests.support.mutants import WRONG_VALUE, assert_caught, violation

from . import test_pows


def pows_tests():
    test_pows.test_many_tiles("cpu", torch.float32, 3, 20_001)
    x = torch.randn(1000)
    torch.testing.assert_close(ops.pows(x, 5), x**5, rtol=2e-5, atol=0)


# name: the arguments of assert_caught
MUTANTS = {
    "the logarithm is not waited for": (
        "include/torch_ascend_ops/pows.h",
        "  AscendC::Ln(y, y, count);\n  VectorBarrier();\n",
        "  AscendC::Ln(y, y, count);\n",
        pows_tests,
        violation("race"),
    ),
    "an odd power loses its sign": (
        "include/torch_ascend_ops/pows.h",
        "truncated % 2 != 0 && integer",
        "false",
        pows_tests,
        WRONG_VALUE,
    ),
}


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_is_caught(name, monkeypatch):
    assert_caught(monkeypatch, *MUTANTS[name])
