"""Indexing by tensors, as numbered places in memory.

On a card, torch's own indexing first copies all of a tensor that is not contiguous, and leaves the
AI cores if the indices differ in shape. For a paged cache, it would do both.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .strips import ALL, Index


def numbered(shape: Sequence[int], strides: Sequence[int], index: Index, like: Tensor) -> Tensor:
    """The offset of each element that `index` picks. Its tensors and ints must be adjacent."""
    entries = zip((*index, *[ALL] * (len(shape) - len(index))), shape, strides, strict=True)
    parts: list[Any] = []
    for are_slices, group in itertools.groupby(entries, lambda entry: isinstance(entry[0], slice)):
        if are_slices:
            parts += [torch.arange(n, device=like.device)[part] * step for part, n, step in group]
        else:
            parts.append(sum(_wide(entry) * step for entry, _, step in group))
    places = parts[0]
    for part in parts[1:]:
        places = places[(..., *[None] * part.dim())] + part
    return places


def read(cache: Tensor, index: Index) -> Tensor:
    """`cache[index]`, where the index leaves the last axis whole."""
    if cache.device.type != "npu" or not cache.numel() or not any(map(torch.is_tensor, index)):
        return cache[index]
    # The memory that the cache spans is a contiguous list of runs of adjacent columns.
    *strides, column_stride = cache.stride()
    run = math.gcd(cache.shape[-1], *strides) if column_stride == 1 else 1
    shape = *cache.shape[:-1], cache.shape[-1] // run
    strides = [*(stride // run for stride in strides), column_stride]
    runs = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    places = numbered(shape, strides, index, cache)
    found = cache.as_strided((runs, run), (run, 1)).index_select(0, places.flatten())
    return found.view(*places.shape[:-1], cache.shape[-1])


def _wide(entry: Any) -> Any:
    return entry.long() if isinstance(entry, Tensor) else entry
