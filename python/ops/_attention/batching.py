"""The vmap rule of fused_attention and of its backward."""

from __future__ import annotations

from typing import Any

import torch

from .._runtime.operator import Call, Operator, batch_first

# The arguments with a row for each batch entry. Of the first two, one row may serve all.
_BROADCAST = ("mask", "alibi_slopes")
_BY_ENTRY = (
    *_BROADCAST,
    *("query", "key", "value", "key_begins", "key_ends", "dropout_seeds"),
    *("out", "lse", "grad_out", "grad_lse", "weight_sums"),
)


def vmap_rule(operator: Operator, size: int, dims: Call, call: Call, results: int) -> Any:
    """The first `results` outputs get a batch axis in front. The rest are shared."""
    if not size:
        outputs = operator.fake(_entry(dims, call, None))
        return *(t.new_empty(0, *t.shape) for t in outputs[:results]), *outputs[results:]
    first = _entry(dims, call, 0)
    operator.check(first)
    if not _folds(dims, first):
        each = [operator(_entry(dims, call, index)) for index in range(size)]
        return *map(torch.stack, list(zip(*each, strict=True))[:results]), *each[0][results:]

    batch, folded = first.query.shape[0], {}
    for name in _BY_ENTRY:
        tensor, dim = getattr(call, name, None), getattr(dims, name, None)
        if tensor is None or (name in _BROADCAST and dim is None and tensor.shape[0] == 1):
            continue
        tensor = batch_first(tensor, dim, size)
        folded[name] = tensor.expand(size, batch, *tensor.shape[2:]).flatten(0, 1)
    outputs = operator(call._replace(**folded))
    # A gradient that was not asked for has one empty axis.
    unfolded = [t.unflatten(0, (size, batch if t.dim() > 1 else 0)) for t in outputs[:results]]
    return *unfolded, *outputs[results:]


def _folds(dims: Call, p: Call) -> bool:
    """Whether vmap's axis can join the batch axis, without repeating keys or a mask."""
    if dims.sinks is not None or any(getattr(p, f"{x}_grad", 0) for x in ("mask", "alibi")):
        return False
    if p.captured or not (p.query_bounds is p.key_bounds is p.block_table is p.blocks is None):
        return False
    mask_folds = p.mask is None or (dims.mask is None) == (p.mask.shape[0] == 1)
    return p.query.shape[0] == 1 or (mask_folds and dims.key is not None and dims.value is not None)


def _entry(dims: Call, call: Call, index: int | None) -> Call:
    """The arguments of one mapped call. Without an index, stand-ins of their shapes."""

    def pick(value: Any, dim: Any) -> Any:
        if isinstance(dim, list):
            return list(map(pick, value, dim))
        if dim is None:
            return value
        if index is None:
            return value.new_empty(value.shape[:dim] + value.shape[dim + 1 :])
        return value.select(dim, index)

    return call._make(map(pick, call, dims))
