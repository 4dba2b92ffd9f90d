"""Makes `flash_attn` and its submodules other names of torch_ascend_ops.flash_attn and its own."""

from __future__ import annotations

import importlib
import pkgutil
import sys
from contextlib import ExitStack
from types import ModuleType

from ... import flash_attn

_NAME = "flash_attn"


def install(undo: ExitStack) -> None:
    found = pkgutil.walk_packages(flash_attn.__path__, f"{flash_attn.__name__}.")
    ours = [flash_attn, *(importlib.import_module(module.name) for module in found)]
    aliases = {module.__name__.replace(flash_attn.__name__, _NAME): module for module in ours}
    undo.callback(_replace, _replace(aliases))


def _replace(modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
    """Returns those that had the names before."""
    names = [name for name in list(sys.modules) if name.partition(".")[0] == _NAME]
    previous = {name: sys.modules.pop(name) for name in names}
    sys.modules.update(modules)
    return previous
