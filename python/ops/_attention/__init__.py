"""Attention, in layers: frontends over the op, and the op over its kernels and its reference."""
