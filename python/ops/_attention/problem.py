"""The one definition of an attention call. csrc/api/attention.h gives the fields' meaning."""

import math
import typing
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._runtime.checks import compute_dtype
from .._runtime.layout import empty

HIDDEN, PARTIAL, FULL = 0, 1, 2  # AttentionBlockState
LSE, MAX_SCORE, WEIGHT_SUM = range(3)  # Along the last axis of the statistics.


class Problem(NamedTuple):
    """The arguments of torch.ops.ascend.fused_attention. Stored programs rely on their order.

    It has methods and no properties, which torch 2.7 cannot trace on a named tuple.
    """

    query: Tensor  # [sequences or 1, heads, tokens, width]
    key: Tensor  # [sequences, 1 or pages, key heads, tokens, width]
    value: Tensor
    mask: Tensor | None = None  # Broadcasts to [query's batch, heads, query's tokens, slots].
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
    captured: Sequence[Tensor] = ()  # What the program reads.
    program: str = ""  # A program/graph.py Program, as text.
    blocks: Tensor | None = None  # uint8 [sequences or 1, heads or 1, rows, columns] of states.
    block_queries: int = 128
    block_keys: int = 128
    keep_layout: bool = False  # Whether each result's axes lie in the order of its input's.
    statistics: bool = False  # Whether lse has a last axis of LSE, MAX_SCORE and WEIGHT_SUM.
    mask_last_keys: bool = False  # Whether the mask's columns are each sequence's last keys.

    def replace(self, **changes: Any) -> "Problem":
        """`_replace`, which is slower, and which torch 2.7 cannot trace."""
        values: list[Any] = list(self)
        for name, value in changes.items():
            values[_PLACES[name]] = value
        return Problem(*values)

    def sequences(self) -> int:
        return self.query.shape[0] if self.query_bounds is None else self.query_bounds.shape[0] - 1

    def slots(self) -> int:
        """The length of a row of keys."""
        pages = 1 if self.block_table is None else self.block_table.shape[1]
        return pages * self.key.shape[2]

    def groups(self) -> int:
        """How many query heads share a key head."""
        return self.query.shape[1] // self.key.shape[1] if self.query.shape[1] else 1

    def is_ragged(self) -> bool:
        """Whether tensors say where the sequences lie."""
        ranges = self.query_bounds is self.key_bounds is self.key_begins is self.key_ends is None
        return not (ranges and self.block_table is None)

    def score_scale(self) -> float:
        return 1 / math.sqrt(self.query.shape[3] or 1) if self.scale is None else self.scale

    def new_outputs(self) -> tuple[Tensor, Tensor]:
        """out and lse, uninitialised. Each of the statistics is contiguous."""
        query = self.query
        batch, heads, tokens, _ = query.shape
        out = self.new_result(query, (batch, heads, tokens, self.value.shape[3]))
        shape: tuple[int, ...] = batch, heads, tokens
        strides: tuple[int, ...] = heads * tokens, tokens, 1
        if self.statistics:
            shape, strides = (*shape, 3), (*strides, batch * heads * tokens)
        return out, empty(query, shape, compute_dtype(query.dtype), strides)

    def new_result(self, like: Tensor, shape: Sequence[int]) -> Tensor:
        """An uninitialised [batch, heads, tokens, width] in the layout that was asked for."""
        batch, heads, tokens, width = shape
        strides: Any = heads * tokens * width, tokens * width, width, 1
        if self.tokens_first:
            strides = tokens * heads * width, width, heads * width, 1
        elif self.keep_layout and all(like.stride()):
            strides, span = [0, 0, 0, 1], width
            for axis in sorted((2, 1, 0), key=like.stride):
                strides[axis], span = span, span * shape[axis]
        return empty(like, (batch, heads, tokens, width), like.dtype, tuple(strides))


class Gradients(NamedTuple):
    """The results of the backward op. One that was not asked for has no elements."""

    query: Tensor
    key: Tensor
    value: Tensor
    delta: Tensor  # grad_out . out - grad_lse, from which the sinks' gradient follows.
    mask: Tensor
    alibi_slopes: Tensor
    captured: Tensor  # Their gradients in float32 or wider, flattened and joined.


def split_like(joined: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Views of `Gradients.captured`, in the shapes of those tensors."""
    parts = joined.split([tensor.numel() for tensor in tensors]) if tensors else ()
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


NAMES = Problem._fields
_PLACES = {name: place for place, name in enumerate(NAMES)}
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Sequence[Tensor]: "Tensor[]?",
    Tensor | None: "Tensor?",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
    float | None: "float?",
    bool: "bool",
    str: "str",
}


def _declaration(name: str, kind: Any) -> str:
    if name not in Problem._field_defaults:
        return f"{_SCHEMA_TYPES[kind]} {name}"
    default = Problem._field_defaults[name]  # A schema's list of tensors cannot default to empty.
    return f"{_SCHEMA_TYPES[kind]} {name}={None if default == () else default!r}"


ARGUMENTS = ", ".join(_declaration(*field) for field in typing.get_type_hints(Problem).items())
