"""sparse4to2_convert."""

import pytest
from torch import nn

import torch_ascend_ops as ops
from tests.sparse.models import dense, sparse_names


def test_what_is_replaced_and_what_stays():
    shared, embedding, head = nn.Linear(8, 8), nn.Embedding(5, 8), nn.Linear(8, 5)
    head.weight = embedding.weight
    model = nn.Sequential(
        embedding, shared, nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), shared, head
    )
    assert ops.sparse4to2_convert(model, prune=True, skip=["2.[1-9]"]) is model
    assert sparse_names(model) == ["1", "2.0"]
    assert model[3] is model[1]
    assert model[4] is head


class Adapter(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("last", "prune", "message"),
    [
        (lambda: nn.Linear(8, 8), False, "'1'.*at most two non-zeros"),
        (lambda: Adapter(8, 8), True, "'1'.*plain nn.Linear"),
        (lambda: nn.Linear(65536, 1), True, "'1'.*65535"),
        (lambda: nn.MultiheadAttention(8, 2), True, "'1.out_proj'.*MultiheadAttention reads its"),
        (lambda: dense("t5"), True, r"T5DenseActDense reads its weight.*'\*\.wo' in skip"),
    ],
)
def test_a_failure_names_the_layer_and_changes_nothing(last, prune, message):
    model = nn.Sequential(nn.Linear(8, 8), last())
    model[0].weight.data = ops.sparse4to2_prune(model[0].weight.data)
    before = list(model.modules())
    with pytest.raises((TypeError, ValueError), match=message):
        ops.sparse4to2_convert(model, prune=prune)
    assert list(model.modules()) == before


@pytest.mark.parametrize(
    ("pattern", "advice"),
    [
        ("q_proj", r"did you mean '\*\.q_proj'"),
        ("model.layers.0", r"did you mean 'model\.layers\.0\.\*'"),
        ("mlp", r"did you mean '\*\.mlp\.\*'"),
        ("*.query", "the first few are .*q_proj"),
    ],
)
def test_a_pattern_that_spares_no_layer_is_refused(pattern, advice):
    model = dense("llama")
    with pytest.raises(ValueError, match=advice):
        ops.sparse4to2_convert(model, prune=True, skip=["lm_head", pattern])
    assert not sparse_names(model)


def test_a_pattern_may_name_what_stays_anyway():
    model = dense("gpt2")
    ops.sparse4to2_convert(model.transformer.h[0], prune=True)
    ops.sparse4to2_convert(model, prune=True, skip=["lm_head", "*.wte", "*.h.0.*"])
    assert len(sparse_names(model)) == 8
