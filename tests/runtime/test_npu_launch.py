"""Launches under the real torch_npu. All but the last two tests need a card, real or virtual."""

import math
import subprocess
import sys

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from tests.attention.variants import dense_variant
from tests.softmax.oracle import assert_step, make_state
from torch_ascend_ops import flex_attention, sparse4to2_pack, sparse4to2_prune
from torch_ascend_ops._runtime import libraries, npu
from torch_ascend_ops.flash_attn import flash_attn_with_kvcache

ascend = torch.ops.ascend
on_npu = pytest.mark.backends("npu")


def attention_of(query, key, value):
    return torch.nn.functional.scaled_dot_product_attention(
        query.double(), key.double(), value.double(), enable_gqa=True
    )


@on_npu
def test_a_launch_takes_the_tensors_card_and_that_cards_current_stream(device):
    other = torch.device("npu", torch.npu.device_count() - 1)
    values, stream = torch.randn(40, 70), torch.npu.Stream(other)
    source = values.to(other)
    stream.wait_stream(torch.npu.current_stream(other))
    with torch.npu.stream(stream), torch.npu.device(0):
        outputs = ascend.softmax_flashv2(source + 0)
        assert torch.npu.current_device() == 0
        assert_step([output.cpu() for output in outputs], values)


@on_npu
def test_a_fractal_tensor_is_updated_in_place(device):
    before = torch.randn(20, 40).half(), *make_state((20,), "plain", torch.float16, "cpu")
    x, *state = (tensor.to(device) for tensor in before)
    x = npu.in_fractal_format(x)
    exp_max = ascend.softmax_flashv2_(x, *state)
    assert int(npu.torch_npu().get_npu_format(x)) == 29
    assert_step([tensor.cpu() for tensor in (x, *state, exp_max)], *before)


@on_npu
def test_a_workspace_outlives_the_call_that_allocated_it(device):
    """One long row is summed by many cores, whose parts meet in a workspace."""
    values = torch.randint(-9, 9, (8, 300_000)).float()
    rows = values.to(device)
    sums = []
    for row in rows:
        sums.append(ascend.reduce_sum(row, 0))
        torch.full((512,), math.nan, device=device)  # Takes the block that was just freed.
    assert torch.stack(sums).tolist() == values.sum(1).tolist()


@on_npu
@pytest.mark.parametrize(("cubes", "vectors"), [(3, 5), (2, 40), (20, 2)])
def test_ops_work_within_a_streams_core_limits(device, cubes, vectors):
    """The virtual card refuses a launch that is over them."""
    x, qkv = torch.randn(300, 700), torch.randn(3, 2, 4, 150, 64).half()
    ints, weight = torch.randint(-9, 9, (2, 300, 512), dtype=torch.int8)
    weight, ones = sparse4to2_prune(weight), torch.ones(300)
    stream = torch.npu.Stream(device)
    torch.npu.set_stream_limit(stream, cubes, vectors)
    try:
        with torch.npu.stream(stream):
            assert_step([y.cpu() for y in ascend.softmax_flashv2(x.to(device))], x)
            assert torch.equal(ascend.argmax(x.to(device), 0).cpu(), x.argmax(0))
            operands = (t.to(device) for t in (ints, *sparse4to2_pack(weight), ones, ones))
            product = ascend.sparse4to2_quant_matmul(*operands, out_dtype=torch.float32).cpu()
            out = ascend.fused_attention(*qkv.to(device))[0].cpu()
    finally:
        torch.npu.reset_stream_limit(stream)
    assert torch.equal(product, ints.float() @ weight.float().T)
    torch.testing.assert_close(out.double(), attention_of(*qkv), atol=2e-3, rtol=2e-3)


@on_npu
def test_a_captured_variant_replays_with_another_block_mask(device):
    q, k, v = inputs = torch.randn(3, 1, 2, 192, 32).half()
    placed, slopes = inputs.to(device), torch.tensor([0.5, 0.03])

    def mods(document, slopes):
        return (
            lambda s, b, h, i, j: s - slopes[h] * (i - j).abs(),
            lambda b, h, i, j: document[i] == document[j],
        )

    document = torch.zeros(192, dtype=torch.long, device=device)
    score_mod, mask_mod = mods(document, slopes.to(device))
    blocks = create_block_mask(mask_mod, None, None, 192, 192, device, 64)
    flex_attention(*placed, score_mod, blocks)
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        out = flex_attention(*placed, score_mod, blocks)
    for length in (64, 50):
        new = torch.arange(192) // length
        other = create_block_mask(mods(new, slopes)[1], None, None, 192, 192, "cpu", 64)
        document.copy_(new)
        for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
            getattr(blocks, name).copy_(getattr(other, name))
        graph.replay()
        expected, _ = dense_variant(q.double(), k.double(), v.double(), *mods(new, slopes))
        torch.testing.assert_close(out.cpu().double(), expected, rtol=0, atol=3e-3)


