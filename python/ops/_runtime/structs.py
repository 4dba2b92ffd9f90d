"""Fills the structs of csrc/api by name, from a library's own description of them."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

# (name, letters of the struct module, length). The letters stand for a number, a pointer, or a
# pointer and strides. The length is that of an array of these, or 0.
Fields = Sequence[tuple[str, str, int]]
Tensors = tuple[Tensor | None, ...]


def by_name(
    name: str, fields: Fields, use: Callable[[bytes, Tensors], Any], /, *order: str, **rest: Any
) -> Callable[..., Any]:
    """A function with an argument for each field, which returns `use(struct, its tensors)`.

    A pointer takes a tensor or None, and an array a sequence, after which it holds zeros. The
    function is generated, like a dataclass's __init__: Python then refuses a missing or unknown
    field by name, and a call runs no loop.

    Its `taking(*order, **rest)` makes a quicker one. The arguments are those that `order` names, or
    else all but `rest`. Each other field is fixed at the number, None or () that `rest` has for it.
    """
    names = [field for field, _, _ in fields]
    order = order or tuple(field for field in names if field not in rest)
    if unknown := {*order} - {*names}:
        raise TypeError(f"{name}: unknown fields {sorted(unknown)}")
    if missing := {*names} - {*order, *rest}:
        raise TypeError(f"{name}: missing fields {sorted(missing)}")
    layout, values = "", []
    for field, letters, length in fields:
        if field in order or rest[field]:
            layout += f"{8 * len(letters) * length}s" if length else letters
            values.append(_values(field, letters, length) if field in order else repr(rest[field]))
        else:
            layout += f"{8 * len(letters) * (length or 1)}x"
    taken = [field for field in fields if field[0] in order]
    tensors = [f"{'*' * bool(n)}{field}," for field, letters, n in taken if letters[0] == "P"]
    lines = [
        f"def {name}({', '.join(order)}):",
        *(_read_strides(*field) for field in taken),
        f"return _use(_pack({', '.join(values)}), ({''.join(tensors)}))",
    ]
    scope: dict[str, Any] = {"_use": use, "_pack": struct.Struct(layout).pack, "_array": _array}
    exec("\n    ".join(lines), scope := scope | {"_no_address": _no_address})
    scope[name].taking = functools.partial(by_name, name, fields, use)
    return scope[name]


def _stride_names(field: str, letters: str) -> str:
    return "".join(f"_{field}_{axis}, " for axis in range(len(letters) - 1))


def _read_strides(field: str, letters: str, length: int) -> str:
    if length or len(letters) == 1:
        return ""
    zeros = (0,) * (len(letters) - 1)
    return f"{_stride_names(field, letters)} = {zeros} if {field} is None else {field}.stride()"


def _values(field: str, letters: str, length: int) -> str:
    if length:
        return f"_array({field!r}, {letters!r}, {length}, {field}) if {field} else b''"
    if letters[0] != "P":
        return field
    address = f"0 if {field} is None else {field}.data_ptr() or _no_address({field!r}, {field})"
    return f"{address}, {_stride_names(field, letters)}".removesuffix(", ")


def _array(field: str, letters: str, length: int, elements: Sequence[Any]) -> bytes:
    if len(elements) > length:
        raise ValueError(f"{field} holds at most {length} elements, got {len(elements)}")
    if letters[0] != "P":
        return struct.pack(letters * len(elements), *elements)
    pack = _packer(field, letters)
    return b"".join([pack(tensor) for tensor in elements])


@functools.cache
def _packer(field: str, letters: str) -> Callable[..., bytes]:
    return by_name("element", [(field, letters, 0)], lambda data, _: data)


def _no_address(field: str, tensor: Tensor) -> int:
    if tensor.numel():
        raise RuntimeError(f"{field} has {tensor.numel()} elements but no storage; was it freed?")
    return 0
