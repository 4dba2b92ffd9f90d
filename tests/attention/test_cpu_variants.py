"""The CPU kernels' programs, blocks, dropout and sums, with steps that are written by hand."""

import math
import random

import pytest
import torch

from torch_ascend_ops._attention.program.launch import broadcasting
from torch_ascend_ops._runtime.launch import kernels

from .entry_point import (
    FULL,
    HIDDEN,
    IMMEDIATE,
    contract,
    launch,
    operand_shapes,
    problem_fields,
)
from .problems import KEY_FORMS, QUERY_FORMS, check_problem, fused, make_problem, results, slots
from .test_cpu_kernels import CAUSAL, INPUTS, assert_same_bits

pytestmark = [pytest.mark.kernels, pytest.mark.backends("cpu")]

FORMS = ("uniform", "row", "key", "dense", "diagonal")


def both_passes(problem, grad_out, gradient_steps=(), summed=()):
    """The forward's four results, the three gradients, and those of the operands in `summed`."""
    out, lse, largest, weight_sums = launch("cpu", "cpu", problem, statistics=True)
    grads = {f"grad_{name}": torch.full(problem[name].shape, math.nan) for name in INPUTS}
    sums = [torch.zeros(problem["operands"][i].shape) for i in summed]
    kernels["cpu"].attention_backward(
        **problem_fields("cpu", "cpu", problem, gradient_steps),
        **{"out": out, "lse": lse, "weight_sums": weight_sums, "delta": torch.empty_like(lse)},
        **{"grad_out": grad_out, "grad_lse": None, "deterministic": True, **grads},
        sums=[broadcasting(total) for total in sums],
    )
    return [out, lse, largest, weight_sums, *grads.values(), *sums]


def check_both_passes(problem, set_threads, gradient_steps=(), summed=()):
    """Against float64, and one thread's bits against three's."""
    exact = problem | {name: problem[name].double().requires_grad_() for name in INPUTS}
    exact["operands"] = [
        t.double().requires_grad_() if i in summed else t
        for i, t in enumerate(problem.get("operands", ()))
    ]
    leaves = [*(exact[name] for name in INPUTS), *(exact["operands"][i] for i in summed)]
    expected = contract(exact)
    grad_out = torch.randn(expected[0].shape)
    grads = torch.autograd.grad(expected[0], leaves, grad_out.double(), materialize_grads=True)
    set_threads(3)
    together = both_passes(problem, grad_out, gradient_steps, summed)
    set_threads(1)
    assert_same_bits(both_passes(problem, grad_out, gradient_steps, summed), together)
    for actual, wanted in zip(together, [*expected, *grads], strict=True):
        size = float(wanted.detach().nan_to_num(0, 0, 0).abs().max())
        torch.testing.assert_close(actual.double(), wanted, rtol=0, atol=2e-5 * (1 + size))


class Variant:
    """Adds steps that read new operands to a problem."""

    def __init__(self, problem):
        self.problem, self.gradient, self.summed = problem, [], []
        self.score, self.mask = problem["steps"] = [], []
        self.operands = problem["operands"] = []

    def load(self, to, form, leading, make):
        self.operands.append(make((*leading, *operand_shapes(self.problem)[form])))
        return "diagonal" if form == "diagonal" else "load", to, len(self.operands) - 1

    def add_bias(self, form, leading):
        self.score += [self.load(2, form, leading, torch.randn), ("mul", 2, 2, IMMEDIATE, 0.5)]
        self.score += [("add", 0, 2, 0)]
        step = "sum_diagonal" if form == "diagonal" else "sum"
        self.gradient += [("mul", 3, 1, IMMEDIATE, 0.5), (step, 0, 3, len(self.summed))]
        self.summed.append(len(self.operands) - 1)

    def add_table(self, form, leading):
        indices = self.load(5, form, leading, lambda shape: torch.randint(-2, 11, shape).int())
        self.operands.append(torch.randn(1, 1, 1, 9))
        self.score += [indices, ("gather", 2, 5, len(self.operands) - 1), ("add", 0, 0, 2)]
        self.gradient += [("scatter", 5, 1, len(self.summed), 9)]
        self.summed.append(len(self.operands) - 1)

    def add_alibi(self, leading):
        slopes = self.load(3, "uniform", leading, lambda shape: torch.rand(shape) / 16)
        self.score += [("distance", 2), slopes, ("mul", 2, 2, 3), ("sub", 0, 0, 2)]

    def check(self, set_threads):
        check_both_passes(self.problem, set_threads, self.gradient, self.summed)


@pytest.mark.parametrize("seed", range(4))
def test_random_variants(backend, threads, seed):
    draw = random.Random(seed)
    for _ in range(8):
        random_variant(draw).check(threads)


