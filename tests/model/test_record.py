"""sim.record(), the cost model behind it, and the bytes that a launch may touch."""

import itertools
import json
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torch_ascend_ops import sim


def recorded(run, name, option, *, size=1 << 18, **options):
    source, result = torch.zeros(2, size, dtype=torch.uint8)
    with sim.record(**options) as launches:
        assert run(name, source, result, option) is None
    (launch,) = launches
    return launch


def test_fields(run):
    launch = recorded(run, "Stream", 1)
    assert (launch.kernel, launch.cores) == ("Stream", 2)
    assert launch.gm_read_bytes == launch.gm_written_bytes == 1 << 18
    assert {pipe for pipe, cycles in launch.pipe_cycles.items() if cycles} == {"S", "MTE2", "MTE3"}


def test_pipes_overlap_only_with_a_second_buffer(run):
    single, double = (recorded(run, "Stream", buffers) for buffers in (1, 2))
    assert single.cycles >= single.pipe_cycles["MTE2"] + single.pipe_cycles["MTE3"]
    assert max(double.pipe_cycles.values()) <= double.cycles < 0.6 * single.cycles


@pytest.mark.parametrize("cube_cores", [20, 24])
def test_cores_share_memory_bandwidth(run, cube_cores):
    apart, together = (
        recorded(run, "ReadTogether", option, size=48 << 20, cube_cores=cube_cores)
        for option in (1, 0)
    )
    assert apart.cores == 2 * cube_cores
    assert apart.gm_read_bytes == together.gm_read_bytes == apart.cores << 20

    def terabytes_per_second(launch):
        return launch.gm_read_bytes / launch.cycles * launch.megahertz / 1e6

    assert 1.3 < terabytes_per_second(apart) < 1.8 < terabytes_per_second(together) < 5.2


def test_a_launch_takes_longer_to_start_on_more_cores(run):
    """On a card the shortest cast takes 1.2 µs on one core, and 6.4 on 46."""
    one, every = (recorded(run, "Idle", option) for option in (0, 1))
    assert (one.cycles, every.cycles) == (one.startup_cycles, every.startup_cycles)
    assert 0.6 < one.cycles / one.megahertz < 1.2
    assert 5 < every.cycles / every.megahertz < 6.4


def test_a_scalar_read_waits_for_the_memory_that_has_its_line(run):
    cached, in_l2, in_hbm = (recorded(run, "ReadApart", pitch) for pitch in (1, 64, 512))
    assert cached.pipe_cycles["S"] < 64 * 20
    assert 64 * 150 < in_l2.pipe_cycles["S"] < 64 * 300 < in_hbm.pipe_cycles["S"]


def test_queues_make_short_instructions_scalar_bound(run):
    plain, queued = (recorded(run, "ShortAdds", option) for option in (0, 1))
    assert plain.pipe_cycles["V"] == pytest.approx(queued.pipe_cycles["V"], rel=0.1)
    assert plain.pipe_cycles["S"] < plain.pipe_cycles["V"]
    assert queued.cycles - queued.startup_cycles > queued.pipe_cycles["S"]
    assert queued.pipe_cycles["S"] > 4 * queued.pipe_cycles["V"]


@pytest.mark.parametrize(("loads", "stalls"), [(30, False), (33, True)])
def test_a_full_queue_of_32_stops_all_issue(run, tmp_path, loads, stalls):
    recorded(run, "LoadsBehindACopy", loads, trace=tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    read, load = (
        min(event["ts"] for event in events if event["name"] == name and event["ph"] == "X")
        for name in ("GetValue", "LoadData")
    )
    assert (read > load) == stalls


def test_bank_conflicts_double_the_repeats(run):
    cycles = [recorded(run, "AddAcrossBanks", blocks).pipe_cycles["V"] for blocks in (8, 0)]
    assert cycles == [22 + 16, 22 + 32]


def test_a_cross_core_wait_delays_the_reader(run, tmp_path):
    recorded(run, "ReadBeforeTheFlag", 0, trace=tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    stores = [event["ts"] + event["dur"] for event in events if event["name"] == "Fixpipe"]
    waits = [event["ts"] for event in events if event["name"] == "CrossCoreWaitFlag"]
    assert (len(stores), len(waits)) == (2, 4)
    assert min(waits) >= min(stores) - 1e-9


def test_trace(run, tmp_path):
    launch = recorded(run, "Stream", 2, trace=tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {event["args"]["name"] for event in events if event["ph"] == "M"}
    assert names == {"vector core 0 (modelled)", "vector core 1 (modelled)", "MTE2", "MTE3"}
    spans = sorted((e["tid"], e["ts"], e["ts"] + e["dur"]) for e in events if e["ph"] == "X")
    assert len(spans) == 2 * 2 * 32
    assert all(a[0] != b[0] or a[2] <= b[1] + 1e-9 for a, b in itertools.pairwise(spans))
    assert max(end for *_, end in spans) == pytest.approx(launch.cycles / 1850, abs=1e-3)


def test_recordings_nest_and_belong_to_their_thread(run):
    with sim.record() as outer:
        inner = recorded(run, "Stream", 1)
        thread = threading.Thread(target=recorded, args=(run, "Stream", 2))
        thread.start()
        thread.join()
    assert outer == [inner]


def test_unknown_part():
    with pytest.raises(ValueError, match="cube_cores must be 20 or 24, got 22"):
        sim.record(cube_cores=22).__enter__()


@given(st.data())
def test_a_view_owns_exactly_its_elements(run, data):
    whole = torch.arange(3 * 4 * 5, dtype=torch.float32)
    cuts = [
        slice(data.draw(st.integers(0, 2)), None, data.draw(st.integers(1, 2))) for _ in range(3)
    ]
    view = whole.view(3, 4, 5)[tuple(cuts)].permute(data.draw(st.permutations([0, 1, 2])))
    first = view.storage_offset()
    readable = [i for i in range(60) if run("ReadElement", view, whole[:0], i - first) is None]
    assert readable == sorted(view.flatten().tolist())
