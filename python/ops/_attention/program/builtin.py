"""The options of the op that are programs too."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from ..problem import FULL, HIDDEN, PARTIAL, Problem
from .graph import BOOL, FLOAT, INT32, Graph, Program, parse


def whole_program(p: Problem, row_mask: Tensor | None = None) -> tuple[Program, list[Tensor]]:
    """The problem's program and then its ALiBi, with the tensors that they read.

    The slopes come right after `p.captured`. Last comes `row_mask`, a mask with one column.
    """
    slopes = [] if p.alibi_slopes is None else [p.alibi_slopes[:, :, None, None]]
    mask_type = None if row_mask is None else BOOL if row_mask.dtype is torch.bool else FLOAT
    program = _extended(p.program, len(p.captured), bool(slopes), mask_type)
    return program, [*p.captured, *slopes, *([] if row_mask is None else [row_mask])]


@functools.lru_cache(maxsize=256)
def _extended(text: str, captured: int, alibi: bool, mask_type: str | None) -> Program:
    program = parse(text)
    graph = Graph(program.nodes)
    score = graph[program.score]
    if alibi:
        score -= graph.add("distance", FLOAT) * graph.add("operand", FLOAT, value=captured)
    if mask_type is not None:
        mask = graph.add("operand", mask_type, value=captured + alibi)
        score = mask.where(score, -math.inf) if mask_type == BOOL else score + mask
    return program._replace(nodes=tuple(graph.nodes), score=score.place)


def _equal_operands() -> str:
    graph = Graph()
    of_query, of_key = (graph.add("operand", INT32, value=i) for i in range(2))
    return graph.program(graph.add("score", FLOAT), of_query.binary("eq", of_key)).text()


_SAME_DOCUMENT = _equal_operands()


def same_document(p: Problem, documents: Tensor) -> Problem:
    """Lets a token see its own document alone. `documents` is [batch, tokens], and never falls."""
    documents, tokens = documents.int(), documents.shape[1]
    size = p.block_keys
    starts = torch.arange((tokens + size - 1) // size, device=documents.device) * size
    first, last = documents[:, starts], documents[:, (starts + size).clamp(max=tokens) - 1]
    apart = (first[:, :, None] > last[:, None]) | (last[:, :, None] < first[:, None])
    within = (first[:, :, None] == last[:, None]) & (last[:, :, None] == first[:, None])
    return p.replace(
        program=_SAME_DOCUMENT,
        captured=[documents[:, None, :, None], documents[:, None, None, :]],
        blocks=torch.where(apart, HIDDEN, torch.where(within, FULL, PARTIAL)).byte()[:, None],
        block_queries=size,
    )
