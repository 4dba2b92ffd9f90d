"""Attention on DTensors over gloo on loopback. The ranks start once and run every scenario."""

import copy
import datetime
import os
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils.flop_counter import FlopCounterMode

import torch_ascend_ops as ops
from torch_ascend_ops import flash_attn as fa

from .oracle import assert_matches, oracle, qkv, with_gradients

BATCH, HEADS, TOKENS, WHOLE = Shard(0), Shard(1), Shard(2), Replicate()


def spread(mesh, tensor, *placements):
    return distribute_tensor(tensor.detach(), mesh, placements, src_data_rank=None)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def compare(mesh, function, tensors, placements, expected=None):
    """Against `expected` in float64, or else `function` itself on the reference backend.

    Each tensor has a placement for each axis of the mesh, or None to stay a plain tensor.
    """
    exact = [t.double().requires_grad_() for t in tensors]
    given = [
        (t.clone() if p is None else spread(mesh, t, *p if mesh.ndim > 1 else [p])).requires_grad_()
        for t, p in zip(tensors, placements, strict=True)
    ]
    with torch.random.fork_rng():
        expected = with_gradients((expected or function)(*exact), exact)
    outputs = function(*given)
    assert_matches(list(map(whole, with_gradients(list(map(whole, outputs)), given))), expected)
    return outputs


def sdpa(*tensors, **options):
    return ops.flash_attention(*tensors, enable_gqa=True, return_lse=True, **options)


def causal(attention):
    return lambda *tensors: attention(*tensors, is_causal=True)


def grouped_oracle(*tensors, **options):
    return oracle(*tensors, enable_gqa=True, **options)


def placements(mesh):
    for heads, kv_heads, given, result in (
        (4, 4, [BATCH] * 3, BATCH),
        (4, 2, [HEADS] * 3, HEADS),
        (3, 3, [HEADS] * 3, HEADS),
        (1, 1, [HEADS] * 3, HEADS),  # One rank has nothing.
        (4, 1, [HEADS, WHOLE, WHOLE], HEADS),
        (6, 3, [HEADS] * 3, HEADS),  # A group lies on both ranks.
        (4, 2, [WHOLE, HEADS, BATCH], HEADS),
        (4, 2, [TOKENS] * 3, WHOLE),
    ):
        tensors = qkv(heads=heads, kv_heads=kv_heads)
        out, lse = compare(mesh, causal(sdpa), tensors, given, causal(grouped_oracle))
        assert out.placements == lse.placements == (result,)
    q, k, v = qkv()
    halves = [DTensor.from_local(t / 2, mesh, [Partial()]) for t in (q, k, v)]
    assert_matches(map(whole, sdpa(*halves)), oracle(q, k, v))


def each_rank_does_its_share_alone(mesh):
    for placement in BATCH, HEADS:
        tensors = [spread(mesh, t, placement).requires_grad_() for t in qkv(kv_heads=2)]
        with CommDebugMode() as traffic:
            out = torch.ops.ascend.fused_attention(*tensors)[0]
            grads = torch.autograd.grad(out, tensors, out)
        assert not traffic.get_total_counts()
        assert {tensor.placements for tensor in (out, *grads)} == {(placement,)}
        with torch.inference_mode(), FlopCounterMode(display=False) as counter:
            assert torch.equal(sdpa(*map(torch.clone, tensors))[0].to_local(), out.to_local())
        assert counter.get_total_flops() == 2 * (4 * 11 * 13) * (8 + 5)


def masks_and_sinks(mesh):
    def with_sinks(attention):
        return lambda *tensors: attention(*tensors[:4], sinks=tensors[4])

    for split, shape, others in (
        (HEADS, (2, 4, 11, 13), [HEADS, HEADS]),
        (HEADS, (2, 1, 1, 13), [None, None]),
        (BATCH, (4, 11, 13), [WHOLE, None]),
        (BATCH, (2, 1, 11, 13), [None, WHOLE]),
    ):
        tensors = [*qkv(), torch.randn(shape), torch.randn(4)]
        others[1] = Shard(0) if others[1] == HEADS else others[1]
        compare(mesh, with_sinks(sdpa), tensors, [split] * 3 + others, with_sinks(oracle))
        mask = torch.rand(shape) < 0.7
        compare(mesh, lambda *t, mask=mask: sdpa(*t, mask), qkv(), [split] * 3)


def dropout(mesh):
    for split in BATCH, HEADS:
        compare(mesh, lambda *t: sdpa(*t, dropout_p=0.5), qkv(), [split] * 3)
    tensors = [spread(mesh, t, WHOLE) for t in qkv()]
    with torch.random.fork_rng():
        torch.manual_seed(dist.get_rank())
        mine = sdpa(*tensors, dropout_p=0.5)[0].to_local()
    assert torch.equal(*DTensor.from_local(mine[None], mesh, [Shard(0)]).full_tensor())


