"""torch.ops.ascend.fused_attention against float64."""

import pytest

from .problems import check_problem, random_problem


@pytest.mark.kernels
def test_random_problems(device):
    for seed in range(30):
        check_problem(random_problem(seed), device)
