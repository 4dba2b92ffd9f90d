"""The arguments of torch.ops.ascend.fused_attention. csrc/api/attention.h gives their meaning."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from torch import Tensor

from .._runtime.checks import compute_dtype

ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask=None, Tensor? sinks=None, "
    "Tensor? alibi_slopes=None, Tensor? query_bounds=None, Tensor? key_bounds=None, "
    "Tensor? key_begins=None, Tensor? key_ends=None, Tensor? block_table=None, "
    "Tensor? dropout_seeds=None, float? scale=None, SymInt? min_diagonal=None, "
    "SymInt? max_diagonal=None, bool align_ends=False, bool tokens_first=False, "
    "float? softcap=None, SymInt alibi_diagonal=0, float dropout_p=0.0, bool deterministic=False"
)
DIFFERENTIABLE = 6  # The leading arguments that have gradients.
TENSORS = 12  # The leading arguments that are tensors.


@dataclass
class Problem:
    """In the order of ARGUMENTS. It is no named tuple, of which torch 2.7 traces too little."""

    query: Tensor  # [sequences or 1, heads, tokens, width]
    key: Tensor  # [sequences, 1 or pages, key heads, tokens, width]
    value: Tensor
    mask: Tensor | None = None  # broadcasts to [query's batch, heads, query's tokens, slots]
    sinks: Tensor | None = None  # [heads]
    alibi_slopes: Tensor | None = None  # [sequences or 1, heads]
    query_bounds: Tensor | None = None
    key_bounds: Tensor | None = None
    key_begins: Tensor | None = None
    key_ends: Tensor | None = None
    block_table: Tensor | None = None
    dropout_seeds: Tensor | None = None  # [query's batch]
    scale: float | None = None
    min_diagonal: int | None = None
    max_diagonal: int | None = None
    align_ends: bool = False
    tokens_first: bool = False  # Whether results lie in memory as [batch, tokens, heads, width].
    softcap: float | None = None
    alibi_diagonal: int = 0
    dropout_p: float = 0.0
    deterministic: bool = False

    @property
    def tensors(self) -> tuple[Any, ...]:
        return (
            self.query, self.key, self.value, self.mask, self.sinks, self.alibi_slopes,
            self.query_bounds, self.key_bounds, self.key_begins, self.key_ends, self.block_table,
            self.dropout_seeds,
        )  # fmt: skip

    @property
    def options(self) -> tuple[Any, ...]:
        return (
            self.scale, self.min_diagonal, self.max_diagonal, self.align_ends, self.tokens_first,
            self.softcap, self.alibi_diagonal, self.dropout_p, self.deterministic,
        )  # fmt: skip

    @property
    def qkv(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    @property
    def sequences(self) -> int:
        return self.query.shape[0] if self.query_bounds is None else self.query_bounds.shape[0] - 1

    @property
    def slots(self) -> int:
        """The length of a row of keys."""
        pages = 1 if self.block_table is None else self.block_table.shape[1]
        return pages * self.key.shape[2]

    @property
    def groups(self) -> int:
        """How many query heads share a key head."""
        return self.query.shape[1] // self.key.shape[1] if self.query.shape[1] else 1

    @property
    def ragged(self) -> bool:
        """Whether tensors say where the sequences lie."""
        return not (
            self.query_bounds is None
            and self.key_bounds is None
            and self.key_begins is None
            and self.key_ends is None
            and self.block_table is None
        )

    @property
    def score_scale(self) -> float:
        return 1 / math.sqrt(self.query.shape[3] or 1) if self.scale is None else self.scale

    def with_tensors(self, *tensors: Any) -> Problem:
        """With other values for the leading arguments."""
        return Problem(*tensors, *self.tensors[len(tensors) :], *self.options)

    def replace(self, **changes: Any) -> Problem:
        values = self.tensors + self.options
        return Problem(**{**dict(zip(NAMES, values, strict=True)), **changes})

    def new_outputs(self) -> tuple[Tensor, Tensor]:
        """out and lse, uninitialised."""
        query = self.query
        rows = query.shape[:3]
        lse = query.new_empty(rows, dtype=compute_dtype(query.dtype))
        return self.new_result(query, (*rows, self.value.shape[3])), lse

    def new_result(self, like: Tensor, shape: Any) -> Tensor:
        """An uninitialised [batch, heads, tokens, width] in the layout that was asked for."""
        if not self.tokens_first:
            return like.new_empty(shape)
        _, heads, tokens, width = shape
        return like.new_empty_strided(shape, (tokens * heads * width, width, heads * width, 1))


NAMES = tuple(field.name for field in fields(Problem))


class Gradients(NamedTuple):
    """With a block table, key and value are rows of slots until `into_pages` has added them up."""

    query: Tensor
    key: Tensor
    value: Tensor
    delta: Tensor  # grad_out . out - grad_lse, from which the sinks' gradient follows
    mask: Tensor | None = None
    alibi_slopes: Tensor | None = None
