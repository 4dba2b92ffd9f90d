"""The host model of an Atlas A2, which runs the Ascend C kernels as backend `sim`.

Cycles are modelled from documented rates. They are not measurements of a card.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ._runtime import host_model
from ._runtime.chips import MODELLED

__all__ = ["Launch", "Line", "Lines", "record"]


class Line(NamedTuple):
    """What one source line costs one pipe, summed over the cores."""

    file: str
    line: int
    pipe: str
    cycles: int
    bank_conflict_cycles: int
    """The part of `cycles` that conflicts between UB's banks cost."""
    wait_cycles: int
    """Beside `cycles`: how long the pipe stood idle while this line waited for another pipe or
    core."""


class Lines(list[Line]):
    """A launch's lines, dearest first. `print` shows them as a table."""

    def __str__(self) -> str:
        rows = [("line", "pipe", "cycles", "bank conflicts", "waits")]
        for file, line, pipe, cycles, conflicts, waits in self:
            place = f"{Path(file).name}:{line}"
            rows.append((place, pipe, f"{cycles:,}", f"{conflicts:,}", f"{waits:,}"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map("{:{}{}}".format, row, "<<>>>", widths)) for row in rows)


@dataclass(frozen=True)
class Launch:
    """One kernel launch on the host model. It starts with an empty L2."""

    kernel: str
    cores: int
    """The cube and vector cores that did any work."""
    gm_read_bytes: int
    gm_written_bytes: int
    cycles: int
    startup_cycles: int
    """The part of `cycles` that passes before the last core starts. The others start earlier."""
    roofline_cycles: int | None
    """The least that the operation's own bytes and arithmetic take on the whole chip. None for a
    kernel of your own, whose least work the model cannot know."""
    pipe_cycles: dict[str, int]
    """For each of S, V, M, MTE1, MTE2, MTE3 and FIX, its busy cycles on its busiest core."""
    megahertz: int
    unordered_atomics: int = 0
    """Atomic float additions whose order against an earlier one to the same bytes is not fixed.
    With none, a card gives the same sums on every run."""
    lines: Lines = field(default_factory=Lines, repr=False, compare=False)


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
    launches: list[Launch] = []
    timelines: list[host_model.Timeline] = []

    def add(fields: dict[str, Any], timeline: host_model.Timeline) -> None:
        lines = sorted(map(Line._make, fields["lines"]), key=lambda line: -line.cycles)
        launches.append(Launch(**{**fields, "lines": Lines(lines)}))
        timelines.append(timeline if trace is not None else [])

    with host_model.recording(host_model.Recorder(MODELLED[cube_cores], trace is not None, add)):
        yield launches
    if trace is not None:
        Path(trace).write_text(json.dumps({"traceEvents": _trace_events(launches, timelines)}))


def _trace_events(
    launches: list[Launch], timelines: list[host_model.Timeline]
) -> list[dict[str, Any]]:
    """Chrome's trace format, with a process for each core and a thread for each of its pipes."""
    cores: dict[str, int] = {}
    pipes: dict[tuple[str, str], int] = {}
    events: list[dict[str, Any]] = []
    waits: list[dict[str, Any]] = []
    elapsed = 0.0
    for launch, instructions in zip(launches, timelines, strict=True):
        for core, pipe, call, source, *times in instructions:
            start, end, idle, ready = times
            # Whole nanoseconds, so that rounding cannot make neighbours overlap.
            begin, finish, *wait = (round(elapsed + 1e3 * t / launch.megahertz) for t in times)
            track = {
                "pid": cores.setdefault(core, len(cores) + 1),
                "tid": pipes.setdefault((core, pipe), len(pipes) + 1000),
            }
            args = {"kernel": launch.kernel, "source": source, "cycles": end - start}
            span = {"ph": "X", "name": call, "ts": begin / 1e3, "dur": (finish - begin) / 1e3}
            events.append({**span, **track, "args": args})
            if wait[0] < wait[1]:  # As a pair, so that the complete events are the work alone.
                mark = {"name": "wait", "cat": "wait", **track}
                args = {**args, "cycles": ready - idle, "call": call}
                waits.append({**mark, "ph": "B", "ts": wait[0] / 1e3, "args": args})
                waits.append({**mark, "ph": "E", "ts": wait[1] / 1e3})
        elapsed += 1e3 * launch.cycles / launch.megahertz
    for (core, pipe), tid in pipes.items():
        about = {"ph": "M", "pid": cores[core], "tid": tid}
        events.append({**about, "name": "process_name", "args": {"name": f"{core} (modelled)"}})
        events.append({**about, "name": "thread_name", "args": {"name": pipe}})
    return events + waits
