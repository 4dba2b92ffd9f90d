"""Faults planted in the Ascend kernels. The host model or the ordinary checks must find each."""

from functools import partial

import pytest
import torch

from tests.support.mutants import WRONG_VALUE, assert_caught, violation

from . import test_argmax, test_reductions


def axis_tests(module):
    for shape in [(70, 1000, 1), (1, 300_001, 1), (1, 3000, 100)]:
        module.test_every_tiling("cpu", shape, torch.float32)


argmax_tests, reduce_tests = partial(axis_tests, test_argmax), partial(axis_tests, test_reductions)


def packed_tests():
    test_argmax.test_any_16_bit_patterns_down_wide_columns("cpu", (1, 777, 255), torch.bfloat16)


# name: the arguments of assert_caught
MUTANTS = {
    "an index counts from the start of its tile": (
        "reduce/argmax.asc",
        "static_cast<int32_t>(start), t_.results",
        "0, t_.results",
        argmax_tests,
        WRONG_VALUE,
    ),
    "the labels have no room": (
        "reduce/argmax.asc",
        "return LabelFloats(tiling) + Greater(",
        "return Greater(",
        argmax_tests,
        violation("overflow"),
    ),
    "NaNs are ranked by their bits": (
        "reduce/packed_search.h",
        "KeyOfZero() + InfinityBits() + 1;",
        "INT16_MAX;",
        packed_tests,
        WRONG_VALUE,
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
}


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_is_caught(name, monkeypatch):
    assert_caught(monkeypatch, *MUTANTS[name])
