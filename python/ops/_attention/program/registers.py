"""Gives registers to the values of three lists of steps, by the rules of attention_program.h."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from .graph import BOOL

MAX_STEPS, MAX_REGISTERS = 128, 12
_SCORE, _GRADIENT, IMMEDIATE = 0, 1, 255


class Unsupported(Exception):
    """The kernels cannot serve a call. The message names the cause and the remedy."""


class TooLarge(Unsupported):
    def __init__(self, needs: str, most: int) -> None:
        super().__init__(f"the mod has {needs}, and the kernels take {most}; simplify it")


class Value:
    def __init__(self, type: str) -> None:
        self.type = type


class Step(NamedTuple):
    opcode: str
    result: Value | None
    sources: tuple[Value, ...]  # For the fields a and b.
    fields: Mapping[str, Any] = MappingProxyType({})  # What else goes into `to`, a and b.
    immediate: Any = 0

    def reads(self) -> list[Value]:
        others = *self.fields.values(), self.immediate
        return [*self.sources, *(x for x in others if isinstance(x, Value))]


# (opcode, to, a, b, immediate). ("dtype", operand) and ("size", tensor) are known at the launch.
Placed = tuple[str, Any, Any, Any, Any]
Written = tuple[Value, list[Step], Value | None]  # A list's input, steps and result.


class Lists(NamedTuple):
    score: tuple[Placed, ...]
    mask: tuple[Placed, ...]
    gradient: tuple[Placed, ...]
    registers: int
    mask_register: int


def allocate(score: Written, mask: Written, gradient: Written) -> Lists:
    named = {_SCORE} if gradient[2] is None else {_SCORE, _GRADIENT}
    places = {score[0]: _SCORE, gradient[0]: _GRADIENT}
    mask_steps = _place(mask[1], places, named, [mask[2]])
    mask_register = 0 if mask[2] is None else places[mask[2]]
    spoilt = {_SCORE, *(step[1] for step in mask_steps)}

    # What the gradient steps read of the score steps' values outlives the mask and the softmax.
    later = {x for step in gradient[1] for x in step.reads()} | {gradient[2]}
    steps, copy = score[1], Value(score[0].type)
    if score[0] in later:
        steps, later = [Step("Copy", copy, (score[0],)), *steps], later - {score[0]} | {copy}
    kept = [step.result for step in steps if step.result in later]
    barred = named - {_SCORE} | ({mask_register} if mask_steps else set())
    score_steps = _place(
        steps, places, barred, [score[2], *kept], dict.fromkeys(kept, spoilt), score[0]
    )
    score_steps += _moved(places, score[2], _SCORE)

    places[score[0]] = places.get(copy, _SCORE)
    alive = [gradient[0], *[score[0] if x is copy else x for x in kept]]
    gradient_steps = _place(gradient[1], places, {_SCORE}, [gradient[2]], {}, *alive)
    gradient_steps += _moved(places, gradient[2], _GRADIENT)

    lists = tuple(score_steps), tuple(mask_steps), tuple(gradient_steps)
    count = sum(map(len, lists))
    registers = (
        1 + max(*named, *(places[x] for x in places if x is not gradient[0])) if count else 0
    )
    if count > MAX_STEPS:
        raise TooLarge(f"{count} steps", MAX_STEPS)
    if registers > MAX_REGISTERS:
        raise TooLarge(f"{registers} values at one time", MAX_REGISTERS)
    return Lists(*lists, registers, mask_register)


def _moved(places: dict[Value, int], result: Value | None, home: int) -> list[Placed]:
    return (
        [] if result is None or places[result] == home else [("Copy", home, places[result], 0, 0)]
    )


def _place(
    steps: list[Step],
    places: dict[Value, int],
    barred: set[int],
    results: Iterable[Value | None],
    also_barred: Mapping[Any, set[int]] = MappingProxyType({}),
    *inputs: Any,
) -> list[Placed]:
    """Each value takes the lowest register that is free, so results tend to need no copy."""
    last_use: dict[Any, int] = {x: i for i, step in enumerate(steps) for x in step.reads()}
    last_use |= dict.fromkeys(results, len(steps))
    alive, placed = set(inputs), []
    for i, step in enumerate(steps):
        if (result := step.result) is not None:
            overwrites = result.type != BOOL and step.opcode != "Gather"
            alive = {
                x
                for x in alive
                if last_use.get(x, -1) > i
                or (last_use.get(x) == i and not (overwrites and x.type == result.type))
            }
            taken = barred | also_barred.get(result, set()) | {places[x] for x in alive}
            places[result] = next(r for r in itertools.count() if r not in taken)
            alive.add(result)
        fields = {"to": result, **dict(zip("ab", step.sources, strict=False)), **step.fields}
        parts = *(fields.get(name) or 0 for name in ("to", "a", "b")), step.immediate
        placed.append((step.opcode, *(places[x] if isinstance(x, Value) else x for x in parts)))
    return placed  # type: ignore[return-value]
