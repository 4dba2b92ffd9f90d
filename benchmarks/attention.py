"""Attention against torch's fused kernel and those of cpu_peers.py, or on a card torch_npu's.

`python -m benchmarks.attention` prints the peak memory of a long training step instead.
"""

from __future__ import annotations

import dataclasses
import resource
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, bfloat16, float32
from torch.nn.functional import scaled_dot_product_attention

from torch_ascend_ops import backend_for, flash_attention, use_backend
from torch_ascend_ops._runtime.torch_private import has_amx
from torch_ascend_ops.flash_attn import flash_attn_with_kvcache

from . import cpu_peers
from . import torch_npu_attention as vendor
from .harness import FASTEST, Case, Contest, describe, random_tensor

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]

_SDPA = "sdpa"
_READ = "reading the cache"
_UNPAGED = "ours without pages"
_TOKENS_FIRST = "ours without pages, tokens first"
_FLOAT32 = "ours in float32"


class Size(NamedTuple):
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    width: int
    dtype: torch.dtype

    def __str__(self) -> str:
        heads = f"{self.heads}/{self.key_heads}" if self.key_heads < self.heads else self.heads
        return f"{self.batch}x{heads}x{describe((self.keys, self.width), self.dtype)}"

    def inputs(self, device: torch.device) -> list[Tensor]:
        """Query, key and value, as [batch, heads, tokens, width]."""
        axes = (self.heads, self.queries), *[(self.key_heads, self.keys)] * 2
        return [random_tensor((self.batch, *a, self.width), self.dtype, device) for a in axes]

    def shrunk(self) -> Size:
        """For a smoke test."""
        heads = min(self.heads // self.key_heads, 4) * min(self.key_heads, 2)
        few = {"batch": min(self.batch, 2), "heads": heads, "key_heads": min(self.key_heads, 2)}
        return self._replace(**few, queries=min(self.queries, 256), keys=min(self.keys, 256))

    def flops(self, products: int, keys_seen: float) -> int:
        """`keys_seen` is the mean over the queries."""
        return round(2 * products * self.batch * self.heads * self.queries * keys_seen * self.width)


def _square(batch: int, heads: int, tokens: int, width: int, dtype: torch.dtype = float32) -> Size:
    return Size(batch, heads, heads, tokens, tokens, width, dtype)


def assert_agree(ours: Any, theirs: Any) -> None:
    """Each element is a sum, so its error goes with the largest of them and not with itself."""
    pairs = [(ours, theirs)] if isinstance(ours, Tensor) else zip(ours, theirs, strict=True)
    for actual, expected in pairs:
        precision = max(2e-5, 3 * torch.finfo(expected.dtype).eps)
        atol = precision * expected.abs().max().item()
        torch.testing.assert_close(actual, expected, rtol=0, atol=atol)


def _dense_contest(
    size: Size,
    causal: bool,
    device: torch.device,
    products: int,
    call_of: Callable[[Attention], Callable[[], Any]],
) -> Contest:
    peers: dict[str, Attention] = {_SDPA: partial(scaled_dot_product_attention, is_causal=causal)}
    if device.type == "npu":
        peers = vendor.dense(causal, trains=products > 2, device=device)
    return Contest(
        call_of(partial(flash_attention, is_causal=causal)),
        {name: call_of(peer) for name, peer in peers.items()},
        check=assert_agree,
        flops=size.flops(products, (size.keys + 1) / 2 if causal else size.keys),
    )


def _forward(size: Size, device: torch.device, causal: bool = False) -> Contest:
    inputs = size.inputs(device)
    return _dense_contest(size, causal, device, 2, lambda attention: partial(attention, *inputs))


def _cpu_forward(size: Size, device: torch.device, causal: bool = False) -> Contest:
    inputs = size.inputs(device)
    contest = _dense_contest(size, causal, device, 2, lambda attend: partial(attend, *inputs))
    peers = {**contest.peers, **cpu_peers.prefill(*inputs, causal)}
    if size.dtype != float32:
        peers[_FLOAT32] = partial(flash_attention, *(t.float() for t in inputs), is_causal=causal)
    return dataclasses.replace(contest, peers=peers, unchecked=[_FLOAT32])


def _leaves_and_grad(size: Size, device: torch.device) -> tuple[list[Tensor], Tensor]:
    inputs = [tensor.requires_grad_() for tensor in size.inputs(device)]
    return inputs, random_tensor(inputs[0].shape, size.dtype, device)


def _training(size: Size, device: torch.device, causal: bool = False) -> Contest:
    inputs, grad = _leaves_and_grad(size, device)

    def step(attention: Attention) -> Callable[[], Any]:
        return lambda: torch.autograd.grad(attention(*inputs), inputs, grad)

    return _dense_contest(size, causal, device, 7, step)


def _backward(size: Size, device: torch.device, causal: bool = False) -> Contest:
    inputs, grad = _leaves_and_grad(size, device)

    def differentiate(attention: Attention) -> Callable[[], Any]:
        # A backward runs where its forward did, and a modelled call is checked against cpu.
        outs = {backend_for(grad): attention(*inputs)}
        if grad.is_cpu:
            with use_backend("sim"):
                outs["sim"] = attention(*inputs)
        return lambda: torch.autograd.grad(outs[backend_for(grad)], inputs, grad, retain_graph=True)

    return _dense_contest(size, causal, device, 5, differentiate)


def _padded(size: Size, device: torch.device) -> Contest:
    inputs, lengths = size.inputs(device), torch.randint(size.keys // 2, size.keys, (size.batch,))
    mask = (torch.arange(size.keys) < lengths[:, None, None, None]).to(device)
    return Contest(
        partial(flash_attention, *inputs, mask),
        {_SDPA: partial(scaled_dot_product_attention, *inputs, mask)},
        check=assert_agree,
        flops=size.flops(2, lengths.float().mean().item()),
    )


def _window(size: Size, device: torch.device, window: int) -> Contest:
    inputs = size.inputs(device)
    mask = torch.ones(size.keys, size.keys, dtype=torch.bool).tril().triu(1 - window)
    return Contest(
        partial(flash_attention, *inputs, is_causal=True, window=window),
        {_SDPA: partial(scaled_dot_product_attention, *inputs, mask.to(device))},
        check=assert_agree,
        flops=size.flops(2, mask.count_nonzero().item() / size.queries),
    )


def _in_pages(key: Tensor, value: Tensor, page: int) -> tuple[Tensor, Tensor, Tensor]:
    """Keys and values as [pages, page, heads, width] in a random order, and their block table."""
    batch, heads, keys, width = key.shape
    order = torch.randperm(batch * keys // page).to(key.device)
    key, value = (t.transpose(1, 2).reshape(-1, page, heads, width)[order] for t in (key, value))
    return key, value, order.argsort().view(batch, -1).int()


def _decoding(size: Size, device: torch.device, page: int = 0) -> Contest:
    inputs = query, key, value = size.inputs(device)
    ours = partial(flash_attention, *inputs, enable_gqa=True)
    peers: dict[str, Callable[[], Any]] = {}
    if page:
        peers[_UNPAGED] = ours
        if device.type == "cpu":  # The pages' own layout, which interleaves the heads.
            caches = [t.transpose(1, 2).contiguous().transpose(1, 2) for t in (key, value)]
            peers[_TOKENS_FIRST] = partial(flash_attention, query, *caches, enable_gqa=True)
        key, value, table = _in_pages(key, value, page)
        lengths = torch.full((size.batch,), size.keys, dtype=torch.int32, device=device)
        paged = partial(
            flash_attn_with_kvcache,
            *(query.transpose(1, 2), key, value),
            cache_seqlens=lengths,
            block_table=table,
        )
        ours = partial(lambda paged: paged().transpose(1, 2), paged)
        if device.type == "npu":
            peers |= vendor.paged(query, key, value, table)
    else:
        peers[_SDPA] = partial(scaled_dot_product_attention, *inputs, enable_gqa=True)
        if device.type == "npu":
            peers[vendor.INFERENCE] = partial(vendor.inference, *inputs)
        else:
            peers |= cpu_peers.decoding(*inputs)
    # Summing as float32 is torch's quickest way through memory, whatever the cache's type.
    peers[_READ] = lambda: [tensor.view(float32).sum() for tensor in (key, value)]
    return Contest(
        ours,
        peers,
        min_bytes=key.nbytes + value.nbytes,
        check=assert_agree,
        unchecked=[_READ],
        flops=size.flops(2, size.keys),
    )


def _appending(size: Size, device: torch.device, page: int) -> Contest:
    """A layer's whole step: rotary embedding, an append to the last slot, and attention."""
    *pages, table = _in_pages(*size.inputs(device)[1:], page)
    heads = size.heads, size.key_heads, size.key_heads
    q, k, v = (random_tensor((size.batch, 1, n, size.width), size.dtype, device) for n in heads)
    angles = 6 * torch.rand(size.keys, size.width // 2)
    cos, sin = (turn.to(device, size.dtype) for turn in (angles.cos(), angles.sin()))
    lengths = torch.full((size.batch,), size.keys - 1, dtype=torch.int32, device=device)
    options = {"block_table": table, "rotary_interleaved": False}
    step = partial(flash_attn_with_kvcache, q, *pages, k, v, cos, sin, lengths, **options)
    return Contest(
        lambda: step().transpose(1, 2),
        vendor.appending((q, k, v), (*pages,), table, cos, sin) if device.type == "npu" else {},
        min_bytes=sum(cache.nbytes for cache in pages),
        check=assert_agree,
        flops=size.flops(2, size.keys),
    )


def _cpu(
    name: str,
    prepare: Callable[..., Contest],
    size: Size,
    targets: Mapping[str, float] | None = None,
    **options: Any,
) -> Case:
    name = f"attention {name} {size}"
    return Case(name, partial(prepare, size, **options), targets or {}, devices=("cpu",))


def _ascend(name: str, prepare: Callable[..., Contest], size: Size, **options: Any) -> Case:
    devices = ("sim", "npu") if size.queries <= 2048 else ("npu",)  # The model would take hours.
    full, small = (partial(prepare, each, **options) for each in (size, size.shrunk()))
    return Case(f"attention {name} {size}", full, devices=devices, prepare_small=small)


_PROMPT = _square(1, 8, 2048, 64)
_WIDE_PROMPT = _square(1, 8, 2048, 128, bfloat16)
_CACHES = {Size(8, 32, 8, 1, 4096, 128, float32): 0.8, Size(8, 32, 8, 1, 4096, 128, bfloat16): 0.65}

CASES = [
    _cpu("forward", _cpu_forward, _PROMPT, {FASTEST: 1.4}),
    _cpu("forward", _cpu_forward, _square(8, 12, 512, 64), {FASTEST: 1.4}),
    _cpu("forward causal", _cpu_forward, _PROMPT, {FASTEST: 1.6}, causal=True),
    _cpu("forward", _cpu_forward, _WIDE_PROMPT, {_SDPA: 1.1 if has_amx() else 1.4, _FLOAT32: 1.4}),
    _cpu("with backward", _training, _WIDE_PROMPT),
    _cpu("with backward", _training, _PROMPT),
    _cpu("with backward causal", _training, _PROMPT, {_SDPA: 1.3}, causal=True),
    _cpu("with backward causal", _training, _square(1, 1, 4096, 64), causal=True),
    _cpu("padded batch", _padded, _square(8, 12, 512, 64), {_SDPA: 1.4}),
    _cpu("window of 256", _window, _square(1, 8, 8192, 64), {_SDPA: 20}, window=256),
    _cpu("decoding", _decoding, Size(1, 9, 3, 1, 128, 64, float32), {_SDPA: 0.8}),
    _cpu("decoding", _decoding, Size(1, 9, 3, 1, 2048, 64, float32), {FASTEST: 1.4}),
    *(
        _cpu("decoding", _decoding, size, {_READ: share, FASTEST: 1.4})
        for size, share in _CACHES.items()
    ),
    *(_cpu("decoding in pages of 16", _decoding, s, {_UNPAGED: 0.9}, page=16) for s in _CACHES),
    *(
        _ascend(name + " causal" * causal, prepare, _square(*shape, bfloat16), causal=causal)
        for shape in ((1, 6, 2048, 128), (1, 6, 2048, 64), (1, 12, 32768, 128))
        for name, prepare in (("forward", _forward), ("backward", _backward))
        for causal in (False, True)
    ),
    *(_ascend("backward", _backward, _square(1, 6, 2048, width, bfloat16)) for width in (256, 512)),
    *(
        _ascend(name, _decoding, Size(batch, 32, 8, 1, keys, 128, bfloat16), page=page)
        for batch, keys in ((16, 2048), (1, 32768))
        for name, page in (("decoding", 0), ("decoding in pages of 128", 128))
    ),
    *(
        _ascend("appending step", _appending, Size(batch, 32, 8, 1, keys, 128, bfloat16), page=128)
        for batch, keys in ((16, 2048), (16, 256))
    ),
]


def _print_peak_memory(size: Size) -> None:
    """The peak only ever rises, so this needs a process of its own. Linux counts it in KiB."""
    cpu = torch.device("cpu")
    _training(_square(1, 8, 64, 64), cpu, causal=True).ours()  # Loads the libraries.
    step = _training(size, cpu, causal=True).ours
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    step()
    extra = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024
    print(f"causal {size}: {extra / 1e6:.0f} MB beyond the inputs")


if __name__ == "__main__":
    _print_peak_memory(_square(1, 8, 16384, 64))
