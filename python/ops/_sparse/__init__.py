"""The 2:4 sparse int8 matmul, its stored format and its layer."""
