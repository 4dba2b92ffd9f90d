"""Under every kind of checkpointing, tensors are freed on time, and by their reference counts.

The garbage collector is off: it would free a cycle late, and one through autograd's nodes never.
"""

import functools
import gc
import inspect
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import torch_ascend_ops as ops
from torch_ascend_ops import flash_attn

TOKENS, HEADS, WIDTH = 8, 2, 16
TILE, STATE = (4, 16), (4, 1)
QKV = [(1, HEADS, TOKENS, WIDTH)] * 3
DENSE, PACKED = (1, TOKENS, HEADS, WIDTH), (TOKENS, HEADS, WIDTH)


def integers(like, *values):
    return torch.tensor(values, dtype=torch.int32, device=like.device)


def varlen(function, *tensors):
    bounds, sides = integers(tensors[0], 0, 3, TOKENS), min(len(tensors), 2)
    return function(*tensors, *[bounds] * sides, *[TOKENS] * sides, causal=True)


def with_state(step):
    return lambda x, sum, max: step(x, in_sum=sum, in_max=max)


def paged(q, k, v):
    return flash_attn.flash_attn_with_kvcache(
        q, k, v, cache_seqlens=integers(q, 6), block_table=integers(q, [1, 0])
    )


@functools.cache
def causal_blocks(device):
    return create_block_mask(lambda b, h, i, j: i >= j, 1, 1, TOKENS, TOKENS, device, 4)


def flex_with_mods(q, k, v, bias):
    def score_mod(score, b, h, i, j):
        return score.tanh() + bias[h, j]

    return ops.flex_attention(q, k, v, score_mod, causal_blocks(q.device), return_lse=True)


# Each is a function, and the shapes of its arguments.
CASES = {
    "softmax_flashv2": (ops.softmax_flashv2, TILE),
    "softmax_flashv2 with state": (with_state(ops.softmax_flashv2), TILE, STATE, STATE),
    "softmax_flashv2 nz": (functools.partial(ops.softmax_flashv2, layout="nz"), (2, 16, 16)),
    "softmax_flashv2_tile_max": (with_state(ops.softmax_flashv2_tile_max), TILE, STATE, STATE),
    "reduce_sum": (functools.partial(ops.reduce_sum, dim=1), TILE),
    "reduce_mean": (ops.reduce_mean, TILE),
    "reduce_max": (functools.partial(ops.reduce_max, dim=0), TILE),
    "reduce_min": (ops.reduce_min, TILE),
    "pows": (functools.partial(ops.pows, exponent=1.5), TILE),
    "pows of a tensor": (ops.pows, TILE, ()),
    "sparse4to2_prune": (ops.sparse4to2_prune, TILE),
    "finalize_attention": (ops.finalize_attention, TILE, STATE, STATE),
    "merge_attention": (ops.merge_attention, TILE, TILE[:1], TILE, TILE[:1]),
    "fused_attention": (lambda *qkv: torch.ops.ascend.fused_attention(*qkv)[:2], *QKV),
    "flash_attention": (ops.flash_attention, *QKV),
    "flash_attention with a mask, sinks and dropout": (
        lambda q, k, v, mask, sinks: ops.flash_attention(
            q, k, v, mask, 0.25, sinks=sinks, return_lse=True
        ),
        *QKV,
        (TOKENS, TOKENS),
        (HEADS,),
    ),
    "flash_attention with a score_mod": (
        lambda q, k, v, slope: ops.flash_attention(
            q, k, v, score_mod=lambda scores, i, j: scores + slope * (i - j)
        ),
        *QKV,
        (),
    ),
    "flash_attention with a score_mod that cannot be traced": (
        lambda *qkv: ops.flash_attention(*qkv, score_mod=lambda s, i, j: s.sin().mT.mT),
        *QKV,
    ),
    "flash_attention with a score_mod that mixes scores": (
        lambda *qkv: ops.flash_attention(*qkv, score_mod=lambda s, i, j: s + s.flip(-3)),
        *QKV,
    ),
    "flex_attention": (ops.flex_attention, *QKV),
    "flex_attention with mods": (flex_with_mods, *QKV, (HEADS, TOKENS)),
    "ring_attention": (functools.partial(ops.ring_attention, is_causal=True), *QKV),
    "flash_attn_func": (
        lambda q, k, v, slopes: flash_attn.flash_attn_func(q, k, v, alibi_slopes=slopes.float()),
        *[DENSE] * 3,
        (HEADS,),
    ),
    "flash_attn_kvpacked_func": (
        flash_attn.flash_attn_kvpacked_func,
        DENSE,
        (1, TOKENS, 2, HEADS, WIDTH),
    ),
    "flash_attn_qkvpacked_func": (
        flash_attn.flash_attn_qkvpacked_func,
        (1, TOKENS, 3, HEADS, WIDTH),
    ),
    "flash_attn_varlen_func": (
        functools.partial(varlen, flash_attn.flash_attn_varlen_func),
        *[PACKED] * 3,
    ),
    "flash_attn_varlen_kvpacked_func": (
        functools.partial(varlen, flash_attn.flash_attn_varlen_kvpacked_func),
        PACKED,
        (TOKENS, 2, HEADS, WIDTH),
    ),
    "flash_attn_varlen_qkvpacked_func": (
        functools.partial(varlen, flash_attn.flash_attn_varlen_qkvpacked_func),
        (TOKENS, 3, HEADS, WIDTH),
    ),
    "apply_rotary_emb": (
        lambda x: flash_attn.layers.rotary.apply_rotary_emb(x, *x.new_ones(2, TOKENS, 4)),
        DENSE,
    ),
    "flash_attn_with_kvcache": (paged, DENSE, *[(2, 4, HEADS, WIDTH)] * 2),
}


