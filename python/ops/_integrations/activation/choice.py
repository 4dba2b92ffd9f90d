"""Whether a call goes to our kernels or stays with torch. benchmarks/activate.py times it."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..._attention import native
from ..._runtime import torch_private as private
from ..._runtime.backend import backend_for
from ..._runtime.checks import FLOATS

# On one CPU thread, the least `work` that repays a call through Python. It depends on which of
# torch's kernels would serve the call.
FUSED, UNFUSED = 1 << 21, 1 << 19
READING = 8  # Reading a key and its value costs as much as this many queries' products with them.

_HAS_MATRIX_UNIT = private.has_amx()  # torch's fused kernel multiplies bfloat16 on it.


def is_ours(query: Tensor, key: Tensor, value: Tensor, rival: int) -> bool:
    """Takes [..., tokens, width], and FUSED or UNFUSED."""
    if (backend := backend_for(query)) == "cpu":
        return query.dtype in FLOATS and _is_faster(query, key, rival)
    return has_kernel(backend, query.dtype, query.shape[-1], value.shape[-1])


def has_kernel(backend: str, dtype: torch.dtype, width: int, value_width: int) -> bool:
    if backend == "reference" or dtype not in FLOATS:
        return False
    return backend == "cpu" or native.fits_ascend(dtype, width, value_width)


def least_work(rival: int) -> int:
    """Threads share the work, but not the time in Python."""
    return rival * torch.get_num_threads()


def work(query: Tensor, key: Tensor) -> int:
    *heads, queries, width = query.shape
    return math.prod(heads) * (queries + READING) * key.shape[-2] * width


def _is_faster(query: Tensor, key: Tensor, rival: int) -> bool:
    if not isinstance(amount := work(query, key), int):  # A comparison would guard a length.
        return True
    loses = _HAS_MATRIX_UNIT and rival == FUSED and query.dtype is torch.bfloat16
    return amount >= least_work(rival) and not (loses and query.shape[-2] >= READING)
