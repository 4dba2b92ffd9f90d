"""The catalogue's variants against torch's compiled flex_attention, and mods against our options.

`python -m benchmarks.variants` prints the cost of tracing, and of ten times the length, instead.
"""

from __future__ import annotations

import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, bfloat16, float32
from torch.nn.attention import flex_attention as torch_flex

from torch_ascend_ops import flash_attention, flex_attention
from torch_ascend_ops.flash_attn import flash_attn_func

from .attention import assert_agree
from .catalogue import CATALOGUE, Variant, alibi, causal, soft_cap
from .harness import Case, Contest, describe, random_tensor

Attention = Callable[..., Tensor]
Shape = tuple[int, int, int, int]

COMPILED, _OPTION, _WITHOUT = "compiled flex_attention", "our option", "ours without dropout"
_CPU: Shape = 1, 8, 2048, 64
_MODELLED: Shape = 1, 6, 2048, 128
_LONG: Shape = 1, 6, 4096, 128


def _inputs(shape: Shape, device: torch.device, trains: bool = False) -> list[Tensor]:
    dtype = float32 if shape == _CPU else bfloat16
    return [random_tensor(shape, dtype, device).requires_grad_(trains) for _ in range(3)]


def _as_mods(
    variant: Variant, shape: Shape, device: torch.device, flex: Any = flex_attention
) -> Attention:
    blocks = variant.block_mask(shape[2], device)
    return partial(flex, score_mod=variant.score_mod, block_mask=blocks)


def _step(attention: Attention, inputs: list[Tensor]) -> Callable[[], Any]:
    """With the backward, if the inputs need gradients."""
    if not inputs[0].requires_grad:
        return partial(attention, *inputs)
    return lambda: torch.autograd.grad(attention(*inputs), inputs, inputs[2].detach())


def _against_torch(name: str, device: torch.device) -> Contest:
    inputs, variant = _inputs(_CPU, device), CATALOGUE[name](_CPU[2], _CPU[1], device)
    theirs = _as_mods(variant, _CPU, device, torch.compile(torch_flex.flex_attention))
    ours = _as_mods(variant, _CPU, device)
    return Contest(_step(ours, inputs), {COMPILED: _step(theirs, inputs)}, check=assert_agree)


def _both_ways(name: str, shape: Shape, device: torch.device) -> tuple[Attention, Attention]:
    """One variant as mods, and as an option."""
    _, heads, tokens, _ = shape
    option: Attention = partial(flash_attention, is_causal=True)
    variant = Variant(mask_mod=causal)
    if name == "window":
        variant = Variant(mask_mod=lambda b, h, q, kv: (q >= kv) & (q - kv < 512))
        option = partial(option, window=512)
    elif name == "soft cap":
        variant, option = soft_cap(tokens, heads, device), partial(option, softcap=30.0)
    elif name == "alibi":
        variant = alibi(tokens, heads, device)
        sloped = partial(flash_attn_func, causal=True, alibi_slopes=variant.learned[0])

        def option(*inputs: Tensor) -> Tensor:
            return sloped(*(tensor.transpose(1, 2) for tensor in inputs)).transpose(1, 2)

    return _as_mods(variant, shape, device), option


def _against_option(name: str, trains: bool, device: torch.device) -> Contest:
    inputs, (mods, option) = _inputs(_CPU, device, trains), _both_ways(name, _CPU, device)
    return Contest(_step(mods, inputs), {_OPTION: _step(option, inputs)}, check=assert_agree)


def _with_dropout(*inputs: Tensor) -> Tensor:
    torch.manual_seed(0)  # A modelled call is checked against cpu.
    return flash_attention(*inputs, dropout_p=0.1)


def _dropout(device: torch.device) -> Contest:
    inputs = _inputs(_CPU, device, trains=True)
    peers = {_WITHOUT: _step(flash_attention, inputs)}
    return Contest(_step(_with_dropout, inputs), peers, unchecked=peers)


