"""Derivatives, vmap, compile and export of the reductions; the last two with argmax and pows."""

import pytest
import torch

from tests.support.axis_cases import FLOATS, NAN, PEERS, assert_same, name
from torch_ascend_ops import argmax, pows, reduce_max, reduce_mean, reduce_min, reduce_sum

each_op = pytest.mark.parametrize("op", PEERS, ids=lambda op: op.__name__)


@pytest.mark.backends("reference")
@each_op
@pytest.mark.parametrize(("dim", "keepdim"), [(None, False), (1, True), ((0, -1), False)])
def test_gradcheck(device, op, dim, keepdim):
    x = torch.randn(2, 3, 2, dtype=torch.float64, device=device, requires_grad=True)

    def function(x):
        return op(x, dim, keepdim).square()

    assert torch.autograd.gradcheck(function, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, x, check_fwd_over_rev=True)


@each_op
@pytest.mark.parametrize("dtype", FLOATS, ids=name)
def test_derivatives_with_ties_and_nan(device, op, dtype):
    x = torch.randint(0, 3, (5, 4, 6)).to(dtype)
    x[1, 2, 3] = NAN
    grad, tangent = torch.randn(4).to(dtype), torch.randn_like(x)

    def derivatives(function, x, grad, tangent):
        _, pull = torch.func.vjp(lambda t: function(t, (0, 2)), x)
        return pull(grad)[0], torch.func.jvp(lambda t: function(t, (0, 2)), (x,), (tangent,))[1]

    actual = derivatives(op, x.to(device), grad.to(device), tangent.to(device))
    expected = derivatives(PEERS[op], x.double(), grad.double(), tangent.double())
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours.cpu(), theirs.to(dtype), equal_nan=True)


def test_more_ties_than_float16_can_count(device):
    x = torch.ones(2**17, dtype=torch.float16, device=device, requires_grad=True)
    reduce_max(x).backward(x.new_tensor(2**10))
    assert_same(x.grad, torch.full((2**17,), 2**-7, dtype=torch.float16))


@each_op
def test_hessian(device, op):
    x = torch.randn(3, 4)
    actual = torch.func.hessian(lambda t: op(t.sin(), 1).square().sum())(x.to(device))
    expected = torch.func.hessian(lambda t: PEERS[op](t.sin(), 1).square().sum())(x)
    torch.testing.assert_close(actual.cpu(), expected)


@each_op
@pytest.mark.parametrize(("dim", "keepdim"), [((), False), ((), True), (0, True), (-1, False)])
def test_vmap(device, op, dim, keepdim):
    for x in (torch.randn(4, 5, 6), torch.randn(5)):
        result = torch.vmap(lambda t: op(t, dim, keepdim), in_dims=-1)(x.to(device))
        expected = torch.stack([PEERS[op](t, dim, keepdim) for t in x.unbind(-1)])
        torch.testing.assert_close(result.cpu(), expected)


@each_op
def test_opcheck(device, op):
    x = torch.randn(4, 5, 6, device=device).permute(2, 0, 1).requires_grad_()
    torch.library.opcheck(getattr(torch.ops.ascend, op.__name__).default, (x, [1], True))


class Statistics(torch.nn.Module):
    def forward(self, x, exponent):
        x = x.transpose(0, 1)
        spread = reduce_max(x, 0) - reduce_min(x, 0)
        norm = pows(reduce_sum(pows(x, 2), 0), exponent)
        return spread * norm + reduce_mean(x), argmax(x, 0)


def statistics_in_torch(x, exponent):
    spread = x.amax(1) - x.amin(1)
    return spread * x.square().sum(1).pow(exponent) + x.mean(), x.argmax(1)


def test_compile_with_dynamic_shapes(device):
    compiled = torch.compile(Statistics(), fullgraph=True, dynamic=True)
    for shape, stance in [((5, 7), "default"), ((9, 33), "fail_on_recompile")]:
        inputs = torch.randn(shape, device=device), torch.tensor(0.3, device=device)
        inputs = [tensor.requires_grad_() for tensor in inputs]
        with torch.compiler.set_stance(stance):
            actual, expected = compiled(*inputs), statistics_in_torch(*inputs)
        torch.testing.assert_close(actual, expected)
        grads = [torch.autograd.grad(result[0].sum(), inputs) for result in (actual, expected)]
        torch.testing.assert_close(*grads)


def test_export(device):
    exponent = torch.tensor(0.3, device=device)
    shapes = ({0: torch.export.Dim("rows"), 1: torch.export.Dim("cols")}, None)
    example = (torch.randn(5, 7, device=device), exponent)
    program = torch.export.export(Statistics(), example, dynamic_shapes=shapes)
    assert torch.ops.ascend.reduce_max.default in [node.target for node in program.graph.nodes]
    x = torch.randn(9, 33, device=device)
    torch.testing.assert_close(program.module()(x, exponent), statistics_in_torch(x, exponent))
