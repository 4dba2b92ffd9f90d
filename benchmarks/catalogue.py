"""The attention variants that the tests check, the benchmark times and the manual lists.

Each function makes one for a number of tokens, which is a multiple of 64, and of heads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

Device = torch.device | str


class Variant(NamedTuple):
    score_mod: Callable[..., Tensor] | None = None
    mask_mod: Callable[..., Tensor] | None = None
    learned: Sequence[Tensor] = ()  # The captured tensors that a model would train.
    mask_heads: int | None = None  # Set if the mask differs by head.

    def block_mask(self, tokens: int, device: Device, size: int = 128) -> BlockMask | None:
        if self.mask_mod is None:
            return None
        return create_block_mask(self.mask_mod, None, self.mask_heads, tokens, tokens, device, size)


def causal(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
    return q >= kv


def documents(tokens: int, heads: int, device: Device) -> Variant:
    """Eight packed documents of uneven lengths, each causal."""
    ends = torch.tensor([3, 5, 12, 15, 16, 23, 29]) * tokens // 32 + 7
    document = torch.bucketize(torch.arange(tokens), ends).to(device)
    return Variant(mask_mod=lambda b, h, q, kv: (document[q] == document[kv]) & (q >= kv))


def prefix_lm(tokens: int, heads: int, device: Device) -> Variant:
    """Causal, but every token sees the whole prompt."""
    prompt = tokens // 5
    return Variant(mask_mod=lambda b, h, q, kv: (kv < prompt) | (q >= kv))


def dilated_window(tokens: int, heads: int, device: Device) -> Variant:
    """Every second key, within an eighth of the length."""
    reach = tokens // 8
    return Variant(mask_mod=lambda b, h, q, kv: ((q - kv).abs() <= reach) & ((q - kv) % 2 == 0))


def window_2d(tokens: int, heads: int, device: Device) -> Variant:
    """The 13 x 13 neighbours of a pixel, in an image that is 32 wide."""

    def near(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return ((q // 32 - kv // 32).abs() <= 6) & ((q % 32 - kv % 32).abs() <= 6)

    return Variant(mask_mod=near)


def sliding_tile(tokens: int, heads: int, device: Device) -> Variant:
    """Video in 4 frames of 2 x 4 tiles. A tile sees 3 frames of 2 x 3 tiles around it."""
    tile = tokens // 32

    def near(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        q_tile, kv_tile = q // tile, kv // tile
        frames = ((q_tile // 8).clamp(1, 2) - kv_tile // 8).abs() <= 1
        return frames & (((q_tile % 4).clamp(1, 2) - kv_tile % 4).abs() <= 1)

    return Variant(mask_mod=near)


def top_k_blocks(tokens: int, heads: int, device: Device) -> Variant:
    """For each head and block of queries, 4 chosen blocks of keys."""
    size = min(tokens // 16, 128)
    blocks = tokens // size
    chosen = (torch.rand(heads, blocks, blocks).argsort(-1) < 4).to(device)
    return Variant(mask_mod=lambda b, h, q, kv: chosen[h, q // size, kv // size], mask_heads=heads)


def speculative_tree(tokens: int, heads: int, device: Device) -> Variant:
    """A causal prompt, then a binary tree of 63 drafted tokens that see their ancestors."""
    prompt, node = tokens - 63, torch.arange(1, 64)
    ancestor = sum(node[:, None] >> up == node for up in range(6)).bool().to(device)

    def visible(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        in_tree = ancestor[(q - prompt).clamp(min=0), (kv - prompt).clamp(min=0)]
        return (q >= kv) & ((kv < prompt) | in_tree)

    return Variant(mask_mod=visible)


def alibi(tokens: int, heads: int, device: Device) -> Variant:
    """A penalty for distance, with a slope for each head."""
    slopes = torch.exp2(-8 * torch.arange(1, heads + 1) / heads).to(device)
    return Variant(lambda score, b, h, q, kv: score - slopes[h] * (q - kv).abs(), causal, [slopes])


def t5_buckets(tokens: int, heads: int, device: Device) -> Variant:
    """A learned bias for each of 32 buckets of distance, which widen logarithmically."""
    table = torch.randn(32, heads).to(device)

    def biased(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        distance = (kv - q).abs()
        far = 8 + (torch.log((distance.clamp(min=8) + 0.5) / 8) / math.log(128 / 8) * 8).long()
        bucket = torch.where(distance < 8, distance, far.clamp(max=15)) + 16 * (kv > q)
        return score + table[bucket, h]

    return Variant(biased, learned=[table])


def soft_cap(tokens: int, heads: int, device: Device) -> Variant:
    """Scores that saturate at 30."""
    return Variant(lambda score, b, h, q, kv: 30 * torch.tanh(score / 30), causal)


def forget_gate(tokens: int, heads: int, device: Device) -> Variant:
    """Each token between the key and the query multiplies the weight by its gate."""
    decay = torch.nn.functional.logsigmoid(torch.randn(heads, tokens) + 4).cumsum(1).to(device)
    return Variant(lambda score, b, h, q, kv: score + (decay[h, q] - decay[h, kv]), causal, [decay])


CATALOGUE = {
    make.__name__: make
    for make in (
        *(documents, prefix_lm, dilated_window, window_2d, sliding_tile, top_k_blocks),
        *(speculative_tree, alibi, t5_buckets, soft_cap, forget_gate),
    )
}
