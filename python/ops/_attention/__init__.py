"""Attention: the fused op, the tiled loop, and the functions over them."""
