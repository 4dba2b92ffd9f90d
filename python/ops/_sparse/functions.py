"""Pruning to 2:4 sparsity, and typed wrappers of the sparse ops."""

from __future__ import annotations

import torch
from torch import Tensor

from .._runtime.checks import FLOATS, check_dtype
from . import ops  # noqa: F401  (registers the ops)
from .format import largest_two


def sparse4to2_prune(weight: Tensor) -> Tensor:
    """A copy of a float or int8 `[..., K]` weight with two of every four columns set to zero.

    Each group keeps its two largest magnitudes, the lower index on ties; NaN counts as infinite.
    Without retraining, this costs a model much of its accuracy.
    """
    op = "sparse4to2_prune"
    if not isinstance(weight, Tensor):
        raise TypeError(f"{op}: weight must be a Tensor, got {type(weight).__name__}")
    check_dtype(op, "weight", weight, (*FLOATS, torch.int8))
    if weight.dim() == 0:
        raise ValueError(f"{op}: weight must be [..., K], got a scalar")
    return torch.where(largest_two(weight), weight, 0)


def sparse4to2_pack(weight: Tensor) -> tuple[Tensor, Tensor]:
    """`(packed, index)` for an int8 `[N, K]` weight with at most two non-zeros in each group.

    The bytes are those of CANN's aclnnTransSparse4to2Para. They do not record N and K.
    """
    return torch.ops.ascend.sparse4to2_pack.default(weight)


def sparse4to2_unpack(packed: Tensor, index: Tensor, n: int, k: int) -> Tensor:
    """The int8 `[n, k]` weight that `sparse4to2_pack` was given."""
    return torch.ops.ascend.sparse4to2_unpack.default(packed, index, n, k)


def sparse4to2_quant_matmul(
    x: Tensor,
    packed: Tensor,
    index: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`float(x @ weight.T) * weight_scale * x_scale + bias`, as `[..., N]`. It has no gradient.

    The product is exact in int32. The other steps are float32, and the result is rounded once.

    Args:
        x: int8 `[..., K]`, with K at most 65535.
        packed, index: the `[N, K]` weight, from `sparse4to2_pack`.
        x_scale: float32 `[...]`, `[..., 1]` or one value.
        weight_scale: float32 `[N]`.
        bias: `[N]`, in bfloat16, float16 or float32.
        out_dtype: bfloat16 (the default), float16 or float32.
    """
    return torch.ops.ascend.sparse4to2_quant_matmul.default(
        x, packed, index, x_scale, weight_scale, bias, out_dtype=out_dtype
    )
