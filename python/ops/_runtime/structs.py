"""Fills the structs of csrc/api by name, from a library's own description of them."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

from torch import Tensor

# (name, letters of the struct module, length). The letters stand for a number, a pointer, or a
# pointer and strides. The length is that of an array of these, or 0.
Fields = Sequence[tuple[str, str, int]]
Tensors = tuple[Tensor | None, ...]


def by_name(name: str, fields: Fields, use: Callable[[bytes, Tensors], Any]) -> Callable[..., Any]:
    """A function with a keyword for each field, which returns `use(struct, its tensors)`.

    A pointer takes a tensor or None, and an array a sequence, after which it holds zeros. The
    function is generated, like a dataclass's __init__: Python then refuses a missing or unknown
    field by name, and a call runs no loop.
    """
    tensors = [f"{'*' * bool(n)}{field}," for field, letters, n in fields if letters[0] == "P"]
    source = (
        f"def {name}(*, {', '.join(field for field, _, _ in fields)}):\n"
        f"    return _use(_pack({', '.join(_values(*field) for field in fields)}), "
        f"({''.join(tensors)}))"
    )
    layout = "".join(f"{8 * len(letters) * n}s" if n else letters for _, letters, n in fields)
    scope: dict[str, Any] = {"_use": use, "_pack": struct.Struct(layout).pack}
    exec(source, scope := scope | {"_no_address": _no_address, "_array": _array})
    return scope[name]


def with_defaults(function: Any, defaults: Mapping[str, Any]) -> Callable[..., Any]:
    """A copy of a `by_name` function, in which these fields may be left out. That is quicker."""
    copy = FunctionType(function.__code__, function.__globals__)
    copy.__kwdefaults__ = dict(defaults)
    return copy


def _values(field: str, letters: str, length: int) -> str:
    if length:
        return f"_array({field!r}, {letters!r}, {length}, {field}) if {field} else b''"
    if letters[0] != "P":
        return field
    address = f"({field}.data_ptr() or _no_address({field!r}, {field}))"
    if letters == "P":
        return f"0 if {field} is None else {address}"
    return f"*({(0,) * len(letters)} if {field} is None else ({address}, *{field}.stride()))"


def _array(field: str, letters: str, length: int, elements: Sequence[Any]) -> bytes:
    if len(elements) > length:
        raise ValueError(f"{field} holds at most {length} elements, got {len(elements)}")
    if letters[0] != "P":
        return struct.pack(letters * len(elements), *elements)
    pack = _packer(field, letters)
    return b"".join([pack(**{field: tensor}) for tensor in elements])


@functools.cache
def _packer(field: str, letters: str) -> Callable[..., bytes]:
    return by_name("element", [(field, letters, 0)], lambda data, _: data)


def _no_address(field: str, tensor: Tensor) -> int:
    if tensor.numel():
        raise RuntimeError(f"{field} has {tensor.numel()} elements but no storage; was it freed?")
    return 0
