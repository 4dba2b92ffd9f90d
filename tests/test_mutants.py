"""Faults planted in the real kernels. The host model or the ordinary checks must find each one."""

from functools import partial

import pytest
import torch

import torch_ascend_ops as ops
from torch_ascend_ops import _libraries

from . import (
    sim_build,
    sparse_cases,
    test_argmax,
    test_pows,
    test_reduce,
    test_softmax,
    test_softmax_gradients,
)


def softmax_tests():
    for shape in [(600, 1000), (2, 40001)]:
        test_softmax.test_shapes("cpu", torch.bfloat16, "nd", shape)


def softmax_gradient_tests():
    test_softmax_gradients.test_shapes("cpu", torch.float32, "nd", (70, 512))


def axis_tests(module):
    for shape in [(70, 1000, 1), (1, 300_001, 1), (1, 3000, 100)]:
        module.test_every_tiling("cpu", shape, torch.float32)


argmax_tests, reduce_tests = partial(axis_tests, test_argmax), partial(axis_tests, test_reduce)


def pows_tests():
    test_pows.test_many_tiles("cpu", torch.float32, 3, 20_001)
    x = torch.randn(1000)
    torch.testing.assert_close(ops.pows(x, 5), x**5, rtol=2e-5, atol=0)


def sparse_tests():
    sparse_cases.check_shape(20, 40, 1100)
    sparse_cases.check_shape(1200, 2200, 64)  # More tiles for each core than it has slots.


WRONG_VALUE = AssertionError, "(?i)expected|not equal|not close"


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
    "an index counts from the start of its tile": (
        "argmax/argmax.asc",
        "static_cast<int32_t>(start), t_.results",
        "0, t_.results",
        argmax_tests,
        WRONG_VALUE,
    ),
    "the labels have no room": (
        "argmax/argmax.asc",
        "return LabelFloats(tiling) + Greater(",
        "return Greater(",
        argmax_tests,
        violation("overflow"),
    ),
    "a core's part of the axis is one short": (
        "reduce/axis_walk.h",
        "Lesser(next_ + t_.split_length, t_.length)",
        "Lesser(next_ + t_.split_length - 1, t_.length)",
        reduce_tests,
        WRONG_VALUE,
    ),
    "the workspace is half its size": (
        "reduce/axis_walk.h",
        "tiling.partial_pitch * 4;",
        "tiling.partial_pitch * 2;",
        reduce_tests,
        violation("global-bounds"),
    ),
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
    "a vector core does not wait for the cube": (
        "sparse/vector.h",
        "    if (step.first) AscendC::CrossCoreWaitFlag(SlotFilled(tile.slot));\n",
        "",
        sparse_tests,
        violation("(race|flag|uninitialised)"),
    ),
    "a slot is never handed back": (
        "sparse/vector.h",
        "if (step.last) AscendC::CrossCoreSetFlag",
        "if (false) AscendC::CrossCoreSetFlag",
        sparse_tests,
        violation("deadlock"),
    ),
    "the cube refills a slot that is being read": (
        "sparse/cube.h",
        "      AscendC::CrossCoreWaitFlag(SlotRead(tile.slot));\n",
        "",
        sparse_tests,
        violation("race"),
    ),
    "small products are chained without a barrier": (
        "sparse/cube.h",
        "AscendC::PipeBarrier<PIPE_M>();",
        "",
        sparse_tests,
        violation("race"),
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
