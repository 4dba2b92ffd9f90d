"""Reads where the sequences of a ragged problem lie, and checks it. On a card, that waits."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .._runtime.checks import compute_dtype
from .._runtime.torch_private import transform_active
from .checks import OP
from .problem import Problem

Span = tuple[int, int]


def read_spans(p: Problem) -> tuple[list[Span], list[Span]]:
    """The tokens of each sequence's queries, and the slots of its keys."""
    count, tokens, slots = p.sequences, p.query.shape[2], p.slots
    if p.query_bounds is None:
        queries = [(0, tokens)] * count
    else:
        queries = _checked(list(pairwise(to_list(p.query_bounds))), tokens, "queries")
    if p.key_bounds is None:
        begins = [0] * count if p.key_begins is None else to_list(p.key_begins)
        ends = [slots] * count if p.key_ends is None else to_list(p.key_ends)
        keys = list(zip(begins, ends, strict=True))
    else:
        keys = list(pairwise(to_list(p.key_bounds)))
    _checked(keys, slots, "keys")
    if p.block_table is not None:
        check_pages(to_list(p.block_table), keys, p.key.shape[2], p.key.shape[0])
    return queries, keys


def into_pages(rows: Tensor, table: Tensor, pages: Tensor) -> Tensor:
    """Adds gradients [sequences, heads, slots, width] into the pages that the slots stand for."""
    count, heads, size, width = pages.shape
    total = rows.new_zeros(pages.shape, dtype=compute_dtype(rows.dtype))
    if not count:
        return total
    parts = rows.reshape(table.shape[0], heads, table.shape[1], size, width).transpose(1, 2)
    # An entry that no sequence uses may be wild. Its gradient is 0, so any page can take it.
    return total.index_add(0, table.flatten().clamp(0, count - 1), parts.flatten(0, 1).to(total))


def to_list(tensor: Tensor) -> list[Any]:
    if transform_active():  # Its wrappers have no storage for tolist to read.
        return [to_list(item) if item.dim() else int(item) for item in torch.unbind(tensor)]
    return tensor.tolist()


def _checked(spans: list[Span], size: int, what: str) -> list[Span]:
    for sequence, (begin, end) in enumerate(spans):
        if not 0 <= begin <= end <= size:
            raise ValueError(
                f"{OP}: each sequence's {what} must be a range within 0 to {size}, "
                f"got {begin} to {end} for sequence {sequence}"
            )
    return spans


def check_pages(table: list[list[int]], spans: list[Span], size: int, count: int) -> None:
    for sequence, (row, (begin, end)) in enumerate(zip(table, spans, strict=True)):
        used = row[begin // size : (end - 1) // size + 1] if begin < end else []
        if used and not 0 <= min(used) <= max(used) < count:
            wild = next(page for page in used if not 0 <= page < count)
            raise ValueError(
                f"{OP}: a block table or cache_batch_idx must hold numbers from 0 to {count - 1}, "
                f"got {wild} for sequence {sequence}"
            )
