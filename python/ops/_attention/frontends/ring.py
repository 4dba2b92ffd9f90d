"""Attention over a sequence that is split across the ranks of a process group."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..._runtime import torch_private as private
from ..._runtime.backend import backend_for, choose
from ..._runtime.checks import FLOATS, is_dtensor, widen
from ..._runtime.operator import backend_report
from ..merge import merge_attention
from ..ops import attention_backward, fused_attention
from ..problem import LSE, Problem
from .inputs import as_batch, check_number, prepare

ALL = slice(None)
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
    zigzag: bool = False,
) -> Tensor:
    """This rank's slice of attention over the whole sequence.

    Rank r of `group` (by default, all N ranks) holds the r-th of equal, contiguous slices of query,
    key and value. With `zigzag` it holds slices r and 2N - 1 - r of 2N, joined, which gives every
    rank the same causal work. Keys and values travel round the ring while the previous ones are
    attended to. Every rank must make the call, and every rank must run its backward.
    """
    if torch.compiler.is_dynamo_compiling():  # A graph cannot hold transfers in flight.
        options = {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
        return torch.compiler.disable(ring_attention)(
            query, key, value, group=group, zigzag=zigzag, **options
        )
    if any(map(is_dtensor, (query, key, value))):
        raise TypeError(f"{_OP} takes this rank's slices and no DTensor; pass its to_local()")
    query, key, value = prepare(_OP, query, key, value, enable_gqa)
    shape = query.shape
    if is_causal and shape[-2] != key.size(-2):
        raise ValueError(
            f"{_OP}: is_causal needs slices of query and key of one length, "
            f"got {shape[-2]} and {key.size(-2)}"
        )
    if private.transform_active():
        raise NotImplementedError(f"{_OP} does not support torch.func; use torch.autograd")
    scale = None if scale is None else check_number(_OP, "scale", scale)
    query, key, value = (as_batch(tensor, shape) for tensor in (query, key, value))
    ring = _Ring(group, bool(is_causal), bool(zigzag))
    ring.check_agreement(query, key, value)
    if is_causal and zigzag and shape[-2] % 2:
        raise ValueError(f"{_OP}: zigzag needs two equal slices, got {shape[-2]} tokens")
    out = _RingAttention.apply(ring, scale, query, key, value)
    return out.to(query.dtype).view(*shape[:-1], out.size(3))


class _Step(NamedTuple):
    """Which of our queries see which of a rank's keys."""

    rows: slice = ALL
    cols: slice = ALL
    max_diagonal: int | None = None

    def problem(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Problem:
        tensors = [query[:, :, self.rows], key[:, :, self.cols], value[:, :, self.cols]]
        if backend_for(query) not in ("npu", "sim"):  # Their kernels take 16 bits alone.
            tensors = list(map(widen, tensors))
        query, key, value = tensors
        return Problem(query, key, value, scale=scale, max_diagonal=self.max_diagonal)


class _Ring:
    """Uses only all_reduce and batch_isend_irecv, which gloo, NCCL and HCCL all have."""

    def __init__(self, group: "dist.ProcessGroup | None", is_causal: bool, zigzag: bool) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(f"{_OP}: call torch.distributed.init_process_group first")
        self.group, self.rank = group, dist.get_rank(group)
        if self.rank < 0:
            raise ValueError(f"{_OP}: group must include the caller, rank {dist.get_rank()}")
        ranks = dist.get_process_group_ranks(dist.group.WORLD if group is None else group)
        self.size, self.is_causal, self.zigzag = len(ranks), is_causal, zigzag
        self.previous, self.next = ranks[self.rank - 1], ranks[(self.rank + 1) % self.size]

    def check_agreement(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        """Unequal transfers would hang or deliver garbage, so every rank raises instead."""
        if self.size == 1:
            return
        facts = {
            "batch size": key.size(0),
            "number of key heads": key.size(1),
            "length of key": key.size(2),
            "width of key": key.size(3),
            "width of value": value.size(3),
            "dtype": FLOATS.index(key.dtype),
            "is_causal": int(self.is_causal),
            "zigzag": int(self.zigzag),
            "need for gradients": int(
                torch.is_grad_enabled() and any(t.requires_grad for t in (query, key, value))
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
                f"{key.dtype} keys {list(key.shape)}, values {list(value.shape)}, "
                f"is_causal={self.is_causal}, zigzag={self.zigzag}"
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
        self, key: Tensor, value: Tensor
    ) -> Iterator[tuple[_Step | None, Tensor, Tensor]]:
        """Yields each rank's key and value, our own first, while the next pair is on its way."""
        for hops in range(self.size):
            arrival = self.shift((key, value)) if hops + 1 < self.size else None
            yield self._step((self.rank - hops) % self.size, key.size(2) // 2), key, value
            if arrival is not None:
                key, value = arrival()

    def _step(self, source: int, half: int) -> _Step | None:
        """None if the keys of rank `source` lie wholly in the future."""
        if not self.is_causal:
            return _Step()
        if source == self.rank:
            return _Step(max_diagonal=0)
        if not self.zigzag:
            return _Step() if source < self.rank else None
        return _Step(cols=slice(half)) if source < self.rank else _Step(rows=slice(half, None))


def merged(total: tuple[Tensor, Tensor] | None, part: Problem) -> tuple[Tensor, Tensor]:
    """out, in float32 or wider, and lse, with one more part of the keys."""
    out, statistics = fused_attention(part.replace(statistics=True))  # As for any backward.
    lse = statistics[..., LSE].clone()
    return (widen(out), lse) if total is None else merge_attention(*total, out, lse)


def _share_of_gradients(part: Problem, out: Tensor, lse: Tensor, grad_out: Tensor) -> Any:
    """For the part's query, key and value, given the out and lse of all parts together."""
    dtype, backend = part.query.dtype, backend_report(backend_for(out), out)
    given = out.to(dtype), lse, backend, grad_out.to(dtype), None, False, False
    return attention_backward(part, *given)[:3]


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ring: _Ring, scale: float | None, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        out: Any = None
        with private.no_autocast():
            for step, k, v in ring.circulate(key, value):
                if step is None:
                    continue
                part, here = step.problem(query, k, v, scale), (ALL, ALL, step.rows)
                if out is None:
                    out, lse = merged(None, part)
                else:
                    out[here], lse[here] = merged((out[here], lse[here]), part)
        ctx.ring, ctx.scale, ctx.backend = ring, scale, backend_for(query)
        ctx.save_for_backward(query, key, value, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(f"{_OP} has no second derivative, got create_graph=True")
        query, key, value, out, lse = ctx.saved_tensors
        grad_query = out.new_zeros(query.shape)

        # The gradients of each key and value follow them round the ring, a step behind, and
        # collect every rank's share on the way home.
        def arrival() -> Sequence[Tensor]:
            return out.new_zeros(key.shape), out.new_zeros(value.shape)

        with choose(ctx.backend), private.no_autocast():
            for step, k, v in ctx.ring.circulate(key, value):
                if step is None:
                    travelling = arrival()
                else:
                    given = [tensor[:, :, step.rows] for tensor in (out, lse, grad_out)]
                    shares = _share_of_gradients(step.problem(query, k, v, ctx.scale), *given)
                    grad_query[:, :, step.rows] += shares[0]
                    travelling = arrival()
                    for total, share in zip(travelling, shares[1:], strict=True):
                        total[:, :, step.cols] += share
                arrival = ctx.ring.shift(travelling)
        return None, None, grad_query, *arrival()
