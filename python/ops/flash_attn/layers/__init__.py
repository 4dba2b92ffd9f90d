"""flash-attn's layers."""

from . import rotary

__all__ = ["rotary"]