def _modelled(name: str, shape: Shape, make: Callable[[torch.device], Attention]) -> Case:
    def prepare(device: torch.device) -> Contest:
        return Contest(_step(make(device), _inputs(shape, device)), {}, check=assert_agree)

    return Case(f"variant {name} {describe(shape, bfloat16)}", prepare, devices=("sim",))


def _document_mask(device: torch.device) -> Attention:
    document = torch.arange(_LONG[2], device=device) * 8 // _LONG[2]
    return partial(flash_attention, attn_mask=document[:, None] == document)


_OPTIONS = "causal", "window", "soft cap", "alibi"
_SIZE = describe(_CPU, float32)
CASES = [
    *(
        Case(f"variant {name} {_SIZE}", partial(_against_torch, name), {COMPILED: 1.5}, ("cpu",))
        for name in CATALOGUE
    ),
    *(
        Case(
            f"variant {name} as mods{' with backward' * trains} {_SIZE}",
            partial(_against_option, name, trains),
            {_OPTION: 1 / 1.3},
            ("cpu",),
        )
        for name in _OPTIONS
        for trains in (False, True)
    ),
    Case(f"variant dropout with backward {_SIZE}", _dropout, {_WITHOUT: 1 / 1.4}, ("cpu",)),
    *(
        _modelled(
            f"{name} as {way}", _MODELLED, lambda d, n=name, i=i: _both_ways(n, _MODELLED, d)[i]
        )
        for name in _OPTIONS
        for i, way in enumerate(("mods", "an option"))
    ),
    _modelled("none", _MODELLED, lambda _: flash_attention),
    _modelled("dropout", _MODELLED, lambda _: _with_dropout),
    _modelled("none", _LONG, lambda _: flash_attention),
    _modelled(
        "4 of 32 blocks", _LONG, lambda d: _as_mods(CATALOGUE["top_k_blocks"](4096, 6, d), _LONG, d)
    ),
    _modelled("a dense mask of 8 documents", _LONG, _document_mask),
]


def _print_tracing() -> None:
    """The time of a call that has next to no scores: on 64 tokens of one narrow head."""
    q, cpu = torch.randn(1, 1, 64, 8), torch.device("cpu")
    for name, make in CATALOGUE.items():
        attention, times = _as_mods(make(64, 1, cpu), (1, 1, 64, 8), cpu), []
        for _ in range(50):
            start = time.perf_counter()
            attention(q, q, q)
            times.append(1e3 * (time.perf_counter() - start))
        print(f"{name}: {statistics.median(times):.2f} ms a call, {times[0]:.1f} ms the first")


def _print_training(tokens: int) -> None:
    """A window of 1024 with T5's bias. The peak only rises, so each length has a process."""
    cpu, blocks = torch.device("cpu"), torch.arange(tokens // 128)
    listed = (blocks[:, None] - torch.arange(9)).clamp(min=0).int()
    mask = torch_flex.BlockMask(
        (tokens, tokens),
        (blocks + 1).clamp(max=9).int()[None, None],
        listed[None, None],
        *[None] * 6,
        (128, 128),
        lambda b, h, q, kv: (q >= kv) & (q - kv < 1024),
    )
    variant = CATALOGUE["t5_buckets"](tokens, 8, cpu)
    inputs = [random_tensor((1, 8, tokens, 64), float32, cpu).requires_grad_() for _ in range(3)]
    learned = [*inputs, variant.learned[0].requires_grad_()]
    flex_attention(*(tensor[:, :, :64] for tensor in inputs), variant.score_mod)  # Loads libraries.
    before, times = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, []
    for _ in range(3):
        start = time.perf_counter()
        torch.autograd.grad(flex_attention(*inputs, variant.score_mod, mask), learned, inputs[2])
        times.append(time.perf_counter() - start)
    extra = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024
    print(
        f"{tokens} tokens with backward: {min(times):.2f} s, {extra / 1e6:.0f} MB beyond the inputs"
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        _print_training(int(sys.argv[1]))
    else:
        for length in ("2048", "20480"):
            subprocess.run([sys.executable, "-m", "benchmarks.variants", length], check=True)
        _print_tracing()
