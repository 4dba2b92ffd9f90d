"""Public functions and classes go by their public names, wherever their files are."""

import inspect
import io
import pickle
import typing
from importlib import metadata

import pytest
import torch

import torch_ascend_ops as ops

EXPORTS = [
    (module, getattr(module, name))
    for module in (ops, ops.flash_attn, ops.jit, ops.sim)
    for name in module.__all__
    if callable(getattr(module, name))
]


def test_no_pickle_names_a_private_module():
    for module, value in EXPORTS:
        assert value.__module__.startswith(module.__name__)
        assert b"._" not in pickle.dumps(value, protocol=0)
        assert pickle.loads(pickle.dumps(value)) is value


def test_annotations_resolve_and_functions_show_their_source():
    for _, value in EXPORTS:
        typing.get_type_hints(value)
        if inspect.isfunction(value):
            assert f"def {value.__name__}(" in inspect.getsource(value)


def test_new_objects_load_as_weights_only_once_their_class_is_allowed():
    file = io.BytesIO()
    torch.save(ops.Sparse4to2Linear(8, 5), file)
    with pytest.raises(pickle.UnpicklingError, match=r"torch_ascend_ops\.Sparse4to2Linear"):
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    with torch.serialization.safe_globals([ops.Sparse4to2Linear]):
        assert torch.load(io.BytesIO(file.getvalue()), weights_only=True).out_features == 5


def test_the_version_is_the_installed_one():
    assert ops.__version__ == metadata.version("torch-ascend-ops")
