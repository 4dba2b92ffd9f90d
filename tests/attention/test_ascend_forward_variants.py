"""Programs, blocks, dropout and transposed caches in the Ascend forward, at its entry point."""

import math

import pytest
import torch

from torch_ascend_ops import sim

from .entry_point import FULL, HIDDEN, IMMEDIATE, OPCODES, PARTIAL, check, launch, operand_shapes
from .problems import WILD, make_problem

on_ascend = pytest.mark.backends("sim", "npu")
on_the_model = pytest.mark.backends("sim")
CAUSAL = {"max_diagonal": 0, "align_ends": True}
DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.bool)


def make(q_lens, k_lens, **options):
    torch.manual_seed(0)
    return make_problem(q_lens, k_lens, **{"dtype": torch.float16, **options})


def operand(problem, form, dtype=torch.float32, heads=None):
    """Eighths or small integers, so that float32 and float64 compare them alike."""
    count = len(problem["query_bounds"]) - 1 if "query_bounds" in problem else len(problem["query"])
    shape = (count, heads or problem["query"].size(1), *operand_shapes(problem)[form])
    values = torch.randint(-16, 17, shape)
    return values > -8 if dtype == torch.bool else (values / (8**dtype.is_floating_point)).to(dtype)


def with_steps(problem, score=(), mask=(), operands=()):
    return problem | {"steps": (score, mask), "operands": operands}


def adding(problem, forms, dtypes):
    """Adds a load of each form and type to the score."""
    steps, operands = [], []
    for form in forms:
        for dtype in dtypes:
            load = ("diagonal" if form == "diagonal" else "load", 3, len(operands))
            operands.append(operand(problem, form, dtype))
            if dtype == torch.bool:
                steps += [load, ("fill", 2, 0, 0, 1.5), ("select_or_constant", 2, 3, 2, 0.0)]
            else:
                steps += [load, ("to_float" if dtype == torch.int32 else "copy", 2, 3)]
            steps.append(("add", 0, 0, 2))
    return with_steps(problem, steps, (), operands)


