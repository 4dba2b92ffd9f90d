"""Whether a call goes to our kernels or stays with torch. benchmarks/activate.py times it."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._attention import native
from ..._runtime import torch_private as private
from ..._runtime.backend import backend_for
from ..._runtime.checks import FLOATS

# On one CPU thread, the least `gain` that repays a call through Python, by what torch would run:
# its fused kernel, its formula, or its formula under autograd.
FUSED, FORMULA, TRAINED_FORMULA = 2_000_000, 1_000_000, 6_000_000


class Costs(NamedTuple):
    """What torch's kernel and ours pay beside arithmetic, in the unit of `gain`."""

    torchs_reading: int  # For each element of the keys, once for each query head.
    our_reading: int  # The same, once for each key head.
    our_head: int


FLOAT32, HALVES = Costs(8, 12, 32_000), Costs(8, 0, 0)

_VECTOR = 16  # The floats in the widest one.
_HAS_MATRIX_UNIT = private.has_amx()  # Our bfloat16 kernels for it have not been timed.


def is_ours(query: Tensor, key: Tensor, value: Tensor, rival: int) -> bool:
    """Takes [..., tokens, width], and one of the three above."""
    if (backend := backend_for(query)) == "cpu":
        return query.dtype in FLOATS and _is_faster(query, key, rival)
    return has_kernel(backend, query.dtype, query.shape[-1], value.shape[-1])


def has_kernel(backend: str, dtype: torch.dtype, width: int, value_width: int) -> bool:
    if backend == "reference" or dtype not in FLOATS:
        return False
    return backend == "cpu" or native.fits_ascend(dtype, width, value_width)


def least_gain(rival: int) -> int:
    """Threads share the kernel's time, but not Python's."""
    return rival * torch.get_num_threads()


def gain(query: Tensor, key: Tensor) -> int:
    """The time that our CPU kernel saves. It saves about one unit on each product of q and k."""
    torchs_reading, our_reading, our_head = FLOAT32 if query.dtype is torch.float32 else HALVES
    (*heads, queries, width), (*key_heads, keys, _) = query.shape, key.shape
    saved = math.prod(heads) * (queries + torchs_reading) * keys * width
    return saved - math.prod(key_heads) * (our_reading * keys * width + our_head)


def _is_faster(query: Tensor, key: Tensor, rival: int) -> bool:
    if not isinstance(amount := gain(query, key), int):  # A comparison would guard a length.
        return True
    if _HAS_MATRIX_UNIT and rival == FUSED and query.dtype is torch.bfloat16 and query.size(2) > 1:
        return False
    if query.dtype is torch.float32 and query.size(-2) == 1 and query.size(-1) % _VECTOR:
        amount -= 2 * FLOAT32.torchs_reading * key.numel()  # We decode from a padded copy.
    return amount >= least_gain(rival)
