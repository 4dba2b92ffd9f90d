"""Indexing a captured tensor by stand-ins."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .functions import lacking, type_of
from .graph import BOOL, INT64, Term
from .hoisting import BOTH, DIAGONAL, Known
from .stand_ins import StandIn
from .values import Values

_MOST_GROWTH = 8  # A lookup may be made whole if it is at most this many times its table.


class Lookup(NamedTuple):
    """`table[*indices]`, not yet evaluated, since more indices may follow."""

    table: Tensor
    indices: tuple[Any, ...]  # Known or Term, for its leading axes.

    def evaluated(self, values: Values) -> Known | Term:
        return _evaluate(values, self)


def indexed_axes_first(table: Tensor, key: Any) -> tuple[Tensor, list[Tensor], list[int]]:
    """Applies all of `key` but its tensors. Gives the view, those, and where their axes were."""
    entries = list(key) if isinstance(key, tuple) else [key]
    named = sum(entry is not None and entry is not ... for entry in entries)
    plain, tensors, axes, axis = [], [], [], 0
    for entry in entries:
        if isinstance(entry, Tensor):
            tensors.append(entry)
            axes.append(axis)
        plain.append(slice(None) if isinstance(entry, Tensor) else entry)
        kept = entry is None or isinstance(entry, (slice, Tensor))
        axis += table.dim() - named if entry is ... else int(kept)
    view = table if len(tensors) == len(entries) else table[tuple(plain)]
    first = list(range(len(axes)))
    return view if axes == first else view.movedim(axes, first), tensors, axes


class IndexByTensors(TorchFunctionMode):
    """torch reads an index without axes as a number, which neither vmap nor Dynamo can give."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            key = args[1] if isinstance(args[1], tuple) else (args[1],)
            tensors = [entry for entry in key if isinstance(entry, Tensor)]
            if tensors and all(t.dim() == 0 and t.dtype != torch.bool for t in tensors):
                view, tensors, _ = indexed_axes_first(args[0], key)
                return torch.ops.aten.index.Tensor(view, tensors)
        return func(*args, **kwargs or {})


def look_up(values: Values, table: Tensor, key: Any) -> StandIn | None:
    """`table[key]`, or None if that is not one element, or one row, for each score."""
    entries = key if isinstance(key, tuple) else (key,)
    given: list[Any] = [entry for entry in entries if isinstance(entry, (Tensor, list))]
    if any(isinstance(x, list) or x.dtype not in (torch.int32, torch.int64) for x in given):
        return None
    if not isinstance(table, StandIn):
        values.captured[id(table)] = table
    if not values.per_score:
        return None if isinstance(table, StandIn) else _for_tiles(values, table, entries)
    lookup = table.value if isinstance(table, StandIn) else Lookup(table, ())
    if not isinstance(lookup, Lookup) or any(index.dim() for index in given):
        return None
    whole_axes = (slice(None),) * len(lookup.indices)
    view, indices, _ = indexed_axes_first(lookup.table, (*whole_axes, *entries))
    # The axes that were indexed before have ended up behind the new ones.
    lookup = Lookup(view, (*map(values.value_of, indices), *lookup.indices))
    if own_shape := view.shape[len(lookup.indices) :]:
        return values.stand_in(lookup, own_shape)
    return values.stand_in(_evaluate(values, lookup), ())


def _for_tiles(values: Values, table: Tensor, entries: tuple[Any, ...]) -> StandIn | None:
    """The axes that `entries` leave whole must come first. They are then batch and head axes."""
    view, indices, axes = indexed_axes_first(table, entries)
    shape, kept = torch.broadcast_shapes(*(i.shape for i in indices)), view.shape[len(axes) :]
    if axes[0] != len(kept) or len(shape) < 2 or len(kept) + len(shape) > values.rank:
        return None
    ranges = [
        torch.arange(size, device=view.device).view(-1, *[1] * (len(kept) - 1 - axis + len(shape)))
        for axis, size in enumerate(kept)
    ]
    lookup = Lookup(view, tuple(map(values.value_of, (*indices, *ranges))))
    return values.stand_in(_evaluate(values, lookup), (*kept, *shape))


def _evaluate(values: Values, lookup: Lookup) -> Known | Term:
    table, indices = lookup
    if all(isinstance(index, Known) for index in indices):
        along = values.common_along(indices)
        if along is None and (view := _as_view(values, lookup)) is not None:
            return Known(view, BOTH)
        if along is not None or _is_small(lookup):
            source = values.widened(table) if table.requires_grad else table
            # On a card, indices of different shapes would leave the AI cores.
            tensors = [index.tensor for index in indices]
            found = source[tuple(torch.broadcast_tensors(*tensors) if tensors[1:] else tensors)]
            return values.known(found, BOTH if along is None else along)
    if table.dim() > len(indices):
        raise lacking("a row of a tensor for each score")
    return _gather(values, table, indices)


def _as_view(values: Values, lookup: Lookup) -> Tensor | None:
    """If each index is a different one of batch, head, query and key."""
    table, axes = lookup.table, [index.axis for index in lookup.indices]
    if None in axes or len(set(axes)) != table.dim() or len(axes) != table.dim():
        return None
    if any(size < values.shape[axis] for size, axis in zip(table.shape, axes, strict=True)):
        return None
    view = table[tuple(slice(values.shape[axis]) for axis in axes)]
    view = view.permute(sorted(range(len(axes)), key=axes.__getitem__))
    return view[tuple(slice(None) if axis in axes else None for axis in range(values.rank))]


def _is_small(lookup: Lookup) -> bool:
    table, indices = lookup
    if table.dim() > len(indices) or any(index.along == DIAGONAL for index in indices):
        return False
    shape = torch.broadcast_shapes(*(index.tensor.shape for index in indices))
    return math.prod(shape) <= _MOST_GROWTH * table.numel()


def _gather(values: Values, table: Tensor, indices: tuple[Any, ...]) -> Term:
    """Hoisted indices become offsets in torch, which also wraps and checks them."""
    graph, offsets, place = values.graph, dict[str, Tensor](), values.graph.constant(0, INT64)
    for axis, index in enumerate(indices):
        size, stride = table.shape[axis], math.prod(table.shape[axis + 1 :])
        if isinstance(index, Known):
            offset = (torch.arange(size, device=table.device) * stride)[index.tensor]
            offsets[index.along] = offsets.get(index.along, 0) + offset
        else:
            position = graph.add("position", INT64, index.to(INT64), value=int(size))
            place = position * int(stride) + place
    for along, offset in offsets.items():
        place = values.term(Known(offset, along, limit=int(table.numel()))) + place
    kind = type_of(table.dtype)
    flat = (
        table.reshape(-1) if table.is_floating_point() or kind == INT64 else table.int().reshape(-1)
    )
    gathered = graph.add("gather", type_of(flat.dtype), place, value=values.operand(flat))
    return gathered.to(BOOL) if kind == BOOL else gathered
