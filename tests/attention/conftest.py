import pytest
import torch

from torch_ascend_ops._attention.reference import strips

from .variants import kernel_dtype, multiplies_bfloat16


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
def dtype(backend, target):
    """One in which the backend's kernels take a call, and in which its instruction set differs."""
    return torch.bfloat16 if multiplies_bfloat16(target.isa) else kernel_dtype(backend)
