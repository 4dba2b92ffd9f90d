"""Which kernels a call has launched, and what it gives beside torch's own."""

import contextlib
from collections import Counter
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from torch_ascend_ops import activate
from torch_ascend_ops._attention import native

BOTH_PASSES = {"forward", "backward"}


@contextlib.contextmanager
def launches():
    """How often a kernel has served each pass, on any thread."""
    seen, launcher = Counter(), native.launcher

    def watched(kernel, *fields):
        seen["backward" if kernel.__name__ == "attention_backward" else "forward"] += 1
        return launcher(kernel, *fields)

    with mock.patch.object(native, "launcher", watched):
        yield seen


def randn(*shapes, dtype=torch.float32, device="cpu"):
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def results(function, inputs):
    """The outputs, then the gradients of those inputs that want one."""
    outputs = tree_leaves(function(*inputs))
    leaves = [t for t in inputs if isinstance(t, torch.Tensor) and t.requires_grad]
    if not (leaves and outputs[0].requires_grad):
        return outputs
    values = torch.arange(outputs[0].numel()) * 7 % 17 / 8 - 1
    grad = values.view(outputs[0].shape).to(outputs[0])
    return [*outputs, *torch.autograd.grad(outputs[0], leaves, grad)]


def assert_agree(actual, expected):
    """Each element is a sum, so its error goes with the largest of them."""
    for a, e in zip(actual, expected, strict=True):
        precision = max(2e-5, 4 * torch.finfo(a.dtype).eps)
        a, e = a.detach().cpu().double(), e.detach().cpu().double()
        atol = precision * max(e.nan_to_num().abs().max().item() if e.numel() else 0, 0.1)
        torch.testing.assert_close(a, e, rtol=0, atol=atol, equal_nan=True)


def compare(function, *inputs):
    """Checks the call under activate() against the call without, and returns the passes served."""
    expected = results(function, inputs)
    with activate(), launches() as seen:
        actual = results(function, inputs)
    assert_agree(actual, expected)
    assert [t.dtype for t in actual] == [t.dtype for t in expected]
    if actual[0].is_cpu:  # The virtual card only stands in for torch_npu's kernel.
        assert actual[0].stride() == expected[0].stride()
    return set(seen)
