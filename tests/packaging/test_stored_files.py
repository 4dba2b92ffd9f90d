"""What users stored with earlier versions opens whole. Each folder's make.py wrote its files."""

import operator
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import torch_ascend_ops as ops
from tests.attention.oracle import assert_matches, oracle
from tests.softmax.oracle import assert_step, formula

STORED = Path(__file__).with_name("stored")
INPUTS = torch.load(STORED / "0.1/inputs.pt")
X = INPUTS["x"]

each_version = pytest.mark.parametrize("version", ["0.1", "0.2"])
exported = pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 wrote it")


def assert_is_the_layers_output(actual):
    # Both operands are rounded to 1/254 of their row's largest value.
    bound = X.abs().amax(1, keepdim=True) * INPUTS["weight"].abs().amax(1) * 4 / 127
    assert ((actual - F.linear(X, INPUTS["weight"], INPUTS["bias"])).abs() <= bound).all()


def test_a_state_dict():
    layer = ops.Sparse4to2Linear(8, 5)
    layer.load_state_dict(torch.load(STORED / "0.1/state_dict.pt"))
    assert_is_the_layers_output(layer(X))


@each_version
@pytest.mark.parametrize("weights_only", [False, True])
def test_pickled_objects(version, weights_only):
    classes = [ops.Sparse4to2Linear, ops.SoftmaxStep, ops.SoftmaxStepWithTileMax]
    with torch.serialization.safe_globals(classes):
        layer, *steps = objects = torch.load(
            STORED / version / "objects.pt", weights_only=weights_only
        )
    assert [type(each) for each in objects] == classes
    assert_is_the_layers_output(layer(X))
    for step in steps:
        assert_step(step, X)


@each_version
def test_pickled_functions_and_classes(version):
    for name, stored in torch.load(STORED / version / "names.pt", weights_only=False).items():
        assert stored.func is operator.attrgetter(name)(ops)


def described(arguments):
    return [
        (a.name, str(a.real_type), a.kwarg_only, bool(a.alias_info), a.default_value)
        for a in arguments
    ]


@each_version
def test_the_schemas_serve_old_calls(version):
    now = {(s.name, s.overload_name): s for s in torch._C._jit_get_all_schemas()}
    for line in (STORED / version / "schemas.txt").read_text().splitlines():
        old = torch._C.parse_schema(line)
        new = now[old.name, old.overload_name]
        if old.name in ("ascend::fused_attention", "ascend::_append_to_cache_"):
            assert described(new.arguments[: len(old.arguments)]) == described(old.arguments)
            assert all(a.has_default_value() for a in new.arguments[len(old.arguments) :])
            assert described(new.returns[: len(old.returns)]) == described(old.returns)
        elif old.name == "ascend::fused_attention_backward":
            # Only exported programs call it, and they store its arguments by name.
            types = {a.name: str(a.real_type) for a in new.arguments}
            assert all(types[a.name] == str(a.real_type) for a in old.arguments)
            assert described(new.returns[: len(old.returns)]) == described(old.returns)
        else:
            assert str(new) == line


@exported
def test_an_exported_program():
    step, *results, from_layer = torch.export.load(STORED / "0.1/program.pt2").module()(X)
    assert isinstance(step, ops.SoftmaxStep)
    torch.testing.assert_close(
        tuple(step), tuple(formula(X, valid_cols=7)[:4]), check_dtype=False, rtol=1e-5, atol=1e-6
    )
    heads = X.view(1, 2, 3, 8)
    expected = [
        X.amax(1, keepdim=True),
        formula(X, X[:, :1].abs(), X[:, 1:2])[1].float(),
        X.argmax(1),
        [X.sum(0), X.mean(), X.amax(1), X.amin()],
        [X**3, X**2],
        F.scaled_dot_product_attention(heads, heads, heads, is_causal=True),
    ]
    torch.testing.assert_close(results, expected)
    assert_is_the_layers_output(from_layer)


def program_and_inputs(name):
    program = torch.export.load(STORED / "0.2" / name)
    return program.module(), program.example_inputs[0]


