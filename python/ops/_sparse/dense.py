"""The dense layers that a sparse one can stand in for: nn.Linear and transformers' Conv1D."""

from __future__ import annotations

import sys
from typing import Any

from torch import nn


def imported(module: str, name: str) -> Any:
    """A class for isinstance. If its module is not imported yet, nothing is an instance."""
    return getattr(sys.modules.get(module), name, ())


def dense_shape(module: Any) -> tuple[int, int] | None:
    """`(in_features, out_features)` if it is such a layer."""
    if isinstance(module, nn.Linear):
        return module.in_features, module.out_features
    return tuple(module.weight.shape) if isinstance(module, _conv1d()) else None


def as_linear(layer: Any) -> nn.Linear:
    if isinstance(layer, nn.Linear):
        return layer
    if type(layer).forward is not _conv1d().forward:
        raise TypeError(f"{type(layer)} has a forward of its own")
    linear = nn.Linear(layer.nx, layer.nf, device="meta")
    linear.weight, linear.bias = nn.Parameter(layer.weight.detach().T), layer.bias
    return linear.train(layer.training)


def _conv1d() -> Any:
    return imported("transformers.pytorch_utils", "Conv1D")
