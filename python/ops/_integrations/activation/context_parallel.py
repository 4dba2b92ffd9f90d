"""torch's context_parallel, which has a ring only for its CUDA kernels.

It gives scaled_dot_product_attention DTensors that are sharded by token, as ring_attention wants.
The same hook sees the DTensors of tensor parallelism.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ..._attention.frontends.ring import ring_attention
from ..._runtime import torch_private as private
from ..._runtime.checks import is_dtensor
from .dispatcher import SUBCLASSES, hook
from .sdpa import on_shards

_SDPA = torch.ops.aten.scaled_dot_product_attention.default


def install(undo: ExitStack) -> None:
    if not hasattr(torch.library, "get_kernel"):  # Before torch 2.9.
        return
    torch_kernel = torch.library.get_kernel(_SDPA, SUBCLASSES)

    def kernel(keys: Any, query: Tensor, *args: Any, **kwargs: Any) -> Any:
        zigzag = private.context_parallel_balances(query)
        if zigzag is not None and query.device.type in ("cpu", "npu"):
            return _around_the_ring(zigzag, query, *args, **kwargs)
        out = on_shards(query, *args, **kwargs) if is_dtensor(query) else None
        return torch_kernel.call_boxed(keys, query, *args, **kwargs) if out is None else out

    hook(undo, _SDPA, kernel, SUBCLASSES)


def _around_the_ring(
    zigzag: bool,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    mesh, placements, tensors = query.device_mesh, query.placements, (query, key, value)
    by_token = mesh.ndim == 1 and placements[0].is_shard(query.dim() - 2)
    alike = all(getattr(tensor, "placements", None) == placements for tensor in tensors)
    for unserved, what in (
        (attn_mask is not None, "an attn_mask; use is_causal, or no mask"),
        (dropout_p, "dropout; set dropout_p to 0"),
        (not (by_token and alike), "tensors that are sharded other than by token, on one axis"),
        (not private.has_values(query), "torch.compile; keep attention out of the graph"),
    ):
        if unserved:
            raise NotImplementedError(f"under activate(), context_parallel does not support {what}")
    out = ring_attention(
        *(tensor.to_local() for tensor in tensors),
        group=mesh.get_group(),
        is_causal=is_causal,
        zigzag=zigzag and is_causal,
        **options,
    )
    return type(query).from_local(out, mesh, placements, run_check=False)
