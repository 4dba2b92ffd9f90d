"""The values of the three softmax ops, on every backend, against float64."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_ascend_ops as ops

from .oracle import DTYPES, FORMS, INF, assert_step, from_nz, make_state, to_nz

pytestmark = pytest.mark.kernels

step = torch.ops.ascend.softmax_flashv2
step_with_tile_max = torch.ops.ascend.softmax_flashv2_tile_max
step_in_place = torch.ops.ascend.softmax_flashv2_

# Around a block, a repeat, the repeat stride's reach, the 255 repeats of an instruction and UB.
SHAPES = [
    (1, 1), (3, 7), (9, 8), (5, 63), (2, 3, 64), (17, 65), (248, 65), (7, 200), (33, 257),
    (100, 512), (6, 1000), (3, 2040), (3, 2049), (2, 5000), (13000, 5), (2, 16390),
    (1, 40001), (11,),
]  # fmt: skip
NZ_SHAPES = [(1, 16), (5, 32), (2, 3, 19, 48), (300, 16), (600, 112), (9, 1040), (11, 4112)]


def scores(shape, dtype, device):
    return (3 * torch.randn(shape)).to(device, dtype)


def run_and_check(x, state, layout="nd", valid_cols=None, in_place=False):
    """Takes x as ND in either case."""
    tile = to_nz(x) if layout == "nz" else x
    options = {"layout": layout, "valid_cols": valid_cols}
    before = [t if t is None else t.clone() for t in (x, *state)]
    if in_place:
        y, *statistics = tile, *state, step_in_place(tile, *state, **options)
    else:
        y, *statistics = step_with_tile_max(tile, *state, **options)
        for now, then in zip((x, *state), before, strict=True):
            torch.testing.assert_close(now, then, rtol=0, atol=0, equal_nan=True)
    assert_step((from_nz(y) if layout == "nz" else y, *statistics), *before, valid_cols)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("layout", "shape"), [("nd", s) for s in SHAPES] + [("nz", s) for s in NZ_SHAPES], ids=str
)
def test_shapes(device, dtype, layout, shape):
    x = scores(shape, dtype, device)
    run_and_check(x, (None, None), layout)
    valid_cols = shape[-1] * 2 // 3
    x[..., valid_cols:] = math.nan
    run_and_check(x, make_state(shape[:-1], "plain", dtype, device), layout, valid_cols)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("form", FORMS[1:])
@pytest.mark.parametrize("dtype", DTYPES)
def test_state_forms(device, dtype, form, in_place):
    for shape in [(2, 21, 48), (1, 20000)]:
        state = make_state(shape[:-1], form, dtype, device)
        run_and_check(scores(shape, dtype, device), state, in_place=in_place)


VIEWS = {
    "dense": lambda make, b, m, k: make(b, m, k),
    "pitched": lambda make, b, m, k: make(b, m, k + 5)[..., 3 : 3 + k],
    "row slice": lambda make, b, m, k: make(b, m + 2, k)[:, 1:-1],
    "transposed": lambda make, b, m, k: make(b, k, m).mT,
    "every other": lambda make, b, m, k: make(b, m, 2 * k)[..., ::2],
    "expanded": lambda make, b, m, k: make(k).expand(b, m, k),
    "sliding": lambda make, b, m, k: make(b * m + k).as_strided((b, m, k), (m, 1, 1)),
}


@settings(max_examples=150)
@given(data=st.data())
def test_any_shape_strides_and_special_values(device, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 2**16)))
    dtype, form = draw(st.sampled_from(DTYPES)), draw(st.sampled_from(FORMS))
    layout, view = draw(st.sampled_from(["nd", "nz"])), draw(st.sampled_from(list(VIEWS)))
    batch, rows = draw(st.integers(1, 3)), draw(st.integers(0, 40))
    cols = 16 * draw(st.integers(1, 20)) if layout == "nz" else draw(st.integers(0, 700))
    largest = torch.finfo(dtype).max
    special = draw(st.sampled_from([0.0, -0.0, -INF, INF, math.nan, largest, -largest, -95.0]))
    share = draw(st.sampled_from([0.002, 0.3, 1.0]))

    def spoil(tensor):
        return tensor.masked_fill((torch.rand(tensor.shape) < share).to(device), special)

    x = VIEWS[view](lambda *shape: spoil(scores(shape, dtype, device)), batch, rows, cols)
    in_sum, in_max = make_state((batch, rows), form, dtype, device)
    if form != "none" and draw(st.booleans()):
        in_max = spoil(in_max)
    in_place = form != "none" and view not in ("expanded", "sliding") and draw(st.booleans())
    run_and_check(x, (in_sum, in_max), layout, draw(st.none() | st.integers(0, cols)), in_place)


@pytest.mark.parametrize("special", [-INF, INF, math.nan])
@pytest.mark.parametrize("layout", ["nd", "nz"])
def test_special_values_in_rows_longer_than_ub(device, layout, special):
    x = scores((4, 24000), torch.float32, device)
    x[0, 5], x[1, -1], x[2] = special, special, special
    run_and_check(x, (None, None), layout)
    run_and_check(x, make_state((4,), "plain", x.dtype, device), layout, 100, in_place=True)


def test_a_masked_row_recovers(device):
    first = step(torch.tensor([[-INF, -INF]], device=device))
    assert [t.tolist() for t in first] == [[[0, 0]], [[0]], [[-INF]], [[0]]]
    second = step(torch.zeros(1, 2, device=device), first[1], first[2])
    assert [t.tolist() for t in second] == [[[1, 1]], [[2]], [[0]], [[0]]]


def test_huge_scores(device):
    result = ops.softmax_flashv2(torch.full((1, 2), 1e11, dtype=torch.bfloat16, device=device))
    assert (result.y.tolist(), result.sum.tolist()) == ([[1, 1]], [[2]])


@pytest.mark.parametrize(
    ("shape", "options"),
    [((3, 0), {}), ((3, 8), {"valid_cols": 0}), ((0, 3, 16), {"layout": "nz"})],
)
def test_a_tile_without_columns_leaves_the_state(device, shape, options):
    in_sum, in_max = make_state((3,), "plain", torch.float32, device)
    y, total, new_max, exp_max = step(torch.ones(shape, device=device), in_sum, in_max, **options)
    assert y.shape == shape
    assert not y.any()
    assert torch.equal(total, in_sum)
    assert torch.equal(new_max, in_max)
    assert exp_max.tolist() == [[1]] * 3


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_chain_of_steps_gives_logsumexp(device, dtype):
    x = scores((5, 3000), dtype, device) + torch.linspace(0, 8, 3000).to(device, dtype)
    total = new_max = None
    for tile in x.split(37, -1):
        _, total, new_max, _ = step(tile, total, new_max)
    expected = x.cpu().double().logsumexp(-1, keepdim=True)
    torch.testing.assert_close(
        new_max.cpu() + total.cpu().double().log(), expected, rtol=0, atol=2e-6
    )


@pytest.mark.backends("cpu", "sim", "npu")
@pytest.mark.parametrize("layout", ["nd", "nz"])
@pytest.mark.parametrize("cols", [48, 208, 1008, 12000])
def test_a_rows_bits_depend_on_that_row_alone(device, layout, cols):
    def run(x, threads):
        previous = torch.get_num_threads()
        torch.set_num_threads(threads)
        y, *statistics = step(to_nz(x) if layout == "nz" else x, layout=layout)
        torch.set_num_threads(previous)
        return torch.cat([from_nz(y) if layout == "nz" else y, *statistics], -1)

    x = scores((400_000 // cols, cols), torch.float32, device)
    together = run(x, 3)
    assert torch.equal(together, run(x, 1))
    for rows in (slice(0, 1), slice(5, 18), slice(-2, None)):
        assert torch.equal(together[rows], run(x[rows], 2))


def test_in_place_writes_only_its_views(device):
    buffer, state = scores((6, 50), torch.float32, device), 1 + torch.rand(6, 2, device=device)
    original = buffer.clone()
    run_and_check(buffer[:, 3:40], (state[:, :1], state[:, 1:]), in_place=True)
    assert torch.equal(buffer[:, :3], original[:, :3])
    assert torch.equal(buffer[:, 40:], original[:, 40:])


@pytest.mark.backends("cpu", "sim")
def test_nothing_of_the_tiles_size_is_allocated_but_y(backend):
    x = torch.randn(64, 1100, dtype=torch.bfloat16)[:, :1024]
    state = make_state((64,), "plain", x.dtype, "cpu")
    for op, expected in ((step, x.nbytes), (step_in_place, 0)):
        with torch.profiler.profile(profile_memory=True) as profile:
            op(x, *state)
        allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
        assert expected <= allocated < expected + x.nbytes / 8


def test_autocast_changes_nothing(device):
    x = scores((4, 100), torch.float32, device)
    with torch.autocast(device.type, torch.bfloat16):
        outputs = step(x)
    assert_step(outputs, x)


def test_float64(backend, device):
    x = torch.tensor([[0.0, 1e-12]], dtype=torch.float64, device=device)
    if backend in ("sim", "npu"):
        with pytest.raises(TypeError, match=f"the {backend} backend has no float64"):
            step(x)
    else:
        assert step(x)[1].item() == pytest.approx(2 - 1e-12, abs=1e-15)


def test_wrappers_name_their_results_and_take_the_state_by_keyword():
    x = torch.randn(3, 9)
    in_sum, in_max = make_state((3,), "plain", x.dtype, "cpu")
    result = ops.softmax_flashv2_tile_max(x, in_max=in_max, in_sum=in_sum, valid_cols=5)
    assert result._fields == ("y", "sum", "max", "exp_max", "tile_max")
    assert_step(result, x, in_sum, in_max, 5)
    y, total, new_max = x.clone(), in_sum.clone(), in_max.clone()
    exp_max = ops.softmax_flashv2_(y, max=new_max, sum=total, valid_cols=5)
    assert_step((y, total, new_max, exp_max), x, in_sum, in_max, 5)
    with pytest.raises(TypeError, match="positional"):
        ops.softmax_flashv2(x, in_sum, in_max)


@pytest.mark.huge
@pytest.mark.backends("cpu", "sim", "npu")
@pytest.mark.parametrize("shape", [(2**21 + 1, 1024), (1, 2**31 + 1024)])
def test_over_two_to_the_31_elements(backend, device, shape):
    x = torch.zeros(shape, dtype=torch.bfloat16, device=device)
    x[-1, -1] = 1
    total, new_max = (torch.zeros(shape[0], 1, device=device) for _ in range(2))
    step_in_place(x, total, new_max)
    assert x[-1, -2:].tolist() == pytest.approx([math.exp(-1), 1], rel=2**-8)
    assert total[-1].item() == pytest.approx(1 + (shape[1] - 1) * math.exp(-1), rel=1e-6)
    assert (total[:-1] == shape[1]).all()
