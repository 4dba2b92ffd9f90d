"""Whether a call goes to our kernels or stays with torch. benchmarks/activate.py checks the rule."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..._attention import native
from ..._runtime import torch_private as private
from ..._runtime.backend import backend_for
from ..._runtime.checks import FLOATS

# The least work, in the unit of `_work`, that repays a call through Python on a CPU.
FUSED, UNFUSED = 1 << 21, 1 << 19
# Reading a key and its value costs as much as this many queries' products with them.
_READING = 8
# Under this many elements in both query and key, a call is never worth FUSED.
TINY = 1 << 13

_HAS_MATRIX_UNIT = private.has_amx()


def is_ours(query: Tensor, key: Tensor, value: Tensor, least_work: int) -> bool:
    """Takes [..., tokens, width]. `least_work` says which of torch's kernels is the rival."""
    if (backend := backend_for(query)) == "cpu":
        return _is_faster(query, key, least_work)
    return has_kernel(backend, query.dtype, query.shape[-1], value.shape[-1])


def has_kernel(backend: str, dtype: torch.dtype, width: int, value_width: int) -> bool:
    if backend == "reference" or dtype not in FLOATS:
        return False
    return backend == "cpu" or native.fits_ascend(dtype, width, value_width)


def _is_faster(query: Tensor, key: Tensor, least_work: int) -> bool:
    work = _work(query, key)
    if not isinstance(work, int):  # A comparison would put a guard on a symbolic length.
        return True
    if least_work == FUSED and _HAS_MATRIX_UNIT and query.dtype is torch.bfloat16:
        return work >= least_work and query.shape[-2] < _READING
    return work >= least_work


def _work(query: Tensor, key: Tensor) -> int:
    """Multiply-adds of one of the two products."""
    *heads, queries, width = query.shape
    return math.prod(heads) * (queries + _READING) * key.shape[-2] * width
