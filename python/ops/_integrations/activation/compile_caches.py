"""Keeps code that was compiled with the hooks apart from code that was compiled without them.

A graph holds our op in place of torch's formula, and neither Dynamo's guards nor the keys of the
caches on disk can see why.
"""

from __future__ import annotations

from contextlib import ExitStack

import torch

from ... import __version__
from ..._runtime import torch_private as private


def install(undo: ExitStack) -> None:
    undo.callback(torch.compiler.reset)
    undo.enter_context(private.cache_keys_tagged(f"+torch_ascend_ops-{__version__}"))
    torch.compiler.reset()
