"""Attention over a sequence that is split across the ranks of a process group."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._runtime import torch_private as private
from .._runtime.backend import backend_for, choose
from .._runtime.checks import FLOATS
from .backward import attend_backward
from .inputs import prepare, scale_or_default
from .loops import Attended, attend
from .merge import merge_attention
from .plan import Plan
from .tiling import tile_shape

_OP = "ring_attention"


def ring_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    group: "dist.ProcessGroup | None" = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """This rank's slice of attention over the whole sequence.

    Rank r of `group` (by default, all ranks) holds the r-th of equal, contiguous slices of query,
    key and value. Keys and values travel round the ring while the previous ones are attended to.
    Every rank must make the call, and every rank must run its backward.
    """
    if torch.compiler.is_dynamo_compiling():  # A graph cannot hold transfers in flight.
        return torch.compiler.disable(ring_attention)(
            query, key, value, group=group, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
        )
    query, key, value, groups = prepare(_OP, query, key, value, enable_gqa)
    if is_causal and query.size(-2) != key.size(-2):
        raise ValueError(
            f"{_OP}: is_causal needs slices of query and key of one length, "
            f"got {query.size(-2)} and {key.size(-2)}"
        )
    if private.transform_active():
        raise NotImplementedError(f"{_OP} does not support torch.func; use torch.autograd")
    tile = tile_shape(query, key.size(-2), groups, is_causal, split=True)
    plan = Plan(scale_or_default(_OP, scale, query), tile, groups)
    ring = _Ring(group)
    ring.check_agreement(query, key, value, is_causal)
    return _RingAttention.apply(ring, plan, is_causal, query, key, value).to(query.dtype)


class _Ring:
    """Uses only all_reduce and batch_isend_irecv, which gloo, NCCL and HCCL all have."""

    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(f"{_OP}: call torch.distributed.init_process_group first")
        self.group, self.rank = group, dist.get_rank(group)
        if self.rank < 0:
            raise ValueError(f"{_OP}: group must include the caller, rank {dist.get_rank()}")
        ranks = dist.get_process_group_ranks(dist.group.WORLD if group is None else group)
        self.size = len(ranks)
        self.previous, self.next = ranks[self.rank - 1], ranks[(self.rank + 1) % self.size]

    def check_agreement(self, query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> None:
        """Unequal transfers would hang or deliver garbage, so every rank raises instead."""
        if self.size == 1:
            return
        facts = {
            "number of key heads in all batches": key.size(0),
            "length of key": key.size(1),
            "width of key": key.size(2),
            "width of value": value.size(2),
            "dtype": FLOATS.index(key.dtype),
            "is_causal": int(is_causal),
            "need for gradients": int(
                torch.is_grad_enabled() and private.any_requires_grad(query, key, value)
            ),
        }
        mine = torch.tensor(list(facts.values()), dtype=torch.int32, device=key.device)
        extremes = torch.stack([mine, -mine])
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self.group)
        differing = [
            name for name, (a, b) in zip(facts, extremes.T.tolist(), strict=True) if a != -b
        ]
        if differing:
            raise ValueError(
                f"{_OP}: the ranks must agree on {' and '.join(differing)}; rank {self.rank} has "
                f"{key.dtype} keys {list(key.shape)}, values {list(value.shape)}, {is_causal=}"
            )

    def shift(self, tensors: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        """Starts sending to the next rank. The result waits for what the previous one sent."""
        if self.size == 1:
            return lambda: tensors
        # One message each way, since HCCL has no tags by which to tell several apart.
        outgoing = torch.cat([tensor.reshape(-1) for tensor in tensors])
        incoming = torch.empty_like(outgoing)
        transfers = [
            dist.P2POp(dist.isend, outgoing, self.next, self.group),
            dist.P2POp(dist.irecv, incoming, self.previous, self.group),
        ]
        requests = dist.batch_isend_irecv(transfers)

        def wait() -> Sequence[Tensor]:
            for request in requests:
                request.wait()
            parts = transfers[1].tensor.split([tensor.numel() for tensor in tensors])
            return [part.view(t.shape) for part, t in zip(parts, tensors, strict=True)]

        return wait

    def circulate(
        self, plan: Plan, is_causal: bool, key: Tensor, value: Tensor
    ) -> Iterator[tuple[Plan | None, Tensor, Tensor]]:
        """Yields each rank's key and value, our own first, while the next pair is on its way.

        With them comes the plan for them, or None if they lie wholly in the future.
        """
        for step in range(self.size):
            arrival = self.shift((key, value)) if step + 1 < self.size else None
            if is_causal and step == 0:
                yield replace(plan, max_diagonal=0), key, value
            else:
                yield None if is_causal and step > self.rank else plan, key, value
            if arrival is not None:
                key, value = arrival()


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        ring: _Ring,
        plan: Plan,
        is_causal: bool,
        query: Tensor,
        key: Tensor,
        value: Tensor,
    ) -> Tensor:
        total = None
        with private.no_autocast():
            for step_plan, k, v in ring.circulate(plan, is_causal, key, value):
                if step_plan is not None:
                    part = attend(step_plan, query, k, v, None)[:2]
                    total = part if total is None else merge_attention(*total, *part)
        assert total is not None
        ctx.ring, ctx.plan, ctx.is_causal, ctx.backend = ring, plan, is_causal, backend_for(query)
        ctx.save_for_backward(query, key, value, *total)
        return total[0]

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(f"{_OP} has no second derivative, got create_graph=True")
        query, key, value, out, lse = ctx.saved_tensors
        forward = Attended(out, lse, torch.ones_like(lse)[..., None], lse[..., None])
        grad_lse, grad_query = torch.zeros_like(lse), out.new_zeros(query.shape)

        # The gradients of each key and value follow them round the ring, a step behind, and
        # collect every rank's share on the way home.
        def arrival() -> Sequence[Tensor]:
            return out.new_zeros(key.shape), out.new_zeros(value.shape)

        with choose(ctx.backend), private.no_autocast():
            for plan, k, v in ctx.ring.circulate(ctx.plan, ctx.is_causal, key, value):
                if plan is None:
                    travelling = arrival()
                else:
                    grads = attend_backward(plan, query, k, v, None, forward, grad_out, grad_lse)
                    grad_query += grads.query
                    grad_key, grad_value = arrival()
                    travelling = grad_key + grads.key, grad_value + grads.value
                arrival = ctx.ring.shift(travelling)
        return None, None, None, grad_query, *arrival()
