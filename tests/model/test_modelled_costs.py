"""What the vector kernels cost on the host model, whose cycles do not depend on the machine."""

import zipfile
from itertools import islice

import pytest
import torch

import torch_ascend_ops as ops
from benchmarks import softmax_tile
from benchmarks.calibration import cases, mindstudio

on_both_parts = pytest.mark.parametrize("cube_cores", [20, 24])


def assert_efficient(call, least_bytes, cube_cores):
    with ops.use_backend("sim"), ops.sim.record(cube_cores=cube_cores) as launches:
        call()
    assert launches[0].cores == 2 * cube_cores
    traffic = sum(launch.gm_read_bytes + launch.gm_written_bytes for launch in launches)
    assert least_bytes <= traffic <= 1.05 * least_bytes
    roofline = sum(launch.roofline_cycles for launch in launches)
    cycles = sum(launch.cycles for launch in launches)
    startup = sum(launch.startup_cycles for launch in launches)  # The roofline has none.
    assert roofline <= cycles <= 1.3 * roofline + startup


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@on_both_parts
def test_softmax(dtype, cube_cores):
    x, column = torch.randn(4096, 1024).to(dtype), torch.ones(4096, 1)
    least = 2 * x.nbytes + 5 * column.nbytes
    assert_efficient(
        lambda: ops.softmax_flashv2(x, in_sum=column, in_max=column), least, cube_cores
    )


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("op", [ops.argmax, ops.reduce_sum, ops.reduce_max])
@on_both_parts
def test_along_an_axis(op, dim, cube_cores):
    x = torch.randn(4096, 1024)
    assert_efficient(lambda: op(x, dim), x.nbytes + op(x, dim).nbytes, cube_cores)


def test_16_bit_argmax_along_the_first_axis():
    x = torch.randn(4096, 1024).bfloat16()
    assert_efficient(lambda: ops.argmax(x, 0), x.nbytes + 8 * 1024, 24)


def test_16_bit_softmax_backward():
    x = torch.randn(4096, 1024).bfloat16().requires_grad_()
    with ops.use_backend("sim"):
        y = ops.softmax_flashv2(x).y
    assert_efficient(lambda: y.backward(x.detach()), 3 * x.nbytes, 24)


@pytest.mark.parametrize("exponent", [-0.5, 1.7])
@on_both_parts
def test_pows(exponent, cube_cores):
    x = torch.rand(4096, 1024)
    assert_efficient(lambda: ops.pows(x, exponent), 2 * x.nbytes, cube_cores)


@pytest.mark.parametrize(
    ("type_name", "cann"),
    [
        ("float", [705, 1280, 2305, 1765, 1461, 1297, 1512]),
        ("half", [960, 1660, 3204, 2119, 1911, 1745, 1960]),
    ],
)
def test_the_softmax_tile_function_is_ahead_of_canns(type_name, cann):
    """CANN's cycles are the least that it has taken on the model, with its mask calls free."""
    for ours, theirs in zip(softmax_tile.vector_cycles(type_name), cann, strict=True):
        assert ours < theirs


def test_the_model_is_within_15_percent_of_a_card():
    for row in [*cases.banks(), *islice(cases.scalar(), 2), next(cases.attention())]:
        assert row.modelled_us == pytest.approx(row.measured_us, rel=0.15), row.kernel


def test_the_timings_that_were_set_aside_stay_aside(tmp_path):
    """The published error holds only for this split. Repeats of a call make one case."""
    header = "inputs_shape,inputs_dtype,outputs_shape,outputs_dtype,block_dim,profiling_time\n"
    rows = "".join(
        f'"[[{shape}]]",torch.float16,"[[{shape}]]",torch.float16,1,{us}\n'
        for shape, us in [("1, 3", 1), ("1, 3", 2), ("1, 3", 90), ("1, 6", 5), ("1, 9", 7)]
    )
    with zipfile.ZipFile(tmp_path / "timings.whl", "w") as wheel:
        for number, file in enumerate(mindstudio.ELEMENTWISE_FILES):
            wheel.writestr(mindstudio.FOLDER + file, header + rows * (number == 0))
        found = [(case.measured_us, case.held_out) for case in mindstudio.elementwise(wheel)]
    assert found == [(2, True), (5, False), (7, True)]
