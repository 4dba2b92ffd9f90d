"""flex_attention, against its definition in float64."""

import math

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.catalogue import causal
from torch_ascend_ops import SlowPathWarning, flex_attention, sim

from .oracle import assert_matches, oracle, qkv, with_gradients
from .variants import check_variant, dense_variant


def exact(query, key, value, score_mod=None, mask_mod=None):
    return dense_variant(query.double(), key.double(), value.double(), score_mod, mask_mod)


MASKS = {
    "causal": (causal, 128),
    "a window and a prefix": (lambda b, h, q, kv: ((q - kv).abs() < 9) | (kv < 2), 32),
    "by batch entry": (lambda b, h, q, kv: kv < 260 * b, (256, 64)),
    "by head": (lambda b, h, q, kv: kv < q + 130 * h - 140, 100),
    "nothing": (lambda b, h, q, kv: q < 0, 128),
}


@pytest.mark.parametrize("modified", [False, True])
@pytest.mark.parametrize("name", MASKS)
def test_masks_and_mods(device, dtype, name, modified):
    mask_mod, size = MASKS[name]

    def mods(table):
        def score_mod(s, b, h, q, kv):
            return s * (1 + b) + table[h, (q - kv) % 3]

        return score_mod if modified else None, mask_mod

    options = {"device": device, "dtype": dtype, "shape": (2, 4, 2, 140, 390), "block_size": size}
    check_variant(mods, {"table": torch.randn(4, 3)}, **options)


@pytest.mark.backends("sim")
def test_a_variant_is_one_launch(backend):
    inputs = qkv(130, 130, dtype=torch.float16)
    blocks = create_block_mask(causal, 1, 1, 130, 130, "cpu")
    with sim.record() as launches:
        flex_attention(*inputs, lambda s, b, h, q, kv: s + (kv - q) / (h + 1), blocks)
    assert [launch.kernel for launch in launches] == ["attention"]


class Doubled(torch.autograd.Function):
    """Its gradient is not that of its forward."""

    generate_vmap_rule = True
    forward = staticmethod(lambda x: x * 2)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, grad: grad * 3)


def chained(w):
    def score_mod(score, b, h, q, kv):
        assert score.dim() == q.dim() == 0
        score += w[b][h][kv][0]
        x, y, _ = w[b, h, q]
        return score * w[0, :, kv].square().sum().sqrt() / 4 + x * y

    return score_mod


# name: (for one score, the same for a grid of them, what the warning says)
FOR_ONE_SCORE = {
    "chained indices and reductions": (
        chained,
        lambda w: (
            lambda s, b, h, q, kv: (
                (s + w[b, h, kv, 0]) * w[0].square().sum((0, 2)).sqrt()[kv] / 4
                + w[b, h, q, 0] * w[b, h, q, 1]
            )
        ),
        None,
    ),
    "a dot product": (
        lambda w: lambda s, b, h, q, kv: s + torch.dot(w[b, h, q], w[b, 0, kv]),
        lambda w: lambda s, b, h, q, kv: s + (w[b, h, q] * w[b, 0, kv]).sum(-1),
        "lack dot",
    ),
    "undefined where hidden": (
        *[lambda w: lambda s, b, h, q, kv: (s * w[0, 0, 0, 0] / (q - kv + 1)).sin()] * 2,
        "lack sin",
    ),
    "a gradient of its own": (
        *[lambda w: lambda s, b, h, q, kv: Doubled.apply(s * w[b, h, kv, 0] / 4)] * 2,
        "autograd.Function",
    ),
}


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("name", FOR_ONE_SCORE)
def test_a_mod_is_written_for_one_score(backend, name):
    for_one, for_all, warning = FOR_ONE_SCORE[name]
    *inputs, w = leaves = [t.requires_grad_() for t in (*qkv(), torch.randn(2, 4, 13, 3))]
    blocks = create_block_mask(causal, None, None, 11, 13, "cpu", 4)
    with pytest.warns(SlowPathWarning, match=warning) if warning else torch.enable_grad():
        actual = flex_attention(*inputs, for_one(w), blocks, return_lse=True)
    expected = exact(*inputs, for_all(w), causal)
    assert_matches(with_gradients(actual, leaves), with_gradients(expected, leaves))


@pytest.mark.parametrize(
    "shown", [lambda x: x, pytest.param(torch.erf, marks=pytest.mark.slow_path)]
)
def test_a_closure_may_move_on_before_the_backward(shown):
    inputs, actual, expected = [t.requires_grad_() for t in qkv(40, 40)], 0, 0
    for window in (3, 20):
        document = torch.arange(40) // (window + 9)

        def mask_mod(b, h, q, kv):
            near = shown(2.0 * window - q + 2 * kv - kv) > 0  # noqa: B023
            return near & (document[q] == document[kv]) & (shown(q + kv + 1.0) > 0)  # noqa: B023

        blocks = create_block_mask(mask_mod, None, None, 40, 40, "cpu", 16)
        actual = actual + flex_attention(*inputs, block_mask=blocks)
        expected = expected + exact(*inputs, None, mask_mod)[0]
    assert_matches(with_gradients([actual], inputs), with_gradients([expected], inputs))


def test_a_write_to_what_the_mask_captured_is_an_error():
    (q, k, v), document = qkv(), torch.arange(13) // 5
    blocks = create_block_mask(lambda b, h, i, j: document[i] == document[j], 1, 1, 11, 13, "cpu")
    out = flex_attention(q.requires_grad_(), k, v, block_mask=blocks)
    document.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.filterwarnings("ignore::torch_ascend_ops.SlowPathWarning")
