"""transformers' attention masks, kept as lengths and windows for as long as nobody looks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class Visible(NamedTuple):
    """Which keys the queries see, as arguments of the fused op."""

    min_diagonal: int | None = None
    max_diagonal: int | None = None
    align_ends: bool = False
    key_begins: Tensor | None = None
    key_ends: Tensor | None = None
    bounds: Tensor | None = None  # Of packed documents, with the batch's rows laid end to end.
    mask: Tensor | None = None  # Boolean, [batch, 1, queries or 1, keys].

    def dense(self, batch: int, queries: int, keys: int, device: torch.device) -> Tensor:
        """Boolean, [batch, 1, queries, keys]."""
        slot, query = torch.arange(keys, device=device), torch.arange(queries, device=device)
        begin = 0 if self.key_begins is None else self.key_begins.view(-1, 1, 1, 1)
        end = keys if self.key_ends is None else self.key_ends.view(-1, 1, 1, 1)
        diagonal = slot - query[:, None] - (end - queries if self.align_ends else begin)
        seen = (slot >= begin) & (slot < end)
        if self.min_diagonal is not None:
            seen = seen & (diagonal >= self.min_diagonal)
        if self.max_diagonal is not None:
            seen = seen & (diagonal <= self.max_diagonal)
        if self.bounds is not None:
            tokens = torch.arange(batch * keys, device=device).view(batch, 1, 1, keys)
            document = torch.bucketize(tokens, self.bounds.long(), right=True)
            seen = seen & (document == document.mT)
        if self.mask is not None:
            seen = seen & self.mask
        return seen.expand(batch, 1, queries, keys)


class LazyMask(Tensor):
    """To a model, the additive mask of "eager". It is filled in if the model computes with it."""

    visible: Visible
    hides_nothing: bool
    filled: Tensor | None  # Once there, it is the truth: the model may have written to it.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.contiguous and args[0].filled is None:
            return args[0]
        if func not in _READ_NO_VALUES:
            args, kwargs = tree_map_only(LazyMask, LazyMask.values, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    def values(self) -> Tensor:
        if self.filled is None:
            batch, _, queries, keys = self.shape
            self.filled = _additive(
                self.visible.dense(batch, queries, keys, self.device), self.dtype
            )
        return self.filled


# What models and Dynamo ask of a tensor without reading it.
_PROPERTIES = (
    "shape ndim dtype device layout requires_grad grad _base "
    "is_leaf is_mkldnn is_nested is_quantized is_sparse"
)
_METHODS = "dim size stride storage_offset untyped_storage is_conj is_neg _is_view"
_READ_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
}


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **kwargs: Any,
) -> Tensor | None:
    """A function for AttentionMaskInterface. None means that every query sees every key."""
    from transformers.masking_utils import sdpa_mask

    visible = _describe(batch_size, q_length, kv_length, device, **kwargs)
    if visible is None:
        kwargs.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
        visible = Visible(
            mask=sdpa_mask(
                batch_size=batch_size,
                q_length=q_length,
                kv_length=kv_length,
                device=device,
                **kwargs,
            )
        )
    hides_nothing = all(x is None or x is False for x in visible)
    if hides_nothing and kwargs.get("allow_is_bidirectional_skip"):
        return None
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return _additive(
            visible.dense(batch_size, q_length, kv_length, torch.device(device)), dtype
        )
    # NaN gives away any reader that gets round __torch_function__.
    unfilled = torch.full((), torch.nan, dtype=dtype, device=device)
    mask = unfilled.expand(batch_size, 1, q_length, kv_length).as_subclass(LazyMask)
    mask.visible, mask.hides_nothing, mask.filled = visible, hides_nothing, None
    return mask


def _additive(seen: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(seen, seen.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


def _describe(
    batch: int,
    queries: int,
    keys: int,
    device: torch.device | str,
    *,
    mask_function: Callable[..., Any] | None = None,
    q_offset: Any = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    allow_is_causal_skip: bool = True,
    **_: Any,
) -> Visible | None:
    """None if the mask function is not one that we know."""
    from transformers.masking_utils import prepare_padding_mask

    if (pattern := _read_pattern(mask_function)) is None:
        return None
    first, last, documents = pattern
    offset = q_offset - kv_offset  # The slot of the first query. A static cache gives a tensor.
    if documents is not None:
        return Visible(first, last, bounds=_bounds(documents))
    padding = prepare_padding_mask(attention_mask, keys, kv_offset)
    if padding is not None:
        padding = padding[:, kv_offset : kv_offset + keys].bool()
    if _is_traced():
        return _with_key_mask(first, last, offset, padding, batch, queries)

    offset = int(offset)
    begins, ends = [0] * batch, [keys] * batch
    if padding is not None:
        if (runs := _single_runs(padding)) is None:
            return _with_key_mask(first, last, q_offset - kv_offset, padding, batch, queries)
        begins, ends = runs
    if last is not None:  # No query sees further.
        ends = [min(end, offset + queries + last) for end in ends]
    if queries == 1:
        begins = [b if first is None else max(b, offset + first) for b in begins]
        first = last = None
    begins = [min(begin, end) for begin, end in zip(begins, ends, strict=True)]

    # A compiled step must get arguments of one form, also when the cache happens to be full.
    steady = queries == 1 and not allow_is_causal_skip and pattern[1] is not None
    ranges: dict[str, Any] = {
        "key_begins": _int32(begins, device) if steady or any(begins) else None,
        "key_ends": _int32(ends, device) if steady or set(ends) != {keys} else None,
    }
    if first is None and last is None:
        return Visible(**ranges)
    if len(set(ends)) == 1:
        return Visible(*_shifted(first, last, offset + queries - ends[0]), True, **ranges)
    if not any(begins):
        return Visible(*_shifted(first, last, offset), **ranges)
    return _with_key_mask(first, last, offset, padding, batch, queries)


def _with_key_mask(
    first: int | None,
    last: int | None,
    offset: Any,
    padding: Tensor | None,
    batch: int,
    queries: int,
) -> Visible | None:
    """For padding that has gaps, or that cannot be read now."""
    mask = None if padding is None else padding[:, None, None]
    if not isinstance(offset, Tensor):
        return Visible(*_shifted(first, last, offset), mask=mask)
    if last != 0:
        return Visible(mask=mask) if first is None and last is None else None
    return Visible(
        first, 0, True, key_ends=(offset + queries).int().expand(batch).contiguous(), mask=mask
    )


def _read_pattern(function: Any) -> tuple[int | None, int | None, Tensor | None] | None:
    """The first and last visible diagonal, and each token's document if they are packed."""
    from transformers import masking_utils as known

    if function is None or function is known.causal_mask_function:
        return None, 0, None
    if function is known.bidirectional_mask_function:
        return None, None, None
    if _is_traced() or getattr(function, "__module__", None) != known.__name__:
        return None
    # The others are closures, which go by the function that made them.
    maker = function.__qualname__.partition(".")[0]
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    given = {name: cell.cell_contents for name, cell in cells}
    if maker == "sliding_window_overlay":
        return 1 - given["sliding_window"], None, None
    if maker == "sliding_window_bidirectional_overlay":
        return -given["sliding_window"], given["sliding_window"], None
    if maker == "packed_sequence_mask_function":
        return None, None, given["packed_sequence_mask"]
    if maker == "remap_positions_for_packed_sequence":  # Within a document it changes no distance.
        return _read_pattern(given["mask_function"])
    if maker != "and_masks":
        return None
    combined: list[Any] = [None, None, None]
    for part in map(_read_pattern, given["mask_functions"]):
        if part is None or any(
            a is not None and b is not None for a, b in zip(combined, part, strict=True)
        ):
            return None
        combined = [a if b is None else b for a, b in zip(combined, part, strict=True)]
    return combined[0], combined[1], combined[2]


def _single_runs(padding: Tensor) -> tuple[list[int], list[int]] | None:
    """Where each row's tokens begin and end, or None if one has a gap."""
    marks = padding.int()
    starts = (marks[:, 1:] > marks[:, :-1]).sum(1) + marks[:, 0]
    runs, begins, lengths = torch.stack([starts, marks.argmax(1), marks.sum(1)]).tolist()
    return (
        None if max(runs) > 1 else (begins, [b + n for b, n in zip(begins, lengths, strict=True)])
    )


def _bounds(documents: Tensor) -> Tensor:
    starts = documents.diff(prepend=documents[:, :1] - 1).flatten().nonzero()[:, 0]
    return torch.cat([starts, starts.new_full((1,), documents.numel())]).int()


def _shifted(first: int | None, last: int | None, by: int) -> tuple[int | None, int | None]:
    return None if first is None else first + by, None if last is None else last + by


def _int32(numbers: list[int], device: torch.device | str) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int32, device=device)


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()
