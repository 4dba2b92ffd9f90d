"""Everything that the package asks of torch_npu."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .chips import SUPPORTED_NAMES, Chip
from .libraries import Library, loaded, why_missing
from .structs import Tensors

_ND, _FRACTAL_NZ = 2, 29
_ROW_MAJOR_FORMATS = {0, 1, _ND, 30}  # NCHW, NHWC, ND, NCDHW: their strides tell the truth.
_CUBE, _VECTOR = 0, 1
# at_npu::native::OpCommand::RunOpApi(const std::string&, std::function<int()>, bool)
_RUN_OP_API = (
    "_ZN6at_npu6native9OpCommand8RunOpApi"
    "ERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEESt8functionIFivEEb"
)


class _Stream(NamedTuple):
    """How torch names a stream."""

    stream_id: int
    device_index: int
    device_type: int


@functools.cache
def torch_npu() -> Any:
    """Imported late: whoever holds an NPU tensor has imported it already."""
    import torch_npu

    return torch_npu


def cards() -> range:
    """The indices of the cards present."""
    return range(torch_npu().npu.device_count() if importlib.util.find_spec("torch_npu") else 0)


def are_plain(tensors: Iterable[Tensor]) -> bool:
    """A FRACTAL_NZ tensor, or one in another private format, only looks contiguous."""
    return _ROW_MAJOR_FORMATS.issuperset(map(torch.ops.npu.get_npu_format.default, tensors))


def in_plain_format(tensor: Tensor) -> Tensor:
    return tensor if are_plain([tensor]) else torch_npu().npu_format_cast(tensor, _ND)


def in_fractal_format(tensor: Tensor) -> Tensor:
    """For the self-test and the benchmark. By default torch_npu would only warn, and return ND."""
    npu = torch_npu()
    allowed = npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT") != b"disable"
    npu.npu.config.allow_internal_format = True
    try:
        result = npu.npu_format_cast(tensor, _FRACTAL_NZ)
    finally:
        npu.npu.config.allow_internal_format = allowed
    if int(npu.get_npu_format(result)) != _FRACTAL_NZ:
        raise RuntimeError("torch_npu did not convert a tensor to FRACTAL_NZ")
    return result


def launch(
    entry: str, args: bytes, tensors: Tensors, library: Library | None = None, name: str = ""
) -> None:
    """Runs an entry point on the current stream of the first tensor's card.

    `library` takes the npu backend's place, and `name` the entry point's in errors and profiles.
    Tensors may be freed on return, the workspace too: torch_npu gives their memory only to later
    work of the same stream.
    """
    npu, first = torch_npu(), next(tensor for tensor in tensors if tensor is not None)
    index = first.get_device()
    if index == npu._C._npu_getDeviceWithoutSet():
        return _launch_here(entry, args, first, library or loaded["npu"], name)
    with npu.npu.device(index):
        return _launch_here(entry, args, first, library or loaded["npu"], name)


def _launch_here(entry: str, args: bytes, first: Tensor, library: Library, name: str) -> None:
    stream = _Stream(*torch_npu()._C._npu_getCurrentStream(first.get_device()))
    chip = _within_limits(_chip(stream.device_index), stream)
    workspace = library.new_workspace(entry, args, chip, first)
    if why_draining():
        # Fetching the handle is what keeps us behind earlier torch ops, so it comes last.
        return library.run(entry, args, library.device(chip, workspace, _drained_handle(stream)))
    device, name = library.device(chip, workspace, _handle(stream)), name or f"ascend::{entry}"
    function, last_error = getattr(library, f"ascend_ops_{entry}"), library.ascend_ops_last_error
    if _enqueue()(name.encode(), function, last_error, args, ctypes.c_int64(len(args)), device):
        reason = loaded["npu"].text("ascend_ops_last_error")
        raise RuntimeError(f"torch_npu could not launch {name}: {reason}")


@functools.cache
def why_draining() -> str | None:
    """Why each launch has to wait for torch_npu's task queue; None if launches join it."""
    if why_missing("npu"):
        return "the npu backend is not built"
    return None if hasattr(_exports(), _RUN_OP_API) else "this torch_npu does not export RunOpApi"


def _exports() -> ctypes.CDLL:
    """Finds the symbols of libtorch_npu.so too, which the extension module links."""
    return ctypes.CDLL(torch_npu()._C.__file__)


@functools.cache
def _enqueue() -> Callable[..., int]:
    return functools.partial(loaded["npu"].ascend_ops_enqueue, getattr(_exports(), _RUN_OP_API))


def _drained_handle(stream: _Stream) -> int:
    """The current stream's aclrtStream, once the current card's task queue has been submitted."""
    if handle := torch_npu()._C._npu_getCurrentRawStream(stream.device_index):
        return handle
    raise RuntimeError(f"torch_npu gave no current stream for npu:{stream.device_index}")


_remembered_handle = functools.cache(_drained_handle)


def _handle(stream: _Stream) -> int:
    """The same with no wait. An older torch_npu waits once for each stream, and destroys none."""
    getter = getattr(torch_npu()._C, "_npu_getCurrentRawStreamNoWait", None)
    return (getter and getter(stream.device_index)) or _remembered_handle(stream)


def _within_limits(chip: Chip, stream: _Stream) -> Chip:
    """The cores that torch.npu.set_stream_limit and set_device_limit leave to a launch."""
    native, index = torch_npu()._C, stream.device_index
    of_stream, of_card = native._npu_get_stream_res_limit, native._npu_get_device_res_limit
    cubes = min(of_stream(*stream, _CUBE), of_card(index, _CUBE))
    vectors = min(of_stream(*stream, _VECTOR), of_card(index, _VECTOR))
    # Each cube core of a mixed kernel takes two vector cores with it.
    return Chip(vectors, min(cubes, max(vectors // 2, 1)), chip.l2_bytes, chip.ub_bytes)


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
