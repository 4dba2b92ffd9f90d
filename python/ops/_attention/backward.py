"""The backward loop of attention, in the shapes of _attention_loops.py."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._softmax import softmax_flashv2_
from .loops import Attended, bmm_into, stack, tile_memory, unstack, widen
from .plan import Plan
from .tiling import mask_slab, mask_tile


class Gradients(NamedTuple):
    """All in float32 or wider."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    captured: list[Tensor]
    sum: Tensor  # the state as recomputed, by which a caller can tell that the scores changed
    max: Tensor


def attend_backward(
    plan: Plan,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    forward: Attended,
    grad_out: Tensor,
    grad_lse: Tensor,
    captured: Sequence[Tensor] = (),
) -> Gradients:
    """Recomputes the tiles in the forward's order. Call it with grad mode off.

    `captured` are the leaves that score_mod reads. `mask` gets a gradient if it requires one.
    """
    grads = Gradients(
        query=forward.out.new_empty(query.shape),
        key=_wide_zeros(key),
        value=_wide_zeros(value),
        mask=_wide_zeros(mask) if mask is not None and mask.requires_grad else None,
        captured=[_wide_zeros(tensor) for tensor in captured],
        sum=torch.empty_like(forward.sum),
        max=torch.empty_like(forward.max),
    )
    generator = plan.dropout_generator(query.device)
    p_memory, d_p_memory = tile_memory(plan, query, key), tile_memory(plan, query, key)
    inverse_sum = forward.sum.reciprocal().masked_fill_(forward.sum == 0, 0)
    for slab in plan.slabs(query):
        k, v, slab_mask = widen(key[slab.keys]), widen(value[slab.keys]), mask_slab(mask, slab)
        d_k, d_v, d_mask = grads.key[slab.keys], grads.value[slab.keys], mask_slab(grads.mask, slab)
        finite_k = k.nan_to_num(0, 0, 0)  # A hidden key's weight is 0, but 0 * NaN is not.
        for rows, blocks in plan.tiles(query.size(-2), key.size(-2)):
            here = slab.rows(rows)
            q = widen(query[here]) * plan.scale
            shape, q = q.shape[:-1], stack(q, k, plan)
            row_max = stack(forward.max[here], k, plan).clone()
            row_sum, d_q = torch.zeros_like(row_max), q.new_zeros(q.shape)
            # With weights w = p / sum, d_scores = w * (d_w - rowsum(w * d_w) + d_lse). That row sum
            # is grad_out . out, and dividing these two by the sum spares a pass over each tile.
            base = (grad_out[here] * forward.out[here]).sum(-1, True) - grad_lse[..., None][here]
            base, d_acc = (stack(t * inverse_sum[here], k, plan) for t in (base, grad_out[here]))

            for cols in blocks:
                raw = unstack(bmm_into(p_memory, q, k[:, cols].mT), shape)
                raw = raw.detach().requires_grad_(plan.modifies)
                with torch.enable_grad():
                    modified = plan.modify(raw, rows, cols)
                p = stack(plan.hide(modified.detach(), slab_mask, rows, cols), k, plan)
                softmax_flashv2_(p, sum=row_sum, max=row_max)  # The max is final: no rescaling.

                kept, d_p = p, bmm_into(d_p_memory, d_acc, v[:, cols].mT)
                if plan.dropout_p:
                    factors = plan.dropout_factors(p, generator)
                    d_p *= factors
                    kept = factors.mul_(p)
                d_v[:, cols].add_(torch.bmm(kept.mT, d_acc))

                d_scores = unstack(d_p.sub_(base).mul_(p), shape)
                if d_mask is not None:
                    target = mask_tile(d_mask, rows, cols)
                    target += d_scores.sum_to_size(target.shape)
                if plan.modifies:
                    d_scores = _through_modify(modified, raw, d_scores, captured, grads.captured)
                d_scores = stack(d_scores, k, plan)
                d_q.baddbmm_(d_scores, finite_k[:, cols], alpha=plan.scale)
                d_k[:, cols].add_(torch.bmm(d_scores.mT, q))

            for whole, part in ((grads.query, d_q), (grads.sum, row_sum), (grads.max, row_max)):
                whole[here] = unstack(part, shape)
    return grads


def _through_modify(
    modified: Tensor, raw: Tensor, grad: Tensor, captured: Sequence[Tensor], totals: list[Tensor]
) -> Tensor:
    """Returns the raw scores' gradient, and adds the captured tensors' to `totals`."""
    if not modified.requires_grad:
        return torch.zeros_like(raw)
    grad_raw, *grads = torch.autograd.grad(modified, (raw, *captured), grad, materialize_grads=True)
    for total, part in zip(totals, grads, strict=True):
        total += part
    return grad_raw


def _wide_zeros(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape, dtype=torch.promote_types(like.dtype, torch.float32))
