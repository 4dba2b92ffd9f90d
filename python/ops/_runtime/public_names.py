"""The names under which pickles store the public functions and classes."""

from __future__ import annotations

import importlib
import inspect
import operator
import sys
from types import ModuleType

import torch

_REDUCTIONS = "reduce_max", "reduce_mean", "reduce_min", "reduce_sum"
_SPARSE = "sparse4to2_pack", "sparse4to2_prune", "sparse4to2_quant_matmul", "sparse4to2_unpack"

# The private modules that pickles of versions 0.1 and 0.2 name. No later version adds any.
_STORED_AS = {
    "_argmax": ("argmax",),
    "_attention": ("flash_attention",),
    "_attention.flash": ("flash_attention",),
    "_attention.flex": ("flex_attention",),
    "_attention.merge": ("finalize_attention", "merge_attention"),
    "_attention.ring": ("ring_attention",),
    "_attention.transformers": ("register_transformers_attention",),
    "_attention_merge": ("finalize_attention", "merge_attention"),
    "_backend": ("backend_for", "use_backend"),
    "_jit.source": ("jit.CompileError",),
    "_libraries": ("get_include",),
    "_pows": ("pows",),
    "_reduce": _REDUCTIONS,
    "_reduce.argmax": ("argmax",),
    "_reduce.reductions": _REDUCTIONS,
    "_ring_attention": ("ring_attention",),
    "_runtime.backend": ("backend_for", "use_backend"),
    "_runtime.libraries": ("get_include",),
    "_softmax": (
        "SoftmaxStep",
        "SoftmaxStepWithTileMax",
        "softmax_flashv2",
        "softmax_flashv2_",
        "softmax_flashv2_tile_max",
    ),
    "_sparse": _SPARSE,
    "_sparse.convert": ("register_transformers_quantization", "sparse4to2_convert"),
    "_sparse.functions": _SPARSE,
    "_sparse_linear": ("Sparse4to2Linear",),
    "_transformers": ("register_transformers_attention",),
}
_WITH_STORED_INSTANCES = "SoftmaxStep", "SoftmaxStepWithTileMax", "Sparse4to2Linear"


def publish(package: str) -> None:
    """Call it once the package has all the names of its `__all__`."""
    _claim_exports(sys.modules[package])
    for suffix, names in _STORED_AS.items():
        module = _real_or_empty(f"{package}.{suffix}")
        for name in names:
            value = operator.attrgetter(name)(sys.modules[package])
            vars(module).setdefault(value.__name__, value)
            if name in _WITH_STORED_INSTANCES:
                # With weights_only=True, allowing a class allows its present name alone.
                torch.serialization.add_safe_globals([(value, f"{module.__name__}.{name}")])


def _claim_exports(module: ModuleType) -> None:
    """Makes `module` the `__module__` of what it exports from the package's private modules."""
    package = module.__name__.partition(".")[0]
    for name in getattr(module, "__all__", ()):
        value = getattr(module, name)
        if inspect.ismodule(value):
            _claim_exports(value)
        elif callable(value) and value.__module__.startswith(package) and "._" in value.__module__:
            value.__module__ = module.__name__


def _real_or_empty(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        return sys.modules.setdefault(name, ModuleType(name))
