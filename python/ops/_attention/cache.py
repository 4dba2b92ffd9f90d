"""Appends keys and values to a cache, at lengths that stay on the device."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import torch_private as private
from .._runtime.launch import DTYPE_CODES, kernels
from .._runtime.layout import empty, lie_apart, overlap, overlaps_itself, with_adjacent_columns
from .._runtime.operator import Operator
from .._runtime.registration import register
from .rotary import rotate
from .sequences import check_pages

_OP = "flash_attn_with_kvcache"
_MAX_ASCEND_WIDTH = 1024  # kMaxAscendAppendWidth
_ARGUMENTS = "Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v"
_NO_ROTARY = {
    **dict.fromkeys(("cos", "sin", "query", "turned_query"), None),
    **dict.fromkeys(("pairs", "interleaved", "places", "rotary_dtype"), 0),
    **dict.fromkeys(("cos_pitch", "sin_pitch", "heads", "query_tokens", "query_step"), 0),
}


class Append(NamedTuple):
    """The arguments of torch.ops.ascend._append_. csrc/api/append.h gives their meaning."""

    k_cache: Tensor  # [sequences or pages, tokens, key heads, width]
    v_cache: Tensor  # If it is k_cache's first columns, the keys are the values, and v is not read.
    k: Tensor  # [sequences, tokens, key heads, width]
    v: Tensor
    lengths: Tensor | None
    begins: Tensor | None
    table: Tensor | None
    limit: int
    length: int = 0
    reach: int | None = None  # Attention reads this many old slots, so earlier pages may be gone.
    query: Tensor | None = None  # These three are given together, for rotary embedding.
    cos: Tensor | None = None
    sin: Tensor | None = None
    interleaved: bool = False
    query_step: int = 0


def append(call: Append) -> tuple[Tensor, Tensor]:
    """Returns the new lengths, and the rotated query, which has no elements if none was given.

    If a sequence has no room, or needs a page that does not exist, a CPU cache is left alone, and
    the call raises. On a card that sequence alone is not written, and its length becomes -1, for
    which attention gives NaN.
    """
    if torch.compiler.is_dynamo_compiling():
        return torch.ops.ascend._append_.default(*call)
    return _Append.run(call)


@register
class _Append(Operator):
    schema = (
        f"_append_({_ARGUMENTS}, Tensor? lengths, Tensor? begins, Tensor? table, SymInt limit, "
        "SymInt length=0, SymInt? reach=None, Tensor? query=None, Tensor? cos=None, "
        "Tensor? sin=None, bool interleaved=False, int query_step=0) -> (Tensor ends, Tensor query)"
    )
    Call = Append
    differentiable = False

    def __init__(self, op: Any) -> None:
        super().__init__(op)
        self.name = _OP  # Errors name the function that users call.

    def check(self, call: Append) -> None:
        """flash_attn_with_kvcache, the only caller, has already checked the shapes and types."""

    def check_addresses(self, call: Append) -> None:
        _check_caches(call.k_cache, call.v_cache)
        if call.k.is_cpu or call.lengths is call.begins is call.table is None:
            _check_room(call)

    def check_derivatives(self, call: Append) -> None:
        if any(private.has_tangent(t) for t in self.tensors(call) if t is not None):
            raise NotImplementedError(f"{_OP} has no derivatives when it appends k and v")

    def fake(self, call: Append) -> Any:
        return _new_outputs(call)

    def reference(self, call: Append) -> Any:
        ends, turned = _new_outputs(call)
        k, lengths = call.k, ends.fill_(call.length) if call.lengths is None else call.lengths
        if call.query is not None and call.cos is not None and call.sin is not None:
            rotary = call.cos, call.sin, call.interleaved, lengths
            k = rotate(k, *rotary, step=1)
            turned.copy_(rotate(call.query, *rotary, step=call.query_step))
        return write_in_torch(call._replace(k=k), lengths, trusted=k.is_cpu), turned

    def native(self, backend: str, call: Append) -> Any:
        too_wide = backend != "cpu" and max(call.k.shape[3], call.v.shape[3]) > _MAX_ASCEND_WIDTH
        if too_wide or any(t is not None and not t.numel() for t in self.tensors(call)):
            return self.in_torch(call)
        return _launch(backend, call)


@register
class _AppendInStoredPrograms(_Append):
    """Programs that version 0.2 exported call the op by this name, for the new lengths alone."""

    schema = (
        f"_append_to_cache_({_ARGUMENTS}, Tensor lengths, Tensor? begins, Tensor? table, "
        "SymInt limit) -> Tensor"
    )

    def fake(self, call: Append) -> Any:
        return super().fake(call)[0]

    def compute(self, backend: str, call: Append) -> Any:
        return super().compute(backend, call)[0]


def _new_outputs(call: Append) -> tuple[Tensor, Tensor]:
    k, query_shape = call.k, (0,) if call.query is None else call.query.shape
    return empty(k, k.shape[:1], torch.int32), empty(k, query_shape, k.dtype)


def _launch(backend: str, call: Append) -> tuple[Tensor, Tensor]:
    k_cache, v_cache, k, v, lengths, begins, table = call[:7]
    caches = k_cache.untyped_storage().data_ptr(), v_cache.untyped_storage().data_ptr()

    def readable(x: Tensor) -> Tensor:
        """The kernel may write before it has read everything, so a view of a cache is copied."""
        return with_adjacent_columns(x.clone() if x.untyped_storage().data_ptr() in caches else x)

    ends, turned = _new_outputs(call)
    rotary = _NO_ROTARY
    if call.query is not None and call.cos is not None and call.sin is not None:
        dtype = call.cos.dtype
        dtype = dtype if dtype is call.sin.dtype and dtype in DTYPE_CODES else torch.float32
        cos, sin = with_adjacent_columns(call.cos, dtype), with_adjacent_columns(call.sin, dtype)
        rotary = {
            **{"cos": cos, "cos_pitch": cos.stride(0), "sin": sin, "sin_pitch": sin.stride(0)},
            **{"places": cos.shape[0], "pairs": cos.shape[1], "rotary_dtype": DTYPE_CODES[dtype]},
            **{"query": readable(call.query), "turned_query": turned},
            **{"query_tokens": turned.shape[1], "heads": turned.shape[2]},
            **{"interleaved": call.interleaved, "query_step": call.query_step},
        }
    sequences, tokens, key_heads, width = k.shape
    has_values = not _is_first_columns(v_cache, k_cache)
    kernels[backend].append(
        dtype=DTYPE_CODES[k.dtype],
        sequences=sequences,
        tokens=tokens,
        key_heads=key_heads,
        width=width,
        value_width=v.shape[3],
        pages=k_cache.shape[0],
        page_size=k_cache.shape[1],
        key_cache=k_cache,
        value_cache=v_cache if has_values else None,
        key=readable(k),
        value=readable(v) if has_values else None,
        lengths=None if lengths is None else lengths.contiguous(),
        begins=None if begins is None else begins.contiguous(),
        block_table=None if table is None else table.contiguous(),
        table_width=1 if table is None else table.shape[1],
        length=max(-1, min(call.length, 1 << 31)),
        limit=call.limit,
        ends=ends,
        **rotary,
    )
    return ends, turned


def write_in_torch(call: Append, lengths: Tensor, trusted: bool) -> Tensor:
    """Returns the new lengths. `trusted` says that the lengths and the table have been checked."""
    k_cache, v_cache, k, v, _, begins, table, limit = call[:8]
    (count, tokens), (pages, size) = k.shape[:2], k_cache.shape[:2]
    ends = lengths + tokens
    if not (count and tokens and pages and limit > 0):
        return ends
    slots = lengths[:, None].long() + torch.arange(tokens, device=k.device)
    if not trusted:
        slots = slots.clamp(0, limit - 1)
    if table is None:
        entries = torch.arange(count, device=k.device)[:, None].expand_as(slots)
    else:
        entries, slots = table.gather(1, (slots.int() // size).long()).long(), slots % size
    writes = [(k_cache, k)] if _is_first_columns(v_cache, k_cache) else [(k_cache, k), (v_cache, v)]
    if trusted:
        for cache, new in [(cache, new.clone()) for cache, new in writes]:  # They may be its views.
            cache[entries, slots] = new
        return ends

    valid = ((entries >= 0) & (entries < pages)).all(1) & (lengths <= limit - tokens)
    valid &= lengths >= 0 if begins is None else (begins >= 0) & (lengths >= begins)
    # Every sequence has to write somewhere. A bad one repeats a good one's write, or if all are
    # bad, puts back what is there.
    source = torch.where(valid, torch.arange(count, device=k.device), valid.int().argmax())
    place: Any = entries[source].clamp(0, pages - 1), slots[source]
    for cache, new in writes:
        cache[place] = torch.where(valid.any(), new[source], cache[place])
    return ends.masked_fill(~valid, -1)


def _is_first_columns(part: Tensor, whole: Tensor) -> bool:
    if part.data_ptr() != whole.data_ptr() or part.shape[3] > whole.shape[3]:
        return False
    axes = zip(part.shape, part.stride(), whole.stride(), strict=True)
    return all(size == 1 or own == other for size, own, other in axes)


def _check_caches(k_cache: Tensor, v_cache: Tensor) -> None:
    if lie_apart((k_cache, v_cache)):
        return
    shared = not _is_first_columns(v_cache, k_cache) and overlap(k_cache, v_cache)
    if shared or overlaps_itself(k_cache) or overlaps_itself(v_cache):
        raise ValueError(
            f"{_OP}: k_cache and v_cache are written in place, so neither may be expanded, and "
            "they may share memory only if v_cache is a view of k_cache's first columns"
        )


def _check_room(call: Append) -> None:
    count, tokens = call.k.shape[:2]
    lengths = [call.length] * count if call.lengths is None else call.lengths.tolist()
    begins = [0] * count if call.begins is None else call.begins.tolist()
    for sequence, (begin, length) in enumerate(zip(begins, lengths, strict=True)):
        if not 0 <= begin <= length <= call.limit - tokens:
            raise ValueError(
                f"{_OP}: 0 <= cache_leftpad <= cache_seqlens must hold, and {tokens} more tokens "
                f"must fit in the {call.limit} places of the cache, of a row of block_table and "
                f"of any rotary table, got {begin} and {length} for sequence {sequence}"
            )
    if call.table is not None:
        reach = call.limit if call.reach is None else max(call.reach, 0)
        spans = [(max(b, n - reach), n + tokens) for b, n in zip(begins, lengths, strict=True)]
        check_pages(call.table, spans, call.k_cache.transpose(1, 2))
