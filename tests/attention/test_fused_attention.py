"""torch.ops.ascend.fused_attention against float64, and the promises that it makes."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from torch_ascend_ops import flash_attention

from .oracle import assert_agrees, assert_matches, check, qkv
from .problems import check_problem, fused, make_problem, random_problem, results

EVERY_GRADIENT = ("query", "key", "value", "sinks", "mask", "alibi_slopes")
READS_ONE = '[[["operand","float",[],0,null]],0,null]'


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def kernel_dtypes(backend):
    return (torch.float32, torch.float16, torch.bfloat16)[backend in ("sim", "npu") :]


@pytest.mark.kernels
def test_random_problems(device, backend):
    for seed in range(40):
        check_problem(random_problem(seed, dtypes=kernel_dtypes(backend)), device)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.kernels
def test_masks_and_slopes_get_their_gradients(device, dtype):
    for seed in range(20):
        problem = random_problem(seed, dtypes=[dtype], max_queries=9, max_keys=14)
        check_problem(problem, device, EVERY_GRADIENT)


@pytest.mark.parametrize(
    "dtype", [pytest.param(torch.float32, marks=pytest.mark.slow_path), torch.half]
)
def test_any_strides(device, dtype):
    problem = make_problem([9, 9], [20, 20], heads=4, key_heads=2, dtype=dtype)
    problem["query"] = problem["query"].mT.contiguous().mT
    problem["key"] = torch.randn(1, 2, 20, 32).to(dtype)[..., ::2].expand(2, -1, -1, -1)
    problem["value"] = problem["value"][:, :, :1].expand(-1, -1, 20, -1)
    problem["key_ends"] = ints(20, 0, 7)[::2]
    for mask in (torch.randn(1, 1, 20, 9).double().mT, torch.rand(2, 1, 9, 1) < 0.5):
        check_problem(problem | {"mask": mask, "sinks": torch.randn(8).double()[::2]}, device)


@pytest.mark.parametrize(
    "change",
    [
        {"query_bounds": ints(2), "key_bounds": ints(0)},
        {"block_table": ints([]), "key_ends": ints(0)},
        {"block_table": ints([7]), "key_ends": ints(0), "key": torch.ones(0, 1, 4, 16)},
    ],
)
def test_no_sequences_and_no_pages(device, change):
    problem = make_problem([3], [4]) | change
    problem["value"] = problem["key"].clone()
    moved = {name: tensor.to(device) for name, tensor in problem.items()}
    found = results(fused, moved, ("query", "key"))
    assert found.pop("lse").eq(-math.inf).all()
    assert not any(tensor.any() for tensor in found.values())


@pytest.mark.parametrize(
    "options", [{}, *({"score_mod": lambda s, i, j, f=f: f(s)} for f in (torch.sin, torch.tanh))]
)
@pytest.mark.slow_path
def test_a_hidden_nan_key_reaches_no_derivative(device, options):
    def with_nan(q, k, v, mask, **options):
        return flash_attention(q, k.index_fill(2, hidden, math.nan), v, mask, **options)

    hidden, inputs = torch.tensor([2], device=device), [*qkv(), torch.arange(13) != 2]
    check(with_nan, inputs, device, softcap=2.0, **options)
    q, *rest = (tensor.to(device) for tensor in inputs)
    gradient = torch.func.grad(lambda q: with_nan(q, *rest, softcap=2.0, **options).square().sum())
    assert torch.func.grad(lambda q: gradient(q).sum())(q).isfinite().all()
    assert torch.func.jvp(gradient, (q,), (q,))[1].isfinite().all()


@pytest.mark.backends("reference", "cpu")
@pytest.mark.parametrize("options", [{}, {"dropout_p": 0.1}])
def test_keys_are_read_where_they_lie(backend, options):
    """2^30 keys for each of 32 sequences, of which only a window exists."""
    q, (k, v) = torch.randn(32, 2, 1, 64).bfloat16(), torch.randn(2, 1, 1, 1, 64).bfloat16()
    k, v = (tensor.expand(32, 1, 1 << 30, 64) for tensor in (k, v))
    out = flash_attention(q, k, v, q_offset=(1 << 30) - 1, window=(255, 0), **options)
    torch.testing.assert_close(out, v[:, :, :1].expand_as(out), rtol=0.15 if options else 0, atol=0)


def test_an_axis_that_shares_keys_is_not_merged_by_copying():
    q, (k, v) = torch.randn(2, 3, 1, 1, 8), torch.randn(2, 2, 1, 1, 1, 8)
    k, v = (tensor.expand(2, 1, 1, 1 << 30, 8) for tensor in (k, v))
    assert_matches([flash_attention(q, k, v, is_causal=True)], [v[..., :1, :].expand_as(q)])


@pytest.mark.parametrize("options", [{}, {"dropout_p": 0.1}, {"score_mod": lambda s, i, j: s}])
def test_an_absurd_size_is_refused_at_once(device, options):
    small, huge = (torch.ones(1, 8, device=device).expand(n, 8) for n in (4, 1 << 40))
    for inputs in ((huge, small, small), (small, huge, huge)):
        with pytest.raises(ValueError, match=r"at most 2\^30 queries and 2\^30 keys"):
            flash_attention(*inputs, **options)


def test_no_heads(device):
    q, k = (torch.ones(2, heads, 4, 8, device=device, requires_grad=True) for heads in (0, 1))
    out = flash_attention(q, k, k)
    assert out.shape == q.shape
    assert not torch.autograd.grad(out.sum(), k)[0].any()


def test_flops_are_counted_as_for_sdpa():
    def flops(run):
        with FlopCounterMode(display=False) as counter:
            run().sum().backward()
        return counter.get_total_flops()

    q, k, _ = (tensor.requires_grad_() for tensor in qkv())
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        matmul = flops(lambda: F.scaled_dot_product_attention(q, k, k)) // 6
    # A fused backward, torch's included, makes the scores again.
    assert flops(lambda: flash_attention(q, k, k, is_causal=True)) == 7 * matmul
    packed = make_problem([2, 3], [5, 7], queries="packed", keys="paged")
    packed["query"].requires_grad_()
    assert flops(lambda: fused(packed)[0]) == 7 * 2 * 16 * 2 * (2 * 5 + 3 * 7)


@pytest.mark.parametrize("align_ends", [False, True])
def test_a_page_outside_the_diagonals_may_be_gone(device, dtype, align_ends):
    band = {"min_diagonal": -3, "max_diagonal": 2, "align_ends": align_ends}
    problem = make_problem([5], [64], dtype=dtype, **band)
    paged = {name: problem[name].view(4, 1, 16, 16) for name in ("key", "value")}
    table, kept = ints([0, 1, 2, 3]), ints([-1, 9, -1, 3] if align_ends else [0, -1, 9, -1])

    def with_freed_pages(problem):
        return fused(problem | {"block_table": kept.to(device)})

    check_problem(problem | paged | {"block_table": table}, device, run=with_freed_pages)


def test_a_mask_or_a_cache_in_any_layout_is_read_in_place(device, dtype):
    """A copy of either would take 2^30 elements for each row."""
    q, tokens = torch.randn(1, 1, 4, 16).to(device, dtype), 1 << 30
    k = v = torch.randn(1, 1, 1, 16).to(q).expand(1, 1, tokens, 16)
    by_row = torch.tensor([[True], [False], [True], [True]], device=device)
    out = flash_attention(q, k, v, by_row.expand(4, tokens), is_causal=True)
    assert_matches([out], [v[:, :, :4] * by_row])

    cache = torch.randn(1, 1, 16, 4096).to(q).mT
    with torch.profiler.profile(record_shapes=True) as profile:
        out = flash_attention(q, cache, cache, is_causal=True)
    copies = [e.input_shapes[0] for e in profile.events() if e.name == "aten::copy_"]
    assert all(math.prod(shape) < cache.numel() for shape in copies)
    assert_agrees([out], dtype, lambda f: f(q.cpu(), *[cache.cpu()] * 2, is_causal=True)[:1])


def test_whoever_watches_sees_the_op():
    class Dispatch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen(op)
            return op(*args, **kwargs or {})

    class Function(TorchFunctionMode):
        __torch_function__ = Dispatch.__torch_dispatch__

    inputs = qkv()
    flash_attention(*inputs)
    for mode in (Dispatch(), Function()):
        seen = mock.Mock()
        with mode:
            flash_attention(*inputs)
        seen.assert_any_call(torch.ops.ascend.fused_attention.default)
    with torch.profiler.profile() as profile:
        flash_attention(*inputs)
    assert "ascend::fused_attention" in {event.name for event in profile.events()}


def test_tensors_whose_values_are_not_in_their_storage(device, dtype):
    q, k, v = qkv(dtype=dtype, device=device)
    zeros = torch._efficientzerotensor(q.shape, dtype=dtype, device=device)
    assert_matches([flash_attention(zeros, k, v)], [v.float().mean(2, True).expand(-1, -1, 11, -1)])
    assert_matches([flash_attention(q, k, torch._neg_view(v))], [-flash_attention(q, k, v)])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": torch.ones(2, 3, 16)}, ValueError, r"must be \[batch, heads, tokens, width\]"),
        ({"query": torch.ones(2, 2, 3, 16).int()}, TypeError, "query must be float32"),
        ({"query": torch.ones(2, 2, 3, 16).half()}, TypeError, "one dtype"),
        ({"query": torch.ones(2, 2, 3, 8)}, ValueError, "one width"),
        ({"query": torch.ones(1, 2, 3, 16)}, ValueError, "one batch size"),
        ({"value": torch.ones(2, 1, 5, 16)}, ValueError, "differ in width alone"),
        (dict.fromkeys(("key", "value"), torch.ones(2, 3, 4, 16)), ValueError, "must divide"),
        ({"mask": torch.ones(3, 4)}, ValueError, r"4 axes and broadcast to \[2, 2, 3, 4\]"),
        ({"sinks": torch.ones(3)}, ValueError, r"sinks must have shape \[2\]"),
        ({"alibi_slopes": torch.ones(3, 2)}, ValueError, "alibi_slopes must have 2 axes"),
        ({"query_bounds": ints(0, 1, 3)}, ValueError, "packed queries must have a batch of 1"),
        ({"key_bounds": ints(0, 1, 3)}, ValueError, "packed keys must have a batch of 1"),
        ({"key_bounds": ints(0, 1, 3), "key_ends": ints(1, 1)}, ValueError, "excludes"),
        ({"key_ends": torch.tensor([1, 1])}, TypeError, "key_ends must be int32"),
        ({"key_ends": ints(1)}, ValueError, r"key_ends must have shape \[2\]"),
        ({"key_ends": ints(1, 5)}, ValueError, "within 0 to 4, got 0 to 5 for sequence 1"),
        ({"key_begins": ints(-1, 0)}, ValueError, "got -1 to 4 for sequence 0"),
        ({"key_begins": ints(3, 0), "key_ends": ints(2, 2)}, ValueError, "got 3 to 2"),
        ({"block_table": ints(0, 1)}, ValueError, r"block_table must have shape \[2, pages\]"),
        ({"block_table": ints([0], [2])}, ValueError, "from 0 to 1, got 2 for sequence 1"),
        ({"scale": math.nan}, ValueError, "scale must be finite"),
        ({"softcap": 0.0}, ValueError, "softcap must be positive"),
        ({"dropout_p": 0.5}, ValueError, "needs dropout_seeds"),
        ({"program": "[1]"}, ValueError, "cannot read the program"),
        ({"program": READS_ONE}, ValueError, "reads more than the 0 captured"),
        ({"program": READS_ONE, "captured": [torch.ones(1, 1, 1, 5)]}, ValueError, "broadcast to"),
        ({"program": READS_ONE, "captured": [ints([[[1]]])]}, TypeError, "must be float32"),
        ({"blocks": torch.ones(1, 1, 1, 1).byte(), "block_keys": 2}, ValueError, r"\[1, 1, 1, 2\]"),
        ({"blocks": torch.ones(1, 1, 1, 1).byte(), "block_keys": 0}, ValueError, "from 1 to 2"),
        ({"blocks": torch.ones(1, 1, 1, 1).byte(), "key_ends": ints(1, 1)}, ValueError, "excludes"),
    ],
)
@pytest.mark.backends("reference", "cpu")
def test_bad_arguments(backend, change, error, message):
    with pytest.raises(error, match=message):
        fused(make_problem([3, 3], [4, 4]) | change)
