"""PyTorch operators for Atlas NPUs and CPUs. Importing the package registers torch.ops.ascend.*."""

from . import sim
from ._argmax import argmax
from ._backend import backend_for, use_backend
from ._pows import pows
from ._reduce import reduce_max, reduce_mean, reduce_min, reduce_sum
from ._softmax import (
    SoftmaxStep,
    SoftmaxStepWithTileMax,
    softmax_flashv2,
    softmax_flashv2_,
    softmax_flashv2_tile_max,
)

__all__ = [
    "SoftmaxStep",
    "SoftmaxStepWithTileMax",
    "argmax",
    "backend_for",
    "pows",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_sum",
    "sim",
    "softmax_flashv2",
    "softmax_flashv2_",
    "softmax_flashv2_tile_max",
    "use_backend",
]
