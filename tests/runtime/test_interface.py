"""The C interface and the ops' schemas: the two sides agree, or the mismatch is loud."""

import shutil
import subprocess

import pytest
import torch

from csrc import build, interface
from torch_ascend_ops._reduce import argmax, native
from torch_ascend_ops._runtime.launch import DTYPE_CODES, kernels
from torch_ascend_ops._runtime.libraries import loaded
from torch_ascend_ops._runtime.operator import Operator
from torch_ascend_ops._runtime.registration import register

pytestmark = pytest.mark.backends("cpu", "sim")


def test_fields_are_filled_by_name(backend):
    x, y = torch.arange(4.0), torch.empty(4)
    fields = {"y": y, "x": x, "exponent": 2, "cols": 4, "rows": 1, "x_pitch": 4, "dtype": 0}
    with pytest.raises(TypeError, match=r"pows\(\) missing .* 'exponent_on_device'"):
        kernels[backend].pows(**fields)
    with pytest.raises(TypeError, match="unexpected keyword argument 'y_pitch'"):
        kernels[backend].pows(**fields, exponent_on_device=None, y_pitch=4)
    kernels[backend].pows(**fields, exponent_on_device=None)
    assert y.tolist() == [0, 1, 4, 9]


def test_fields_can_be_fixed_and_the_rest_put_in_any_order(backend):
    x, y = torch.arange(4.0), torch.empty(4)
    fixed = {"dtype": 0, "rows": 1, "cols": 4, "x_pitch": 4, "exponent_on_device": None}
    kernels[backend].pows.taking("y", "exponent", "x", **fixed, exponent=7)(y, 2, x)
    assert y.tolist() == [0, 1, 4, 9]
    kernels[backend].pows.taking(**fixed, exponent=3)(x=x, y=y)
    assert y.tolist() == [0, 1, 8, 27]
    with pytest.raises(TypeError, match=r"unknown fields \['y_pitch'\]"):
        kernels[backend].pows.taking("x", "y", "exponent", "y_pitch", **fixed)
    with pytest.raises(TypeError, match=r"missing fields \['exponent'\]"):
        kernels[backend].pows.taking("x", "y", **fixed)


def test_python_has_the_headers_constants(backend):
    constants = loaded[backend].interface["constants"]
    for dtype, code in DTYPE_CODES.items():
        assert constants["k" + str(dtype).removeprefix("torch.").capitalize()] == code
    names = "kReduceSum", "kReduceMax", "kReduceMin", "kMaxArgmaxLength"
    assert [constants[n] for n in names] == [native.SUM, native.MAX, native.MIN, argmax._MAX_LENGTH]


@pytest.mark.parametrize("field", ["int64_t more[2];", "int32_t narrow;", "int64_t a, b;"])
def test_a_field_that_the_reader_misunderstands_fails_the_build(field, tmp_path, monkeypatch):
    header = shutil.copytree(interface.API, tmp_path / "api") / "pows.h"
    header.write_text(header.read_text().replace("} PowsArgs;", f"{field}\n}} PowsArgs;"))
    monkeypatch.setattr(interface, "API", header.parent)
    command = [*build.host_compiler(), "-std=c++17", "-fsyntax-only", f"-I{tmp_path}", "-xc++", "-"]
    with pytest.raises(subprocess.CalledProcessError):
        subprocess.run(
            command, input=interface.source(), text=True, capture_output=True, check=True
        )


@pytest.mark.parametrize(
    "argument", ["*, Tensor? sinks=None", "Tensor[] sinks", "Tensor[]? a, Tensor[]? sinks"]
)
def test_a_tensor_that_would_get_no_gradient_is_refused(argument):
    with pytest.raises(TypeError, match="sinks would get no derivatives"):
        register(type("Op", (Operator,), {"schema": f"never(Tensor x, {argument}) -> Tensor"}))
    assert not hasattr(torch.ops.ascend, "never")
