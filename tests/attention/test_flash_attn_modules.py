"""flash_attn's submodules: the separate passes, padding and rotary embedding."""

import inspect
import math

import pytest
import torch

from torch_ascend_ops import flash_attn as fa
from torch_ascend_ops import merge_attention
from torch_ascend_ops.flash_attn import bert_padding
from torch_ascend_ops.flash_attn import flash_attn_interface as interface
from torch_ascend_ops.flash_attn.layers import rotary

from .oracle import assert_agrees, assert_matches
from .test_flash_attn import ints, randn, sequences, turned, with_gradients


def call(function, **given):
    """As ring libraries do: by name, with the parameters that `getfullargspec` finds."""
    plain = {"dropout_p": 0.0, "softcap": 0.0, "window_size_left": -1, "window_size_right": -1}
    names = inspect.getfullargspec(function).args
    return function(**{name: (plain | given).get(name) for name in names if name != "num_splits"})


def eighths(like):
    """The gradient that `with_gradients` gives an output."""
    return ((torch.arange(like.numel()) * 7 % 17 - 8) / 8).view(like.shape).to(like)


def test_the_passes_over_keys_in_two_parts(device, dtype):
    q, k, v = (randn(2, *n, 8, device=device, dtype=dtype) for n in ((5, 4), (9, 2), (9, 2)))
    parts = [(slice(4), False), (slice(4, 9), True)]
    given = [{"q": q, "k": k[:, s], "v": v[:, s], "causal": causal} for s, causal in parts]
    with torch.no_grad():
        (a, lse_a, *_), (b, lse_b, *_) = (call(interface._flash_attn_forward, **g) for g in given)
    out, lse = merge_attention(a.transpose(1, 2), lse_a, b.transpose(1, 2), lse_b)
    out = out.transpose(1, 2)
    dq, dk, dv = q.new_empty(2, *q.shape), torch.empty_like(k), torch.empty_like(v)
    for i, (part, _) in enumerate(parts):
        targets = {"dq": dq[i], "dk": dk[:, part], "dv": dv[:, part]}
        results = {"dout": eighths(out), "out": out, "softmax_lse": lse}
        delta = call(interface._flash_attn_backward, **given[i], **targets, **results)
        assert_matches([delta], [(eighths(out).double() * out).sum(3).mT])

    def expected(attention):
        outs, _ = sequences(q, k, v, causal=True, attention=attention)
        return with_gradients([torch.stack(outs)], [q, k, v])

    assert_agrees([out, dq.sum(0), dk, dv], dtype, expected)


def test_the_packed_passes_drop_the_same_weights(device, dtype):
    q, k = (randn(16, 2, 8, device=device, dtype=dtype) for _ in range(2))
    v, bounds = torch.eye(16).to(q)[:, None].repeat(1, 2, 1), ints([0, 6, 16], device)
    given = {"q": q, "k": k, "v": v, "cu_seqlens_q": bounds, "cu_seqlens_k": bounds}
    given |= {"max_seqlen_q": 10, "max_seqlen_k": 10, "dropout_p": 0.5, "window_size_left": 3}
    out, lse, _, rng_state = call(interface._flash_attn_varlen_forward, **given)
    dq, dk = torch.zeros_like(q), torch.zeros_like(k)
    given |= {"dout": eighths(out), "out": out, "softmax_lse": lse, "dq": dq, "dk": dk}
    with pytest.raises(RuntimeError, match="needs the forward's rng_state"):
        call(interface._flash_attn_varlen_backward, **given)
    with pytest.raises(RuntimeError, match=r"dk must have shape \[16, 2, 8\]"):
        call(interface._flash_attn_varlen_backward, **given | {"dk": dk[None]}, rng_state=rng_state)
    assert not dq.any()
    call(interface._flash_attn_varlen_backward, **given, rng_state=rng_state)

    def expected(attention):
        parts = (t.split([6, 10]) for t in (q, k, v))
        outs, _ = sequences(*parts, window_size=(3, -1), attention=attention)
        return with_gradients([torch.cat(outs) * (out != 0) * 2], [q, k])

    assert_agrees([out, dq, dk], dtype, expected)