@on_npu
@pytest.mark.parametrize("page", [16, 600])  # The longer cache is split between cores.
def test_captured_decoding_replays_with_new_lengths_and_pages(device, page):
    query = torch.randn(3, 4, 1, 64).half()
    keys, values = torch.randn(2, 6, 2, page, 64).half()
    table, lengths = torch.zeros(3, 2, dtype=torch.int32), torch.zeros(3, dtype=torch.int32)
    placed = [tensor.to(device) for tensor in (query, keys, values, lengths, table)]

    def decode():
        return ascend.fused_attention(*placed[:3], key_ends=placed[3], block_table=placed[4])[0]

    decode()
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        out = decode()
    for lengths, wild_page in (
        ([1, page, 2 * page], False),
        ([page + 3, 2, 7], False),
        ([-1, 5, 2 * page + 1], False),
        ([2**31 - 1, page + 1, 9], True),
    ):
        query, table = torch.randn_like(query), torch.randperm(6, dtype=torch.int32).view(3, 2)
        if wild_page:
            table[1:, 1] = 1 << 30  # Sequence 2 is too short to reach it.
        for i, new in ((0, query), (3, torch.tensor(lengths)), (4, table)):
            placed[i].copy_(new)
        graph.replay()
        for n, (length, actual) in enumerate(zip(lengths, out.cpu().double(), strict=True)):
            used = table[n, : -(-length // page)]
            if not 0 <= length <= 2 * page or used.max() > 5:
                assert actual.isnan().all()
                continue
            rows = (
                cache[used].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (keys, values)
            )
            torch.testing.assert_close(actual, attention_of(query[n], *rows), atol=2e-3, rtol=2e-3)


@on_npu
def test_a_captured_step_appends_at_each_replay(device):
    """The second sequence runs out of room at the last step."""
    q, k, v = steps = torch.randn(3, 2, 4, 2, 32).half()
    new, lengths = steps[:, :, :1].to(device), torch.zeros(2, dtype=torch.int32, device=device)
    caches = torch.zeros(2, 2, 2, 4, 32).half().to(device).transpose(2, 3)
    lengths[1] = 1
    options = {"cache_seqlens": lengths, "cache_leftpad": lengths.clone()}
    flash_attn_with_kvcache(new[0], *caches, *new[1:], **options)
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        out = flash_attn_with_kvcache(new[0], *caches, *new[1:], **options)
        lengths += 1
    for i in range(4):
        new.copy_(steps[:, :, i : i + 1])
        graph.replay()
        seen = q[:, i : i + 1], k[:, : i + 1], v[:, : i + 1]
        expected = attention_of(*(t.transpose(1, 2) for t in seen)).transpose(1, 2)
        expected[1] += math.nan if i == 3 else 0
        actual = out.cpu().double()
        torch.testing.assert_close(actual, expected, atol=2e-3, rtol=2e-3, equal_nan=True)
    assert torch.equal(caches[:, 0].cpu(), steps[1:, 0])
    assert torch.equal(caches[:, 1, 1:].cpu(), steps[1:, 1, :3])


@on_npu
def test_the_first_ops_give_no_warning(device):
    """torch_npu gives its warnings once, so this needs a new process."""
    code = f"""
import sys, warnings, torch
from torch_ascend_ops._diagnostics.cases import cases
first = {{(case.op, case.inputs[0].dtype): case for case in reversed(cases())}}.values()
placed = [[tensor.to("{device}") for tensor in case.inputs] for case in first]
warnings.simplefilter("error")
print("our turn", file=sys.stderr)
for case, inputs in zip(first, placed):
    case.run(*inputs)
torch.npu.synchronize()
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "warn" not in result.stderr.partition("our turn")[2].lower()


def test_a_missing_or_broken_library_says_what_to_do(monkeypatch, tmp_path):
    monkeypatch.delitem(libraries.loaded, "npu", raising=False)
    monkeypatch.setattr(libraries, "_FOLDER", tmp_path)
    (tmp_path / "missing.json").write_text('{"npu": "set ASCEND_HOME_PATH"}')
    with pytest.raises(RuntimeError, match=r"npu backend .* is not built: set ASCEND_HOME_PATH"):
        libraries.loaded["npu"]
    (tmp_path / "libascend_ops_npu.so").write_text("not a library")
    with pytest.raises(RuntimeError, match=r"does not load .* source CANN's set_env\.sh"):
        libraries.loaded["npu"]


def test_importing_loads_no_library():
    code = "import torch_ascend_ops as ops; print(dict(ops._runtime.libraries.loaded))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "{}"
