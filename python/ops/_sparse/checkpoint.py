"""Makes transformers' checkpoints say which of their layers are sparse.

A layer does not know the models that hold it, and layers come and go, so only the save itself can
list them. transformers has no hook there for a model that it did not load as quantized. Three of
its public methods are therefore wrapped, once a sparse layer exists. Other models pass through.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook

from .dense import imported

METHOD = "sparse4to2"
FORMAT_VERSION = 1

# Unregistered, transformers skips the method and makes random layers. So config.json gives this as
# the name of the weights' file, and transformers raises with it. Our quantizer takes it away.
UNREGISTERED = (
    "this model has 2:4 sparse layers; call torch_ascend_ops.register_transformers_quantization() "
    "before loading it"
)

_Method = Callable[..., Any]


def wrap_transformers() -> None:
    """Now if transformers' models are imported, and else as the first of them is built."""
    if model_class := imported("transformers.modeling_utils", "PreTrainedModel"):
        _wrap(model_class)
    else:
        _wrap_later()


def sparse_layers(keys: Iterable[str]) -> list[str]:
    """The sparse layers among the keys of a state_dict."""
    known = dict.fromkeys(keys)
    names = (key.removesuffix(".packed") for key in known if key.endswith(".packed"))
    return [name for name in names if f"{name}.weight_shape" in known]


def tripwire(layers: list[str]) -> list[str]:
    """The key of one layer's dense weight, under which a checkpoint holds a single element.

    Its shape stops an unregistered load that brings a configuration of its own. The layer is from
    the middle, so that it is no head's.
    """
    return [f"{name}.weight" for name in layers[len(layers) // 2 :][:1]]


def damaged(reason: str) -> ValueError:
    return ValueError(f"this {METHOD} checkpoint is damaged: {reason}")


@functools.cache
def _wrap_later() -> None:
    def on_new_submodule(*_: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            wrap_transformers()

    register_module_module_registration_hook(on_new_submodule)


@functools.cache
def _wrap(model_class: Any) -> None:
    config_class = imported("transformers.configuration_utils", "PretrainedConfig")
    config_class.to_json_file = _refusing_unregistered_loads(config_class.to_json_file)
    model_class.save_pretrained = _listing_layers(model_class.save_pretrained, model_class)
    model_class.from_pretrained = classmethod(
        _refusing_unlisted_layers(model_class.from_pretrained.__func__)
    )


def _listing_layers(save_pretrained: _Method, model_class: Any) -> _Method:
    @functools.wraps(save_pretrained)
    def save(
        model: Any,
        save_directory: Any,
        is_main_process: bool = True,
        state_dict: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if state_dict is None and sparse_layers(key for key, _ in model.named_buffers()):
            state_dict = model.state_dict()
        layers = sparse_layers(state_dict or ())
        with contextlib.ExitStack() as changes:
            # What a load left on the model and its parts may be out of date.
            for part in model.modules():
                if isinstance(part, model_class) and _method_of(part.config) == METHOD:
                    changes.enter_context(_attribute(part.config, "quantization_config", None))
            if _method_of(getattr(model, "hf_quantizer", None)) == METHOD:
                changes.enter_context(_attribute(model, "hf_quantizer", None))
            if layers:
                if other := _method_of(model.config):
                    raise ValueError(
                        f"a checkpoint has one quantization method, but this model has both "
                        f"{METHOD} layers and {other}"
                    )
                listing = dict(quant_method=METHOD, format_version=FORMAT_VERSION, layers=layers)
                changes.enter_context(_attribute(model.config, "quantization_config", listing))
                state_dict = {**state_dict, **dict.fromkeys(tripwire(layers), torch.zeros(1))}
            return save_pretrained(
                model, save_directory, is_main_process, state_dict, *args, **kwargs
            )

    return save


def _refusing_unregistered_loads(to_json_file: _Method) -> _Method:
    @functools.wraps(to_json_file)
    def write(config: Any, *args: Any, **kwargs: Any) -> Any:
        if _method_of(config) != METHOD:
            return to_json_file(config, *args, **kwargs)
        with _attribute(config, "transformers_weights", UNREGISTERED):
            return to_json_file(config, *args, **kwargs)

    return write


def _refusing_unlisted_layers(from_pretrained: _Method) -> _Method:
    @functools.wraps(from_pretrained)
    def load(cls: Any, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        model, report = from_pretrained(cls, *args, output_loading_info=True, **kwargs)
        unloaded = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
        for name in sparse_layers(sorted(report["unexpected_keys"])):
            # One of the two names may have the base model's prefix.
            weight = f".{name}.weight"
            if any(weight.endswith(f".{key}") or key.endswith(weight) for key in unloaded):
                raise damaged(
                    f"it holds the sparse layer {name}, which its configuration does not list; "
                    "save_pretrained writes the two together"
                )
        return (model, report) if output_loading_info else model

    return load


def _method_of(owner: Any) -> str | None:
    """The quantization method of a model's configuration, or of its quantizer."""
    settings = getattr(owner, "quantization_config", None)
    if isinstance(settings, dict):
        return settings.get("quant_method")
    return getattr(settings, "quant_method", None)


@contextlib.contextmanager
def _attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute inside a `with`. None removes it."""
    attributes = vars(owner)
    before = {name: attributes.pop(name)} if name in attributes else {}
    if value is not None:
        attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(before)
