"""fused_attention under vmap, forward mode, higher derivatives and checkpointing."""

import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from torch_ascend_ops import flash_attention

from .oracle import assert_agrees, assert_matches, oracle, qkv, with_gradients
from .problems import formula, fused, make_problem, to_device

each_way = pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="op"),
        pytest.param({"score_mod": lambda s, i, j: s.tanh() + (i - j) / 8}, id="program"),
        pytest.param(
            {"score_mod": lambda s, i, j: s.sin()}, id="loop", marks=pytest.mark.slow_path
        ),
    ],
)


def small_problem(dtype=torch.float32, **forms):
    lengths = ([2, 3], [4, 3]) if forms else ([3, 3], [4, 4])
    options = {"max_diagonal": 1, "align_ends": True, "softcap": 2.0, "width": 2, "page": 2}
    problem = make_problem(*lengths, dtype=dtype, **options, **forms)
    shapes = {"mask": (1, 2, problem["query"].size(2), 1), "sinks": (2,), "alibi_slopes": (2, 2)}
    problem |= {name: torch.randn(shape, dtype=dtype) for name, shape in shapes.items()}
    return {name: t.nan_to_num() if torch.is_tensor(t) else t for name, t in problem.items()}


def as_function(attention, problem, names):
    def function(*tensors):
        out, lse = attention(problem | dict(zip(names, tensors, strict=True)))
        return out, lse.nan_to_num(0, 0, 0)

    return function, [problem[name] for name in names]


@pytest.mark.parametrize("forms", [{}, {"queries": "packed", "keys": "paged"}])
def test_derivatives_of_every_kind(forms):
    problem = small_problem(torch.float64, **forms)
    seeds = torch.arange(len(problem["query"]), dtype=torch.int32)
    problem |= {"dropout_p": 0.25, "dropout_seeds": seeds}
    names = "query", "key", "value", "mask", "sinks", "alibi_slopes"
    function, inputs = as_function(fused, problem, names)
    inputs = [tensor.requires_grad_() for tensor in inputs]
    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, **options)


@pytest.mark.parametrize("forms", [{}, {"queries": "packed", "keys": "ranges"}])
@pytest.mark.slow_path
def test_torch_func(device, forms):
    problem = small_problem(**forms)

    def transformed(attention, device):
        moved = {name: t.to(device) if torch.is_tensor(t) else t for name, t in problem.items()}
        function, (q, k) = as_function(attention, moved, ("query", "key"))

        def loss(q):
            return sum(result.square().sum() for result in function(q, k)).float()

        return [
            *torch.func.jvp(function, (q, k), (q.flip(2), k))[1],
            *torch.func.jacrev(lambda k: function(q, k))(k),
            torch.func.hessian(loss)(q),
            torch.func.jacrev(torch.func.grad(loss))(q),
            torch.func.jvp(lambda q: torch.func.jvp(loss, (q,), (q,))[1], (q,), (q.flip(3),))[1],
        ]

    for actual, expected in zip(
        transformed(fused, device), transformed(formula, "cpu"), strict=True
    ):
        torch.testing.assert_close(actual.cpu(), expected.float(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "names", [("query", "key", "value"), ("query",), ("key", "value", "mask"), ("sinks",)]
)
@pytest.mark.parametrize("size", [0, 3])
def test_vmap_and_its_gradients(device, dtype, names, size):
    problem = small_problem(dtype) | {
        "mask": torch.randn(1, 2, 3, 4),
        "key_ends": torch.tensor([4, 2]).int(),
    }
    function, inputs = as_function(fused, to_device(problem, device), names)
    inputs = [torch.randn(*t.shape[:1], size, *t.shape[1:]).to(t) for t in inputs]

    def with_grads(function, *tensors):
        def loss(*tensors):
            return sum(result.square().sum() for result in function(*tensors))

        return *function(*tensors), *torch.func.grad(loss, tuple(range(len(names))))(*tensors)

    if not size:
        assert [t.shape for t in torch.vmap(function, 1)(*inputs)] == [
            (0, 2, 2, 3, 2),
            (0, 2, 2, 3),
        ]
        return

    def one_by_one(attention):
        dense = functools.partial(formula, dtype=torch.float64 if attention is oracle else dtype)
        dense, _ = as_function(dense, problem, names)
        each = [with_grads(dense, *(t[:, i].cpu() for t in inputs)) for i in range(size)]
        return list(map(torch.stack, zip(*each, strict=True)))

    assert_agrees(
        torch.vmap(functools.partial(with_grads, function), 1)(*inputs), dtype, one_by_one
    )


@each_way
def test_dropout_follows_vmaps_randomness(options):
    def run(randomness):
        attention = functools.partial(flash_attention, dropout_p=0.5, **options)
        return torch.vmap(attention, randomness=randomness)(*(t.expand(2, *t.shape) for t in qkv()))

    assert torch.equal(*run("same"))
    assert not torch.equal(*run("different"))


@pytest.mark.usefixtures("small_tiles")
@each_way
@pytest.mark.slow_path
def test_ordinary_autograd(options):
    (q, k, v), trainable = qkv(5, 7), torch.ones((), requires_grad=True)
    for result in flash_attention(q, k, v, return_lse=True, **options):
        result += trainable
        assert torch.autograd.grad(result.sum(), trainable)[0] == result.numel()

    def derivatives(attention):
        def function(q):
            return attention(q, k, v, is_causal=True, **options)[0].float()

        out = function(q.requires_grad_())
        grads = torch.arange(3.0).view(3, 1, 1, 1, 1) * out.detach()
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(q, k[:, :, :5]))).tangent
        return [
            torch.autograd.functional.jacobian(lambda q: function(q)[0, 0], q, vectorize=True),
            *torch.vmap(lambda g: torch.autograd.grad(out, q, g, retain_graph=True))(grads),
            tangent,
        ]

    ours = functools.partial(flash_attention, return_lse=True)
    assert_matches(derivatives(ours), derivatives(oracle))
    meta = torch.empty(2, 5, 8, device="meta", requires_grad=True)
    flash_attention(meta, meta, meta, dropout_p=0.5, **options).sum().backward()
    assert meta.grad.shape == meta.shape


@pytest.mark.usefixtures("small_tiles")
@each_way
@pytest.mark.parametrize("saved", ["aten.bmm", "ascend.fused_attention"])
def test_selective_checkpointing(device, dtype, saved, options):
    space, name = saved.split(".")
    ops = [getattr(getattr(torch.ops, space), name).default]
    contexts = functools.partial(create_selective_checkpoint_contexts, ops)
    inputs = qkv(dtype=dtype)

    def run(attention, device="cpu"):
        def layer(q, k, v):
            return attention(q * 2, k, v, is_causal=True, **options)[0].sin()

        leaves = [tensor.detach().to(device).requires_grad_() for tensor in inputs]
        if attention is not ours:
            return with_gradients([layer(*leaves)], leaves)
        out = checkpoint(layer, *leaves, use_reentrant=False, context_fn=contexts)
        return with_gradients([out], leaves)

    ours = functools.partial(flash_attention, return_lse=True)
    assert_agrees(run(ours, device), dtype, run)
