"""Faults planted in the real kernels. The host model or the ordinary checks must find each one."""

import pytest
import torch

import torch_ascend_ops as ops
from torch_ascend_ops import _libraries

from . import sim_build, test_softmax, test_softmax_gradients


def softmax_tests():
    for shape in [(600, 1000), (2, 40001)]:
        test_softmax.test_shapes("cpu", torch.bfloat16, "nd", shape)


def softmax_gradient_tests():
    test_softmax_gradients.test_shapes("cpu", torch.float32, "nd", (70, 512))


WRONG_VALUE = AssertionError, "expected"


def violation(rule):
    return RuntimeError, rf"\.(h|asc):\d+.*\[{rule}\]"


# name: (file, old, new, the tests that must notice, how they fail)
MUTANTS = {
    "a load is issued after its flag": (
        "common/pipeline.h",
        "      inputs.EnQue(in);\n",
        "      inputs.EnQue(in);\n      kernel.CopyIn(next, in);\n",
        softmax_tests,
        violation("race"),
    ),
    "a store does not wait for the result": (
        "common/pipeline.h",
        "        outputs.EnQue(out);\n        out = outputs.DeQue<uint8_t>();\n",
        "",
        softmax_tests,
        violation("race"),
    ),
    "a barrier is dropped": (
        "include/torch_ascend_ops/softmax.h",
        "  AscendC::Exp(y, y, tile.rows * tile.cols);\n  VectorBarrier();\n",
        "  AscendC::Exp(y, y, tile.rows * tile.cols);\n",
        softmax_tests,
        violation("race"),
    ),
    "the scratch is a block short": (
        "softmax/forward.asc",
        "columns + work}",
        "columns + work - kBlockBytes}",
        softmax_tests,
        violation("overflow"),
    ),
    "a tail is stored to the end of its block": (
        "softmax/walk.h",
        "Area(step, pitch, step.cols)",
        "Area(step, pitch, RoundUp(step.cols, 16))",
        softmax_tests,
        violation("race"),
    ),
    "the padding is not cleared": (
        "include/torch_ascend_ops/softmax.h",
        "  ZeroPadding(wide, tile);\n",
        "",
        softmax_tests,
        violation("uninitialised"),
    ),
    "the last column is left out": (
        "softmax/walk.h",
        "shape.valid_cols - step.col, 0",
        "shape.valid_cols - step.col - 1, 0",
        softmax_tests,
        WRONG_VALUE,
    ),
    "Compare is given a ragged count": (
        "softmax/backward.asc",
        "AscendC::CMPMODE::GE, Repeats(rows)",
        "AscendC::CMPMODE::GE, rows",
        softmax_gradient_tests,
        violation("field"),
    ),
}


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_is_caught(name, monkeypatch):
    file, old, new, tests, (error, message) = MUTANTS[name]
    with ops.use_backend("sim"):
        tests()
        monkeypatch.setitem(_libraries.loaded, "sim", sim_build.mutant(file, old, new))
        with pytest.raises(error, match=message):
            tests()