@pytest.mark.parametrize(
    "score_mod",
    [lambda s, b, h, q, kv: s if q > kv else -s, lambda s, *_: s + torch.rand_like(s)],
    ids=["a branch", "random numbers"],
)
def test_what_no_mod_can_do_is_explained(score_mod):
    with pytest.raises(RuntimeError, match="neither read them in Python nor draw random numbers"):
        flex_attention(*qkv(), score_mod)


def test_a_mod_is_called_once():
    calls, inputs = [], [t.requires_grad_() for t in qkv(300, 300)]
    flex_attention(*inputs, lambda s, *_: calls.append(1) or s / 2).sum().backward()
    assert calls == [1]


def test_return_aux(device, dtype):
    q, k, v = qkv(dtype=dtype, device=device)
    blocks = create_block_mask(lambda b, h, i, j: i > j, None, None, 11, 13, device)
    request = AuxRequest(lse=True, max_scores=True)
    _, aux = flex_attention(
        q.requires_grad_(), k, v, lambda s, *_: 2 * s, blocks, return_aux=request
    )
    scores = 2 * q.cpu().double() @ k.cpu().double().mT / math.sqrt(8)
    scores = scores.masked_fill(torch.ones(11, 13).triu().bool(), -math.inf)
    assert_matches(aux, [scores.logsumexp(3), scores.amax(3)])
    assert (aux.lse.requires_grad, aux.max_scores.requires_grad) == (True, False)
    assert flex_attention(q, k, v, return_aux=AuxRequest())[1] == (None, None)


@pytest.mark.backends("cpu", "sim")
def test_indices_are_exact_past_what_a_float_holds(backend, dtype):
    """The last 64 of 2^24 + 64 keys are visible, and of those the ones with 3 | q + kv."""
    keys = (1 << 24) + 64
    q, k = torch.zeros(1, 1, 2, 1, dtype=dtype), torch.zeros(1, 1, 1, 1, dtype=dtype)
    counts, last = torch.tensor([[[1]]]).int(), torch.tensor([[[[1]]]]).int()
    blocks = BlockMask(
        (2, keys), counts, last, *[None] * 6, (2, 1 << 24), lambda b, h, i, j: (i + j) % 3 == 0
    )
    k = k.expand(1, 1, keys, 1)
    _, lse = flex_attention(q, k, k, block_mask=blocks, return_lse=True)
    counts = [sum((i + j) % 3 == 0 for j in range(1 << 24, keys)) for i in range(2)]
    assert_matches([lse[0, 0]], [torch.tensor(counts).log()])


def test_the_listed_blocks_count_even_without_a_mask_mod():
    counts, indices = torch.tensor([[[1, 2]]]), torch.tensor([[[[1, 0, 0], [2, 0, 1]]]])
    mask = BlockMask.from_kv_blocks(counts.int(), indices.int(), BLOCK_SIZE=4)
    inputs, blocks = qkv(8, 12), torch.tensor([[0, 1, 0], [1, 0, 1]]).bool()
    expected = exact(*inputs, None, lambda b, h, q, kv: blocks[q // 4, kv // 4])
    assert_matches(flex_attention(*inputs, block_mask=mask, return_lse=True), expected)


@pytest.mark.parametrize("score_mod", [None, lambda s, b, h, q, kv: s / 2])
def test_hidden_blocks_cost_nothing(score_mod):
    mask = create_block_mask(lambda b, h, q, kv: q // 128 == kv // 128, 1, 1, 512, 512, "cpu")
    q = torch.randn(1, 1, 512, 8)
    with FlopCounterMode(display=False) as counter:
        flex_attention(q, q, q, score_mod, mask)
    assert counter.get_total_flops() == 4 * (128 * 128) * 2 * (8 + 8)


def test_under_torch_func():
    mask, (q, k, v) = create_block_mask(causal, None, None, 11, 13, "cpu"), qkv()

    def gradients(attention, mask):
        def loss(q, slope):
            out, _ = attention(q, k, v, lambda s, b, h, i, j: s * slope[h].exp(), mask)
            return out.square().sum()

        each = torch.vmap(torch.func.grad(loss, (0, 1)), (None, 0))
        return each(q, torch.arange(8).view(2, 4) / 16)

    def dense(q, k, v, score_mod, _):
        heads = torch.arange(4)[:, None, None]
        return oracle(
            q, k, v, is_causal=True, score_mod=lambda s, i, j: score_mod(s, 0, heads, i, j)
        )

    ours = gradients(lambda *args: flex_attention(*args, return_lse=True), mask)
    assert_matches(ours, gradients(dense, None))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": torch.ones(4, 11, 8)}, ValueError, r"query must be \[batch, heads, tokens"),
        ({"block_mask": torch.ones(11, 13)}, TypeError, "must be a BlockMask, got Tensor"),
        ({"block_mask": (None, None, 22, 26)}, ValueError, "made for 22 queries and 26 keys"),
        ({"block_mask": (3, None, 11, 13)}, ValueError, r"batch and heads, \[3, 1\]"),
        ({"return_lse": True, "return_aux": AuxRequest()}, ValueError, "not both"),
        ({"score_mod": lambda s, b, h, q, kv: s + torch.ones(5)[kv]}, IndexError, "out of bounds"),
        ({"score_mod": 3}, TypeError, "score_mod must be callable"),
        ({"score_mod": lambda s, b, h, q, kv: q >= kv}, TypeError, "must return a float tensor"),
    ],
)
def test_bad_arguments(change, error, message):
    if isinstance(change.get("block_mask"), tuple):
        change = {"block_mask": create_block_mask(causal, *change["block_mask"], "cpu")}
    with pytest.raises(error, match=message):
        flex_attention(**dict(zip(("query", "key", "value"), qkv(), strict=True)) | change)
