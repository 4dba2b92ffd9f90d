"""Pickles name the module that defined a class or function. These are version 0.1's modules."""

from __future__ import annotations

import sys

_PACKAGE = "torch_ascend_ops"

# What stood in _attention, _pows, _reduce, _softmax and _sparse is still exported there.
_MOVED = {
    "_argmax": "_reduce.argmax",
    "_attention_merge": "_attention.merge",
    "_backend": "_runtime.backend",
    "_libraries": "_runtime.libraries",
    "_ring_attention": "_attention.ring",
    "_sparse_linear": "_sparse.linear",
    "_transformers": "_integrations.transformers",
}


def keep_importable() -> None:
    for old, new in _MOVED.items():
        sys.modules[f"{_PACKAGE}.{old}"] = sys.modules[f"{_PACKAGE}.{new}"]
