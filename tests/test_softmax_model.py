"""What the softmax kernel costs on the host model, whose cycles do not depend on the machine."""

import pytest
import torch

import torch_ascend_ops as ops


@pytest.mark.parametrize("cube_cores", [20, 24])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_tile_runs_near_the_roofline(dtype, cube_cores):
    x, column = torch.randn(4096, 1024).to(dtype), torch.ones(4096, 1)
    with ops.use_backend("sim"), ops.sim.record(cube_cores=cube_cores) as launches:
        ops.softmax_flashv2(x, in_sum=column, in_max=column)
    (launch,) = launches
    assert launch.cores == 2 * cube_cores
    assert launch.gm_read_bytes == x.nbytes + 2 * column.nbytes
    assert launch.gm_written_bytes == x.nbytes + 3 * column.nbytes
    assert launch.roofline_cycles <= launch.cycles <= 1.3 * launch.roofline_cycles
