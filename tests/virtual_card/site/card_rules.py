"""The torch ops that this package may not run on a card, though a card would carry them out.

They leave the AI cores for the AICPU, or copy a whole tensor to use a part of it. The conditions
are those of the op_api folders in CANN's ops-math and ops-nn, versions 8.5.0 and 9.0.0, for an A2.
Tests, and what a user's mod computes, may use any op.
"""

import inspect
from pathlib import Path

import torch
from torch import Tensor, int8, int16, int32, int64, uint8

_FLOATS = torch.float32, torch.float16, torch.bfloat16
_ON_AI_CORES = {
    "lshift rshift ilshift irshift bitwise_left_shift bitwise_right_shift": (),
    "bucketize searchsorted": (),
    "floor_divide fmod pow scatter": (*_FLOATS, int8, uint8, int32),
    "bitwise_and bitwise_or bitwise_xor": (torch.bool, int16, int32, int64),
    "bitwise_not": (torch.bool, int16),
    "abs argmax": (*_FLOATS, int32, int64),
    "neg clamp maximum minimum": (*_FLOATS, torch.bool, int8, int32, int64),
    "cumsum sign": (*_FLOATS, int32),
    "sort": _FLOATS,
    "fill": (*_FLOATS, torch.bool, int8, int32, int64),
    "masked_fill": (*_FLOATS, torch.bool, int8, int32),
    "gather": (*_FLOATS, int8, uint8, int16, int32, int64),
    "index_add": (*_FLOATS, int16, int32),
    "add sub mul eq ne lt le gt ge index": (*_FLOATS, torch.bool, int8, uint8, int32, int64),
}
_TYPES = {name: types for names, types in _ON_AI_CORES.items() for name in names.split()}
_TAKE_INDEX_LISTS = {"index", "index_put", "index_put_impl"}
_MAKE_CONTIGUOUS = {*_TAKE_INDEX_LISTS, "index_select", "index_add", "index_copy", "gather"}
_SMALL = 4096  # Elements. Copying so few costs no more than any other launch.

_PASSED_THROUGH = (*torch.__path__, str(Path(__file__).parent), "<")
# These call whatever a mod calls.
_FOR_MODS = {"__torch_function__", "_replay", "_compute", "call", "quotient"}


def check(op, args, kwargs):
    if (reason := objection(op, args, kwargs)) and (place := _place_in_the_package()):
        raise RuntimeError(f"the virtual card refuses {op} at {place}: {reason}")


def objection(op, args, kwargs):
    name = op.overloadpacket.__name__.strip("_")
    name = "floor_divide" if name == "div" and kwargs.get("rounding_mode") else name
    tensors = [x for x in args if isinstance(x, Tensor)]
    if not tensors or any(tensor.dtype is torch.float64 for tensor in tensors):
        return None  # A card does all arithmetic in float64 on the AICPU, and the caller chose it.
    if not all(tensor.numel() for tensor in tensors):
        return None
    if name in _TYPES and (dtype := _computed_in(name, args, kwargs)) not in _TYPES[name]:
        return f"in {dtype} it runs on the AICPU"
    if name in _TAKE_INDEX_LISTS:
        axes = [axis for axis, index in enumerate(args[1]) if index is not None]
        if axes[-1] - axes[0] >= len(axes) or len({args[1][axis].shape for axis in axes}) > 1:
            return "it runs on the AICPU unless its indices are adjacent and of one shape"
    if name in _MAKE_CONTIGUOUS and not args[0].is_contiguous() and args[0].numel() > _SMALL:
        return "it copies the whole of a tensor that is not contiguous"
    return None


def _computed_in(name, args, kwargs):
    if name == "cumsum":
        default = args[0].dtype if args[0].is_floating_point() else int64
        return kwargs["out"].dtype if "out" in kwargs else kwargs.get("dtype") or default
    if name in ("floor_divide", "fmod", "pow", "add", "sub", "mul") or "bitwise" in name:
        return torch.result_type(*args[:2]) if args[1:] else args[0].dtype
    return args[0].dtype


def _place_in_the_package():
    """None if the nearest caller outside torch is someone else."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_PASSED_THROUGH):
        frame = frame.f_back
    if frame is None or frame.f_code.co_name in _FOR_MODS:
        return None
    _, found, file = frame.f_code.co_filename.partition("/torch_ascend_ops/")
    return f"{file}:{frame.f_lineno}" if found and not file.startswith("_diagnostics") else None
