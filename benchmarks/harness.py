"""What a benchmark case is, and how one is checked, timed and modelled."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import math
import platform
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

import torch_ascend_ops
from torch_ascend_ops.sim import Launch

from . import card

Call = Callable[[], Any]

OURS = "ours"  # Peers that are our own calls have names that start with this too.
FASTEST = "the fastest peer"
_COPY = "copy"
_SAMPLE_SECONDS = 0.005  # A sample repeats a quick call for this long, to dwarf the clock's cost.
_MIN_ROUNDS = 5
_MOST_MODELLED_FLOPS = 2e11  # Beside a measurement. More would take the host model minutes.
_CUBE_FLOPS_PER_CYCLE = 24 * 2 * 16**3  # The modelled part's 24 cubes.


@dataclass(frozen=True)
class Contest:
    """Our call and its peers, on the same inputs."""

    ours: Call
    peers: Mapping[str, Call]
    # What the op has to read and write, once each. None if memory is not what limits it.
    min_bytes: int | None = None
    # (our result, a peer's result): raises AssertionError unless they agree.
    check: Callable[[Any, Any], None] = torch.testing.assert_close
    # Peers that are shown for scale but compute something else.
    unchecked: Collection[str] = ()
    # Of the matrix products, over visible scores only.
    flops: int | None = None
    # On a CPU, makes a context that `ours` runs in and the peers do not. Entering it is not timed.
    around_ours: Call = contextlib.nullcontext


@dataclass(frozen=True)
class Case:
    name: str
    # Makes the inputs on a device, only once the case is run.
    prepare: Callable[[torch.device], Contest]
    # By peer, the least ratio of its time to ours that we aim for on 2 CPU threads. FASTEST
    # stands for the quickest of the other libraries that compute the same.
    targets: Mapping[str, float] = field(default_factory=dict)
    # The values of --device that it runs under. "sim" runs `ours` once, on CPU tensors.
    devices: Collection[str] = ("cpu", "npu")
    # The same on small inputs, for --smoke.
    prepare_small: Callable[[torch.device], Contest] | None = None


@dataclass(frozen=True)
class Timing:
    """One row of the timed table."""

    case: str
    peer: str
    ours_us: float  # Medians.
    peer_us: float
    ours_spread: float  # The interquartile range over the median.
    peer_spread: float
    ratio: float  # Above 1, ours is faster.
    ratio_quartiles: tuple[float, float]  # Of the rounds' own ratios.
    target: float | None
    # Our bytes per second over those of a copy that moves as many, and so meets the same caches.
    copy_share: float | None
    tflops: float | None  # Ours. On a card, these two follow from the replayed times.
    # On a card: the device's time alone, from the replay of a graph, and the host model's for ours.
    ours_replayed_us: float | None = None
    peer_replayed_us: float | None = None
    modelled_us: float | None = None
    fastest: bool = False  # Whether this peer is the quickest of several such libraries.


@dataclass(frozen=True)
class Modelled:
    """One row of the modelled table, summed over the launches of one call."""

    case: str
    cores: int
    traffic_over_minimum: float | None
    cycles: float
    cycles_over_roofline: float | None
    microseconds: float
    terabytes_per_second: float | None  # Counting the minimum only.
    cube_share: float | None  # Of the cubes' peak for 16-bit floats.


@dataclass(frozen=True)
class Failure:
    """A case that raised, or a peer that raised or disagreed."""

    case: str
    peer: str | None
    error: str

    @classmethod
    def of(cls, case: Case, peer: str | None, error: Exception) -> Failure:
        return cls(case.name, peer, " ".join(f"{type(error).__name__}: {error}".split()))


def shrunk(shape: Sequence[int]) -> tuple[Any, ...]:
    """For a case's `prepare_small`."""
    return tuple(min(size, 128) for size in shape)


def describe(shape: Sequence[int], dtype: torch.dtype) -> str:
    """For a case's name: "128x512 float32"."""
    return f"{'x'.join(map(str, shape))} {str(dtype).removeprefix('torch.')}"


