"""What FlopCounterMode counts: as for scaled_dot_product_attention, hidden scores are included."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from .._runtime.torch_private import has_values
from .problem import NAMES, Problem
from .sequences import read_spans


def _scores(p: Problem) -> int:
    """For fake or meta tensors, whose lengths are unknown, the most that there can be."""
    batch, heads, tokens, _ = p.query.shape
    if not (p.ragged and has_values(p.query)):
        return batch * heads * tokens * p.slots
    spans = zip(*read_spans(p), strict=True)
    return heads * sum((bottom - top) * (end - begin) for (top, bottom), (begin, end) in spans)


def count_flops(name: str, per_key_column: int, per_value_column: int) -> None:
    """Registers an op, with the number of its matmuls over each width."""

    def formula(*args: Any, out_val: Any = None, **kwargs: Any) -> int:
        p = Problem(*args[: len(NAMES)])
        columns = per_key_column * p.key.shape[3] + per_value_column * p.value.shape[3]
        return 2 * _scores(p) * columns

    register_flop_formula(getattr(torch.ops.ascend, name), get_raw=True)(formula)
