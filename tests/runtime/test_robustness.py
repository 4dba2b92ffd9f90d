"""Every op in the places where real programs call it."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import torch_ascend_ops as ops

ascend = torch.ops.ascend


def every_op(x, packed_weight):
    """One result per op. x is [rows, 256]."""
    quantised = (x * 20).to(torch.int8)
    scales = torch.ones(1, device=x.device), torch.ones(32, device=x.device)
    state = torch.zeros_like(x[:, :1]), torch.zeros_like(x[:, :1])
    return [
        ascend.softmax_flashv2(x)[1],
        ascend.softmax_flashv2_(x.clone(), *state),
        ascend.argmax(x, 1),
        ascend.reduce_sum(x, [0]),
        ascend.reduce_max(x, [1]),
        ascend.pows(x.abs(), 1.7),
        ascend.sparse4to2_quant_matmul(quantised, *packed_weight, *scales, out_dtype=torch.float32),
    ]


class Problem:
    def __init__(self, rows, device="cpu"):
        weight = ops.sparse4to2_prune(torch.randint(-9, 9, (32, 256), dtype=torch.int8))
        self.x = torch.randn(rows, 256).to(device)
        self.packed_weight = [tensor.to(device) for tensor in ascend.sparse4to2_pack(weight)]
        x = self.x.cpu().double()
        top = x.amax(1, keepdim=True)
        self.expected = [
            (x - top).exp().sum(1, keepdim=True),
            (-top.clamp(min=0)).exp(),
            x.argmax(1),
            x.sum(0),
            x.amax(1),
            x.abs() ** 1.7,
            (self.x.cpu() * 20).to(torch.int8).double() @ weight.double().T,
        ]

    def run(self):
        return every_op(self.x, self.packed_weight)

    def check(self, results):
        assert {result.dtype for result in results} == {torch.float32, torch.int64}
        torch.testing.assert_close(
            [result.cpu() for result in results],
            self.expected,
            rtol=2e-5,
            atol=2e-5,
            check_dtype=False,
        )


@pytest.mark.backends("reference", "cpu", "sim")
def test_several_threads_at_once(backend, device):
    def work(problem):
        with ops.use_backend(backend):
            for _ in range(5):
                problem.check(problem.run())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [Problem(rows, device) for rows in (3, 3, 300, 301, 700, 700)]))


@pytest.mark.backends("cpu", "sim")
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_in_forked_data_loader_workers(backend):
    problems = [Problem(1000), Problem(5)]
    problems[0].run()  # The parent's threads are already running when it forks.
    loader = torch.utils.data.DataLoader(
        problems,
        None,
        num_workers=2,
        collate_fn=Problem.run,
        multiprocessing_context="fork",
        timeout=120,
    )
    for problem, results in zip(problems, loader, strict=True):
        problem.check(results)


def test_under_autocast_and_inference_mode(device):
    problem = Problem(20, device)
    with torch.autocast(device.type, torch.bfloat16):
        problem.check(problem.run())
    with torch.inference_mode():
        problem.x = problem.x.clone()
        problem.check(problem.run())


def test_under_other_default_dtypes_and_devices(device):
    x = torch.zeros(2, 4, device=device)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            results = ascend.softmax_flashv2(x)[1], ascend.reduce_mean(x + 1), ascend.pows(x, 0)
    finally:
        torch.set_default_dtype(torch.float32)
    assert [(r.dtype, r.sum().item()) for r in results] == [(torch.float32, n) for n in (8, 1, 8)]


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.backends("cpu", "sim")
def test_memory_does_not_grow(backend):
    problem = Problem(2)
    calls, allowed_per_call = (100_000, 16) if backend == "cpu" else (5_000, 320)

    def run(calls):
        for _ in range(calls // (len(problem.expected) + 2)):
            problem.run()
            ascend.softmax_flashv2(problem.x.detach().requires_grad_())[1].sum().backward()

    run(calls // 10)
    before = resident_bytes()
    run(calls)
    assert resident_bytes() - before < calls * allowed_per_call


def run_program(code):
    root = Path(__file__).parents[2]
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=root, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr


def test_after_a_fork_that_came_before_the_import():
    run_program("""
