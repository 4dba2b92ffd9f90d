"""Sums and maxima against torch's. The mean and the minimum run the same kernels."""

from __future__ import annotations

from functools import partial

import torch

from .harness import Case, Contest, describe, random_tensor, shrunk

_SHAPE = (4096, 1024)
_AXES = {"first axis": 0, "last axis": -1, "all axes": None}
_FLOAT32_TARGETS = {"first axis": {"torch": 2.0}, "last axis": {"torch": 0.9}}


def _prepare(
    shape: tuple[int, int], op: str, dtype: torch.dtype, dim: int | None, device: torch.device
) -> Contest:
    x = random_tensor(shape, dtype, device)
    peer = partial(torch.sum, dtype=dtype) if op == "reduce_sum" else torch.amax
    dims = (0, 1) if dim is None else dim
    contest = partial(
        Contest,
        ours=partial(getattr(torch.ops.ascend, op), x, dim),
        peers={"torch": partial(peer, x, dims)},
        min_bytes=x.nbytes + peer(x, dims).nbytes,
    )
    if op == "reduce_max" or not dtype.is_floating_point:
        return contest()
    # Terms cancel, so two orders of summation differ by a share of the terms, not of the result.
    terms = x.numel() if dim is None else shape[dim]
    tolerance = {"rtol": 2 * torch.finfo(dtype).eps, "atol": 32 * terms**0.5 * torch.finfo().eps}
    return contest(check=partial(torch.testing.assert_close, **tolerance))


CASES = [
    Case(
        f"{op} {axis} {describe(_SHAPE, dtype)}",
        partial(_prepare, _SHAPE, op, dtype, dim),
        _FLOAT32_TARGETS.get(axis, {}) if dtype is torch.float32 else {},
        ("cpu", "npu", "sim") if dtype.is_floating_point else ("npu", "sim"),
        partial(_prepare, shrunk(_SHAPE), op, dtype, dim),
    )
    for op in ("reduce_sum", "reduce_max")
    for dtype in (torch.float32, torch.bfloat16, torch.int32)
    for axis, dim in _AXES.items()
    if dim is not None or dtype is torch.float32
]
