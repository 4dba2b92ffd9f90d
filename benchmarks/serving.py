"""Attention against a cache on the host model: a few queries, a tree of them, MLA, small pages.

Cycles for each score are the inverse of the share of the cubes' peak, to be held against that of
"attention forward". Decoding's roofline is HBM's rate, to be held against the bytes per second.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
from torch import bfloat16

from torch_ascend_ops.flash_attn import flash_attn_with_kvcache

from .attention import assert_agree
from .harness import Case, Contest, describe, random_tensor


class Step(NamedTuple):
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    page: int = 128
    width: int = 128
    latent: int = 0  # If not 0, the values are this many of the keys' first columns.
    tree: bool = False


def prepare(step: Step, device: torch.device) -> Contest:
    batch, heads, key_heads, queries, keys, page, width, latent, tree = step
    q = random_tensor((batch, queries, heads, width), bfloat16, device)
    pages = batch * keys // page
    k = random_tensor((pages, page, key_heads, width), bfloat16, device)
    v = k[..., :latent] if latent else random_tensor(k.shape, bfloat16, device)
    table = torch.randperm(pages).view(batch, -1).int().to(device)
    mask = (torch.rand(queries, queries) < 0.3).tril().fill_diagonal_(True).to(device)
    return Contest(
        partial(
            flash_attn_with_kvcache,
            *(q, k, v),
            cache_seqlens=torch.full((batch,), keys, dtype=torch.int32, device=device),
            block_table=table,
            tree_mask=mask if tree else None,
        ),
        {},
        min_bytes=k.nbytes + (0 if latent else v.nbytes),
        check=assert_agree,
        flops=2 * batch * heads * queries * keys * (width + v.shape[3]),
    )


STEPS = {
    **{f"{queries} queries": Step(1, 8, 1, queries, 16384) for queries in (13, 23, 70)},
    "a tree of 23 queries": Step(1, 8, 1, 23, 16384, tree=True),
    **{f"MLA of {n} heads": Step(24, n, 1, 1, 2048, width=576, latent=512) for n in (128, 16)},
    "pages of 16": Step(16, 32, 8, 1, 2048, page=16),
    "short sequences": Step(256, 32, 8, 1, 128, page=16),
}

CASES = [
    Case(
        f"serving {name} {s.batch}x{s.heads}/{s.key_heads}x{describe((s.keys, s.width), bfloat16)}",
        partial(prepare, s),
        devices=("sim",),
    )
    for name, s in STEPS.items()
]
