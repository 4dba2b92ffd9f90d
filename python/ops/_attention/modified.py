"""Attention with a score_mod or a mask_mod, which no op can take: the loop, tied to autograd."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._runtime import torch_private as private
from .._runtime.backend import backend_for, choose
from .._runtime.operator import derivatives_are_tracked
from . import native, parts
from .checks import check_size
from .inputs import without_autocast
from .loop import Attended, attend, attend_backward, sinks_gradient
from .problem import Problem
from .strips import Strip
from .tile import Index, Mods, widen

_INPUTS = 5  # query, key, value, mask and sinks


def is_traced() -> bool:
    """Whether a compiler, torch.func or forward-mode autograd has to see every step."""
    return (
        torch.compiler.is_compiling()
        or private.transform_active()
        or private.dual_level_active()
        or torch.jit.is_tracing()
    )


def fix_sizes(p: Problem) -> None:
    """Refuses an absurd size, and under a compiler makes the sizes constants."""
    if torch.compiler.is_compiling():
        # The loops are unrolled for one length anyway, and symbolic heads and widths make every
        # view slow to trace. Reading a size as an index fixes it.
        for tensor in p.qkv:
            for size in tensor.shape[1:]:
                operator.index(size)
    check_size(p)


def attend_modified(op: str, p: Problem, strips: list[Strip], mods: Mods) -> tuple[Tensor, Tensor]:
    """out and lse, whose backward recomputes the tiles."""
    with without_autocast(p.query):
        if is_traced():
            out, lse, _ = attend(p, strips, Mods(mods.score, mods.visible, tracked=True))
        else:
            out, lse = _attend_eagerly(op, p, strips, mods)
    return out.to(p.query.dtype), lse


def _attend_eagerly(op: str, p: Problem, strips: list[Strip], mods: Mods) -> tuple[Tensor, Tensor]:
    # A Function gives gradients to its arguments alone, and what score_mod captures is known only
    # once it has run. So the loop comes first, and the Function is attached to its result.
    captured: dict[int, Tensor] = {}

    def capture(tensor: Tensor) -> Tensor:
        return captured.setdefault(id(tensor), tensor).detach()

    watched = _swapping(mods, capture) if torch.is_grad_enabled() else mods
    with torch.no_grad():
        result = (parts.attend if by_kernels(p, mods) else attend)(p, strips, watched)
    inputs = *p.tensors[:_INPUTS], *captured.values()
    if not (torch.is_grad_enabled() and private.any_requires_grad(*inputs)):
        return result.out.detach(), result.lse.detach()  # A view made under no_grad is frozen.
    return _Recompute.apply((op, p.tensors[_INPUTS:] + p.options, strips, mods), result, *inputs)


def by_kernels(p: Problem, mods: Mods) -> bool:
    """Whether each tile is a call of the fused op."""
    return not is_traced() and mods.score is None and native.serves(backend_for(p.query), p)


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Any, result: Attended, *inputs: Any) -> tuple[Tensor, Tensor]:
        ctx.plan, ctx.backend, ctx.captured = plan, backend_for(inputs[0]), inputs[_INPUTS:]
        out, lse = result.out.detach(), result.lse.detach()
        ctx.save_for_backward(out, lse, result.weight_sum, *inputs)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        op, options, strips, mods = ctx.plan
        saved, create_graph = ctx.saved_tensors, torch.is_grad_enabled()
        forward, tracked = Attended(*saved[:3]), derivatives_are_tracked()
        # Each input gets a node of its own, or one made from another would count twice.
        with torch.enable_grad():
            inputs: list[Any] = [
                t if t is None else t.view_as(t) if tracked else t.detach().requires_grad_(need)
                for t, need in zip(saved[3:], ctx.needs_input_grad[2:], strict=True)
            ]
        p, captured = Problem(*inputs[:_INPUTS], *options), inputs[_INPUTS:]
        stand_ins = {id(t): new for t, new in zip(ctx.captured, captured, strict=True)}
        unread = set(stand_ins)

        def stand_in(tensor: Tensor) -> Tensor:
            unread.discard(id(tensor))
            return stand_ins.get(id(tensor), tensor)

        mods = replace(_swapping(mods, stand_in), tracked=tracked)
        with choose(ctx.backend), private.no_autocast():
            if tracked:
                with torch.enable_grad():
                    again = attend(p, strips, mods)
                grads = _through_autograd(again[:2], inputs, (grad_out, grad_lse), create_graph)
                lse = again.lse
            elif by_kernels(p, mods):
                grads = [*parts.attend_backward(p, strips, mods, forward, grad_out, grad_lse)]
                return None, None, *grads, None, None
            else:
                grads, lse = _by_loop(p, strips, mods, forward, grad_out, grad_lse, captured)
        if mods.score is not None:
            _check_replay(op, bool(unread), forward.lse, lse)
        return None, None, *grads


def _by_loop(
    p: Problem,
    strips: list[Strip],
    mods: Mods,
    forward: Attended,
    grad_out: Tensor,
    grad_lse: Tensor,
    captured: Sequence[Tensor],
) -> tuple[list[Any], Tensor]:
    """The gradients of the inputs and of `captured`, and the lse of the recomputed scores."""
    totals = [torch.zeros_like(widen(tensor)) for tensor in captured]

    def pull_back(modified: Tensor, scores: Tensor, grad: Tensor) -> Tensor:
        if not modified.requires_grad:
            return torch.zeros_like(scores)
        wanted = scores, *captured
        grad, *shares = torch.autograd.grad(modified, wanted, grad, materialize_grads=True)
        totals[:] = map(torch.add, totals, shares)
        return grad

    def linearized(scores: Tensor, index: Index) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        scores = scores.detach().requires_grad_()
        with torch.enable_grad():
            modified = mods.modified(scores, index)
        return modified.detach(), functools.partial(pull_back, modified, scores)

    out, lse, weight_sum = forward
    grads, lse_again = attend_backward(
        p,
        strips,
        mods,
        out,
        lse,
        grad_out / weight_sum.unsqueeze(3),
        grad_lse / weight_sum,
        mask_grad=p.mask is not None and p.mask.requires_grad,
        linearized=None if mods.score is None else linearized,
    )
    grad_sinks = None
    if p.sinks is not None:
        grad_sinks = sinks_gradient(p.sinks, lse, grads.delta)
        lse_again = torch.logaddexp(lse_again, p.sinks[:, None].to(lse.dtype))
    return [*grads[:3], grads.mask, grad_sinks, *totals], lse_again


def _through_autograd(
    outputs: Sequence[Tensor], inputs: list[Any], grad_outputs: Sequence[Tensor], create_graph: bool
) -> list[Any]:
    wanted = [t for t in inputs if t is not None and t.requires_grad]
    # lse does not depend on value, which may be the only input with a gradient.
    live = [pair for pair in zip(outputs, grad_outputs, strict=True) if pair[0].requires_grad]
    if not live:  # No tile was visible.
        return [None] * len(inputs)
    ys, grad_ys = [y for y, _ in live], [grad for _, grad in live]
    grads = iter(
        torch.autograd.grad(ys, wanted, grad_ys, create_graph=create_graph, materialize_grads=True)
    )
    return [next(grads) if t is not None and t.requires_grad else None for t in inputs]


def _check_replay(op: str, lost_tensor: bool, before: Tensor, after: Tensor) -> None:
    if lost_tensor:
        raise RuntimeError(
            f"{op}: in the backward pass score_mod did not read a tensor that needs a "
            "gradient and that it read in the forward pass. It must keep its variables until then, "
            "and hand such tensors straight to torch functions, not to an autograd.Function"
        )
    if private.has_values(before) and not before.allclose(after, 1e-3, 1e-3, equal_nan=True):
        raise RuntimeError(
            f"{op}: score_mod gave other scores in the backward pass than in the forward "
            "pass. It must draw no random numbers, and what it reads must not change in between"
        )


def _swapping(mods: Mods, swap: Callable[[Tensor], Tensor]) -> Mods:
    """Makes score_mod read `swap(t)` for each tensor t that requires grad."""
    return replace(mods, run=functools.partial(_run_swapping, swap))


def _run_swapping(swap: Callable[[Tensor], Tensor], score_mod: Any, *args: Tensor) -> Any:
    # With grad mode on, a tensor that slips past the swap marks whatever is made from it.
    with torch.enable_grad(), _Swap(swap) as mode:
        modified = score_mod(*args)
    return mode.visit(modified)


class _Swap(TorchFunctionMode):
    def __init__(self, swap: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.swap = swap

    def visit(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.swap(value) if value.requires_grad else value
        if type(value) in (list, tuple):
            return type(value)(map(self.visit, value))
        return value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*self.visit(args), **{k: self.visit(v) for k, v in (kwargs or {}).items()})
