"""Pages, programs, blocks and dropout in the Ascend backward, at its entry point."""

import math

import pytest
import torch

from tests.support.mutants import WRONG_VALUE, assert_caught
from torch_ascend_ops import sim
from torch_ascend_ops._runtime.libraries import Library

from .backward_entry_point import INPUTS, assert_near, check, exact, launch
from .entry_point import FULL, HIDDEN, IMMEDIATE
from .problems import WILD
from .test_ascend_forward_variants import (
    CAUSAL,
    almost_uniform,
    documents,
    make,
    on_ascend,
    on_the_model,
    operand,
    transposed,
    with_blocks,
    with_dropout,
    with_steps,
)

FORMS = ("uniform", "row", "key", "dense", "diagonal")
both_ways = pytest.mark.parametrize("deterministic", [False, True])


def check_both_ways(backend, device, problem, deterministic):
    with sim.record() as launches:
        check(backend, device, problem | {"deterministic": deterministic})
    if deterministic:
        assert not any(each.unordered_atomics for each in launches), "expected a fixed order"


def all_launches(problem):
    """On the model, with any numbers for the forward's results."""
    out = problem["query"][..., : problem["value"].size(3)]
    given = {"out": out, "grad_out": out, "lse": torch.full(out.shape[:3], 9.0)}
    with sim.record() as launches:
        launch("sim", "cpu", problem, given)
    return launches


def main_launch(problem):
    return next(each for each in all_launches(problem) if each.kernel == "attention_backward")


@on_the_model
def test_a_long_backward_reaches_45_percent_of_the_cubes_peak(backend):
    launches = all_launches(make([2048], [2048], heads=6, key_heads=6, width=128))
    at_peak = 6 * 2048**2 * 5 * 128 / (24 * 4096)
    assert at_peak > 0.45 * sum(each.cycles for each in launches)


@on_the_model
def test_a_wide_block_stores_each_gradient_once(backend):
    blocks = main_launch(make([256], [256], heads=1, width=576, value_width=512))
    squares, gradients = 2 * 256 * 256 * (4 + 2), 256 * (2 * 576 + 512) * 4
    assert blocks.gm_written_bytes == squares + gradients


def sharing_pages(page, keys=300, **options):
    """Three sequences that draw from the same few pages, some more than once."""
    problem = make([5] * 3, [keys, keys - 9, 40], keys="paged", page=page, **options)
    table = problem["block_table"]
    drawn = torch.randint_like(table, table.size(1) + 1)
    problem["key"].normal_(), problem["value"].normal_()
    return problem | {"block_table": drawn.where(table != WILD, WILD)}


@on_ascend
@both_ways
@pytest.mark.parametrize("page", [1, 3, 48, 500])
def test_shared_pages_get_the_sum(backend, device, page, deterministic):
    check_both_ways(backend, device, sharing_pages(page, value_width=136), deterministic)


@on_ascend
@pytest.mark.parametrize("order", [(0, 2, 1, 3), (1, 0, 2, 3), (2, 1, 0, 3)])
def test_a_cache_gradient_in_any_order(backend, device, order):
    problem = sharing_pages(3, 50, key_heads=2)
    like = {name: problem[name].permute(order).contiguous().permute(order) for name in INPUTS}
    check(backend, device, problem | {"gradients_like": like})


@on_ascend
@both_ways
def test_a_page_outside_the_window_may_be_missing(backend, device, deterministic):
    problem = make([20], [200], keys="paged", min_diagonal=-30, **CAUSAL)
    given, expected = exact(problem)
    problem["block_table"][0, :9] = WILD
    assert_near(
        launch(backend, device, problem | {"deterministic": deterministic}, given), expected
    )


@on_the_model
def test_a_wide_table_costs_nothing(backend, monkeypatch):
    sizes, new_workspace = [], Library.new_workspace

    def measure(*arguments):
        workspace = new_workspace(*arguments)
        sizes.append(workspace.nbytes)
        return workspace

    monkeypatch.setattr(Library, "new_workspace", measure)
    problem = sharing_pages(16)
    padded = torch.nn.functional.pad
    tables = [padded(problem["block_table"], (0, more), value=WILD) for more in (200, 100_000)]
    narrow, wide = (main_launch(problem | {"block_table": table}) for table in tables)
    assert sizes[0] == sizes[1]
    assert narrow.cycles == wide.cycles


