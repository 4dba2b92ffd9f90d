"""Faults planted in the Ascend kernels. The host model or the ordinary checks must find each."""

import pytest
import torch

from tests.support.mutants import WRONG_VALUE, assert_caught, violation

from . import test_gradients, test_values


def softmax_tests():
    for shape in [(600, 1000), (2, 40001)]:
        test_values.test_shapes("cpu", torch.bfloat16, "nd", shape)


def softmax_gradient_tests():
    test_gradients.test_shapes("cpu", torch.float32, "nd", (70, 512))


# name: the arguments of assert_caught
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
    assert_caught(monkeypatch, *MUTANTS[name])
