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
    name: str, fields: Fields, use: Callable[[bytes, Tensors], Any], **defaults: Any
) -> Callable[..., Any]:
    """A function with an argument for each field, which returns `use(struct, its tensors)`.

    A pointer takes a tensor or None, and an array a sequence, after which it holds zeros. The
    function is generated, like a dataclass's __init__: Python then refuses a missing or unknown
    field by name, and a call runs no loop. Its `with_defaults(**defaults)` makes another, in which
    those fields may be left out.
    """
    names = sorted((field for field, _, _ in fields), key=defaults.__contains__)
    parameters = [
        f"{field}=_defaults[{field!r}]" if field in defaults else field for field in names
    ]
    tensors = [f"{'*' * bool(n)}{field}," for field, letters, n in fields if letters[0] == "P"]
    lines = [
        f"def {name}({', '.join(parameters)}):",
        *(_read_strides(*field) for field in fields),
        f"_struct = _pack({', '.join(_values(*field) for field in fields)})",
        f"return _use(_struct, ({''.join(tensors)}))",
    ]
    layout = "".join(f"{8 * len(letters) * n}s" if n else letters for _, letters, n in fields)
    scope: dict[str, Any] = {"_use": use, "_pack": struct.Struct(layout).pack, "_array": _array}
    exec("\n    ".join(lines), scope := scope | {"_no_address": _no_address, "_defaults": defaults})
    scope[name].with_defaults = functools.partial(by_name, name, fields, use)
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
