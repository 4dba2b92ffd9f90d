"""Runs the kernels beside this file, which stand for those that were timed on a card."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from torch_ascend_ops import jit, sim

Times = dict[str, float]  # Microseconds: "all", "start-up", and each pipe's on its busiest core.


@functools.cache
def _kernel(file: str, name: str) -> jit.Kernel:
    here = Path(__file__).parent
    return jit.load(here / file, name, include_dirs=[here.parents[1] / "ascend_kernels"])


def model(
    file: str, name: str, blocks: int, *args: Any, cube_cores: int = 24, megahertz: int = 0
) -> Times:
    """`megahertz` is the card's clock, if it is not that of the modelled part."""
    with sim.record(cube_cores=cube_cores) as launches:
        _kernel(file, name).launch(blocks, *args)
    (launch,) = launches
    cycles = {"all": launch.cycles, "start-up": launch.startup_cycles, **launch.pipe_cycles}
    return {pipe: count / (megahertz or launch.megahertz) for pipe, count in cycles.items()}


def mix(*terms: tuple[float, Times]) -> Times:
    """A weighted sum of launches' times, as one launch, which starts up once."""
    total = {pipe: sum(weight * times[pipe] for weight, times in terms) for pipe in terms[0][1]}
    once = terms[0][1]["start-up"]
    return total | {"all": total["all"] - total["start-up"] + once, "start-up": once}


def extended(run: Callable[[int], Times], fewer: int, more: int, wanted: float) -> Times:
    """The times of `wanted` units of work, at the pace of those from `fewer` to `more`."""
    weight = (wanted - fewer) / (more - fewer)
    return mix((1 - weight, run(fewer)), (weight, run(more)))


def halves(*shape: int) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch.float16)


def fields(*values: int) -> bytes:
    return struct.pack(f"{len(values)}q", *values)
