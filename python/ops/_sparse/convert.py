"""Converts a whole model's linear layers to Sparse4to2Linear."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from .dense import as_linear, dense_shape, imported
from .linear import Sparse4to2Linear

_OP = "sparse4to2_convert"
_M = TypeVar("_M", bound=nn.Module)


def sparse4to2_convert(model: _M, *, prune: bool = False, skip: Iterable[str] = ()) -> _M:
    """Replaces each `nn.Linear`, and transformers' `Conv1D`, with a `Sparse4to2Linear`, in place.

    A layer whose weight is tied to another module's stays as it is. If any other cannot be
    converted, the error names it and the model is unchanged.

    Args:
        prune: drop the two smaller weights of every four. Otherwise they must be zero already.
        skip: `fnmatch` patterns of the layers to leave, such as "lm_head" or "*.self_attn.*".
            One that matches none is an error.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"{_OP}: model must be an nn.Module, got {type(model).__name__}")
    if dense_shape(model):
        raise TypeError(f"{_OP}: model is itself a layer; use Sparse4to2Linear.from_linear")
    patterns = [skip] if isinstance(skip, str) else list(skip)
    for pattern in patterns:
        _check_pattern(model, pattern)
    chosen = _choose(model, patterns)
    for name in itertools.chain(*chosen.values()):
        _check_weight_is_unread(model, name)
    converted = {dense: _convert(names[0], dense, prune) for dense, names in chosen.items()}
    for dense, names in chosen.items():
        for name in names:
            model.set_submodule(name, converted[dense])
    if isinstance(model, imported("transformers.modeling_utils", "PreTrainedModel")):
        register_transformers_quantization()
    return model


def register_transformers_quantization() -> None:
    """Lets `from_pretrained` load a model that was saved with sparse layers."""
    from . import quantizer  # noqa: F401  (importing it registers it)


def _check_pattern(model: nn.Module, pattern: str) -> None:
    """A pattern that is meant to spare some layers, but names none, would have them pruned."""
    modules = dict(model.named_modules(remove_duplicate=False))
    matched = [module for name, module in modules.items() if fnmatchcase(name, pattern)]
    if any(dense_shape(module) or isinstance(module, Sparse4to2Linear) for module in matched):
        return
    if matched and not any(dense_shape(inner) for module in matched for inner in module.modules()):
        return  # A norm or an embedding, which does stay as it is.
    layers = [name for name, module in modules.items() if dense_shape(module)]
    guesses = f"*.{pattern}", f"{pattern}.*", f"*.{pattern}.*"
    guess = next((g for g in guesses if any(fnmatchcase(name, g) for name in layers)), None)
    raise ValueError(
        f"{_OP}: {pattern!r} in skip matches no layer's whole name"
        + (f"; did you mean {guess!r}?" if guess else f"; the first few are {layers[:3]}")
    )


def _choose(model: nn.Module, skip: list[str]) -> dict[nn.Module, list[str]]:
    """Each layer to convert, with all the names that it goes by."""
    names = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    owners = Counter(_place(p) for module in names for p in module.parameters(recurse=False))
    return {
        module: known_as
        for module, known_as in names.items()
        if dense_shape(module)
        and owners[_place(module.weight)] <= 1
        and not any(fnmatchcase(name, pattern) for name in known_as for pattern in skip)
    }


def _place(weight: Any) -> int:
    """Equal for tied weights, also where only their memory is shared."""
    return id(weight) if nn.parameter.is_lazy(weight) else weight.data_ptr() or id(weight)


def _convert(name: str, dense: Any, prune: bool) -> Sparse4to2Linear:
    try:
        return Sparse4to2Linear.from_linear(as_linear(dense), prune=prune)
    except (TypeError, ValueError, RuntimeError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(
            f"{_OP}: layer {name!r} cannot be converted, and is not in skip: {error}"
        ) from error


def _check_weight_is_unread(model: nn.Module, name: str) -> None:
    *path, attribute = name.split(".")
    for depth in range(len(path) + 1):
        ancestor: Any = type(model.get_submodule(".".join(path[:depth])))
        if attribute in _weights_read_by(ancestor):
            raise ValueError(
                f"{_OP}: layer {name!r} cannot be converted, because {ancestor.__name__} reads its "
                f"weight, which a sparse layer lacks; put '{'*.' * bool(path)}{attribute}' in skip"
            )


@functools.cache
def _weights_read_by(cls: type) -> set[str]:
    """Each x for which `.x.weight` stands in `forward`, or in a method that it may call."""
    found: set[str] = set()
    seen, pending = set(), ["forward"]
    while pending:
        seen.add(name := pending.pop())
        for base in cls.__mro__:
            method = inspect.unwrap(vars(base).get(name))  # type: ignore[arg-type]
            if not inspect.isfunction(method) or base is nn.Module:
                continue
            pending += set(method.__code__.co_names) - seen
            for first, second in itertools.pairwise(dis.get_instructions(method)):
                if first.opname == second.opname == "LOAD_ATTR" and second.argval == "weight":
                    found.add(first.argval)
    return found
