"""What the vector kernels cost on the host model, whose cycles do not depend on the machine."""

import pytest
import torch

import torch_ascend_ops as ops

pytestmark = pytest.mark.parametrize("cube_cores", [20, 24])


def assert_efficient(call, least_bytes, cube_cores):
    with ops.use_backend("sim"), ops.sim.record(cube_cores=cube_cores) as launches:
        call()
    assert launches[0].cores == 2 * cube_cores
    traffic = sum(launch.gm_read_bytes + launch.gm_written_bytes for launch in launches)
    assert least_bytes <= traffic <= 1.05 * least_bytes
    roofline = sum(launch.roofline_cycles or 0 for launch in launches)
    assert roofline <= sum(launch.cycles for launch in launches) <= 1.3 * roofline


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_softmax(dtype, cube_cores):
    x, column = torch.randn(4096, 1024).to(dtype), torch.ones(4096, 1)
    least = 2 * x.nbytes + 5 * column.nbytes
    assert_efficient(
        lambda: ops.softmax_flashv2(x, in_sum=column, in_max=column), least, cube_cores
    )


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("op", [ops.argmax, ops.reduce_sum, ops.reduce_max])
def test_along_an_axis(op, dim, cube_cores):
    x = torch.randn(4096, 1024)
    assert_efficient(lambda: op(x, dim), x.nbytes + op(x, dim).nbytes, cube_cores)


@pytest.mark.parametrize("exponent", [-0.5, 1.7])
def test_pows(exponent, cube_cores):
    x = torch.rand(4096, 1024)
    assert_efficient(lambda: ops.pows(x, exponent), 2 * x.nbytes, cube_cores)
