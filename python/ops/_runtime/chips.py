"""What the package knows of Atlas chips."""

from __future__ import annotations

import re
from typing import NamedTuple

# The chips of architecture dav-2201. A bare "Ascend910B" is the older Atlas training chip.
SUPPORTED_NAMES = re.compile(r"Ascend910B\d|Ascend910_93\d\d")


class Chip(NamedTuple):
    """What a kernel may use. The names are those of AscendOpsDevice."""

    cores: int  # Vector cores.
    cube_cores: int
    l2_bytes: int = 192 << 20
    ub_bytes: int = 192 << 10


# The parts that the host model stands for, by their cube cores. The model reports their clocks.
MODELLED = {cubes: Chip(2 * cubes, cubes) for cubes in (20, 24)}
