"""PyTorch operators for Atlas NPUs and CPUs. Importing the package registers torch.ops.ascend.*."""

from . import _versions, flash_attn, jit, sim  # noqa: F401  (the first precedes torch)
from ._attention.frontends.flex import flex_attention
from ._attention.frontends.ring import ring_attention
from ._attention.frontends.sdpa import flash_attention
from ._attention.merge import finalize_attention, merge_attention
from ._attention.slow_path import SlowPathWarning
from ._integrations.activation import Activation, activate
from ._integrations.transformers import register_transformers_attention
from ._pows import pows
from ._reduce.argmax import argmax
from ._reduce.reductions import reduce_max, reduce_mean, reduce_min, reduce_sum
from ._runtime import public_names as _public_names
from ._runtime.backend import backend_for, use_backend
from ._runtime.libraries import get_include
from ._softmax import (
    SoftmaxStep,
    SoftmaxStepWithTileMax,
    softmax_flashv2,
    softmax_flashv2_,
    softmax_flashv2_tile_max,
)
from ._sparse.convert import register_transformers_quantization, sparse4to2_convert
from ._sparse.functions import (
    sparse4to2_pack,
    sparse4to2_prune,
    sparse4to2_quant_matmul,
    sparse4to2_unpack,
)
from ._sparse.linear import Sparse4to2Linear

__version__ = "0.3.0"

__all__ = [
    "Activation",
    "SlowPathWarning",
    "SoftmaxStep",
    "SoftmaxStepWithTileMax",
    "Sparse4to2Linear",
    "activate",
    "argmax",
    "backend_for",
    "finalize_attention",
    "flash_attention",
    "flash_attn",
    "flex_attention",
    "get_include",
    "jit",
    "merge_attention",
    "pows",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_sum",
    "register_transformers_attention",
    "register_transformers_quantization",
    "ring_attention",
    "sim",
    "softmax_flashv2",
    "softmax_flashv2_",
    "softmax_flashv2_tile_max",
    "sparse4to2_convert",
    "sparse4to2_pack",
    "sparse4to2_prune",
    "sparse4to2_quant_matmul",
    "sparse4to2_unpack",
    "use_backend",
]

_public_names.publish(__name__)
