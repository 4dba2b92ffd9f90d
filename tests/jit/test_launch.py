"""Kernel.launch on the host model: arguments, kinds of kernel, and what goes wrong."""

import ctypes
import json
import platform
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from torch_ascend_ops import jit, sim

from .conftest import KERNELS, place


class Shape(ctypes.Structure):
    _fields_ = (("rows", ctypes.c_int32), ("cols", ctypes.c_int64), ("scale", ctypes.c_float))


def echo_arguments():
    scalars = -128, 65535, -(2**40), 2**63, True, 0.5, -1.5, 3
    return [torch.zeros(13, dtype=torch.float64), *scalars, Shape(3, 2**33, 0.25), 1, None]


@pytest.mark.parametrize("form", [Shape, bytes])
def test_every_kind_of_argument_arrives(kernels, form):
    arguments = echo_arguments()
    if form is bytes:
        arguments[9], arguments[2] = bytes(arguments[9]), np.uint16(65535)
    kernels["Echo"].launch(np.int64(1), *arguments)
    assert arguments[0].tolist() == [*arguments[1:9], 0.25, 3, 2**33, 1, 1]


@pytest.mark.parametrize(
    ("index", "value", "error", "message"),
    [
        (0, 1234, TypeError, r"argument 1 \(double\*\) must be a tensor or None, got int"),
        (0, torch.zeros(13), TypeError, "cannot point into a tensor of torch.float32"),
        (0, torch.zeros(13).double().to_sparse(), TypeError, "plain dense tensor"),
        (11, torch.zeros(13, device="meta"), ValueError, "on the CPU or an NPU, got meta"),
        (11, torch.zeros(2, dtype=torch.cfloat).conj(), ValueError, "as they are"),
        (11, torch._efficientzerotensor(4), ValueError, "as they are"),
        (1, 128, ValueError, r"argument 2 \(int8_t\) must be from -128 to 127, got 128"),
        (2, -1, ValueError, "from 0 to 65535"),
        (3, 1.0, TypeError, "must be an integer, got float"),
        (3, torch.tensor(1), TypeError, "must be an integer, got Tensor"),
        (5, 2, ValueError, "from 0 to 1"),
        (6, "1", TypeError, "must be a number, got str"),
        (6, 10**400, ValueError, "must be at most"),
        (7, 70000.0, ValueError, r"\(half\) must be at most 65504"),
        (9, b"short", ValueError, "must have 24 bytes, got 5"),
        (9, 24, TypeError, "must be bytes or a ctypes.Structure"),
    ],
)
def test_a_wrong_argument_is_named(kernels, index, value, error, message):
    arguments = echo_arguments()
    arguments[index] = value
    with pytest.raises(error, match=f"^Echo: .*{message}"):
        kernels["Echo"].launch(1, *arguments)


def test_wrong_counts(kernels):
    x = torch.zeros(64)
    with pytest.raises(TypeError, match=r"takes 3 arguments \(float\*, float\*, float\), got 2"):
        kernels["Add"].launch(1, x, x)
    with pytest.raises(TypeError, match="blocks must be an integer, got Tensor"):
        kernels["Add"].launch(x, x, 1.0)
    for blocks in (0, 65536):
        with pytest.raises(ValueError, match="blocks must be from 1 to 65535"):
            kernels["Add"].launch(blocks, x, x, 1.0)


def test_blocks_queue_for_the_cores(kernels, tmp_path):
    x, y = torch.randn(2, 120, 64)
    with sim.record(cube_cores=20, trace=tmp_path / "trace.json") as launches:
        for blocks in (40, 120):
            kernels["Add"].launch(blocks, x, y, 2)
    assert torch.equal(y, (x + 2).square())
    once, thrice = launches
    assert (thrice.kernel, thrice.cores, thrice.gm_read_bytes) == ("Add", 40, x.nbytes)
    assert thrice.roofline_cycles is None
    assert thrice.pipe_cycles["V"] == 3 * once.pipe_cycles["V"]
    assert thrice.startup_cycles == once.startup_cycles
    assert 2.5 < (thrice.cycles - once.startup_cycles) / (once.cycles - once.startup_cycles) < 3.5
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len({event["pid"] for event in events}) == 40


def test_strict_rules_give_no_credit_for_bishengs_barriers():
    strict = jit.load(KERNELS, "Add", defines={"ASCEND_OPS_STRICT": True})
    x = torch.zeros(49, 64)
    with pytest.raises(RuntimeError, match=rf"{place('squares')} Mul: .*\[race\]"):
        strict.launch(1, x, x, 1)
    with pytest.raises(RuntimeError, match="blocks must be from 1 to 48, got 49"):
        strict.launch(49, x, x, 1)