def tokens_first(q, k, v, causal=False, slopes=None):
    """flash-attn's attention on [..., tokens, heads, width], whose diagonal meets the last key."""

    def alibi(scores, i, j):
        return scores if slopes is None else scores - slopes[:, None, None] * (i - j).abs()

    options = {"is_causal": causal, "q_offset": k.shape[-3] - q.shape[-3], "score_mod": alibi}
    heads_first = [t.transpose(-3, -2) for t in (q, k, v)]
    return oracle(*heads_first, enable_gqa=True, **options)[0].transpose(-3, -2)


def from_pages(q, pages, table, lengths, **options):
    cached = [
        [cache[row].flatten(0, 1)[:length] for cache in pages]
        for row, length in zip(table, lengths, strict=True)
    ]
    return torch.stack([tokens_first(q[b], *cached[b], **options) for b in range(len(q))])


@exported
def test_exported_attention():
    program, inputs = program_and_inputs("attention.pt2")
    q, k, v, mask, bias, per_head, bounds, pages, table, lengths = inputs

    def attend(*mask, **options):
        return oracle(*[t.transpose(1, 2) for t in (q, k, v)], *mask, enable_gqa=True, **options)

    def sequences(tensor, bounds):
        return tensor.flatten(0, 1).split(bounds.diff().tolist())

    packed = sequences(q, bounds[0]), sequences(k, bounds[1]), sequences(v, bounds[1])
    expected = {
        "bool mask": attend(mask, scale=0.3),
        "additive mask": attend(bias)[0],
        "window": attend(is_causal=True, q_offset=2, window=3, softcap=2.0, sinks=per_head)[0],
        "score_mod": attend(score_mod=lambda s, i, j: s + (i - j) / 4)[0],
        "flex": attend()[0],
        "alibi": tokens_first(q, k, v, causal=True, slopes=per_head),
        "varlen": torch.cat([tokens_first(*one, causal=True) for one in zip(*packed, strict=True)]),
        "paged": from_pages(q, pages, table, lengths, slopes=per_head),
    }
    torch.testing.assert_close(program(*inputs), expected, check_dtype=False, rtol=1e-5, atol=1e-5)


@exported
@pytest.mark.parametrize("name", ["append.pt2", "append_functional.pt2"])
def test_an_exported_append_with_rotary(name):
    program, inputs = program_and_inputs(name)
    q, k_cache, v_cache, k, v, cos, sin, lengths, table = inputs
    slots = lengths[:, None] + torch.arange(2)

    def turned(x):
        pairs = torch.view_as_complex(x.double().unflatten(-1, (-1, 2)).clone())
        pairs[..., :2] *= torch.complex(cos, sin)[slots][:, :, None]
        return torch.view_as_real(pairs).flatten(-2)

    pages = k_cache.double(), v_cache.double()
    places = table.gather(1, slots // 4), slots % 4
    pages[0][places], pages[1][places] = turned(k), v.double()
    expected = from_pages(turned(q), pages, table, lengths + 2, causal=True)
    assert_matches([program(*inputs), k_cache, v_cache], [expected, *pages])


@exported
def test_exported_gradients():
    program, inputs = program_and_inputs("gradients.pt2")
    q, k, v, bias, per_head = exact = [t.double().requires_grad_() for t in inputs]
    heads_first = [t.transpose(1, 2) for t in (q, k, v)]
    results = (
        *oracle(*heads_first, bias, enable_gqa=True, sinks=per_head),
        tokens_first(q, k, v, causal=True, slopes=per_head),
    )
    expected = torch.autograd.grad(sum(t.square().sum() for t in results), exact)
    assert_matches(program(*inputs), expected)


def test_a_sparse_transformers_checkpoint():
    transformers = pytest.importorskip("transformers")
    ops.register_transformers_quantization()
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        STORED / "0.2/llama", output_loading_info=True
    )
    assert not any(report.values())
    assert sum(isinstance(layer, ops.Sparse4to2Linear) for layer in model.modules()) == 7
    expected = torch.load(STORED / "0.2/dense_logits.pt")
    assert (model(torch.arange(3, 21).view(2, 9)).logits - expected).norm() < 0.02 * expected.norm()


def test_the_quantizer_in_a_pickled_transformers_model():
    pytest.importorskip("transformers")
    quantizer = torch.load(STORED / "0.2/quantizer.pt", weights_only=False)
    assert len(quantizer.quantization_config.layers) == 7
