"""torch.ops.ascend.fused_attention and its backward."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._runtime import torch_private as private
from .._runtime.backend import backend_for, choose
from .._runtime.checks import is_dtensor
from .._runtime.operator import (
    Call,
    FollowsBackend,
    Operator,
    ReportsBackend,
    reported_backend,
    save,
    saved_primals,
)
from .._runtime.registration import register
from . import native
from .batching import vmap_rule
from .checks import check_backward, check_problem
from .flops import count_flops
from .problem import ARGUMENTS, LSE, NAMES, WEIGHT_SUM, Gradients, Problem, split_like
from .program.registers import Unsupported
from .reference import loop
from .slow_path import warn_of_slow_path

Outputs = tuple[Any, ...]
_FORWARD_MODE = "the kernels have no forward-mode derivative; use reverse mode"
_HIGHER_ORDER = "the kernels have no second derivative; differentiate only once"


class _Forward(Operator):
    Call = Problem
    check = staticmethod(check_problem)

    def fake(self, p: Problem) -> Outputs:
        return p.new_outputs()

    def reference(self, p: Problem) -> Outputs:
        outputs = p.new_outputs()
        return tuple(map(Tensor.copy_, outputs, loop.attend(p)))

    def native(self, backend: str, p: Problem) -> Outputs:
        try:
            return self.in_torch(p) if native.is_empty(p) else native.forward(backend, p)
        except Unsupported as cause:
            warn_of_slow_path(backend, str(cause))
        return self.in_torch(p)


@register
class FusedAttention(ReportsBackend, _Forward):
    schema = f"fused_attention({ARGUMENTS}) -> (Tensor out, Tensor lse, Tensor backend)"

    def forward(self, ctx: Any, p: Problem) -> Outputs:
        trains = torch.is_grad_enabled() and any(ctx.needs_input_grad)
        out, statistics, backend = self(p._replace(statistics=p.statistics or trains))
        lse = statistics[..., LSE].clone() if trains and not p.statistics else statistics
        weight_sums = statistics[..., WEIGHT_SUM].detach() if trains else None
        ctx.rest = self.with_tensors(p)
        save(ctx, *self.tensors(p), outputs=(out, lse, weight_sums, backend))
        return out, lse, backend

    def backward(self, ctx: Any, *grads: Any) -> Outputs:
        *tensors, out, lse, weight_sums, backend = ctx.saved_tensors
        p, needs, (grad_out, grad_lse, _) = (
            self.with_tensors(ctx.rest, tensors),
            self.needs(ctx),
            grads,
        )
        if p.statistics:
            lse, grad_lse = lse[..., LSE], None if grad_lse is None else grad_lse[..., LSE]
        if grad_out is None:
            grad_out = out.new_zeros(()).expand_as(out)
        numbers = [i for i, needed in enumerate(needs.captured) if needed]
        given = out, lse, backend, grad_out, grad_lse, needs.mask, needs.alibi_slopes
        result = attention_backward(p, *given, weight_sums=weight_sums, captured_grads=numbers)
        parts = split_like(result.captured, [p.captured[i] for i in numbers])
        by_number = dict(zip(numbers, parts, strict=True))
        return Problem(
            *result[:3],
            mask=result.mask,
            sinks=_sinks_gradient(p.sinks, lse, result.delta) if needs.sinks else None,
            alibi_slopes=result.alibi_slopes,
            captured=[by_number.get(i) for i in range(len(p.captured))],  # type: ignore[misc]
        )

    def jvp(self, ctx: Any, tangents: Problem) -> Any:
        def outputs(tensors: Sequence[Tensor]) -> Outputs:
            p = self.with_tensors(ctx.rest, tensors)
            out, lse = loop.attend(p, tracked=True)
            return out.to(p.query.dtype), lse

        *primals, _, _, _, _ = saved_primals(ctx)
        warn_of_slow_path(backend_for(primals[0]), _FORWARD_MODE)
        return *_push_forward(outputs, primals, self.tensors(tangents)), None

    def vmap(self, size: int, dims: Call, call: Call) -> Any:
        return vmap_rule(self, size, dims, call, results=2), (0, 0, None)

    def sharded(self, p: Problem) -> Outputs:
        return _attend_shards(self, p)


@register
class FusedAttentionBackward(FollowsBackend):
    """Its results are `Gradients`. `captured_grads` numbers the captured tensors that need one."""

    schema = (
        "fused_attention_backward(Tensor out, Tensor lse, Tensor backend, Tensor grad_out, "
        f"Tensor? grad_lse, bool mask_grad, bool alibi_grad, {ARGUMENTS}, "
        "Tensor? weight_sums=None, int[] captured_grads=[]) -> (Tensor grad_query, "
        "Tensor grad_key, Tensor grad_value, Tensor delta, Tensor grad_mask, "
        "Tensor grad_alibi_slopes, Tensor grad_captured)"
    )
    differentiable = True

    def check(self, call: Call) -> None:
        check_backward(_problem(call), call)

    def fake(self, call: Call) -> Outputs:
        p, likes = _problem(call), _likes(call)
        others = [call.out.new_empty(0) if t is None else t.new_empty(t.shape) for t in likes[3:6]]
        captured = call.lse.new_empty(sum(call.captured[i].numel() for i in call.captured_grads))
        return *(p.new_result(tensor, tensor.shape) for tensor in p[:3]), *others, captured

    def reference(self, call: Call) -> Outputs:
        with choose(reported_backend(call)):
            grads = loop.attend_backward(_problem(call), call)
        pairs = zip(self.fake(call), grads, strict=True)
        return tuple(output if grad is None else output.copy_(grad) for output, grad in pairs)

    def native(self, backend: str, call: Call) -> Outputs:
        p = _problem(call)
        try:
            if not native.is_empty(p):
                return _typed(call, native.backward(backend, p, call))
        except Unsupported as cause:
            warn_of_slow_path(backend, str(cause))
        return self.in_torch(call)

    def forward(self, ctx: Any, call: Call) -> Outputs:
        ctx.rest = self.with_tensors(call)
        save(ctx, *self.tensors(call))
        return self(call)

    def backward(self, ctx: Any, *grads: Any) -> Outputs:
        tensors, needs = ctx.saved_tensors, self.tensors(self.needs(ctx))
        used = [i for i, grad in enumerate(grads) if grad is not None]

        def outputs(inputs: dict[int, Tensor]) -> list[Tensor]:
            call = self.with_tensors(
                ctx.rest, [inputs.get(i, tensor) for i, tensor in enumerate(tensors)]
            )
            results = _tracked_gradients(call)
            return [results[i] for i in used]

        backend = reported_backend(self.with_tensors(ctx.rest, tensors))
        warn_of_slow_path(backend, _HIGHER_ORDER)
        with choose(backend), private.no_autocast():
            inputs = {i: tensor for i, tensor in enumerate(tensors) if needs[i]}
            (results,) = torch.func.vjp(outputs, inputs)[1]([grads[i] for i in used])
        return self.with_tensors(ctx.rest, [results.get(i) for i in range(len(tensors))])

    def jvp(self, ctx: Any, tangents: Call) -> Any:
        def outputs(tensors: Sequence[Tensor]) -> Outputs:
            return _tracked_gradients(self.with_tensors(ctx.rest, tensors))

        primals = saved_primals(ctx)
        warn_of_slow_path(backend_for(primals[0]), _FORWARD_MODE)
        return _push_forward(outputs, primals, self.tensors(tangents))

    def vmap(self, size: int, dims: Call, call: Call) -> Any:
        return vmap_rule(self, size, dims, call, results=7), 0


def fused_attention(p: Problem) -> tuple[Tensor, Tensor]:
    """out and lse."""
    if torch.compiler.is_dynamo_compiling():
        return torch.ops.ascend.fused_attention.default(*p)[:2]
    if is_dtensor(p.query):  # Under inference_mode the dispatcher would not reach `sharded`.
        return _attend_shards(FusedAttention.run, p)[:2]
    if p.captured and private.transform_active():
        # The dispatcher does not look into an optional list, so query must show what vmap maps.
        zeros = [tensor.new_zeros((), dtype=p.query.dtype) for tensor in p.captured]
        p = p._replace(query=p.query + sum(zeros))
    return FusedAttention.run(p)[:2]


def attention_backward(p: Problem, *given: Any, **options: Any) -> Gradients:
    """`given` are the backward op's arguments that come before the problem's."""
    return Gradients(*torch.ops.ascend.fused_attention_backward.default(*given, *p, **options))


def _attend_shards(attend: Callable[[Problem], Outputs], p: Problem) -> Outputs:
    from .sharding import attend_shards  # Slow: it imports torch.distributed.tensor.

    return attend_shards(attend, p)


def _problem(call: Sequence[Any]) -> Problem:
    return Problem(*call[7 : 7 + len(NAMES)])


def _likes(call: Call) -> list[Any]:
    """A tensor of each result's type, or None if it is not asked for."""
    mask = call.mask if call.mask_grad else None
    slopes = call.alibi_slopes if call.alibi_grad else None
    return [call.query, call.key, call.value, call.lse, mask, slopes, call.lse]


