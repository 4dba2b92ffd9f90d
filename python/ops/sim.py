"""The host model of an Atlas A2, which runs the Ascend C kernels as backend `sim`.

Cycles are modelled from documented rates. They are not measurements of a card.
"""

from __future__ import annotations

import ctypes
import json
import os
import threading
from array import array
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ._runtime.chips import MODELLED, Chip

__all__ = ["Launch", "record"]

_Interrupted = ctypes.CFUNCTYPE(ctypes.c_int)


@dataclass(frozen=True)
class Launch:
    """One kernel launch on the host model. It starts with an empty L2 and has no launch cost."""

    kernel: str
    cores: int
    """The cube and vector cores that did any work."""
    gm_read_bytes: int
    gm_written_bytes: int
    cycles: int
    roofline_cycles: int | None
    """The least that the operation's own bytes and arithmetic take on the whole chip. None for a
    kernel of your own, whose least work the model cannot know."""
    pipe_cycles: dict[str, int]
    """For each of S, V, M, MTE1, MTE2, MTE3 and FIX, its busy cycles on its busiest core."""
    megahertz: int
    unordered_atomics: int = 0
    """Atomic float additions whose order against an earlier one to the same bytes is not fixed.
    With none, a card gives the same sums on every run."""


@dataclass
class _Recording:
    cube_cores: int
    traced: bool
    launches: list[Launch] = field(default_factory=list)
    events: list[list[Any]] = field(default_factory=list)  # For each launch.


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.recordings: list[_Recording] = []


_state = _ThreadState()


@contextmanager
def record(
    *, cube_cores: int = 24, trace: str | os.PathLike[str] | None = None
) -> Iterator[list[Launch]]:
    """Collects the launches that this thread makes on the host model.

    Args:
        cube_cores: the modelled part, 20 or 24. Each cube core comes with two vector cores.
        trace: a JSON file to write the launches' timelines to, for Perfetto to open.
    """
    if cube_cores not in MODELLED:
        raise ValueError(f"cube_cores must be 20 or 24, got {cube_cores!r}")
    recording = _Recording(cube_cores, trace is not None)
    _state.recordings.append(recording)
    try:
        yield recording.launches
    finally:
        _state.recordings.pop()
    if trace is not None:
        Path(trace).write_text(json.dumps({"traceEvents": _trace_events(recording)}))


def _trace_events(recording: _Recording) -> list[dict[str, Any]]:
    """Chrome's trace format, with a process for each core and a thread for each of its pipes."""
    cores: dict[str, int] = {}
    pipes: dict[tuple[str, str], int] = {}
    events: list[dict[str, Any]] = []
    elapsed = 0.0
    for launch, instructions in zip(recording.launches, recording.events, strict=True):
        for core, pipe, call, source, start, end in instructions:
            # Whole nanoseconds, so that rounding cannot make neighbours overlap.
            begin, finish = (round(elapsed + 1e3 * t / launch.megahertz) for t in (start, end))
            events.append(
                {
                    "ph": "X",
                    "name": call,
                    "pid": cores.setdefault(core, len(cores) + 1),
                    "tid": pipes.setdefault((core, pipe), len(pipes) + 1000),
                    "ts": begin / 1e3,
                    "dur": (finish - begin) / 1e3,
                    "args": {"kernel": launch.kernel, "source": source, "cycles": end - start},
                }
            )
        elapsed += 1e3 * launch.cycles / launch.megahertz
    for (core, pipe), tid in pipes.items():
        track = {"ph": "M", "pid": cores[core], "tid": tid}
        events.append({**track, "name": "process_name", "args": {"name": f"{core} (modelled)"}})
        events.append({**track, "name": "thread_name", "args": {"name": pipe}})
    return events


def _region(tensor: torch.Tensor, is_workspace: bool) -> list[int]:
    """The bytes that belong to `tensor`, in the form that ascend_ops_sim_begin reads."""
    itemsize = tensor.element_size()
    run = span = itemsize
    axes: list[int] = []
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size == 1 or stride == 0:
            continue
        pitch = stride * itemsize
        overlaps, continues = pitch < span, pitch == run
        span += (size - 1) * pitch
        if overlaps or continues:
            run, axes = span, []
        else:
            axes = [size, pitch, *axes]
    start = tensor.data_ptr()
    allocation = start - int(tensor.storage_offset()) * itemsize
    return [is_workspace, allocation, start, run, len(axes) // 2, *axes]


def _chip() -> Chip:
    return MODELLED[_state.recordings[-1].cube_cores if _state.recordings else 24]


def _watch_signals(caught: list[BaseException]) -> Generator[int, None, None]:
    """The model resumes this during a long launch, so that Python's signal handlers can run.

    As a generator it is already inside `try` when one raises. ctypes would swallow the exception.
    """
    try:
        while True:
            yield 0
    except GeneratorExit:
        raise
    except BaseException as error:
        caught.append(error)
    while True:
        yield 1


@contextmanager
def _launching(
    library: ctypes.CDLL,
    tensors: Sequence[torch.Tensor],
    *,
    workspace: bool = False,
    kernel: str | None = None,
) -> Iterator[Chip]:
    """Lets the kernels of `library` touch `tensors`, the last of which may be the workspace.

    `kernel` replaces the name under which they are recorded.
    """
    recordings, chip = _state.recordings, _chip()
    regions = [
        _region(tensor, workspace and index == len(tensors) - 1)
        for index, tensor in enumerate(tensors)
        if tensor.numel()
    ]
    numbers = [chip.cube_cores, chip.cores, chip.l2_bytes]
    numbers += [bool(recordings) + any(recording.traced for recording in recordings), len(regions)]
    words = array("q", [*numbers, *(word for region in regions for word in region)])
    caught: list[BaseException] = []
    watcher = _watch_signals(caught)
    next(watcher)
    interrupted = _Interrupted(watcher.__next__)
    library.ascend_ops_sim_end.restype = ctypes.c_char_p
    try:
        library.ascend_ops_sim_begin(ctypes.c_void_p(words.buffer_info()[0]), interrupted)
        yield chip
    finally:
        report = library.ascend_ops_sim_end()
        if caught:
            raise caught[0] from None
        for line in report.splitlines():
            fields = json.loads(line.decode(errors="replace"))
            events = fields.pop("events")
            fields["kernel"] = kernel or fields["kernel"]
            for recording in recordings:
                recording.launches.append(Launch(**fields))
                recording.events.append(events if recording.traced else [])
