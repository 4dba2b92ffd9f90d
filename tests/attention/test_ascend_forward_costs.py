"""What the Ascend forward costs on the host model, in bfloat16 on 24 cube cores."""

import functools

import pytest
import torch

import torch_ascend_ops as ops
from benchmarks import serving

HBM_BYTES_PER_MICROSECOND = 1.5e6
CUBES_FLOPS_PER_CYCLE = 24 * 2 * 16**3
PREFILL_SCORES = 6 * 2048**2


def modelled(call):
    with ops.use_backend("sim"), ops.sim.record() as launches:
        call()
    return launches


def cycles(launches):
    return sum(launch.cycles for launch in launches)


@functools.cache
def prefill(width):
    torch.manual_seed(0)
    return modelled(lambda: ops.flash_attention(*torch.randn(3, 1, 6, 2048, width).bfloat16()))


def served(step):
    torch.manual_seed(0)
    contest = serving.prepare(step, torch.device("cpu"))
    return contest, modelled(contest.ours)


@pytest.mark.parametrize(("width", "most"), [(128, 130_000), (64, 121_000)])
def test_a_prefill_is_one_launch_with_little_traffic(width, most):
    (launch,) = prefill(width)
    assert launch.cycles <= most
    steps = PREFILL_SCORES / (128 * 512)
    assert launch.gm_read_bytes + launch.gm_written_bytes <= 950 * 1024 * steps


@pytest.mark.parametrize(
    ("name", "most"),
    [("13 queries", 5.5), ("23 queries", 3.5), ("70 queries", 2), ("a tree of 23 queries", 3.5)],
)
def test_a_few_queries_cost_little_more_for_each_score_than_a_prefill(name, most):
    step = serving.STEPS[name]
    _, launches = served(step)
    scores = step.heads * step.queries * step.keys
    assert cycles(launches) / scores <= most * cycles(prefill(128)) / PREFILL_SCORES


def test_mla_keeps_the_cubes_busy():
    contest, launches = served(serving.STEPS["MLA of 128 heads"])
    assert contest.flops / cycles(launches) >= 0.4 * CUBES_FLOPS_PER_CYCLE


@pytest.mark.parametrize("name", ["pages of 16", "short sequences"])
def test_decoding_is_near_the_rate_of_hbm(name):
    step = serving.STEPS[name]
    contest, launches = served(step._replace(batch=step.batch // 2))  # Quicker, and no easier.
    roofline = contest.min_bytes / HBM_BYTES_PER_MICROSECOND * launches[0].megahertz
    assert roofline <= cycles(launches) <= 1.4 * roofline
