"""The self-test's cases for attention. Ascend's fused kernels take the 16-bit ones."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .._attention.frontends.sdpa import flash_attention
from .._attention.rotary import rotate
from .._attention.slow_path import SlowPathWarning
from ..flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from .case import Case, gradients, make_case
from .variant_cases import variant_cases

_sdpa = partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=True)


def attention_cases() -> Iterator[Case]:
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        # A 16-bit kernel rounds each weight, and the backward each score's gradient too.
        tolerance = max(torch.finfo(dtype).eps, 1e-5)
        q, grad = torch.randn(2, 1, 2, 150, 64).to(dtype)
        k, v = torch.randn(2, 1, 1, 150, 64).to(dtype)
        ours = partial(flash_attention, is_causal=True, enable_gqa=True)
        exact = partial(_sdpa, is_causal=True)
        quiet = partial(_quietly, dtype)
        yield make_case("flash_attention", quiet(ours), exact, [q, k, v], tolerance, "causal")
        backward = quiet(partial(gradients, ours)), partial(gradients, exact)
        yield make_case("flash_attention", *backward, [q, k, v, grad], 3 * tolerance, "backward")
        if dtype != torch.float32:  # On a card that is the loop, which waits to read the lengths.
            yield from _ragged_cases(dtype, tolerance)
            yield from _serving_cases(dtype, tolerance)
            yield from variant_cases(dtype, tolerance)


def _quietly(dtype: torch.dtype, function: Callable[..., Any]) -> Callable[..., Any]:
    """On Ascend, float32 is there to test the loop."""

    def run(*inputs: Tensor) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SlowPathWarning)
            return function(*inputs)

    return run if dtype == torch.float32 else function


def _ragged_cases(dtype: torch.dtype, tolerance: float) -> Iterator[Case]:
    def randn(*shape: int) -> Tensor:
        return torch.randn(shape).to(dtype)

    def ints(*values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int32)

    packed = [*randn(3, 90, 2, 32), ints(0, 37, 37, 90)]
    yield make_case("flash_attn_varlen_func", _packed, _exact_packed, packed, tolerance, "packed")
    paged = [randn(2, 3, 4, 32), *randn(2, 5, 16, 2, 32), ints(40, 9), ints([3, 0, 4], [1, 1, 1])]
    long = [randn(2, 1, 4, 32), *randn(2, 2, 1300, 1, 32), ints(1290, 77)]
    for inputs, note in ((paged, "paged"), (long, "decoding")):
        yield make_case("flash_attn_with_kvcache", _cached, _exact_cached, inputs, tolerance, note)
    angles = 6 * torch.rand(20, 12)
    new = [*randn(3, 2, 2, 2, 32), angles.cos(), angles.sin(), ints(17, 4)]
    # Between them, the two cases take both ways of pairing columns and of storing them.
    for interleaved, caches in ((True, randn(2, 2, 20, 2, 32)), (False, randn(2, 2, 32, 2, 20))):
        inputs = [*(caches if interleaved else caches.transpose(2, 4)), *new]
        functions = partial(_appended, interleaved), partial(_exact_appended, interleaved)
        yield make_case("flash_attn_with_kvcache", *functions, inputs, 2 * tolerance, "appending")


def _serving_cases(dtype: torch.dtype, tolerance: float) -> Iterator[Case]:
    op = "flash_attn_with_kvcache"
    latents = [
        torch.randn(1, tokens, heads, 576).to(dtype) for tokens, heads in ((1, 20), (300, 1))
    ]
    yield make_case(op, _latent, _exact_latent, latents, tolerance, "MLA")
    q, (k, v) = torch.randn(1, 20, 2, 32), torch.randn(2, 1, 1300, 1, 32)
    # Scores rise steeply along the keys, so that each of the two splits has to rescale.
    q[..., 0], k[..., 0] = 4, torch.arange(1300)[:, None] / 12
    tree = (torch.rand(20, 20) < 0.3).tril().fill_diagonal_(True)
    inputs = [*(tensor.to(dtype) for tensor in (q, k, v)), tree]
    yield make_case(op, _tree, _exact_tree, inputs, tolerance, "tree, rescaled and split")


def _latent(q: Tensor, cache: Tensor) -> Tensor:
    return flash_attn_with_kvcache(q, cache, cache[..., :512])


def _exact_latent(q: Tensor, cache: Tensor) -> Tensor:
    return _exact_sequence(q[0], cache[0], cache[0, ..., :512])[None]


def _tree(q: Tensor, k: Tensor, v: Tensor, tree: Tensor) -> Tensor:
    return flash_attn_with_kvcache(q, k, v, tree_mask=tree)


def _exact_tree(q: Tensor, k: Tensor, v: Tensor, tree: Tensor) -> Tensor:
    mask = torch.nn.functional.pad(tree.bool(), (k.shape[1] - len(tree), 0), value=True)
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return _sdpa(q, k, v, mask).transpose(1, 2)


def _packed(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor) -> Tensor:
    return flash_attn_varlen_func(q, k, v, bounds, bounds, len(q), len(k))


def _exact_packed(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor) -> Tensor:
    spans = [slice(*span) for span in pairwise(bounds.int().tolist())]
    return torch.cat([_exact_sequence(q[span], k[span], v[span]) for span in spans])


def _cached(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, table: Tensor | None = None
) -> Tensor:
    return flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, block_table=table)


def _exact_cached(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, table: Tensor | None = None
) -> Tensor:
    if table is not None:
        k, v = (pages[table.long()].flatten(1, 2) for pages in (k, v))
    ends = enumerate(lengths.int().tolist())
    return torch.stack([_exact_sequence(q[n], k[n, :end], v[n, :end]) for n, end in ends])


def _appended(interleaved: bool, *inputs: Tensor) -> Any:
    k_cache, v_cache, q, k, v, cos, sin, lengths = inputs
    out = flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, cos, sin, lengths, rotary_interleaved=interleaved
    )
    return out, k_cache, v_cache


def _exact_appended(interleaved: bool, *inputs: Tensor) -> Any:
    k_cache, v_cache, q, k, v, cos, sin, lengths = inputs
    rotary = cos, sin, interleaved, lengths.long()
    places = torch.arange(len(k))[:, None], lengths.long()[:, None] + torch.arange(k.shape[1])
    k_cache[places], v_cache[places] = rotate(k, *rotary, step=1), v
    out = _exact_cached(rotate(q, *rotary, step=0), k_cache, v_cache, lengths + k.shape[1])
    return out, k_cache, v_cache


def _exact_sequence(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Each is [tokens, heads, width]."""
    return _sdpa(q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)).transpose(0, 1)
