"""scaled_dot_product_attention under activate(), against itself without."""

import functools
import re
from unittest import mock

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

from torch_ascend_ops import activate, use_backend
from torch_ascend_ops._integrations.activation import choice, gate

from .watch import BOTH_PASSES, assert_agree, compare, launches, randn, results

kernels = pytest.mark.backends("cpu", "sim", "npu")
Q, KV, LARGE = (2, 4, 9, 16), (2, 4, 12, 16), (1, 2, 256, 64)


def hiding_a_row(q):
    mask = torch.arange(9 * 12).view(9, 12) % 5 > 0
    mask[3] = False
    return mask.to(q.device)


def by_token(*tensors):
    return [t.transpose(1, 2) for t in tensors]


CALLS = {
    "plain": (sdpa, Q, KV, KV),
    "causal": (functools.partial(sdpa, is_causal=True, scale=0.3), Q, KV, KV),
    "grouped": (functools.partial(sdpa, enable_gqa=True), Q, *[(2, 2, 12, 16)] * 2),
    "transposed": (lambda *qkv: sdpa(*by_token(*qkv)), *[(2, 9, 4, 16)] * 3),
    "one token": (lambda *qkv: sdpa(*by_token(*qkv)), (1, 1, 4, 16), *[(1, 9, 4, 16)] * 2),
    "packed": (lambda x: sdpa(*x.permute(2, 0, 3, 1, 4)), (2, 9, 3, 4, 16)),
    "expanded query": (lambda q, k: sdpa(q.expand(Q), k, k), (1, 4, 9, 16), KV),
    "boolean mask": (lambda q, k, v: sdpa(q, k, v, hiding_a_row(q)), Q, KV, KV),
    "float mask": (lambda q, k, v: sdpa(q, k, v, k[:, :1, None, :, 0].detach()), Q, KV, KV),
    "learned mask": (sdpa, Q, KV, KV, (4, 9, 12)),
    "three axes": (sdpa, Q[1:], KV[1:], KV[1:]),
    "five axes": (sdpa, (2, *Q), (2, *KV), (2, *KV)),
    "shared keys": (sdpa, Q, *[(1, 4, 12, 16)] * 2),
    "narrow values": (lambda *qkv: sdpa(*by_token(*qkv)), *[(2, 9, 4, 16)] * 2, (2, 9, 4, 8)),
    "lower right": (lambda *qkv: sdpa(*qkv, causal_lower_right(9, 12)), Q, KV, KV),
    "checkpoint": (functools.partial(checkpoint, sdpa, use_reentrant=False), Q, KV, KV),
    "checkpoint, three axes": (
        lambda *qkv: checkpoint(sdpa, *qkv, use_reentrant=False),
        Q[1:],
        KV[1:],
        KV[1:],
    ),
}


@kernels
@pytest.mark.parametrize("name", CALLS)
def test_gives_torchs_results(name, device, dtype, any_size):
    function, *shapes = CALLS[name]
    inputs = randn(*shapes, dtype=dtype, device=device)
    assert compare(function, *inputs) == BOTH_PASSES
    if name != "learned mask":
        with torch.inference_mode():
            assert compare(function, *inputs) == {"forward"}


@pytest.mark.parametrize("name", ["transposed", "one token", "packed", "boolean mask"])
@pytest.mark.parametrize("forward_is_ours", [False, True])
def test_either_pass_may_be_torchs(name, forward_is_ours, any_size):
    function, *shapes = CALLS[name]
    inputs = randn(*shapes)
    expected = torch.autograd.grad(function(*inputs).sum(), inputs)
    activation = activate() if forward_is_ours else None
    with launches() as seen:
        out = function(*inputs)
        with activation or activate():
            if activation:
                activation.remove()
            actual = torch.autograd.grad(out.sum(), inputs)
    assert set(seen) == {"forward" if forward_is_ours else "backward"}
    assert_agree(actual, expected)
    assert [t.stride() for t in actual] == [t.stride() for t in expected]


