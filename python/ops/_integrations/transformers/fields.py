"""From a mask's pattern, padding and offsets to the op's lengths and diagonals."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import prepare_padding_mask

from ..._runtime.torch_private import can_read
from .pattern import Pattern

Fields = dict[str, Any]  # Those of a Problem that hide keys. It is empty if none is hidden.


def diagonals(first: int | None, last: int | None, shift: int = 0) -> Fields:
    sides = ("min_diagonal", first), ("max_diagonal", last)
    return {name: diagonal + shift for name, diagonal in sides if diagonal is not None}


def describe(
    pattern: Pattern,
    batch: int,
    queries: int,
    keys: int,
    device: torch.device | str,
    *,
    q_offset: Any = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    allow_is_causal_skip: bool = True,
    **_: Any,
) -> Fields | None:
    """All but the pattern's documents. None if it takes a dense mask."""
    first, last = pattern.first, pattern.last
    offset = q_offset - kv_offset  # The slot of the first query. A static cache gives a tensor.
    padding = prepare_padding_mask(attention_mask, keys, kv_offset)
    if padding is not None:
        padding = padding[:, kv_offset : kv_offset + keys].bool()
    if pattern.documents is not None and (padding is not None or queries != keys):
        return None
    unread = [x for x in (offset, padding) if isinstance(x, Tensor) and not can_read(x)]
    if unread or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return _with_key_mask(first, last, offset, padding, batch, queries)

    begins, ends = [0] * batch, [keys] * batch
    if padding is not None and not padding.all():
        if (runs := _single_runs(padding)) is None:
            return _with_key_mask(first, last, offset, padding, batch, queries)
        begins, ends = runs
    offset = int(offset)
    if last is not None:  # No query sees further.
        ends = [min(end, offset + queries + last) for end in ends]
    if queries == 1:
        begins = [b if first is None else max(b, offset + first) for b in begins]
        first = last = None
    begins = [min(begin, end) for begin, end in zip(begins, ends, strict=True)]

    # A compiled step must get arguments of one form, also when the cache happens to be full.
    steady = queries == 1 and not allow_is_causal_skip and pattern.last is not None
    ranges: Fields = {}
    if steady or any(begins):
        ranges["key_begins"] = torch.tensor(begins, dtype=torch.int32, device=device)
    if steady or set(ends) != {keys}:
        ranges["key_ends"] = torch.tensor(ends, dtype=torch.int32, device=device)
    if first is None and last is None:
        return ranges
    if len(set(ends)) == 1:
        return {**ranges, **diagonals(first, last, offset + queries - ends[0]), "align_ends": True}
    if not any(begins):
        return {**ranges, **diagonals(first, last, offset)}
    return _with_key_mask(first, last, offset, padding, batch, queries)


def _with_key_mask(
    first: int | None,
    last: int | None,
    offset: Any,
    padding: Tensor | None,
    batch: int,
    queries: int,
) -> Fields | None:
    """For padding that has gaps, or that cannot be read now."""
    fields = {} if padding is None else {"mask": padding[:, None, None]}
    if not isinstance(offset, Tensor):
        return {**fields, **diagonals(first, last, offset)}
    if last != 0:
        return fields if first is None and last is None else None
    ends = (offset + queries).int().expand(batch).contiguous()
    return {**fields, **diagonals(first, 0), "align_ends": True, "key_ends": ends}


def _single_runs(padding: Tensor) -> tuple[list[int], list[int]] | None:
    """Where each row's tokens begin and end, or None if one has a gap."""
    marks = padding.int()
    starts = (marks[:, 1:] > marks[:, :-1]).sum(1) + marks[:, 0]
    runs, begins, lengths = torch.stack([starts, marks.argmax(1), marks.sum(1)]).tolist()
    return (
        None if max(runs) > 1 else (begins, [b + n for b, n in zip(begins, lengths, strict=True)])
    )
