"""What a run of `python -m benchmarks` keeps and says. No test here depends on a time."""

import json
import sys
from functools import partial

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import card, conditions, cpu_peers, harness, pows, report
from benchmarks.harness import FASTEST, Case, Contest, Timing


def contest(device):
    x = torch.ones(8, device=device)
    peers = {"right": partial(x.mul, 2), "wrong": partial(x.mul, 3), "broken": partial(x.view, 3)}
    return Contest(partial(x.add, x), peers)


def raises(error, device):
    raise error


@pytest.fixture
def run(monkeypatch, tmp_path):
    def run(*cases):
        monkeypatch.setattr(command, "OPS", ["pows"])
        monkeypatch.setattr(pows, "CASES", cases)
        threads = f"--threads={torch.get_num_threads()}"
        return command.main(["--seconds=0", f"--out={tmp_path}", threads])

    return run


def test_failures_are_recorded_and_the_run_goes_on(run, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert run(Case("first", partial(raises, MemoryError("full"))), Case("second", contest)) == 1
    saved = json.loads(next(tmp_path.glob("*.json")).read_text())
    assert [(row["case"], row["peer"]) for row in saved["results"]] == [("second", "right")]
    failed = [(each["case"], each["peer"]) for each in saved["failures"]]
    assert failed == [("first", None), ("second", "wrong"), ("second", "broken")]
    assert {"device", "torch", "torch-ascend-ops", "commit", "date"} <= saved["conditions"].keys()
    printed = capsys.readouterr().out
    assert "| second | right |" in printed
    assert "FAILED: second, against wrong: AssertionError: ours disagrees" in printed
    assert next(tmp_path.glob("*.md")).read_text() == printed
    assert not list(tmp_path.glob("*.svg"))


def test_no_run_is_overwritten_and_an_interrupted_one_keeps_its_cases(run, tmp_path):
    for name in ("one", "two"):
        with pytest.raises(KeyboardInterrupt):
            run(Case(name, contest), Case("stopped", partial(raises, KeyboardInterrupt())))
    saved = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("*.json"))]
    assert [each["results"][0]["case"] for each in saved] == ["one", "two"]


def test_the_target_goes_to_the_fastest_library_that_computes_the_same(monkeypatch):
    seconds = {"ours": 4, "ours too": 1, "for scale": 2, "slow": 9, "quick": 5}
    peers = dict.fromkeys(list(seconds)[1:], lambda: 0)
    monkeypatch.setattr(
        harness, "_sample", lambda *_, **__: {n: [t, t] for n, t in seconds.items()}
    )
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    case = Case("", lambda _: Contest(lambda: 0, peers, unchecked=["for scale"]), {FASTEST: 1.4})
    rows = harness.measure(case, torch.device("cpu"), 0)
    assert [(r.peer, r.ratio, r.target) for r in rows if r.fastest or r.target] == [
        ("quick", 1.25, 1.4)
    ]


def test_telemetry_is_off_before_a_peer_is_imported(tmp_path, monkeypatch):
    (tmp_path / "openvino_telemetry.py").touch()
    (tmp_path / "talkative_peer.py").write_text(
        "import os\nswitch = os.environ['ORT_DISABLE_TELEMETRY']\n"
        "try:\n    import openvino_telemetry as sender\nexcept ImportError:\n    sender = None\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    peer = cpu_peers.import_without_telemetry("talkative_peer")
    assert (peer.switch, peer.sender) == ("1", None)


@pytest.mark.backends("npu")
def test_on_a_card_inputs_take_turns_and_a_replay_is_timed_beside_the_model(device):
    calls = []

    def prepare(device):
        x, number = torch.ones(8, device=device), len(calls)
        calls.append(0)

        def ours():
            calls[number] += 1
            return torch.ops.ascend.pows(x, 2.0)

        return Contest(ours, {"torch": x.square}, min_bytes=64)

    (row,) = harness.measure(Case("case", prepare), device, 0, smoke=True)
    # Two copies each run eagerly and are captured. The first is checked. The model has a third.
    assert calls == [3, 2, 1]
    assert {"ours replayed, µs", "modelled, µs", "replayed ratio"} <= {
        cell.strip() for cell in report.timed_table([row]).split("|")
    }
    l2_bytes = torch.npu.get_device_properties(device).L2_cache_size
    assert card.copies_to_outgrow_l2(l2_bytes * 7 // 10, device) == 3


def test_a_busy_machine_is_mentioned(monkeypatch):
    readings = iter([(0, 0), (10, 0.1), (20, 10.1), (30, 10.2)])  # Seconds: ours, and others'.
    monkeypatch.setattr(conditions.LoadMeter, "_read", lambda _: next(readings))
    monkeypatch.setattr(conditions.os, "cpu_count", lambda: 2)
    meter = conditions.LoadMeter()
    assert meter.warning() is None
    assert "in 1 of 2 cases" in meter.warning()
    assert "in 1 of 3 cases" in meter.warning()


@pytest.mark.parametrize(("ratio", "red"), [(0.8, True), (1.2, False)])
def test_the_chart_shows_a_loss_in_red(tmp_path, ratio, red):
    pytest.importorskip("matplotlib")
    row = Timing("case", "peer", 1, ratio, 0.1, 0.1, ratio, (0.7, 1.3), None, None, None)
    report.draw_chart([row], "conditions", tmp_path / "chart.svg")
    assert ("#d62728" in (tmp_path / "chart.svg").read_text()) == red
