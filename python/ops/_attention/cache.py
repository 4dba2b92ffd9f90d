"""Appends keys and values to a cache, at lengths that stay on the device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._runtime import torch_private as private
from .._runtime.layout import lie_apart, overlap, overlaps_itself
from .._runtime.operator import Call, Operator
from .._runtime.registration import register
from .sequences import check_pages

_OP = "flash_attn_with_kvcache"


@register
class _Append(Operator):
    """Writes [sequences, tokens, heads, width] from slot `lengths` on, and returns the new lengths.

    A sequence may use the slots from `begins` to `limit`. With one that breaks that rule or needs a
    page that does not exist, a CPU cache is left alone, and the call raises. On a card that
    sequence alone is not written, and its length becomes -1, for which attention gives NaN.
    Attention reads at most `reach` of the slots before `lengths`, so earlier pages may be gone.
    """

    schema = (
        "_append_to_cache_(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, "
        "Tensor lengths, Tensor? begins, Tensor? table, SymInt limit, SymInt? reach=None) -> Tensor"
    )
    differentiable = False

    def check(self, call: Call) -> None:
        """The only caller, flash_attn_with_kvcache, has checked the arguments."""

    def check_addresses(self, call: Call) -> None:
        k_cache, v_cache = call[:2]
        if lie_apart(call[:2]):
            return
        if overlaps_itself(k_cache) or overlaps_itself(v_cache) or overlap(k_cache, v_cache):
            raise ValueError(
                f"{_OP}: k_cache and v_cache are written in place, so neither may be expanded, nor "
                "share memory with the other"
            )

    def check_derivatives(self, call: Call) -> None:
        if private.dual_level_active() and any(map(private.has_tangent, call[:4])):
            raise NotImplementedError(f"{_OP} has no derivatives when it appends k and v")

    def fake(self, call: Call) -> Tensor:
        return call.lengths.new_empty(call.lengths.shape)

    def compute(self, backend: str, call: Call) -> Tensor:
        if call.k.is_cpu:
            _check_room(call)
        return append(call, trusted=call.k.is_cpu)


def append(call: Call, trusted: bool) -> Tensor:
    k_cache, v_cache, k, v, lengths, begins, table, limit = call[:8]
    (count, tokens), (pages, size) = k.shape[:2], k_cache.shape[:2]
    ends = lengths + tokens
    if not (count and tokens and pages and limit > 0):
        return ends
    slots = lengths[:, None].long() + torch.arange(tokens, device=k.device)
    if not trusted:
        slots = slots.clamp(0, limit - 1)
    if table is None:
        entries = torch.arange(count, device=k.device)[:, None].expand_as(slots)
    else:
        entries, slots = table.gather(1, slots // size).long(), slots % size
    if trusted:
        k_cache[entries, slots], v_cache[entries, slots] = k, v
        return ends

    valid = ((entries >= 0) & (entries < pages)).all(1) & (lengths <= limit - tokens)
    valid &= lengths >= (0 if begins is None else begins.clamp(min=0))
    # Every sequence has to write somewhere. A bad one repeats a good one's write, or if all are
    # bad, puts back what is there.
    source = torch.where(valid, torch.arange(count, device=k.device), valid.int().argmax())
    place: Any = entries[source].clamp(0, pages - 1), slots[source]
    for cache, new in ((k_cache, k), (v_cache, v)):
        cache[place] = torch.where(valid.any(), new[source], cache[place])
    return ends.masked_fill(~valid, -1)


def _check_room(call: Call) -> None:
    lengths, tokens = call.lengths.tolist(), call.k.shape[1]
    begins = [0] * len(lengths) if call.begins is None else call.begins.tolist()
    for sequence, (begin, length) in enumerate(zip(begins, lengths, strict=True)):
        if not 0 <= begin <= length <= call.limit - tokens:
            raise ValueError(
                f"{_OP}: 0 <= cache_leftpad <= cache_seqlens must hold, and {tokens} more tokens "
                f"must fit in the {call.limit} places of the cache and of any rotary table, got "
                f"{begin} and {length} for sequence {sequence}"
            )
    if call.table is not None:
        reach = call.limit if call.reach is None else max(call.reach, 0)
        spans = [(max(b, n - reach), n + tokens) for b, n in zip(begins, lengths, strict=True)]
        check_pages(call.table, spans, call.k_cache.transpose(1, 2))
