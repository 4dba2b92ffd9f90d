"""Converts a whole model's linear layers to Sparse4to2Linear."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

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
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"{_OP}: model must be an nn.Module, got {type(model).__name__}")
    if dense_shape(model):
        raise TypeError(f"{_OP}: model is itself a layer; use Sparse4to2Linear.from_linear")
    chosen = _choose(model, [skip] if isinstance(skip, str) else list(skip))
    for name in itertools.chain(*chosen.values()):
        _check_weight_is_unread(model, name)
    converted = {dense: _convert(names[0], dense, prune) for dense, names in chosen.items()}
    for dense, names in chosen.items():
        for name in names:
            model.set_submodule(name, converted[dense])
    if converted and isinstance(model, _imported("transformers.modeling_utils", "PreTrainedModel")):
        from .quantizer import record_layers

        record_layers(model)
    return model


def register_transformers_quantization() -> None:
    """Lets `from_pretrained` load a model that was saved after `sparse4to2_convert`."""
    from . import quantizer  # noqa: F401  (importing it registers it)


def dense_shape(module: nn.Module) -> tuple[int, int] | None:
    """`(in_features, out_features)` if it is a layer of a kind that is converted."""
    if isinstance(module, nn.Linear):
        return module.in_features, module.out_features
    return tuple(module.weight.shape) if _is_conv1d(module) else None  # type: ignore[arg-type, return-value]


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
        return Sparse4to2Linear.from_linear(
            _as_linear(dense) if _is_conv1d(dense) else dense, prune=prune
        )
    except (TypeError, ValueError, RuntimeError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(
            f"{_OP}: layer {name!r} cannot be converted, and is not in skip: {error}"
        ) from error


def _as_linear(conv: Any) -> nn.Linear:
    if type(conv).forward is not _imported("transformers.pytorch_utils", "Conv1D").forward:
        raise TypeError(f"{type(conv)} has a forward of its own")
    linear = nn.Linear(conv.nx, conv.nf, device="meta")
    linear.weight, linear.bias = nn.Parameter(conv.weight.detach().T), conv.bias
    return linear.train(conv.training)


def _is_conv1d(module: nn.Module) -> bool:
    return isinstance(module, _imported("transformers.pytorch_utils", "Conv1D"))


def _imported(module: str, name: str) -> Any:
    """A class for isinstance. If its module is not imported yet, nothing is an instance."""
    return getattr(sys.modules.get(module), name, ())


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
