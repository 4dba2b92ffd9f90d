"""Activating and removing: nested, on threads, by torch's registry and around compiled code."""

import importlib
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.utils import counters
from torch.nn.functional import scaled_dot_product_attention as sdpa

import torch_ascend_ops
from torch_ascend_ops import activate
from torch_ascend_ops._integrations.activation import flex

from .watch import assert_agree, launches, randn, results

LARGE = 1, 2, 256, 64


def is_active():
    with launches() as seen:
        sdpa(*randn(LARGE, LARGE, LARGE))
    return bool(seen)


def registrations():
    activate().remove()  # The first activation leaves kernels where no call reaches them.
    names = [name for name in torch._C._dispatch_get_all_op_names() if "attention" in name]
    return {name: torch._C._dispatch_dump(name) for name in names if name.startswith("aten::")}


def test_lasts_until_the_last_handle_is_removed():
    before = registrations()
    assert not is_active()
    first, second = activate(), activate()
    with activate():
        pass
    first.remove()
    first.remove()
    assert is_active()
    second.remove()
    assert not is_active()
    assert registrations() == before


def test_a_failure_leaves_nothing_behind(monkeypatch):
    before = registrations()
    with pytest.raises(TypeError, match="flash_attn must be a bool"):
        activate("yes")
    monkeypatch.setattr(flex, "install", lambda undo: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        activate()
    monkeypatch.undo()
    assert registrations() == before


@pytest.mark.skipif(torch.__version__ < "2.11", reason="torch has no such registry")
def test_torchs_registry_knows_the_name():
    torch.nn.attention.activate_flash_attention_impl("ascend")
    assert is_active()
    torch.nn.attention.restore_flash_attention_impl()
    assert not is_active()


@pytest.mark.skipif(torch.__version__ < "2.9", reason="torch cannot keep a removed kernel alive")
def test_threads_may_attend_meanwhile():
    inputs, done = randn(LARGE, LARGE, LARGE), threading.Event()
    expected = results(sdpa, inputs)

    def attend():
        while not done.is_set():
            assert_agree(results(sdpa, inputs), expected)

    with ThreadPoolExecutor(3) as pool:
        workers = [pool.submit(attend) for _ in range(2)]
        try:
            for _ in range(10):
                with activate():
                    assert pool.submit(is_active).result()
        finally:
            done.set()
        for worker in workers:
            worker.result()


def test_flash_attn_is_ours_only_when_asked_for(monkeypatch):
    theirs = types.ModuleType("flash_attn")
    monkeypatch.setitem(sys.modules, "flash_attn", theirs)
    with activate():
        assert importlib.import_module("flash_attn") is theirs
        with activate(flash_attn=True):
            for name in "", ".bert_padding", ".layers.rotary", ".flash_attn_interface":
                ours = importlib.import_module(f"torch_ascend_ops.flash_attn{name}")
                assert importlib.import_module(f"flash_attn{name}") is ours
            with pytest.raises(ModuleNotFoundError):
                importlib.import_module("flash_attn.ops")
        assert [name for name in sys.modules if name.startswith("flash_attn")] == ["flash_attn"]
        assert sys.modules["flash_attn"] is theirs
        assert is_active()
    assert torch_ascend_ops.flash_attn.__name__ == "torch_ascend_ops.flash_attn"


def narrow_values(x):
    """torch has only its formula for this, which a graph holds as many ops."""
    return sdpa(x, x, x[..., :32])


def test_a_cached_graph_serves_only_the_state_that_it_was_compiled_in():
    x = torch.randn(LARGE)
    expected, compiled = results(narrow_values, [x]), torch.compile(narrow_values, fullgraph=True)

    def passes(pool):
        counters.clear()
        with launches() as seen:  # torch keeps its settings for each thread.
            assert_agree(pool.submit(results, compiled, [x]).result(), expected)
        return set(seen)

    with ThreadPoolExecutor(1) as pool:
        for _ in range(2):  # The second round finds the first one's code on disk.
            assert not passes(pool)
            with activate():
                assert passes(pool) == {"forward"}
    assert (
        counters["aot_autograd"]["autograd_cache_hit"] or counters["inductor"]["fxgraph_cache_hit"]
    )


@pytest.mark.backends("cpu", "npu")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_compiled_at_any_length(mode, device, dtype):
    def both(*tensors):
        q, k, v, *others = (tensor.transpose(1, 2) for tensor in tensors)
        return sdpa(sdpa(q, k, v, is_causal=True), *others)

    compiled = torch.compile(both, fullgraph=True, dynamic=True)
    cases = [
        randn(*[(2, tokens, 3, 64)] * 4, (2, tokens, 3, 32), dtype=dtype, device=device)
        for tokens in (130, 170)
    ]
    with mode():
        expected = [results(both, inputs) for inputs in cases]
        counters.clear()
        with activate():
            for inputs, wanted in zip(cases, expected, strict=True):
                with launches() as seen:
                    assert_agree(results(compiled, inputs), wanted)
                assert seen["forward"] == 2
    assert counters["stats"]["unique_graphs"] == 1


def test_an_exported_program_holds_only_torchs_ops():
    class Model(torch.nn.Module):
        def forward(self, x):
            return sdpa(x, x, x), narrow_values(x)

    x = torch.randn(LARGE)
    expected = Model()(x)
    with activate(), launches() as seen:
        program = torch.export.export(Model(), (x,))
        assert_agree(program.module()(x), expected)
        assert seen
        decomposed = program.run_decompositions()
    assert "ascend" not in str(program.graph) + str(decomposed.graph)
    assert_agree(decomposed.module()(x), expected)
