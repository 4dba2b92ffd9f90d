import pytest
import torch

from torch_ascend_ops._attention.reference import strips

from .variants import kernel_dtype


@pytest.fixture
def small_tiles(monkeypatch):
    """Makes the loop cut tiny inputs into many ragged tiles."""

    def tile_shape(problem, split_heads):
        return strips.TileShape(3 if split_heads else 1000, 4, 6)

    monkeypatch.setattr(strips, "tile_shape", tile_shape)


@pytest.fixture
def threads():
    usual = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(usual)


@pytest.fixture
def dtype(backend):
    """One in which the backend's kernels take a call."""
    return kernel_dtype(backend)
