"""Between a padded batch, [batch, tokens, ...], and its valid tokens end to end, [tokens, ...].

Unpadding waits for the device, since the number of tokens becomes a shape.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .._attention.frontends.refusals import RefusedValue

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """`input[indices]`."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """`input[indices]` and `input`, which both pass their gradients on."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows of zeros, with `values` at `indices`."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros for the padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(
        0, (batch, seqlen)
    )


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Keeps the tokens at which a mask, `[batch, tokens]`, is not 0.

    Args:
        unused_mask: tokens that are kept too, but are not counted in `seqused`.

    Returns:
        The tokens, their indices in the flattened batch, `cu_seqlens`, `max_seqlen` and `seqused`.
    """
    _check_mask("unpad_input", "attention_mask", attention_mask, hidden_states)
    kept = used = attention_mask != 0
    if unused_mask is not None:
        _check_mask("unpad_input", "unused_mask", unused_mask, hidden_states)
        kept = used | (unused_mask != 0)
    return *_packed(hidden_states, kept, kept.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """`unpad_input`'s first four results, for rows that each begin with several sequences.

    Args:
        attention_mask_in_length: `[batch, tokens]`, the lengths of a row's sequences, then zeros.
    """
    op, lengths = "unpad_input_for_concatenated_sequences", attention_mask_in_length
    _check_mask(op, "attention_mask_in_length", lengths, hidden_states)
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _packed(hidden_states, kept, lengths[lengths != 0])


def _packed(padded: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero()[:, 0]
    lengths = F.pad(lengths, (1, 0))
    bounds = lengths.cumsum(0, dtype=torch.int32)
    return index_first_axis(padded.flatten(0, 1), indices), indices, bounds, int(lengths.max())


def _check_mask(op: str, name: str, mask: Tensor, padded: Tensor) -> None:
    if mask.dim() != 2 or mask.shape != padded.shape[:2]:
        raise RefusedValue(
            f"{op}: {name} must be [batch, tokens] for hidden_states {list(padded.shape)}, "
            f"got shape {list(mask.shape)}"
        )
