"""sparse4to2_quant_matmul on every backend. Its results are specified to the bit."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torch_ascend_ops import sparse4to2_pack, sparse4to2_quant_matmul

from .cases import (
    PATTERNS,
    assert_same,
    check_shape,
    expected,
    int8,
    operands,
    product,
    sparse_weight,
)

pytestmark = pytest.mark.kernels

FLOATS = [torch.bfloat16, torch.float16, torch.float32]


@given(
    m=st.integers(1, 40),
    n=st.integers(1, 70),
    k=st.integers(1, 300),
    out_dtype=st.sampled_from(FLOATS),
    bias_dtype=st.sampled_from([None, *FLOATS]),
)
def test_matches_the_formula(device, m, n, k, out_dtype, bias_dtype):
    weight, (*args, bias) = operands(m, n, k, device)
    args.append(bias_dtype and bias.to(bias_dtype))
    before = [arg.clone() for arg in args[:5]]
    out = sparse4to2_quant_matmul(*args, out_dtype=out_dtype)
    assert_same(out, expected(args[0], weight, *args[3:], out_dtype))
    assert all(map(torch.equal, args, before))


@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(1, 1000, 1100), (3, 33, 65535), (17, 260, 2100), (300, 530, 130), (1100, 20, 70)],
)
def test_larger_shapes(device, m, n, k):
    check_shape(m, n, k, device)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 5, 8), (3, 0, 8), (3, 5, 0), (0, 0, 0)])
def test_empty_shapes(device, m, n, k):
    check_shape(m, n, k, device)


@pytest.mark.parametrize("tokens", [1, 20, 32])
@pytest.mark.parametrize(
    ("x", "weight", "answer"),
    [
        pytest.param(127, [127, 127, 0, 0] * 16, 516128, id="would saturate 16 bits"),
        pytest.param(-128, [0, -128, -128, 0] * 16383, 536838144, id="largest sum"),
        pytest.param(127, [-128, 0, 0, -128] * 16383, -532644096, id="smallest sum"),
        pytest.param(
            127,
            [127, 127, 0, 0] * 8000 + [-127, -127, 0, 0] * 7999 + [-127, 0, 0, 0],
            16129,
            id="would round in float32",
        ),
        pytest.param(1, [1, 1, 0, 0] * 17, 34, id="unaligned K"),
    ],
)
def test_the_product_is_exact(device, tokens, x, weight, answer):
    weight = torch.tensor([weight] * 3, dtype=torch.int8, device=device)
    x = weight.new_full((tokens, weight.shape[1]), x)
    assert product(x, *sparse4to2_pack(weight), 3).tolist() == [[answer] * 3] * tokens


def test_each_pattern_meets_its_columns(device):
    weight = (PATTERNS * torch.tensor([1, 2, 3, 4])).to(torch.int8)
    identity = torch.eye(4, dtype=torch.int8, device=device)
    assert_same(product(identity, *sparse4to2_pack(weight.to(device)), 11), weight.T.float())


@pytest.mark.backends("reference", "cpu")
@pytest.mark.parametrize(("m", "divisor"), [(1, 1), (2, 1), (21, 1), (40, 1), (40, 2)])
def test_corrupt_index_bytes_stay_within_their_group(device, m, divisor):
    """Halved values have sums that are int8 too, so the matrix unit takes them."""
    n, k = 30, 101
    x, packed = int8(m, k).clamp(min=-127 if m == 1 else -128), int8(2, 2, 16, 32) // divisor
    index = torch.randperm(512).view(2, 2, 16, 8).to(torch.uint8)  # Every byte, twice.
    weight = torch.zeros(32, 128, dtype=torch.int32).tolist()
    values, fields = packed.flatten(1, 2).tolist(), index.flatten(1, 2).tolist()
    for row in range(32):
        for slot in range(64):
            block, at = divmod(slot, 32)
            bits = fields[block][row][at // 4] >> 2 * (at % 4)
            weight[row][slot // 2 * 4 + (bits + slot % 2) % 4] += values[block][row][at]
    wanted = x.double() @ torch.tensor(weight)[:n, :k].double().T
    assert_same(product(x.to(device), packed.to(device), index.to(device), n), wanted.float())


@pytest.mark.parametrize(("m", "k"), [(1, 65), (20, 96), (20, 97), (40, 97)])
def test_weights_beyond_n_and_k_are_ignored(device, m, k):
    x, weight = int8(m, 128), sparse_weight(32, 128)
    out = product(x.to(device)[:, :k], *sparse4to2_pack(weight.to(device)), 17)
    assert_same(out, (x[:, :k].double() @ weight[:17, :k].double().T).float())


@pytest.mark.parametrize("out_dtype", FLOATS)
def test_special_scales_and_overflow(device, out_dtype):
    weight, args = operands(6, 9, 64, device)
    specials = torch.tensor([0, torch.inf, -torch.inf, torch.nan, 1e30, -1.0], device=device)
    args[3], args[4][:6], args[5][3:] = specials, specials, specials
    out = sparse4to2_quant_matmul(*args, out_dtype=out_dtype)
    assert_same(out, expected(args[0], weight, *args[3:], out_dtype))


@pytest.mark.parametrize(
    ("leading", "scale_shape"),
    [((), ()), ((), (1,)), ((2, 3), (2, 3)), ((2, 3), (2, 3, 1)), ((2, 3), ()), ((20,), (1, 1))],
)
def test_leading_dimensions_and_forms_of_x_scale(device, leading, scale_shape):
    weight, (_, packed, index, _, weight_scale, _) = operands(1, 19, 70, device)
    x, x_scale = int8(*leading, 70).to(device), torch.rand(scale_shape).to(device)
    out = sparse4to2_quant_matmul(x, packed, index, x_scale, weight_scale)
    assert_same(out, expected(x, weight, x_scale, weight_scale))


@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda flat: flat[3:].as_strided((5, 70), (91, 1)), id="pitch and offset"),
        pytest.param(lambda flat: flat.as_strided((5, 70), (65536, 1)), id="pitch over 16 bits"),
        pytest.param(lambda flat: flat.as_strided((5, 70), (7, 1)), id="overlapping rows"),
        pytest.param(lambda flat: flat[3:].as_strided((35, 70), (7, 1)), id="many tokens"),
        pytest.param(lambda flat: flat[:70].expand(5, 70), id="expanded"),
        pytest.param(lambda flat: flat[:350].view(70, 5).T, id="transposed"),
    ],
)
def test_strides_of_x(device, view):
    x = view(int8(270_000).to(device))
    weight, (_, *args) = operands(len(x), 19, 70, device)
    out = sparse4to2_quant_matmul(x, *args)
    assert out.is_contiguous()
    assert_same(out, expected(x, weight, *args[2:]))


@pytest.mark.parametrize(
    "move",
    [
        pytest.param(lambda t: torch.stack([t, t], -1)[..., 1], id="strided"),
        pytest.param(lambda t: t.flatten().repeat(2).roll(1)[1:][: t.numel()], id="misaligned"),
    ],
)
def test_layouts_of_the_other_arguments(device, move):
    weight, args = operands(5, 19, 70, device)
    out = sparse4to2_quant_matmul(*(move(arg).view(arg.shape) for arg in args))
    assert_same(out, expected(args[0], weight, *args[3:]))


def test_autocast_changes_nothing(device):
    with torch.autocast(device.type, torch.bfloat16):
        check_shape(3, 19, 200, device)


@pytest.mark.parametrize(
    ("position", "change", "error", "message"),
    [
        (0, lambda x: x.float(), TypeError, "x must be int8, got torch.float32"),
        (0, lambda x: x[0, 0], ValueError, "x must be .* got a scalar"),
        (0, lambda x: x.repeat(1, 1000), ValueError, "at most 65535 columns.*got 70000"),
        (0, lambda x: x[:, :64], ValueError, r"K = 64, packed must be \[1, 2, 16, 32\]"),
        (1, lambda p: p.to(torch.uint8), TypeError, "packed must be int8, got torch.uint8"),
        (1, lambda p: p.flatten(), ValueError, r"packed must be .* got \[2048\]"),
        (2, lambda i: i.to(torch.int8), TypeError, "index must be uint8, got torch.int8"),
        (2, lambda i: i[:1], ValueError, r"index \[2, 2, 16, 8\], got .* \[1, 2, 16, 8\]"),
        (2, lambda i: i.to("meta"), ValueError, "index must be on x's device"),
        (3, lambda s: s.half(), TypeError, "x_scale must be float32, got torch.float16"),
        (3, lambda s: s[None], ValueError, r"x_scale must be \[5\], \[5, 1\] or one value"),
        (4, lambda s: s.double(), TypeError, "weight_scale must be float32"),
        (4, lambda s: s[None], ValueError, r"weight_scale must be \[N\], got \[1, 19\]"),
        (4, lambda s: s[:16], ValueError, r"N = 16 and K = 70, packed must be \[2, 1, 16, 32\]"),
        (5, lambda b: b.int(), TypeError, "bias must be .* got torch.int32"),
        (5, lambda b: b[:18], ValueError, r"bias must have .* \[19\], got \[18\]"),
    ],
)
def test_bad_arguments_are_named(position, change, error, message):
    _, args = operands(5, 19, 70)
    args[position] = change(args[position])
    with pytest.raises(error, match=message):
        sparse4to2_quant_matmul(*args)


def test_bad_out_dtype_is_named():
    with pytest.raises(TypeError, match=r"out_dtype must be .* got torch\.int32"):
        sparse4to2_quant_matmul(*operands(5, 19, 70)[1], out_dtype=torch.int32)


@pytest.mark.parametrize("position", [3, 4, 5])
def test_derivatives_raise(position):
    _, args = operands(5, 19, 70)
    primal = args[position]

    def loss(tensor):
        return sparse4to2_quant_matmul(*args[:position], tensor, *args[position + 1 :]).sum()

    with pytest.raises(NotImplementedError, match="no gradient"):
        loss(primal.clone().requires_grad_()).backward()
    with pytest.raises(NotImplementedError, match="no gradient"):
        torch.func.grad(loss)(primal)
    with pytest.raises(NotImplementedError, match="no forward derivative"):
        torch.func.jvp(loss, (primal,), (primal,))


def test_registration(device):
    _, (x, *args) = operands(5, 19, 70, device)
    op = torch.ops.ascend.sparse4to2_quant_matmul
    torch.library.opcheck(op, (x.T.contiguous().T, *args), {"out_dtype": torch.float16})


def test_compiles_once_for_all_shapes(device):
    torch.compiler.reset()
    compiled = torch.compile(
        sparse4to2_quant_matmul, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for stance, shape in ("default", (5, 40, 200)), ("fail_on_recompile", (9, 70, 400)):
        weight, args = operands(*shape, device)
        with torch.compiler.set_stance(stance):
            assert_same(compiled(*args), expected(args[0], weight, *args[3:]))


@pytest.mark.parametrize("scale_shape", [(), (5,), (5, 1)])
@pytest.mark.parametrize("batched", [(0,), (3,), (0, 3), (0, 1, 2, 4), (5,)])
def test_vmap(device, batched, scale_shape):
    samples = [operands(5, 19, 70, device)[1] for _ in range(2)]
    for sample in samples:
        sample[3] = torch.rand(scale_shape, device=device)
    samples[1] = [samples[i in batched][i] for i in range(6)]
    args = [
        torch.stack(pair, -1) if i in batched else pair[0]
        for i, pair in enumerate(zip(*samples, strict=True))
    ]
    in_dims = tuple(-1 if i in batched else None for i in range(6))
    out = torch.vmap(sparse4to2_quant_matmul, in_dims)(*args)
    assert_same(out, torch.stack([sparse4to2_quant_matmul(*sample) for sample in samples]))
