"""The branches of the CPU kernels' tiling, and what they promise beyond the right values."""

import math

import pytest
import torch

from torch_ascend_ops._runtime import libraries

from .problems import check_problem, fused, make_problem, results
from .variants import multiplies_bfloat16

pytestmark = [pytest.mark.kernels, pytest.mark.backends("cpu")]

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
INPUTS = ("query", "key", "value")
CAUSAL = {"max_diagonal": 0, "align_ends": True}


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_decoding_at_every_count_of_rows(backend, dtype):
    """13 rows are the fewest to be prefilled. 80 is an odd count of vectors, 21 is ragged."""
    for widths in ((64, 80), (80, 21)):
        problem = make_problem(
            range(1, 14),
            [1, 2, 15, 16, 17, 31, 33, 47, 48, 49, 64, 65, 97],
            heads=1,
            width=widths[0],
            value_width=widths[1],
            dtype=dtype,
            queries="packed",
            keys="paged",
            page=5,
            **CAUSAL,
        )
        check_problem(problem, gradients=())


@pytest.mark.parametrize("keys", ["ranges", "paged"])
@pytest.mark.parametrize("mask_heads", [0, 1, 6])
def test_split_keys_are_merged(backend, threads, keys, mask_heads):
    """Decoding splits at 512 keys, and 32 prefilled rows at 768. Strided heads share an item."""
    threads(1)
    problem = make_problem(
        [1, 2, 16, 1],
        [512, 513, 1600, 1100],
        heads=6,
        key_heads=3,
        queries="packed",
        keys=keys,
        strided=True,
        sinks=torch.randn(6),
        alibi_slopes=torch.rand(4, 6) / 64,
        softcap=5.0,
        **CAUSAL,
    )
    if mask_heads:
        slots = problem["key"].size(2) * problem.get("block_table", torch.ones(1, 1)).size(1)
        begins = torch.linspace(700, 0, mask_heads)[:, None, None]  # Hides whole splits.
        problem["mask"] = (torch.arange(slots) >= begins)[None]
    check_problem(problem, gradients=())


@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (300, 300, {"heads": 2, **CAUSAL}),
        (200, 130, {"heads": 3, **CAUSAL, "dtype": torch.bfloat16}),
        (600, 600, {"heads": 1, "min_diagonal": -70, "max_diagonal": 30}),
        (600, 90, {"heads": 1, "min_diagonal": 5, "max_diagonal": 4}),
        (140, 104, {"heads": 1, "width": 300, "value_width": 131}),
    ],
    ids=["causal", "more queries than keys", "window", "no diagonal", "wide"],
)
def test_blocks_share_the_gradients_of_keys(backend, threads, queries, keys, options):
    threads(4)
    check_problem(make_problem([queries], [keys], **options))


@pytest.mark.parametrize(("width", "value_width"), [(1, 35), (7, 2), (33, 17), (48, 64), (97, 130)])
def test_bfloat16_products_pad_every_depth(backend, width, value_width):
    """They sum 2, 4 or 32 numbers at a time, along columns, keys and rows."""
    options = {"width": width, "value_width": value_width, "scale": 0.3, "dtype": torch.bfloat16}
    lengths = [13, 14, 15, 33, 80], [1, 2, 7, 8, 101]
    check_problem(make_problem(*lengths, heads=1, queries="packed", keys="packed", **options))


@pytest.mark.parametrize("first", range(4))
def test_bfloat16_products_pair_no_hidden_key_with_a_visible_one(backend, first):
    visible = torch.arange(first, first + 41)
    mask = torch.zeros(1, 1, 1, 50, dtype=torch.bool).index_fill(3, visible, True)
    problem = make_problem([20], [50], dtype=torch.bfloat16, mask=mask)
    check_problem(problem)
    clean = results(fused, problem, INPUTS)
    for name in ("key", "value"):
        problem[name] = problem[name].masked_fill(~mask.mT, math.nan)
    assert_same_bits(results(fused, problem, INPUTS), clean)


def test_bfloat16_products_read_no_row_of_another_patch(backend):
    """Each document is a vector of rows, so the depth of the keys' gradients ends inside a step."""
    document = torch.arange(64) // 16
    mask = (document[:, None] == document.repeat_interleave(2))[None, None]
    problem = make_problem([64], [128], heads=1, dtype=torch.bfloat16, mask=mask)
    check_problem(problem)
    clean = results(fused, problem, INPUTS)
    for name in INPUTS:
        problem[name].unflatten(2, (4, -1))[:, :, 1::2] = math.nan
    for name, tensor in results(fused, problem, INPUTS).items():
        actual, expected = (each.unflatten(2, (4, -1))[:, :, ::2] for each in (tensor, clean[name]))
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_a_hidden_key_inside_a_patch_has_no_effect(backend, dtype, bad):
    mask = (torch.arange(128) != 70).view(1, 1, 1, -1) & (torch.arange(128) >= 3)
    problem = make_problem([20], [128], width=35, dtype=dtype, mask=mask)
    check_problem(problem)
    clean = results(fused, problem, INPUTS)
    problem["key"][:, :, 70] = bad
    assert_same_bits(results(fused, problem, INPUTS), clean)


@pytest.mark.parametrize("transposed", [True, False])
def test_bfloat16_keys_whose_columns_are_apart_give_the_same_bits(backend, transposed):
    problem = make_problem([40], [150], width=37, value_width=50, dtype=torch.bfloat16)
    expected = results(fused, problem, INPUTS)
    for name in ("key", "value"):
        tensor = problem[name]
        doubled = torch.stack([tensor, tensor], -1)[..., 0]
        problem[name] = tensor.mT.contiguous().mT if transposed else doubled
    assert_same_bits(results(fused, problem, INPUTS), expected)


