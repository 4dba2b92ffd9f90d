"""The branches of the Ascend backward, its deterministic mode, and unchecked lengths."""

import math

import pytest
import torch

from tests.support.mutants import WRONG_VALUE, assert_caught, violation
from torch_ascend_ops import sim
from torch_ascend_ops._attention import native
from torch_ascend_ops._runtime.libraries import Library

from .problems import WILD, check_problem, formula, fused, results, to_device
from .test_ascend_forward import (
    CAUSAL,
    make,
    on_ascend,
    on_the_model,
    with_everything,
    with_latents,
)

INPUTS = ("query", "key", "value")
GRADIENTS = tuple(f"grad_{name}" for name in INPUTS)


def check(problem, device="cpu"):
    """Returns the launch that works on the blocks, if the model ran it."""
    with sim.record() as launches:
        check_problem(problem, device)
    blocks = [launch for launch in launches if launch.kernel == "attention_backward"]
    assert len(blocks) == (str(device) == "cpu")
    if problem.get("deterministic"):
        assert not any(launch.unordered_atomics for launch in blocks), "expected a fixed order"
    return blocks and blocks[0]


def gradients(problem, device="cpu"):
    found = results(fused, to_device(problem, device), INPUTS)
    return [found[name] for name in GRADIENTS]


def exact_gradients(problem):
    found = results(formula, problem, INPUTS, torch.float64)
    return [found[name] for name in GRADIENTS]


