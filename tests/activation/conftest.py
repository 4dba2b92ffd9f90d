import pytest
import torch

from torch_ascend_ops._integrations.activation import choice


@pytest.fixture
def dtype(backend):
    """One that the backend's kernels take."""
    return torch.float32 if backend == "cpu" else torch.float16


@pytest.fixture
def any_size(monkeypatch):
    """Lets small calls reach the CPU kernels too."""
    monkeypatch.setattr(choice, "least_gain", lambda rival: -(1 << 60))


@pytest.fixture(autouse=True)
def as_on_one_thread(monkeypatch):
    """So that a size is large enough on any machine."""
    monkeypatch.setattr(choice, "least_gain", lambda rival: rival)
