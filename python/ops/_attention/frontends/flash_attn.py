"""From flash-attn's conventions to a call of the fused op."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.checks import FLOATS, is_dtensor
from ..cache import Append, append
from ..checks import check_beside, check_shape, check_tensor, dtype_error, shape_error
from ..ops import fused_attention
from ..problem import Problem
from .inputs import check_integer, check_number, check_sinks, dropout_options, is_zero
from .refusals import refuses_like_flash_attn

INDEX = (torch.int32,)
DENSE, PACKED = ("batch", "tokens", "heads", "width"), ("tokens", "heads", "width")


class Options(NamedTuple):
    """The arguments that all the functions share."""

    op: str
    dropout_p: float
    softmax_scale: float | None
    causal: bool
    window_size: tuple[int, int]
    softcap: float
    alibi_slopes: Tensor | None
    deterministic: bool
    sinks: Tensor | None

    def band(self, queries: Any, keys: Any) -> tuple[int | None, int | None]:
        """The first and the last visible diagonal, for sequences of at most these lengths."""
        window = (
            self.window_size.tolist() if isinstance(self.window_size, Tensor) else self.window_size
        )
        if not isinstance(window, (tuple, list)) or len(window) != 2:
            raise TypeError(f"{self.op}: window_size must be (left, right), got {self.window_size}")
        left, right = [check_integer(self.op, "window_size", side) for side in window]
        if right > 0 and not self.causal and queries is not None and keys is not None:
            # A side that reaches over all keys is open, even for queries that stand before them.
            # This is arithmetic, so that it puts no guard on a symbolic length.
            queries, keys = [check_integer(self.op, "max_seqlen", n) for n in (queries, keys)]
            is_open = torch.sym_max(0, torch.sym_min(1, right + 1 - keys))
            right = torch.sym_max(right, is_open * queries)
        return None if left < 0 else -left, 0 if self.causal else None if right < 0 else right

    def problem(self, q: Tensor, k: Tensor, v: Tensor, sequences: int, *lengths: Any) -> Problem:
        """Takes [batch, tokens, heads, width], and the most queries and keys of a sequence."""
        op, heads, slopes, scale = self.op, q.shape[2], self.alibi_slopes, self.softmax_scale
        if slopes is not None:
            check_beside(op, "alibi_slopes", slopes, q)
            shape = (heads,) if slopes.dim() == 1 else (sequences, heads)
            check_shape(op, "alibi_slopes", slopes, q, shape)
            slopes = slopes[None] if slopes.dim() == 1 else slopes
        if self.sinks is not None:
            check_sinks(op, self.sinks, q, heads)
        first, last = self.band(*lengths)
        softcap = 0 if is_zero(self.softcap) else check_number(op, "softcap", self.softcap)
        return Problem(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            sinks=self.sinks,
            alibi_slopes=slopes,
            scale=None if scale is None else check_number(op, "softmax_scale", scale),
            min_diagonal=first,
            max_diagonal=last,
            align_ends=True,
            tokens_first=True,
            softcap=softcap if softcap > 0 else None,
            deterministic=bool(self.deterministic),
            **dropout_options(op, self.dropout_p, q),
        )


@refuses_like_flash_attn
def unpack(op: str, name: str, packed: Tensor, axes: tuple[str, ...]) -> tuple[Tensor, ...]:
    """The views of "qkv" or "kv", which have the given axes."""
    check_tensor(op, name, packed, FLOATS)
    if packed.dim() != len(axes) + 1 or packed.shape[-3] != len(name):
        form = ", ".join((*axes[:-2], str(len(name)), *axes[-2:]))
        raise ValueError(f"{op}: {name} must be [{form}], got shape {list(packed.shape)}")
    return packed.unbind(-3)


def check_qkv(op: str, q_axes: tuple[str, ...], k_axes: tuple[str, ...], **named: Tensor) -> None:
    q, k, v = named.values()
    for (name, tensor), axes in zip(named.items(), (q_axes, k_axes, k_axes), strict=True):
        check_beside(op, name, tensor, q)
        if tensor.dim() != len(axes):
            raise ValueError(
                f"{op}: {name} must be [{', '.join(axes)}], got shape {list(tensor.shape)}"
            )
    if not q.dtype == k.dtype == v.dtype:
        raise dtype_error(op, q, k, v)
    (*_, heads, width), (*key_rows, key_width), (*value_rows, _) = q.shape, k.shape, v.shape
    if width != key_width:
        raise shape_error(op, "query and key must have one width", q, k, v)
    if key_rows != value_rows:
        raise shape_error(op, "key and value must differ in width alone", q, k, v)
    if heads % key_rows[-1] if key_rows[-1] else heads:
        raise shape_error(op, "key's heads must divide query's", q, k, v)


class Packing(NamedTuple):
    """Where the sequences of a varlen call lie."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    block_table: Tensor | None = None
    seqused_k: Tensor | None = None
    leftpad_k: Tensor | None = None


