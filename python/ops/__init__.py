"""PyTorch operators for Atlas NPUs and CPUs. Importing the package registers torch.ops.ascend.*."""

from . import sim
from ._backend import backend_for, use_backend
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
    "backend_for",
    "sim",
    "softmax_flashv2",
    "softmax_flashv2_",
    "softmax_flashv2_tile_max",
    "use_backend",
]