@kernels
def test_dropout_drops_weights_and_is_replayed_by_a_checkpoint(device, dtype):
    q, k = randn(*[(4, 8, 64, 64)] * 2, dtype=dtype, device=device)
    v = torch.eye(64).to(q).expand_as(q)  # So the result is the weights.
    weights = sdpa(q, k, v).detach().cpu()
    with activate(), launches() as seen:
        runs = []
        for wrap in (
            functools.partial,
            functools.partial(functools.partial, checkpoint, use_reentrant=False),
        ):
            torch.manual_seed(1)
            runs.append(results(wrap(lambda q, k: sdpa(q, k, v, dropout_p=0.25)), (q, k)))
    assert set(seen) == BOTH_PASSES
    assert_agree(*runs)
    dropped = runs[0][0].detach().cpu()
    assert abs((dropped == 0).float().mean() - 0.25) < 0.01
    assert_agree([dropped], [(dropped != 0) * weights / 0.75])


@kernels
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("tokens", [8, 100, 200])  # Below, between and above the formula's sizes.
def test_a_reentrant_checkpoint_drops_the_same_weights_twice(tokens, deterministic, device, dtype):
    def function(q, v, bias):
        return sdpa(q + 0, q, v, bias + 0, dropout_p=0.5)

    q, v, bias = randn(*[(1, 4, tokens, 64)] * 2, (tokens, tokens), dtype=dtype, device=device)
    torch.use_deterministic_algorithms(deterministic)
    try:
        with activate():
            out = checkpoint(function, q, v, bias, use_reentrant=True)
            out.backward(out.detach())
    finally:
        torch.use_deterministic_algorithms(False)
    # The result is linear in v, so both are its squared norm.
    expected, actual = ((a * b).float().sum().item() for a, b in ((out, out), (v, v.grad)))
    assert actual == pytest.approx(expected, rel=0.01)


@pytest.mark.backends("cpu", "sim")
def test_the_formulas_result_may_be_changed_in_place(dtype, any_size):
    inputs = randn(Q, KV, (*KV[:3], 8), dtype=dtype)  # torch's fused op takes one width only.
    assert compare(lambda q, k, v: sdpa(q, k, v).add_(q[..., :8]), *inputs) == BOTH_PASSES


@kernels
@pytest.mark.parametrize("shape", [Q, Q[1:]])
def test_follows_autocast(shape, device, any_size):
    def function(*qkv):
        with torch.autocast(device.type, torch.float16):
            return sdpa(*qkv)

    inputs = randn(shape, shape, shape, device=device)
    expected = results(function, inputs)
    with activate(), launches() as seen:
        actual = results(function, inputs)
    assert (set(seen), actual[0].dtype) == (BOTH_PASSES, torch.float16)
    assert_agree([t.half() for t in actual], expected)


def test_size_decides_on_a_cpu():
    assert compare(sdpa, *randn(LARGE, LARGE, LARGE)) == BOTH_PASSES
    assert compare(sdpa, *randn(*[LARGE[1:]] * 3)) == BOTH_PASSES
    assert not compare(sdpa, *randn(*[(1, 2, 3, 8)] * 3))
    assert not compare(sdpa, *randn(*[(2, 3, 8)] * 3))
    with use_backend("sim"):
        assert compare(sdpa, *randn(*[(1, 2, 3, 8)] * 3, dtype=torch.half)) == BOTH_PASSES


@pytest.mark.skipif(not gate.is_available(), reason="it needs a newer torch")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_native_gate_follows_the_same_rule(dtype, monkeypatch):
    q, k = randn((2, 6, 40, 32), (2, 3, 50, 32), dtype=dtype)
    reached = mock.Mock(return_value=False)
    monkeypatch.setattr(choice, "_is_faster", reached)
    for beyond, calls in (1, 0), (0, 2):
        monkeypatch.setattr(choice, "least_gain", lambda rival, n=beyond: choice.gain(q, k) + n)
        assert not compare(lambda q, k: sdpa(q, k, k, scale=0.3, enable_gqa=True), q, k)
        assert reached.call_count == calls


def test_the_gate_passes_exceptions_on_and_keeps_no_tensor(monkeypatch):
    for shape in Q, LARGE:
        q, mask = torch.randn(shape, requires_grad=True), torch.zeros(shape[2], shape[2])
        with activate():
            out = sdpa(q, q, q, mask, scale=0.5)
            tensors = q, mask, out, *torch.autograd.grad(out.sum(), q)
        storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]
        del q, mask, out, tensors
        assert all(storage.expired() for storage in storages)
    monkeypatch.setattr(choice, "_is_faster", mock.Mock(side_effect=KeyboardInterrupt))
    with activate(), pytest.raises(KeyboardInterrupt):
        sdpa(*randn(LARGE, LARGE, LARGE))