def dense(options: Options, q: Tensor, k: Tensor, v: Tensor, return_lse: bool) -> Any:
    out, lse = attend(dense_problem(options, q, k, v))
    return (out.transpose(1, 2), lse, None) if return_lse else out.transpose(1, 2)


def varlen(
    options: Options, q: Tensor, k: Tensor, v: Tensor, packing: Packing, return_lse: bool
) -> Any:
    out, lse = attend(varlen_problem(options, q, k, v, packing))
    out = out.squeeze(0).transpose(0, 1)
    return (out, lse.squeeze(0), None) if return_lse else out


@refuses_like_flash_attn
def attend(p: Problem) -> tuple[Tensor, Tensor]:
    return fused_attention(p)


@refuses_like_flash_attn
def dense_problem(options: Options, q: Tensor, k: Tensor, v: Tensor) -> Problem:
    check_qkv(options.op, DENSE, DENSE, q=q, k=k, v=v)
    if q.shape[0] != k.shape[0]:
        raise shape_error(options.op, "query and key must have one batch size", q, k, v)
    return options.problem(q, k, v, q.shape[0], q.shape[1], k.shape[1])


@refuses_like_flash_attn
def varlen_problem(options: Options, q: Tensor, k: Tensor, v: Tensor, packing: Packing) -> Problem:
    op = options.op
    cu_seqlens_q, cu_seqlens_k, most_queries, most_keys, table, used, leftpad = packing
    check_qkv(op, PACKED, PACKED if table is None else DENSE, q=q, k=k, v=v)
    check_beside(op, "cu_seqlens_q", cu_seqlens_q, q, INDEX)
    if cu_seqlens_q.dim() != 1 or cu_seqlens_q.shape[0] == 0:
        got = list(cu_seqlens_q.shape)
        raise ValueError(f"{op}: cu_seqlens_q must have shape [batch + 1], got {got}")
    sequences = cu_seqlens_q.shape[0] - 1
    check_shape(op, "cu_seqlens_k", cu_seqlens_k, q, (sequences + 1,), INDEX)
    for name, tensor in (("seqused_k", used), ("leftpad_k", leftpad)):
        if tensor is not None:
            check_shape(op, name, tensor, q, (sequences,), INDEX)
    if table is None:
        k, v = k[None], v[None]
    else:
        _check_table(op, table, q, sequences)
    p = options.problem(q[None], k, v, sequences, most_queries, most_keys)
    if table is None and used is None and leftpad is None:
        return p.replace(query_bounds=cu_seqlens_q, key_bounds=cu_seqlens_k)
    starts = cu_seqlens_k[:-1]
    begins, ends = leftpad, cu_seqlens_k[1:] - starts if used is None else used
    if table is None:  # With gaps between them, the sequences are ranges of one shared page.
        table = starts.new_zeros(sequences, 1)
        begins, ends = starts if leftpad is None else starts + leftpad, starts + ends
    return p.replace(query_bounds=cu_seqlens_q, key_begins=begins, key_ends=ends, block_table=table)


@refuses_like_flash_attn
def cached(
    options: Options,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: int | Tensor | None,
    batch_index: Tensor | None,
    leftpad: Tensor | None,
    table: Tensor | None,
) -> Problem:
    """Attention to the cache as it stands."""
    op = options.op
    check_qkv(op, DENSE, DENSE, q=q, k_cache=k_cache, v_cache=v_cache)
    batch = q.shape[0]
    if lengths is not None and not isinstance(lengths, Tensor):
        length = check_integer(op, "cache_seqlens", lengths)
        lengths = torch.full((batch,), length, dtype=torch.int32, device=q.device)
    named = ("cache_seqlens", lengths), ("cache_batch_idx", batch_index), ("cache_leftpad", leftpad)
    for name, tensor in named:
        if tensor is not None:
            check_shape(op, name, tensor, q, (batch,), INDEX)
    if table is not None:
        _check_table(op, table, q, batch)
        if batch_index is not None:
            raise ValueError(f"{op}: give cache_batch_idx or block_table, not both")
    elif batch_index is not None:
        table = batch_index[:, None]  # Each batch entry of the cache is one page.
    elif k_cache.shape[0] < batch:
        raise shape_error(op, "the cache must have an entry for each query's", q, k_cache, v_cache)
    elif k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    slots = k_cache.shape[1] * (1 if table is None else table.shape[1])
    p = options.problem(q, k_cache, v_cache, batch, q.shape[1], slots)
    return p.replace(key_begins=leftpad, key_ends=lengths, block_table=table)


