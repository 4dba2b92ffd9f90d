"""Everything that the package asks of torch_npu."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ._libraries import loaded

# The chips of architecture dav-2201. A bare "Ascend910B" is the older Atlas training chip.
_SUPPORTED_CHIPS = re.compile(r"Ascend910B\d|Ascend910_93\d\d")
_UB_BYTES = 192 * 1024
_ND = 2
_ROW_MAJOR_FORMATS = (0, 1, _ND, 30)  # NCHW, NHWC, ND, NCDHW: their strides tell the truth.


def torch_npu() -> Any:
    """Imported late: whoever holds an NPU tensor has imported it already."""
    import torch_npu

    return torch_npu


def cards() -> range:
    """The indices of the cards present."""
    return range(torch_npu().npu.device_count() if importlib.util.find_spec("torch_npu") else 0)


def in_plain_format(tensor: Tensor) -> Tensor:
    """A FRACTAL_NZ tensor, or one in another private format, only looks contiguous."""
    npu = torch_npu()
    if int(npu.get_npu_format(tensor)) in _ROW_MAJOR_FORMATS:
        return tensor
    return npu.npu_format_cast(tensor, _ND)


@contextlib.contextmanager
def launching(index: int) -> Iterator[tuple[int, ...]]:
    """Makes card `index` current, and yields its cores, UB and L2 bytes and current stream."""
    npu = torch_npu()
    with npu.npu.device(index):
        chip = _chip(index)
        loaded["npu"]  # The first load registers the kernels, which needs a current card.
        # This getter waits until torch_npu's task queue for the current card has been submitted,
        # which keeps our launch behind earlier torch ops. So it comes last, and is never cached.
        stream = npu._C._npu_getCurrentRawStream(index)
        if not stream:
            raise RuntimeError(f"torch_npu gave no current stream for npu:{index}")
        yield (*chip, stream)


@functools.cache
def _chip(index: int) -> tuple[int, int, int, int]:
    card = torch_npu().npu.get_device_properties(index)
    if not _SUPPORTED_CHIPS.match(card.name):
        raise RuntimeError(
            f"npu:{index} is an {card.name}, but the kernels of torch_ascend_ops are built for "
            "Atlas A2 and A3 (Ascend910B1 to B4, Ascend910_93xx); move the tensors to such a card "
            "or to the CPU"
        )
    return card.vector_core_num, card.cube_core_num, _UB_BYTES, card.L2_cache_size
