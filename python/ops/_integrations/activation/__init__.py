"""activate(): torch's own attention functions on our kernels.

Each of the other modules has an `install(undo)`, and only activating loads them.
"""

from __future__ import annotations

import importlib
import threading
from collections import Counter
from contextlib import ExitStack

import torch

# In this order, compiled code is forgotten before the hooks come and after they have gone.
_HOOKS = "compile_caches", "sdpa", "multi_head", "varlen", "flex", "context_parallel"
_FLASH_ATTN = "flash_attn_names"

_lock = threading.RLock()
_users = Counter[str]()
_installed: dict[str, ExitStack] = {}


class Activation:
    """What `activate` returns. Dropping it undoes nothing."""

    def __init__(self, parts: list[str]) -> None:
        self._parts = parts

    def remove(self) -> None:
        """Gives attention back to torch, unless another activation remains. It may be repeated."""
        with _lock:
            while self._parts:
                part = self._parts.pop()
                _users[part] -= 1
                if not _users[part]:
                    _installed.pop(part).close()

    def __enter__(self) -> Activation:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def activate(flash_attn: bool = False) -> Activation:
    """Sends torch's attention on CPU and NPU tensors to our kernels, in the whole process.

    That is scaled_dot_product_attention, nn.MultiheadAttention without weights, varlen_attn and
    flex_attention. A call that our kernels do not serve, or serve more slowly, stays with torch.

    Args:
        flash_attn: also make `import flash_attn` give `torch_ascend_ops.flash_attn`.
    """
    if not isinstance(flash_attn, bool):
        raise TypeError(f"activate: flash_attn must be a bool, got {type(flash_attn).__name__}")
    held: list[str] = []
    with _lock, ExitStack() as on_failure:
        activation = on_failure.enter_context(Activation(held))
        for part in (*_HOOKS, *[_FLASH_ATTN] * flash_attn):
            if not _users[part]:
                with ExitStack() as undo:
                    importlib.import_module(f"{__name__}.{part}").install(undo)
                    _installed[part] = undo.pop_all()
            _users[part] += 1
            held.append(part)
        on_failure.pop_all()
    return activation


if hasattr(torch.nn.attention, "register_flash_attention_impl"):
    torch.nn.attention.register_flash_attention_impl("ascend", register_fn=activate)
