"""argmax against torch and, on the CPU, NumPy."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import torch

from .harness import Call, Case, Contest, describe, random_tensor, shrunk


def _prepare(shape: tuple[int, int], dtype: torch.dtype, dim: int, device: torch.device) -> Contest:
    x = random_tensor(shape, dtype, device)
    peers: dict[str, Call] = {"torch": partial(torch.argmax, x, dim)}
    if dtype is torch.bfloat16:
        peers["reading it"] = x.view(torch.float32).sum
    if x.is_cpu and dtype is not torch.bfloat16:
        peers["NumPy"] = partial(x.numpy().argmax, dim)
    return Contest(
        ours=partial(torch.ops.ascend.argmax, x, dim),
        peers=peers,
        min_bytes=x.nbytes + x.numel() // shape[dim] * torch.int64.itemsize,
        unchecked=["reading it"],
        check=lambda ours, theirs: torch.testing.assert_close(ours, torch.as_tensor(theirs)),
    )


def _case(
    shape: tuple[int, int],
    dtype: torch.dtype,
    dim: int,
    targets: Mapping[str, float],
    devices: tuple[str, ...] = ("cpu", "npu"),
) -> Case:
    name = f"argmax {'last' if dim else 'first'} axis {describe(shape, dtype)}"
    full, small = (partial(_prepare, size, dtype, dim) for size in (shape, shrunk(shape)))
    return Case(name, full, targets, devices, small)


CASES = [
    _case((32, 151936), torch.float32, -1, {"torch": 12, "NumPy": 2.3}),
    _case((32, 151936), torch.bfloat16, -1, {"torch": 12, "reading it": 0.7}),
    _case((1, 151936), torch.float32, -1, {}, ("cpu", "npu", "sim")),
    _case((4096, 1024), torch.float32, 0, {"torch": 12}, ("cpu", "npu", "sim")),
    _case((4096, 1024), torch.float32, -1, {}, ("cpu", "npu", "sim")),
    *(
        _case((4096, 1024), dtype, dim, {}, ("npu", "sim"))
        for dtype in (torch.bfloat16, torch.int32)
        for dim in (0, -1)
    ),
]
