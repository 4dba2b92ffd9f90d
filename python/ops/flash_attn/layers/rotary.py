"""Rotary position embedding with flash-attn's arguments, in torch's own ops.

Column c of `cos` and `sin` turns one pair of x's leading columns: 2c and 2c + 1 if `interleaved`,
and else c of each half. The arithmetic is float32 or wider.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._attention.checks import check_beside, check_shape, check_tensor
from ..._attention.frontends.inputs import check_integer
from ..._attention.frontends.refusals import RefusedValue, refuses_like_flash_attn
from ..._attention.rotary import turn
from ..._attention.sequences import bounds_reached
from ..._runtime.checks import FLOATS
from ..._runtime.torch_private import require

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]

_INDEX = torch.int32, torch.int64


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns every pair by a right angle."""
    axis = -1 if interleaved else -2
    a, b = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([-b, a], axis).flatten(-2)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """x is [batch, tokens, heads, width]. The tables are [tokens, pairs], or have a batch too."""
    promoted = x.to(torch.promote_types(x.dtype, cos.dtype))
    return turn(promoted, cos.unsqueeze(-2), sin.unsqueeze(-2), interleaved)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Turns each token of x by the tables' row for its position.

    Args:
        x: `[batch, tokens, heads, width]`, or with `cu_seqlens`, `[tokens, heads, width]`.
        cos, sin: `[positions, rotary_dim / 2]`. A position outside them is an error for CPU
            tensors, and gives NaN on a card.
        seqlen_offsets: an int or `[batch]`, the position of each sequence's first token.
        cu_seqlens: `[batch + 1]`, the boundaries between the sequences.
        max_seqlen: not read.
    """
    rows = _rows("apply_rotary_emb", x, cos, sin, seqlen_offsets, cu_seqlens)
    if inplace:
        return _in_place(x, lambda x: _turn_(x, rows, interleaved))
    return turn(x, *rows, interleaved)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Turns q and k in place, and returns qkv. `cos_k` and `sin_k` are k's tables, if they differ.

    qkv is [batch, tokens, 3, heads, width], or with `num_heads_q`, it is [batch, tokens, heads,
    width] and holds the heads of q, then of k, then of v.
    """
    op = "apply_rotary_emb_qkv_"
    q: int | slice
    k: int | slice
    if qkv.dim() == 5 and qkv.shape[2] == 3:
        q, k = 0, 1
    elif qkv.dim() == 4 and num_heads_q and num_heads_q in range(qkv.shape[2] % 2, qkv.shape[2], 2):
        q, k = slice(num_heads_q), slice(num_heads_q, (qkv.shape[2] + num_heads_q) // 2)
    else:
        raise RefusedValue(
            f"{op}: qkv must be [batch, tokens, 3, heads, width], or [batch, tokens, num_heads_q "
            f"+ 2 * key heads, width], got shape {list(qkv.shape)} and num_heads_q={num_heads_q}"
        )
    q_rows = k_rows = _rows(op, qkv[:, :, q], cos, sin, seqlen_offsets)
    if cos_k is not None or sin_k is not None:
        tables = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
        k_rows = _rows(op, qkv[:, :, k], *tables, seqlen_offsets)

    def write(qkv: Tensor) -> None:
        _turn_(qkv[:, :, q], q_rows, interleaved)
        _turn_(qkv[:, :, k], k_rows, interleaved)

    return _in_place(qkv, write)


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Turns k in place, and returns kv, which is [batch, tokens, 2, heads, width]."""
    op = "apply_rotary_emb_kv_"
    if kv.dim() != 5 or kv.shape[2] != 2:
        got = list(kv.shape)
        raise RefusedValue(f"{op}: kv must be [batch, tokens, 2, heads, width], got shape {got}")
    rows = _rows(op, kv[:, :, 0], cos, sin, seqlen_offsets)
    return _in_place(kv, lambda kv: _turn_(kv[:, :, 0], rows, interleaved))


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables for angles of `position / base ** (2c / dim)`, and applies them in place.

    With `scale_base` it is xPos (arXiv 2212.10554), which scales queries and keys inversely by
    their distance from the tables' middle. Models subclass it, so the attributes that begin with an
    underscore have flash-attn's names too.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        decay = None if scale_base is None else self._decay(device)
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """Takes qkv as `apply_rotary_emb_qkv_` does, or q and kv, and returns the same.

        With a tensor for `seqlen_offset`, `max_seqlen` says how many positions the tables need.
        """
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        elif self._cos_cached is None:
            raise RefusedValue("RotaryEmbedding: a tensor for seqlen_offset needs max_seqlen")
        of_q, of_k = (self._cos_cached, self._sin_cached), (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            given = *of_q, *of_k, self.interleaved, seqlen_offset, num_heads_q
            return apply_rotary_emb_qkv_(qkv, *given)
        of_k = of_q if self.scale is None else of_k
        q = apply_rotary_emb(qkv, *of_q, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *of_k, self.interleaved, seqlen_offset)

    def _fractions(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return (self.base ** self._fractions(device)).reciprocal()

    def _decay(self, device: Any) -> Tensor:
        return (self._fractions(device) + 0.4) / 1.4  # xPos's zeta, for its gamma of 0.4.

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        old = self._cos_cached
        serves = old is not None and (old.device, old.dtype) == (device, dtype)
        # Autograd cannot save a table that was made under inference_mode.
        if serves and seqlen <= self._seq_len_cached and not _unfit_for_autograd(old):
            return
        # Casting the module to 16 bits rounds its buffers, too coarsely for distant positions.
        exact = self.inv_freq.dtype is torch.float32
        frequencies = self.inv_freq if exact else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = positions * frequencies
        tables = [angles.cos(), angles.sin()]
        if self.scale is not None and self.scale_base is not None:
            decay = self.scale if exact else self._decay(device)
            factors = decay ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = [(t / factors).to(dtype) for t in tables]
            tables = [table * factors for table in tables]
        self._cos_cached, self._sin_cached = [table.to(dtype) for table in tables]
        self._seq_len_cached = seqlen


def _unfit_for_autograd(table: Tensor) -> bool:
    return not torch.compiler.is_compiling() and torch.is_grad_enabled() and table.is_inference()


@refuses_like_flash_attn
def _rows(
    op: str, x: Tensor, cos: Tensor, sin: Tensor, offsets: Any, bounds: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The tables' row for each token of x, with an axis for its heads."""
    check_tensor(op, "x", x, FLOATS)
    if x.dim() != (4 if bounds is None else 3):
        form = "[batch, tokens, heads, width]" if bounds is None else "[tokens, heads, width]"
        raise ValueError(f"{op}: x must be {form}, got shape {list(x.shape)}")
    check_beside(op, "cos", cos, x)
    if cos.dim() != 2 or cos.shape[0] == 0 or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"{op}: cos must be [positions, rotary_dim / 2], with rotary_dim at most the width, "
            f"{x.shape[-1]}, got shape {list(cos.shape)}"
        )
    check_shape(op, "sin", sin, x, cos.shape)
    if bounds is not None:
        check_shape(op, "cu_seqlens", bounds, x, (max(len(bounds), 2),), _INDEX)
    if isinstance(offsets, Tensor):
        sequences = x.shape[0] if bounds is None else bounds.shape[0] - 1
        check_shape(op, "seqlen_offsets", offsets, x, (sequences,), _INDEX)
    else:
        offsets = check_integer(op, "seqlen_offsets", offsets)
    outside = f"{op}: every token's position, with seqlen_offsets, must be a row of cos and sin"
    if bounds is None and not isinstance(offsets, Tensor):
        if not 0 <= offsets <= cos.shape[0] - x.shape[1]:
            raise ValueError(outside)
        return cos[offsets : offsets + x.shape[1], None], sin[offsets : offsets + x.shape[1], None]

    tokens = torch.arange(x.shape[-3], device=x.device)
    if bounds is None:
        places, stray = offsets[:, None] + tokens, None
    else:
        sequence = bounds_reached(bounds[1:-1], x.shape[-3])
        places = tokens + (offsets - bounds[:-1])[sequence]
        stray = (tokens < bounds[0]) | (tokens >= bounds[-1])  # They stay as they are.
        places = places.where(~stray, 0)
    valid = (places >= 0) & (places < cos.shape[0])
    if x.is_cpu:
        require(valid.all(), outside)
    places = places.clamp(0, cos.shape[0] - 1)
    cos, sin = cos[places].where(valid[..., None], torch.nan), sin[places]
    if stray is not None:
        cos, sin = cos.masked_fill(stray[:, None], 1), sin.masked_fill(stray[:, None], 0)
    return cos.unsqueeze(-2), sin.unsqueeze(-2)


def _turn_(x: Tensor, rows: tuple[Tensor, Tensor], interleaved: bool) -> None:
    leading = x[..., : 2 * rows[0].shape[-1]]
    leading.copy_(turn(leading, *rows, interleaved))


def _in_place(x: Tensor, write: Callable[[Tensor], None]) -> Tensor:
    try:
        write(x)
    except RuntimeError as error:
        if not (x.requires_grad and "inplace" in str(error).replace("-", "")):
            raise
        # Autograd lets nothing write to a leaf, or to a result of split or unbind. flash-attn
        # does, behind autograd's back, and only its result has the right gradient.
        result = x.clone()
        write(result)
        x.data.copy_(result.detach())
        return result
    return x
