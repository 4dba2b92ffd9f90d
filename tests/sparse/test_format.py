"""Pruning, packing and unpacking. Users store the packed bytes, so they must never change."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torch_ascend_ops import sparse4to2_pack, sparse4to2_prune, sparse4to2_unpack

from .cases import assert_same, int8, sparse_weight

pytestmark = pytest.mark.backends("reference", "npu")  # Packing is the same torch code everywhere.

# A group, the two values that CANN stores for it, and its four index bits.
STORED = [
    ([0, 0, 0, 0], [0, 0], 0),
    ([0, 0, 0, 4], [0, 4], 8),
    ([0, 0, 3, 0], [3, 0], 2),
    ([0, 0, 3, 4], [3, 4], 10),
    ([0, 2, 0, 0], [2, 0], 1),
    ([0, 2, 0, 4], [2, 4], 9),
    ([0, 2, 3, 0], [2, 3], 5),
    ([1, 0, 0, 0], [1, 0], 0),
    ([1, 0, 0, 4], [1, 4], 8),
    ([1, 0, 3, 0], [1, 3], 4),
    ([1, 2, 0, 0], [1, 2], 0),
]


def row(values, device="cpu"):
    return torch.tensor([values], dtype=torch.int8, device=device)


@pytest.mark.parametrize(("group", "values", "nibble"), STORED)
def test_each_pattern_has_canns_bytes(device, group, values, nibble):
    packed, index = sparse4to2_pack(row(group * 2, device))
    assert packed.flatten().tolist() == values * 2 + [0] * 508
    assert index.flatten().tolist() == [nibble * 0x11] + [0] * 127
    assert sparse4to2_unpack(packed, index, 1, 8).tolist() == [group * 2]


def test_the_first_group_is_in_the_low_nibble(device):
    packed, index = sparse4to2_pack(row([0, 5, 0, -7, 0, 0, 3, 0], device))
    assert packed[0, 0, 0, :4].tolist() == [5, -7, 3, 0]
    assert index[0, 0, 0, 0] == 0x29


def test_blocks_run_down_the_rows_first(device):
    weight = torch.zeros(18, 70, dtype=torch.int8)
    weight[1, 63], weight[17, 10], weight[2, 65], weight[16, 69] = 11, 22, 33, -44
    packed, index = sparse4to2_pack(weight.to(device))
    assert (packed.dtype, packed.shape) == (torch.int8, (2, 2, 16, 32))
    assert (index.dtype, index.shape) == (torch.uint8, (2, 2, 16, 8))

    def non_zero_bytes(tensor):
        return {at: byte for at, byte in enumerate(tensor.flatten().tolist()) if byte}

    assert non_zero_bytes(packed) == {63: 11, 548: 22, 1088: 33, 1538: -44}
    assert non_zero_bytes(index) == {15: 0x80, 137: 0x02, 272: 0x01, 384: 0x10}


@given(n=st.integers(0, 50), k=st.integers(0, 200), transposed=st.booleans())
def test_unpack_inverts_pack(device, n, k, transposed):
    weight = sparse_weight(n, k).to(device)
    weight = weight.T.contiguous().T if transposed else weight
    before = weight.clone()
    packed, index = sparse4to2_pack(weight)
    unpacked = sparse4to2_unpack(packed, index, n, k)
    assert_same(unpacked, before)
    assert_same(weight, before)
    assert all(result.is_contiguous() for result in (packed, index, unpacked))


@pytest.mark.parametrize(
    "group", [[1, 2, 3, 4], [0, 2, 3, 4], [1, 0, 3, 4], [1, 2, 0, 4], [1, 2, 3]]
)
def test_a_crowded_group_is_refused(device, group):
    with pytest.raises(ValueError, match=r"at row 0, column 0"):
        sparse4to2_pack(row(group, device))


def test_the_error_names_the_first_crowded_group(device):
    weight = sparse_weight(40, 200)
    weight[33, 132:136] = weight[34, :4] = torch.tensor([7, 0, -8, 9])
    with pytest.raises(ValueError, match=r"\[7, 0, -8, 9\] at row 33, column 132"):
        sparse4to2_pack(weight.to(device))


def test_bad_arguments_are_named():
    packed, index = sparse4to2_pack(sparse_weight(16, 64))
    for error, message, function, *args in [
        (TypeError, "weight must be int8, got torch.float32", sparse4to2_pack, torch.zeros(4, 4)),
        (ValueError, r"weight must be \[N, K\], got \[4\]", sparse4to2_pack, int8(4)),
        (ValueError, "at most 65535 columns.*got 65536", sparse4to2_pack, int8(1, 65536)),
        (ValueError, r"packed must be \[1, 2, 16, 32\]", sparse4to2_unpack, packed, index, 17, 64),
        (ValueError, "must not be negative, got -1", sparse4to2_unpack, packed, index, -1, 64),
        (TypeError, "index must be uint8", sparse4to2_unpack, packed, index.int(), 16, 64),
        (TypeError, "weight must be .* or int8, got torch.int32", sparse4to2_prune, index.int()),
        (TypeError, "weight must be a Tensor, got list", sparse4to2_prune, [1.0]),
        (ValueError, "got a scalar", sparse4to2_prune, torch.tensor(1.0)),
    ]:
        with pytest.raises(error, match=message):
            function(*args)


def test_prune_knows_the_magnitude_of_minus_128(device):
    assert sparse4to2_prune(row([-128, 127, 1, 2], device)).tolist() == [[-128, 127, 0, 0]]


def test_prune_does_not_hide_nan(device):
    nan, inf = torch.nan, torch.inf
    weight = torch.tensor([1, 2, nan, 3, nan, nan, nan, nan, 1, -inf, 3, 2], device=device)
    wanted = torch.tensor([0, 0, nan, 3, nan, nan, 0, 0, 0, -inf, 3, 0])
    assert_same(sparse4to2_prune(weight), wanted)


@given(
    values=st.lists(st.integers(-3, 3), max_size=30),
    dtype=st.sampled_from([torch.int8, torch.float32, torch.float16, torch.bfloat16]),
)
def test_prune_keeps_the_two_largest_and_the_first_on_ties(device, values, dtype):
    wanted = [0] * len(values)
    for start in range(0, len(values), 4):
        group = range(len(values))[start : start + 4]
        for i in sorted(group, key=lambda i: -abs(values[i]))[:2]:
            wanted[i] = values[i]
    weight = torch.tensor(values, dtype=dtype, device=device).expand(2, 3, -1)
    assert_same(sparse4to2_prune(weight), torch.tensor(wanted, dtype=dtype).expand(2, 3, -1))


def test_prune_passes_gradients_to_what_it_keeps():
    weight = torch.tensor([1.0, -4.0, 2.0, 3.0], requires_grad=True)
    sparse4to2_prune(weight).sum().backward()
    assert weight.grad.tolist() == [0, 1, 0, 1]


def test_registration(device):
    weight = sparse_weight(19, 70).to(device)
    torch.library.opcheck(torch.ops.ascend.sparse4to2_pack, (weight,))
    torch.library.opcheck(torch.ops.ascend.sparse4to2_unpack, (*sparse4to2_pack(weight), 19, 70))


def test_compiles_with_dynamic_shapes(device):
    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def round_trip(weight):
        return sparse4to2_unpack(*sparse4to2_pack(sparse4to2_prune(weight)), *weight.shape)

    for n, k in (19, 70), (40, 130):
        weight = sparse_weight(n, k).to(device)
        assert_same(round_trip(weight), weight)


@pytest.mark.parametrize("batch", [0, 3])
def test_vmap(device, batch):
    weights = sparse_weight(5 * batch, 70).view(5, batch, 70).to(device)
    packed, index = torch.vmap(sparse4to2_pack, in_dims=1)(weights)
    assert packed.shape == (batch, 2, 1, 16, 32)
    unpack = torch.vmap(lambda p, i: sparse4to2_unpack(p, i, 5, 70), out_dims=1)
    assert_same(unpack(packed, index), weights)
