"""A repeated call on the cpu backend skips its checks and layout, and must still be right."""

import pytest
import torch

from torch_ascend_ops import _replay

ops = torch.ops.ascend

pytestmark = [pytest.mark.backends("cpu"), pytest.mark.usefixtures("backend")]


def expected_step(x, in_sum, in_max):
    new_max = torch.maximum(x.amax(-1, keepdim=True), in_max)
    y, exp_max = (x - new_max).exp(), (in_max - new_max).exp()
    return y, exp_max * in_sum + y.sum(-1, keepdim=True), new_max, exp_max


@pytest.fixture
def replays(monkeypatch):
    runs, run = [], _replay._Plan.run
    monkeypatch.setattr(_replay._Plan, "run", lambda *args: runs.append(1) or run(*args))
    return runs


def test_repeats_use_their_own_tensors(replays):
    inputs = [(torch.randn(7, 43), torch.rand(7, 1), torch.randn(7, 1)) for _ in range(3)]
    results = [ops.softmax_flashv2(*each) for each in inputs]
    assert len(replays) >= 2
    torch.testing.assert_close(results, [expected_step(*each) for each in inputs])


def test_arguments_that_were_one_tensor_may_part():
    x, state = torch.randn(11, 43), torch.rand(11, 1)
    for inputs in [(x, state, state), (x, state, state + 5), (x, state, state)]:
        torch.testing.assert_close(ops.softmax_flashv2(*inputs), expected_step(*inputs))


@pytest.mark.parametrize("dim", [(0,), (1,), (2,), (0, 2), (0, 1), ()])
def test_layouts_of_one_shape_are_told_apart(dim):
    for _ in range(3):
        for x in [
            torch.randn(5, 6, 7),
            torch.randn(7, 6, 5).permute(2, 1, 0),
            torch.randn(5, 6, 14)[..., ::2],
            torch.randn(5, 6, 9)[..., 2:],
            torch.randn(6, 7).expand(5, 6, 7),
            torch.randn(5, 6, 7).half(),
        ]:
            torch.testing.assert_close(ops.reduce_max(x, dim), x.amax(dim))


def test_equal_scalars_of_another_type_are_still_checked():
    x = torch.rand(5)
    for _ in range(2):
        ops.pows(x, 2)
    with pytest.raises(TypeError, match="must be real"):
        ops.pows(x, 2 + 0j)


def test_a_tensor_exponent_is_read_each_time():
    x = torch.rand(5)
    for dtype in (torch.float32, torch.int64):
        for exponent in (2, 3, 5):
            torch.testing.assert_close(
                ops.pows(x, torch.tensor(exponent, dtype=dtype)), x**exponent
            )


def test_repeats_in_place_still_refuse_overlap_and_count_versions(replays):
    x, total, top = torch.randn(13, 43), torch.rand(13, 1), torch.randn(13, 1)
    for _ in range(3):
        version = x._version
        ops.softmax_flashv2_(x, total, top)
        assert x._version > version
    assert replays
    with pytest.raises(ValueError, match="must not overlap"):
        ops.softmax_flashv2_(x, total, total)


def test_only_so_many_signatures_are_kept(monkeypatch, replays):
    monkeypatch.setattr(_replay, "_MAX_SIGNATURES", 4)
    x = torch.rand(3)
    for exponent in [*range(100, 110), 100]:
        ops.pows(x, exponent + 0.125)
    assert not replays
