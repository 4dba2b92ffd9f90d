"""Packs a dict as the tiling struct that a kernel reads, which model/framework.h describes."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy

from . import parameters

_Visitor = ctypes.CFUNCTYPE(None, ctypes.c_char_p, *[ctypes.c_int64] * 4)


class _Entry(ctypes.Structure):
    """sim::Tiling."""

    _fields_ = (
        ("describe", ctypes.CFUNCTYPE(None, _Visitor)),
        ("bytes", ctypes.c_int64),
        ("next", ctypes.c_void_p),
        ("was_read", ctypes.c_int64),
    )


class _Field(NamedTuple):
    offset: int
    element: parameters.Parameter
    length: int  # 0 unless it is an array.
    fields: dict[str, _Field]  # Of a struct.


class Tilings:
    """The structs that one library's kernels may read."""

    def __init__(self, address: int | None) -> None:
        self._entries: list[tuple[_Field, _Entry]] = []
        while address:
            entry = _Entry.from_address(address)
            self._entries.append((_described(entry), entry))
            address = entry.next

    def __bool__(self) -> bool:
        return bool(self._entries)

    def pack(self, values: Mapping[str, Any]) -> bytearray:
        """Its errors continue a sentence about the argument."""
        if not self._entries:
            raise TypeError("must be a tensor or None: only GET_TILING_DATA's can be a dict")
        struct = self._closest(values)
        data = bytearray(struct.element.size)
        _write(data, 0, struct, values, "")
        return data

    def check_read(self, name: str, values: Mapping[str, Any]) -> None:
        """Which struct a tiling key leads to shows only when the kernel runs."""
        read = [struct for struct, entry in self._entries if entry.was_read]
        if read and self._closest(values) not in read:
            raise ValueError(
                f"{name} read another tiling struct than it was given, so its results are wrong; "
                f"with this tiling_key the fields are {', '.join(read[0].fields)}"
            )

    def _closest(self, values: Mapping[str, Any]) -> _Field:
        def distance(pair: tuple[_Field, _Entry]) -> tuple[int, int]:
            return len(pair[0].fields.keys() ^ values.keys()), -pair[1].was_read

        return min(self._entries, key=distance)[0]


def _described(entry: _Entry) -> _Field:
    whole = _Field(0, parameters.Parameter(False, "s", entry.bytes), 0, {})
    open_structs = [whole]

    def visit(name: bytes | None, offset: int, kind: int, size: int, length: int) -> None:
        if name is None:
            open_structs.pop()
            return
        field = _Field(offset, parameters.Parameter(False, chr(kind), size), length, {})
        open_structs[-1].fields[name.decode()] = field
        if field.element.kind == "s":
            open_structs.append(field)

    entry.describe(_Visitor(visit))
    return whole


def _write(data: bytearray, base: int, field: _Field, value: Any, path: str) -> None:
    at, size = base + field.offset, field.element.bytes
    if field.length:
        items = _flattened(value, path)
        if len(items) > field.length:
            raise ValueError(f"has {len(items)} elements in {path}, which holds {field.length}")
        element = field._replace(offset=0, length=0)
        for index, item in enumerate(items):
            _write(data, at + index * size, element, item, f"{path}[{index}]")
    elif field.element.kind == "s" and isinstance(value, Mapping):
        prefix = path and f"{path}."
        faults = [
            f"{fault} {', '.join(f'{prefix}{name}' for name in names)}"
            for fault, names in (
                ("lacks the fields", [name for name in field.fields if name not in value]),
                ("has the unknown fields", [name for name in value if name not in field.fields]),
            )
            if names
        ]
        if faults:
            raise ValueError(" and ".join(faults))
        for name, inner in field.fields.items():
            _write(data, at, inner, value[name], prefix + name)
    else:
        try:
            data[at : at + size] = parameters.encode(field.element, value)
        except (TypeError, ValueError) as error:
            raise type(error)(f"has the field {path} ({field.element}), which {error}") from None


def _flattened(value: Any, path: str) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, Sequence) or isinstance(value, str):
        raise TypeError(f"has the array {path}, which must be a list, got {type(value).__name__}")
    nested = (isinstance(item, list | tuple | numpy.ndarray) for item in value)
    return [
        leaf
        for item, is_row in zip(value, nested, strict=True)
        for leaf in (_flattened(item, path) if is_row else [item])
    ]
