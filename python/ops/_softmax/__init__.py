"""Typed wrappers of the online softmax ops."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .._runtime.torch_private import register_named_tuple
from . import ops  # noqa: F401  (registers the ops)


class SoftmaxStep(NamedTuple):
    """The result of `softmax_flashv2`."""

    y: Tensor
    sum: Tensor
    max: Tensor
    exp_max: Tensor


class SoftmaxStepWithTileMax(NamedTuple):
    """The result of `softmax_flashv2_tile_max`."""

    y: Tensor
    sum: Tensor
    max: Tensor
    exp_max: Tensor
    tile_max: Tensor


register_named_tuple(SoftmaxStep)
register_named_tuple(SoftmaxStepWithTileMax)


def softmax_flashv2(
    x: Tensor,
    *,
    in_sum: Tensor | None = None,
    in_max: Tensor | None = None,
    layout: Literal["nd", "nz"] = "nd",
    valid_cols: int | None = None,
) -> SoftmaxStep:
    """One step of FlashAttention-2's online softmax, over the last axis of a tile of scores::

        max     = maximum(x.amax(-1), in_max)
        y       = exp(x - max)                    # not normalised
        exp_max = exp(in_max - max)               # rescales what was accumulated so far
        sum     = exp_max * in_sum + y.sum(-1)

    A row whose max is -inf gives y = 0, sum = 0, exp_max = 0 and zero gradients.

    Args:
        x: `[..., M, K]` scores, or `[..., K/16, M, 16]` with `layout="nz"`. y has x's form.
        in_sum, in_max: the previous step's sum and max, float32 `[..., M, 1]`; neither means
            `(0, -inf)`. The statistics come back in the form given, which may also be repeated
            (`[..., M, 8]`, or 16 if 16-bit) or of x's 16-bit dtype. A 16-bit sum is rounded at
            every step and stops growing on long rows.
        valid_cols: later columns are padding. They are ignored, and y is 0 there.
    """
    return SoftmaxStep(
        *torch.ops.ascend.softmax_flashv2.default(
            x, in_sum, in_max, layout=layout, valid_cols=valid_cols
        )
    )


def softmax_flashv2_tile_max(
    x: Tensor,
    *,
    in_sum: Tensor | None = None,
    in_max: Tensor | None = None,
    layout: Literal["nd", "nz"] = "nd",
    valid_cols: int | None = None,
) -> SoftmaxStepWithTileMax:
    """`softmax_flashv2`, which also returns `tile_max = x.amax(-1)` over the valid columns."""
    return SoftmaxStepWithTileMax(
        *torch.ops.ascend.softmax_flashv2_tile_max.default(
            x, in_sum, in_max, layout=layout, valid_cols=valid_cols
        )
    )


def softmax_flashv2_(
    x: Tensor,
    *,
    sum: Tensor,
    max: Tensor,
    layout: Literal["nd", "nz"] = "nd",
    valid_cols: int | None = None,
) -> Tensor:
    """`softmax_flashv2` in place: overwrites x with y, updates sum and max, and returns exp_max.

    Start from `sum = 0` and `max = -inf`. The three tensors must not overlap, and must not need
    derivatives.
    """
    return torch.ops.ascend.softmax_flashv2_.default(
        x, sum, max, layout=layout, valid_cols=valid_cols
    )
