"""Attention variants as data: traced from a function, and lowered to the kernels' steps."""
