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
    monkeypatch.setattr(choice, "least_work", lambda rival: 0)
