"""Programs in the kernels, against float64: the catalogue, random ones, and each operation."""

import math

import pytest
import torch
import torch.nn.functional as F

from benchmarks.catalogue import CATALOGUE, causal
from torch_ascend_ops import SlowPathWarning, flash_attention, flex_attention

from .problems import assert_within_bounds, results
from .variants import check_variant, dense_variant, kernel_dtype, random_variant


@pytest.fixture
def check(device, backend):
    def run(make_mods, captured=None, **options):
        options = {"dtype": kernel_dtype(backend), "shape": (1, 2, 1, 21, 35), **options}
        check_variant(make_mods, captured, device=device, **options)

    return run


@pytest.mark.parametrize("name", CATALOGUE)
def test_the_catalogue(device, backend, name):
    tokens, dtype = 192, kernel_dtype(backend)
    inputs = {name: torch.randn(1, 2, tokens, 16).to(dtype) for name in ("q", "k", "v")}

    def computed(attention, device, dtype):
        torch.manual_seed(1)
        variant = CATALOGUE[name](tokens, 2, device)
        learned = [tensor.requires_grad_() for tensor in variant.learned]
        qkv = [tensor.to(device, dtype).detach().requires_grad_() for tensor in inputs.values()]
        out, lse = attention(*qkv, variant)
        weights = (torch.arange(out.numel()) * 7 % 17 / 8 - 1).view(out.shape).to(out)
        grads = torch.autograd.grad(out, qkv + learned, weights)
        found = {"out": out, "lse": lse, **dict(enumerate(grads))}
        return {key: tensor.detach().cpu() for key, tensor in found.items()}

    def ours(q, k, v, variant):
        blocks = variant.block_mask(tokens, device, 64)
        return flex_attention(q, k, v, variant.score_mod, blocks, return_lse=True)

    def dense(q, k, v, variant):
        return dense_variant(q, k, v, variant.score_mod, variant.mask_mod)

    exact = {key: t.double() for key, t in computed(dense, "cpu", torch.float64).items()}
    plain = computed(dense, "cpu", dtype) if dtype.itemsize == 2 else {}
    assert_within_bounds(computed(ours, device, dtype), exact, plain, dtype, name)


@pytest.mark.kernels
def test_random_programs(check):
    shapes = (2, 4, 2, 19, 37), (1, 2, 2, 70, 101), (2, 3, 1, 2, 140)
    for seed in range(24):
        shape, size = shapes[seed % 3], (16, 5, (32, 8), 64)[seed % 4]
        check(*random_variant(seed, shape), shape=shape, block_size=size)


OF_A_SCORE = {
    "clamp": lambda s: s.clamp(-0.7, 0.4) + s.clamp(min=0.3) - torch.clip(s, max=-0.2),
    "extremes": lambda s: torch.max(s, -s / 2) + torch.minimum(s, s * s) + s.abs(),
    "activations": lambda s: F.relu(s) + F.silu(s) - F.leaky_relu(s, 0.2) + F.elu(s),
    "smooth": lambda s: F.softplus(s, 2) + F.logsigmoid(s) + F.gelu(s, approximate="tanh"),
    "powers": lambda s: 2 ** (s / 2) + (s * s + 1) ** -1.3 + s**3 / 9 + (s * s + 2).rsqrt(),
    "logarithms": lambda s: (s * s).log1p() + (s.abs() + 1).log2() - (s / 4).expm1(),
    "reflected": lambda s: 1 - s + 2 / (3 + s.square()) + torch.sub(s, s.tanh(), alpha=2),
    "near zero": lambda s: 1e6 * ((s * 1e-6).log1p() + (s * 1e-6).expm1()) / 2,
    "softplus's tail": lambda s: F.softplus(s - 20).log() + 20,
    "far": lambda s: 1e4 * torch.tanh(s / 1e4) + torch.sigmoid(s * 200) * 0,
    "filled": lambda s: torch.where(s > 99, torch.full_like(s, -math.inf), s + s.new_tensor(1.0)),
    "detached": lambda s: s * s.detach().sigmoid(),
}
OF_INDICES = {
    "division": lambda q, kv: (q - 3 * kv) // 7 + (q * kv) % 5 + (q - 2 * kv) % -3,
    "truncation": lambda q, kv: (
        torch.div(q - 2 * kv, 3, rounding_mode="trunc") + (q - 2 * kv).fmod(4)
    ),
    "bits": lambda q, kv: (q ^ kv) + (q & kv) - (q | kv) + ((q + kv) >> 2) + ~(q + kv) % 3,
    "large": lambda q, kv: (q * 50_000_017 + kv * 1_000_003) % 999_983 % 7,
    "wrapping": lambda q, kv: (q.int() * 1_103_515_245 + kv.int() * 1_234_567_891) % 5,
    "by a tensor": lambda q, kv: (q + 9 * kv) // (kv + 1) + torch.sign(q - 2 * kv),
    "floats": lambda q, kv: (
        ((q + kv) / 3).floor() - ((q - 2 * kv) / 4).ceil() + (q / 2 - kv).trunc()
    ),
    "truths": lambda q, kv: torch.logical_xor(q > 9, kv > q).int() + (q + kv).bool() * 2,
    "rounded": lambda q, kv: (q * 37 + kv).bfloat16().float() - (q * 370 + kv).half().float(),
    "steep": lambda q, kv: (2 * q - 2 * kv + 1).abs() + (-q + kv) + (kv <= q + 3),
}


