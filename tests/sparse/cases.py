"""Inputs and expected values for the sparse tests, made without the package's arithmetic."""

import itertools

import numpy as np
import torch

from torch_ascend_ops import sparse4to2_pack, sparse4to2_quant_matmul

PATTERNS = torch.tensor([p for p in itertools.product((0, 1), repeat=4) if sum(p) <= 2])


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def sparse_weight(n, k):
    """Each group has one of the 11 patterns."""
    masks = PATTERNS.to(torch.int8)[torch.randint(len(PATTERNS), (n, (k + 3) // 4))]
    return int8(n, k) * masks.flatten(1)[:, :k]


def expected(x, weight, x_scale, weight_scale, bias=None, out_dtype=torch.bfloat16):
    """The product in float64, where it is exact, and the other steps in NumPy's float32."""
    x, weight, x_scale, weight_scale = (t.cpu() for t in (x, weight, x_scale, weight_scale))
    product = (x.double() @ weight.double().T).reshape(x.shape[:-1].numel(), len(weight))
    with np.errstate(all="ignore"):
        out = product.numpy().astype(np.float32) * weight_scale.numpy()
        out = out * x_scale.reshape(-1, 1).numpy()
        if bias is not None:
            out = out + bias.cpu().float().numpy()
    return torch.from_numpy(out).to(out_dtype).reshape(*x.shape[:-1], len(weight))


def operands(m, n, k, device="cpu"):
    """The dense weight, and the op's positional arguments."""
    weight = sparse_weight(n, k)
    args = int8(m, k), *sparse4to2_pack(weight), torch.rand(m) / 64, torch.randn(n) / 64
    return weight, [arg.to(device) for arg in (*args, torch.randn(n))]


def product(x, packed, index, n):
    """The op with unit scales."""
    scales = (torch.ones(size, device=x.device) for size in (1, n))
    return sparse4to2_quant_matmul(x, packed, index, *scales, out_dtype=torch.float32).cpu()


def assert_same(actual, wanted):
    torch.testing.assert_close(actual.cpu(), wanted.cpu(), rtol=0, atol=0, equal_nan=True)


def check_shape(m, n, k, device="cpu", out_dtype=torch.float32):
    weight, args = operands(m, n, k, device)
    out = sparse4to2_quant_matmul(*args, out_dtype=out_dtype)
    assert_same(out, expected(args[0], weight, *args[3:], out_dtype))
