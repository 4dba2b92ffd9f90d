"""The self-test's inputs, and their right answers from torch's own ops in float64."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .attention_cases import attention_cases
from .case import Case, make_case

_ops = torch.ops.ascend
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_SHAPES = ((300, 128), (37, 1001), (4, 40003))  # Aligned, ragged, and longer than UB.


def cases() -> list[Case]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return [*_softmax(), *_reductions(), *_pows(), *_sparse(), *attention_cases()]


def _exact_step(x: Tensor, in_sum: Tensor, in_max: Tensor) -> tuple[Tensor, ...]:
    tile_max = x.amax(-1, keepdim=True)
    new_max = torch.maximum(tile_max, in_max)
    shift = new_max.masked_fill(new_max == -math.inf, 0)
    y, exp_max = (x - shift).exp(), (in_max - shift).exp()
    return y, exp_max * in_sum + y.sum(-1, keepdim=True), new_max, exp_max, tile_max


def _gradients(step: Any, *inputs: Tensor) -> Sequence[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    y, total, new_max = step(*leaves)[:3]
    return torch.autograd.grad(
        y[..., ::2].float().sum() / 16 + (new_max + total.log()).sum(), leaves
    )


def _in_place(*tensors: Tensor) -> Sequence[Tensor]:
    return *tensors, _ops.softmax_flashv2_(*tensors)


def _padded_nz_step(x: Tensor, *state: Tensor) -> Sequence[Tensor]:
    rows, cols = x.shape
    padded = torch.nn.functional.pad(x, (0, -cols % 16), value=math.nan)
    tile = padded.reshape(rows, -1, 16).transpose(0, 1)
    y, *statistics = _ops.softmax_flashv2_tile_max(tile, *state, layout="nz", valid_cols=cols)
    return y.transpose(0, 1).reshape(rows, -1)[:, :cols], *statistics


def _softmax() -> Iterator[Case]:
    def first_four(*inputs: Tensor) -> Sequence[Tensor]:
        return _exact_step(*inputs)[:4]

    for dtype, (rows, cols) in itertools.product(_FLOATS, _SHAPES):
        finite = (
            (3 * torch.randn(rows, cols)).to(dtype),
            1 + torch.rand(rows, 1),
            torch.randn(rows, 1),
        )
        x, in_sum, in_max = inputs = [tensor.clone() for tensor in finite]
        x[0], in_sum[0], in_max[0], x[1, -1], x[2, 3] = -math.inf, 0, -math.inf, math.nan, math.inf
        yield make_case("softmax_flashv2", _ops.softmax_flashv2, first_four, inputs, 4e-6)
        yield make_case("softmax_flashv2_", _in_place, first_four, inputs, 4e-6)
        yield make_case(
            "softmax_flashv2_tile_max", _padded_nz_step, _exact_step, inputs, 4e-6, "nz"
        )
        ours, exact = partial(_gradients, _ops.softmax_flashv2), partial(_gradients, _exact_step)
        yield make_case("softmax_flashv2 backward", ours, exact, finite, 2e-5)


def _reductions() -> Iterator[Case]:
    peers: dict[str, Any] = {
        "argmax": torch.argmax,
        "reduce_sum": torch.sum,
        "reduce_mean": torch.mean,
        "reduce_max": torch.amax,
        "reduce_min": torch.amin,
    }
    for dtype, shape, dim in itertools.product((*_FLOATS, torch.int32), _SHAPES, (0, 1)):
        if dtype.is_floating_point:
            x = torch.rand(shape).to(dtype)
            x[1, 70], x[2, 5], x[3], x[3, 9] = math.nan, math.inf, -0.0, 0.0
        else:
            x = torch.randint(-9, 9, shape, dtype=dtype)
            x[0, :2] = torch.tensor([2**24, 2**24 + 1])
        for name, peer in peers.items():
            rounds = dtype.is_floating_point and name in ("reduce_sum", "reduce_mean")
            if rounds or name != "reduce_mean":
                ours, exact = partial(getattr(_ops, name), dim=dim), partial(peer, dim=dim)
                yield make_case(name, ours, exact, [x], 1e-6 if rounds else 0, f"dim {dim}")


def _pows() -> Iterator[Case]:
    def exact_with_tensor(x: Tensor, exponent: Tensor) -> Tensor:
        return x.pow(exponent.item())

    for dtype, exponent in itertools.product(_FLOATS, (0, -1, 2, 3, 0.5, -0.5, 1.75, -5)):
        x = (torch.empty(37, 1001).uniform_(0.25, 4) * torch.randn(37, 1001).sign()).to(dtype)
        x[0, :4] = torch.tensor([0, -0.0, math.inf, math.nan])
        ours, exact = partial(_ops.pows, exponent=exponent), partial(torch.pow, exponent=exponent)
        yield make_case("pows", ours, exact, [x], 2e-5, f"** {exponent}")
        inputs = x, torch.tensor(float(exponent))
        yield make_case(
            "pows.Tensor", _ops.pows.Tensor, exact_with_tensor, inputs, 2e-5, f"** {exponent}"
        )


def _sparse() -> Iterator[Case]:
    def exact(weight: Tensor, x: Tensor, *rest: Tensor) -> Tensor:
        x_scale, scale, bias = rest[2:]
        return x @ weight.double().T * scale * x_scale + bias

    for dtype, (m, n, k) in itertools.product(
        _FLOATS, ((1, 3, 68), (33, 200, 1000), (260, 520, 2048))
    ):
        x, weight = (torch.randint(-128, 128, (size, k), dtype=torch.int8) for size in (m, n))
        weight *= (torch.rand(n, k // 4, 4).argsort() < 2).view(n, k) & (torch.rand(n, k) < 0.8)
        scales = torch.rand(m, 1) / 500, torch.rand(n) / 500
        inputs = x, *_ops.sparse4to2_pack(weight), *scales, torch.randn(n)
        yield make_case(
            "sparse4to2_quant_matmul",
            partial(_ops.sparse4to2_quant_matmul, out_dtype=dtype),
            partial(exact, weight),
            inputs,
            1e-6,
            f"N = {n} to {dtype}",
        )
