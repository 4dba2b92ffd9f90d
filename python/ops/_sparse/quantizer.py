"""Builds a checkpoint's sparse layers inside transformers' from_pretrained.

Importing this module needs transformers, and registers the method with it. Pickles of a loaded
model name its two classes.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
import transformers.modeling_utils  # noqa: F401  (what wrap_transformers wraps)
from safetensors import safe_open
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .checkpoint import FORMAT_VERSION, METHOD, UNREGISTERED, damaged, tripwire, wrap_transformers
from .dense import dense_shape
from .linear import Sparse4to2Linear, check_state

wrap_transformers()


@register_quantization_config(METHOD)
class Sparse4to2Config(QuantizationConfigMixin):
    """`quantization_config` in config.json."""

    def __init__(self, layers: Any = None, format_version: Any = None, **_: Any) -> None:
        if format_version != FORMAT_VERSION:
            raise ValueError(
                f"this {METHOD} checkpoint has format_version {format_version!r}, but this "
                f"release of torch-ascend-ops reads {FORMAT_VERSION}"
            )
        if not isinstance(layers, list) or not all(isinstance(name, str) for name in layers):
            raise damaged(f"its quantization_config must list layers by name, got {layers!r}")
        self.quant_method, self.format_version, self.layers = METHOD, format_version, layers


@register_quantizer(METHOD)
class Sparse4to2Quantizer(HfQuantizer):
    requires_calibration = True  # It loads converted checkpoints, and converts nothing itself.
    is_trainable = False
    is_compileable = True

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def update_attn_implementation(self, config: Any) -> Any:
        """The hook that sees the configuration before the weights' file is looked for."""
        if getattr(config, "transformers_weights", None) == UNREGISTERED:
            del config.transformers_weights
        return config

    update_tp_plan = update_attn_implementation  # That hook in earlier releases of transformers.

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Sequence[str] | None = None, **kwargs: Any
    ) -> None:
        listed = self.quantization_config.layers
        _check_listing(listed, checkpoint_files or ())
        ignored = model._keys_to_ignore_on_load_unexpected
        kind = set if isinstance(ignored, set) else list  # It differs between releases.
        model._keys_to_ignore_on_load_unexpected = kind(
            [*(ignored or ()), *map(re.escape, tripwire(listed))]
        )
        modules = dict(model.named_modules(remove_duplicate=False))
        for name in filter(None, (_name_in(model, modules, name) for name in listed)):
            if (shape := dense_shape(modules[name])) is None:
                raise damaged(f"{name} is no linear layer of {type(model).__name__}")
            layer = Sparse4to2Linear(*shape, modules[name].bias is not None, device="meta")
            layer.weight = torch.empty(0, device="meta")  # Models' _init_weights reach for it.
            layer.weight._is_hf_initialized = True  # type: ignore[attr-defined]
            model.set_submodule(name, layer)
            _untie(model, name)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        for name, layer in model.named_modules():
            if isinstance(layer, Sparse4to2Linear):
                del layer.weight
                _check_loaded(name, layer)
        return model


def _untie(model: Any, name: str) -> None:
    """A sparse layer shares nothing, even in the place of a head that the configuration ties."""
    model.all_tied_weights_keys = {
        target: source
        for target, source in model.all_tied_weights_keys.items()
        if name not in (target.rpartition(".")[0], source.rpartition(".")[0])
    }


def _name_in(model: Any, modules: dict[str, Any], name: str) -> str | None:
    """A checkpoint also loads under another head, or none. Then a layer may have no place."""
    prefix = f"{model.base_model_prefix}."
    for candidate in (name, name.removeprefix(prefix), prefix + name):
        if candidate in modules:
            return candidate
    if type(model).__name__ in (model.config.architectures or ()):
        raise damaged(f"{type(model).__name__} has no layer {name}")
    return None


def _check_listing(listed: list[str], files: Sequence[str]) -> None:
    """A stored layer that the configuration omits would become a random dense one."""
    stored = 0
    for file in filter(lambda file: str(file).endswith(".safetensors"), files):
        with safe_open(file, "pt") as tensors:
            stored += sum(key.endswith(".weight_shape") for key in tensors.keys())  # noqa: SIM118
    if stored > len(set(listed)):
        raise damaged(f"it holds {stored} layers, but its configuration lists {len(set(listed))}")


def _check_loaded(name: str, layer: Sparse4to2Linear) -> None:
    """transformers sets buffers one by one, with none of load_state_dict's checks."""
    for key, buffer in layer.named_buffers():
        if not getattr(buffer, "_is_hf_initialized", False):
            raise damaged(f"{name}.{key} is missing, or has the wrong shape")
    try:
        check_state(layer, layer.state_dict(prefix=f"{name}."), f"{name}.")
    except (TypeError, RuntimeError) as error:
        raise damaged(str(error)) from error
    if not (layer.weight_scale.isfinite() & (layer.weight_scale > 0)).all():
        raise damaged(f"{name}.weight_scale must be positive and finite")
