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
Choice = Callable[[list[Case]], list[Case]]  # Which of an op's cases a target runs.


def run() -> bool:
    """Whether everything passed. Rows appear as they finish, in case a kernel hangs."""
    by_op: dict[str, list[Case]] = {}
    for case in cases():
        by_op.setdefault(case.op, []).append(case)
    if npu.cards():
        torch.empty(1, device="npu")  # What torch_npu says at its start stays out of the table.
    print(f"\n| {'where':<19} | {'op':<24} | cases | worst error / allowed | result |")
    print(f"|{'-' * 21}|{'-' * 26}|------:|----------------------:|--------|")
    failures = []
    for where, target, choose in _targets():
        for op, group in ((op, choose(group)) for op, group in by_op.items() if choose(group)):
            print(f"| {where:<19} | {op:<24} |", end="", flush=True)
            results = [_attempt(case, target) for case in group]
            failed = [f"{where}, {op}, {reason}" for _, reason in results if reason]
            worst = max(error for error, _ in results)
            print(f" {len(group):>5} | {worst:>21.2f} | {'FAILED' if failed else 'ok':<6} |")
            failures += failed
    print("", *failures, f"{len(failures)} cases failed" if failures else "all passed", sep="\n")
    return not failures


def _targets() -> Iterator[tuple[str, Target, Choice]]:
    for backend in CPU_BACKENDS:
        if not libraries.why_missing(backend):
            yield backend, partial(_on_cpu, backend), list
    for index in npu.cards():  # The current card stays npu:0, so the others test the guard.
        device = f"npu:{index}"
        yield device, partial(_on_card, device), list
        yield f"{device} side stream", partial(_behind_queued_work, device), lambda group: group[:1]
    if npu.cards():
        yield "npu:0 FRACTAL_NZ", partial(_in_fractal_format, "npu:0"), _half_matrices
        # Last, because a failed capture may leave the card unusable.
        yield "npu:0 graph", partial(_replayed, "npu:0"), list


def _half_matrices(group: list[Case]) -> list[Case]:
    return [c for c in group if c.inputs[0].dtype is torch.float16 and c.inputs[0].dim() == 2]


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
    first, *rest = (tensor.to(device) for tensor in case.inputs)
    return [output.cpu() for output in case.run(npu.in_fractal_format(first), *rest)]


def _replayed(device: str, case: Case) -> Sequence[Tensor]:
    """Captured on zeros, so that whatever is read too early, or not captured, comes out wrong."""
    card = npu.torch_npu().npu
    inputs = [torch.zeros_like(tensor).to(device) for tensor in case.inputs]
    with card.graph(graph := card.NPUGraph()):
        outputs = case.run(*inputs)
    for tensor, values in zip(inputs, case.inputs, strict=True):
        tensor.copy_(values)
    graph.replay()
    return [output.cpu() for output in outputs]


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