@on_the_model
def test_pages_that_are_not_shared_stay_in_whole_blocks_in_the_deterministic_mode(backend):
    dense = make([64], [256], heads=1, deterministic=True)
    pages = {name: dense[name].view(16, 1, 16, -1) for name in ("key", "value")}
    paged = dense | pages | {"block_table": torch.randperm(16, dtype=torch.int32)[None]}
    assert main_launch(paged).gm_written_bytes == main_launch(dense).gm_written_bytes


@on_ascend
def test_more_pages_than_the_cores_count_at_once(backend, device):
    problem = make([2, 2], [3, 3], heads=1, width=1)
    problem |= {name: torch.randn(50_000, 1, 1, 1).half() for name in ("key", "value")}
    problem["block_table"] = torch.tensor([[1030, 7, 49_999], [49_999, 1030, 8]], dtype=torch.int32)
    check_both_ways(backend, device, problem, True)


@on_the_model
def test_the_bits_of_shared_pages_do_not_depend_on_the_cores(backend):
    problem = sharing_pages(16, 600, heads=4, key_heads=2, deterministic=True, **CAUSAL)
    given, _ = exact(problem)
    with sim.record(cube_cores=20):
        fewer = launch(backend, "cpu", problem, given)
    torch.testing.assert_close(launch(backend, "cpu", problem, given), fewer, rtol=0, atol=0)


@on_ascend
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_weight_sums_divide_the_gradients(backend, device, dtype):
    problem = make([150], [30], dtype=dtype)
    given, _ = exact(problem)
    sums = 1 + 9 * torch.rand_like(given["lse"])
    divided = {"grad_out": (given["grad_out"] / sums[..., None]).to(dtype)}
    divided["grad_lse"] = given["grad_lse"] / sums
    expected = [grad.double() for grad in launch(backend, device, problem, given | divided)]
    assert_near(launch(backend, device, problem, given | {"weight_sums": sums}), expected)

    problem["deterministic"] = True
    nearly_ones = 1 + (torch.rand_like(sums) - 0.5) * torch.finfo(dtype).eps * 0.49
    nearly = launch(backend, device, problem, given | {"weight_sums": nearly_ones})
    torch.testing.assert_close(nearly, launch(backend, device, problem, given), rtol=0, atol=0)


TRANSPOSED = {
    "a window": lambda: transposed(make([270], [300], heads=1, min_diagonal=-90, **CAUSAL)),
    "keys of an odd width": lambda: transposed(make([9], [140], width=201, **CAUSAL), ["key"]),
    "the widest": lambda: transposed(sharing_pages(48, 150, width=570, value_width=300, **CAUSAL)),
    "values alone": lambda: transposed(make([9], [70], value_width=7), ["value"]),
    "pages of 7": lambda: transposed(sharing_pages(7, 50, **CAUSAL)),
    "a window within pages": lambda: transposed(sharing_pages(32, min_diagonal=-250, **CAUSAL)),
}


@on_ascend
@both_ways
@pytest.mark.parametrize("name", TRANSPOSED)
def test_a_transposed_cache(backend, device, name, deterministic):
    check_both_ways(backend, device, TRANSPOSED[name](), deterministic)


def multiplying(problem, powers, form):
    """score * exp(powers), with the gradient of the powers, which is NaN where they are."""
    load, total = ("diagonal", "sum_diagonal") if form == "diagonal" else ("load", "sum")
    score = [(load, 2, 0), ("exp", 2, 2), ("mul", 0, 0, 2), ("copy", 3, 0)]
    gradient = [("mul", 3, 3, 1), (total, 0, 3, 0), ("mul", 1, 1, 2)]
    return with_steps(problem, score, (), [powers]) | {"gradient_steps": gradient, "summed": [0]}


def with_sum(problem, form):
    return multiplying(problem, operand(problem, form) / 2, form)


LAYOUTS = {
    "several blocks": lambda: make([299], [440], heads=1, softcap=4.0),
    "one query": lambda: make([1, 1], [70, 70]),
    "one key": lambda: make([11], [1]),
    "packed": lambda: make([1, 37, 0], [300, 90, 5], queries="packed", keys="packed", **CAUSAL),
    "paged": lambda: make([13, 13], [270, 40], keys="paged", page=48, min_diagonal=-99, **CAUSAL),
}


@on_ascend
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", FORMS)
def test_sums_of_every_form(backend, device, layout, form):
    check(backend, device, with_sum(LAYOUTS[layout](), form))