@pytest.mark.parametrize(
    ("name", "cubes", "vectors"),
    [
        *[("Vector", 0, 1), ("Mix01", 0, 1), ("Cube", 1, 0), ("Mix10", 1, 0), ("StatedCube", 1, 0)],
        *[("Mix11", 1, 1), ("Mix12", 1, 2), ("StatedMix", 1, 2)],
    ],
)
def test_a_marker_picks_the_cores(kernels, name, cubes, vectors):
    out = torch.zeros(16, 8, dtype=torch.int64)
    kernels[name].launch(3, out)
    expected = [[1, block, 3, 1] for block in range(3 * cubes)]
    expected += [[2, core // vectors, 3, vectors] for core in range(3 * vectors)]
    assert out[out[:, 0] > 0, :4].tolist() == expected


def test_cores_that_wait_for_each_other_must_fit_the_chip(kernels):
    kernels["Meet"].launch(48)
    with pytest.raises(RuntimeError, match=rf"{place('meets')}.*later blocks.*\[deadlock\]"):
        kernels["Meet"].launch(49)
    with pytest.raises(RuntimeError, match=r"from 1 to 24, got 25 \[launch\]"):
        kernels["Mix11"].launch(25, None)


@pytest.mark.parametrize(
    ("blocks", "at", "pitch", "rule"),
    [(1, 32, 0, "global-bounds"), (1, -1, 0, "global-bounds"), (2, 0, 1, "cache")],
)
def test_plain_pointers_are_checked(kernels, blocks, at, pitch, rule):
    whole = torch.zeros(64, dtype=torch.int32)
    with pytest.raises(RuntimeError, match=rf"{place('pokes')} .*\[{rule}\]"):
        kernels["Poke"].launch(blocks, whole[16:48], at, pitch)
    assert whole.sum() == blocks - 1


def test_a_null_pointer_is_found_at_its_line(kernels):
    with pytest.raises(RuntimeError, match=place("pokes")):
        kernels["Poke"].launch(1, None, 0, 0)


def test_a_view_is_passed_where_it_lies(kernels):
    x = torch.zeros(2, 128)
    kernels["Add"].launch(1, x[1, 64:], x[0, :64], 3)
    assert x.sum() == x[0, :64].sum() == 9 * 64
    with pytest.raises(RuntimeError, match=rf"{place('reads x')} DataCopy: .*\[global-bounds\]"):
        kernels["Add"].launch(1, x[1, ::2], x[0], 3)


def test_autograd_learns_of_what_was_written(kernels):
    x = torch.ones(64, requires_grad=True)
    read, written = x.exp(), x.exp()
    kernels["Add"].launch(1, read, written, 1)
    read.sum().backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        written.sum().backward()


@pytest.mark.parametrize(
    ("how", "message"),
    [
        pytest.param(
            0,
            f"{place('divides')} .*division by zero",
            marks=pytest.mark.skipif(platform.machine() != "x86_64", reason="Arm gives 0"),
        ),
        (1, f"{place('traps')} the kernel crashed here"),
        (2, "ran out of stack"),
        (3, "Aborted"),
    ],
    ids=["division", "trap", "recursion", "abort"],
)
def test_a_crash_names_the_kernel_and_python_goes_on(kernels, how, message):
    out = torch.zeros(1, dtype=torch.int32)
    with pytest.raises(RuntimeError, match=rf"{message}.*\[crash\] \(Crash, vector core 1\)"):
        kernels["Crash"].launch(2, out, how, 0)
    kernels["Crash"].launch(2, out, 0, 2)
    assert out == 3


@pytest.mark.parametrize("by_pointer", [False, True])
def test_polling_lets_the_writer_run(kernels, by_pointer):
    flag = torch.zeros(16, dtype=torch.int32)
    kernels["Poll"].launch(2, flag, 1, by_pointer)
    assert flag[0] == 1


def test_polling_for_a_block_that_cannot_come_is_reported(kernels):
    with pytest.raises(RuntimeError, match=rf"{place('polls')} .*polls.*\[deadlock\]"):
        kernels["Poll"].launch(2, torch.zeros(16, dtype=torch.int32), 2, False)


def test_many_passes_over_an_array_are_not_polling(kernels):
    data = torch.ones(256, dtype=torch.int32)
    kernels["Reread"].launch(1, data, 256, 4200)
    assert data[0] == 256 * 4200 > 2**20


@pytest.mark.parametrize("with_calls", [False, True])
def test_ctrl_c_stops_an_endless_kernel(kernels, with_calls):
    main = threading.main_thread().ident
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.2, signal.pthread_kill, (main, signal.SIGINT))
    try:
        timer.start()
        start = time.process_time()
        with pytest.raises(KeyboardInterrupt):
            kernels["Endless"].launch(2, with_calls)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)
    assert time.process_time() - start < 1.2
    kernels["Meet"].launch(2)


def test_threads_with_small_stacks_keep_their_own_crashes(kernels):
    def job(how):
        try:
            return kernels["Crash"].launch(2, torch.zeros(1, dtype=torch.int32), how, 1)
        except RuntimeError as error:
            return "[crash]" in str(error)

    previous = threading.stack_size(64 << 10)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(job, [0, 1] * 8)) == [None, True] * 8
    finally:
        threading.stack_size(previous)
