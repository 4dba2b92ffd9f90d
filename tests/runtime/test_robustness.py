"""Every op in the places where real programs call it."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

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
