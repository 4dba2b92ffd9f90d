"""Attention: the fused op, the tiled loop, and the functions over them."""

from .flash import flash_attention

__all__ = ["flash_attention"]
