"""fused_attention on DTensors: each rank attends to its own batch entries and heads.

The rule stands above autograd, so the backward's placements follow from the forward's, and an
argument that several ranks share gets the sum of their gradients. torch.distributed.tensor is slow
to import, so this module is imported only once a DTensor has been seen.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.overrides import TorchFunctionMode

from .._runtime.torch_private import add_to_cache_keys, has_values
from .checks import OP, check_problem
from .problem import Problem
from .program.graph import parse
from .program.hoisting import found, replaced
from .reference.dropout import seeds_from_head

BATCH, HEADS = 0, 1  # The axes of query that can be split.
_PER_SEQUENCE = "key_begins", "key_ends", "block_table"
_BROADCAST = "mask", "alibi_slopes", "blocks"


class Split(NamedTuple):
    """How one axis of query is dealt out."""

    size: int
    ranks: int
    first: int  # This rank has `length` entries from `first` on.
    length: int


class Layout:
    def __init__(self, p: Problem) -> None:
        query, key = p.query, p.key
        assert isinstance(query, DTensor)
        assert isinstance(key, DTensor)
        self.mesh, packed = query.device_mesh, not (p.query_bounds is p.key_bounds is None)
        usable = [HEADS] if packed else [BATCH, HEADS]
        # For each axis of the mesh, the axis of query that it splits. None repeats the work.
        self.axes = [
            next((x.dim for x in pair if type(x) is Shard and x.dim in usable), None)
            for pair in zip(query.placements, key.placements, strict=True)
        ]
        self.splits = [self._split(axis, query.shape[axis]) for axis in (BATCH, HEADS)]

    def _split(self, axis: int, size: int) -> Split:
        if (coordinate := self.mesh.get_coordinate()) is None:
            raise ValueError(f"{OP}: the device mesh must include the caller")
        ranks, first, count = 1, 0, size
        for mesh_axis, split_axis in enumerate(self.axes):
            if split_axis == axis:  # Shard cuts as torch.chunk does.
                chunk = -(-count // self.mesh.size(mesh_axis))
                begin = min(coordinate[mesh_axis] * chunk, count)
                ranks *= self.mesh.size(mesh_axis)
                first, count = first + begin, min(chunk, count - begin)
        return Split(size, ranks, first, count)

    def _placements(self, dims: dict[int, int], shared: Placement) -> list[Placement]:
        return [
            Replicate() if axis is None else Shard(dims[axis]) if axis in dims else shared
            for axis in self.axes
        ]

    def local(self, tensor: Any, dims: dict[int, int]) -> Any:
        """This rank's part. `dims` says where the tensor has BATCH and HEADS, if it has them.

        A plain tensor stands for a replicated one.
        """
        if tensor is None:
            return None
        if not isinstance(tensor, DTensor) and not tensor.requires_grad:
            for axis in dims.keys() & self.axes:
                split = self.splits[axis]
                tensor = tensor.narrow(dims[axis], split.first, split.length)
            return tensor
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, self.mesh, run_check=False)
        tensor = tensor.redistribute(placements=self._placements(dims, Replicate()))
        return tensor.to_local(grad_placements=self._placements(dims, Partial()))

    def broadcast(self, tensor: Any) -> Any:
        """The same for a tensor whose first two axes broadcast to query's."""
        if tensor is None:
            return None
        full = [axis for axis in (BATCH, HEADS) if tensor.shape[axis] == self.splits[axis].size]
        return self.local(tensor, {axis: axis for axis in full})

    def keys(self, tensor: Tensor, paged: bool) -> Tensor:
        """The heads of key or value that this rank's query heads use."""
        dims, key_heads = {} if paged else {BATCH: 0}, tensor.shape[1]
        heads, ranks, first, count = self.splits[HEADS]
        if key_heads == heads or key_heads % ranks == 0:
            return self.local(tensor, dims | {HEADS: 1})
        # Ranks share key heads. A rank's query heads make groups of `step`, with one key head each.
        tensor, groups = self.local(tensor, dims), heads // key_heads
        step = math.gcd(groups, first, count)
        used = [head // groups for head in range(first, first + count, step)]
        if len(set(used)) == len(used):
            return tensor.narrow(1, first // groups, len(used))
        return torch.cat([tensor.narrow(1, head, 1) for head in used], 1)

    def seeds(self, seeds: Tensor) -> Tensor:
        """With these, the ranks drop the weights that one device would."""
        if not isinstance(seeds, DTensor):  # The ranks' generators may differ.
            for axis in range(self.mesh.ndim):
                most = [Partial("max") if i == axis else Replicate() for i in range(self.mesh.ndim)]
                seeds = DTensor.from_local(seeds, self.mesh, most, run_check=False).full_tensor()
        return seeds_from_head(self.local(seeds, {BATCH: 0}), self.splits[HEADS].first)

    def joined(self, part: Tensor, whole: Tensor) -> DTensor:
        """`whole` gives the shape and strides."""
        placements = self._placements({BATCH: 0, HEADS: 1}, Replicate())
        return DTensor.from_local(
            part, self.mesh, placements, run_check=False, shape=whole.shape, stride=whole.stride()
        )


class WholeTensors(TorchFunctionMode):
    """Gathers the DTensors that a mod captures, since it indexes them by global positions."""

    def __init__(self) -> None:
        super().__init__()
        self._gathered: dict[Tensor, Tensor] = {}

    def _whole(self, tensor: DTensor) -> Tensor:
        if tensor not in self._gathered:
            self._gathered[tensor] = tensor.full_tensor()
        return self._gathered[tensor]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A call on DTensors alone is left to them. Dynamo makes such calls to describe one.
        if not all(isinstance(tensor, DTensor) for tensor in found(Tensor, args, kwargs)):
            args, kwargs = replaced(DTensor, self._whole, (args, kwargs))
        return func(*args, **kwargs or {})


def attend_shards(attend: Callable[[Problem], Any], p: Problem) -> tuple[Any, ...]:
    """The op's results, given the op itself as `attend`."""
    meshes = {x.device_mesh for x in (*p, *p.captured) if isinstance(x, DTensor)}
    if len(meshes) > 1 or not all(isinstance(tensor, DTensor) for tensor in p[:3]):
        raise TypeError(
            f"{OP}: if any tensor is a DTensor, query, key and value must be, all on one device "
            f"mesh; got {', '.join(type(t).__name__ for t in p[:3])}, and {len(meshes)} meshes"
        )
    check_problem(p)
    if p.keep_layout:  # A shard's own strides may differ from rank to rank.
        tokens_first = p.tokens_first or p.query.stride(1) < p.query.stride(2)
        p = p.replace(keep_layout=False, tokens_first=tokens_first)
    layout, paged = Layout(p), p.block_table is not None
    if not has_values(p.query):
        # What is traced here holds this rank's offsets, though the ranks' graphs look alike to
        # torch.compile's caches. Dynamo runs the op on fake tensors before it looks a graph up.
        add_to_cache_keys(f" ascend:{layout.mesh.get_rank()}:{layout.mesh.get_coordinate()}")
    by_score = {read.value for read in parse(p.program).reads() if read.op != "gather"}
    parts = p.replace(
        query=layout.local(p.query, {BATCH: 0, HEADS: 1}),
        key=layout.keys(p.key, paged),
        value=layout.keys(p.value, paged),
        sinks=layout.local(p.sinks, {HEADS: 0}),
        query_bounds=layout.local(p.query_bounds, {}),
        key_bounds=layout.local(p.key_bounds, {}),
        dropout_seeds=None if p.dropout_seeds is None else layout.seeds(p.dropout_seeds),
        captured=[
            layout.broadcast(tensor) if i in by_score else layout.local(tensor, {})
            for i, tensor in enumerate(p.captured)
        ],
        **{name: layout.broadcast(getattr(p, name)) for name in _BROADCAST},
        **{name: layout.local(getattr(p, name), {BATCH: 0}) for name in _PER_SEQUENCE},
    )
    out, lse, *backend = attend(parts)
    wholes = p.replace(query=torch.empty(p.query.shape, device="meta")).new_outputs()
    return *map(layout.joined, (out, lse), wholes), *backend