@pytest.mark.parametrize("paged", [False, True])
def test_sequences_use_some_of_their_keys(device, dtype, paged):
    q, kv = randn(7, 4, 8, device=device, dtype=dtype), torch.randn(12, 2, 2, 8)
    kv[3], kv[4:8], kv[11] = math.nan, math.nan, math.nan
    kv = kv.to(device, dtype).requires_grad_()
    k, v = (kv.view(3, 4, 2, 2, 8) if paged else kv).unbind(-3)
    lengths = ints([0, 2, 3, 7], device), ints([0, 4, 8, 12], device), 4, 4
    given = {"seqused_k": ints([3, 0, 3], device)}
    given["block_table"] = ints([[0], [1], [2]], device) if paged else None

    def expected(attention, spans):
        ks, vs = ([kv[slice(*span), i] for span in spans] for i in (0, 1))
        outs, _ = sequences(q.split([2, 1, 4]), ks, vs, causal=True, attention=attention)
        return with_gradients([torch.cat(outs)], [q, kv])

    out = fa.flash_attn_varlen_func(q, k, v, *lengths, causal=True, **given)
    spans = (0, 3), (4, 4), (8, 11)
    assert_agrees(with_gradients([out], [q, kv]), dtype, lambda f: expected(f, spans))
    given["leftpad_k"] = ints([1, 0, 2], device)
    out = interface._flash_attn_varlen_forward(q, k, v, *lengths, 0.0, None, True, **given)[0]
    assert_agrees([out], dtype, lambda f: expected(f, ((1, 3), (4, 4), (10, 11)))[:1])


def test_refusals_are_runtime_errors_too():
    q, pages, table = torch.ones(1, 1, 1, 8), torch.ones(2, 4, 1, 8), ints([[0]])
    for new, length in (((), 5), ((q, q), 4)):
        with pytest.raises(RuntimeError, match="block_table") as caught:
            fa.flash_attn_with_kvcache(
                q, pages, pages.clone(), *new, cache_seqlens=length, block_table=table
            )
        assert isinstance(caught.value, ValueError)
    with pytest.raises(RuntimeError, match="one dtype") as caught:
        fa.flash_attn_func(q, q.half(), q)
    assert isinstance(caught.value, TypeError)
    given = q[0], pages, pages, ints([0, 1]), ints([0, 1]), 1, 1, 0.0, None, False
    with pytest.raises(RuntimeError, match="num_splits > 1 is not supported"):
        interface._flash_attn_varlen_forward(*given, block_table=table, num_splits=2)


@pytest.mark.backends("cpu", "npu")
def test_padding(device):
    x = torch.arange(1.0, 9, device=device).view(2, 4, 1).requires_grad_()
    mask, unused = torch.tensor([[[0, 1, 1, 0], [1, 0, 0, 0]], [[0] * 4, [0, 1, 1, 0]]]).to(device)

    def listed(results):
        return [r.flatten().tolist() if torch.is_tensor(r) else r for r in results]

    tokens, indices, bounds, *_, used = results = bert_padding.unpad_input(x, mask.bool())
    assert listed(results) == [[2, 3, 5], [1, 2, 4], [0, 2, 3], 2, [2, 1]]
    assert bounds.dtype == used.dtype == torch.int32
    padded = bert_padding.pad_input(tokens, indices, 2, 4)
    assert torch.equal(padded, x * mask[..., None])
    assert torch.equal(torch.autograd.grad(padded, x, x)[0], padded)
    assert listed(bert_padding.unpad_input(x, mask, unused))[2:] == [[0, 2, 5], 3, [2, 1]]
    lengths = torch.tensor([[2, 1, 0, 0], [4, 0, 0, 0]], device=device)
    results = listed(bert_padding.unpad_input_for_concatenated_sequences(x, lengths))
    assert results == [[1, 2, 3, 5, 6, 7, 8], [0, 1, 2, 4, 5, 6, 7], [0, 2, 3, 7], 4]
    picked, whole = bert_padding.index_first_axis_residual(x, indices[:1])
    assert listed(torch.autograd.grad(picked.sum() + whole.sum(), x)) == [[1] * 4 + [2] * 4]
    with pytest.raises(RuntimeError, match=r"attention_mask must be \[batch, tokens\]"):
        bert_padding.unpad_input(x, mask[:, :3])


