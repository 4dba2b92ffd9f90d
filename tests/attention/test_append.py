"""Appending to a cache: what is written, what is left alone, and what a step launches."""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torch_ascend_ops import sim
from torch_ascend_ops._attention.cache import Append, _Append, append, write_in_torch
from torch_ascend_ops.flash_attn import flash_attn_with_kvcache

from .oracle import assert_agrees
from .test_flash_attn import ints

FLOATS = torch.float32, torch.float16, torch.bfloat16
# From a buffer [pages, slots, heads, 2 * width + 3], to caches of the given widths.
SPLITS = {
    "side by side": lambda x, width, value_width: (x[..., :width], x[..., -value_width:]),
    "every other column": lambda x, width, value_width: (
        x[..., : 2 * width : 2],
        x[..., 1 : 2 * value_width : 2],
    ),
    "shared": lambda x, width, value_width: (x[..., 1 : width + 1], x[..., 1 : value_width + 1]),
}


def rotated(x, cos, sin, interleaved):
    """As a product of complex numbers. x is [tokens, heads, width], and cos [tokens, pairs]."""
    x, pairs = x.double().clone(), torch.arange(cos.shape[1])
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turn = torch.complex(cos.double(), sin.double())[:, None]
    z = torch.complex(x[..., real], x[..., imaginary]) * turn
    x[..., real], x[..., imaginary] = z.real, z.imag
    return x


