"""The vendor's attention ops that the benchmark calls, as their documents describe them.

Each takes only the options that the benchmark gives, and checks the layouts that go with those.
"""

import torch
from card_kernels import attention


def fusion_attention(
    query, key, value, head_num, input_layout, pse=None, padding_mask=None, atten_mask=None,
    scale=1.0, keep_prob=1.0, pre_tokens=0, next_tokens=0, inner_precise=0, prefix=None,
    query_lengths=None, key_lengths=None, sparse_mode=0,
):  # fmt: skip
    assert (input_layout, head_num, keep_prob) == ("BNSD", query.shape[1], 1)
    out = _attend(query, key, value, scale, atten_mask, sparse_mode)
    return out, *(out.new_empty(0) for _ in range(3)), 0, 0, 0


def fused_infer_attention_score(
    query, key, value, *, input_layout, scale, num_heads=1, num_key_value_heads=0,
    atten_mask=None, sparse_mode=0, block_table=None, block_size=0, actual_seq_lengths_kv=None,
):  # fmt: skip
    assert (input_layout, num_heads) == ("BNSD", query.shape[1])
    assert key.is_contiguous() and value.is_contiguous()  # noqa: PT018
    if block_table is not None:
        key, value = (
            pages.transpose(1, 2) if pages.dim() == 4 else pages.unflatten(2, (-1, query.shape[3]))
            for pages in (key, value)
        )
        assert key.shape[1] == block_size
        key, value = (_rows(pages, block_table, actual_seq_lengths_kv) for pages in (key, value))
    assert key.shape[1] == (num_key_value_heads or num_heads)
    return _attend(query, key, value, scale, atten_mask, sparse_mode), query.new_empty(0)


def apply_rotary_pos_emb(query, key, cos, sin):
    assert cos.shape == sin.shape == (*query.shape[:2], 1, query.shape[3])
    assert query.dtype == key.dtype == cos.dtype == sin.dtype
    for x in (query, key):
        first, second = x.float().chunk(2, -1)
        x.copy_(x.float() * cos + torch.cat([-second, first], -1) * sin)
    return query, key


def scatter_pa_kv_cache(key, value, key_cache, value_cache, slots, *, cache_mode):
    assert (cache_mode, key.dim(), slots.shape) == ("Norm", 3, key.shape[:1])
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache.view(-1, *new.shape[1:]).index_copy_(0, slots.long(), new)


def paged_attention(query, keys, values, key_heads, heads, scale, table, lengths, out):
    assert (heads, key_heads, lengths.is_cpu) == (query.shape[1], keys.shape[2], True)
    key, value = (_rows(pages, table, lengths.tolist()) for pages in (keys, values))
    out.copy_(_attend(query[:, :, None], key, value, scale)[:, :, 0])


def rotary_embedding(positions, query, key, width, cos_sin, on_halves):
    assert on_halves
    cos, sin = (rows.repeat(1, 2)[:, None, None] for rows in cos_sin[positions].chunk(2, 1))
    apply_rotary_pos_emb(*(x.view(len(x), 1, -1, width) for x in (query, key)), cos, sin)


def _rows(pages, table, lengths):
    """[batch, heads, keys, width], from [pages, page size, heads, width]."""
    (length,) = set(lengths)
    return pages[table.long()].flatten(1, 2)[:, :length].transpose(1, 2)


def _attend(query, key, value, scale, mask=None, sparse_mode=0):
    """Mode 2 is causal. It takes the first rows and columns of a mask in which True hides."""
    assert (mask is None and not sparse_mode) or (mask.shape, sparse_mode) == ((2048, 2048), 2)
    visible = None if mask is None else ~mask[: query.shape[2], : key.shape[2]]
    return attention(query, key, value, visible, scale=scale, enable_gqa=True)


KERNELS = {
    "npu::npu_apply_rotary_pos_emb": apply_rotary_pos_emb,
    "npu::npu_fused_infer_attention_score": fused_infer_attention_score,
    "npu::npu_fusion_attention": fusion_attention,
    "npu::npu_scatter_pa_kv_cache": scatter_pa_kv_cache,
}
# torch_npu has these as functions, which load ATB's library at their first call.
ATB = {
    "_npu_paged_attention": paged_attention,
    "_npu_reshape_and_cache": lambda *args: scatter_pa_kv_cache(*args, cache_mode="Norm"),
    "_npu_rotary_embedding": rotary_embedding,
}