@refuses_like_flash_attn
def with_tree_mask(op: str, p: Problem, mask: Tensor, rotates: bool) -> Problem:
    """The mask is over the last keys of each sequence, which are its queries' own."""
    q = p.query
    check_beside(op, "tree_mask", mask, q, (torch.bool,))
    square = q.shape[2], q.shape[2]
    shape = square if mask.dim() == 2 else (q.shape[0], *square)
    check_shape(op, "tree_mask", mask, q, shape, (torch.bool,))
    if rotates:
        raise ValueError(
            f"{op}: rotary_cos would turn a tree's tokens by their slots and not their depths; "
            "with tree_mask, turn q and k before the call"
        )
    return p.replace(
        mask=mask[None, None] if mask.dim() == 2 else mask[:, None], mask_last_keys=True
    )


@refuses_like_flash_attn
def appended(
    op: str,
    p: Problem,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Any,
    v: Any,
    lengths: int | Tensor | None,
    cos: Any,
    sin: Any,
    interleaved: bool,
) -> Problem:
    """Writes k and v to the cache, and gives the problem that sees them."""
    q, limit = p.query, p.slots()
    if k is None or v is None or lengths is None:
        raise ValueError(
            f"{op}: k, v and cache_seqlens must be given together, and rotary_cos and rotary_sin "
            "only with them"
        )
    if not torch.compiler.is_dynamo_compiling() and is_dtensor(k_cache):
        raise TypeError(f"{op} cannot append to a DTensor; pass each tensor's to_local()")
    check_beside(op, "k", k, q)
    tokens = k.shape[1] if k.dim() > 1 else 1
    for name, new, old in (("k", k, k_cache), ("v", v, v_cache)):
        check_shape(op, name, new, q, (q.shape[0], tokens, *old.shape[2:]), (q.dtype,))
    rotary: tuple[Any, ...] = ()
    if cos is not None or sin is not None:
        _check_rotary(op, cos, sin, q)
        banded = p.min_diagonal is not None or p.max_diagonal is not None
        q_places = q.shape[2] if banded else 1
        limit = torch.sym_min(limit, cos.shape[0] - torch.sym_max(q_places - tokens, 0))
        rotary = q.transpose(1, 2), cos, sin, bool(interleaved), int(banded)
    length = 0 if isinstance(lengths, Tensor) else check_integer(op, "cache_seqlens", lengths)
    reach = None if p.min_diagonal is None else q.shape[2] - tokens - p.min_diagonal
    ranges = p.key_ends, p.key_begins, p.block_table, limit, length, reach
    ends, turned = append(Append(k_cache, v_cache, k, v, *ranges, *rotary))
    return p.replace(query=turned.transpose(1, 2) if rotary else q, key_ends=ends)


def _check_table(op: str, table: Tensor, q: Tensor, sequences: int) -> None:
    check_beside(op, "block_table", table, q, INDEX)
    if table.dim() != 2 or table.shape[0] != sequences:
        got = list(table.shape)
        raise ValueError(f"{op}: block_table must have shape [{sequences}, blocks], got {got}")


def _check_rotary(op: str, cos: Tensor, sin: Tensor, q: Tensor) -> None:
    check_beside(op, "rotary_cos", cos, q)
    if cos.dim() != 2 or cos.shape[0] == 0 or 2 * cos.shape[1] > q.shape[3]:
        raise ValueError(
            f"{op}: rotary_cos must be [places, rotary_dim / 2], with rotary_dim at most the "
            f"width, {q.shape[3]}, got shape {list(cos.shape)}"
        )
    check_shape(op, "rotary_sin", sin, q, tuple(cos.shape))
