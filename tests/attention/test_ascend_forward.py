"""The branches of the Ascend forward, and what only a card would meet: unchecked lengths."""

import math

import pytest
import torch

from tests.support.mutants import WRONG_VALUE, assert_caught, violation
from torch_ascend_ops import sim
from torch_ascend_ops._runtime.libraries import loaded

from .entry_point import launch
from .problems import WILD, check_problem, formula, fused, make_problem, results, to_device

on_ascend = pytest.mark.backends("sim", "npu")
on_the_model = pytest.mark.backends("sim")
CAUSAL = {"max_diagonal": 0, "align_ends": True}


def make(q_lens, k_lens, **options):
    torch.manual_seed(0)
    return make_problem(q_lens, k_lens, **{"dtype": torch.float16, **options})


def check(problem, device="cpu"):
    with sim.record() as launches:
        check_problem(problem, device, gradients=())
    assert str(device) != "cpu" or "attention" in [each.kernel for each in launches]
    return launches


def with_everything(q_len, k_len, mask_dtype, **options):
    problem = make([q_len], [k_len], heads=4, key_heads=2, softcap=200.0, **CAUSAL, **options)
    mask = torch.rand(1, 4, q_len, k_len) < 0.7
    if mask_dtype != torch.bool:
        mask = (torch.randn(mask.shape) + mask.log()).to(mask_dtype)
    return problem | {"mask": mask, "alibi_slopes": torch.rand(1, 4) / 64, "sinks": torch.randn(4)}


def paired(**options):
    """More panels than cores, so that several share each task."""
    return make([300], [700], heads=10, key_heads=10, **options)


def decoding(k_lens, **options):
    return make([1] * len(k_lens), k_lens, **{"heads": 4, "keys": "paged", **options})


def with_latents(problem, value_width=512):
    return problem | {"value": problem["key"][..., :value_width]}


