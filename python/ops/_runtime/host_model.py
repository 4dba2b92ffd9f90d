"""A launch on the host model: the chip, the bytes that it may touch, and who is told of it."""

from __future__ import annotations

import ctypes
import json
import threading
from array import array
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from .chips import MODELLED, Chip

_Interrupted = ctypes.CFUNCTYPE(ctypes.c_int)

# For each instruction of a launch: its core, pipe, call, source line, first and last cycle, and the
# first and last cycle of its wait.
Timeline = list[list[Any]]


class Recorder(NamedTuple):
    """The innermost one chooses the chip. Each is given the figures of every launch."""

    chip: Chip
    wants_timeline: bool
    add: Callable[[dict[str, Any], Timeline], None]


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.recorders: list[Recorder] = []


_state = _ThreadState()


@contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    _state.recorders.append(recorder)
    try:
        yield
    finally:
        _state.recorders.pop()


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


def current_chip() -> Chip:
    return _state.recorders[-1].chip if _state.recorders else MODELLED[24]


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
def launching(
    library: ctypes.CDLL,
    tensors: Sequence[torch.Tensor],
    *,
    workspace: bool = False,
    kernel: str | None = None,
) -> Iterator[Chip]:
    """Lets the kernels of `library` touch `tensors`, the last of which may be the workspace.

    `kernel` replaces the name under which they are recorded.
    """
    recorders, chip = _state.recorders, current_chip()
    regions = [
        _region(tensor, workspace and index == len(tensors) - 1)
        for index, tensor in enumerate(tensors)
        if tensor.numel()
    ]
    detail = bool(recorders) + any(recorder.wants_timeline for recorder in recorders)
    numbers = [chip.cube_cores, chip.cores, chip.l2_bytes, detail, len(regions)]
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
            timeline = fields.pop("events")
            fields["kernel"] = kernel or fields["kernel"]
            for recorder in recorders:
                recorder.add(fields, timeline)
