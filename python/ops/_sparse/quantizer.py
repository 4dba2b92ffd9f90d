"""Takes a converted model through transformers' save_pretrained and from_pretrained.

Importing this module needs transformers, and registers the method with it.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from safetensors import safe_open
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .convert import dense_shape
from .linear import Sparse4to2Linear, check_state

_METHOD = "sparse4to2"
_FORMAT_VERSION = 1


@register_quantization_config(_METHOD)
class Sparse4to2Config(QuantizationConfigMixin):
    """`quantization_config` in config.json."""

    def __init__(self, layers: Any = None, format_version: Any = None, **_: Any) -> None:
        if format_version != _FORMAT_VERSION:
            raise ValueError(
                f"this {_METHOD} checkpoint has format_version {format_version!r}, but this "
                f"release of torch-ascend-ops reads {_FORMAT_VERSION}"
            )
        if not isinstance(layers, list) or not all(isinstance(name, str) for name in layers):
            raise _damaged(f"its quantization_config must list layers by name, got {layers!r}")
        self.quant_method, self.format_version, self.layers = _METHOD, format_version, layers


@register_quantizer(_METHOD)
class Sparse4to2Quantizer(HfQuantizer):
    requires_calibration = True  # It loads converted checkpoints, and converts nothing itself.
    is_trainable = False
    is_compileable = True

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        return model.state_dict() | dict.fromkeys(
            _tripwire(_sparse_layers(model)), torch.zeros(1)
        ), {}

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Sequence[str] | None = None, **kwargs: Any
    ) -> None:
        listed = self.quantization_config.layers
        _check_listing(listed, checkpoint_files or ())
        ignored = {
            *(model._keys_to_ignore_on_load_unexpected or ()),
            *map(re.escape, _tripwire(listed)),
        }
        model._keys_to_ignore_on_load_unexpected = ignored
        modules = dict(model.named_modules(remove_duplicate=False))
        for name in filter(None, (_name_in(model, modules, name) for name in listed)):
            if (shape := dense_shape(modules[name])) is None:
                raise _damaged(f"{name} is no linear layer of {type(model).__name__}")
            layer = Sparse4to2Linear(*shape, modules[name].bias is not None, device="meta")
            layer.weight = torch.empty(0, device="meta")  # Models' _init_weights reach for it.
            layer.weight._is_hf_initialized = True  # type: ignore[attr-defined]
            model.set_submodule(name, layer)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        for name in _sparse_layers(model):
            layer = model.get_submodule(name)
            del layer.weight
            _check_loaded(name, layer)
        record_layers(model)
        return model


def record_layers(model: Any) -> None:
    """Makes save_pretrained write down which of the model's layers are sparse."""
    config = Sparse4to2Config(_sparse_layers(model), _FORMAT_VERSION)
    model.config.quantization_config = config.to_dict()
    model.hf_quantizer = Sparse4to2Quantizer(config)


def _tripwire(layers: list[str]) -> list[str]:
    """The key of one layer's dense weight, under which a checkpoint holds a single element.

    Without our registration, transformers would give the layers random weights and only warn. A
    weight of the wrong shape makes it raise. The layer is from the middle, so that it is no head's.
    """
    return [f"{name}.weight" for name in layers[len(layers) // 2 :][:1]]


def _sparse_layers(model: Any) -> list[str]:
    modules = model.named_modules(remove_duplicate=False)
    return [name for name, module in modules if isinstance(module, Sparse4to2Linear)]


def _name_in(model: Any, modules: dict[str, Any], name: str) -> str | None:
    """A checkpoint also loads under another head, or none. Then a layer may have no place."""
    prefix = f"{model.base_model_prefix}."
    for candidate in (name, name.removeprefix(prefix), prefix + name):
        if candidate in modules:
            return candidate
    if type(model).__name__ in (model.config.architectures or ()):
        raise _damaged(f"{type(model).__name__} has no layer {name}")
    return None


def _check_listing(listed: list[str], files: Sequence[str]) -> None:
    """A stored layer that the configuration omits would become a random dense one."""
    stored = 0
    for file in filter(lambda file: str(file).endswith(".safetensors"), files):
        with safe_open(file, "pt") as tensors:
            stored += sum(key.endswith(".weight_shape") for key in tensors.keys())  # noqa: SIM118
    if stored > len(set(listed)):
        raise _damaged(f"it holds {stored} layers, but its configuration lists {len(set(listed))}")


def _check_loaded(name: str, layer: Sparse4to2Linear) -> None:
    """transformers sets buffers one by one, with none of load_state_dict's checks."""
    for key, buffer in layer.named_buffers():
        if not getattr(buffer, "_is_hf_initialized", False):
            raise _damaged(f"{name}.{key} is missing, or has the wrong shape")
    try:
        check_state(layer, layer.state_dict(prefix=f"{name}."), f"{name}.")
    except (TypeError, RuntimeError) as error:
        raise _damaged(str(error)) from error
    if not (layer.weight_scale.isfinite() & (layer.weight_scale > 0)).all():
        raise _damaged(f"{name}.weight_scale must be positive and finite")


def _damaged(reason: str) -> ValueError:
    return ValueError(f"this {_METHOD} checkpoint is damaged: {reason}")
