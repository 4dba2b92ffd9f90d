"""The tile loops of attention, forward and backward. Start here to write your own.

query is [..., Hq, L, E]. key and value are [N, S, E] and [N, S, Ev], N counting the key heads of
every batch. Scores are [..., Hq, l, s] while they are masked and [N, groups * l, s] in the matmuls:
the query heads that share a key head are stacked, so that keys are never repeated. All arithmetic
is float32 or wider, and the caller has turned autocast off.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ._attention_merge import normalize
from ._attention_plan import Plan, mask_tile
from ._checks import compute_dtype
from ._softmax import softmax_flashv2, softmax_flashv2_


class Attended(NamedTuple):
    out: Tensor  # [..., Hq, L, Ev]
    lse: Tensor  # [..., Hq, L]
    # The backward reads these two and not lse, in which a huge max swallows log(sum).
    sum: Tensor  # [..., Hq, L, 1]
    max: Tensor


class Gradients(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    captured: list[Tensor]
    sum: Tensor  # the state as recomputed, by which a caller can tell that the scores changed
    max: Tensor


def attend(plan: Plan, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Attended:
    """The forward loop. Autograd can follow it, but then keeps every tile."""
    query, key, value = _widen(query, key, value)
    generator = plan.dropout_generator(query.device)

    def attend_rows(rows: slice, blocks: list[slice]) -> tuple[Tensor, ...]:
        q = query[..., rows, :] * plan.scale
        shape = q.shape[:-1]
        q = _stack(q, plan, key)
        acc: Any = None
        row_sum: Any = None
        row_max: Any = None
        for cols in blocks:
            scores = _unstack(torch.bmm(q, key[:, cols].mT), shape)
            scores = plan.hide(plan.modify(scores, rows, cols), mask, rows, cols)
            scores = _stack(scores, plan, key)
            p, row_sum, row_max, rescale = softmax_flashv2(scores, in_sum=row_sum, in_max=row_max)
            if plan.dropout_p:
                p = p * plan.dropout_factors(p, generator)
            v = value[:, cols]
            acc = torch.bmm(p, v) if acc is None else torch.baddbmm(acc * rescale, p, v)
        return _unstack(acc, shape), _unstack(row_sum, shape), _unstack(row_max, shape)

    tiles = plan.tiles(query.size(-2), key.size(-2))
    if torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled():
        parts = [checkpoint(attend_rows, *tile, use_reentrant=False) for tile in tiles]
    else:
        parts = [attend_rows(*tile) for tile in tiles]
    acc, row_sum, row_max = (_join(blocks) for blocks in zip(*parts, strict=True))
    return Attended(*normalize(acc, row_sum, row_max), row_sum, row_max)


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
    """The backward loop, which recomputes each tile. Call it with grad mode off.

    `captured` are the leaves that score_mod reads. `mask` gets a gradient if it requires one.
    """
    query, key, value = _widen(query, key, value)
    generator = plan.dropout_generator(query.device)
    finite_key = key.nan_to_num(0, 0, 0)  # A hidden key's weight is 0, and 0 * NaN is not.
    grad_key, grad_value = key.new_zeros(key.shape), value.new_zeros(value.shape)
    grad_mask = _wide_zeros(mask) if mask is not None and mask.requires_grad else None
    grad_captured = [_wide_zeros(tensor) for tensor in captured]

    # The weights are p / sum. Dividing these two by the sum spares a pass over each tile.
    inverse_sum = forward.sum.reciprocal().masked_fill_(forward.sum == 0, 0)
    baseline = (grad_out * forward.out).sum(-1, keepdim=True) - grad_lse.unsqueeze(-1)
    grad_acc, baseline = grad_out * inverse_sum, baseline * inverse_sum

    parts = []
    for rows, blocks in plan.tiles(query.size(-2), key.size(-2)):
        shape = query[..., rows, :].shape[:-1]
        q, d_acc, base, row_max = (
            _stack(t[..., rows, :], plan, key) for t in (query, grad_acc, baseline, forward.max)
        )
        q, row_sum, row_max = q * plan.scale, torch.zeros_like(row_max), row_max.clone()
        d_q = q.new_zeros(q.shape)
        for cols in blocks:
            raw = _unstack(torch.bmm(q, key[:, cols].mT), shape)
            with torch.enable_grad():
                modified = plan.modify(raw.requires_grad_(plan.modifies), rows, cols)
            p = _stack(plan.hide(modified.detach(), mask, rows, cols), plan, key)
            softmax_flashv2_(p, sum=row_sum, max=row_max)  # The max is final: nothing to rescale.

            kept, d_p = p, torch.bmm(d_acc, value[:, cols].mT)
            if plan.dropout_p:
                factors = plan.dropout_factors(p, generator)
                kept, d_p = p * factors, d_p.mul_(factors)
            grad_value[:, cols].add_(torch.bmm(kept.mT, d_acc))

            d_scores = _unstack(d_p.sub_(base).mul_(p), shape)
            if grad_mask is not None:
                d_mask = mask_tile(grad_mask, rows, cols)
                d_mask += d_scores.sum_to_size(d_mask.shape)
            if plan.modifies:
                d_scores = _through_modify(modified, raw, d_scores, captured, grad_captured)
            d_scores = _stack(d_scores, plan, key)
            d_q.baddbmm_(d_scores, finite_key[:, cols], alpha=plan.scale)
            grad_key[:, cols].add_(torch.bmm(d_scores.mT, q))
        parts.append([_unstack(t, shape) for t in (d_q, row_sum, row_max)])
    grad_query, *state = (_join(blocks) for blocks in zip(*parts, strict=True))
    return Gradients(grad_query, grad_key, grad_value, grad_mask, grad_captured, *state)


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


def _widen(*tensors: Tensor) -> list[Tensor]:
    return [tensor.to(compute_dtype(tensor.dtype)) for tensor in tensors]


def _wide_zeros(like: Tensor) -> Tensor:
    return torch.zeros_like(like, dtype=torch.promote_types(like.dtype, torch.float32))


def _stack(tile: Tensor, plan: Plan, key: Tensor) -> Tensor:
    """[..., Hq, l, n] as [N, groups * l, n]."""
    return tile.reshape(key.size(0), plan.groups * tile.size(-2), tile.size(-1))


def _unstack(tile: Tensor, shape: torch.Size) -> Tensor:
    return tile.view(*shape, tile.size(-1))


def _join(row_blocks: Sequence[Tensor]) -> Tensor:
    return row_blocks[0] if len(row_blocks) == 1 else torch.cat(list(row_blocks), -2)
