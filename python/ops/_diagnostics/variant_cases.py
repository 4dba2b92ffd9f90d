"""The self-test's cases for programs, blocks and dropout in the attention kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from .._attention.frontends.mods import Mods, attend_with_mods
from .._attention.ops import fused_attention
from .._attention.problem import FULL, HIDDEN, PARTIAL, Problem
from .._attention.reference.dropout import keep_factors
from .case import Case, gradients, make_case

_TOKENS, _SIDE, _DROPPED = 160, 64, 0.25


def variant_cases(dtype: torch.dtype, tolerance: float) -> Iterator[Case]:
    q, k, v, grad = torch.randn(4, 1, 2, _TOKENS, 32).to(dtype)
    bias, table = torch.randn(2, 2 * _TOKENS), torch.randn(5, 7)
    states = torch.tensor(
        [[PARTIAL, HIDDEN, FULL], [FULL, PARTIAL, HIDDEN], [HIDDEN, FULL, PARTIAL]]
    )
    fixed = table, states.byte()
    yield make_case(
        "flex_attention", _variant, _dense, [q, k, v, bias, *fixed], tolerance, "variant"
    )
    ours, exact = (partial(_gradients_of_variant, each) for each in (_variant, _dense))
    inputs = [q, k, v, bias, *fixed, grad]
    yield make_case("flex_attention", ours, exact, inputs, 3 * tolerance, "backward")

    seeds = torch.tensor([5], dtype=torch.int32)
    inputs = [q, k, v, seeds]
    yield make_case("fused_attention", _dropout, _dense_dropout, inputs, tolerance, "dropout")


def _score_mod(bias: Tensor, table: Tensor, score: Tensor, *place: Tensor) -> Tensor:
    """It has a step of nearly every kind."""
    _, h, q, kv = place
    capped = 4 * torch.tanh(score / 4) + (score.abs() + 1).log() * torch.sigmoid(score)
    return capped + bias[h, q - kv] + table[(q + kv) % 5, kv % 7] / (1 + score * score).sqrt()


def _mask_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
    return (q >= kv) & ~((q // 8 - kv // 4).abs() == 2)


def _variant(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, table: Tensor, states: Tensor
) -> Tensor:
    p = Problem(q, k, v, blocks=states[None, None], block_queries=_SIDE, block_keys=_SIDE)
    return attend_with_mods(p, Mods("selftest", partial(_score_mod, bias, table), _mask_mod))[0]


def _dense(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, table: Tensor, states: Tensor) -> Tensor:
    scores = q @ k.mT / q.shape[3] ** 0.5
    place = torch.meshgrid([torch.arange(size) for size in scores.shape], indexing="ij")
    state = states[place[2] // _SIDE, place[3] // _SIDE]
    visible = (state == FULL) | ((state == PARTIAL) & _mask_mod(*place))
    return _score_mod(bias, table, scores, *place).where(visible, -torch.inf).softmax(3) @ v


def _gradients_of_variant(attention: Callable[..., Tensor], *tensors: Tensor) -> tuple[Tensor, ...]:
    *learned, table, states, grad = tensors
    return gradients(lambda *given: attention(*given, table, states), *learned, grad)


def _dropout(q: Tensor, k: Tensor, v: Tensor, seeds: Tensor) -> Tensor:
    return fused_attention(Problem(q, k, v, dropout_seeds=seeds, dropout_p=_DROPPED))[0]


def _dense_dropout(q: Tensor, k: Tensor, v: Tensor, seeds: Tensor) -> Tensor:
    heads, tokens = torch.arange(q.shape[1]), torch.arange(_TOKENS)
    kept = keep_factors(_DROPPED, seeds.int(), heads, tokens, tokens, q.dtype)
    return (q @ k.mT / q.shape[3] ** 0.5).softmax(3) * kept @ v