def _typed(call: Call, grads: Sequence[Tensor | None]) -> Outputs:
    return tuple(
        (call.out if like is None else like).new_empty(0) if grad is None else grad.to(like.dtype)
        for grad, like in zip(grads, _likes(call), strict=True)
    )


def _tracked_gradients(call: Call) -> Outputs:
    return _typed(call, loop.attend_backward(_problem(call), call, tracked=True))


def _sinks_gradient(sinks: Tensor, lse: Tensor, delta: Tensor) -> Tensor:
    weights = (sinks[:, None] - lse.masked_fill(lse == -math.inf, math.inf)).exp()
    return -(weights * delta).sum((0, 2))


def _push_forward(
    function: Callable[[Sequence[Tensor]], Outputs], primals: Sequence[Any], tangents: Sequence[Any]
) -> Outputs:
    """The tangents of `function`'s outputs, at the level of forward mode that is asking."""
    duals = [
        primal if tangent is None else private.dual(primal, tangent)
        for primal, tangent in zip(primals, tangents, strict=True)
    ]
    with private.no_autocast():
        results = map(forward_ad.unpack_dual, function(duals))
    return tuple(torch.zeros_like(y) if tangent is None else tangent for y, tangent in results)


count_flops("fused_attention", lambda args: Problem(*args), key_products=1, value_products=1)
count_flops("fused_attention_backward", _problem, key_products=3, value_products=2)
