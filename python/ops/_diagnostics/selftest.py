"""Runs the self-test's cases on every backend and card, and prints a Markdown table."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from .._runtime import libraries, npu
from .._runtime.backend import CPU_BACKENDS, use_backend
from .case import Case
from .cases import cases

Target = Callable[[Case], Sequence[Tensor]]
_FRACTAL_NZ = 29


def run() -> bool:
    """Whether everything passed. Rows appear as they finish, in case a kernel hangs."""
    by_op: dict[str, list[Case]] = {}
    for case in cases():
        by_op.setdefault(case.op, []).append(case)
    print(f"\n| {'where':<19} | {'op':<24} | cases | worst error / allowed | result |")
    print(f"|{'-' * 21}|{'-' * 26}|------:|----------------------:|--------|")
    failures = []
    for where, target in _targets():
        for op, group in by_op.items():
            print(f"| {where:<19} | {op:<24} |", end="", flush=True)
            results = [_attempt(case, target) for case in group]
            failed = [f"{where}, {op}, {reason}" for _, reason in results if reason]
            worst = max(error for error, _ in results)
            print(f" {len(group):>5} | {worst:>21.2f} | {'FAILED' if failed else 'ok':<6} |")
            failures += failed
    print("", *failures, f"{len(failures)} cases failed" if failures else "all passed", sep="\n")
    return not failures


def _targets() -> Iterator[tuple[str, Target]]:
    for backend in CPU_BACKENDS:
        if not libraries.why_missing(backend):
            yield backend, partial(_on_cpu, backend)
    for index in npu.cards():  # The current card stays npu:0, so the others test the guard.
        device = f"npu:{index}"
        yield device, partial(_on_card, device)
        yield f"{device} side stream", partial(_behind_queued_work, device)
        if index == 0:
            yield f"{device} FRACTAL_NZ", partial(_in_fractal_format, device)


def _on_cpu(backend: str, case: Case) -> Sequence[Tensor]:
    with use_backend(backend):
        return case.run(*(tensor.clone() for tensor in case.inputs))


def _on_card(device: str, case: Case) -> Sequence[Tensor]:
    return [output.cpu() for output in case.run(*(tensor.to(device) for tensor in case.inputs))]


def _behind_queued_work(device: str, case: Case) -> Sequence[Tensor]:
    """A launch that jumps torch_npu's queue, or takes the wrong stream, reads zeros."""
    card = npu.torch_npu().npu
    sources = [tensor.to(device) for tensor in case.inputs]
    inputs = [torch.zeros_like(source) for source in sources]
    delay = torch.ones(1 << 24, device=device)
    card.synchronize(device)
    with card.stream(card.Stream(device)):
        for _ in range(20):
            delay.add_(1)
        for tensor, source in zip(inputs, sources, strict=True):
            tensor.copy_(source)
        return [output.cpu() for output in case.run(*inputs)]


def _in_fractal_format(device: str, case: Case) -> Sequence[Tensor]:
    torch_npu = npu.torch_npu()
    torch_npu.npu.config.allow_internal_format = True
    first, *rest = (tensor.to(device) for tensor in case.inputs)
    if first.dtype is torch.float16 and first.dim() == 2:
        first = torch_npu.npu_format_cast(first, _FRACTAL_NZ)
    return [output.cpu() for output in case.run(first, *rest)]


def _attempt(case: Case, target: Target) -> tuple[float, str | None]:
    """The worst error as a share of what is allowed, and what went wrong, if anything."""
    try:
        pairs = zip(target(case), case.expected, strict=True)
        worst = max(_share_of_tolerance(actual, wanted, case.tolerance) for actual, wanted in pairs)
    except Exception as error:  # Whatever it is belongs in the report.
        return math.inf, f"{case.label}: {type(error).__name__}: {error}"
    return worst, None if worst <= 1 else f"{case.label}: {worst:.3g} times the allowed error"


def _share_of_tolerance(actual: Tensor, expected: Tensor, tolerance: float) -> float:
    if actual.shape != expected.shape:
        raise AssertionError(f"shape {list(actual.shape)}, expected {list(expected.shape)}")
    rounding = torch.finfo(actual.dtype).eps if actual.is_floating_point() else 0.0
    actual, expected = actual.detach().double(), expected.double()
    allowed = rounding * expected.abs() + tolerance * (1 + expected.abs())
    share = ((actual - expected).abs() / allowed).nan_to_num(math.inf, math.inf)
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    return share.masked_fill(same, 0).max().item()
