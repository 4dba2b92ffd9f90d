"""The 2:4 sparse int8 matmul, its stored format and its layer."""

from .functions import sparse4to2_pack, sparse4to2_prune, sparse4to2_quant_matmul, sparse4to2_unpack

__all__ = ["sparse4to2_pack", "sparse4to2_prune", "sparse4to2_quant_matmul", "sparse4to2_unpack"]
