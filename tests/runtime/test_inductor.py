"""Every small op under the real Inductor, with numbers that change, and caches cold and warm."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

import torch_ascend_ops as ops
from tests.softmax.oracle import assert_step, formula, make_state

ascend = torch.ops.ascend


@pytest.fixture(autouse=True)
def forget_graphs():
    torch.compiler.reset()


def ours(x, exponent, dim, keepdim, valid_cols):
    y, total, *_ = ops.softmax_flashv2(x, valid_cols=valid_cols)
    return [
        *(y, total, ops.softmax_flashv2_tile_max(x, valid_cols=valid_cols).tile_max),
        *(ops.pows(x, exponent), ascend.pows(x, 1 / exponent), ops.pows(x, x[:1, :1])),
        *(ops.reduce_sum(x, dim, keepdim), ops.reduce_mean(x, dim, keepdim)),
        *(ops.reduce_max(x, dim, keepdim), ops.reduce_min(x, dim, keepdim)),
        ops.argmax(x, dim, keepdim),
    ]


def exact(x, exponent, dim, keepdim, valid_cols):
    y, total, _, _, tile_max = formula(x, valid_cols=valid_cols)
    return [
        *(y, total, tile_max),
        *(x**exponent, x ** (1 / exponent), x ** x[:1, :1]),
        *(x.sum(dim, keepdim), x.mean(dim, keepdim), x.amax(dim, keepdim), x.amin(dim, keepdim)),
        x.argmax(dim, keepdim),
    ]


def results(function, x, *numbers):
    outputs = function(x, *numbers)
    if x.requires_grad:
        outputs += torch.autograd.grad(sum(output.square().sum() for output in outputs), x)
    return [output.double() for output in outputs]


@pytest.mark.parametrize("requires_grad", [False, True])
def test_every_number_may_change(requires_grad):
    calls = [((5, 9), 2.0, 0, False, 7), ((6, 20), 2.0, 0, False, 11), ((6, 20), 3.0, -1, True, 4)]
    for _ in range(2):  # The second round finds the first one's code on disk.
        torch.compiler.reset()
        counters.clear()
        compiled = torch.compile(ours, fullgraph=True, dynamic=True)
        for shape, *numbers in calls:
            x = (torch.rand(shape) + 0.5).requires_grad_(requires_grad)
            wide = x.detach().double().requires_grad_(requires_grad)
            actual, expected = results(compiled, x, *numbers), results(exact, wide, *numbers)
            torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)
    assert counters["stats"]["unique_graphs"] == 2  # Sizes and valid_cols stay symbolic.
    assert (
        counters["aot_autograd"]["autograd_cache_hit"] or counters["inductor"]["fxgraph_cache_hit"]
    )


def attention(function):
    return lambda x, e: function(x[None], x[None], x[None], scale=1 / e**0.5)[0] * e


# The float also enters tensor arithmetic, in the function or in the op's backward.
FLOAT_USES = {
    "in the backward": (lambda x, e: ops.pows(x, e), lambda x, e: x**e),
    "as a Scalar": (lambda x, e: ascend.pows(x, e + 1) * e, lambda x, e: x ** (e + 1) * e),
    "as a float": (attention(ops.flash_attention), attention(F.scaled_dot_product_attention)),
}


@pytest.mark.parametrize("use", FLOAT_USES)
def test_a_float_is_not_baked_into_a_cached_graph(use):
    function, expected = FLOAT_USES[use]
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    x = (torch.rand(5, 9) + 0.5).requires_grad_(use == "in the backward")
    for number in (1.0, 2.0, 3.0):
        torch.testing.assert_close(compiled(x, number), expected(x, number))


def test_the_sparse_ops():
    def through_the_format(x, weight, scale):
        packed, index = ops.sparse4to2_pack(weight)
        product = ops.sparse4to2_quant_matmul(
            x, packed, index, scale[:1], scale, out_dtype=scale.dtype
        )
        return product, ops.sparse4to2_unpack(packed, index, *weight.shape)

    compiled = torch.compile(through_the_format, fullgraph=True, dynamic=True)
    for m, n, k in [(3, 5, 8), (7, 40, 200)]:
        x, weight = (torch.randint(-9, 9, (rows, k), dtype=torch.int8) for rows in (m, n))
        weight = ops.sparse4to2_prune(weight)
        expected = x.float() @ weight.float().T, weight
        torch.testing.assert_close(compiled(x, weight, torch.ones(n)), expected, rtol=0, atol=0)


class InPlace(torch.nn.Module):
    def forward(self, x, total, top):
        return ops.softmax_flashv2_(x, sum=total, max=top)


def assert_steps_in_place(function, shape):
    before = torch.randn(shape), *make_state(shape[:1], "plain", torch.float32, "cpu")
    tensors = [tensor.clone() for tensor in before]
    assert_step((*tensors, function(*tensors)), *before)


def test_in_place():
    compiled = torch.compile(InPlace(), fullgraph=True, dynamic=True)
    for shape in [(4, 9), (7, 30)]:
        assert_steps_in_place(compiled, shape)


def test_in_place_ahead_of_time(tmp_path):
    inputs = torch.randn(4, 9), torch.rand(4, 1), torch.randn(4, 1)
    program = torch.export.export(InPlace(), inputs)
    path = torch._inductor.aoti_compile_and_package(
        program, package_path=str(tmp_path / "step.pt2")
    )
    assert_steps_in_place(torch._inductor.aoti_load_package(path), (4, 9))
