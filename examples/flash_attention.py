"""Causal flash attention in twenty lines, on torch.ops.ascend.softmax_flashv2.

python examples/flash_attention.py
TORCH_ASCEND_OPS_BACKEND=sim python examples/flash_attention.py    # the Ascend C kernel, no NPU
python examples/flash_attention.py --device npu
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ascend_ops


def causal_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    step: Callable[..., tuple[Tensor, ...]] = torch.ops.ascend.softmax_flashv2,
    tile: int = 256,
) -> Tensor:
    """q, k and v are float32 [batch, heads, tokens, width]."""
    future = torch.full((tile, tile), -math.inf, device=q.device).triu(1)
    k_tiles, v_tiles = k.split(tile, -2), v.split(tile, -2)
    outs = []
    for i, q_tile in enumerate((q / math.sqrt(q.size(-1))).split(tile, -2)):
        acc = q.new_zeros(*q_tile.shape[:-1], v.size(-1))
        row_sum, row_max = torch.zeros_like(acc[..., :1]), torch.full_like(acc[..., :1], -math.inf)
        for j in range(i + 1):
            scores = q_tile @ k_tiles[j].mT
            if j == i:
                scores += future[: scores.size(-2), : scores.size(-1)]
            p, row_sum, row_max, rescale = step(scores, row_sum, row_max)
            acc = acc * rescale + p @ v_tiles[j]
        outs.append(torch_ascend_ops.finalize_attention(acc, row_sum, row_max)[0])
    return torch.cat(outs, -2)


def plain_step(x: Tensor, in_sum: Tensor, in_max: Tensor) -> tuple[Tensor, ...]:
    """What softmax_flashv2 computes, in plain torch."""
    row_max = torch.maximum(x.amax(-1, keepdim=True), in_max)
    y, rescale = torch.exp(x - row_max), torch.exp(in_max - row_max)
    return y, rescale * in_sum + y.sum(-1, keepdim=True), row_max, rescale


def milliseconds(*args: object) -> float:
    start = time.perf_counter()
    causal_attention(*args).sum().item()  # item() waits for the device
    return (time.perf_counter() - start) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    backend = torch_ascend_ops.backend_for(torch.empty(0, device=device))
    # The host model checks every instruction that the kernel issues, so it gets a small job.
    heads, tokens, repeats = (1, 384, 1) if backend == "sim" else (8, 2048, 7)

    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, heads, tokens, 64, device=device)
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    error = (causal_attention(q, k, v) - expected).abs().max().item()
    print(f"backend {backend}: {heads} x {tokens} causal tokens of width 64, float32")
    print(f"largest error against scaled_dot_product_attention: {error:.1e}")

    runs = [(milliseconds(q, k, v), milliseconds(q, k, v, plain_step)) for _ in range(repeats)]
    ours, plain = (statistics.median(times) for times in zip(*runs, strict=True))
    print(f"with softmax_flashv2 {ours:.1f} ms, in plain torch {plain:.1f} ms: {plain / ours:.2f}x")
    if backend == "sim":
        print("That is the speed of the host model, and says nothing about an NPU.")


if __name__ == "__main__":
    main()
