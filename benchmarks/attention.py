"""flash_attention against torch's fused scaled_dot_product_attention.

`python -m benchmarks.attention` prints the peak memory of a long training step instead.
"""

from __future__ import annotations

import resource
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from torch_ascend_ops import flash_attention

from .harness import Case, Contest, describe, random_tensor

Shape = tuple[int, int, int, int]

_SDPA = "sdpa"


def _inputs(shape: Shape, device: torch.device) -> list[Tensor]:
    return [random_tensor(shape, torch.float32, device) for _ in range(3)]


def _contest(run: Callable[[Callable[..., Tensor]], object]) -> Contest:
    return Contest(
        partial(run, flash_attention), {_SDPA: partial(run, scaled_dot_product_attention)}
    )


def _forward(shape: Shape, is_causal: bool, device: torch.device) -> Contest:
    inputs = _inputs(shape, device)
    return _contest(lambda attention: attention(*inputs, is_causal=is_causal))


def _training(shape: Shape, is_causal: bool, device: torch.device) -> Contest:
    inputs = [tensor.requires_grad_() for tensor in _inputs(shape, device)]
    grad = torch.randn_like(inputs[0])
    return _contest(
        lambda attention: torch.autograd.grad(attention(*inputs, is_causal=is_causal), inputs, grad)
    )


def _padded(shape: Shape, device: torch.device) -> Contest:
    inputs, tokens = _inputs(shape, device), shape[2]
    mask = torch.arange(tokens) < torch.randint(tokens // 2, tokens, (shape[0], 1, 1, 1))
    return _contest(partial(lambda mask, attention: attention(*inputs, mask), mask.to(device)))


def _decoding(shape: Shape, device: torch.device) -> Contest:
    query, key, value = _inputs(shape, device)
    last = query[:, :, -1:].contiguous()
    return _contest(lambda attention: attention(last, key, value))


def _window(shape: Shape, window: int, device: torch.device) -> Contest:
    inputs = _inputs(shape, device)
    mask = torch.ones(shape[2], shape[2], dtype=torch.bool, device=device).tril().triu(1 - window)
    return Contest(
        partial(flash_attention, *inputs, is_causal=True, window=window),
        {_SDPA: partial(scaled_dot_product_attention, *inputs, mask)},
    )


def _case(
    name: str, prepare: Callable[..., Contest], shape: Shape, *args: int, target: float = 0
) -> Case:
    name = f"attention {name} {describe(shape, torch.float32)}"
    return Case(name, partial(prepare, shape, *args), {_SDPA: target} if target else {})


CASES = [
    _case("forward", _forward, (1, 8, 2048, 64), False, target=1.0),
    _case("forward causal", _forward, (1, 8, 2048, 64), True, target=1.0),
    _case("with backward", _training, (1, 8, 2048, 64), False, target=0.8),
    _case("with backward causal", _training, (1, 8, 2048, 64), True, target=0.8),
    _case("window of 256", _window, (1, 8, 8192, 64), 256, target=5.0),
    _case("padded batch", _padded, (8, 12, 512, 64)),
    _case("decoding", _decoding, (1, 8, 128, 64)),
    _case("decoding", _decoding, (1, 8, 2048, 64)),
]


def _print_peak_memory(shape: Shape) -> None:
    """The peak only ever rises, so this needs a process of its own. Linux counts it in KiB."""
    _training((1, 8, 64, 64), True, torch.device("cpu")).ours()  # Loads the libraries.
    step = _training(shape, True, torch.device("cpu")).ours
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    step()
    extra = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024
    print(f"causal {describe(shape, torch.float32)}: {extra / 1e6:.0f} MB beyond the inputs")


if __name__ == "__main__":
    _print_peak_memory((1, 8, 16384, 64))
