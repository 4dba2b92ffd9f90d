"""Ties the backward loop to autograd, tensors that score_mod captures included."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._runtime import torch_private as private
from .._runtime.backend import backend_for, choose
from .backward import attend_backward
from .loops import Attended, attend, attend_traceably
from .plan import Plan


def is_traced() -> bool:
    """Whether a compiler, torch.func or forward-mode autograd has to see every step."""
    return (
        torch.compiler.is_compiling()
        or private.transform_active()
        or private.dual_level_active()
        or torch.jit.is_tracing()
    )


def attend_with_gradients(
    plan: Plan, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """out and lse, whose backward recomputes the tiles."""
    if is_traced():
        result = attend_traceably(plan, query, key, value, mask)
        return result.out, result.lse  # torch 2.7 cannot trace a slice of a named tuple.
    if not torch.is_grad_enabled():
        return attend(plan, query, key, value, mask)[:2]

    # A Function gives gradients to its arguments alone, and what score_mod captures is known only
    # once it has run. So the loop comes first, and the Function is attached to its result.
    captured: dict[int, Tensor] = {}

    def capture(tensor: Tensor) -> Tensor:
        return captured.setdefault(id(tensor), tensor).detach()

    with torch.no_grad():
        result = attend(_swapping(plan, capture), query, key, value, mask)
    inputs = query, key, value, mask, *captured.values()
    if not private.any_requires_grad(*inputs):
        return result[:2]
    return _Recompute.apply(plan, result, *inputs)


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, result: Attended, *inputs: Any) -> tuple[Tensor, Tensor]:
        ctx.plan, ctx.backend, ctx.captured = plan, backend_for(inputs[0]), inputs[4:]
        out, lse = result.out.detach(), result.lse.detach()
        ctx.save_for_backward(out, lse, result.sum, result.max, *inputs)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        forward, create_graph = Attended(*saved[:4]), torch.is_grad_enabled()
        # Each input gets a node of its own, or one made from another would count twice.
        inputs: list[Any] = [
            t if t is None else t.view_as(t) if create_graph else t.detach().requires_grad_(need)
            for t, need in zip(saved[4:], ctx.needs_input_grad[2:], strict=True)
        ]
        query, key, value, mask, *captured = inputs
        stand_ins = {id(t): new for t, new in zip(ctx.captured, captured, strict=True)}
        unread = set(stand_ins)

        def stand_in(tensor: Tensor) -> Tensor:
            unread.discard(id(tensor))
            return stand_ins.get(id(tensor), tensor)

        arguments = _swapping(ctx.plan, stand_in), query, key, value, mask
        with choose(ctx.backend), private.no_autocast():
            if create_graph:
                again: Any = attend_traceably(*arguments)
                grads = _differentiable_gradients(again[:2], inputs, (grad_out, grad_lse))
            else:
                again = attend_backward(*arguments, forward, grad_out, grad_lse, captured)
                grads = [*again[:4], *again.captured]
        if ctx.plan.score_mod is not None:
            _check_replay(bool(unread), (forward.sum, forward.max), (again.sum, again.max))
        return None, None, *grads


def _differentiable_gradients(
    outputs: Sequence[Tensor], inputs: Sequence[Any], grad_outputs: Sequence[Tensor]
) -> list[Tensor | None]:
    wanted = [t for t in inputs if t is not None and t.requires_grad]
    # lse does not depend on value, which may be the only input with a gradient.
    live = [pair for pair in zip(outputs, grad_outputs, strict=True) if pair[0].requires_grad]
    ys, grad_ys = [y for y, _ in live], [grad for _, grad in live]
    grads = iter(
        torch.autograd.grad(ys, wanted, grad_ys, create_graph=True, materialize_grads=True)
    )
    return [next(grads) if t is not None and t.requires_grad else None for t in inputs]


def _check_replay(lost_tensor: bool, before: Sequence[Tensor], after: Sequence[Tensor]) -> None:
    if lost_tensor:
        raise RuntimeError(
            "flash_attention: in the backward pass score_mod did not read a tensor that needs a "
            "gradient and that it read in the forward pass. It must keep its variables until then, "
            "and hand such tensors straight to torch functions, not to an autograd.Function"
        )
    pairs = zip(before, after, strict=True)
    if not all(torch.allclose(a, b, rtol=1e-3, atol=1e-3, equal_nan=True) for a, b in pairs):
        raise RuntimeError(
            "flash_attention: score_mod gave other scores in the backward pass than in the forward "
            "pass. It must draw no random numbers, and what it reads must not change in between"
        )


def _swapping(plan: Plan, swap: Callable[[Tensor], Tensor]) -> Plan:
    """The plan with a score_mod that reads `swap(t)` for each tensor t that requires grad."""
    score_mod = plan.score_mod
    if score_mod is None:
        return plan

    def swapping_score_mod(scores: Tensor, q_pos: Tensor, kv_pos: Tensor) -> Tensor:
        # With grad mode on, a tensor that slips past the swap marks whatever is made from it.
        with torch.enable_grad(), _Swap(swap) as mode:
            modified = score_mod(scores, q_pos, kv_pos)
        return mode.visit(modified)

    return dataclasses.replace(plan, score_mod=swapping_score_mod)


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
