"""What is installed, for a bug report."""

from __future__ import annotations

import platform
from collections.abc import Iterator

import torch

from .. import _versions
from .._runtime import libraries, npu, toolkit


def describe() -> str:
    cann = toolkit.home()
    rows = [
        ("torch-ascend-ops", _versions.installed("torch-ascend-ops") or "not installed"),
        ("torch", torch.__version__),
        ("torch_npu", _versions.installed("torch_npu") or "not installed"),
        ("CANN", f"{_versions.cann() or 'some version'} at {cann.resolve()}" if cann else "none"),
        ("Python", f"{platform.python_version()} on {platform.platform()}"),
        *((f"backend {name}", _state(name)) for name in ("reference", "cpu", "sim", "npu")),
        *_cards(),
        *(("MISMATCH", sentence) for sentence in _versions.mismatches()),
    ]
    return "\n".join(f"{name:<19}{value}" for name, value in rows)


def _state(backend: str) -> str:
    if reason := libraries.why_missing(backend):
        return f"missing: {reason}"
    if backend == "reference":
        return "built"
    try:
        library = libraries.loaded[backend]
    except RuntimeError as error:
        return f"unusable: {error}"
    if backend != "cpu":
        return "built"
    if not library.ascend_ops_cpu_isa():
        return f"unusable: {library.text('ascend_ops_last_error')}"
    return f"built, using {library.text('ascend_ops_cpu_isa')} on {torch.get_num_threads()} threads"


def _cards() -> Iterator[tuple[str, str]]:
    try:
        for index in npu.cards():
            yield f"npu:{index}", npu.torch_npu().npu.get_device_name(index)
        if npu.cards():
            why = npu.why_draining()
            yield "launches", f"drain the task queue: {why}" if why else "join the task queue"
    except Exception as error:  # A broken torch_npu is when the report is needed most.
        yield "cards", f"unusable: {type(error).__name__}: {' '.join(str(error).split())}"
