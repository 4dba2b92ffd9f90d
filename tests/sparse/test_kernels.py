"""The branches of the native sparse kernels that small shapes do not reach."""

import pytest
import torch

from torch_ascend_ops import sim, sparse4to2_pack, sparse4to2_quant_matmul

from .cases import assert_same, check_shape, int8, operands, product, sparse_weight

on_the_model = pytest.mark.backends("sim")


@pytest.mark.backends("cpu")
def test_every_count_of_tokens_up_to_two_tiles(device):
    for m in range(1, 18):
        check_shape(m, 40, 1100, device)


@pytest.mark.kernels
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("tokens", [1, 2, 9, 33])
@pytest.mark.parametrize("value", [-128, -127, 127])
def test_the_largest_products_do_not_saturate(device, tokens, value):
    x = torch.full((tokens, 1100), value, dtype=torch.int8)
    weight = torch.tensor([[-128, -128, 0, 0], [0, 127, 0, 127]], dtype=torch.int8).repeat(1, 275)
    assert_same(product(x, *sparse4to2_pack(weight), 2), (x.double() @ weight.double().T).float())


@pytest.mark.kernels
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("tokens", [31, 32, 33, 48, 49, 65, 257])
def test_every_edge_of_the_matrix_units_tiles(device, tokens):
    """A tile has 16 tokens, a panel 32 rows by 768 columns, and a task at most 256 tokens."""
    for n, k in (1, 1), (16, 768), (33, 769), (70, 1600):
        check_shape(tokens, n, k, device)


@pytest.mark.kernels
@pytest.mark.backends("cpu")
@pytest.mark.parametrize("values", [(100, 27), (100, 28), (-100, -28), (-128, -128), (127, -128)])
def test_two_values_in_one_column_are_added(device, values):
    """The sum may be no int8, which an expanded weight cannot hold. It is in the last panel."""
    x, weight = int8(40, 800), sparse_weight(48, 800).int()
    weight[47, 796:] = 0
    packed, index = sparse4to2_pack(weight.to(torch.int8))
    packed[12, 2, 15, 14:16] = torch.tensor(values)
    index[12, 2, 15, 3] |= 0x10  # Both are in column 1.
    weight[47, 797] = sum(values)
    assert_same(product(x, packed, index, 48), (x.double() @ weight.double().T).float())


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("threads", [1, 3, 7])
def test_any_thread_count(device, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check_shape(2, 5000, 200, device)
        check_shape(530, 700, 70, device)
    finally:
        torch.set_num_threads(before)


@pytest.mark.backends("cpu", "sim", "npu")
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        pytest.param(1300, 2100, 70, id="bands of tiles, and workspace slots used again"),
        pytest.param(500, 1400, 1630, id="a tile that fills L0C, in several stages"),
        pytest.param(2, 263_000, 65, id="blocks further apart than a copy's stride"),
    ],
)
def test_large_outputs(device, m, n, k):
    check_shape(m, n, k, device, torch.bfloat16)


@pytest.mark.backends("sim", "npu")
@pytest.mark.parametrize("pitch", [65535, 65536])
def test_rows_further_apart_than_a_copys_stride(device, pitch):
    x, weight = int8(3, pitch), sparse_weight(20, 100)
    out = product(x.to(device)[:, :100], *sparse4to2_pack(weight.to(device)), 20)
    assert_same(out, (x[:, :100].double() @ weight.double().T).float())


@on_the_model
def test_every_core_works_on_a_large_product(backend):
    with sim.record() as launches:
        check_shape(512, 4096, 4096)
    (launch,) = launches
    assert launch.cores == 24 + 48
    assert launch.cycles < 1.3 * launch.roofline_cycles


@on_the_model
@pytest.mark.parametrize("cube_cores", [20, 24])
def test_one_token_reads_the_weight_once(backend, cube_cores):
    _, (x, packed, index, *rest) = operands(1, 4096, 1024)
    with sim.record(cube_cores=cube_cores) as launches:
        sparse4to2_quant_matmul(x, packed, index, *rest)
    (launch,) = launches
    assert launch.cores == 2 * cube_cores  # One row keeps one vector core of each pair busy.
    assert 1 <= launch.gm_read_bytes / (packed.nbytes + index.nbytes) < 1.05


@on_the_model
@pytest.mark.parametrize("byte", [0x03, 0x0C, 0x02])
def test_the_model_refuses_index_bits_that_the_hardware_leaves_open(backend, byte):
    x = torch.ones(1, 64, dtype=torch.int8)
    packed = torch.ones(1, 1, 16, 32, dtype=torch.int8)
    with pytest.raises(RuntimeError, match="index nibble"):
        product(x, packed, torch.full((1, 1, 16, 8), byte, dtype=torch.uint8), 16)