import os, signal, torch
torch.set_num_threads(2)
x = torch.randn(1024, 1024)
expected = x.argmax(1).tolist()  # Starts torch's threads.
if os.fork() == 0:
    import torch_ascend_ops as ops
    signal.alarm(60)
    os._exit(ops.argmax(x, 1).tolist() != expected)
assert os.wait()[1] == 0
""")


def test_the_first_exponentials_of_a_process_are_accurate():
    """Left to itself, torch gets some of these wrong on a Xeon."""
    run_program("""
import os, torch, torch_ascend_ops
for _ in range(200):
    if os.fork() == 0:
        torch.set_num_threads(4)
        x = torch.rand(256, 256) + 1
        os._exit(int((x.exp() / x.double().exp() - 1).abs().max() > 1e-6))
    assert os.wait()[1] == 0
""")


def test_on_a_small_stack():
    run_program("""
import threading, torch, torch_ascend_ops as ops
from concurrent.futures import ThreadPoolExecutor
from tests.runtime.test_robustness import Problem

problem, tall, heads = Problem(300), torch.rand((1 << 17) - 1, 20), torch.rand(1, 2, 200, 64).half()

def run(backend):
    with ops.use_backend(backend):
        long_axes = ops.reduce_sum(tall, 0), ops.argmax(tall, 0), ops.argmax(tall)
        outs = [ops.flash_attention(*[each] * 3) for each in (heads, heads.bfloat16())]
        return problem.run(), long_axes, outs

threading.stack_size(64 << 10)
for results, long_axes, outs in ThreadPoolExecutor(1).map(run, ["cpu", "sim"]):
    problem.check(results)
    total = tall.double().sum(0).float()
    torch.testing.assert_close(long_axes, (total, tall.argmax(0), tall.argmax()))
    expected = torch.nn.functional.scaled_dot_product_attention(*[heads.float()] * 3)
    torch.testing.assert_close(outs, [expected.half(), expected.bfloat16()])
""")


@pytest.mark.backends("reference", "cpu", "sim")  # torch_npu makes no such tensors.
def test_a_zero_tensor_has_no_storage_and_counts_as_zeros(device):
    problem = Problem(4, device)
    x = problem.x.requires_grad_()
    (zeros,) = torch.autograd.grad(x.sgn(), x, torch.ones_like(x))
    assert zeros._is_zerotensor()
    outputs = [
        ops.softmax_flashv2(zeros).sum,
        ops.reduce_max(zeros),
        ops.pows(zeros, 0),
        ops.argmax(zeros),
    ]
    assert [output.unique().tolist() for output in outputs] == [[256], [0], [1], [0]]
    for y in (ops.softmax_flashv2(x).y, ops.pows(x, 3)):
        assert not torch.autograd.grad(y, x, zeros)[0].any()


@pytest.mark.backends("cpu", "sim")
def test_a_freed_tensor_is_refused(backend):
    x, total, top = torch.randn(4, 9), torch.rand(4, 1), torch.randn(4, 1)
    top.untyped_storage().resize_(0)  # As sharded training does between steps.
    with pytest.raises(RuntimeError, match="in_max has 4 elements but no storage"):
        ops.softmax_flashv2(x, in_sum=total, in_max=top)


@pytest.mark.parametrize("integer", [np.int64, np.int32, np.uint8])
def test_numpy_integers(integer):
    x, one = torch.randn(3, 8), integer(1)
    for dim in (one, [one], (integer(0), one)):
        for ours, theirs in [
            (ops.reduce_sum, torch.sum),
            (ops.reduce_mean, torch.mean),
            (ops.reduce_max, torch.amax),
            (ops.reduce_min, torch.amin),
        ]:
            torch.testing.assert_close(ours(x, dim), theirs(x, dim))
    assert torch.equal(ops.argmax(x, one), x.argmax(1))
    assert torch.equal(ops.pows(x, integer(2)), x * x)
    assert torch.equal(ops.softmax_flashv2(x, valid_cols=one).max, x[:, :1])
    weight = ops.sparse4to2_prune((x * 9).to(torch.int8))
    assert torch.equal(
        ops.sparse4to2_unpack(*ops.sparse4to2_pack(weight), integer(3), integer(8)), weight
    )
    assert ops.Sparse4to2Linear(integer(200), integer(250))(torch.ones(200)).shape == (250,)
