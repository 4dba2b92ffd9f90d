"""Attention with a score_mod or a mask_mod: as a program if it can be one, and else in the loop."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..._runtime import torch_private as private
from ..._runtime.backend import backend_for, choose
from ..._runtime.checks import compute_dtype, is_dtensor
from ..checks import check_size
from ..ops import fused_attention
from ..problem import Problem
from ..program.hoisting import BOTH, Known, for_each_score
from ..program.lookups import IndexByTensors
from ..program.registers import Unsupported
from ..program.replay import Replayed
from ..program.stand_ins import StandInsFirst
from ..program.tracer import Evaluator, Tracer
from ..reference import loop, strips
from ..reference.variant import only_where
from ..slow_path import warn_of_slow_path
from .inputs import as_batch, without_autocast


class Mods(NamedTuple):
    op: str
    score: Callable[..., Any] | None
    mask: Callable[..., Any] | None = None
    # None if they are written for one score. For a tile: its axes before the queries'.
    leading: Sequence[int] | None = None
    q_offset: int = 0
    fixed_shape: bool = False  # Whether `score` serves only a tile of all scores.


def attend_with_mods(p: Problem, mods: Mods) -> tuple[Tensor, Tensor]:
    if torch.compiler.is_dynamo_compiling():
        from .compiled_mods import attend_compiled  # Slow: it imports Dynamo.

        return attend_compiled(p, mods)
    return attend_eagerly(p, mods)


def attend_eagerly(p: Problem, mods: Mods) -> tuple[Tensor, Tensor]:
    check_size(p.query.shape[2], p.slots())
    if any(size == 0 for size in (*p.query.shape[:3], p.slots())):
        return fused_attention(p)
    with without_autocast(p.query):
        try:
            p = _with_program(p, mods)
        except Unsupported as cause:
            if is_dtensor(p.query):
                raise NotImplementedError(
                    f"{mods.op}: on DTensors a mod must run in the kernels, but {cause}"
                ) from None
            warn_of_slow_path(backend_for(p.query), str(cause))
        else:
            return fused_attention(p)
        with _explaining_vmap(mods):
            with contextlib.suppress(Unsupported):
                return _by_loop(p, mods, traceable=True, elementwise=True)
            if mods.leading is not None:
                with contextlib.suppress(Unsupported):
                    return _by_loop(p, mods, traceable=True)
            return _by_loop(p, mods)


@contextlib.contextmanager
def _explaining_vmap(mods: Mods) -> Iterator[None]:
    """The loop maps a mod for one score over a tile, but its author knows of no vmap."""
    try:
        yield
    except RuntimeError as error:
        if mods.leading is not None or not str(error).startswith("vmap:"):
            raise
        raise RuntimeError(
            f"{mods.op}: a mod's arguments are tensors that stand for all scores at once, so it "
            "can neither read them in Python nor draw random numbers. Write torch.where for if, & "
            "and | for and and or, torch's functions for max and math's, and a tensor for a list. "
            f"torch said: {error}"
        ) from error


def _shape_of_scores(p: Problem, mods: Mods) -> tuple[int, ...]:
    leading = p.query.shape[:2] if mods.leading is None else mods.leading
    return *leading, p.query.shape[2], p.slots()


def _with_program(p: Problem, mods: Mods) -> Problem:
    query, per_score, shape = p.query, mods.leading is None, _shape_of_scores(p, mods)
    tracer = Tracer(shape, query.device, compute_dtype(query.dtype), per_score)

    def indices() -> list[Tensor]:
        axes = range(4) if per_score else (len(shape) - 2, len(shape) - 1)
        return [tracer.index(axis, mods.q_offset if axis == len(shape) - 2 else 0) for axis in axes]

    gathering: Any = contextlib.nullcontext()
    if is_dtensor(query):
        from ..sharding import WholeTensors  # Slow: it imports torch.distributed.tensor.

        gathering = WholeTensors()

    def run(mod: Callable[..., Any], *args: Tensor) -> Any:
        with StandInsFirst(), gathering:
            return mod(*args)

    score: Tensor = tracer.score()
    visible = None
    if mods.score is not None:
        score = _checked_score(mods.op, run(mods.score, score, *indices()), score.shape)
    if mods.mask is not None:
        visible = _checked_mask(mods.op, run(mods.mask, *indices()))
    program, captured = tracer.program(score, visible)
    captured = [t if t.dim() == 1 else as_batch(t, shape) for t in captured]
    if torch.is_grad_enabled() and private.can_read(query):
        # The program reads copies. With the originals saved too, a write to one is an error.
        originals = [t for t in tracer.captured.values() if t.device == query.device]
        captured += [t.detach() for t in originals if not t.is_inference()]
    return p.replace(program=program.text(), captured=captured)


def _by_loop(
    p: Problem, mods: Mods, traceable: bool = False, elementwise: bool = False
) -> tuple[Tensor, Tensor]:
    """Autograd follows the loop. Where it can, it keeps no tile, and replays the mods instead.

    An elementwise mod runs on stand-ins, which keep a hidden score's NaN out of the gradients.
    """
    followed = private.transform_active() or private.dual_level_active()
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    replays = traceable and torch.is_grad_enabled() and not (followed or traced)
    query, backend, evaluator = p.query, backend_for(p.query), None
    tensors, options = p[:5], p[5:]
    if elementwise:
        shape, dtype = _shape_of_scores(p, mods), compute_dtype(query.dtype)
        evaluator = Evaluator(shape, query.device, dtype, mods.leading is None)

    def run(strip: strips.Strip) -> Any:
        each = {cols.start: _replayed(mods) if replays else mods for cols in strip.tiles}
        attend = functools.partial(_attend_strip, options, backend, each, evaluator, strip)
        result = checkpoint(attend, *tensors, use_reentrant=False) if replays else attend(*tensors)
        if result is None:
            raise Unsupported("the loop cannot run the mod in this way")
        return result

    cut = [strips.whole(p)] if mods.fixed_shape else strips.cut(p, mods.leading is None)
    out, lse = loop.attend_strips(p, cut, run)
    return p.new_outputs()[0].copy_(out) if p.keep_layout else out.to(query.dtype), lse


def _attend_strip(
    options: Sequence[Any],
    backend: str,
    mods: dict[int, Mods],
    evaluator: Evaluator | None,
    strip: strips.Strip,
    *tensors: Any,
) -> Any:
    """The tensors come as arguments, so that an outer checkpoint can free them.

    None if the mods cannot be followed: an exception that leaves a checkpoint holds its tensors.
    """
    p = Problem(*tensors, *options)

    def variant(strip: strips.Strip, cols: slice) -> _Called:
        return _Called(p, mods[cols.start], evaluator, (*strip.queries(p), cols))

    with choose(backend), without_autocast(p.query), contextlib.suppress(Unsupported):
        return loop.attend_strip(p, variant, True, strip)
    return None


def _replayed(mods: Mods) -> Mods:
    return mods._replace(
        score=mods.score and Replayed(mods.score), mask=mods.mask and Replayed(mods.mask)
    )


class _Called:
    """The mods themselves, on one tile of the loop."""

    def __init__(
        self, p: Problem, mods: Mods, evaluator: Evaluator | None, index: strips.Index
    ) -> None:
        self.mods, self.evaluator = mods, evaluator
        entries = torch.arange(p.query.shape[0], device=p.query.device)[index[0]]
        ranges = [entries, *(strips.positions(part, p.query) for part in index[1:])]
        self.indices = [
            x.view([-1 if axis == i else 1 for axis in range(4)]) for i, x in enumerate(ranges)
        ]

    def visible(self) -> Tensor | None:
        if self.mods.mask is None or not self.indices[3].numel():
            return None
        return self._for_each_score(self.mods.mask, functools.partial(_checked_mask, self.mods.op))

    def modified(self, scores: Tensor, visible: Tensor | None) -> Tensor:
        op, mod, _, leading, q_offset, _ = self.mods
        if mod is None or not scores.numel():
            return scores
        tile = only_where(visible, scores).clone()  # The mod may write to it.
        if leading is None:
            result = self._for_each_score(mod, lambda x: _checked_score(op, x, ()), tile)
            return result.to(scores.dtype).expand(scores.shape)
        tile = tile.reshape(*leading, *scores.shape[2:])
        args = [tile, self.indices[2][0, 0] + q_offset, self.indices[3][0, 0].clone()]
        if (evaluator := self.evaluator) is not None:
            args = [evaluator.stand_in(Known(evaluator.padded(t), BOTH), t.shape) for t in args]
        result = _checked_score(op, mod(*args), tile.shape)
        if evaluator is not None:
            result = evaluator.value_of(result).tensor.expand(tile.shape)
        return result.to(scores.dtype).reshape(scores.shape)

    def _for_each_score(
        self, mod: Any, checked: Callable[[Any], Tensor], *scores: Tensor
    ) -> Tensor:
        tensors, evaluator = [*scores, *self.indices], self.evaluator
        if evaluator is None:
            with IndexByTensors():
                return for_each_score(lambda *args: checked(mod(*args)), tensors, 4)
        result = checked(mod(*(evaluator.stand_in(Known(t, BOTH), ()) for t in tensors)))
        return evaluator.value_of(result).tensor


def _checked_score(op: str, modified: Any, shape: Sequence[int]) -> Tensor:
    if not isinstance(modified, Tensor) or not modified.is_floating_point():
        got = modified.dtype if isinstance(modified, Tensor) else type(modified).__name__
        raise TypeError(f"{op}: score_mod must return a float tensor, got {got}")
    if modified.shape != shape:
        raise ValueError(
            f"{op}: score_mod must return the shape of its scores, "
            f"{list(shape)}, got {list(modified.shape)}"
        )
    return modified


def _checked_mask(op: str, visible: Any) -> Tensor:
    if not isinstance(visible, Tensor):
        raise TypeError(f"{op}: mask_mod must return one bool, got {type(visible).__name__}")
    if visible.dtype != torch.bool or visible.dim():
        got = f"{visible.dtype} of shape {list(visible.shape)}"
        raise TypeError(f"{op}: mask_mod must return one bool, got {got}")
    return visible
