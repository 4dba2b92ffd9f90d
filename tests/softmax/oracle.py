"""The online softmax step in float64, written without the package, and the errors allowed."""

import math

import torch

INF = math.inf
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
EPS = torch.finfo(torch.float32).eps


def to_nz(nd):
    return torch.stack(nd.split(16, -1), -3)


def from_nz(nz):
    return torch.cat(nz.unbind(-3), -1)


def formula(x, in_sum=None, in_max=None, valid_cols=None):
    """(y, sum, max, exp_max, tile_max) of an ND tile. Autograd gives the right gradients.

    Masked rows are left out of the formula altogether, so they get constants and no gradient.
    """
    shape, cols = x.shape[:-1], x.shape[-1]
    rows = math.prod(shape)
    valid = cols if valid_cols is None else valid_cols
    x = x.cpu().double().reshape(rows, cols)[:, :valid]
    nothing = x.new_full((rows, 1), -INF)
    if in_sum is None:
        in_sum, in_max = torch.zeros_like(nothing), nothing
    else:
        in_sum, in_max = (s.cpu().double()[..., :1].reshape(rows, 1) for s in (in_sum, in_max))
    live = (~(torch.cat([x, in_max], -1) == -INF).all(-1)).nonzero()[:, 0]

    tile_max = x[live].amax(-1, keepdim=True) if valid else nothing[live]
    new_max = torch.maximum(tile_max, in_max[live])
    y = (x[live] - new_max).exp()
    exp_max = (in_max[live] - new_max).exp()
    total = exp_max * in_sum[live] + y.sum(-1, keepdim=True)

    results = torch.nn.functional.pad(y, (0, cols - valid)), total, new_max, exp_max, tile_max
    return tuple(
        r.new_full((rows, r.shape[-1]), fill).index_copy(0, live, r).reshape(*shape, r.shape[-1])
        for r, fill in zip(results, (0, 0, -INF, 0, -INF), strict=True)
    )


def assert_within(actual, expected, slack, name):
    """`slack` is the error allowed to float32 arithmetic. One rounding to the dtype is added."""
    info = torch.finfo(actual.dtype)
    assert actual.shape == expected.shape, name
    # Results below float32's normal range may be flushed to zero.
    bound = slack + expected.abs() * info.eps / 2 + max(info.tiny * info.eps / 2, 2.0**-126)
    rounded, actual = expected.to(actual.dtype).double(), actual.detach().cpu().double()
    right = ((actual - expected).abs() <= bound) & expected.isfinite()
    right |= (actual == rounded) | (actual.isnan() & expected.isnan())
    if not right.all():
        at = tuple((~right).nonzero()[0].tolist())
        raise AssertionError(f"{name}{list(at)} is {actual[at]}, expected {expected[at]}")


def exp_slack(value):
    """Rounding the argument costs |log value| / 2 eps, and the exponential itself about 2."""
    return (value * (value.log().abs() / 2 + 2) * EPS).nan_to_num(0)


def assert_step(outputs, x, in_sum=None, in_max=None, valid_cols=None):
    """Checks the op's outputs for an ND x: values, dtypes and the form of the statistics."""
    expected = formula(x, in_sum, in_max, valid_cols)
    y, total, _, exp_max, _ = expected
    carried = 0 if in_sum is None else exp_slack(exp_max) * in_sum.cpu().double()[..., :1].abs()
    adding = (4 + math.log2(x.shape[-1] + 1) / 2) * EPS * total.abs()
    slacks = exp_slack(y), exp_slack(y).sum(-1, True) + carried + adding, 0, exp_slack(exp_max), 0
    names = "y", "sum", "max", "exp_max", "tile_max"
    for name, actual, wanted, slack in zip(names, outputs, expected, slacks, strict=False):
        if name == "y":
            assert actual.dtype == x.dtype
        else:
            assert actual.dtype == (torch.float32 if in_sum is None else in_sum.dtype)
            wanted = wanted if in_sum is None else wanted.expand(in_sum.shape)
        assert_within(actual, wanted, slack, name)


def make_state(leading, form, dtype, device):
    """(in_sum, in_max). Repeated forms hold NaN beyond element 0, which must not be read."""
    if form == "none":
        return None, None
    dtype = dtype if "own" in form else torch.float32
    width = 32 // dtype.itemsize if "repeated" in form else 1
    state = torch.full((2, *leading, width), math.nan)
    state[0, ..., 0] = 1 + 9 * torch.rand(leading)
    state[1, ..., 0] = 4 + 3 * torch.randn(leading)
    return tuple(s.to(device, dtype, copy=True) for s in state)


FORMS = ["none", "plain", "repeated", "own", "own repeated"]
