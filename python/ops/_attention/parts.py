"""Attention over several parts of the keys, each of which is one call of the fused op."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from .._runtime.backend import CPU_BACKENDS, backend_for
from .loop import Attended, Total
from .merge import merge_attention
from .ops import fused_attention
from .problem import Problem
from .strips import Strip
from .tile import Mods, widen

Result = tuple[Tensor, Tensor]


def merged(total: Result | None, part: Problem) -> Result:
    """out, in float32 or wider, and lse, with one more part."""
    out, lse = fused_attention(part)
    return (widen(out), lse) if total is None else merge_attention(*total, out, lse)


def share_of_gradients(
    part: Problem, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None = None
) -> tuple[Tensor, ...]:
    """For the part's query, key and value, given the out and lse of all parts together."""
    name, dtype = backend_for(out), part.query.dtype
    code = CPU_BACKENDS.index(name) if name in CPU_BACKENDS else -1
    backend = out.new_full((), code, dtype=torch.int32)
    return torch.ops.ascend.fused_attention_backward.default(
        *part.tensors,
        *part.options,
        out.to(dtype),
        lse,
        backend,
        grad_out.to(dtype),
        grad_lse,
        False,
        False,
    )[:3]


def attend(p: Problem, strips: Iterable[Strip], mods: Mods) -> Attended:
    """loop.attend with a part for each tile, for a dense problem with `mods.visible` alone."""
    rows = p.query.shape[:3]
    out, lse = Total((*rows, p.value.shape[3])), Total(rows, -math.inf)
    for strip in strips:
        total = None
        for cols in strip.tiles:
            total = merged(total, _part(p, mods, strip, cols))
        assert total is not None
        out.put(strip.queries(p), total[0])
        lse.put(strip.queries(p), total[1])
    return Attended(out.result(p.query), lse.result(p.query), p.query.new_ones(()))


def attend_backward(
    p: Problem,
    strips: Iterable[Strip],
    mods: Mods,
    forward: Attended,
    grad_out: Tensor,
    grad_lse: Tensor,
) -> list[Tensor]:
    totals = [Total(tensor.shape) for tensor in p.qkv]
    for strip in strips:
        here = strip.queries(p)
        given = [tensor[here] for tensor in (forward.out, forward.lse, grad_out, grad_lse)]
        for cols in strip.tiles:
            shares = share_of_gradients(_part(p, mods, strip, cols), *given)
            places = here, strip.keys(p, cols), strip.keys(p, cols)
            for total, place, share in zip(totals, places, shares, strict=True):
                total.add(place, share)
    return [total.result(p.query) for total in totals]


def _part(p: Problem, mods: Mods, strip: Strip, cols: slice) -> Problem:
    assert mods.visible is not None
    queries, keys = strip.queries(p), strip.keys(p, cols)
    visible = mods.visible((*queries, cols))
    return p.with_tensors(p.query[queries], p.key[keys], p.value[keys], visible)