@pytest.mark.backends("cpu", "npu")
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_positions(device, interleaved, inplace):
    angles, leaf = torch.rand(9, 3) * 6, torch.randn(2, 4, 2, 8, requires_grad=True)
    tables = angles.cos().to(device), angles.sin().to(device)
    offsets, bounds = ints([5, 7, 1], device), ints([0, 3, 3, 7], device)
    for options, places in (
        ({"seqlen_offsets": 2}, [2, 3, 4, 5] * 2),
        ({"seqlen_offsets": offsets[::2].long()}, [5, 6, 7, 8, 1, 2, 3, 4]),
        ({"cu_seqlens": bounds}, [0, 1, 2, 0, 1, 2, 3, 9]),
        ({"cu_seqlens": bounds, "seqlen_offsets": offsets}, [5, 6, 7, 1, 2, 3, 4, 9]),
    ):
        x = (leaf.flatten(0, 1) if "cu_seqlens" in options else leaf).to(device, copy=True)
        out = rotary.apply_rotary_emb(x, *tables, interleaved, inplace, **options)
        assert (out is x) == inplace
        unturned = torch.cat([angles, torch.zeros(1, 3)])  # For the token past the last boundary.
        expected = turned(leaf.flatten(0, 1), unturned[places], interleaved).view(out.shape)
        assert_matches(with_gradients([out], [leaf]), with_gradients([expected], [leaf]))
    out = rotary.apply_rotary_emb_torch(leaf, angles[:4].cos(), angles[:4].sin(), interleaved)
    assert_matches(out, [turned(x, angles[:4], interleaved) for x in leaf])
    right_angles = torch.full((4, 4), math.pi / 2)
    assert_matches(
        rotary.rotate_half(leaf, interleaved)[:1], [turned(leaf[0], right_angles, interleaved)]
    )


@pytest.mark.parametrize("offsets", [6, -1, ints([0, 6]), ints([-1, 0])])
def test_a_position_outside_the_tables_is_refused(offsets):
    x, table = torch.ones(2, 4, 1, 8), torch.zeros(9, 4)
    with pytest.raises(RuntimeError, match="must be a row of cos and sin"):
        rotary.apply_rotary_emb(x, table, table, inplace=True, seqlen_offsets=offsets)
    assert x.all()


@pytest.mark.parametrize("scale_base", [None, 8])
@pytest.mark.parametrize("form", ["qkv", "heads", "split"])
def test_the_rotary_module(form, scale_base):
    """Its inputs are a leaf, or views from split, which autograd lets nothing write to."""
    module = rotary.RotaryEmbedding(4, 100, scale_base=scale_base).bfloat16()
    with torch.inference_mode():
        module(torch.ones(1, 7, 3, 1, 6))
    leaf = torch.randn(1, 4, 3, 2, 6, requires_grad=True)
    positions = torch.arange(3.0, 7, dtype=torch.float64)[:, None]
    angles, factors = positions * torch.tensor([1, 0.1]), torch.ones(4, 1, 6)
    if scale_base:
        factors[:, 0, :4] = (torch.tensor([0.4, 0.9] * 2) / 1.4) ** ((positions - 3) / scale_base)
    q, k, v = leaf[0].unbind(1)
    q, k = turned(q, angles, False) * factors, turned(k, angles, False) / factors
    expected = with_gradients([torch.stack([q, k, v], 1)[None]], [leaf])
    if form == "qkv":
        written = leaf
        out = module(leaf, seqlen_offset=3)
    elif form == "heads":
        written = leaf.clone()
        out = module(written.flatten(2, 3), None, ints([3]), 7, num_heads_q=2).view(leaf.shape)
    else:
        q, kv = (written := leaf.clone()).split([1, 2], 2)
        q, kv = module(q.squeeze(2), kv, 3)
        out = torch.cat([q[:, :, None], kv], 2)
    assert_matches([*with_gradients([out], [leaf]), written], [*expected, expected[0]])


def test_the_modules_compile_into_one_graph():
    module, bounds = rotary.RotaryEmbedding(8), ints([0, 2, 5])

    def step(qkv):
        q, k, v = module(qkv.clone())[0].unbind(1)
        q = rotary.apply_rotary_emb(q, module._cos_cached, module._sin_cached, cu_seqlens=bounds)
        shared = bounds, bounds, 3, 3, 0.0, None, True, -1, -1, 0.0, None, False
        out, lse, _, _ = interface._flash_attn_varlen_forward(q, k, v, *shared)
        dq = torch.empty_like(q)
        interface._flash_attn_varlen_backward(out, q, k, v, out, lse, dq, None, None, *shared)
        return out, dq

    qkv = torch.randn(1, 5, 3, 2, 8)
    assert_matches(torch.compile(step, backend="aot_eager", fullgraph=True)(qkv), step(qkv))
