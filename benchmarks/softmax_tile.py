"""Prints the modelled cycles of the softmax tile function, for the table in docs/softmax.md."""

from __future__ import annotations

from pathlib import Path

import torch

from torch_ascend_ops import jit, sim

from .report import table

# rows, columns, valid columns
TILES = [
    (64, 64, 64),
    (64, 128, 128),
    (128, 128, 128),
    (64, 112, 100),
    (32, 256, 256),
    (16, 512, 512),
    (8, 1024, 1024),
]
TYPES = {"float": torch.float32, "half": torch.float16}


def vector_cycles(type_name: str) -> list[int]:
    """For each tile, after checking its result."""
    kernel = jit.load(Path(__file__).with_suffix(".asc"), f"SoftmaxStep<{type_name}>")
    with sim.record() as launches:
        for rows, cols, valid_cols in TILES:
            tile, state = torch.randn(rows, cols).to(TYPES[type_name]), torch.ones(2, rows)
            x = tile[:, :valid_cols].double()
            kernel.launch(1, tile, state, rows, cols, valid_cols)
            largest = x.amax(1).clamp(min=1)
            y = (x - largest[:, None]).exp()
            total = y.sum(1) + (1 - largest).exp()
            torch.testing.assert_close(tile[:, :valid_cols], y.to(tile.dtype))
            torch.testing.assert_close(state, torch.stack([total, largest]).float())
    return [launch.pipe_cycles["V"] for launch in launches]


if __name__ == "__main__":
    names = [f"{rows}x{cols}" + f", {valid} valid" * (valid < cols) for rows, cols, valid in TILES]
    columns = [[f"{cycles:,}" for cycles in vector_cycles(name)] for name in TYPES]
    cells = [list(row) for row in zip(names, *columns, strict=True)]
    print(table(["tile", *(f"{name}, modelled cycles" for name in TYPES)], cells, text_columns=1))
