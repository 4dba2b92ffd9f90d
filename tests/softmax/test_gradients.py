"""Derivatives of the softmax step, against autograd through the float64 formula."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from .oracle import (
    DTYPES,
    EPS,
    FORMS,
    INF,
    assert_within,
    formula,
    from_nz,
    make_state,
    to_nz,
)

pytestmark = pytest.mark.kernels

step = torch.ops.ascend.softmax_flashv2
step_with_tile_max = torch.ops.ascend.softmax_flashv2_tile_max


def check_gradients(x, state, layout="nd", valid_cols=None, used=range(5)):
    """Takes x as ND in either case. `used` lists the outputs that get a gradient."""
    inputs = [t.detach().requires_grad_() for t in (x, *state) if t is not None]
    tile = to_nz(inputs[0]) if layout == "nz" else inputs[0]
    y, *statistics = step_with_tile_max(tile, *inputs[1:], layout=layout, valid_cols=valid_cols)
    outputs = [from_nz(y) if layout == "nz" else y, *statistics]
    weights = [torch.randn(o.shape).to(o) for o in outputs]

    exact = [t.detach().cpu().double().requires_grad_() for t in inputs]
    wanted = formula(*exact, valid_cols=valid_cols)
    # Nothing may leak in from the padding or from masked rows.
    weights[0][..., x.shape[-1] if valid_cols is None else valid_cols :] = math.nan
    for weight in weights:
        weight[(wanted[2] == -INF)[..., 0]] = math.nan

    actual = torch.autograd.grad([outputs[i] for i in used], inputs, [weights[i] for i in used])
    loss = sum((wanted[i] * weights[i].cpu().double().nan_to_num(0)).sum() for i in used)
    expected = torch.autograd.grad(loss + 0 * exact[0].sum(), exact, materialize_grads=True)
    # The gradient of the maximum sums terms of the size of the row's sum times the weights.
    slack = (
        8
        * EPS
        * (1 + wanted[1].detach())
        * max(w.nan_to_num(0).abs().max().item() for w in weights)
    )
    for name, a, e in zip(("grad_x", "grad_in_sum", "grad_in_max"), actual, expected, strict=False):
        assert_within(a, e, slack, name)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("layout", "shape"),
    [("nd", (1, 1)), ("nd", (9000, 3)), ("nd", (70, 512)), ("nd", (3, 2100)), ("nd", (3, 20001)),
     ("nz", (2, 19, 48)), ("nz", (10, 2064))],
    ids=str,
)  # fmt: skip
def test_shapes(device, dtype, layout, shape):
    x = (3 * torch.randn(shape)).to(device, dtype)
    check_gradients(x, (), layout)
    x[..., -1, :] = -INF
    check_gradients(x, (), layout, shape[-1] // 3)
    check_gradients(x, make_state(shape[:-1], "plain", dtype, device), layout)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_core_with_several_batches_of_tiles(device, dtype):
    x = torch.randn(48 * 83, 250).round(decimals=1).to(device, dtype)  # With ties.
    x[::7] = -INF
    check_gradients(x, make_state(x.shape[:-1], "plain", dtype, device), "nd")


@settings(max_examples=80)
@given(data=st.data())
def test_ties_masks_forms_and_unused_outputs(device, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 2**16)))
    dtype, layout = draw(st.sampled_from(DTYPES)), draw(st.sampled_from(["nd", "nz"]))
    rows = draw(st.integers(1, 30))
    cols = 16 * draw(st.integers(1, 12)) if layout == "nz" else draw(st.integers(1, 300))
    x = torch.randint(-3, 4, (rows, cols + 3)).to(device, dtype)[:, 3:]  # Many ties, and a pitch.
    x[torch.rand(rows, cols) < 0.2] = -INF
    x[torch.rand(rows) < 0.3] = -INF
    in_sum, in_max = make_state((rows,), draw(st.sampled_from(FORMS)), dtype, device)
    if in_max is not None:
        in_max = in_max.round().masked_fill((torch.rand(rows, 1) < 0.3).to(device), -INF)
    used = sorted(draw(st.sets(st.integers(0, 4), min_size=1)))
    check_gradients(x, (in_sum, in_max), layout, draw(st.none() | st.integers(0, cols)), used)


def test_a_masked_row_does_not_spoil_its_neighbour(device):
    x = torch.tensor([[0, 1], [-INF, -INF]], device=device, requires_grad=True)
    step(x)[0][0].sum().backward()
    torch.testing.assert_close(x.grad.cpu(), torch.tensor([[1, -1], [0, 0]]) / math.e)


def test_the_gradient_flows_through_the_statistics(device):
    x = torch.zeros(2, device=device, requires_grad=True)
    _, total, new_max, _ = step(x)
    (new_max + total.log()).backward()
    assert x.grad.tolist() == [0.5, 0.5]


@pytest.mark.parametrize("shape", [(0, 8), (2, 0)])
def test_empty_tiles(device, shape):
    inputs = (
        torch.ones(shape, device=device),
        *make_state(shape[:1], "plain", torch.float32, device),
    )
    inputs = [t.requires_grad_() for t in inputs]
    grads = torch.autograd.grad(sum(o.sum() for o in step(*inputs)), inputs)
    assert grads[0].shape == shape
    assert grads[1].tolist() == grads[2].tolist() == [[1]] * shape[0]


def test_y_may_be_changed_before_the_backward(device):
    x = torch.tensor([0.0, 1.0], device=device, requires_grad=True)
    step(x)[0].mul_(2).sum().backward()
    torch.testing.assert_close(x.grad.cpu(), torch.tensor([2, -2]) / math.e)


@pytest.mark.backends("reference")
@pytest.mark.parametrize(
    ("shape", "width", "options"),
    [((2, 3, 4), 0, {}), ((3, 5), 1, {"valid_cols": 4}), ((1, 2, 16), 8, {"layout": "nz"})],
)
def test_gradcheck(device, shape, width, options):
    leading = shape[1:2] if "layout" in options else shape[:-1]
    inputs = [
        torch.randn(size, dtype=torch.float64, device=device, requires_grad=True)
        for size in [shape] + [(*leading, width)] * (2 if width else 0)
    ]

    def function(*args):
        return step_with_tile_max(*args, **options)

    assert torch.autograd.gradcheck(
        function,
        inputs,
        check_forward_ad=True,
        check_batched_grad=True,
        check_batched_forward_grad=True,
    )
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True)


def online_logsumexp(x):
    _, total, new_max, _ = step(x[..., :3])
    _, total, new_max, _ = step(x[..., 3:], total, new_max)
    return (new_max + total.log()).square().sum()


def autograd_jacobian(function):
    return lambda x: torch.autograd.functional.jacobian(function, x, create_graph=True)


@pytest.mark.parametrize(
    "transforms",
    [
        (torch.func.grad,),
        (torch.func.jacfwd,),
        (torch.func.jacrev, torch.func.jacrev),
        (torch.func.jacrev, torch.func.jacfwd),
        (torch.func.jacfwd, torch.func.jacrev),
        (torch.func.jacfwd, torch.func.jacfwd),
        (torch.func.grad, torch.vmap),
        (autograd_jacobian, autograd_jacobian),
    ],
    ids=lambda transforms: "-".join(t.__name__ for t in transforms),
)
def test_transforms_match_logsumexp(device, transforms):
    ours, theirs = online_logsumexp, lambda x: x.logsumexp(-1).square().sum()
    for transform in transforms:
        ours, theirs = transform(ours), transform(theirs)
    x = torch.randn(2, 7)
    torch.testing.assert_close(ours(x.to(device)).cpu(), theirs(x.double()).float())


def test_forward_mode_without_grad_mode_and_in_masked_rows(device):
    x = torch.tensor([[0, 1], [-INF, -INF]], device=device)
    forward_ad = torch.autograd.forward_ad
    with torch.no_grad(), forward_ad.dual_level():
        outputs = step(forward_ad.make_dual(x, torch.ones_like(x)))
        y, total, new_max, exp_max = (forward_ad.unpack_dual(o).tangent for o in outputs)
    assert new_max.tolist() == [[1], [0]]
    assert not torch.cat([y, total, exp_max], -1).any()
