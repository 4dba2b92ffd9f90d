"""Holds the host model's cycles against timings that the vendor measured on a 24-core Atlas A2.

Run it as `python -m benchmarks.calibration`. The timings are in the READMEs of add_high_performance
and data_copy, under examples/01_simd_cpp_api/05_best_practices in cannmirror/asc-devkit.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from tests.support import sim_build
from torch_ascend_ops import sim
from torch_ascend_ops._runtime.libraries import Library

from .report import table

_KIB = 1024
_ALIGNED = (32 * _KIB, 64 * _KIB, 96 * _KIB)  # y, z and the second set of buffers, in UB.
_STAGGERED = (2 * 16256, 128 * _KIB, 64 * _KIB)

# name: (cores, tile, buffers, bypasses L2, places in UB), measured µs in all and by pipe
_ADDS = {
    "1 core, tile 4096": ((1, 4096, 1, 0, *_ALIGNED), {"all": 6909.6, "V": 761.65, "MTE2": 6209}),
    "48 cores, tile 4096": ((48, 4096, 1, 0, *_ALIGNED), {"all": 306.6, "V": 15.89}),
    "48 cores, tile 16384": ((48, 16384, 1, 0, *_ALIGNED), {"all": 268.5, "V": 12.85}),
    "and double buffers": ((48, 16384, 2, 0, *_ALIGNED), {"all": 264.0}),
    "and L2 bypassed": ((48, 16384, 2, 1, *_ALIGNED), {"all": 187.7}),
    "and no bank conflicts": ((48, 16256, 2, 1, *_STAGGERED), {"all": 184.5, "V": 6.95}),
}
# (columns, rows and columns of a tile, to L1): measured µs
_LOADS = {
    (12288, 1, 64, False): 564.8,
    (12288, 64, 64, False): 233.5,
    (12288, 64, 1024, False): 215.8,
    (12287, 64, 1024, False): 275.3,
    (12288, 64, 64, True): 300.7,
    (12288, 64, 256, True): 230.2,
    (12287, 64, 256, True): 438.8,
}


def _modelled(
    library: Library, entry: str, tensors: list[Tensor], *numbers: int
) -> dict[str, float]:
    """Microseconds, in all and by pipe."""
    layout = "P" * len(tensors) + "q" * len(numbers)
    args = struct.pack(layout, *(tensor.data_ptr() for tensor in tensors), *numbers)
    with sim.record(cube_cores=24) as launches, sim._launching(library, tensors) as chip:
        if getattr(library, f"ascend_ops_{entry}")(args, library.device(chip)):
            raise RuntimeError(library.text("ascend_ops_last_error"))
    (launch,) = launches
    cycles = {"all": launch.cycles, **launch.pipe_cycles}
    return {pipe: count / launch.megahertz for pipe, count in cycles.items()}


def _comparisons() -> Iterator[tuple[str, str, float, float]]:
    library = sim_build.load(Path(__file__).with_suffix(".asc"))
    tensors = [torch.ones(8192, 8192, dtype=torch.float16) for _ in range(3)]
    for name, (options, measured) in _ADDS.items():
        modelled = _modelled(library, "add", tensors, 8192, 8192, *options)
        yield from ((f"add, {name}", pipe, us, modelled[pipe]) for pipe, us in measured.items())
    for (cols, tile_rows, tile_cols, to_l1), us in _LOADS.items():
        x = torch.ones(12288, cols, dtype=torch.float16)
        name = f"load to {'L1' if to_l1 else 'UB'}, width {cols}, tile {tile_rows}x{tile_cols}"
        modelled = _modelled(library, "load", [x], *x.shape, tile_rows, tile_cols, to_l1)
        yield name, "all", us, modelled["all"]


if __name__ == "__main__":
    cells = [
        [name, pipe, f"{measured:,.1f}", f"{modelled:,.1f}", f"{modelled / measured - 1:+.0%}"]
        for name, pipe, measured, modelled in _comparisons()
    ]
    print(table(["kernel", "pipe", "measured, µs", "modelled, µs", "error"], cells, text_columns=2))
