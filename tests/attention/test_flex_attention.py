"""flex_attention, against its definition in float64."""

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from torch.utils.flop_counter import FlopCounterMode

from torch_ascend_ops import flex_attention, sim

from .oracle import assert_matches, oracle, qkv, with_gradients


def grid(query, key):
    """(batch, head, q_idx, kv_idx) of every score."""
    sizes = *query.shape[:3], key.size(2)
    return torch.meshgrid([torch.arange(n, device=query.device) for n in sizes], indexing="ij")


def exact(query, key, value, score_mod=None, mask_mod=None):
    places = grid(query, key)
    return oracle(
        query,
        key,
        value,
        None if mask_mod is None else mask_mod(*places),
        enable_gqa=True,
        score_mod=None if score_mod is None else lambda s, *_: score_mod(s, *places),
    )


def causal(b, h, q, kv):
    return q >= kv


MASKS = {
    "causal": (causal, None, None, 128),
    "a window and a prefix": (lambda b, h, q, kv: ((q - kv).abs() < 9) | (kv < 2), None, None, 32),
    "by batch entry": (lambda b, h, q, kv: kv < 260 * b, 2, None, (256, 64)),
    "by head": (lambda b, h, q, kv: kv < q + 130 * h - 140, None, 4, 128),
    "nothing": (lambda b, h, q, kv: q < 0, None, None, 128),
}


@pytest.mark.backends("reference", "cpu", "npu")
@pytest.mark.parametrize("modified", [False, True])
@pytest.mark.parametrize("name", MASKS)
def test_masks_and_mods(device, name, modified):
    mask_mod, batch, heads, size = MASKS[name]
    mask = create_block_mask(mask_mod, batch, heads, 140, 390, device, size)
    inputs = [t.requires_grad_() for t in (*qkv(140, 390, 4, 2, device=device), torch.randn(4, 3))]
    table = inputs[3].to(device)
    score_mod = (lambda s, b, h, q, kv: s * (1 + b) + table[h, (q - kv) % 3]) if modified else None
    actual = flex_attention(*inputs[:3], score_mod, mask, enable_gqa=True, return_lse=True)
    expected = exact(*inputs[:3], score_mod, mask_mod)
    assert_matches(
        with_gradients(actual, inputs, retain_graph=True), with_gradients(expected, inputs)
    )


@pytest.mark.backends("sim")
def test_a_mask_alone_runs_on_the_fused_kernels(backend):
    inputs = [t[:1, :1] for t in qkv(130, 130, dtype=torch.float16)]
    with sim.record() as launches:
        actual = flex_attention(*inputs, None, create_block_mask(causal, 1, 1, 130, 130, "cpu"))
    assert {launch.kernel for launch in launches} == {"attention"}
    expected = exact(*inputs, None, causal)[0]
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=2e-3)


@pytest.mark.usefixtures("small_tiles")
def test_a_mod_is_written_for_one_score(device):
    inputs, bias = qkv(device=device), torch.randn(2, 4, 13, device=device, requires_grad=True)

    def chained(score, b, h, q, kv):
        assert score.dim() == q.dim() == 0
        score += bias[b][h][kv]
        return score

    actual = flex_attention(*inputs, chained, return_lse=True)
    expected = exact(*inputs, lambda s, b, h, q, kv: s + bias[b, h, kv])
    assert_matches(with_gradients(actual, [bias]), with_gradients(expected, [bias]))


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


@pytest.mark.parametrize("how", ["grad", "compile", "fullgraph"])
def test_under_transforms(how):
    mask, (q, k, v) = create_block_mask(causal, None, None, 11, 13, "cpu"), qkv()
    slope = torch.rand(4)

    def loss(attention, mask, q, slope):
        return attention(q, k, v, lambda s, b, h, i, j: s * slope[h], mask)[0].square().sum()

    def ours(q, slope):
        return loss(lambda *args: flex_attention(*args, return_lse=True), mask, q, slope)

    inputs = [q.requires_grad_(), slope.requires_grad_()]
    if how == "grad":
        actual = torch.func.grad(ours, (0, 1))(*inputs)
    else:
        compiled = torch.compile(ours, fullgraph=how == "fullgraph", backend="aot_eager")
        actual = torch.autograd.grad(compiled(*inputs), inputs)
        torch.compiler.reset()
    assert_matches(actual, torch.autograd.grad(loss(exact, causal, *inputs), inputs))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": torch.ones(4, 11, 8)}, ValueError, r"query must be \[batch, heads, tokens"),
        ({"block_mask": torch.ones(11, 13)}, TypeError, "must be a BlockMask, got Tensor"),
        ({"block_mask": (None, None, 22, 26)}, ValueError, "made for 22 queries and 26 keys"),
        ({"block_mask": (3, None, 11, 13)}, ValueError, r"batch and heads, \[3, 1\]"),
        ({"score_mod": 3}, TypeError, "score_mod must be callable"),
        ({"score_mod": lambda s, b, h, q, kv: q >= kv}, TypeError, "must return a float tensor"),
    ],
)
def test_bad_arguments(change, error, message):
    if isinstance(change.get("block_mask"), tuple):
        change = {"block_mask": create_block_mask(causal, *change["block_mask"], "cpu")}
    with pytest.raises(error, match=message):
        flex_attention(**dict(zip(("query", "key", "value"), qkv(), strict=True)) | change)