def rising(problem):
    """From slab to slab, some rows' scores fall, some grow by less than the slack, some by more."""
    queries, keys = problem["query"].size(2), problem["key"].size(2)
    growth = torch.linspace(-3, 30, queries)[:, None] * (torch.arange(keys) // 128 / 4)
    return problem | {"mask": growth[None, None]}


BRANCHES = {
    "pairs of panels, and one left over": lambda: paired(**CAUSAL),
    "a pair that starts in different slabs": lambda: make(
        [768], [768], heads=5, key_heads=5, min_diagonal=-100, **CAUSAL
    ),
    "a pair of which one sees nothing": lambda: paired(max_diagonal=-200),
    "a pair of two heads": lambda: make([130], [520], heads=16, key_heads=4, width=8),
    "four panels that start in different slabs": lambda: make(
        [1024], [700], heads=12, key_heads=12, width=1, min_diagonal=-200
    ),
    "more steps than slots": lambda: make(
        [40], [2100], key_heads=25, heads=25, dtype=torch.bfloat16
    ),
    "whole tiles of width 128": lambda: make([128], [1024], heads=1, width=128),
    "the widest with long steps": lambda: make([129], [300], heads=1, width=320),
    "the widest": lambda: make([129], [300], heads=1, width=576, value_width=512),
    "latents in two slots": lambda: with_latents(decoding([520, 3], heads=128, width=576)),
    "latents in three slots, on splits": lambda: with_latents(
        make([2], [1100], width=500, **CAUSAL), 300
    ),
    "wide keys and narrow values": lambda: make([40], [530], width=192, value_width=72),
    "heads packed with several queries": lambda: make([3], [90], heads=50, sinks=torch.randn(50)),
    "a boolean mask and all else": lambda: with_everything(100, 600, torch.bool),
    "a 16-bit mask, on the widest": lambda: with_everything(70, 300, torch.float16, width=512),
    "one row of mask for all queries": lambda: make(
        [37], [601], mask=torch.rand(1, 1, 1, 601) < 0.5
    ),
    "a float mask, on splits": lambda: with_everything(5, 2100, torch.float32),
    "as many splits as there can be": lambda: decoding(
        [32_768, 1025, 7], page=128, width=8, key_heads=2
    ),
    "splits of several slabs": lambda: make([16], [5000], value_width=136),
    "splits of several panels, some blind": lambda: make(
        [150], [2300], width=8, min_diagonal=-2000, max_diagonal=-900, align_ends=True
    ),
    "splits merged a strip at a time": lambda: decoding([9000], width=8, value_width=500),
    "splits within a window": lambda: decoding([3000], min_diagonal=-1500, **CAUSAL),
    "splits among packed prefills": lambda: make(
        [2, 0, 140, 1], [2500, 9, 1100, 1300], queries="packed", keys="packed", **CAUSAL
    ),
    "a group larger than a panel, on splits": lambda: make([1], [1100], heads=130, width=8),
    "scores that rise, in one panel": lambda: rising(make([100], [1000], sinks=torch.randn(2))),
    "scores that rise, in pairs of panels": lambda: rising(paired()),
    "scores that rise, on latents": lambda: rising(with_latents(make([3], [700], width=576))),
    "pages that no slab ends on": lambda: make([20, 20], [700, 60], keys="paged", page=7),
}


@on_ascend
@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_of_the_tiling(device, name):
    check(BRANCHES[name](), device)


@on_ascend
def test_rows_further_apart_than_a_copy_reaches(device):
    problem = make([3], [5], heads=1)
    for name in ("query", "key", "value"):
        dense = problem[name]
        problem[name] = dense.new_empty(1, 1, dense.size(2), 70_000)[..., :16].copy_(dense)
    check(problem, device)


@on_the_model
@pytest.mark.parametrize("axis", range(3))
def test_offsets_that_need_more_than_32_bits(backend, tmp_path, axis):
    """The operands share a sparse file, of which a few pages are ever touched."""
    far = 2**32 + 4096
    memory = torch.from_file(str(tmp_path / "sparse"), True, far + 4096, dtype=torch.float16)
    near = make([2, 2], [2, 2], key_heads=2, mask=torch.randn(2, 2, 2, 2).half(), **CAUSAL)
    apart = dict(near)
    for n, name in enumerate(("query", "key", "value", "mask")):
        strides = list(near[name].stride())
        strides[axis] = far
        apart[name] = memory.as_strided(near[name].shape, strides, 256 * n).copy_(near[name])
    actual, expected = (results(fused, p, ("query", "key", "value")) for p in (apart, near))
    (tmp_path / "sparse").unlink()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@on_ascend
def test_keys_that_outgrow_l2_are_taken_a_few_heads_at_a_time(device):
    problem = make([130] * 2, [40, 9], heads=3, key_heads=3, keys="paged", page=64)
    table = torch.nn.functional.pad(problem["block_table"], (0, 5000), value=WILD)
    check(problem | {"block_table": table}, device)


@on_ascend
@pytest.mark.parametrize("softcap", [1e-60, 1e6, 1e60])
def test_extreme_soft_caps(device, softcap):
    problem = make([20], [40], softcap=softcap)
    check_nan_only_in(
        slice(0), (t.cpu() for t in fused(to_device(problem, device))), formula(problem)
    )


@on_ascend
@pytest.mark.parametrize("keys", [40, 2100])
def test_rows_that_see_nothing_or_what_is_not_finite(device, keys):
    problem = make([4], [keys], heads=1, mask=torch.zeros(1, 1, 4, keys))
    problem["mask"][0, 0, 0] = -math.inf
    problem["mask"][0, 0, 1:3, -1] = torch.tensor([math.inf, math.nan])
    problem["value"][0, 0, 5, 0] = math.nan
    out, lse = (t.cpu()[0, 0] for t in fused(to_device(problem, device)))
    assert out[0].eq(0).all()
    assert out[1:3].isnan().all()
    assert out[3, 1:].isfinite().all()
    expected = torch.tensor([-math.inf, math.nan, math.nan])
    torch.testing.assert_close(lse[:3], expected, equal_nan=True)


def check_nan_only_in(rows, actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        wanted[rows] = math.nan
        torch.testing.assert_close(got.double(), wanted, rtol=0, atol=2e-3, equal_nan=True)


def check_bad_index(backend, device, name, index, value, queries=1):
    problem = make([queries] * 3, [40, 2100, 1100], keys="paged", page=128)
    problem["key_begins"] = torch.zeros(3, dtype=torch.int32)
    problem["key"].nan_to_num_(), problem["value"].nan_to_num_()
    expected = formula(problem)
    problem[name][index] = value
    check_nan_only_in(1, launch(backend, device, problem), expected)


@on_ascend
@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize(
    ("name", "index", "value"),
    [
        ("key_ends", 1, WILD),
        ("key_ends", 1, 17 * 128 + 1),
        ("key_ends", 1, -1),
        ("key_begins", 1, -1),
        ("key_begins", 1, 2150),
        ("block_table", (1, 0), -1),
        ("block_table", (1, 9), 3 * 17 + 1),
        ("block_table", (1, 16), WILD),
    ],
)
def test_a_bad_length_or_page_gives_its_sequence_nan(backend, device, name, index, value, queries):
    check_bad_index(backend, device, name, index, value, queries)


@on_ascend
@pytest.mark.parametrize(
    ("bounds", "lost"),
    [
        ([-1, 4, 6, 10], slice(0, 4)),
        ([1, WILD, 6, 10], slice(0, 6)),
        ([1, 4, 6, 13], slice(6, None)),
        ([1, 4, 2, 10], slice(4, None)),  # The third would write the first one's rows.
    ],
)
def test_bad_query_bounds_give_nan_where_no_good_sequence_lies(backend, device, bounds, lost):
    problem = make([3, 2, 4], [5, 6, 7], queries="packed", keys="packed")
    expected = formula(problem)
    problem["query_bounds"] = torch.tensor(bounds, dtype=torch.int32)
    check_nan_only_in((0, slice(None), lost), launch(backend, device, problem), expected)


@on_ascend
def test_bad_key_bounds_cannot_overrun_the_room_for_splits(backend, device):
    problem = make([1] * 7, [1100] * 7)
    problem |= {name: problem[name][:1].expand(7, -1, -1, -1) for name in ("key", "value")}
    expected = formula(problem)
    problem |= {name: problem[name][:1] for name in ("key", "value")}
    problem["key_bounds"] = torch.tensor([0, 1100] * 4, dtype=torch.int32)
    check_nan_only_in(slice(1, None, 2), launch(backend, device, problem), expected)


def check_bits_of_each_sequence_alone(q_lens, k_lens, **options):
    problem = make(q_lens, k_lens, queries="packed", keys="packed", **CAUSAL, **options)
    together = fused(problem)
    q_bounds, k_bounds = problem.pop("query_bounds"), problem.pop("key_bounds")
    for n in range(len(q_lens)):
        rows, cols = slice(*q_bounds[n : n + 2]), slice(*k_bounds[n : n + 2])
        parts = {"query": rows, "key": cols, "value": cols}
        with sim.record(cube_cores=20):
            alone = fused(problem | {name: problem[name][:, :, at] for name, at in parts.items()})
        for one, whole in zip(alone, together, strict=True):
            assert torch.equal(one, whole[:, :, rows]), f"sequence {n} is not equal"


@on_the_model
def test_bits_depend_neither_on_the_batch_nor_on_the_cores(backend):
    check_bits_of_each_sequence_alone([1, 4, 140, 2], [5000, 9000, 2500, 100])
    # Together these are worked on in pairs of panels, and alone they are not.
    check_bits_of_each_sequence_alone([260] * 4, [700] * 4, heads=4, width=8, min_diagonal=-301)


@on_the_model
def test_one_long_cache_fills_every_core(backend):
    attention, merge = check(decoding([24 * 1024], page=256, width=8))
    assert (attention.cores, merge.kernel) == (24 + 48, "attention_merge")


@on_the_model
def test_latents_are_read_once(backend):
    problem = with_latents(make([1], [640], width=576))
    (kernel,) = check(problem)
    assert 1 <= kernel.gm_read_bytes / problem["key"].nbytes < 1.1


@on_the_model
def test_totals_are_added_to_in_a_fixed_order(backend):
    (kernel,) = check(make([20], [1000], width=256))
    assert kernel.unordered_atomics == 0


@on_the_model
def test_hidden_keys_are_not_read(backend):
    problem = decoding([20_000], keys="ranges", min_diagonal=-99, **CAUSAL)
    assert sum(each.gm_read_bytes for each in check(problem)) < 2 * 100 * (16 + 16) * 2


@on_the_model
def test_the_roofline_counts_visible_scores(backend):
    (kernel,) = check(make([300], [700], width=1, min_diagonal=-450, **CAUSAL))
    visible = torch.ones(300, 700).tril(400).triu(400 - 450).sum()
    assert kernel.roofline_cycles == pytest.approx(2 * visible * 7 / 64 / 48, abs=1)
    (kernel,) = check(make([5], [40], keys="paged"))
    assert kernel.roofline_cycles is None


@on_the_model
def test_the_workspace_follows_the_inputs_and_not_their_products(backend, monkeypatch):
    sizes, allocate = [], loaded["sim"].new_workspace

    def measured(*args):
        workspace = allocate(*args)
        sizes.append(workspace.nbytes)
        return workspace

    monkeypatch.setattr(loaded["sim"], "new_workspace", measured)
    for count in (100, 200):  # Any of them might hold all the keys, for all that the host knows.
        problem = make([0] * count, [20] * count, queries="packed", keys="packed")
        fused(problem | {"query": problem["query"].new_zeros(1, 2, 64, 16)})
    assert sizes[1] - sizes[0] < problem["key"].nbytes / 4


def long_prefill():
    check(BRANCHES["more steps than slots"]())


# name: the arguments of assert_caught
MUTANTS = {
    "the cube does not wait for the probabilities": (
        "attention/forward/cube.h",
        "    ProbabilitiesReady(slot).Wait();\n",
        "",
        long_prefill,
        violation("(race|flag)"),
    ),
    "a missing page is read": (
        "attention/sequence.h",
        "page >= 0 && page < p_.key_batch ? page : -1",
        "page",
        lambda: check_bad_index("sim", "cpu", "block_table", (1, 9), WILD),
        violation("global-bounds"),
    ),
    "a total is rescaled before the cube has added to it": (
        "attention/forward/vector.h",
        "      AwaitTotals(begun_by_panel_[step.panel]);\n",
        "",
        lambda: check(BRANCHES["scores that rise, in one panel"]()),
        violation("(race|uninitialised)"),
    ),
    "a shift never rises": (
        "attention/forward/softmax.h",
        "kShiftSlack = 5;",
        "kShiftSlack = 50;",
        lambda: check(BRANCHES["scores that rise, in one panel"]()),
        WRONG_VALUE,
    ),
    "every split counts the sink": (
        "attention/forward/finish.h",
        " && task.split == 0",
        "",
        lambda: check(decoding([2100], sinks=torch.full((4,), 8.0))),
        WRONG_VALUE,
    ),
    "slabs start where a task's keys do": (
        "attention/forward/walk.h",
        "static_cast<uint32_t>(keys_.begin - task_->keys.begin) % t_.step_keys",
        "0",
        lambda: check_bits_of_each_sequence_alone(
            [260] * 4, [900] * 4, heads=3, key_heads=3, width=8, min_diagonal=-601
        ),
        WRONG_VALUE,
    ),
}


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_is_caught(name, monkeypatch):
    assert_caught(monkeypatch, *MUTANTS[name])
