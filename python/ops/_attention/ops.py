"""torch.ops.ascend.fused_attention and its backward."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._runtime import torch_private as private
from .._runtime.backend import CPU_BACKENDS, choose
from .._runtime.operator import (
    Call,
    FollowsBackend,
    Operator,
    ReportsBackend,
    save,
    saved_primals,
)
from .._runtime.registration import register
from . import direct, native
from .batching import vmap_rule
from .checks import check_backward, check_problem, check_size
from .flops import count_flops
from .loop import Attended, attend, attend_backward, sinks_gradient
from .problem import ARGUMENTS, DIFFERENTIABLE, NAMES, TENSORS, Gradients, Problem
from .sequences import into_pages
from .strips import cut, tile_shape
from .tile import Mods

Outputs = tuple[Tensor, ...]
_COUNT = len(NAMES)
_COARSE = 1 << 14  # From here on, float32 leaves lse less than 9 bits of log(sum).


class _Forward(Operator):
    def check(self, call: Call) -> None:
        check_problem(Problem(*call))

    def fake(self, call: Call) -> Outputs:
        return Problem(*call).new_outputs()

    def reference(self, call: Call) -> Outputs:
        p = Problem(*call)
        check_size(p)
        out, lse = p.new_outputs()
        result = _by_loop(p)
        return out.copy_(result.out), lse.copy_(result.lse)

    def native(self, backend: str, call: Call) -> Outputs:
        p = Problem(*call)
        if not native.serves(backend, p):
            return self.in_torch(call)
        return native.forward(backend, p)


@register
class FusedAttention(ReportsBackend, _Forward):
    schema = f"fused_attention({ARGUMENTS}) -> (Tensor out, Tensor lse, Tensor backend)"

    def forward(self, ctx: Any, call: Call) -> Outputs:
        outputs = self(call)
        ctx.options = call[TENSORS:]
        save(ctx, *call[:TENSORS], *outputs)
        return outputs

    def backward(self, ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        *tensors, out, lse, backend = ctx.saved_tensors
        p = Problem(*tensors, *ctx.options)
        grad_out = out.new_zeros(()).expand_as(out) if grads[0] is None else grads[0]
        mask_grad, sinks_grad, alibi_grad = ctx.needs_input_grad[3:DIFFERENTIABLE]
        result = Gradients(
            *torch.ops.ascend.fused_attention_backward.default(
                *p.tensors, *p.options, out, lse, backend, grad_out, grads[1], mask_grad, alibi_grad
            )
        )
        grad_sinks = sinks_gradient(tensors[4], lse, result.delta) if sinks_grad else None
        return *result[:3], result.mask, grad_sinks, result.alibi_slopes

    def jvp(self, ctx: Any, tangents: Call) -> Any:
        def outputs(*tensors: Any) -> Outputs:
            p = Problem(*tensors, *ctx.options)
            out, lse, _ = _by_loop(p, tracked=True)
            return out.to(p.query.dtype), lse

        return *_push_forward(outputs, saved_primals(ctx)[:TENSORS], tangents[:TENSORS]), None

    def vmap(self, size: int, dims: Call, call: Call) -> Any:
        outputs = vmap_rule(self, size, dims, call, results=2)
        return outputs, (0, 0, None)


@register
class FusedAttentionBackward(FollowsBackend):
    """A gradient that is not asked for comes back empty."""

    schema = (
        f"fused_attention_backward({re.sub('=[^,]*', '', ARGUMENTS)}, Tensor out, Tensor lse, "
        "Tensor backend, Tensor grad_out, Tensor? grad_lse, bool mask_grad, bool alibi_grad) -> "
        "(Tensor grad_query, Tensor grad_key, Tensor grad_value, Tensor delta, Tensor grad_mask, "
        "Tensor grad_alibi_slopes)"
    )
    differentiable = True

    def check(self, call: Call) -> None:
        check_backward(Problem(*call[:_COUNT]), *call[_COUNT:])

    def fake(self, call: Call) -> Outputs:
        p = Problem(*call[:_COUNT])
        asked: Any = (p.mask, call.mask_grad), (p.alibi_slopes, call.alibi_grad)
        return (
            *[p.new_result(tensor, tensor.shape) for tensor in p.qkv],
            call.lse.new_empty(call.lse.shape),
            *[t.new_empty(t.shape) if wanted else p.query.new_empty(0) for t, wanted in asked],
        )

    def reference(self, call: Call) -> Outputs:
        with _as_the_forward(call):
            return self._stored(call, _gradients_by_loop(_sharpened(call)))

    def native(self, backend: str, call: Call) -> Outputs:
        p = Problem(*call[:_COUNT])
        if call.mask_grad or call.alibi_grad or not native.serves(backend, p):
            return self.in_torch(call)
        with _as_the_forward(call):
            call = _sharpened(call)
        grads = native.backward(backend, p, call.out, call.lse, call.grad_out, call.grad_lse)
        if p.block_table is None:
            return *grads[:4], p.query.new_empty(0), p.query.new_empty(0)
        return self._stored(call, _in_pages(p, grads))

    def _stored(self, call: Call, grads: Gradients) -> Outputs:
        pairs = zip(self.fake(call), grads, strict=True)
        return tuple(output if grad is None else output.copy_(grad) for output, grad in pairs)

    def forward(self, ctx: Any, call: Call) -> Outputs:
        given = {name: t for name, t in call._asdict().items() if isinstance(t, Tensor)}
        ctx.names, ctx.rest = list(given), call._replace(**dict.fromkeys(given))
        save(ctx, *given.values())
        return self(call)

    def backward(self, ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        call = ctx.rest._replace(**dict(zip(ctx.names, ctx.saved_tensors, strict=True)))
        needed = zip(call._fields, call, ctx.needs_input_grad, strict=False)
        inputs = {name: tensor for name, tensor, need in needed if need}
        used = [i for i, grad in enumerate(grads) if grad is not None]

        def outputs(inputs: dict[str, Tensor]) -> list[Tensor]:
            results = _tracked_gradients(call._replace(**inputs))
            return [results[i] for i in used]

        with _as_the_forward(call):
            (results,) = torch.func.vjp(outputs, inputs)[1]([grads[i] for i in used])
        return tuple(map(results.get, call._fields))

    def jvp(self, ctx: Any, tangents: Call) -> Any:
        def outputs(*tensors: Any) -> Outputs:
            return _tracked_gradients(
                ctx.rest._replace(**dict(zip(ctx.names, tensors, strict=True)))
            )

        return _push_forward(outputs, saved_primals(ctx), [getattr(tangents, n) for n in ctx.names])

    def vmap(self, size: int, dims: Call, call: Call) -> Any:
        return vmap_rule(self, size, dims, call, results=6), 0


count_flops("fused_attention", per_key_column=1, per_value_column=1)
count_flops("fused_attention_backward", per_key_column=3, per_value_column=2)


def fused_attention(p: Problem) -> tuple[Tensor, Tensor]:
    """out and lse."""
    given = p.tensors
    tensors = [t for t in given if t is not None]
    if direct.is_open(tensors):
        options = *[t is None for t in given], p.options
        if (results := direct.attend(tensors, options, lambda: p)) is not None:
            return results
    out, lse, _ = torch.ops.ascend.fused_attention.default(*given, *p.options)
    return out, lse


def _as_the_forward(call: Call) -> AbstractContextManager[None]:
    """Runs the loop's softmax steps on the backend that the forward reported."""
    known = call.backend.is_cpu and private.has_values(call.backend)
    return choose(CPU_BACKENDS[int(call.backend)] if known else "npu")