def random_tensor(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """The same values on every device."""
    values = torch.randn(shape) if dtype.is_floating_point else torch.randint(-1000, 1000, shape)
    return values.to(device, dtype)


def keep_freed_memory() -> None:
    """Stops glibc from handing freed blocks back to the kernel.

    Otherwise the history of the heap decides whose outputs page-fault on every call, which can
    cost more than the op. This helps the peers most, since they allocate more.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)


def measure(
    case: Case, device: torch.device, seconds: float, smoke: bool = False
) -> list[Timing | Failure]:
    """Checks ours against each peer, then times those that agree, in turns, for about `seconds`.

    With `smoke`, it repeats nothing.
    """
    with card.own_stream(device):
        contest = _prepare(case, device)
        peers, failures = _agreeing_peers(case, contest, device)
        if not peers:
            return [*failures]
        copies = 1
        if device.type == "npu" and contest.min_bytes:
            copies = 2 if smoke else card.copies_to_outgrow_l2(contest.min_bytes, device)
        contests = [contest, *(case.prepare(device) for _ in range(copies - 1))]
        each = [_calls(one, peers, device) for one in contests]
        calls = {name: _in_turn([one[name] for one in each]) for name in each[0]}
        sample = partial(_sample, contest.around_ours, device=device, seconds=seconds, smoke=smoke)
        samples = sample(calls)
        median = {name: statistics.median(times) / copies for name, times in samples.items()}
        replayed: dict[str, float] = {}
        modelled = None
        if device.type == "npu":
            replays, counts = {}, {}
            for name, call in calls.items():
                with _recorded(failures, case, f"{name} in a graph"):
                    repeats = 1 if smoke else math.ceil(_SAMPLE_SECONDS / (median[name] * copies))
                    replays[name], counts[name] = card.replay_of(call, repeats), repeats * copies
            replayed = {n: statistics.median(t) / counts[n] for n, t in sample(replays).items()}
            if (contest.flops or 0) <= _MOST_MODELLED_FLOPS:
                with _recorded(failures, case, "the host model"):
                    ours = _prepare(case, torch.device("cpu")).ours
                    modelled = _microseconds(_on_the_model(ours, card.cube_cores(device))[1])
    has_targets = device.type == "cpu" and torch.get_num_threads() == 2 and not smoke
    on_device = replayed if replayed.keys() == median.keys() else median
    rivals = [peer for peer in peers if peer not in contest.unchecked and not peer.startswith(OURS)]
    fastest = min(rivals, key=median.__getitem__, default=None)
    targets = {fastest if peer == FASTEST else peer: ratio for peer, ratio in case.targets.items()}
    timings = [
        Timing(
            case=case.name,
            peer=peer,
            ours_us=median[OURS] * 1e6,
            peer_us=median[peer] * 1e6,
            ours_spread=_spread(samples[OURS]),
            peer_spread=_spread(samples[peer]),
            ratio=median[peer] / median[OURS],
            ratio_quartiles=_ratio_quartiles(samples[peer], samples[OURS]),
            target=targets.get(peer) if has_targets else None,
            copy_share=on_device[_COPY] / on_device[OURS] if _COPY in on_device else None,
            tflops=contest.flops and contest.flops / on_device[OURS] / 1e12,
            ours_replayed_us=replayed[OURS] * 1e6 if OURS in replayed else None,
            peer_replayed_us=replayed[peer] * 1e6 if peer in replayed else None,
            modelled_us=modelled,
            fastest=peer == fastest and len(rivals) > 1,
        )
        for peer in peers
    ]
    return [*timings, *failures]


def model(case: Case) -> Modelled:
    """Runs ours once on the host model, and checks it against the cpu backend."""
    contest = _prepare(case, torch.device("cpu"))
    result, launches = _on_the_model(contest.ours)
    _compare(contest, result, "the cpu backend", contest.ours())
    traffic = sum(launch.gm_read_bytes + launch.gm_written_bytes for launch in launches)
    cycles = sum(launch.cycles for launch in launches)
    microseconds = _microseconds(launches)
    roofline = sum(launch.roofline_cycles or 0 for launch in launches)
    longest = max(launches, key=lambda launch: launch.cycles)
    return Modelled(
        case=case.name,
        cores=max(launch.cores for launch in launches),
        traffic_over_minimum=traffic / contest.min_bytes if contest.min_bytes else None,
        cycles=cycles,
        cycles_over_roofline=cycles / roofline if longest.roofline_cycles else None,
        microseconds=microseconds,
        terabytes_per_second=contest.min_bytes and contest.min_bytes / microseconds / 1e6,
        cube_share=contest.flops and contest.flops / (cycles * _CUBE_FLOPS_PER_CYCLE),
    )


def _on_the_model(call: Call, cube_cores: int = 24) -> tuple[Any, list[Launch]]:
    record = torch_ascend_ops.sim.record(cube_cores=cube_cores)
    with torch_ascend_ops.use_backend("sim"), record as launches:
        return call(), launches


def _microseconds(launches: Sequence[Launch]) -> float:
    return sum(launch.cycles / launch.megahertz for launch in launches)


@contextlib.contextmanager
def _recorded(failures: list[Failure], case: Case, peer: str) -> Iterator[None]:
    """Adds any error to `failures`, since the rest of the case is still worth timing."""
    try:
        yield
    except Exception as error:
        failures.append(Failure.of(case, peer, error))


def _agreeing_peers(
    case: Case, contest: Contest, device: torch.device
) -> tuple[list[str], list[Failure]]:
    synchronize = torch.get_device_module(device).synchronize
    with contest.around_ours():
        result, peers, failures = contest.ours(), [], list[Failure]()
    synchronize()
    for name, peer in contest.peers.items():
        with _recorded(failures, case, name):
            expected = peer()
            synchronize()
            if name not in contest.unchecked:
                _compare(contest, result, name, expected)
            peers.append(name)
    return peers, failures


def _calls(contest: Contest, peers: Sequence[str], device: torch.device) -> dict[str, Call]:
    calls = {OURS: contest.ours, **{name: contest.peers[name] for name in peers}}
    if contest.min_bytes is not None:
        source = torch.ones(contest.min_bytes // 8, device=device)
        calls[_COPY] = partial(torch.empty_like(source).copy_, source)
    return calls


def _in_turn(calls: Sequence[Call]) -> Call:
    def each() -> None:
        for call in calls:
            call()

    return each if len(calls) > 1 else calls[0]


def _prepare(case: Case, device: torch.device) -> Contest:
    torch.manual_seed(0)
    torch.compiler.reset()  # Or a compiled peer would turn dynamic, then eager, as shapes pile up.
    return case.prepare(device)


def _compare(contest: Contest, result: Any, peer: str, expected: Any) -> None:
    try:
        contest.check(result, expected)
    except AssertionError as error:
        raise AssertionError(f"ours disagrees with {peer}: {error}") from None


def _sample(
    around_ours: Call, calls: Mapping[str, Call], device: torch.device, seconds: float, smoke: bool
) -> dict[str, list[float]]:
    """Seconds per call, once per round. Taking turns spreads the machine's noise over everyone."""
    synchronize = torch.get_device_module(device).synchronize

    def clock(name: str, repeats: int, untimed: int = 0) -> float:
        with around_ours() if name == OURS else contextlib.nullcontext():
            call = calls[name]
            for _ in range(untimed):
                call()
            synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            synchronize()
            return (time.perf_counter() - start) / repeats

    if smoke or not calls:
        return {name: [clock(name, 1)] * 2 for name in calls}  # Quartiles need two.
    warmed_up = {name: min(clock(name, 1) for _ in range(3)) for name in calls}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    order = list(calls)
    gc.disable()
    try:
        deadline = time.perf_counter() + seconds
        while len(samples[order[0]]) < _MIN_ROUNDS or time.perf_counter() < deadline:
            for name in order:
                repeats = int(_SAMPLE_SECONDS / warmed_up[name])
                # Untimed calls win back the caches, and wake the threads.
                samples[name].append(clock(name, repeats or 1, untimed=repeats))
            order.reverse()
    finally:
        gc.enable()
    return samples


def _spread(times: list[float]) -> float:
    low, median, high = statistics.quantiles(times, n=4)
    return (high - low) / median


def _ratio_quartiles(peer: list[float], ours: list[float]) -> tuple[float, float]:
    low, _, high = statistics.quantiles([a / b for a, b in zip(peer, ours, strict=True)], n=4)
    return low, high
