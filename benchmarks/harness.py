"""What a benchmark case is, and how one is checked, timed and modelled."""

from __future__ import annotations

import ctypes
import gc
import platform
import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

import torch_ascend_ops

Call = Callable[[], Any]

OURS = "ours"
_COPY = "copy"
_SAMPLE_SECONDS = 0.005  # A sample repeats a quick call for this long, to dwarf the clock's cost.
_MIN_ROUNDS = 5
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


@dataclass(frozen=True)
class Case:
    name: str
    # Makes the inputs on a device, only once the case is run.
    prepare: Callable[[torch.device], Contest]
    # By peer, the least ratio of its time to ours that we aim for on 2 CPU threads.
    targets: Mapping[str, float] = field(default_factory=dict)
    # The values of --device that it runs under. "sim" runs `ours` once, on CPU tensors.
    devices: Collection[str] = ("cpu", "npu")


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
    tflops: float | None  # Ours.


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


def measure(case: Case, device: torch.device, seconds: float) -> list[Timing | Failure]:
    """Checks ours against each peer, then times those that agree, in turns, for about `seconds`."""
    contest = _prepare(case, device)
    synchronize = torch.get_device_module(device).synchronize
    result, peers, failures = contest.ours(), {}, []
    synchronize()
    for name, peer in contest.peers.items():
        try:
            expected = peer()
            synchronize()
            if name not in contest.unchecked:
                _compare(contest, result, name, expected)
            peers[name] = peer
        except Exception as error:  # The other peers are still worth timing.
            failures.append(Failure.of(case, name, error))
    result = expected = None
    calls = {OURS: contest.ours, **peers}
    if contest.min_bytes is not None:
        source = torch.ones(contest.min_bytes // 8, device=device)
        destination = torch.empty_like(source)
        calls[_COPY] = lambda: destination.copy_(source)
    samples = _sample(calls, synchronize, seconds) if peers else {}
    median = {name: statistics.median(times) for name, times in samples.items()}
    has_targets = device.type == "cpu" and torch.get_num_threads() == 2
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
            target=case.targets.get(peer) if has_targets else None,
            copy_share=median[_COPY] / median[OURS] if _COPY in median else None,
            tflops=contest.flops and contest.flops / median[OURS] / 1e12,
        )
        for peer in peers
    ]
    return [*timings, *failures]


def model(case: Case) -> Modelled:
    """Runs ours once on the host model, and checks it against the cpu backend."""
    contest = _prepare(case, torch.device("cpu"))
    with torch_ascend_ops.use_backend("sim"), torch_ascend_ops.sim.record() as launches:
        result = contest.ours()
    _compare(contest, result, "the cpu backend", contest.ours())
    traffic = sum(launch.gm_read_bytes + launch.gm_written_bytes for launch in launches)
    cycles = sum(launch.cycles for launch in launches)
    microseconds = sum(launch.cycles / launch.megahertz for launch in launches)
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


def _prepare(case: Case, device: torch.device) -> Contest:
    torch.manual_seed(0)
    torch.compiler.reset()  # Or a compiled peer would turn dynamic, then eager, as shapes pile up.
    return case.prepare(device)


def _compare(contest: Contest, result: Any, peer: str, expected: Any) -> None:
    try:
        contest.check(result, expected)
    except AssertionError as error:
        raise AssertionError(f"ours disagrees with {peer}: {error}") from None


def _sample(calls: Mapping[str, Call], synchronize: Call, seconds: float) -> dict[str, list[float]]:
    """Seconds per call, once per round. Taking turns spreads the machine's noise over everyone."""

    def clock(call: Call, repeats: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        synchronize()
        return (time.perf_counter() - start) / repeats

    warmed_up = {name: min(clock(call, 1) for _ in range(3)) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls}
    order = list(calls)
    gc.disable()
    try:
        deadline = time.perf_counter() + seconds
        while len(samples[OURS]) < _MIN_ROUNDS or time.perf_counter() < deadline:
            for name in order:
                repeats = int(_SAMPLE_SECONDS / warmed_up[name])
                if repeats:
                    calls[name]()  # Wins the caches back from whoever ran last.
                samples[name].append(clock(calls[name], repeats or 1))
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
