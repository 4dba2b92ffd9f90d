"""The documents that are packed into a batch, from whichever argument tells of them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._attention.sequences import bounds_reached
from ..._runtime.torch_private import can_read, require

# Each token's document as [batch, tokens], and the op's query_bounds and key_bounds for the batch's
# rows laid end to end. Where both are there, they say the same.
Packing = tuple[Tensor | None, tuple[Tensor, Tensor] | None]
ARGUMENTS = "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx", "position_ids"


def find_packing(
    query: Tensor, keys: int, documents: Tensor | None, by_position: bool, kwargs: dict[str, Any]
) -> Packing:
    """Takes cu_seq_lens, or else seq_idx, or else the mask's `documents`, or else position_ids."""
    batch, _, queries, _ = query.shape
    query_bounds, key_bounds, labels, positions = [kwargs.get(name) for name in ARGUMENTS]
    if query_bounds is not None or key_bounds is not None:
        return _from_bounds(query, keys, query_bounds, key_bounds)
    if labels is not None:
        if labels.shape != (batch, queries) or queries != keys:
            raise ValueError(
                f"seq_idx must have a document for each query and key, got shape "
                f"{list(labels.shape)} for {batch} rows of {queries} queries and {keys} keys"
            )
        documents = (labels.diff(prepend=labels[:, :1]) != 0).cumsum(1, dtype=torch.int32)
    elif documents is None:
        if not by_position or positions is None or positions.shape[1:] != (keys,) or queries < keys:
            return None, None
        restarts = positions == positions.amin(1, keepdim=True)
        documents = restarts.cumsum(1, dtype=torch.int32).expand(batch, -1)
    if not can_read(documents):
        return documents, None
    starts = documents.diff(prepend=documents[:, :1] - 1).flatten().nonzero()[:, 0]
    if len(starts) == batch:
        return None, None
    bounds = torch.cat([starts, starts.new_full((1,), documents.numel())]).int()
    return documents, (bounds, bounds)


def refuse_documents(packing: Packing, batch: int, message: str) -> None:
    """Raises if a row holds more than one."""
    documents, bounds = packing
    if documents is not None:
        require((documents[:, 0] == documents[:, -1]).all(), message)
    elif bounds is not None and len(bounds[0]) > batch + 1:
        raise ValueError(message)


def _from_bounds(query: Tensor, keys: int, query_bounds: Any, key_bounds: Any) -> Packing:
    batch, _, queries, _ = query.shape
    if query_bounds is None or key_bounds is None:
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k must be given together")
    bounds = query_bounds.to(query.device, torch.int32), key_bounds.to(query.device, torch.int32)
    for given, tokens in ((bounds[0], queries), (bounds[1], keys)):
        require(
            (given[0] == 0) & (given[-1] == batch * tokens),
            "cu_seq_lens_q and cu_seq_lens_k must run from 0 to the number of queries and of keys "
            "that this attention layer has in the whole batch",
        )
    if batch == 1:
        return None, bounds
    documents = bounds_reached(bounds[0], batch * queries).view(batch, queries)
    require(
        (bounds[0] == bounds[1]).all() & (documents[1:, 0] > documents[:-1, -1]).all(),
        "with several rows, cu_seq_lens_q and cu_seq_lens_k must be equal and hold each row's end",
    )
    return documents, bounds
