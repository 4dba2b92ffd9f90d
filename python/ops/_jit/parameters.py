"""Checks a launch's arguments against the kernel's parameters, and packs them for jit/entry.h."""

from __future__ import annotations

import ctypes
import math
import numbers
import operator
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

_MAX_BLOCKS = 65535
_FLOATS = {
    ("f", 2): ("half", torch.float16),
    ("B", 2): ("bfloat16_t", torch.bfloat16),
    ("f", 4): ("float", torch.float32),
    ("f", 8): ("double", torch.float64),
}


class Parameter(NamedTuple):
    """As in jit/parameters.h."""

    pointer: bool
    kind: str
    bytes: int

    @property
    def size(self) -> int:
        """Its room among the packed arguments."""
        return 8 if self.pointer else -(-self.bytes // 8) * 8

    def __str__(self) -> str:
        if self.kind in "fB":
            name = _FLOATS[self.kind, self.bytes][0]
        elif self.kind in "iu":
            name = f"{'u' * (self.kind == 'u')}int{8 * self.bytes}_t"
        else:
            name = {"v": "void", "b": "bool", "s": "struct"}[self.kind]
        return name + "*" * self.pointer


def read(address: int) -> tuple[Parameter, ...]:
    """The list that ParametersOf returned."""
    parameters = []
    while (words := struct.unpack("3q", ctypes.string_at(address, 24)))[1]:
        parameters.append(Parameter(bool(words[0]), chr(words[1]), words[2]))
        address += 24
    return tuple(parameters)


def pack(
    name: str, parameters: Sequence[Parameter], blocks: Any, arguments: Sequence[object]
) -> bytes:
    if not _is_integer(blocks):
        raise TypeError(f"{name}: blocks must be an integer, got {type(blocks).__name__}")
    if not 1 <= (count := operator.index(blocks)) <= _MAX_BLOCKS:
        raise ValueError(f"{name}: blocks must be from 1 to {_MAX_BLOCKS}, got {count}")
    if len(arguments) != len(parameters):
        raise TypeError(
            f"{name} takes {len(parameters)} arguments ({', '.join(map(str, parameters))}), "
            f"got {len(arguments)}"
        )
    packed = [struct.pack("q", count)]
    for number, (parameter, value) in enumerate(zip(parameters, arguments, strict=True), 1):
        try:
            packed.append(encode(parameter, value).ljust(parameter.size, b"\0"))
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name}: argument {number} ({parameter}) {error}") from None
    return b"".join(packed)


def encode(parameter: Parameter, value: Any) -> bytes:
    """Its errors continue a sentence about the argument."""
    if parameter.pointer:
        return struct.pack("P", 0 if value is None else _address(parameter, value))
    if parameter.kind == "s":
        return _struct(parameter, value)
    if parameter.kind in "fB":
        return _float(parameter, value)
    if not (_is_integer(value) or isinstance(value, bool | numpy.bool_)):
        raise TypeError(f"must be an integer, got {type(value).__name__}")
    bits, signed = 1 if parameter.kind == "b" else 8 * parameter.bytes, parameter.kind == "i"
    lowest = -(1 << bits - 1) if signed else 0
    if not lowest <= (number := int(value)) < lowest + (1 << bits):
        raise ValueError(f"must be from {lowest} to {lowest + (1 << bits) - 1}, got {number}")
    return number.to_bytes(parameter.bytes, "little", signed=signed)


def tensor_list(parameter: Parameter, tensors: Sequence[Any]) -> Tensor:
    """What ListTensorDesc reads. All its shapes have one length, so shorter ones start with 1s."""
    addresses = [_address(parameter, tensor) for tensor in tensors]
    axes = max([1, *(tensor.dim() for tensor in tensors)])
    records = []
    for index, tensor in enumerate(tensors):
        records += [
            (index or len(tensors)) << 32 | axes,
            *[1] * (axes - tensor.dim()),
            *tensor.shape,
        ]
    words = [8 * (1 + len(records)), *records, *addresses]
    return torch.tensor(words, dtype=torch.int64, device="cpu")


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _address(parameter: Parameter, value: object) -> int:
    if not isinstance(value, Tensor):
        raise TypeError(f"must be a tensor or None, got {type(value).__name__}")
    if value.device.type not in ("cpu", "npu"):
        raise ValueError(f"must be on the CPU or an NPU, got {value.device}")
    if value.layout is not torch.strided or value.is_nested or value.is_quantized:
        raise TypeError("must be a plain dense tensor")
    if value.is_neg() or value.is_conj() or (value.numel() and not value.data_ptr()):
        raise ValueError("does not hold its values in memory as they are; pass a clone()")
    if not _points_to(parameter, value.dtype):
        raise TypeError(f"cannot point into a tensor of {value.dtype}")
    return value.data_ptr()


def _points_to(parameter: Parameter, dtype: torch.dtype) -> bool:
    if parameter.kind in "vs" or (parameter.kind, parameter.bytes) == ("u", 1):  # As GM_ADDR.
        return True
    if parameter.kind in "fB":
        return dtype is _FLOATS[parameter.kind, parameter.bytes][1]
    return dtype.itemsize == parameter.bytes and not (dtype.is_floating_point or dtype.is_complex)


def _struct(parameter: Parameter, value: object) -> bytes:
    if not isinstance(value, bytes | bytearray | memoryview | ctypes.Structure | ctypes.Union):
        raise TypeError(f"must be bytes or a ctypes.Structure, got {type(value).__name__}")
    if len(data := bytes(value)) != parameter.bytes:
        raise ValueError(f"must have {parameter.bytes} bytes, got {len(data)}")
    return data


def _float(parameter: Parameter, value: Any) -> bytes:
    if not issubclass(type(value), numbers.Real):
        raise TypeError(f"must be a number, got {type(value).__name__}")
    dtype = _FLOATS[parameter.kind, parameter.bytes][1]
    if (largest := torch.finfo(dtype).max) < abs(value) < math.inf:
        raise ValueError(f"must be at most {largest} in magnitude, got {value}")
    rounded = torch.tensor([float(value)], dtype=dtype, device="cpu")
    return bytes(rounded.view(torch.uint8).tolist())
