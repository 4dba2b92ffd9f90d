"""flash_attn_with_kvcache's tree_mask, against the same mask written out for every slot."""

import pytest
import torch

from tests.support.mutants import WRONG_VALUE, assert_caught
from torch_ascend_ops.flash_attn import flash_attn_with_kvcache

from .problems import check_problem, make_problem, slots


def random_trees(batch, tokens):
    """Each token sees itself and its ancestors."""
    trees = torch.eye(tokens, dtype=torch.bool).repeat(batch, 1, 1)
    for tree in trees:
        for token in range(1, tokens):
            tree[token] |= tree[torch.randint(token, ())]
    return trees


def check_tree(device, tokens, lengths, keys, shared=False, gradients=()):
    torch.manual_seed(0)
    problem = make_problem([tokens] * len(lengths), lengths, keys=keys, dtype=torch.float16)
    trees = random_trees(1 if shared else len(lengths), tokens)
    ends = problem["key_ends"].tolist() if keys != "dense" else lengths
    mask = torch.ones(len(lengths), 1, tokens, tokens + slots(problem), dtype=torch.bool)
    for n, end in enumerate(ends):
        mask[n, 0, :, end : end + tokens] = trees[n % len(trees)]

    def run(p):
        out, lse = flash_attn_with_kvcache(
            *(p[name].transpose(1, 2) for name in ("query", "key", "value")),
            cache_seqlens=p.get("key_ends"),
            cache_leftpad=p.get("key_begins"),
            block_table=p.get("block_table"),
            return_softmax_lse=True,
            tree_mask=(trees[0] if shared else trees).to(device),
        )
        return out.transpose(1, 2), lse

    check_problem(problem | {"mask": mask[..., tokens:]}, device, gradients, run)


@pytest.mark.parametrize(
    ("tokens", "lengths", "keys", "shared"),
    [
        (13, [1300, 517, 13], "paged", False),  # Split, across two steps, and without a prefix.
        (70, [600, 31], "ranges", True),  # The second has fewer keys than the mask has columns.
        (1, [40, 9], "paged", False),
        (5, [96, 96], "dense", False),
    ],
)
def test_a_tree_covers_each_sequences_last_keys(device, tokens, lengths, keys, shared):
    check_tree(device, tokens, lengths, keys, shared)


def test_gradients_follow_the_tree(device):
    check_tree(device, 6, [40, 21], "paged", gradients=("query", "key", "value"))


@pytest.mark.backends("sim", "npu")
def test_appended_tokens_are_the_tree_also_when_compiled(device):
    q, k, v = torch.randn(3, 1, 4, 2, 16, device=device).half()
    caches = torch.randn(2, 1, 9, 2, 16, device=device).half()
    tree = random_trees(1, 4)[0].to(device)
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    out = compiled(q, *(c.clone() for c in caches), k, v, cache_seqlens=3, tree_mask=tree)
    whole = [torch.cat([old[:, :3], new], 1) for old, new in zip(caches, (k, v), strict=True)]
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(t.cpu().double().transpose(1, 2) for t in (q, *whole)),
        torch.nn.functional.pad(tree.cpu(), (3, 0), value=True),
    )
    torch.testing.assert_close(out.cpu().double(), expected.transpose(1, 2), rtol=0, atol=3e-3)


def test_a_bad_tree_is_refused_before_anything_is_appended():
    q, cache, tree = torch.ones(2, 3, 1, 8), torch.zeros(2, 9, 1, 8), torch.ones(3, 3).bool()

    def call(*rotary, tree_mask):
        flash_attn_with_kvcache(
            q, cache, cache.clone(), q, q, *rotary, cache_seqlens=2, tree_mask=tree_mask
        )

    with pytest.raises(ValueError, match=r"tree_mask must have shape \[3, 3\]"):
        call(tree_mask=tree[:2])
    with pytest.raises(TypeError, match="tree_mask"):
        call(tree_mask=tree.float())
    with pytest.raises(ValueError, match="turn q and k before the call"):
        call(*torch.ones(2, 9, 4), tree_mask=tree)
    assert not cache.any()


def test_a_mutant_that_hides_keys_before_the_tree_is_caught(monkeypatch):
    assert_caught(
        monkeypatch,
        "attention/scores.h",
        "(true, padding, 0, 1)",
        "(true, padding, 0, 0)",
        lambda: check_tree("cpu", 5, [50], "dense"),
        WRONG_VALUE,
    )
