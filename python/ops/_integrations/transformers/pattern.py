"""Finds the diagonals and documents in one of transformers' mask functions.

The function is called once, on stand-ins for its indices. Its closure would tell the same, but
Dynamo cannot look into one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import masking_utils

_DYNAMO_TRACES_OPERATORS = torch.__version__ >= "2.13"  # Those that a Python class defines.


class Pattern:
    """What a mask function returns for the stand-ins: the keys that a query sees."""

    device = None

    def __init__(
        self, first: int | None = None, last: int | None = None, documents: Tensor | None = None
    ) -> None:
        self.first, self.last = first, last  # The visible diagonals. None leaves a side open.
        self.documents = documents  # [batch, tokens], each token's, if they are packed.

    def __bool__(self) -> bool:
        raise NotImplementedError

    def to(self, device: None) -> Pattern:
        return self

    def __and__(self, other: Pattern) -> Pattern:
        return Pattern(
            _either(self.first, other.first),
            _either(self.last, other.last),
            _either(self.documents, other.documents),
        )


def read_pattern(function: Callable[..., Any], custom: bool) -> Pattern | None:
    """None if the function does anything else.

    Args:
        custom: whether a model has added a function of its own. Without one, a table in which
            tokens are looked up holds their documents, or their positions in those.
    """
    if function is masking_utils.causal_mask_function:
        return Pattern(last=0)
    if function is masking_utils.bidirectional_mask_function:
        return Pattern()
    custom = custom or getattr(function, "__module__", None) != masking_utils.__name__
    if torch.compiler.is_dynamo_compiling() and (custom or not _DYNAMO_TRACES_OPERATORS):
        return None
    batch, query, key = None if custom else _Index(0, 0), _Index(1, 0), _Index(0, 1)
    try:
        with _Lookups():
            pattern = function(batch, None, query, key)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return None
    return pattern if isinstance(pattern, Pattern) else None


def _either(a: Any, b: Any) -> Any:
    if a is not None and b is not None:
        raise NotImplementedError
    return b if a is None else a


class _Lookups(TorchFunctionMode):
    """Allows `table[batch_idx, index]`, and no other use of a tensor."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(args) != 2 or not isinstance(args[1], tuple) or not isinstance(args[1][0], _Index):
            raise NotImplementedError
        table, (_, index) = args
        return _Index(index.query, index.key, 0, table)


class _Index:
    """query * q_idx + key * kv_idx + shift, with the indices looked up in `table` if it is set."""

    def __init__(self, query: int, key: int, shift: int = 0, table: Tensor | None = None) -> None:
        self.query, self.key, self.shift, self.table = query, key, shift, table

    def new_ones(self, *args: Any, **kwargs: Any) -> Pattern:
        return Pattern()

    def __sub__(self, other: _Index | int) -> _Index:
        if isinstance(other, int):
            return _Index(self.query, self.key, self.shift - other)
        return _Index(self.query - other.query, self.key - other.key, self.shift - other.shift)

    def __abs__(self) -> _Distance:
        return _Distance(self)

    def __le__(self, other: _Index | int) -> Pattern:
        excess = self - other
        if excess.query == -1 and excess.key == 1:
            return Pattern(last=-excess.shift)
        if excess.query == 1 and excess.key == -1:
            return Pattern(first=excess.shift)
        if excess.query == -1 and excess.key == 0 and excess.shift <= 0:
            return Pattern()
        raise NotImplementedError

    def __ge__(self, other: _Index | int) -> Pattern:
        return _Index(0, 0) - (self - other) <= 0

    def __gt__(self, other: _Index | int) -> Pattern:
        return self - 1 >= other

    def __eq__(self, other: Any) -> Any:
        if self.table is None:
            raise NotImplementedError
        return Pattern(documents=self.table)


class _Distance:
    def __init__(self, difference: _Index) -> None:
        self.difference = difference

    def __le__(self, most: int) -> Pattern:
        return (self.difference <= most) & (self.difference >= -most)
