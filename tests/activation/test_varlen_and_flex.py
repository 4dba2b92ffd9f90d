"""torch's varlen_attn and flex_attention under activate(), against the formula in float64."""

import inspect
import re

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tests.attention.oracle import oracle
from torch_ascend_ops import activate

from .watch import BOTH_PASSES, assert_agree, compare, launches, randn, results

kernels = pytest.mark.backends("cpu", "sim", "npu")
QUERIES, KEYS = [0, 3, 3, 12], [0, 7, 9, 20]


@pytest.fixture
def varlen():
    return pytest.importorskip("torch.nn.attention.varlen")


def each_sequence(q, k, v, key_ranges, **options):
    outs = []
    for begin, end, keys in zip(QUERIES, QUERIES[1:], key_ranges, strict=False):
        parts = [t.transpose(0, 1) for t in (q[begin:end], k[keys], v[keys])]
        offset = parts[1].shape[1] - parts[0].shape[1]
        outs.append(oracle(*parts, enable_gqa=True, q_offset=offset, **options)[0].transpose(0, 1))
    return torch.cat(outs)


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


@kernels
@pytest.mark.parametrize(("window", "compiles"), [((-1, -1), 0), ((-1, 0), 1), ((2, 1), 0)])
def test_varlen_attn(window, compiles, varlen, device, dtype):
    inputs = randn((12, 4, 16), (20, 2, 16), (20, 2, 16), dtype=dtype, device=device)
    bounds, ranges = (int32(QUERIES, device), int32(KEYS, device)), [*map(slice, KEYS, KEYS[1:])]
    options = {"scale": 0.4, "window": tuple(None if side < 0 else side for side in window)}
    exact = [t.detach().cpu().double().requires_grad_() for t in inputs]
    expected = results(lambda *qkv: each_sequence(*qkv, ranges, **options), exact)

    def call(*qkv):
        return varlen.varlen_attn(
            *qkv, *bounds, 9, 11, scale=0.4, window_size=window, enable_gqa=True
        )

    with activate(), launches() as seen:
        assert_agree(
            results(torch.compile(call, fullgraph=True) if compiles else call, inputs), expected
        )
    assert set(seen) == BOTH_PASSES


@kernels
@torch.no_grad()
def test_varlen_attn_on_a_cache(varlen, device, dtype):
    q, k, v = randn((12, 2, 16), *[(48, 2, 16)] * 2, dtype=dtype, device=device)
    used, begins = [5, 2, 11], [32, 0, 16]
    common = {"seqused_k": int32(used, device), "window_size": (-1, 0)}

    def expected(begins):
        ranges = [slice(begin, begin + n) for begin, n in zip(begins, used, strict=True)]
        return [each_sequence(q.cpu(), k.cpu(), v.cpu(), ranges, is_causal=True)]

    with activate():
        bounds = int32(QUERIES, device), int32([0, 16, 32, 48], device)
        assert_agree(
            [varlen.varlen_attn(q, k, v, *bounds, 9, 16, **common)], expected(sorted(begins))
        )
        out, table = torch.empty_like(q), int32([[2], [0], [1]], device)
        pages = k.view(3, 16, 2, 16), v.view(3, 16, 2, 16)
        varlen.varlen_attn_out(out, q, *pages, bounds[0], None, 9, 16, block_table=table, **common)
        assert_agree([out], expected(begins))
        with pytest.raises(ValueError, match="only with a block_table"):
            varlen.varlen_attn(q, k, v, bounds[0], None, 9, 16)


def causal(b, h, q, kv):
    return q >= kv


def near(score, b, h, q, kv):
    return score - 0.1 * (q - kv).abs()


@pytest.mark.backends("cpu", "npu")
@pytest.mark.parametrize("compiles", [False, True])
def test_flex_attention_trains(compiles, device, dtype):
    inputs = randn(*[(2, 2, 20, 16)] * 3, dtype=dtype, device=device)
    mask = create_block_mask(causal, None, None, 20, 20, "cpu").to(device)
    exact = [t.detach().cpu().double().requires_grad_() for t in inputs]
    options = {"is_causal": True, "score_mod": lambda s, q, kv: near(s, 0, 0, q, kv)}
    expected = results(lambda *qkv: oracle(*qkv, **options)[0], exact)
    function = torch.compile(flex_attention, fullgraph=True) if compiles else flex_attention
    with activate(), launches() as seen:
        assert_agree(results(lambda *qkv: function(*qkv, near, mask), inputs), expected)
    assert set(seen) == BOTH_PASSES


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@torch.no_grad()
def test_flex_attention_against_torchs():
    q, k = torch.randn(2, 20, 4, 16).transpose(1, 2), torch.randn(2, 2, 20, 16)
    signature = inspect.signature(flex_attention)
    assert compare(lambda: flex_attention(q, k, k, near, enable_gqa=True))
    assert not compare(lambda: flex_attention(q, q, q, lambda score, *_: score.atan().lgamma()))
    assert inspect.signature(flex_attention) == signature
    for fault in (
        lambda: flex_attention(q, k[:, :1], k[:, :1]),
        lambda: flex_attention(q, q[:1], q[:1]),
        lambda: flex_attention(q, q[..., :8], q),
        lambda: flex_attention(q[0], q[0], q[0]),
        lambda: flex_attention(q, q, q, None, create_block_mask(causal, 1, 1, 30, 30, "cpu")),
    ):
        with pytest.raises((ValueError, NotImplementedError)) as error:
            fault()
        with activate(), pytest.raises(error.type, match=re.escape(str(error.value))):
            fault()