def assert_near(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        tolerance = 2 * torch.finfo(got.dtype).eps * float(wanted.nan_to_num().abs().max())
        torch.testing.assert_close(got.double(), wanted, rtol=0, atol=tolerance, equal_nan=True)


def many_blocks(**options):
    """Four blocks for each core, so that each of its slots is used again."""
    return make([9] * 8, [20] * 8, heads=12, key_heads=3, **options)


def widest():
    """Quarters of the queries, halves of the keys, and a last piece of columns that is short."""
    return make([70], [140], heads=1, width=576, value_width=512, **CAUSAL)


def long_rows(**options):
    """Turns of two blocks, in rows of three: some share their queries, and some change heads."""
    return make([5], [520], heads=10, key_heads=1, **options)


BRANCHES = {
    "whole blocks of width 128": lambda: make([256], [512], heads=1, width=128),
    "blocks of one query and of one key": lambda: make([257], [257], dtype=torch.bfloat16),
    "halves of the queries": lambda: make([130], [140], heads=1, width=256, **CAUSAL),
    "the widest": widest,
    "latents in pages": lambda: with_latents(
        make([3, 3], [150, 9], width=576, keys="paged", page=48, dtype=torch.bfloat16, **CAUSAL)
    ),
    "the widest whose keys stay in L1": lambda: long_rows(width=96, value_width=81),
    "the narrowest whose keys do not": lambda: long_rows(width=97, value_width=145),
    "wide keys and odd values": lambda: make([40], [150], width=137, value_width=3, strided=True),
    "more blocks than slots": many_blocks,
    "a window that trims blocks": lambda: make([300], [800], min_diagonal=-70, **CAUSAL),
    "queries that see nothing": lambda: make([600], [40], heads=1, tokens_first=True, **CAUSAL),
    "an empty band": lambda: make([5], [9], min_diagonal=1, max_diagonal=0, sinks=torch.ones(2)),
    "a boolean mask and all else": lambda: with_everything(70, 300, torch.bool),
    "a float mask, on the widest": lambda: with_everything(20, 140, torch.float32, width=512),
    "many rows of a width just past a repeat": lambda: make([5000], [3], heads=1, width=65),
    "a tight soft cap": lambda: make([40], [70], softcap=0.7),
    "pages that no block ends on": lambda: make([20] * 2, [300, 9], keys="paged", page=7, **CAUSAL),
    "packed, with empty sequences": lambda: make(
        [2, 0, 260, 3], [270, 9, 30, 0], queries="packed", keys="packed", **CAUSAL
    ),
}


@on_ascend
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_of_the_tiling(device, name, deterministic):
    check(BRANCHES[name]() | {"deterministic": deterministic}, device)


@on_ascend
def test_operands_that_repeat_one_row(device):
    problem = make([20], [30])
    problem["value"] = problem["value"][:, :, :1].expand(-1, -1, 30, -1)

    def gradient(attention, problem):  # sum() gives grad_out strides of 0.
        query = problem["query"].requires_grad_()
        return torch.autograd.grad(sum(t.sum() for t in attention(problem)), query)[0].cpu()

    exact = gradient(formula, problem | {"query": problem["query"].double()})
    assert_near([gradient(fused, to_device(problem, device))], [exact])


def check_hidden_keys(device, dtype, hiding):
    """The last two keys are hidden from all queries but the last two."""
    problem = make([40], [40], dtype=dtype, softcap=5.0, **hiding)
    expected = exact_gradients(problem)[0]
    problem["key"][0, 0, -2:, :4] = torch.tensor([math.nan, -math.nan, math.inf, -math.inf])
    expected[:, :, -2:] = math.nan
    assert_near(gradients(problem, device)[:1], [expected])


@on_ascend
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("hiding", [CAUSAL, {"mask": torch.ones(1, 1, 40, 40).tril().bool()}])
def test_a_key_that_is_not_finite_reaches_only_the_queries_that_see_it(device, dtype, hiding):
    check_hidden_keys(device, dtype, hiding)


@on_ascend
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_largest_finite_key_is_kept(device, dtype):
    problem = make([3], [4], heads=1, dtype=dtype, scale=2**-8, **CAUSAL)
    problem["query"][..., 0] = 0
    problem["key"][0, 0, 0, 0] = -torch.finfo(dtype).max
    problem["value"] /= 16
    assert_near(gradients(problem, device)[:1], exact_gradients(problem)[:1])


@on_ascend
def test_a_row_that_sees_nothing_ignores_its_gradients(device):
    mask = torch.tensor([False, True, False, True, True])[:, None].expand(1, 1, 5, 3)
    problem = make([5], [3], sinks=torch.full((2,), -math.inf), mask=mask)

    def grads(filler):
        moved = to_device(problem, device)
        inputs = [moved[name].requires_grad_() for name in (*INPUTS, "sinks")]
        out, lse = fused(moved)
        grad_lse = torch.ones_like(lse).masked_fill(lse == -math.inf, filler)
        grad_out = grad_lse[..., None].expand_as(out).to(out.dtype)
        return torch.autograd.grad((out, lse), inputs, (grad_out, grad_lse))

    torch.testing.assert_close(grads(math.nan), grads(0))


@pytest.fixture
def unchecked(monkeypatch):
    """Lengths and tables reach the model as they would a card."""
    monkeypatch.setattr(native, "read_spans", lambda problem: None)


def check_bad_index(device, name, index, value, deterministic=False):
    """Only the second sequence's queries may be lost."""
    problem = make([20] * 3, [40, 300, 70], keys="paged", page=64, deterministic=deterministic)
    problem["key_begins"] = torch.zeros(3, dtype=torch.int32)
    problem["key"].nan_to_num_(), problem["value"].nan_to_num_()
    expected = exact_gradients(problem)[0]
    expected[1] = math.nan
    problem[name][index] = value
    assert_near(gradients(problem, device)[:1], [expected])


@on_ascend
@pytest.mark.parametrize(
    "fault",
    [
        ("key_ends", 1, WILD),
        ("key_begins", 1, -1),
        ("block_table", (1, 0), -1),
        ("block_table", (1, 4), WILD),
        ("block_table", (1, 4), 16, True),
    ],
)
def test_a_bad_length_or_page_gives_its_queries_nan(device, unchecked, fault):
    check_bad_index(device, *fault)


@on_ascend
@pytest.mark.parametrize("name", ["query_bounds", "key_bounds"])
@pytest.mark.parametrize("bounds", [[1, 4, WILD, 10], [1, 4, 2, 10], [1, 4, -WILD, 10]])
def test_bad_bounds_spare_the_queries_before_them(device, unchecked, name, bounds):
    problem = make([3, 2, 4], [3, 2, 4], queries="packed", keys="packed")
    expected = exact_gradients(problem)[0]
    problem[name] = torch.tensor(bounds, dtype=torch.int32)
    actual = gradients(problem, device)[0]
    assert_near([actual[:, :, 1:4]], [expected[:, :, 1:4]])
    assert actual[:, :, 4:6].isnan().all()


def check_order_of_sums(device, sequences):
    """A group's first two heads cancel, and would swallow a third that was added any sooner."""
    lengths = [8] * sequences, [300] * sequences
    problem = make(*lengths, heads=16, key_heads=4, dtype=torch.bfloat16, deterministic=True)
    problem["query"][:, 1::4] = problem["query"][:, ::4]
    moved = to_device(problem, device)
    inputs = [moved[name].requires_grad_() for name in ("key", "value")]
    out, grad_out = fused(moved)[0], torch.randn_like(problem["query"])

    def grads(size):
        grad_out[:, ::4], grad_out[:, 1::4] = size, -size
        return torch.autograd.grad(out, inputs, grad_out.to(device), retain_graph=True)

    torch.testing.assert_close(grads(2.0**40), grads(0), rtol=0, atol=0)


@on_ascend
@pytest.mark.parametrize("sequences", [2, 5], ids=["by line", "by key head"])
def test_the_deterministic_mode_adds_in_order(device, sequences):
    check_order_of_sums(device, sequences)


def check_no_sum_is_unordered():
    """Cores that race may happen to add in the right order, so the model counts the races."""
    with sim.record() as launches:
        check_order_of_sums("cpu", 2)
    assert not any(launch.unordered_atomics for launch in launches), "expected a fixed order"


@on_the_model
def test_deterministic_bits_depend_neither_on_the_batch_nor_on_the_cores(backend):
    """The whole batch is dealt out by key head, and its first sequence alone by line."""
    problem = make([8] * 4, [800] * 4, heads=12, key_heads=4, width=8, deterministic=True)
    with sim.record() as launches:
        together = gradients(problem)
        with sim.record(cube_cores=20):
            first = gradients(problem | {name: problem[name][:1] for name in INPUTS})
    for one, whole in zip(first, together, strict=True):
        assert torch.equal(one, whole[:1])
    once, twice = (x.gm_written_bytes for x in launches if x.kernel == "attention_backward")
    assert twice > 1.2 * once / 4


@on_the_model
def test_hidden_blocks_are_skipped(backend):
    blocks = check(make([4], [20_000], heads=1, min_diagonal=-99, **CAUSAL))
    assert blocks.gm_read_bytes < 5 * 103 * 16 * 2 + 4 * 4 * 128 * 4


@on_the_model
def test_the_workspace_grows_no_faster_than_the_inputs(backend, monkeypatch):
    sizes, new_workspace = {}, Library.new_workspace

    def measure(library, entry, *arguments):
        sizes[entry] = new_workspace(library, entry, *arguments)
        return sizes[entry]

    monkeypatch.setattr(Library, "new_workspace", measure)
    problem = make([6000], [6000], heads=1, min_diagonal=1, max_diagonal=0)
    gradients(problem)
    inputs = sum(problem[name].nbytes for name in INPUTS)
    assert 2 * inputs <= sizes["attention_backward"].nbytes <= 3 * inputs + 27 * 2**20


# name: the arguments of assert_caught
MUTANTS = {
    "the cube does not wait for the vector cores": (
        "attention/backward/cube.h",
        "WeightsStored(job.block->slot).Wait();",
        "",
        lambda: check(many_blocks()),
        violation("(race|flag)"),
    ),
    "hidden keys are used as they are": (
        "attention/backward/walk.h",
        "block.to_queries && block.may_hide",
        "false",
        lambda: check_hidden_keys("cpu", torch.bfloat16, CAUSAL),
        WRONG_VALUE,
    ),
    "another head's queries are taken for loaded": (
        "attention/backward/walk.h",
        "b.head == line_.head &&",
        "",
        lambda: check(long_rows()),
        WRONG_VALUE,
    ),
    "a load replaces operands that are still in use": (
        "attention/backward/cube.h",
        "Order<HardEvent::MTE1_MTE2>();",
        "",
        lambda: check(widest()),
        violation("(race|flag)"),
    ),
    "a wide gradient repeats its first columns": (
        "attention/backward/operands.h",
        "| piece.col / 64",
        "",
        lambda: check(widest()),
        WRONG_VALUE,
    ),
    "a missing page is read": (
        "attention/backward/walk.h",
        "run.batch >= 0 &&",
        "",
        lambda: check_bad_index("cpu", "block_table", (1, 4), WILD),
        violation("global-bounds"),
    ),
    "one core's additions pass each other": (
        "attention/backward/cube.h",
        "t_.sharing != Sharing::kByBlock",
        "false",
        lambda: check(make([8], [300], heads=1, deterministic=True)),
        WRONG_VALUE,
    ),
    "several cores add to one sum in the deterministic mode": (
        "attention/backward/plan.h",
        "if (!deterministic) return",
        "if (true) return",
        check_no_sum_is_unordered,
        WRONG_VALUE,
    ),
}


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_is_caught(name, monkeypatch, unchecked):
    assert_caught(monkeypatch, *MUTANTS[name])
