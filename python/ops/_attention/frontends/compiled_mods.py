"""Mods under torch.compile. Dynamo can follow a mod, but not our tracer.

So Dynamo makes a graph of the mods alone, with what they captured as its arguments. When its outer
graph is run, or traced for a backend, that graph is the mod that our tracer sees.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ..._runtime.checks import compute_dtype
from ..._runtime.torch_private import after_tracing, subgraph_operator
from ..ops import fused_attention
from ..problem import Problem
from ..program.lookups import IndexByTensors
from .mods import Mods, attend_eagerly


class _Subgraph:
    """In place of its results: the graph, and the arguments that it would have been given."""

    def __init__(self, graph: Callable[..., Any], *arguments: Any) -> None:
        self.graph, self.arguments = graph, arguments

    def __getitem__(self, _: int) -> _Subgraph:
        return self

    def call(self, examples: Sequence[Tensor], given: Sequence[Tensor]) -> Any:
        swaps = {id(example): tensor for example, tensor in zip(examples, given, strict=True)}
        return self.graph(*[swaps.get(id(argument), argument) for argument in self.arguments])


_as_subgraph = subgraph_operator("ascend_attention_mods", _Subgraph)


_modes = ExitStack()  # Dynamo traces on one thread at a time.


@torch.compiler.assume_constant_result
def _index_by_tensors(on: bool) -> bool:
    """Runs while Dynamo traces, so that its fake tensors can be indexed by a mod's indices."""
    if on:
        _modes.enter_context(IndexByTensors())
        if "torch.distributed.tensor" in sys.modules:
            from ..sharding import WholeTensors

            _modes.enter_context(WholeTensors())
        after_tracing(_modes.close)  # A graph break would skip the call that turns it off.
    else:
        _modes.close()
    return on


def attend_compiled(p: Problem, mods: Mods) -> tuple[Tensor, Tensor]:
    op, score_mod, mask_mod, leading, q_offset, _ = mods
    tokens, slots = p.query.shape[2], p.key.shape[2]
    shapes: Any = (
        [()] * 5 if leading is None else [(*leading, tokens, slots), (tokens, 1), (1, slots)]
    )
    dtypes = [compute_dtype(p.query.dtype), *[torch.int64] * 4]
    zeros = [torch.zeros((), dtype=dtype, device=p.query.device) for dtype in dtypes]
    examples = [zeros[i].expand(shape) for i, shape in enumerate(shapes)]

    def both(score: Tensor, *indices: Tensor) -> tuple[Tensor, ...]:
        # A subgraph may neither write to its arguments nor return them.
        if score_mod is not None:
            score = score_mod(score.clone(), *[index.clone() for index in indices])
        if mask_mod is None:
            return (score.clone(),)
        return score.clone(), mask_mod(*[index.clone() for index in indices]).clone()

    _index_by_tensors(True)
    subgraph = _as_subgraph(both, *examples)[0]
    _index_by_tensors(False)
    return _attend(subgraph, examples, op, mask_mod is not None, leading, q_offset, *p)


@torch.compiler.allow_in_graph
def _attend(
    subgraph: Any,
    examples: list[Tensor],
    op: str,
    has_mask: bool,
    leading: Any,
    q_offset: int,
    *p: Any,
) -> tuple[Tensor, Tensor]:
    if isinstance(
        subgraph, Tensor
    ):  # Dynamo asks only for shapes, and whether there is a gradient.
        out, lse = fused_attention(Problem(*p))
        return out + subgraph.sum(), lse + subgraph.sum()

    def score_mod(*given: Tensor) -> Tensor:
        return subgraph.call(examples, given)[0]

    def mask_mod(*indices: Tensor) -> Tensor:
        return subgraph.call(examples, (indices[0].float(), *indices))[1]

    mods = Mods(
        op, score_mod, mask_mod if has_mask else None, leading, q_offset, leading is not None
    )
    # Dynamo gets here if it could not follow a mod, and has broken its graph.
    return torch.compiler.disable(attend_eagerly)(Problem(*p), mods)
