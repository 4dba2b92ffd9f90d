"""A short way to the CPU kernel, for calls that nobody is watching.

The dispatcher, the checks and filling the struct take several times as long as one token against a
short cache. But a model's layers make the same call one after another, so the first call's struct
is kept, and the others put only their addresses in it.
"""

from __future__ import annotations

import array
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._runtime.backend import cpu_backend
from .._runtime.launch import LAUNCHERS
from .._runtime.layout import Dense
from .._runtime.libraries import loaded
from .._runtime.structs import by_name
from .._runtime.torch_private import empty_on_cpu, nothing_intercepts
from . import native
from .checks import check_problem
from .problem import NAMES, Problem
from .sequences import read_spans


class _Plan(NamedTuple):
    words: array.array[int]  # An AttentionArgs, whose fields all have 64 bits.
    pointers: list[Tensor | None]  # None for each of its pointers.
    places: list[tuple[int, int]]  # Of the inputs, out and lse, in each of those two.
    out: Dense
    lse: Dense
    ragged: bool


_MOST_PLANS = 64
_plans: dict[Any, _Plan | None] = {}


def is_open(tensors: Sequence[Tensor]) -> bool:
    return False and nothing_intercepts(tensors) and cpu_backend(tensors[0]) == "cpu"


def attend(
    tensors: Sequence[Tensor], options: Hashable, problem: Callable[[], Problem]
) -> tuple[Tensor, Tensor] | None:
    """out and lse, or None if the call has to go to the op. The way must be open.

    `problem` checks the call and states it. It must depend only on `options` and on the tensors'
    shapes, strides and types, since it is not called again for those.
    """
    key = options, *[(t.shape, t.stride(), t.dtype) for t in tensors]
    try:
        plan = _plans[key]
    except KeyError:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _plans[key] = _make_plan(problem(), tensors)
    if plan is None:
        return None
    words, pointers, places, out_like, lse_like, ragged = plan
    if ragged:
        read_spans(problem())
    results = empty_on_cpu(*out_like), empty_on_cpu(*lse_like)
    words, pointers = words[:], pointers[:]
    for (word, pointer), tensor in zip(places, (*tensors, *results), strict=True):
        if not (address := tensor.data_ptr()):
            return None  # Its storage was freed, which the op reports.
        words[word], pointers[pointer] = address, tensor
    LAUNCHERS["cpu"]("attention", words.tobytes(), tuple(pointers))
    return results


def _make_plan(p: Problem, tensors: Sequence[Tensor]) -> _Plan | None:
    """None if the kernel does not serve the problem, or needs anything but these very tensors."""
    inputs = {name: t for name, t in zip(NAMES, p.tensors, strict=False) if t is not None}
    if p.query.dim() != 4 or list(map(id, inputs.values())) != list(map(id, tensors)):
        return None
    check_problem(p)
    if not native.serves("cpu", p):
        return None
    given: dict[str, Any] = {}
    out, lse = native.launch(given.update, p)
    if any(given[name].data_ptr() != tensor.data_ptr() for name, tensor in inputs.items()):
        return None
    pack, places = _layout()
    return _Plan(
        array.array("q", pack(**given)),
        [None] * len(places),
        [places[name] for name in (*inputs, "out", "lse")],
        (tuple(out.shape), out.stride(), out.dtype),
        (tuple(lse.shape), lse.stride(), lse.dtype),
        p.ragged,
    )


@functools.cache
def _layout() -> tuple[Callable[..., bytes], dict[str, tuple[int, int]]]:
    """What packs an AttentionArgs, and each pointer's word and number."""
    fields = loaded["cpu"].interface["structs"]["AttentionArgs"]
    starts = itertools.accumulate((len(letters) for _, letters in fields), initial=0)
    words = {name: at for (name, kind), at in zip(fields, starts, strict=False) if kind[0] == "P"}
    places = {name: (word, number) for number, (name, word) in enumerate(words.items())}
    return by_name("attention", fields, lambda struct, _: struct), places
