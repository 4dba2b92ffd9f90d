"""Fills the structs of csrc/api by name, from a library's own description of them."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

# (name, letters of the struct module): a number, a pointer, or a pointer and strides.
Fields = Sequence[tuple[str, str]]
Tensors = tuple[Tensor | None, ...]


def by_name(name: str, fields: Fields, use: Callable[[bytes, Tensors], Any]) -> Callable[..., Any]:
    """A function with a keyword for each field, which returns `use(struct, its tensors)`.

    A pointer takes a tensor or None. The function is generated, like a dataclass's __init__: Python
    then refuses a missing or unknown field by name, and a call runs no loop.
    """
    source = (
        f"def {name}(*, {', '.join(field for field, _ in fields)}):\n"
        f"    return _use(_pack({', '.join(_values(*field) for field in fields)}), "
        f"({''.join(f'{field},' for field, letters in fields if letters[0] == 'P')}))"
    )
    pack = struct.Struct("".join(letters for _, letters in fields)).pack
    scope: dict[str, Any] = {"_use": use, "_pack": pack, "_no_address": _no_address}
    exec(source, scope)
    return scope[name]


def _values(field: str, letters: str) -> str:
    if letters[0] != "P":
        return field
    address = f"({field}.data_ptr() or _no_address({field!r}, {field}))"
    if letters == "P":
        return f"0 if {field} is None else {address}"
    return f"*({(0,) * len(letters)} if {field} is None else ({address}, *{field}.stride()))"


def _no_address(field: str, tensor: Tensor) -> int:
    if tensor.numel():
        raise RuntimeError(f"{field} has {tensor.numel()} elements but no storage; was it freed?")
    return 0