def selective(policy):
    def choose(ctx, op, *args, **kwargs):
        return policy if op.namespace == "ascend" else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, choose)
    return functools.partial(checkpoint, use_reentrant=False, context_fn=contexts)


def nested(layer, *inputs):
    def outer(*inputs):
        return plain(layer, *[tensor.sqrt() for tensor in inputs])

    return plain(outer, *inputs)


plain = functools.partial(checkpoint, use_reentrant=False)
KEEPS_OUTPUTS = "selective, saving our ops"
CHECKPOINTS = {
    "plain": plain,
    "selective": selective(CheckpointPolicy.MUST_RECOMPUTE),
    KEEPS_OUTPUTS: selective(CheckpointPolicy.MUST_SAVE),
    "nested": nested,
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
}


class Layer:
    """Calls the function on copies that nothing else holds, and watches them and its results."""

    def __init__(self, function, ending):
        self.function, self.ending, self.inputs, self.outputs = function, ending, [], []

    def __call__(self, *leaves):
        inputs = [leaf.clone() for leaf in leaves]
        self.inputs += [StorageWeakRef(tensor.untyped_storage()) for tensor in inputs]
        outputs = tree_leaves(self.function(*inputs))
        self.outputs += [StorageWeakRef(tensor.untyped_storage()) for tensor in outputs]
        return sum(self.ending(output.float()) for output in outputs)


def alive(storages):
    return sum(not storage.expired() for storage in storages)


def faults(function, leaves, kind):
    # A recomputation stops with an exception at the last op that saves a tensor. A sum saves none,
    # so that op is then ours, and it is left half done.
    for ending, backward in itertools.product((torch.sum, torch.linalg.norm), (False, True)):
        layer = Layer(function, ending)
        loss = CHECKPOINTS[kind](layer, *leaves)
        if alive(layer.inputs) or (alive(layer.outputs) and kind != KEEPS_OUTPUTS):
            yield f"{kind}: tensors are held between the forward and the backward"
        if backward:
            loss.backward()
            if alive(layer.inputs + layer.outputs):
                yield f"{kind}: tensors are held after the backward"
        del loss
        if alive(layer.inputs + layer.outputs):
            yield f"{kind}: tensors outlive the graph, {backward=}"


@pytest.fixture(autouse=True)
def _without_the_collector():
    plain(torch.sin, torch.ones(1, requires_grad=True))  # It imports Dynamo, which makes cycles.
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def ring_of_one(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore::torch_ascend_ops.SlowPathWarning")
@pytest.mark.parametrize("name", CASES)
def test_nothing_is_held(name, device, request):
    function, *shapes = CASES[name]
    if name == "ring_attention":
        request.getfixturevalue("ring_of_one")
    leaves = [(torch.rand(shape) + 0.5).to(device, torch.half).requires_grad_() for shape in shapes]
    found = [fault for kind in CHECKPOINTS for fault in faults(function, leaves, kind)]
    assert not found


def test_every_differentiable_function_has_a_case():
    others = {
        *("argmax", "softmax_flashv2_", "backend_for", "use_backend", "get_include", "activate"),
        *(f"sparse4to2_{name}" for name in ("convert", "pack", "unpack", "quant_matmul")),
        *(f"register_transformers_{name}" for name in ("attention", "quantization")),
    }
    functions = {
        name
        for module in (ops, flash_attn)
        for name in module.__all__
        if inspect.isfunction(getattr(module, name))
    }
    assert functions - others <= set(CASES)


@pytest.mark.parametrize("kind", ["plain", "selective", "nested"])
def test_a_tensor_kept_on_the_context_is_noticed(kind):
    class Hoarding(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad

    assert list(faults(Hoarding.apply, [torch.ones(2, requires_grad=True)], kind))
