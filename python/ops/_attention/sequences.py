"""Reads where the sequences of a ragged problem lie, and checks it. On a card, that waits."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._runtime.torch_private import transform_active
from .checks import OP
from .problem import Problem

Span = tuple[int, int]


def read_spans(p: Problem) -> tuple[list[Span], list[Span]]:
    """The tokens of each sequence's queries, and the slots of its keys."""
    count, tokens, slots = p.sequences(), p.query.shape[2], p.slots()
    if p.query_bounds is None:
        queries = [(0, tokens)] * count
    else:
        queries = _checked(list(pairwise(_to_list(p.query_bounds))), tokens, "queries")
    if p.key_bounds is None:
        begins = [0] * count if p.key_begins is None else _to_list(p.key_begins)
        ends = [slots] * count if p.key_ends is None else _to_list(p.key_ends)
        keys = list(zip(begins, ends, strict=True))
    else:
        keys = list(pairwise(_to_list(p.key_bounds)))
    _checked(keys, slots, "keys" if p.block_table is None else "keys in its row of block_table")
    if p.block_table is not None:
        seen = (_within_diagonals(p, *spans) for spans in zip(queries, keys, strict=True))
        check_pages(p.block_table, seen, p.key)
    return queries, keys


def check_pages(table: Tensor, spans: Iterable[Span], cache: Tensor) -> None:
    """That the slots of these spans lie in pages of `cache`, [pages, heads, page size, width]."""
    count, _, size, _ = cache.shape
    rows = np.array(_to_list(table), np.int32) if transform_active() else table.numpy(force=True)
    if not (rows.view(np.uint32) >= count).any():  # Unsigned, a negative entry is large too.
        return
    for sequence, (begin, end) in enumerate(spans):
        used = rows[sequence, begin // size : (end - 1) // size + 1].tolist() if begin < end else []
        if used and not 0 <= min(used) <= max(used) < count:
            wild = next(page for page in used if not 0 <= page < count)
            raise ValueError(
                f"{OP}: a block table or cache_batch_idx must hold numbers from 0 to {count - 1}, "
                f"got {wild} for sequence {sequence}"
            )


def _within_diagonals(p: Problem, queries: Span, keys: Span) -> Span:
    (top, bottom), (begin, end) = queries, keys
    origin = end - bottom if p.align_ends else begin - top
    first = begin if p.min_diagonal is None else max(begin, top + origin + p.min_diagonal)
    stop = end if p.max_diagonal is None else min(end, bottom + origin + p.max_diagonal)
    return first, stop if top < bottom else first


def _to_list(tensor: Tensor) -> list[Any]:
    if transform_active():  # Its wrappers have no storage for tolist to read.
        return [_to_list(item) if item.dim() else int(item) for item in torch.unbind(tensor)]
    return tensor.tolist()


def _checked(spans: list[Span], size: int, what: str) -> list[Span]:
    for sequence, (begin, end) in enumerate(spans):
        if not 0 <= begin <= end <= size:
            raise ValueError(
                f"{OP}: each sequence's {what} must be a range within 0 to {size}, "
                f"got {begin} to {end} for sequence {sequence}"
            )
    return spans


def bounds_reached(bounds: Tensor, tokens: int) -> Tensor:
    """How many bounds each token has reached. On a card, searchsorted would leave the AI cores."""
    places = bounds.clamp(0, tokens).long()
    starts = bounds.new_zeros(tokens + 1, dtype=torch.int32)
    starts = starts.index_add(0, places, torch.ones_like(places, dtype=torch.int32))
    return starts[:-1].cumsum(0, dtype=torch.int32)


def with_mask_by_slot(p: Problem) -> Problem:
    """Turns a mask of each sequence's last keys into one with a column for every slot."""
    if not p.mask_last_keys or p.mask is None:
        return p
    slots, last = p.slots(), p.mask.shape[3]
    ends = slots if p.key_ends is None else p.key_ends[:, None]
    columns = (torch.arange(slots, device=p.mask.device)[None] - ends + last + 1).clamp(0, last)
    padded = torch.nn.functional.pad(p.mask, (1, 0), value=True)  # Column 0 is every earlier key's.
    # On a card, gathering bools would leave the AI cores.
    mask = padded.char().take_along_dim(columns[:, None, None], 3).bool()
    return p.replace(mask=mask, mask_last_keys=False)