def _by_loop(p: Problem, tracked: bool = False) -> Attended:
    with private.no_autocast():
        return attend(p, cut(p, tile_shape(p)), Mods(tracked=tracked))


def _gradients_by_loop(call: Call, tracked: bool = False) -> Gradients:
    p = Problem(*call[:_COUNT])
    given = call.out, call.lse, call.grad_out, call.grad_lse, call.mask_grad, call.alibi_grad
    with private.no_autocast():
        grads, _ = attend_backward(p, cut(p, tile_shape(p)), Mods(tracked=tracked), *given)
    return _in_pages(p, grads)


def _tracked_gradients(call: Call) -> Outputs:
    """The backward op, in steps that autograd can follow."""
    grads = _gradients_by_loop(_sharpened(call, tracked=True), tracked=True)
    likes = call.query, call.key, call.value, call.lse, call.mask, call.alibi_slopes
    return tuple(
        call.query.new_empty(0) if grad is None else grad.to(like.dtype)
        for grad, like in zip(grads, likes, strict=True)
    )


def _in_pages(p: Problem, grads: Gradients) -> Gradients:
    if p.block_table is None:
        return grads
    return grads._replace(
        key=into_pages(grads.key, p.block_table, p.key),
        value=into_pages(grads.value, p.block_table, p.value),
    )


def _sharpened(call: Call, tracked: bool = False) -> Call:
    """Makes up for an lse so large that exp(score - lse) no longer sums to 1.

    A row that is masked with the lowest float has one. Looking for it makes a card wait, so there
    it is done only with an additive mask.
    """
    additive = call.mask is not None and call.mask.is_floating_point()
    if not (additive or call.lse.is_cpu):
        return call
    coarse = call.lse.nan_to_num(0, 0, 0).abs() > _COARSE
    if not (tracked or coarse.any()):
        return call
    weight_sum = _by_loop(Problem(*call[:_COUNT])).weight_sum.masked_fill(~coarse, 1).clamp(min=1)
    return call._replace(
        grad_out=(call.grad_out / weight_sum[..., None]).to(call.grad_out.dtype),
        grad_lse=None if call.grad_lse is None else call.grad_lse / weight_sum,
    )


def _push_forward(
    function: Callable[..., Outputs], primals: Sequence[Any], tangents: Sequence[Any]
) -> Outputs:
    """The tangents of `function`'s outputs, at the level of forward mode that is asking."""
    duals = [
        primal if tangent is None else private.dual(primal, tangent)
        for primal, tangent in zip(primals, tangents, strict=True)
    ]
    results = map(forward_ad.unpack_dual, function(*duals))
    return tuple(torch.zeros_like(y) if tangent is None else tangent for y, tangent in results)
