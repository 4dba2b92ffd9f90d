"""ring_attention over gloo on loopback. Each world starts once and runs every scenario."""

import datetime
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.utils.flop_counter import FlopCounterMode

from torch_ascend_ops import ring_attention, sim, use_backend
from torch_ascend_ops._attention.frontends import ring

from .oracle import assert_matches, oracle, qkv


def compare(
    group=None, tokens=(9, 9), dtype=torch.float32, kv_heads=4, call=None, zigzag=False, **options
):
    """This rank's output and gradients, against its slice of float64 over the whole sequence."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    torch.manual_seed(0)
    whole = qkv(tokens[0] * ranks, tokens[1] * ranks, kv_heads=kv_heads, dtype=dtype)
    exact = [t.double().requires_grad_() for t in whole]
    expected = oracle(*exact, **options)[0]
    grad = torch.randn(expected.shape).to(dtype)
    expected = [expected, *torch.autograd.grad(expected, exact, grad.double())]

    def mine(tensor):
        if not zigzag:
            return tensor.tensor_split(ranks, -2)[rank]
        slices = tensor.tensor_split(2 * ranks, -2)
        return torch.cat([slices[rank], slices[-1 - rank]], -2)

    inputs = [mine(t).requires_grad_() for t in whole]
    out = (call or ring_attention)(*inputs, group=group, zigzag=zigzag, **options)
    assert out.dtype == dtype
    assert_matches([out, *torch.autograd.grad(out, inputs, mine(grad))], list(map(mine, expected)))


def values_and_gradients():
    for is_causal in False, True:
        compare(is_causal=is_causal)
        compare(is_causal=is_causal, kv_heads=2, enable_gqa=True, scale=0.7)
        compare(is_causal=is_causal, dtype=torch.bfloat16)  # One rounding, however many ranks.
        compare(is_causal=is_causal, tokens=(1, 1))
        compare(is_causal=is_causal, tokens=(6, 6), kv_heads=2, enable_gqa=True, zigzag=True)
    compare(tokens=(3, 20))
    compare(call=torch.compile(ring_attention, backend="eager"), is_causal=True)


def balance():
    """With zigzag, each rank attends to its own keys and to half of every other pair of slices."""
    with FlopCounterMode(display=False) as counter:
        ring_attention(*qkv(6, 6), is_causal=True, zigzag=True)
    scores = 6 * 6 + (dist.get_world_size() - 1) * 6 * 3
    assert counter.get_total_flops() == 2 * (2 * 4 * scores) * (8 + 5)


def other_backends():
    with use_backend("reference"):
        compare(is_causal=True)
    with use_backend("sim"), sim.record() as launches:
        compare(is_causal=True)
    assert launches


def subgroups():
    """Ranks 0, 2 and 1, 3: a rank's place in its group is not its global rank."""
    groups = [dist.new_group(list(range(first, dist.get_world_size(), 2))) for first in (0, 1)]
    compare(groups[dist.get_rank() % 2], is_causal=True)
    with pytest.raises(ValueError, match="group must include the caller"):
        ring_attention(*qkv(), group=groups[1 - dist.get_rank() % 2])


def disagreement():
    last = dist.get_rank() == dist.get_world_size() - 1
    with pytest.raises(ValueError, match="must agree on length of key"):
        ring_attention(*qkv(kv_len=13 + last))
    with pytest.raises(ValueError, match="must agree on is_causal"):
        ring_attention(*qkv(5, 5), is_causal=last)
    with pytest.raises(ValueError, match="must agree on need for gradients"):
        ring_attention(*(t.requires_grad_(last) for t in qkv()))


def overlap():
    """Each transfer starts before the attention that it hides behind, and is awaited after it."""
    events = []
    start, attend = dist.batch_isend_irecv, ring.merged

    def starting(transfers):
        events.append("start")
        return [*start(transfers), mock.Mock(wait=lambda: events.append("wait"))]

    def attending(*args):
        events.append("attend")
        return attend(*args)

    with (
        mock.patch.object(dist, "batch_isend_irecv", starting),
        mock.patch.object(ring, "merged", attending),
    ):
        ring_attention(*qkv())
    assert events == ["start", "attend", "wait"] * (dist.get_world_size() - 1) + ["attend"]


def refusals():
    with pytest.raises(ValueError, match="slices of query and key of one length"):
        ring_attention(*qkv(3, 4), is_causal=True)
    with pytest.raises(ValueError, match="zigzag needs two equal slices, got 3 tokens"):
        ring_attention(*qkv(3, 3), is_causal=True, zigzag=True)
    inputs = [t.requires_grad_() for t in qkv()]
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(ring_attention(*inputs).sum(), inputs, create_graph=True)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda *args: ring_attention(*args).sum())(*qkv())


def run_rank(rank, ranks, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, ranks, rank)
    for scenario in (
        values_and_gradients,
        balance,
        other_backends,
        subgroups,
        disagreement,
        overlap,
        refusals,
    ):
        scenario()
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [2, 4])
def test_across_ranks(ranks, tmp_path):
    mp.spawn(run_rank, (ranks, tmp_path / "store"), ranks)


def test_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ring_attention(*qkv())
