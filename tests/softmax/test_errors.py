"""Bad arguments raise before anything is written."""

import pytest
import torch

step = torch.ops.ascend.softmax_flashv2
step_in_place = torch.ops.ascend.softmax_flashv2_


def column(*shape, **options):
    return torch.ones(shape or (4, 1), **options)


BAD_CALLS = [
    (TypeError, "x must be float32 or .* got torch.int32", [column(4, 8).int()], {}),
    (ValueError, "got 0 dimensions", [torch.tensor(1.0)], {}),
    (ValueError, "layout must be .* got 'zn'", [column(4, 8)], {"layout": "zn"}),
    (ValueError, "nz x must be .* got 2 dimensions", [column(4, 16)], {"layout": "nz"}),
    (ValueError, r"nz x must be .* \[2, 4, 8\]", [column(2, 4, 8)], {"layout": "nz"}),
    (ValueError, "valid_cols must be from 0 to K = 8, got 9", [column(4, 8)], {"valid_cols": 9}),
    (ValueError, "valid_cols must be .* got -1", [column(4, 8)], {"valid_cols": -1}),
    (ValueError, "got only in_sum", [column(4, 8), column()], {}),
    (ValueError, "got only in_max", [column(4, 8), None, column()], {}),
    (ValueError, r"in_sum must have shape \[4, 1\]", [column(4, 8), column(4), column(4)], {}),
    (ValueError, r"got \[1, 1\]", [column(4, 8), column(1, 1), column(1, 1)], {}),
    (ValueError, r"got \[4, 16\]", [column(4, 8), column(4, 16), column(4, 16)], {}),
    (ValueError, "in_max must match in_sum", [column(4, 8), column(), column(4, 8)], {}),
    (ValueError, "in_max must match in_sum", [column(4, 8).half(), column(), column().half()], {}),
    (
        TypeError,
        "in_sum must be float32, got",
        [column(4, 8), column().half(), column().half()],
        {},
    ),
]


@pytest.mark.parametrize(("error", "message", "args", "options"), BAD_CALLS)
def test_bad_calls_fail_alike_on_real_and_fake_tensors(device, error, message, args, options):
    for place in (device, "meta"):
        with pytest.raises(error, match=f"softmax_flashv2: .*{message}"):
            step(*(a if a is None else a.to(place) for a in args), **options)


def test_the_state_must_be_on_the_tiles_device(device):
    with pytest.raises(ValueError, match="in_max must be on x's device"):
        step(column(4, 8, device=device), column(device=device), column(device="meta"))


OVERLAPS = {
    "sum and max": lambda x, a, b: (x, a, a),
    "x and sum": lambda x, a, b: (x, x[:, 7:], b),
    "x and max": lambda x, a, b: (x[:, :4], a, x.view(-1, 1)[3:7]),
    "x is written": lambda x, a, b: (x[:1].expand(4, 8), a, b),
    "max is written": lambda x, a, b: (x, a, b[:1].expand(4, 1)),
}


@pytest.mark.parametrize("message", OVERLAPS)
def test_in_place_refuses_overlap(device, message):
    tensors = column(4, 8, device=device), column(device=device), column(device=device)
    with pytest.raises(ValueError, match=f"{message}.* must not overlap"):
        step_in_place(*OVERLAPS[message](*tensors))
    assert all((tensor == 1).all() for tensor in tensors)


def test_in_place_refuses_derivatives(device):
    x, total, new_max = column(4, 8, device=device), column(device=device), column(device=device)
    with pytest.raises(RuntimeError, match="max requires grad"):
        step_in_place(x, total, new_max.clone().requires_grad_())
    with pytest.raises(RuntimeError, match="x requires grad or carries a tangent"):
        torch.func.jvp(lambda x: step_in_place(x.clone(), total, new_max), (x,), (x,))
    with torch.no_grad():
        step_in_place(x.requires_grad_(), total, new_max)
    assert total.tolist() == [[9]] * 4


@pytest.mark.parametrize("written", range(3))
def test_in_place_invalidates_what_autograd_saved(device, written):
    tensors = column(4, 8, device=device), column(device=device), column(device=device)
    loss = (tensors[written] * torch.ones(1, device=device, requires_grad=True)).sum()
    step_in_place(*tensors)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