@pytest.mark.parametrize("name", ["causal", "boolean mask", "transposed"])
def test_without_the_gate(name, any_size, monkeypatch):
    monkeypatch.setattr(gate, "is_available", lambda: False)
    function, *shapes = CALLS[name]
    assert compare(function, *randn(*shapes)) == BOTH_PASSES
    assert not compare(function, *randn(*shapes, dtype=torch.float64))


@pytest.mark.parametrize("rank", [3, 4])
def test_what_has_no_kernel_stays_with_torch_in_silence(rank, backend, device, any_size):
    def stays(shape, dtype):
        return not compare(sdpa, *randn(*[shape[-rank:]] * 3, dtype=dtype, device=device))

    assert stays((2, 4, 0, 16), torch.half)
    assert stays(Q, torch.float32) == (backend != "cpu")
    assert stays((1, 1, 3, 640), torch.half) == (backend != "cpu")
    if device.type == "cpu":
        assert stays(Q, torch.float64)


@pytest.mark.parametrize("shape", [Q, Q[1:]])
def test_the_formula_can_be_asked_for_and_differentiated_twice(shape, any_size):
    def twice(x):
        with sdpa_kernel(SDPBackend.MATH):
            return torch.autograd.grad(sdpa(x, x, x).square().sum(), x, create_graph=True)

    assert not compare(twice, *randn(shape))


def test_transforms_and_other_tensors(any_size):
    (x,) = randn(Q)
    compare(torch.vmap(lambda x: sdpa(x, x, x)), x)
    compare(lambda x: torch.func.jvp(lambda x: sdpa(x, x, x[..., :8]), (x,), (x,)), x.detach())
    compare(torch.func.grad(lambda x: sdpa(x, x, x).square().sum()), x.detach())
    nested = torch.nested.nested_tensor(
        [x[0].transpose(0, 1), x[1, :, :5].transpose(0, 1)], layout=torch.jagged
    )
    compare(lambda: sdpa(*[nested.transpose(1, 2)] * 3).values())
    with activate():
        for shape in LARGE, LARGE[1:]:
            assert sdpa(*randn(shape, shape, shape, device="meta")).shape == shape


FAULTS = {
    "dtypes": lambda q, k: sdpa(q, k.double(), k),
    "widths": lambda q, k: sdpa(q, k[..., :8], k),
    "lengths": lambda q, k: sdpa(q, k, k[:, :, :5, :8]),
    "heads": lambda q, k: sdpa(q, k[:, :2], k[:, :2]),
    "groups": lambda q, k: sdpa(q[0], k[0, :3], k[0, :3], enable_gqa=True),
    "one axis": lambda q, k: sdpa(*[q.flatten()] * 3),
    "mask's shape": lambda q, k: sdpa(q, k, k, q.new_zeros(9, 11)),
    "mask's dtype": lambda q, k: sdpa(q, k, k, q.new_zeros(9, 12).int()),
    "causal with a mask": lambda q, k: sdpa(q[0], k[0], k[0], q.new_zeros(1, 9, 12), 0.1, True),
    "dropout": lambda q, k: sdpa(q, k, k, dropout_p=1.5),
}


@kernels
@pytest.mark.parametrize("name", FAULTS)
def test_raises_torchs_errors(name, device, dtype, any_size):
    inputs = randn(Q, KV, dtype=dtype, device=device)
    try:
        FAULTS[name](*inputs)
    except (RuntimeError, IndexError) as error:
        with activate(), pytest.raises(type(error), match=re.escape(str(error)[:60])):
            FAULTS[name](*inputs)
    else:
        assert device.type == "npu"  # Its checks are torch_npu's.


@pytest.mark.backends("cpu", "sim")
def test_pytorchs_own_samples(dtype, any_size):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = [op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention"]
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=True))
    assert len(samples) > 10
    for sample in samples:
        inputs = sample.input, *sample.args
        exact = functools.partial(sdpa, **sample.kwargs | {"dropout_p": 0.0})
        expected = results(exact, inputs)
        with activate(), launches() as seen:
            actual, out = results(exact, inputs), sdpa(*inputs, **sample.kwargs)
        assert seen == {"forward": 2, "backward": 1}
        assert (out.shape, out.stride()) == (expected[0].shape, expected[0].stride())
        assert out.isfinite().all()
        # Logits reach 100, so a small gradient is what remains of terms as large as the others.
        assert_agree(*([torch.cat([t.flatten() for t in each])] for each in (actual, expected)))
