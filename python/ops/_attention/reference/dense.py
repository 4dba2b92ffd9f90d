"""A problem's whole matrices, for those who ask to see them. Nothing here reads a tensor."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._runtime.checks import widen
from ..problem import Problem


def visible(p: Problem) -> Tensor:
    """Boolean, and broadcasts to the scores. It follows lengths, diagonals and a boolean mask."""
    tokens, slots, device = p.query.shape[2], p.slots(), p.query.device
    token, slot = torch.arange(tokens, device=device)[:, None], torch.arange(slots, device=device)
    bottom: Tensor | int
    if p.query_bounds is None:
        sequence = torch.arange(p.query.shape[0], device=device).view(-1, 1, 1, 1)
        top, bottom = torch.zeros_like(token), tokens
    else:
        sequence = (token >= p.query_bounds[1:-1]).sum(1).view(1, 1, -1, 1)
        top, bottom = p.query_bounds[sequence], p.query_bounds[sequence + 1]
    if p.key_bounds is None:
        begin = torch.zeros_like(sequence) if p.key_begins is None else p.key_begins[sequence]
        end = slots if p.key_ends is None else p.key_ends[sequence]
    else:
        begin, end = p.key_bounds[sequence], p.key_bounds[sequence + 1]
    seen = (token >= top) & (token < bottom) & (slot >= begin) & (slot < end)
    diagonal = slot - token - (end - bottom if p.align_ends else begin - top)
    if p.min_diagonal is not None:
        seen = seen & (diagonal >= p.min_diagonal)
    if p.max_diagonal is not None:
        seen = seen & (diagonal <= p.max_diagonal)
    return seen & p.mask if p.mask is not None and p.mask.dtype == torch.bool else seen


def weights(p: Problem) -> Tensor:
    """The probabilities before dropout, for a problem without pages, ALiBi or a program."""
    key = p.key.repeat_interleave(p.query.shape[1] // p.key.shape[1], 1)
    scores = widen(p.query) @ widen(key).mT * p.score_scale()
    if p.softcap is not None:
        scores = p.softcap * (scores / p.softcap).tanh()
    if p.mask is not None and p.mask.dtype != torch.bool:
        scores = scores + p.mask
    scores = scores.masked_fill(~visible(p), -torch.inf)
    if p.sinks is not None:
        scores = torch.cat([scores, p.sinks[:, None, None].expand(*scores.shape[:3], 1)], 3)
    blind = (scores == -torch.inf).all(3, keepdim=True)
    shares = scores.masked_fill(blind, 0).softmax(3).masked_fill(blind, 0)
    return shares[..., : key.shape[2]].to(p.query.dtype)
