"""What the softmax ops accept."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from .._runtime.checks import FLOATS, check_dtype, compute_dtype
from .._runtime.layout import lie_apart, overlap, overlaps_itself
from .._runtime.operator import Call, Operator
from .._runtime.torch_private import check_value
from .reference import NZ_WIDTH

# CANN repeats each statistic over 32 bytes. float64 mirrors float32, so that it can check it.
_REPEATS = {torch.float32: 8, torch.float64: 8, torch.float16: 16, torch.bfloat16: 16}


def leading_shape(tile: torch.Size, layout: str) -> tuple[int, ...]:
    """[..., M]: one entry per row."""
    shape = tuple(tile)
    return shape[:-1] if layout == "nd" else (*shape[:-3], shape[-2])


def check_step(operator: Operator, call: Call) -> None:
    """`call` has a tile, a sum, a max and the options."""
    x, sum, max, layout, valid_cols = call
    op, shape, dtype = operator.name, x.shape, x.dtype
    if dtype not in FLOATS or layout != "nd" or not shape or valid_cols is not None:
        _check_tile(op, x, layout, valid_cols)
    if sum is None or max is None:
        if sum is not max:
            given = "max" if sum is None else "sum"
            raise ValueError(f"{op}: give both in_sum and in_max or neither, got only in_{given}")
        return
    state_shape, state_dtype = sum.shape, sum.dtype
    if state_dtype is not dtype:
        check_dtype(op, call._fields[1], sum, (compute_dtype(dtype), dtype))
    leading = leading_shape(shape, layout)
    if state_shape != (*leading, 1) and state_shape != (*leading, _REPEATS[state_dtype]):
        raise ValueError(
            f"{op}: {call._fields[1]} must have shape {[*leading, 1]} or "
            f"{[*leading, _REPEATS[state_dtype]]}, got {list(state_shape)}"
        )
    if max.dtype is not state_dtype or max.shape != state_shape:
        raise ValueError(
            f"{op}: {call._fields[2]} must match {call._fields[1]}, which is {state_dtype} "
            f"{list(state_shape)}, got {max.dtype} {list(max.shape)}"
        )


def _check_tile(op: str, x: Tensor, layout: str, valid_cols: int | None) -> None:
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


def check_disjoint(op: str, **tensors: Tensor) -> None:
    if lie_apart(tensors.values()):
        return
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