@pytest.mark.kernels
@pytest.mark.parametrize("name", OF_A_SCORE)
def test_functions_of_the_score(check, name):
    check(lambda: (lambda s, b, h, q, kv: OF_A_SCORE[name](s), None))


@pytest.mark.kernels
@pytest.mark.parametrize("name", OF_INDICES)
def test_indices_are_torchs_integers(check, backend, name):
    if backend == "npu" and name == "by a tensor":
        pytest.skip("on a card, the sign of a divisor that is a tensor is unknown")
    check(lambda: (lambda s, b, h, q, kv: s + OF_INDICES[name](q, kv) % 4 / 2, None))


def test_wide_labels_and_indices_leave_room_for_arithmetic_on_a_tensor(check):
    """On a card, only `steps` is assumed to be small."""

    def mods(labels, steps):
        def score_mod(s, b, h, q, kv):
            return s + (q * 1_000_003 + (steps[q] + kv) * 50_021) % 7 / 4

        return score_mod, lambda b, h, q, kv: labels[q] <= labels[kv]

    check(mods, {"labels": torch.arange(35) // 9 << 40, "steps": torch.arange(35)})


@pytest.mark.parametrize("compare", [torch.eq, torch.ne, torch.lt, torch.ge])
def test_labels_are_compared_in_all_64_bits(check, compare):
    values = torch.tensor(
        [1, (1 << 32) + 1, 1 << 24, (1 << 24) + 1, -(1 << 31), 1 << 31, -(1 << 62)]
    )
    captured = {"labels": values[torch.randint(7, (35,))]}
    check(lambda labels: (None, lambda b, h, q, kv: compare(labels[q], labels[kv])), captured)
    check(lambda labels: (None, lambda b, h, q, kv: compare(labels[q], kv)), captured)


@pytest.mark.backends("cpu", "sim")
def test_arithmetic_past_32_bits_takes_the_reference(check):
    def hashed(s, b, h, q, kv):
        return s + (q * (1 << 33) + kv * 7919) % 11 / 4

    with pytest.warns(SlowPathWarning, match="more than 32 bits"):
        check(lambda: (hashed, None), slow=True)


@pytest.mark.backends("npu")
def test_a_card_gives_nan_for_integers_that_it_cannot_hold(device):
    q = torch.ones(1, 1, 4, 16, device=device).bfloat16()
    for step, spoilt in ((5, False), (1 << 40, True)):
        place = torch.arange(4, device=device) * step
        out = flex_attention(q, q, q, lambda s, b, h, i, j, x=place: s - (x[i] - x[j]).abs())
        assert bool(out.isnan().all()) == bool(out.isnan().any()) == spoilt


LOOKUPS = {
    "swapped": ((35, 2, 21), lambda w, b, h, q, kv: w[kv, h, q]),
    "larger than needed": ((3, 40, 40), lambda w, b, h, q, kv: w[1, q, kv]),
    "shifted": ((1, 30, 35), lambda w, b, h, q, kv: w[h // 2, q + 4, kv]),
    "from the end": ((60, 2), lambda w, b, h, q, kv: w[q - kv, h]),
    "an embedding": ((60, 2), lambda w, b, h, q, kv: F.embedding(q - kv + 34, w[:, :1])[..., 0]),
    "a scalar": ((), lambda w, b, h, q, kv: w * (q - kv).abs() / 9),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_captured_tensors_get_gradients(check, name):
    shape, read = LOOKUPS[name]
    check(lambda w: (lambda s, *place: s + read(w, *place), causal), {"w": torch.randn(shape)})


@pytest.mark.kernels
def test_a_table_of_two_distances(check, backend):
    def mods(w):
        return lambda s, b, h, q, kv: s + w[h, q // 5 - kv // 5, q % 5 - kv % 5 + 4], None

    check(mods, {"w": torch.randn(2, 11, 9)}, gradients=backend in ("cpu", "reference"))
    if backend in ("sim", "npu"):
        with pytest.warns(SlowPathWarning, match="an index from both query and key"):
            check(mods, {"w": torch.randn(2, 11, 9)}, slow=True)


UNDEFINED_WHERE_HIDDEN = {
    "the score's slope": lambda s, w, d: s / (d + 1),
    "a hoisted value": lambda s, w, d: s + w * (d + 1).log(),
    "a hoisted slope": lambda s, w, d: s + (w * w * (d + 1).relu()).sqrt(),
    "both": lambda s, w, d: (s * w * (d + 1).sqrt()).tanh(),
}


@pytest.mark.kernels
@pytest.mark.parametrize("name", UNDEFINED_WHERE_HIDDEN)
def test_a_hidden_score_has_no_effect(check, name):
    def mods(w):
        return lambda s, b, h, q, kv: UNDEFINED_WHERE_HIDDEN[name](s, w[h], q - kv), causal

    check(mods, {"w": torch.randn(2)})


@pytest.mark.filterwarnings("ignore::torch_ascend_ops.SlowPathWarning")
def test_a_hidden_score_has_no_effect_on_a_mod_for_tiles_in_the_loop():
    def attend(given):
        q, k, v, w = given.values()
        return flash_attention(
            q,
            k,
            v,
            is_causal=True,
            score_mod=lambda s, i, j: s.sin() * w / (i - j + 1),
            return_lse=True,
        )

    def dense(given):
        q, k, v, w = given.values()
        return dense_variant(q, k, v, lambda s, b, h, i, j: s.sin() * w / (i - j + 1), causal)

    inputs = {name: torch.randn(1, 2, 9, 16) for name in "qkv"} | {"w": torch.tensor(0.7)}
    doubles = {name: tensor.double() for name, tensor in inputs.items()}
    actual, exact = results(attend, inputs, list(inputs)), results(dense, doubles, list(inputs))
    assert_within_bounds(actual, exact, {}, torch.float32, "sin")


@pytest.mark.backends("cpu", "sim")  # On a card, a divisor that is a tensor takes the loop.
def test_a_number_divided_by_indices(check):
    def score_mod(s, b, h, q, kv):
        return s + (100 // (q + kv + 1) + 50 % (q + kv + 1)) / 16

    check(lambda: (score_mod, None))


@pytest.mark.backends("cpu", "sim")  # A card has no float64.
def test_float64_timestamps_keep_their_differences(check):
    def mods(time):
        def score_mod(s, b, h, q, kv):
            return s - (time[q] - time[kv]) / 4 + (-time[kv] + time[q]).tanh()

        return score_mod, lambda b, h, q, kv: time[kv] <= time[q]

    check(mods, {"time": 1.7e9 + torch.randperm(45).double() / 8})


def test_a_16_bit_tables_gradient_is_summed_in_float32(device, backend):
    inputs = {name: torch.randn(1, 1, 400, 16).bfloat16() for name in "qkv"}
    inputs["table"] = torch.randn(4).bfloat16()

    def attend(attention, given):
        q, k, v, table = given.values()
        return attention(q, k, v, lambda s, b, h, i, j: s + table[(i - j).abs() // 100])

    def ours(*args):
        return flex_attention(*args, return_lse=True)

    moved = {name: tensor.to(device) for name, tensor in inputs.items()}
    doubles = {name: tensor.double() for name, tensor in inputs.items()}
    actual = results(lambda given: attend(ours, given), moved, ["table"])["grad_table"]
    exact = results(lambda given: attend(dense_variant, given), doubles, ["table"])["grad_table"]
    assert (actual - exact).abs().max() < 0.01 * exact.abs().max()


@pytest.mark.backends("cpu", "sim")
@pytest.mark.parametrize(
    ("terms", "cause"),
    [
        (
            lambda s, q: sum((s * i).tanh() for i in range(2, 60)) / 50,
            "steps, and the kernels take 128",
        ),
        (lambda s, q: sum(s * (q % i) for i in range(2, 20)) / 99, "18 tensors to read"),
    ],
)
def test_a_program_past_the_limits_takes_the_reference(check, terms, cause):
    with pytest.warns(SlowPathWarning, match=cause):
        check(lambda: (lambda s, b, h, q, kv: terms(s, q), None), slow=True)