def test_the_backward_finds_the_forwards_bfloat16_scores(backend):
    """One bit of such a score is a factor of e or more, so the weights would not add up to 1."""
    problem = make_problem([150], [150], width=72, scale=3e6, dtype=torch.bfloat16, **CAUSAL)
    value = problem["value"].requires_grad_()
    (grad,) = torch.autograd.grad(fused(problem)[0].sum(), value)
    assert grad.double().sum(2).eq(2 * 150).all()


def test_only_the_bfloat16_sets_round_the_weights(backend, target):
    """The weights 1 and 0.999 are the same in bfloat16, and then opposite values cancel."""
    query, key, value = (
        torch.tensor(column, dtype=torch.bfloat16).view(1, 1, -1, 1)
        for column in ([1] * 16, [0, -(2**-10)], [1, -1])
    )
    isa = target.isa or libraries.loaded["cpu"].text("ascend_ops_cpu_isa")
    expected = torch.full_like(query, 0 if multiplies_bfloat16(isa) else math.tanh(2**-11))
    assert_same_bits(fused({"query": query, "key": key, "value": value})[0], expected)


@pytest.mark.parametrize("dtype", [torch.bool, *DTYPES], ids=str)
def test_tiles_that_a_mask_hides_are_not_multiplied(backend, dtype):
    """Each document hides the other's values. If they were multiplied by 0, NaN would spread."""
    problem = make_problem([384], [384], dtype=torch.float32 if dtype == torch.bool else dtype)
    first = torch.arange(384) < 192
    mask = (first[:, None] == first)[None, None]
    problem["mask"] = mask if dtype == torch.bool else mask.to(dtype).log()
    check_problem(problem)
    clean = results(fused, problem, INPUTS)
    problem["value"][:, :, ~first] = math.nan
    for name, tensor in results(fused, problem, INPUTS).items():
        assert_same_bits(tensor[:, :, first], clean[name][:, :, first])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_bits_depend_on_neither_threads_nor_batch(backend, threads, dtype):
    q_lens, k_lens = [1, 10, 300], [1300, 900, 400]
    problem = make_problem(
        q_lens,
        k_lens,
        heads=4,
        key_heads=2,
        dtype=dtype,
        queries="packed",
        keys="packed",
        strided=True,
    )
    problem |= CAUSAL
    threads(1)
    together = results(fused, problem, INPUTS)
    for count in (2, 7):
        threads(count)
        assert_same_bits(results(fused, problem, INPUTS), together)
    for n in range(3):
        bounds = {name: problem[name][n : n + 2] for name in ("query_bounds", "key_bounds")}
        for name, tensor in results(fused, problem | bounds, INPUTS).items():
            own = slice(
                *bounds["key_bounds" if name in ("grad_key", "grad_value") else "query_bounds"]
            )
            assert_same_bits(tensor[:, :, own], together[name][:, :, own])


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("score", [math.nan, math.inf])
def test_a_bad_score_spoils_its_row_alone(backend, queries, score):
    problem = make_problem([queries], [1100], mask=torch.zeros(1, 2, queries, 1100))
    clean = fused(problem)
    problem["mask"][0, 1, 0, 900] = score
    for actual, expected in zip(fused(problem), clean, strict=True):
        expected[0, 1, 0] = math.nan
        torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("queries", [1, 20])
def test_scores_far_apart(backend, queries):
    """The weights run from 1 through the subnormals to 0, and the maximum rises in every tile."""
    problem = make_problem([queries], [600], mask=torch.arange(-600.0, 0).view(1, 1, 1, -1) / 4)
    check_problem(problem)
    problem["mask"] = torch.full((1, 1, 1, 600), torch.finfo().min)  # Absorbs every score.
    mean = problem["value"].mean(2, keepdim=True)
    torch.testing.assert_close(fused(problem)[0], mean.expand(1, 2, queries, -1))


def test_the_threads_keep_their_subnormals(backend):
    results(fused, make_problem([300], [300]), INPUTS)
    assert (torch.full((1 << 17,), 2.0**-120) * 2.0**-20).view(torch.int32).eq(1 << 9).all()


@pytest.mark.parametrize("softcap", [0.5, 50.0, 1e6, 1e38])
def test_soft_caps_are_accurate_at_every_size(backend, softcap):
    """With one key, lse is the capped score."""
    scores = torch.logspace(-6, 8, 200) * torch.tensor([[1], [-1]])
    one = torch.ones(1, 1, 1, 1)
    problem = {"query": scores.view(1, 1, -1, 1), "key": one, "value": one, "softcap": softcap}
    exact = softcap * torch.tanh(scores.double() / softcap)
    torch.testing.assert_close(fused(problem)[1].view(2, -1).double(), exact, rtol=5e-7, atol=0)


@pytest.mark.parametrize("queries", [1, 20])
def test_a_window_at_the_end_of_the_longest_cache(backend, queries):
    """Positions near 2^30 must not overflow, or lose ALiBi's distances to rounding."""
    options = {"min_diagonal": -40, "alibi_slopes": torch.tensor([[0.5, 0.01]]), **CAUSAL}
    problem = make_problem([queries], [1], **options)

    def repeated(keys):
        return problem | {name: problem[name].expand(1, 1, keys, -1) for name in ("key", "value")}

    check_problem(repeated(100), gradients=())
    torch.testing.assert_close(fused(repeated(1 << 30)), fused(repeated(100)))
