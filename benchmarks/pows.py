"""pows against torch.pow: the short paths, and exponents on either side of the vector range."""

from __future__ import annotations

from functools import partial

import torch

from .harness import Case, Contest, describe, shrunk

_SHAPE = (4096, 1024)


def _prepare(
    shape: tuple[int, int], exponent: float, dtype: torch.dtype, device: torch.device
) -> Contest:
    x = (torch.rand(shape) * 4 + 0.25).to(device, dtype)
    # For 16-bit x, torch.pow rounds the exponent and its intermediate products to 16 bits.
    rtol = 2e-5 if dtype is torch.float32 else 4 * torch.finfo(dtype).eps
    return Contest(
        ours=partial(torch.ops.ascend.pows, x, exponent),
        peers={"torch": partial(torch.pow, x, exponent)},
        min_bytes=2 * x.nbytes,
        check=partial(torch.testing.assert_close, rtol=rtol, atol=0),
    )


def _case(exponent: float, dtype: torch.dtype, target: float | None = None) -> Case:
    return Case(
        f"pows exponent={exponent} {describe(_SHAPE, dtype)}",
        partial(_prepare, _SHAPE, exponent, dtype),
        {} if target is None else {"torch": target},
        ("cpu", "npu", "sim"),
        partial(_prepare, shrunk(_SHAPE), exponent, dtype),
    )


CASES = [
    *(_case(exponent, torch.float32, 0.9) for exponent in (0, 1, 2, 3, -1, -2, 0.5, -0.5)),
    _case(1.7, torch.float32, 3.0),
    _case(20.5, torch.float32),
    _case(2, torch.bfloat16),
    _case(1.7, torch.bfloat16),
]
