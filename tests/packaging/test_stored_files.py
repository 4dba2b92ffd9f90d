"""What users stored with version 0.1 opens whole. stored/make.py wrote these files with it."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import torch_ascend_ops as ops
from tests.softmax.oracle import assert_step, formula

STORED = Path(__file__).with_name("stored")
INPUTS = torch.load(STORED / "inputs.pt")
X = INPUTS["x"]


def assert_is_the_layers_output(actual):
    # Both operands are rounded to 1/254 of their row's largest value.
    bound = X.abs().amax(1, keepdim=True) * INPUTS["weight"].abs().amax(1) * 4 / 127
    assert ((actual - F.linear(X, INPUTS["weight"], INPUTS["bias"])).abs() <= bound).all()


def test_a_state_dict():
    layer = ops.Sparse4to2Linear(8, 5)
    layer.load_state_dict(torch.load(STORED / "state_dict.pt"))
    assert_is_the_layers_output(layer(X))


@pytest.mark.parametrize("weights_only", [False, True])
def test_pickled_objects(weights_only):
    classes = [ops.Sparse4to2Linear, ops.SoftmaxStep, ops.SoftmaxStepWithTileMax]
    with torch.serialization.safe_globals(classes):
        layer, *steps = objects = torch.load(STORED / "objects.pt", weights_only=weights_only)
    assert [type(each) for each in objects] == classes
    assert_is_the_layers_output(layer(X))
    for step in steps:
        assert_step(step, X)


def test_pickled_functions_and_classes():
    for name, stored in torch.load(STORED / "names.pt", weights_only=False).items():
        assert stored.func is getattr(ops, name)


def test_the_schemas_are_unchanged():
    now = {str(schema) for schema in torch._C._jit_get_all_schemas()}
    assert set((STORED / "schemas.txt").read_text().splitlines()) <= now


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 wrote it")
def test_an_exported_program():
    step, *results, from_layer = torch.export.load(STORED / "program.pt2").module()(X)
    assert isinstance(step, ops.SoftmaxStep)
    torch.testing.assert_close(
        tuple(step), tuple(formula(X, valid_cols=7)[:4]), check_dtype=False, rtol=1e-5, atol=1e-6
    )
    heads = X.view(1, 2, 3, 8)
    expected = [
        X.amax(1, keepdim=True),
        formula(X, X[:, :1].abs(), X[:, 1:2])[1].float(),
        X.argmax(1),
        [X.sum(0), X.mean(), X.amax(1), X.amin()],
        [X**3, X**2],
        F.scaled_dot_product_attention(heads, heads, heads, is_causal=True),
    ]
    torch.testing.assert_close(results, expected)
    assert_is_the_layers_output(from_layer)
