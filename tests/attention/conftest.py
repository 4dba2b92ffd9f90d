import pytest

from torch_ascend_ops._attention import flash, flex, ops
from torch_ascend_ops._attention.strips import TileShape


@pytest.fixture
def small_tiles(monkeypatch):
    """Makes the loop cut tiny inputs into many ragged tiles."""

    def tile_shape(problem, split_heads=True):
        return TileShape(3 if split_heads else 1000, 4, 6)

    for module in (flash, flex, ops):
        monkeypatch.setattr(module, "tile_shape", tile_shape)