def flash_attn(mesh):
    bounds, table = torch.tensor([0, 4, 11]).int(), torch.tensor([[1, 0], [1, 1]]).int()
    options = {"causal": True, "return_attn_probs": True}

    def dense(q, k, v, slopes):
        return fa.flash_attn_func(q, k, v, alibi_slopes=slopes, **options)[:2]

    def packed(qkv, slopes):
        return fa.flash_attn_varlen_qkvpacked_func(qkv, bounds, 7, alibi_slopes=slopes, **options)[
            :2
        ]

    def paged(q, k, v):
        return [
            fa.flash_attn_with_kvcache(q, k, v, cache_seqlens=2 * bounds[1:], block_table=table)
        ]

    tensors = [t.transpose(1, 2).contiguous() for t in qkv(kv_heads=2)]
    for split in Shard(0), Shard(2):
        compare(mesh, dense, [*tensors, torch.rand(4)], [split] * 3 + [Shard(0)])
        compare(mesh, dense, [*tensors, torch.rand(2, 4)], [split] * 3 + [None])
        compare(mesh, paged, tensors, [split] * 3)
    for split in Shard(0), Shard(2):
        compare(mesh, packed, [torch.randn(11, 3, 4, 8), torch.rand(2, 4)], [split, None])


def biased(q, k, v, bias):
    def score_mod(score, b, h, i, j):
        return score * (1 + h) / (2 + b) + bias[h, j] + bias[b, (i - j).abs()]

    return ops.flex_attention(q, k, v, score_mod, BLOCKS, return_lse=True)


BLOCKS = create_block_mask(lambda b, h, i, j: i + 2 * h >= j - b, 2, 4, 11, 13, "cpu", 4)


def variants(mesh):
    """A mod sees the batch entry and the head of the whole tensor."""
    for split, bias in (BATCH, None), (HEADS, None), (HEADS, Shard(0)):
        compare(mesh, biased, [*qkv(), torch.randn(4, 13)], [split] * 3 + [bias])
    slopes = torch.rand(4, 1, 1)
    compare(mesh, lambda *t: sdpa(*t, score_mod=lambda s, i, j: s + slopes * j), qkv(), [HEADS] * 3)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (torch.nn.Linear(16, n) for n in (16, 8, 8, 16))

    def forward(self, x):
        q, k, v = (f(x).unflatten(2, (-1, 4)).transpose(1, 2) for f in (self.q, self.k, self.v))
        out = ops.flash_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.o(out.transpose(1, 2).view(*x.shape[:2], -1))


def tensor_parallel(mesh):
    block, x = Block(), torch.randn(2, 7, 16)
    plan = {name: ColwiseParallel(use_local_output=False) for name in "qkv"}
    parallel = parallelize_module(copy.deepcopy(block), mesh, plan | {"o": RowwiseParallel()})
    expected = with_gradients([block.double()(x.double())], list(block.parameters()))
    assert_matches(map(whole, with_gradients([parallel(x)], list(parallel.parameters()))), expected)


def activated(mesh):
    def attention(*tensors):
        return [torch.nn.functional.scaled_dot_product_attention(*tensors, enable_gqa=True)]

    tensors = [*qkv(kv_heads=2), torch.randn(4, 11, 13)]
    with ops.activate():
        compare(mesh, attention, tensors, [HEADS] * 3 + [None], lambda *t: grouped_oracle(*t)[:1])


def compiled(mesh):
    function = torch.compile(biased, backend="aot_eager", fullgraph=True)
    compare(mesh, function, [*qkv(), torch.randn(4, 13)], [HEADS] * 3 + [Shard(0)], biased)


def a_shared_cache(mesh):
    """Rank 1 compiles after rank 0 has stored its code, which reads other heads of the mask."""
    tensors, mask = qkv(), torch.randn(4, 11, 13)
    given = [spread(mesh, t, HEADS) for t in tensors]
    for rank in range(mesh.size()):
        if rank == dist.get_rank():
            outputs = torch.compile(sdpa, fullgraph=True)(*given, mask)
        dist.barrier()
    assert_matches(map(whole, outputs), oracle(*tensors, mask))


def two_axes(mesh):
    grid = init_device_mesh("cpu", (2, mesh.size() // 2))
    for split in (BATCH, HEADS), (HEADS, HEADS), (WHOLE, BATCH):
        tensors = [*qkv(kv_heads=2), torch.randn(4, 11, 13)]
        compare(grid, lambda *t: sdpa(*t, dropout_p=0.3), tensors, [split] * 3 + [None])


def refusals(mesh):
    plain = qkv(8, 8)
    q, k, v = (spread(mesh, t, HEADS) for t in plain)
    with pytest.raises(TypeError, match="query, key and value must be"):
        sdpa(q, *plain[1:])
    with pytest.raises(TypeError, match="query, key and value must be"):
        sdpa(*plain, q @ k.mT)
    with pytest.raises(NotImplementedError, match="on DTensors"):
        sdpa(q, k, v, score_mod=lambda s, i, j: s + s.flip(-3))
    with pytest.raises(TypeError, match="to_local"):
        ops.ring_attention(q, k, v)
    with pytest.raises(RuntimeError, match="to_local"):
        fa.flash_attn_with_kvcache(q, k, v, k, v, cache_seqlens=0)


SCENARIOS = (
    *(placements, each_rank_does_its_share_alone, masks_and_sinks, dropout, flash_attn, variants),
    *(tensor_parallel, activated, compiled, a_shared_cache, two_axes, refusals),
)


def run_rank(rank, ranks, store, scenarios):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.simplefilter("error", ops.SlowPathWarning)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, ranks, rank)
    mesh = init_device_mesh("cpu", (ranks,))
    for scenario in scenarios:
        torch.manual_seed(0)
        scenario(mesh)
    dist.destroy_process_group()


def test_on_two_ranks(tmp_path):
    mp.spawn(run_rank, (2, tmp_path / "store", SCENARIOS), 2)


def test_importing_the_package_does_not_import_dtensor():
    code = "import sys, torch_ascend_ops; sys.exit('torch.distributed.tensor' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
