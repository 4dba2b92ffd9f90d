"""What FlopCounterMode counts: as for scaled_dot_product_attention, hidden scores are included.

Only sequences' lengths and hidden blocks lower the count, where their values are known.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from .._runtime.torch_private import has_values
from .problem import HIDDEN, Problem
from .sequences import read_spans


def _scores(p: Problem) -> int:
    batch, heads, tokens, _ = p.query.shape
    if p.is_ragged() and has_values(p.query):
        spans = zip(*read_spans(p), strict=True)
        return heads * sum((bottom - top) * (end - begin) for (top, bottom), (begin, end) in spans)
    if p.blocks is not None and has_values(p.blocks):
        shown = (p.blocks.cpu() != HIDDEN).expand(batch, heads, -1, -1).sum((0, 1))
        rows, cols = _sides(tokens, p.block_queries), _sides(p.slots(), p.block_keys)
        return int((shown * rows[:, None] * cols).sum())
    return batch * heads * tokens * p.slots()


def _sides(length: int, size: int) -> torch.Tensor:
    return (length - torch.arange(0, length, size, device="cpu")).clamp(max=size)


def count_flops(
    name: str, problem: Callable[[Sequence[Any]], Problem], key_products: int, value_products: int
) -> None:
    """Registers an op, with the number of its matmuls over each width."""

    def formula(*args: Any, out_val: Any = None, **kwargs: Any) -> int:
        p = problem(args)
        return 2 * _scores(p) * (key_products * p.key.shape[3] + value_products * p.value.shape[3])

    register_flop_formula(getattr(torch.ops.ascend, name), get_raw=True)(formula)
