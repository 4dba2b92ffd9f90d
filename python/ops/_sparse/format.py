"""The stored form of a 2:4 sparse weight (csrc/api/sparse.h), in pure torch."""

from __future__ import annotations

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 4
BLOCK_ROWS = 16
BLOCK_COLS = 64
MAX_K = 65535  # The cube unit's copy engine counts a row's bytes in 16 bits.


def stored_shapes(n: int, k: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of `packed` and `index` for an `[n, k]` weight."""
    across, down = (k + BLOCK_COLS - 1) // BLOCK_COLS, (n + BLOCK_ROWS - 1) // BLOCK_ROWS
    return (across, down, BLOCK_ROWS, BLOCK_COLS // 2), (across, down, BLOCK_ROWS, BLOCK_COLS // 8)


def largest_two(weight: Tensor) -> Tensor:
    """Marks the two largest magnitudes of each group. NaN counts as infinite."""
    if weight.is_floating_point():
        magnitude = weight.detach().abs().nan_to_num_(nan=torch.inf, posinf=torch.inf)
    else:
        magnitude = weight.int().abs_()  # In int8, abs(-128) is -128.
    members = _members(magnitude)
    beaten_by = [torch.zeros_like(member, dtype=torch.uint8) for member in members]
    for left, right in itertools.combinations(range(GROUP), 2):
        left_wins = members[left] >= members[right]
        beaten_by[right] += left_wins
        beaten_by[left] += ~left_wins
    return (torch.stack(beaten_by, -1) < 2).flatten(-2)[..., : weight.shape[-1]]


def check_two_of_four(op: str, name: str, weight: Tensor, remedy: str) -> None:
    a, b, c, d = _members(weight != 0)
    crowded = (a & b & (c | d)) | (c & d & (a | b))
    if crowded.any():
        row, group = divmod(int(crowded.flatten().int().argmax()), crowded.shape[1])
        column = group * GROUP
        raise ValueError(
            f"{op}: {name} must have at most two non-zeros in each group of four columns, got "
            f"{weight[row, column : column + GROUP].tolist()} at row {row}, column {column}; "
            f"{remedy}"
        )


def pack(weight: Tensor) -> tuple[Tensor, Tensor]:
    """`weight` is int8 `[n, k]` and passes `check_two_of_four`."""
    n, k = weight.shape
    packed_shape, index_shape = stored_shapes(n, k)
    padded = weight.new_zeros(packed_shape[1] * BLOCK_ROWS, packed_shape[0] * BLOCK_COLS)
    padded[:n, :k] = weight  # In torch 2.7, F.pad refuses an empty weight.
    blocks = padded.reshape(padded.shape[0], packed_shape[0], BLOCK_COLS).transpose(0, 1)
    values = _members(blocks)
    a, b, c, d = ((value != 0).to(torch.int8) for value in values)
    # The first value is the first non-zero of columns 0 to 2, and the second whatever is left.
    first_is_b, first_is_c = (1 - a) * b, (1 - a) * (1 - b) * c
    first = values[0] + first_is_b * values[1] + first_is_c * values[2]
    second = values[0] + values[1] + values[2] + values[3] - first
    nibbles = (first_is_b + 2 * first_is_c + 4 * (c - first_is_c) + 8 * d).to(torch.uint8)
    index = nibbles[..., 0::2] + 16 * nibbles[..., 1::2]
    packed = torch.stack([first, second], -1)
    return packed.reshape(packed_shape).contiguous(), index.reshape(index_shape).contiguous()


def unpack(packed: Tensor, index: Tensor, n: int, k: int, dtype: torch.dtype) -> Tensor:
    """The `[n, k]` weight. Two values that name one column add up, as they do in the product."""
    nibbles = torch.stack(_digits(index, 16), -1).flatten(-2)
    first_column, code = _digits(nibbles, 4)
    second_column, _ = _digits(code + 1, 4)
    first, second = (packed[..., slot::2].to(dtype).contiguous() for slot in (0, 1))
    members = [first * (first_column == c) + second * (second_column == c) for c in range(GROUP)]
    rows = torch.stack(members, -1).flatten(1, 2).transpose(0, 1).flatten(1)
    return rows[:n, :k].clone(memory_format=torch.contiguous_format)


def quantise_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """int8 values in [-127, 127], and the `[..., 1]` scales that bring them back."""
    scale = (x.abs().amax(-1, keepdim=True) / 127).clamp_min(torch.finfo(torch.float32).tiny)
    return (x / scale).round_().to(torch.int8), scale


def _digits(x: Tensor, base: int) -> tuple[Tensor, Tensor]:
    """Remainder and quotient. On a card, `&` and `>>` of bytes would leave the AI cores."""
    quotient = x // base
    return x - quotient * base, quotient


def _members(x: Tensor) -> tuple[Tensor, ...]:
    """The first, second, third and fourth element of every group, the last group zero padded."""
    if missing := -x.shape[-1] % GROUP:
        x = F.pad(x, (0, missing))
    return tuple(x[..., member::GROUP].contiguous() for member in range(GROUP))