@on_ascend
@pytest.mark.parametrize("form", FORMS)
def test_sums_over_the_batch_and_with_other_strides(backend, device, form):
    problem = make([20, 20], [70, 70], heads=3)
    powers = operand(problem, form)[:1].transpose(1, 2).contiguous().transpose(1, 2)
    check(backend, device, multiplying(problem, powers, form))


def check_hidden_scores(backend, device, form):
    """The mask steps hide each score whose power is NaN."""
    problem = with_sum(make([30], [100]), form)
    (score, _), (powers,) = problem["steps"], problem["operands"]
    mask = [(score[0][0], 4, 0), ("gt", 5, 4, IMMEDIATE, -0.5)]
    problem = with_steps(problem, score, mask, [powers])
    given, expected = exact(problem)
    powers[powers <= -0.5] = math.nan
    assert_near(launch(backend, device, problem, given), expected)


@on_ascend
@pytest.mark.parametrize("form", FORMS[1:])
def test_a_hidden_score_adds_nothing(backend, device, form):
    check_hidden_scores(backend, device, form)


@on_ascend
@pytest.mark.parametrize("hiding", ["score steps", "mask steps", "blocks"])
def test_a_hidden_key_may_be_nan(backend, device, hiding):
    problem, seen = transposed(make([20], [50]), ["key"]), torch.arange(50).view(1, 1, 1, 50) < 40
    score = [("load", 2, 0), ("select_or_constant", 0, 2, 0, -math.inf)]
    problem = {
        "score steps": with_steps(problem, score, (), [seen]),
        "mask steps": with_steps(problem, (), score[:1], [seen]),
        "blocks": problem | {"blocks": (seen[..., ::10].byte() * FULL, 32, 10)},
    }[hiding]
    given, expected = exact(problem)
    problem["key"][:, :, 40:] = problem["value"][:, :, 40:] = math.nan
    assert_near(launch(backend, device, problem, given), expected)


@on_ascend
@pytest.mark.parametrize("width", [128, 576])
def test_the_most_that_ub_must_hold(backend, device, width):
    problem = make([21], [270], heads=1, width=width, value_width=128, softcap=200.0, **CAUSAL)
    problem = with_blocks(with_dropout(problem), 7, 50, mask_steps=False)
    operands = [operand(problem, "diagonal") / 4 for _ in range(7)] + [operand(problem, "key")]
    operands += [operand(problem, "dense"), torch.randn(1, 1, 1, 9)]
    score = [("load", 1, 8), ("to_int", 10, 1), ("gather", 11, 10, 9), ("add", 0, 0, 11)]
    score += [("lt", r, 1, 11) for r in range(2, 10)]
    for i in range(8):
        score += [("diagonal" if i < 7 else "load", 2 + i, i), ("add", 0, 0, 2 + i)]
    mask = [("distance", 3), ("gt", 4, 3, IMMEDIATE, 9.0)]
    gradient = [("sum_diagonal" if i < 7 else "sum", 0, 1, i) for i in range(8)]
    problem = with_steps(problem, score, mask, operands) | {"mask": operand(problem, "dense")}
    check(backend, device, problem | {"gradient_steps": gradient, "summed": range(8)})


@on_the_model  # On a card, a refused launch ends the task queue.
def test_sums_that_it_cannot_make_are_refused(backend, device):
    problem = with_sum(make([3], [5]), "key")
    with pytest.raises(RuntimeError, match="no deterministic sums"):
        check(backend, device, problem | {"deterministic": True})
    with pytest.raises(RuntimeError, match="cannot scatter"):
        check(backend, device, problem | {"gradient_steps": [("scatter", 2, 1, 0, 5)]})


@on_ascend
@both_ways
@pytest.mark.parametrize("sides", [(128, 128), (64, 64), (1, 1), (37, 100), (2**30, 200)])
def test_blocks_of_any_size(backend, device, sides, deterministic):
    problem = with_blocks(make([300], [600], width=8), *sides, (5, 1, 1), mask_steps=sides[0] != 64)
    check_both_ways(backend, device, problem, deterministic)


