"""bisheng's barriers, signals between cores, memory management and printing."""

import pytest
import torch

from torch_ascend_ops import sim

from .results import results, same

SCALAR_ACCESS_CYCLES = 11
INSERTED = ["V_V", "V_S", "S_V", "MTE2_S", "S_MTE2", "S_MTE3", "MTE3_S in global memory"]
NOT_INSERTED = ["MTE2_V", "V_MTE3", "MTE3_MTE2", "MTE2_MTE2", "MTE3_MTE3", "pointer", "bystander"]


@pytest.mark.parametrize(("option", "name"), list(enumerate(INSERTED + NOT_INSERTED)))
def test_users_get_credit_for_exactly_the_documented_barriers(run, option, name):
    tensors = torch.ones(4096), torch.zeros(64)
    assert "[race]" in run("Unordered", *tensors, option)
    refusal = run("Unordered", *tensors, option, strict=False)
    assert refusal is None if name in INSERTED else "[race]" in refusal


def test_the_cube_core_gets_no_credit(run):
    assert "[race]" in run("UnorderedOnTheCube", torch.ones(4096), torch.zeros(64), strict=False)


def test_inserted_barriers_give_the_right_values(run):
    x = torch.arange(64.0)
    same(results(run, "Chain", x, count=64, strict=False), x + 8)


def test_a_scalar_loop_may_pass_the_limit_on_instructions(run):
    x, cycles = torch.ones(2048), []
    for turns in (8, 6_000_008):
        out = torch.zeros(8)
        with sim.record() as launches:
            assert run("ScalarLoop", x, out, turns) is None
        assert out.tolist() == [1 + turns // 8] * 8
        cycles.append(launches[0].cycles)
    assert cycles[1] - cycles[0] == pytest.approx(6_000_000 * 3 * SCALAR_ACCESS_CYCLES, abs=1)


def test_a_scalar_loop_does_not_run_during_its_own_wait(run):
    with sim.record() as launches:
        for busy in (0, 1):
            run("ScalarLoopAfterAWait", torch.ones(2048), torch.zeros(8), busy, strict=False)
    free, waiting = launches
    delay = waiting.pipe_cycles["V"] - SCALAR_ACCESS_CYCLES  # Only the first load goes before.
    assert waiting.cycles - free.cycles >= delay > 0


@pytest.mark.parametrize(
    ("option", "combine"), list(enumerate([torch.sum, torch.amax, torch.amin]))
)
def test_atomic_stores(run, option, combine):
    x = torch.randint(-9, 9, (5, 8)).float()
    x[4] = 0  # What the output starts as.
    same(results(run, "Atomics", x, count=8, option=option), combine(x, 0))


@pytest.mark.parametrize("unordered", [0, 1])
def test_float_adds_in_no_fixed_order_are_counted(run, unordered):
    with sim.record() as launches:
        results(run, "TwoAdds", torch.ones(8), count=8, option=unordered)
    assert launches[0].unordered_atomics == unordered


def test_pad_value_on_the_vector_cores_of_a_mixed_kernel(run):
    assert results(run, "PaddedRatio", torch.arange(8).int(), count=8).tolist() == [2, 0, 2, 1] * 2


def test_counter_mode_may_not_be_left_on(run):
    assert "SetMaskNorm [flag]" in run("EndsInCounterMode", torch.ones(1), torch.ones(1))


def test_blocks_that_meet_must_all_run_at_once(run):
    tensors = torch.ones(4096), torch.zeros(4096)
    assert run("MeetInSoftware", *tensors, False, strict=False) is None
    assert "run at once [launch]" in run("MeetInSoftware", *tensors, True, strict=False)


def test_cores_poll_each_other_many_times(run):
    assert results(run, "Ring", torch.zeros(1).int(), count=4).tolist() == [12, 11, 10, 9]


def test_pools_and_queues(run):
    *addresses, length, empty, full, moved = results(
        run, "PoolsAndQueues", torch.zeros(1).int(), count=9
    ).tolist()
    assert addresses == [0, 64, 64, 3072 - 64, 3072 - 128]
    assert (length, empty, full, moved) == (128, 11, 1100, 4096 + 32 + 16)


def test_list_of_tensors(run):
    source, result = torch.arange(16), torch.zeros(4, dtype=torch.int64)
    source[0] = 5 * 8
    source[6] = source[12:].data_ptr()
    assert run("TensorList", source, result) is None
    same(result, source[12:])


def test_system_cycles_tick_at_50_megahertz(run):
    with sim.record() as launches:
        ticks = results(run, "Ticks", torch.zeros(1).int(), count=1, option=200).item()
    busiest = max(launches[0].pipe_cycles.values())
    assert ticks / 50 == pytest.approx(busiest / launches[0].megahertz, rel=0.1)


def test_printing(run, capfd):
    refusal = run("Printing", torch.arange(4096).half(), torch.zeros(1), 9)
    assert "assert: !fault is false: 9 is too much [assertion]" in refusal
    assert capfd.readouterr().out.splitlines() == [
        f"{-5 << 40} 1 ff text   1.0% 2.000000 %d",
        "-3 a",
        "DumpTensor: desc=1, addr=2000, data_type=half, position=UB, dump_size=2",
        "[7.000000, undefined]",
        "DumpTensor: desc=2, addr=0, data_type=half, position=UB, dump_size=3",
        "[[0.000000, 1.000000],",
        "[2.000000, -]]",
        "DumpTensor: desc=3, addr=1020, data_type=half, position=UB, dump_size=1",
        "[2064.000000]",
        "DumpTensor: desc=4, addr=0, data_type=half, position=UB, dump_size=1",
        "[0.000000]",
    ]