def assert_rounded_once(actual, exact):
    """The margin is for float32's own errors, in sums of two products below 8."""
    rtol = torch.finfo(actual.dtype).eps / 2
    torch.testing.assert_close(actual.cpu().double(), exact, rtol=rtol, atol=1e-6)


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(36))
def test_only_the_new_tokens_are_written_in_any_layout(device, seed):
    draw, dtype, split = random.Random(seed), FLOATS[seed % 3], [*SPLITS][seed // 3 % 3]
    width, key_heads = draw.choice([(1, 2), (6, 3), (70, 2), (128, 9), (576, 1), (1024, 2)])
    value_width, heads = draw.randint(1, width), key_heads * draw.choice((1, 5))
    tokens, queries, size = draw.choice((1, 2, 5)), draw.choice((1, 3)), draw.choice((1, 3, 16))
    order = draw.sample(range(4), 4)
    if draw.random() < 0.5:
        order.sort(key=lambda axis: axis == 3)
    entries = -(-12 // size) if seed % 2 else 1
    table = torch.randperm(3 * entries).view(3, entries)
    if not seed % 2:
        table, size = torch.arange(3)[:, None], 12
    shape = 3 * entries, size, key_heads, 2 * width + 3
    stored = torch.randn([shape[axis] for axis in order]).to(dtype)

    def caches(buffer):
        return SPLITS[split](buffer.permute([*map(order.index, range(4))]), width, value_width)

    q, k, v = (
        torch.randn(3, 5, heads + 2 * key_heads, width)
        .to(dtype)
        .split([heads, key_heads, key_heads], 2)
    )
    q, k, v = q[:, :queries], k[:, :tokens], v[:, :tokens, :, :value_width]
    lengths = [4] * 3 if seed % 4 == 0 else [12 - max(tokens, queries), 0, 2]
    pairs = draw.choice((0, width // 2, draw.randint(0, width // 2)))
    angles, interleaved, step = torch.rand(12, pairs) * 6, draw.random() < 0.5, draw.randint(0, 1)
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1).to(draw.choice(FLOATS))
    cos, sin = cos_sin.chunk(2, 1)

    expected, expected_query = stored.double(), q.double()
    for n, length in enumerate(lengths):
        slots, places = length + torch.arange(tokens), length + torch.arange(queries) * step
        keys, values = caches(expected)
        where = table[n, slots // size], slots % size
        values[where] = v[n].double()
        keys[where] = rotated(k[n], cos[slots], sin[slots], interleaved)
        expected_query[n] = rotated(q[n], cos[places], sin[places], interleaved)

    buffer = stored.to(device, copy=True)
    given = None if seed % 4 == 0 else ints(lengths, device)
    ranges = given, None, table.to(device, torch.int32) if seed % 2 else None, 12, lengths[0]
    rotary = (q.to(device), *cos_sin.to(device).chunk(2, 1), interleaved, step) if pairs else ()
    call = Append(*caches(buffer), k.to(device), v.to(device), *ranges, None, *rotary)
    ends, query = append(call)
    assert ends.tolist() == [length + tokens for length in lengths]
    assert_rounded_once(buffer, expected)
    untouched = expected == stored.double()
    assert torch.equal(buffer.cpu()[untouched], stored[untouched])
    if pairs:
        assert_rounded_once(query, expected_query)


@pytest.mark.backends("reference", "sim", "npu")
@pytest.mark.parametrize("first", [1, 9])
def test_an_unchecked_append_writes_only_the_good_sequences(backend, device, first, monkeypatch):
    """As on a card. After the first: a negative length, no room, bad padding, wild pages."""
    monkeypatch.setattr(_Append, "check_addresses", lambda self, call: None)
    caches = torch.zeros(2, 3, 2, 1, 1, device=device)
    new = torch.arange(1.0, 33, device=device).view(2, 8, 2, 1, 1)
    lengths = ints([first, -1, 3, 2**31 - 1, 2, 2, 0, 1], device)
    begins = ints([0, 0, 0, 0, 3, -1, 0, 0], device)
    call = Append(*caches, *new, lengths, begins, ints([[2, 0]] * 6 + [[3, 1], [1, -1]], device), 4)
    ends = write_in_torch(call, lengths, False) if backend == "reference" else append(call)[0]
    assert ends.tolist() == [3 if first == 1 else -1] + [-1] * 7
    expected = [[2, 0, 0, 0, 0, 1], [18, 0, 0, 0, 0, 17]] if first == 1 else [[0] * 6] * 2
    assert caches.flatten(1).tolist() == expected


def test_the_new_tokens_may_be_views_of_the_cache(device):
    caches = torch.arange(16.0, device=device).view(2, 1, 8, 1, 1)
    append(Append(*caches, caches[1, :, :5], caches[0, :, :5], None, None, None, 8, 1))
    assert caches.flatten(1).tolist() == [[0, 8, 9, 10, 11, 12, 6, 7], [8, 0, 1, 2, 3, 4, 14, 15]]


def test_autograd_notices_the_write(device, dtype):
    caches, new = torch.zeros(2, 1, 4, 1, 8).to(device, dtype), torch.ones(1, 1, 1, 8)
    new = new.to(device, dtype)
    product = (caches * new.clone().requires_grad_()).sum()
    flash_attn_with_kvcache(new, *caches, new, new, cache_seqlens=1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_latent_cache_is_appended_to(backend, device, dtype, compiled):
    """The values are the keys' first columns. Pages behind the window have been freed."""
    q, latent = torch.randn(2, 6, 4, 24).to(dtype), torch.randn(2, 6, 1, 24).to(dtype)
    cache, table = torch.zeros(6, 2, 1, 24).to(device, dtype), ints([[4, 1, 2], [0, 5, 3]], device)

    def step(q, new, cache, lengths):
        options = {"cache_seqlens": lengths, "block_table": table, "window_size": (1, 0)}
        return flash_attn_with_kvcache(q, cache, cache[..., :16], new, new[..., :16], **options)

    step, outs = torch.compile(step, fullgraph=True) if compiled else step, []
    for i in range(6):
        if i == 3:
            table[:, 0] = -1
        new = q[:, i : i + 1].to(device), latent[:, i : i + 1].to(device)
        outs.append(step(*new, cache, ints([i, i], device)))
    assert torch.equal(cache.cpu()[[4, 1, 2, 0, 5, 3]].view(latent.shape), latent)
    heads_first = [t.transpose(1, 2) for t in (q, latent, latent[..., :16])]
    assert_agrees(
        [torch.cat(outs, 1).transpose(1, 2)],
        dtype,
        lambda attention: attention(*heads_first, is_causal=True, window=2, enable_gqa=True)[:1],
    )


class TorchOps(TorchDispatchMode):
    """Also sees what runs inside our ops, other than views."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "ascend":
            key = torch.DispatchKey.CPU if args[0].is_cpu else torch.DispatchKey.PrivateUse1
            with self:
                return op.redispatch(torch.DispatchKeySet(key), *args, **kwargs or {})
        if op.namespace == "aten" and not op.is_view:
            self.names.add(op.overloadpacket.__name__)
        return op(*args, **kwargs or {})


@pytest.mark.backends("sim", "npu")
@pytest.mark.parametrize("paged", [False, True])
def test_a_step_is_three_launches_at_most_and_no_torch_op(backend, device, paged):
    q, k, v = torch.randn(3, 2, 1, 2, 64).to(device, torch.bfloat16)
    caches = torch.zeros(2, 2, 2, 1024, 64).to(device, torch.bfloat16).transpose(2, 3)
    options = {"cache_seqlens": 1000}
    if paged:
        lengths, table = ints([1000, 7], device), ints([[1], [0]], device)
        options = {"cache_seqlens": lengths, "block_table": table}
    cos, sin = torch.rand(2, 1024, 32).to(device)
    with sim.record() as launches, TorchOps() as seen:
        flash_attn_with_kvcache(q, *caches, k, v, cos, sin, causal=True, **options)
    # For CPU tensors alone, the op fills in which backend it ran on.
    others = {name for name in seen.names if "empty" not in name}
    assert others == ({"new_full"} if backend == "sim" else set())
    if backend == "sim":
        assert launches[0].kernel == "append"
        assert len(launches) <= 3
        assert launches[0].gm_written_bytes == q.nbytes + k.nbytes + v.nbytes + 2 * 4