BLOCKED = {
    "a window": lambda: with_blocks(
        make([600], [400], heads=1, min_diagonal=-150, **CAUSAL), 128, 64
    ),
    "long hidden stretches": lambda: with_blocks(
        make([130], [9000], width=8), 128, 128, (20, 1, 1)
    ),
    "the widest, with dropout": lambda: with_blocks(
        with_dropout(make([140], [300], heads=1, width=576, value_width=512)), 64, 64, (4, 1, 1)
    ),
    "nothing visible": lambda: with_blocks(make([130], [300]), 128, 128, (1, 0, 0)),
    "an empty band": lambda: with_blocks(make([9], [9], max_diagonal=-9), 4, 4),
    "more rows than a core weighs at once": lambda: with_blocks(
        make([1], [1], heads=6200, width=1), 1, 1, (300, 0, 1)
    ),
    "a mask": lambda: with_blocks(almost_uniform(torch.bool), 128, 128),
    "a sum and dropout": lambda: with_blocks(
        with_dropout(with_sum(make([300], [300], heads=1), "diagonal")), 128, 128
    ),
}


@on_ascend
@pytest.mark.parametrize("name", BLOCKED)
def test_blocks_with(backend, device, name):
    check(backend, device, BLOCKED[name]())


@on_ascend
@both_ways
def test_a_mask_with_hidden_and_untouched_blocks(backend, device, deterministic):
    check_both_ways(backend, device, almost_uniform(torch.float16), deterministic)


@on_the_model
@pytest.mark.parametrize("hiding", ["blocks", "mask"])
def test_only_visible_blocks_cost_traffic(backend, hiding):
    problem = make([512], [512], heads=1)
    states = torch.full((1, 1, 4, 4), HIDDEN, dtype=torch.uint8)
    states[0, 0].fill_diagonal_(FULL)
    options = {"blocks": (states, 128, 128), "mask": documents(512, [128] * 3, torch.bool)}
    one = main_launch(make([128], [128], heads=1))
    assert (
        main_launch(problem | {hiding: options[hiding]}).gm_written_bytes
        == 4 * one.gm_written_bytes
    )


@on_the_model
def test_one_long_row_of_blocks_is_shared_by_the_cores(backend):
    problem, states = make([1024], [8192], heads=1), torch.zeros(1, 1, 8, 64, dtype=torch.uint8)
    states[0, 0, 3, ::8] = FULL
    alone = main_launch(make([128], [128], heads=1))
    assert main_launch(problem | {"blocks": (states, 128, 128)}).cycles < 2 * alone.cycles


@on_the_model
def test_bits_with_blocks_depend_neither_on_the_batch_nor_on_the_cores(backend):
    """The whole batch is dealt out by key head, and its first sequence alone by line."""
    problem = make([140] * 8, [520] * 8, key_heads=2, width=8, deterministic=True)
    problem = with_blocks(with_dropout(problem), 64, 64, (9, 0, 1), mask_steps=False)
    given, _ = exact(problem)
    together = launch(backend, "cpu", problem, given)
    problem |= {name: problem[name][:1] for name in INPUTS}
    with sim.record(cube_cores=20):
        alone = launch(backend, "cpu", problem, {name: t[:1] for name, t in given.items()})
    torch.testing.assert_close(alone, [t[:1] for t in together], rtol=0, atol=0)


@on_ascend
@both_ways
@pytest.mark.parametrize("layout", LAYOUTS)
def test_dropout(backend, device, layout, deterministic):
    check_both_ways(backend, device, with_dropout(LAYOUTS[layout]()), deterministic)


# name: the arguments of assert_caught
MUTANTS = {
    "two cores add to a shared page in the deterministic mode": (
        "attention/backward/plan.h",
        "args.deterministic && p.block_table",
        "false",
        lambda: check_both_ways("sim", "cpu", sharing_pages(48), True),
        WRONG_VALUE,
    ),
    "partial and hidden blocks are taken for full": (
        "attention/backward/walk.h",
        "= rows.StatesOf(keys);",
        "= kAllFull;",
        lambda: check("sim", "cpu", with_blocks(make([40], [90]), 7, 10, (1, 1, 1))),
        WRONG_VALUE,
    ),
    "dropped weights reach grad_value": (
        "attention/backward/vector.h",
        "if (p_.dropout_seeds) ZeroUnless(x, x, kept, count);",
        "",
        lambda: check("sim", "cpu", with_dropout(make([11], [70]))),
        WRONG_VALUE,
    ),
    "a sum takes hidden scores": (
        "attention/backward/sums.h",
        "ZeroUnless(terms.data, values, counted_,",
        "CopyElements(terms.data, values,",
        lambda: check_hidden_scores("sim", "cpu", "diagonal"),
        WRONG_VALUE,
    ),
}


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_is_caught(name, monkeypatch):
    assert_caught(monkeypatch, *MUTANTS[name])