def random_variant(draw):
    """Decoded or prefilled, with enough keys for several tiles and for gaps between patches."""
    pick, often = draw.choice, lambda: draw.random() < 0.4
    dense = draw.random() < 0.6
    queries, keys = ("dense", "dense") if dense else (pick(QUERY_FORMS), pick(KEY_FORMS))
    q_len, k_len = pick(((1, 700), (3, 600), (23, 300), (90, 270), (150, 140)))
    key_heads = pick((1, 2))
    heads = key_heads * pick((1, 2, 3))
    problem = make_problem(
        [q_len, q_len if queries == "dense" else 5],
        [k_len, k_len if keys == "dense" else 41],
        heads=heads,
        key_heads=key_heads,
        width=pick((5, 16)),
        queries=queries,
        keys=keys,
        strided=often(),
        align_ends=often(),
        alibi_diagonal=pick((0, 5)),
        softcap=pick((0, 0, 2.0)),
    )
    problem |= pick(({}, {}, {"max_diagonal": 7}, {"min_diagonal": -50, "max_diagonal": 40}))
    batch, variant = len(problem["query"]), Variant(problem)

    def leading(entries=2):
        return pick((1, entries)), pick((1, 1, heads))

    def stripes(shape):
        return (torch.rand(shape) < 0.8) & (torch.arange(shape[3]) // pick((1, 20, 70)) % 3 != 1)

    for _ in range(pick((0, 1, 2))):
        variant.add_bias(pick(FORMS), leading())
    if often():
        variant.add_table(pick(FORMS), leading())
    if often():
        variant.add_alibi(leading())
    if often() or dense:
        variant.mask += [variant.load(6, pick(FORMS[1:]), leading(), stripes)]
    if often():
        labels = lambda shape: torch.randint(3, shape).int()  # noqa: E731
        variant.mask += [variant.load(to, pick(FORMS), (1, 1), labels) for to in (2, 3)]
        variant.mask += [("int_le", 4, 2, 3)] + [("logical_and", 7, 4, 6)] * bool(variant.mask[2:])
    if often():
        mask = stripes((*leading(batch), pick((1, problem["query"].size(2))), slots(problem)))
        problem["mask"] = pick((mask, torch.randn(mask.shape) + mask.log()))
    if dense and not often():
        sides = pick((1, 3, 16, 128)), pick((1, 7, 16, 64))
        shape = (*leading(), -(-q_len // sides[0]), -(-k_len // sides[1]))
        states = torch.randint(4, shape) * (torch.rand(shape) < pick((0.3, 1)))
        problem["blocks"] = states.byte(), *sides
    if often():
        problem["dropout"] = torch.randint(-(2**31), 2**31, (batch,)).int(), 0.25
    return variant


@pytest.mark.parametrize("leading", [(1, 1), (1, 3), (2, 1)], ids=str)
def test_items_share_every_form_of_sum(backend, threads, leading):
    """An item of 256 rows ends within a token."""
    variant = Variant(make_problem([200] * 2, [110] * 2, heads=3, width=4))
    for form in FORMS:
        variant.add_bias(form, leading)
    variant.add_table("diagonal", leading)
    variant.check(threads)


@pytest.mark.parametrize("heads", [1, 2, 3, 4, 8, 16])
def test_distances_under_every_grouping(backend, threads, heads):
    variant = Variant(make_problem([19], [100], heads=heads, **CAUSAL))
    variant.add_alibi((1, heads))
    variant.check(threads)


@pytest.mark.parametrize("queries", [1, 64])
@pytest.mark.parametrize("hider", ["blocks", "steps"])
def test_gaps_are_not_multiplied(backend, queries, hider):
    """If a hidden value were multiplied by 0, its NaN would spread."""
    problem = make_problem([queries], [512], heads=4, key_heads=2)
    seen = (torch.arange(512) // 32 % 2 == 0).view(1, 1, 1, -1)
    if hider == "blocks":
        problem["blocks"] = torch.where(seen[..., ::32], FULL, HIDDEN).byte(), 64, 32
    else:
        problem |= {"steps": ([], [("load", 2, 0)]), "operands": [seen]}
    grad_out = torch.randn(1, 4, queries, 16)
    clean = both_passes(problem, grad_out)
    problem["value"][:, :, ~seen.flatten()] = math.nan
    assert_same_bits(both_passes(problem, grad_out), clean)


def test_a_head_visits_only_its_own_blocks(backend):
    problem = make_problem([32], [256])
    problem["blocks"] = FULL * torch.eye(2, dtype=torch.uint8).view(1, 2, 1, 2), 32, 128
    clean = launch("cpu", "cpu", problem)[0]
    problem["value"][:, :, 128:] = math.nan
    assert_same_bits(launch("cpu", "cpu", problem)[0][:, 0], clean[:, 0])


def test_a_row_that_sees_nothing_has_no_gradient_whatever_the_steps_give(backend):
    """The backward clears such a row's query, which turns -|score| / 0 into -0 / 0."""
    problem = make_problem([20], [20], heads=1)
    divisors = (torch.arange(20) != 3).float().view(1, 1, -1, 1)
    steps = [("abs", 0, 0), ("mul", 0, 0, IMMEDIATE, -1.0), ("load", 2, 0), ("div", 0, 0, 2)]
    problem |= {"steps": (steps, []), "operands": [divisors]}
    _, lse, _, _, *grads = both_passes(problem, torch.randn(1, 1, 20, 16))
    assert lse[0, 0, 3] == -math.inf
    assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize("name", ["exp", "log", "sqrt", "tanh", "floor"])
def test_functions_over_all_the_floats(backend, name):
    """With one key, the largest score is the function's value. It shows -inf and NaN too."""
    sizes = torch.cat([torch.logspace(-37, 38, 300), torch.linspace(0, 87, 700)])
    edges = torch.tensor([1 + 2**-23, 1 - 2**-24, 88.7, 88.8, 2**23 - 0.5, 2**23 + 1, math.inf])
    x = torch.cat([sizes, -sizes, edges, torch.tensor([-math.inf, -200, math.nan])])
    problem = make_problem([len(x)], [1], heads=1)
    problem |= {"steps": ([("load", 2, 0), (name, 0, 2)], []), "operands": [x.view(1, 1, -1, 1)]}
    actual = launch("cpu", "cpu", problem, statistics=True)[2].flatten()
    expected = getattr(torch, name)(x.double()).float()
    rtol = 0 if name in ("sqrt", "floor") else 5e-7
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=0, equal_nan=True)


def test_huge_decoded_scores_have_the_backwards_bits(backend, threads):
    """Each huge row gives one value all its weight. The other key head is decoded as usual."""
    problem = make_problem([2], [700], heads=2, key_heads=2, width=64, strided=True)
    problem["sinks"], inputs = torch.zeros(2), ["value", "sinks"]
    plain = fused(problem)[0]
    problem["query"][:, 0] *= 3e6
    threads(1)
    found = results(fused, problem, inputs)
    assert_same_bits(found["out"][:, 1], plain[:, 1])
    check_problem(problem, gradients=inputs)
    threads(4)
    assert_same_bits(results(fused, problem, inputs), found)


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("band", [(-9, 0), (1, 0)], ids=["window", "no diagonal"])
def test_pages_outside_the_diagonals_are_not_looked_up(backend, queries, band):
    problem = make_problem([queries] * 2, [200] * 2, keys="paged", page=8, align_ends=True)
    problem |= {"min_diagonal": band[0], "max_diagonal": band[1]}
    grad_out = torch.randn(2, 2, queries, 16)
    check_problem(problem)
    clean = both_passes(problem, grad_out)
    problem["block_table"][:, : (191 - queries) // 8 if band[0] < 0 else None] = -(2**31)
    assert_same_bits(both_passes(problem, grad_out), clean)


def test_the_paged_backward_does_not_follow_the_tables_width(backend):
    """A row of sums for each slot would take a terabyte."""
    problem = make_problem([3] * 8, [30] * 8, width=64, keys="paged", page=4096)
    grad_out = torch.randn(8, 2, 3, 64)
    narrow = both_passes(problem, grad_out)
    problem["block_table"] = problem["block_table"].repeat(1, 1 << 17)
    assert_same_bits(both_passes(problem, grad_out), narrow)


@pytest.mark.parametrize("queries", [2, 40])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("keys", ["ranges", "paged"])
def test_the_stride_of_columns_changes_no_bit(backend, queries, dtype, keys):
    shape = {"heads": 2, "key_heads": 2, "width": 40, "value_width": 21, "page": 48}
    problem = make_problem([queries], [150], dtype=dtype, keys=keys, **shape)
    seen = torch.rand(1, 2, queries, slots(problem)) < 0.7
    for mask in (seen, (torch.randn(seen.shape) + seen.log()).to(dtype)):
        problem["mask"] = mask
        expected = results(fused, problem, INPUTS)
        for lay_out in (lambda t: t.mT.contiguous().mT, lambda t: torch.stack([t, t], 4)[..., 0]):
            others = {name: lay_out(problem[name]) for name in ("key", "value", "mask")}
            assert_same_bits(results(fused, problem | others, INPUTS), expected)
