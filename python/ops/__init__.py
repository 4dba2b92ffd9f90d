"""PyTorch operators for Atlas NPUs and CPUs. Importing the package registers torch.ops.ascend.*."""

from . import sim
from ._argmax import argmax
from ._attention import flash_attention
from ._attention_merge import finalize_attention, merge_attention
from ._backend import backend_for, use_backend
from ._libraries import get_include
from ._pows import pows
from ._reduce import reduce_max, reduce_mean, reduce_min, reduce_sum
from ._ring_attention import ring_attention
from ._softmax import (
    SoftmaxStep,
    SoftmaxStepWithTileMax,
    softmax_flashv2,
    softmax_flashv2_,
    softmax_flashv2_tile_max,
)
from ._sparse import (
    sparse4to2_pack,
    sparse4to2_prune,
    sparse4to2_quant_matmul,
    sparse4to2_unpack,
)
from ._sparse_linear import Sparse4to2Linear
from ._transformers import register_transformers_attention

__all__ = [
    "SoftmaxStep",
    "SoftmaxStepWithTileMax",
    "Sparse4to2Linear",
    "argmax",
    "backend_for",
    "finalize_attention",
    "flash_attention",
    "get_include",
    "merge_attention",
    "pows",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_sum",
    "register_transformers_attention",
    "ring_attention",
    "sim",
    "softmax_flashv2",
    "softmax_flashv2_",
    "softmax_flashv2_tile_max",
    "sparse4to2_pack",
    "sparse4to2_prune",
    "sparse4to2_quant_matmul",
    "sparse4to2_unpack",
    "use_backend",
]
