"""torch_npu's attention ops as peers, each on the layout that its documents call the fastest.

Queries and results are [batch, heads, tokens, width], and pages [pages, page size, heads, width].
The ops whose names start with `_npu` belong to ATB, which comes with the vendor's NNAL package.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_ascend_ops._runtime.npu import torch_npu

FUSION, INFERENCE, ATB = "npu_fusion_attention", "npu_fused_infer_attention_score", "ATB"
Peers = dict[str, Callable[..., Tensor]]


def dense(causal: bool, trains: bool, device: torch.device) -> Peers:
    """Each takes query, key and value. torch_npu's SDPA is left out, since it is the first."""
    mask: dict[str, Any] = {}
    if causal:  # This mode takes the same mask at any length. True hides a key.
        hidden = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
        mask = {"atten_mask": hidden.to(device), "sparse_mode": 2}

    def fusion(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        options = {"head_num": query.shape[1], "input_layout": "BNSD", "scale": _scale(query)}
        return torch.ops.npu.npu_fusion_attention(query, key, value, **options, **mask)[0]

    return {FUSION: fusion} if trains else {FUSION: fusion, INFERENCE: partial(inference, **mask)}


def inference(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    defaults = {"num_heads": query.shape[1], "num_key_value_heads": key.shape[1]}
    defaults |= {"input_layout": "BNSD", "scale": _scale(query)}
    return torch.ops.npu.npu_fused_infer_attention_score(query, key, value, **defaults | options)[0]


def paged(query: Tensor, keys: Tensor, values: Tensor, table: Tensor) -> Peers:
    """One query for each sequence, against all of its pages."""
    heads_first = [pages.transpose(1, 2).contiguous() for pages in (keys, values)]
    return {
        INFERENCE: partial(inference, query, *heads_first, **_paging(keys, table)),
        f"{ATB} _npu_paged_attention": _atb_attention(query, keys, values, table),
    }


def appending(
    new: tuple[Tensor, ...], pages: tuple[Tensor, ...], table: Tensor, cos: Tensor, sin: Tensor
) -> Peers:
    """Rotary embedding on halves, an append to each sequence's last slot, and attention.

    `new` is query, key and value as [batch, 1, heads, width]. A model finds the slots and the
    tables' rows once for all its layers, so that is not timed. The rotation is in place, so each
    peer has its own inputs, and only its first call gives our result.
    """
    batch, size = len(table), pages[0].shape[1]
    place = table.shape[1] * size - 1
    slots = table[:, -1] * size + (size - 1)

    def with_inference(q: Tensor, k: Tensor, v: Tensor, *caches: Tensor) -> Callable[[], Tensor]:
        rows = [angles[place].repeat(batch, 1, 1, 2) for angles in (cos, sin)]
        # The op that appends has no layout with the heads first.
        inputs = q.transpose(1, 2), *(cache.flatten(2) for cache in caches)
        options = _paging(caches[0], table)

        def step() -> Tensor:
            torch.ops.npu.npu_apply_rotary_pos_emb(q, k, *rows)
            torch.ops.npu.npu_scatter_pa_kv_cache(
                k[:, 0], v[:, 0], *caches, slots, cache_mode="Norm"
            )
            return inference(*inputs, **options)

        return step

    def with_atb(q: Tensor, k: Tensor, v: Tensor, *caches: Tensor) -> Callable[[], Tensor]:
        places, cos_sin = torch.full((batch,), place, device=q.device), torch.cat([cos, sin], 1)
        rotary = places, q.view(batch, -1), k.view(batch, -1), q.shape[3], cos_sin, True
        written = k[:, 0], v[:, 0], *caches, slots
        attend = _atb_attention(q.transpose(1, 2), *caches, table)

        def step() -> Tensor:
            torch_npu()._npu_rotary_embedding(*rotary)
            torch_npu()._npu_reshape_and_cache(*written)
            return attend()

        return step

    steps = {f"rotary, scatter, {INFERENCE}": with_inference, f"{ATB}'s three ops": with_atb}
    return {name: make(*(t.clone() for t in (*new, *pages))) for name, make in steps.items()}


def _atb_attention(
    query: Tensor, keys: Tensor, values: Tensor, table: Tensor
) -> Callable[[], Tensor]:
    batch, heads, _, _ = query.shape
    lengths = torch.full(
        (batch,), table.shape[1] * keys.shape[1], dtype=torch.int32
    )  # On the host.
    given = query[:, :, 0], keys, values, keys.shape[2], heads, _scale(query), table, lengths

    def attend() -> Tensor:
        out = query.new_empty(batch, heads, values.shape[3])
        torch_npu()._npu_paged_attention(*given, out)
        return out[:, :, None]

    return attend


def _paging(keys: Tensor, table: Tensor) -> dict[str, Any]:
    _, size, heads, _ = keys.shape
    lengths = [table.shape[1] * size] * len(table)
    options = {"block_table": table, "block_size": size, "actual_seq_lengths_kv": lengths}
    return options | {"num_key_value_heads": heads}


def _scale(query: Tensor) -> float:
    return query.shape[3] ** -0.5
