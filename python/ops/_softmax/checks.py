"""What the softmax ops accept."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from .._runtime.checks import FLOATS, check_device, check_dtype, compute_dtype
from .._runtime.layout import overlap, overlaps_itself
from .._runtime.torch_private import check_value
from .reference import NZ_WIDTH

# CANN repeats each statistic over 32 bytes. float64 mirrors float32, so that it can check it.
_REPEATS = {torch.float32: 8, torch.float64: 8, torch.float16: 16, torch.bfloat16: 16}


def leading_shape(x: Tensor, layout: str) -> tuple[int, ...]:
    """[..., M]: one entry per row."""
    shape = tuple(x.shape)
    return shape[:-1] if layout == "nd" else (*shape[:-3], shape[-2])


def check_tile(op: str, x: Tensor, layout: str, valid_cols: int | None) -> None:
    check_dtype(op, "x", x, FLOATS)
    check_rank(op, x.dim(), layout)
    if layout == "nz" and x.shape[-1] != NZ_WIDTH:
        raise ValueError(f"{op}: an nz x must be [..., K/16, M, 16], got shape {list(x.shape)}")
    if valid_cols is not None:
        cols = x.shape[-1] if layout == "nd" else x.shape[-3] * NZ_WIDTH
        for holds in (valid_cols >= 0, valid_cols <= cols):
            check_value(
                holds, lambda: f"{op}: valid_cols must be from 0 to K = {cols}, got {valid_cols}"
            )


def check_rank(op: str, rank: int, layout: str) -> None:
    if layout not in ("nd", "nz"):
        raise ValueError(f'{op}: layout must be "nd" or "nz", got {layout!r}')
    if rank < (1 if layout == "nd" else 3):
        form = "[..., M, K] or [K]" if layout == "nd" else "[..., K/16, M, 16]"
        raise ValueError(f"{op}: an {layout} x must be {form}, got {rank} dimensions")


def check_state(
    op: str, x: Tensor, layout: str, sum: Tensor | None, max: Tensor | None, prefix: str
) -> None:
    """`prefix` turns "sum" and "max" into the op's names for them."""
    if sum is None or max is None:
        if sum is not max:
            given = "max" if sum is None else "sum"
            raise ValueError(f"{op}: give both in_sum and in_max or neither, got only in_{given}")
        return
    dtype, shape = sum.dtype, sum.shape
    check_dtype(op, prefix + "sum", sum, (compute_dtype(x.dtype), x.dtype))
    check_device(op, prefix + "sum", sum, x)
    check_device(op, prefix + "max", max, x)
    leading = leading_shape(x, layout)
    if shape != (*leading, 1) and shape != (*leading, _REPEATS[dtype]):
        raise ValueError(
            f"{op}: {prefix}sum must have shape {[*leading, 1]} or {[*leading, _REPEATS[dtype]]}, "
            f"got {list(shape)}"
        )
    if max.dtype is not dtype or max.shape != shape:
        raise ValueError(
            f"{op}: {prefix}max must match {prefix}sum, which is {dtype} {list(shape)}, "
            f"got {max.dtype} {list(max.shape)}"
        )


def check_disjoint(op: str, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if overlaps_itself(tensor):
            raise ValueError(
                f"{op}: {name} is written in place, so its elements must not overlap, got shape "
                f"{list(tensor.shape)} with strides {list(tensor.stride())}; clone it"
            )
    for (name_a, a), (name_b, b) in itertools.combinations(tensors.items(), 2):
        if overlap(a, b):
            raise ValueError(
                f"{op}: {name_a} and {name_b} are written in place, so they must not overlap, "
                "got tensors that share memory"
            )
