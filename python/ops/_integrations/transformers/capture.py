"""Whether a model is collecting attention weights, which some do without telling their layers."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from ..._runtime.torch_private import run_while_tracing

try:
    from transformers.utils.output_capturing import _active_collector
except ImportError:  # Releases that lack it pass output_attentions on.
    _active_collector = None


def is_capturing_weights() -> bool:
    if _active_collector is None:
        return False
    if torch.compiler.is_dynamo_compiling() and not _active_collector.compiling:
        return _in_the_caller()
    return _has_weights(_active_collector.get())


def outside_checkpoints(module: torch.nn.Module) -> contextlib.AbstractContextManager[object]:
    """A recomputed layer is not told to capture, so it would save fewer tensors than at first."""
    if torch.compiler.is_compiling() or not module.training:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


@run_while_tracing
def _in_the_caller() -> bool:
    """For layers that are compiled on their own. Dynamo cannot read a context variable."""
    return _has_weights(_active_collector.get())


def _has_weights(collected: dict[str, Any] | None) -> bool:
    return bool(collected) and any("attentions" in name for name in collected or ())