def with_blocks(problem, queries, keys, shares=(1, 1, 1), mask_steps=True):
    """Random states for each batch entry and head. 7 is as good as PARTIAL."""
    batch, heads, tokens, _ = problem["query"].shape
    shape = (batch, heads, -(-tokens // queries), -(-problem["key"].size(2) // keys))
    drawn = torch.multinomial(torch.tensor(shares).float(), math.prod(shape), True).view(shape)
    states = torch.where((drawn == PARTIAL) & (torch.rand(shape) < 0.3), 7, drawn).byte()
    score, _ = problem.get("steps", ((), ()))
    operands = [*problem.get("operands", ()), operand(problem, "diagonal", torch.bool)]
    mask = [("diagonal", 4, len(operands) - 1)] if mask_steps else []
    return with_steps(problem, score, mask, operands) | {"blocks": (states, queries, keys)}


def with_dropout(problem, share=0.3):
    seeds = torch.randint(-(2**31), 2**31, (len(problem["query"]),), dtype=torch.int32)
    return problem | {"dropout": (seeds, share)}


def transposed(problem, names=("key", "value")):
    return problem | {name: problem[name].mT.contiguous().mT for name in names}


LAYOUTS = {
    "prefill": lambda: make([75, 75], [530, 530], heads=1),
    "a short step with many rows": lambda: make([128], [70], heads=1),
    "heads that share a panel": lambda: make([3], [100], heads=6, key_heads=2, **CAUSAL),
    "packed": lambda: make([1, 20, 0], [1100, 90, 5], queries="packed", keys="packed", **CAUSAL),
    "paged, with splits": lambda: make([2, 2], [1100, 40], keys="paged", page=48, **CAUSAL),
}


@on_ascend
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", ["uniform", "row", "key", "dense", "diagonal"])
def test_operands_of_every_form_and_type(backend, device, layout, form):
    check(backend, device, adding(LAYOUTS[layout](), [form], DTYPES))


@on_ascend
def test_operands_with_other_strides(backend, device):
    problem = adding(make([40], [70]), ["row", "dense"], DTYPES[:2])
    operands = [t.transpose(1, 2).contiguous().transpose(1, 2) for t in problem["operands"]]
    check(backend, device, problem | {"operands": operands})


def _binary(name, b):
    """Steps that make register 4 a float from the floats in 1 and 2, or the integers in 5 and 6."""
    integer = name.startswith("int_")
    step = (name, 3, 5, 6 if b is None else IMMEDIATE, 3) if integer else (name, 3, 1, b or 2, 0.5)
    if name.removeprefix("int_") in ("lt", "le", "eq", "ge", "gt"):
        return [step, ("select", 4, 3, 1, 2)]
    return [step, ("to_float" if integer else "copy", 4, 3)]


_TRUTHS = [("lt", 7, 1, 2), ("int_le", 8, 5, 6)]
STEPS = {
    **{
        f"{name}{' constant' * bool(b)}": _binary(name, b)
        for name in (*OPCODES[6:12], *OPCODES[18:31])
        for b in (None, IMMEDIATE)
    },
    **{name: [(name, 4, 1)] for name in ("abs", "exp", "tanh", "floor")},
    **{name: [(name, 4, 2)] for name in ("log", "sqrt")},
    "to_int": [("to_int", 3, 1), ("to_float", 4, 3)],
    "logical_not": [*_TRUTHS, ("logical_not", 9, 7), ("select", 4, 9, 1, 2)],
    **{
        name: [*_TRUTHS, (name, 9, 7, 8), ("select_or_constant", 4, 9, 2, -1.0)]
        for name in ("logical_and", "logical_or")
    },
    "integers that float cannot tell apart": [
        *(("int_add", r, r, IMMEDIATE, 2**30) for r in (5, 6)),
        *_binary("int_le", None),
    ],
    "integers whose difference overflows": [
        *(("int_mul", r, r, IMMEDIATE, 2**27 - 1) for r in (5, 6)),
        *_binary("int_le", None),
    ],
    "comparisons with NaN": [
        ("sqrt", 7, 1),
        ("maximum", 7, 7, IMMEDIATE, 0.0),
        ("eq", 8, 7, 7),
        ("logical_not", 9, 8),
        ("select", 4, 9, 1, 7),
    ],
}


@on_ascend
@pytest.mark.parametrize("name", STEPS)
def test_a_step(backend, device, name):
    problem = make([9], [70], heads=1)
    floats = [operand(problem, "dense"), operand(problem, "dense").abs() + 0.5]
    integers = [operand(problem, "dense", torch.int32) for _ in range(2)]
    loads = [("load", r, n) for n, r in enumerate((1, 2, 5, 6))]
    steps = [*loads, *STEPS[name], ("add", 0, 0, 4)]
    check(backend, device, with_steps(problem, steps, (), floats + integers))


@on_ascend
@pytest.mark.parametrize("caps", [(30.0,), (1e5,), (100.0, 100.0)])
def test_tanh_is_as_accurate_as_its_multipliers_need(backend, device, caps):
    steps = [("div", 0, 0, IMMEDIATE, math.prod(caps)), ("tanh", 0, 0)]
    steps += [("mul", 0, 0, IMMEDIATE, cap) for cap in caps]
    check(backend, device, with_steps(make([20], [70]), steps))


def alibi(problem):
    steps = [("distance", 1), ("load", 2, 0), ("mul", 1, 2, 1), ("sub", 0, 0, 1)]
    return with_steps(problem, steps, (), [operand(problem, "uniform").abs() / 64])


@on_ascend
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("diagonal", [0, -40])
def test_distances(backend, device, layout, diagonal):
    check(backend, device, alibi(LAYOUTS[layout]()) | {"alibi_diagonal": diagonal})


def gathering(size, spread):
    problem = make([20], [150], heads=1)
    indices = [operand(problem, form, torch.int32) for form in ("row", "key")]
    indices[0] = (indices[0] + 14) * spread
    steps = [("load", 1, 0), ("load", 2, 1), ("int_add", 1, 1, 2), ("gather", 2, 1, 2)]
    return with_steps(
        problem, [*steps, ("add", 0, 0, 2)], (), [*indices, torch.randn(1, 1, 1, size)]
    )


@on_ascend
@pytest.mark.parametrize(("size", "spread"), [(1, 1), (25, 1), (9000, 330), (1_000_001, 36_000)])
def test_gathers_from_tables_of_any_size(backend, device, size, spread):
    check(backend, device, gathering(size, spread))


@on_ascend
@pytest.mark.parametrize("width", [128, 256])
def test_the_most_that_ub_must_hold(backend, device, width):
    problem = make([20], [600], heads=1, width=width, softcap=200.0, sinks=torch.ones(1), **CAUSAL)
    problem = with_blocks(with_dropout(problem), 7, 50, mask_steps=False)
    operands = [operand(problem, form) for form in ("dense", "diagonal")] + [
        torch.randn(1, 1, 1, 9)
    ]
    steps = [("load", 1, 0), ("diagonal", 2, 1), ("distance", 3), ("to_int", 4, 1)]
    steps += [("gather", 5, 4, 2), *(("lt", r, 1, 2) for r in range(6, 12))]
    steps += [*(("tanh", r, r - 1) for r in range(6, 12)), ("add", 0, 0, 11), ("add", 0, 0, 2)]
    problem = with_steps(problem, steps, [("distance", 3), ("gt", 4, 3, IMMEDIATE, 9.0)], operands)
    check(backend, device, problem | {"mask": operand(problem, "dense")})


@on_ascend
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_hidden_score_may_be_anything(backend, device, layout):
    problem = LAYOUTS[layout]()
    score = [("load", 1, 0), ("log", 1, 1), ("add", 0, 0, 1)]
    mask = [("load", 2, 0), ("gt", 3, 2, IMMEDIATE, 0.0)]
    check(backend, device, with_steps(problem, score, mask, [operand(problem, "dense")]))


@on_ascend
@pytest.mark.parametrize("mask_steps", [False, True])
@pytest.mark.parametrize(
    "sides", [(128, 128), (64, 64), (1, 1), (1, 128), (128, 1), (16, 32), (37, 100), (2**30, 700)]
)
def test_blocks_of_any_size(backend, device, sides, mask_steps):
    problem = make([140], [900], heads=2)
    check(backend, device, with_blocks(problem, *sides, (3, 1, 1), mask_steps))


BLOCKED = {
    "operands in packed steps": lambda: with_blocks(
        adding(make([150], [1500], heads=1), ["key", "dense", "diagonal"], DTYPES[::2]), 128, 64
    ),
    "distances, dropout and a mask": lambda: with_blocks(
        with_dropout(alibi(make([130], [1400], mask=torch.randn(1, 1, 130, 1400).half()))), 128, 128
    ),
    "a window": lambda: with_blocks(make([200], [1000], min_diagonal=-333, **CAUSAL), 128, 128),
    "grouped decoding, with splits": lambda: with_blocks(
        make([1, 1], [2500] * 2, heads=4, key_heads=2, sinks=torch.randn(4)), 1, 64, (6, 1, 1)
    ),
    "long hidden stretches": lambda: with_blocks(make([20], [9000]), 20, 48, (40, 1, 1)),
    "nothing visible": lambda: with_blocks(make([130], [300]), 128, 128, (1, 0, 0)),
    "the widest, transposed": lambda: with_blocks(
        transposed(make([40], [1000], heads=1, width=256)), 64, 64
    ),
}


@on_ascend
@pytest.mark.parametrize("name", BLOCKED)
def test_blocks_with(backend, device, name):
    check(backend, device, BLOCKED[name]())


@on_the_model
def test_hidden_blocks_are_not_read_and_full_ones_skip_the_mask_steps(backend):
    problem = with_blocks(make([128], [2048], heads=1), 128, 128)
    states = problem["blocks"][0].fill_(HIDDEN)
    states[..., 3::5] = FULL
    for name in ("key", "value"):
        problem[name].unflatten(2, (16, 128))[:, :, states.flatten() == HIDDEN] = math.nan
    problem["operands"] = [torch.ones(1, 1, 1, 2, dtype=torch.bool)]  # Far too short to be read.
    assert launch(backend, "cpu", problem)[0].isfinite().all()


def documents(tokens, lengths, dtype):
    document = torch.bucketize(torch.arange(tokens), torch.tensor(lengths).cumsum(0), right=True)
    mask = (document[:, None] == document)[None, None]
    return mask if dtype == torch.bool else mask.float().log().to(dtype)


def almost_uniform(dtype):
    """Documents, with one element of a hidden block and one of a full block the other way."""
    problem = make([300], [531], heads=1, dtype=dtype if dtype.itemsize == 2 else torch.float16)
    mask = documents(531, [260], dtype)[:, :, :300].clone()
    mask[0, 0, 77, 500], mask[0, 0, 290, 520] = mask[0, 0, 0, 0], mask[0, 0, 0, -1]
    problem["key"][0, 0, 500] = problem["query"][0, 0, 77]
    problem["key"][0, 0, 520] = problem["query"][0, 0, 290]
    return problem | {"mask": mask}


@on_ascend
@pytest.mark.parametrize("dtype", [torch.bool, *DTYPES[:3]])
def test_one_element_keeps_a_block_of_a_mask_from_being_skipped(backend, device, dtype):
    check(backend, device, almost_uniform(dtype))


@on_ascend
@pytest.mark.parametrize("shape", [(2, 1, 1), (1, 2, 256)])
def test_a_mask_for_each_sequence_or_head_is_skipped_apart(backend, device, shape):
    mask = torch.arange(640) < torch.tensor([130, 600]).view(*shape[:2], 1, 1)
    problem = make([256] * 2, [640] * 2, mask=mask.expand(*shape, -1).contiguous(), width=8)
    check(backend, device, with_blocks(problem, 128, 192) if shape[1] > 1 else problem)


@on_the_model
@pytest.mark.parametrize(("queries", "keys"), [(1, 1000), (200, 1000), (400, 400)])
def test_small_problems_pay_no_launch_for_their_mask(backend, queries, keys):
    with sim.record() as launches:
        launch(backend, "cpu", make([queries], [keys], heads=1, mask=torch.zeros(1, 1, 1, keys)))
    assert [each.kernel for each in launches] == ["attention"]


@on_ascend
@pytest.mark.parametrize("layout", LAYOUTS)
def test_dropout(backend, device, layout):
    check(backend, device, with_dropout(LAYOUTS[layout]()))


@on_ascend
@pytest.mark.parametrize("keys", [70, 2100])
def test_the_sums_say_what_a_huge_lse_has_lost(backend, device, keys):
    """Every score rounds to the mask's value, so the weights are equal, across splits too."""
    problem = make([2], [keys], heads=1, mask=torch.full((1, 1, 2, keys), -1e30))
    problem["mask"][0, 0, 1] = -math.inf
    out, lse, largest, sums = (t[0, 0] for t in launch(backend, device, problem, statistics=True))
    assert lse.tolist() == largest.tolist() == problem["mask"][0, 0, :, 0].tolist()
    assert sums.tolist() == [keys, 1]
    torch.testing.assert_close(out[0], problem["value"][0, 0].mean(0))


TRANSPOSED = {
    **LAYOUTS,
    "pairs of panels": lambda: make(
        [300], [700], heads=10, key_heads=10, min_diagonal=-90, **CAUSAL
    ),
    "odd widths": lambda: make([20], [300], width=200, value_width=7),
    "pages of 7": lambda: make([3, 3], [60, 9], keys="paged", page=7),
    "a window within pages": lambda: make([2], [900], keys="paged", min_diagonal=-700, **CAUSAL),
}


@on_ascend
@pytest.mark.parametrize("name", TRANSPOSED)
def test_a_transposed_cache(backend, device, name):
    check(backend, device, transposed(TRANSPOSED[name]()))


@on_ascend
@pytest.mark.parametrize("name", ["key", "value"])
def test_one_half_of_a_cache_transposed_and_a_page_missing(backend, device, name):
    problem = transposed(make([2, 2], [100, 90], keys="paged"), [name])
    check(backend, device, problem)
    problem["block_table"][1, 2] = WILD
    out, _ = launch(backend, device, problem)
    assert out[0].isfinite().all()
    assert out[1].isnan().all()


@on_the_model
def test_bits_depend_neither_on_the_batch_nor_on_the_cores(backend):
    problem = make([260] * 3, [640] * 3, heads=3, width=8, mask=documents(640, [200], torch.bool))
    problem = with_blocks(with_dropout(alibi(problem)), 128, 64)
    together = launch(backend, "cpu", problem, statistics=True)
    (states, *sides), (seeds, share) = problem["blocks"], problem["dropout"]
    problem |= {name: problem[name][2:] for name in ("query", "key", "value")}
    problem |= {"blocks": (states[2:], *sides), "dropout": (seeds[2:], share)}
    problem["operands"] = [operand[2:] for operand in problem["operands"]]
    with sim.record(cube_cores=20):
        alone = launch(backend, "cpu", problem, statistics=True)
    torch.testing.assert_close(alone, [t[2:] for t in together], rtol=0, atol=0)
