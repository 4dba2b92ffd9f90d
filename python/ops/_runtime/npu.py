"""Everything that the package asks of torch_npu."""

from __future__ import annotations

import functools
import importlib.util
from typing import Any

from torch import Tensor

from .chips import SUPPORTED_NAMES, Chip
from .libraries import loaded
from .structs import Tensors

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


def launch(entry: str, args: bytes, tensors: Tensors) -> None:
    """Runs an entry point on the current stream of the first tensor's card."""
    npu, first = torch_npu(), next(tensor for tensor in tensors if tensor is not None)
    index = first.get_device()
    with npu.npu.device(index):
        chip, library = _chip(index), loaded["npu"]
        workspace = library.new_workspace(entry, args, chip, first)
        # This getter waits until torch_npu's task queue for the current card has been submitted,
        # which keeps our launch behind earlier torch ops. So it comes last, and is never cached.
        stream = npu._C._npu_getCurrentRawStream(index)
        if not stream:
            raise RuntimeError(f"torch_npu gave no current stream for npu:{index}")
        library.run(entry, args, library.device(chip, workspace, stream))


@functools.cache
def _chip(index: int) -> Chip:
    card = torch_npu().npu.get_device_properties(index)
    if not SUPPORTED_NAMES.match(card.name):
        raise RuntimeError(
            f"npu:{index} is an {card.name}, but the kernels of torch_ascend_ops are built for "
            "Atlas A2 and A3 (Ascend910B1 to B4, Ascend910_93xx); move the tensors to such a card "
            "or to the CPU"
        )
    return Chip(card.vector_core_num, card.cube_core_num, card.L2_cache_size)
