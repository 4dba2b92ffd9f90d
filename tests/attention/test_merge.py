"""finalize_attention and merge_attention."""

import math

import pytest
import torch

from torch_ascend_ops import finalize_attention, merge_attention

from .oracle import assert_matches, oracle, with_gradients

INF = math.inf


def leaves(*values):
    return [torch.tensor(value, requires_grad=True) for value in values]


@pytest.mark.parametrize(
    ("dtype", "state_dtype", "width"),
    [
        (torch.float32, torch.float32, 1),
        (torch.float32, torch.float32, 8),
        (torch.bfloat16, torch.float32, 8),
        (torch.float16, torch.float16, 1),
        (torch.bfloat16, torch.bfloat16, 16),
    ],
)
def test_finalize_takes_every_state_form(dtype, state_dtype, width):
    acc = torch.randn(2, 5, 3).to(dtype)
    total, peak = (torch.rand(2, 2, 5, width) + 1).to(state_dtype)
    total[..., 1:] = peak[..., 1:] = math.nan  # Only element 0 may be read.
    out, lse = finalize_attention(acc, total, peak)
    assert (out.dtype, lse.dtype) == (dtype, torch.float32)
    total, peak = total.double()[..., 0], peak.double()[..., 0]
    assert_matches([out, lse], [acc.double() / total[..., None], peak + total.log()])


def test_finalize_of_a_row_that_saw_no_key():
    inputs = leaves([[math.nan, 1.0]], [[0.0]], [[-INF]])
    out, lse, *grads = with_gradients(finalize_attention(*inputs), inputs)
    assert (out.tolist(), lse.tolist()) == ([[0, 0]], [-INF])
    assert not any(grad.any() for grad in grads)


def test_merged_parts_are_the_whole():
    q, k, v = inputs = [t.requires_grad_() for t in torch.randn(3, 2, 9, 4)]
    first = oracle(q, k[:, :4], v[:, :4], is_causal=True)
    second = oracle(q, k[:, 4:], v[:, 4:], is_causal=True, q_offset=-4)
    merged = merge_attention(*(t.float() for t in (*first, *second)))
    whole = oracle(q, k, v, is_causal=True)
    assert_matches(with_gradients(merged, inputs), with_gradients(whole, inputs))


def test_merging_empty_parts():
    inputs = leaves([0.0], -INF, [0.0], -INF)
    out, lse, *grads = with_gradients(merge_attention(*inputs), inputs)
    assert (out.item(), lse.item()) == (0, -INF)
    assert not any(grad.any() for grad in grads)


@pytest.mark.parametrize("garbage", [math.nan, INF])
def test_an_empty_part_is_ignored_whatever_it_holds(garbage):
    inputs = leaves([garbage], -INF, [2.0], -300.0)
    out, lse = merge_attention(*inputs)
    assert (out.item(), lse.item()) == (2, -300)
    assert [grad.item() for grad in torch.autograd.grad(out + lse, inputs)] == [0, 0, 1, 1]


def test_merge_does_not_overflow():
    out, lse = merge_attention(*leaves([1.0], 0.0, [2.0], 100.0))
    assert (out.item(), lse.item()) == (2, 100)


@pytest.mark.parametrize(
    ("a", "b", "promoted"),
    [
        (torch.bfloat16, torch.bfloat16, torch.bfloat16),
        (torch.bfloat16, torch.float16, torch.float32),
        (torch.float16, torch.float64, torch.float64),
    ],
)
def test_merge_promotes(a, b, promoted):
    lse = torch.zeros(2, dtype=a)
    out, lse = merge_attention(torch.ones(2, 3, dtype=a), lse, torch.ones(2, 3, dtype=b), lse)
    assert (out.dtype, lse.dtype) == (promoted, torch.promote_types(promoted, torch.float32))


def test_derivatives():
    out_a, out_b = torch.randn(2, 2, 3, dtype=torch.float64, requires_grad=True)
    lse = torch.randn(2, dtype=torch.float64, requires_grad=True)
    tied = out_a, lse, out_b, lse.detach().clone().requires_grad_()
    state = out_a, lse.exp()[:, None], lse.clone()[:, None]
    for function, inputs in ((merge_attention, tied), (finalize_attention, state)):
        assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(function, inputs)


def test_bad_arguments():
    out, lse = torch.ones(3, 3), torch.ones(3)
    with pytest.raises(ValueError, match=r"sum must have acc's leading shape \[3\].*\[3\]"):
        finalize_attention(out, lse, lse)
    with pytest.raises(
        ValueError, match=r"lse_b must have the outs' leading shape \[3\].*\[3, 1\]"
    ):
        merge_attention(out, lse, out, lse[:, None])
    with pytest.raises(ValueError, match="out_a and out_b must have one shape"):
        merge_attention(out, lse, out[:, :1], lse)
    with pytest.raises(TypeError, match=r"out_a must be float32.*int64"):
        merge_attention(out.long(), lse, out, lse)
