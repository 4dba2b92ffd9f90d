"""Faults planted in the Ascend kernels. The host model or the ordinary checks must find each."""

import pytest

from tests.support.mutants import assert_caught, violation

from . import cases


def sparse_tests():
    cases.check_shape(20, 40, 1100)
    cases.check_shape(1200, 2200, 64)  # More tiles for each core than it has slots.


# name: the arguments of assert_caught
MUTANTS = {
    "the launch and the marker disagree": (
        "sparse/sparse.asc",
        "launch.mixed = true;",
        "",
        sparse_tests,
        violation("launch"),
    ),
    "a vector core does not wait for the cube": (
        "sparse/vector.h",
        "    if (step.first) SlotFilled(tile.slot).Wait();\n",
        "",
        sparse_tests,
        violation("(race|flag|uninitialised)"),
    ),
    "a slot is never handed back": (
        "sparse/vector.h",
        "if (step.last) SlotRead",
        "if (false) SlotRead",
        sparse_tests,
        violation("deadlock"),
    ),
    "the cube refills a slot that is being read": (
        "sparse/cube.h",
        "      SlotRead(tile.slot).Wait();\n",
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
    assert_caught(monkeypatch, *MUTANTS[name])
