"""A linear layer for inference, on the 2:4 sparse int8 matmul."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._runtime.checks import check_dtype, compute_dtype
from .checkpoint import wrap_transformers
from .format import MAX_K, check_two_of_four, pack, quantise_rows, stored_shapes
from .functions import sparse4to2_prune

_NAME = "Sparse4to2Linear"
_FIXED_DTYPE = {
    "packed": torch.int8,
    "index": torch.uint8,
    "weight_scale": torch.float32,
    "weight_shape": torch.int64,
}


class Sparse4to2Linear(nn.Module):
    """Stands in for calls to an `nn.Linear` at inference, with a 2:4 sparse int8 weight.

    The weight has a scale for each output channel. Each call rounds its input to int8 with a scale
    for each token, and returns the input's dtype, or autocast's. There are no gradients.

    Get one from `from_linear`, or construct one, which holds zeros, and load a state_dict into it.
    """

    packed: Tensor
    index: Tensor
    weight_scale: Tensor
    weight_shape: Tensor
    bias: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
    ) -> None:
        super().__init__()
        in_features, out_features = operator.index(in_features), operator.index(out_features)
        if not 1 <= in_features <= MAX_K:
            raise ValueError(f"{_NAME}: in_features must be from 1 to {MAX_K}, got {in_features}")
        if out_features < 0:
            raise ValueError(f"{_NAME}: out_features must not be negative, got {out_features}")
        self.in_features = in_features
        self.out_features = out_features
        packed_shape, index_shape = stored_shapes(out_features, in_features)
        buffers = {
            "packed": torch.zeros(packed_shape, dtype=torch.int8, device=device),
            "index": torch.zeros(index_shape, dtype=torch.uint8, device=device),
            "weight_scale": torch.ones(out_features, dtype=torch.float32, device=device),
            # The packed bytes give the sizes only to the block.
            "weight_shape": torch.tensor([out_features, in_features], device=device),
            "bias": torch.zeros(out_features, dtype=torch.float32, device=device) if bias else None,
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)
        wrap_transformers()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        wrap_transformers()

    @classmethod
    def from_linear(cls, linear: nn.Linear, *, prune: bool = False) -> "Sparse4to2Linear":
        """Quantises a layer whose weight is 2:4 sparse already, or with `prune=True` any layer.

        Pruning without retraining costs a model much of its accuracy: measure it.
        """
        op = f"{_NAME}.from_linear"
        # A subclass with its own forward, such as an adapter, computes something else.
        if not isinstance(linear, nn.Linear) or type(linear).forward is not nn.Linear.forward:
            raise TypeError(f"{op}: linear must be a plain nn.Linear, got {type(linear)}")
        _run_weight_hooks(linear)
        weight = linear.weight.detach()
        out_features, in_features = weight.shape
        layer = cls(in_features, out_features, linear.bias is not None, weight.device)
        if not weight.isfinite().all():
            raise ValueError(f"{op}: linear.weight must be finite, got NaN or infinity")
        if prune:
            weight = sparse4to2_prune(weight)
        else:
            check_two_of_four(op, "linear.weight", weight, "prune=True drops the smaller ones")
        quantised, scale = quantise_rows(weight.to(compute_dtype(weight.dtype)))
        layer.packed, layer.index = pack(quantised)
        layer.weight_scale = scale.squeeze(-1).float()
        if layer.bias is not None:
            layer.bias.copy_(linear.bias.detach())
        return layer.train(linear.training)

    def forward(self, input: Tensor) -> Tensor:
        if not (shape := input.shape) or shape[-1] != self.in_features:
            raise ValueError(f"{_NAME}: input must be [..., {self.in_features}], got {list(shape)}")
        device = "cpu" if input.is_cpu else input.device.type
        autocast = device != "meta" and torch.is_autocast_enabled(device)
        return torch.ops.ascend._sparse4to2_linear.default(
            input,
            self._tensor("packed"),
            self._tensor("index"),
            self._tensor("weight_scale"),
            self._tensor("bias"),
            torch.get_autocast_dtype(device) if autocast else None,
        )

    def _tensor(self, name: str) -> Tensor | None:
        """`getattr`, which for buffers would take a twentieth of a small layer's time."""
        return self._buffers[name] if name in self._buffers else getattr(self, name)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Sparse4to2Linear":
        """`.half()` and its kin change the dtype of the bias alone, and no layout changes."""

        def convert(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            if result.dtype != tensor.dtype and any(
                tensor is getattr(self, name) for name in _FIXED_DTYPE
            ):
                result = tensor.to(result.device)
            return result.contiguous()

        return super()._apply(convert, recurse)

    def _load_from_state_dict(
        self, state_dict: Mapping[str, Any], prefix: str, *rest: Any, **options: Any
    ) -> None:
        """Refuses a weight of other sizes or types before any of it is copied."""
        check_state(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest, **options)
        self.packed, self.index = self.packed.contiguous(), self.index.contiguous()  # If assigned.


def check_state(layer: Sparse4to2Linear, state: Mapping[str, Any], prefix: str) -> None:
    shape = state.get(f"{prefix}weight_shape")
    expected = [layer.out_features, layer.in_features]
    if shape is not None and not shape.is_meta and shape.tolist() != expected:
        raise RuntimeError(
            f"{_NAME}: {prefix}weight_shape must be this layer's {expected}, got {shape.tolist()}"
        )
    for name, dtype in _FIXED_DTYPE.items():
        if (saved := state.get(prefix + name)) is not None:
            check_dtype(_NAME, prefix + name, saved, (dtype,))


def _run_weight_hooks(linear: nn.Linear) -> None:
    """Pruning and the old weight_norm keep a plain attribute, stale until the next call."""
    if "weight" in vars(linear) or isinstance(vars(linear).get("bias"), Tensor):
        with torch.no_grad():
            linear(next(linear.parameters(), linear.weight).new_zeros(1, linear.in_features))
