"""The 2:4 sparse int8 matmul, against dense int8 matmuls of the same weight."""

from __future__ import annotations

import warnings
from functools import partial

import torch
from torch import Tensor

from torch_ascend_ops import Sparse4to2Linear, sparse4to2_pack, sparse4to2_prune
from torch_ascend_ops._runtime.npu import in_fractal_format

from .harness import Call, Case, Contest, shrunk


def _cpu_peers(x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor) -> dict[str, Call]:
    def int_mm() -> Tensor:
        return (torch._int_mm(x, weight.T) * weight_scale).mul_(x_scale[:, None])

    # oneDNN's fast kernel takes unsigned activations with one scale, and the inputs allow that.
    onednn = partial(
        torch.ops.onednn.qlinear_pointwise,
        *(x.view(torch.uint8), float(x_scale[0]), 0),
        torch.ops.onednn.qlinear_prepack(weight, list(x.shape)),
        *(weight_scale, torch.zeros(len(weight), dtype=torch.int64)),
        *(None, 1.0, 0, torch.float32, "none", [], ""),
    )
    # Without VNNI, torch._int_mm is a plain loop, which would take minutes for many tokens.
    return {"oneDNN qlinear": onednn} | ({"torch._int_mm": int_mm} if len(x) == 1 else {})


def _npu_peers(x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor) -> dict[str, Call]:
    if x.is_cpu:  # On the host model.
        return {}
    import torch_npu

    dense = partial(
        torch_npu.npu_quant_matmul, x, pertoken_scale=x_scale, output_dtype=torch.bfloat16
    )
    fractal = in_fractal_format(weight.T.contiguous())
    return {
        "npu_quant_matmul": partial(dense, weight.T, weight_scale),
        "npu_quant_matmul NZ": partial(dense, fractal, weight_scale),
    }


def _contest(ascend: bool, m: int, n: int, k: int, device: torch.device) -> Contest:
    # Without AVX-512, oneDNN has no fast kernel that gives bfloat16.
    dtype = torch.bfloat16 if ascend else torch.float32
    x = torch.randint(0, 128, (m, k), dtype=torch.int8).to(device)
    weight = sparse4to2_prune(torch.randint(-128, 128, (n, k), dtype=torch.int8))
    stored = [part.to(device) for part in sparse4to2_pack(weight)]
    scales = torch.full((m,), 2**-7, device=device), (torch.rand(n) / 128).to(device)
    peers = _npu_peers if ascend else _cpu_peers
    return Contest(
        ours=partial(
            torch.ops.ascend.sparse4to2_quant_matmul, x, *stored, *scales, out_dtype=dtype
        ),
        peers=peers(x, weight.to(device), *scales),
        min_bytes=sum(t.nbytes for t in (x, *stored, *scales)) + dtype.itemsize * m * n
        if m <= 16
        else None,
    )


def _layer(n: int, k: int, device: torch.device) -> Contest:
    linear = torch.nn.Linear(k, n).requires_grad_(False)
    linear.weight.copy_(sparse4to2_prune(linear.weight))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It is deprecated, but has no successor in torch.
        dynamic = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(linear))[0]
    x = torch.randn(1, k)
    return Contest(
        ours=partial(Sparse4to2Linear.from_linear(linear), x),
        peers={"dynamic int8 Linear": partial(dynamic, x), "float32 Linear": partial(linear, x)},
        check=partial(torch.testing.assert_close, rtol=0, atol=0.05),
    )


def _name(m: int, n: int, k: int) -> str:
    return f"sparse matmul M={m} N={n} K={k}"


_TARGETS = {(1, 11008, 4096): 1.3, (16, 11008, 4096): 1.0, (512, 11008, 4096): 0.8}

CASES = [
    *(
        Case(
            f"sparse layer M=1 N={n} K={k}",
            partial(_layer, n, k),
            {"dynamic int8 Linear": target},
            ("cpu",),
        )
        for n, k, target in ((1536, 576, 1.0), (576, 1536, 1.0), (4096, 4096, 1.3))
    ),
    *(
        Case(
            _name(*shape),
            partial(_contest, False, *shape),
            {"torch._int_mm": target, "oneDNN qlinear": target},
            ("cpu",),
        )
        for shape, target in _TARGETS.items()
    ),
    *(
        Case(
            _name(*shape),
            partial(_contest, True, *shape),
            devices=("npu",) if shape in _TARGETS else ("sim", "npu"),
            prepare_small=partial(_contest, True, *shrunk(shape)),
        )
        for shape in (*_TARGETS, (1, 4096, 4096), (512, 4096, 4096))
    ),
]
