"""From online softmax state to an attention result, and from two results to one."""

import math

import torch
from torch import Tensor

from .._runtime.checks import FLOATS
from .checks import check_tensor


def finalize_attention(acc: Tensor, sum: Tensor, max: Tensor) -> tuple[Tensor, Tensor]:
    """Ends a loop over `softmax_flashv2`: returns `(acc / sum, max + log(sum))`.

    Args:
        acc: `[..., M, E]`, the running sum of `y @ value`.
        sum, max: the last step's state, in any form that `softmax_flashv2` takes.

    Returns:
        `out` with acc's shape and dtype, and `lse`, `[..., M]` in float32 or wider. A row that saw
        no key gives `out = 0`, `lse = -inf` and zero gradients.
    """
    _check_floating("finalize_attention", acc=acc, sum=sum, max=max)
    for name, state in (("sum", sum), ("max", max)):
        if not acc.dim() or state.shape not in [(*acc.shape[:-1], n) for n in (1, 8, 16)]:
            raise ValueError(
                f"finalize_attention: {name} must have acc's leading shape {list(acc.shape[:-1])} "
                f"and a last axis of 1, 8 or 16, got shape {list(state.shape)}"
            )
    wide = _widest(acc, sum, max)
    out, lse = normalize(acc, sum[..., :1].to(wide), max[..., :1].to(wide))
    return out.to(acc.dtype), lse


def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    """Combines attention over two disjoint sets of keys into attention over both.

    Args:
        out_a, out_b: `[..., M, E]`, each part's normalised output.
        lse_a, lse_b: `[..., M]`, each part's natural log-sum-exp. Where it is `-inf` the part is
            ignored, whatever its out holds.

    Returns:
        `out` in the promoted dtype of the two outs, and `lse` in float32 or wider.
    """
    _check_floating("merge_attention", out_a=out_a, lse_a=lse_a, out_b=out_b, lse_b=lse_b)
    if not out_a.dim() or out_b.shape != out_a.shape:
        raise ValueError(
            "merge_attention: out_a and out_b must have one shape [..., E], "
            f"got {list(out_a.shape)} and {list(out_b.shape)}"
        )
    for name, lse in (("lse_a", lse_a), ("lse_b", lse_b)):
        if lse.shape != out_a.shape[:-1]:
            raise ValueError(
                f"merge_attention: {name} must have the outs' leading shape "
                f"{list(out_a.shape[:-1])}, got {list(lse.shape)}"
            )
    wide = _widest(out_a, lse_a, out_b, lse_b)
    lse_a, lse_b = lse_a.to(wide).unsqueeze(-1), lse_b.to(wide).unsqueeze(-1)
    # The shift cancels out of both results, so it needs no gradient.
    shift = torch.maximum(lse_a, lse_b).detach()
    shift = shift.masked_fill(shift == -math.inf, 0)
    weight_a, weight_b = torch.exp(lse_a - shift), torch.exp(lse_b - shift)
    acc = out_a.masked_fill(lse_a == -math.inf, 0) * weight_a
    acc = acc + out_b.masked_fill(lse_b == -math.inf, 0) * weight_b
    out, lse = normalize(acc, weight_a + weight_b, shift)
    return out.to(torch.promote_types(out_a.dtype, out_b.dtype)), lse


def normalize(acc: Tensor, sum: Tensor, max: Tensor) -> tuple[Tensor, Tensor]:
    """`finalize_attention` for state that is known to be `[..., M, 1]`, float32 or wider."""
    empty = sum == 0
    # Masking only the results would leave 0 / 0 in the gradients.
    sum = sum.masked_fill(empty, 1)
    out = (acc / sum).masked_fill_(empty, 0)
    lse = (max + sum.log()).masked_fill_(empty, -math.inf)
    return out, lse.squeeze(-1)


def _check_floating(op: str, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        check_tensor(op, name, tensor, FLOATS)


def _widest(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32
