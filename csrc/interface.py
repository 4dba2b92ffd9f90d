"""Reads the C interface in csrc/api, so that each library can describe it to Python.

The description is compiled into the library together with assertions of every offset and type. So
a header that this reader misunderstands fails the build.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path

API = Path(__file__).resolve().parent / "api"

_STRUCT = re.compile(r"typedef struct \{(.*?)\} (\w+);", re.S)
_ENUM = re.compile(r"enum\s*\w*\s*\{(.*?)\}", re.S)
_ENTRY = re.compile(r"^ASCEND_OPS_ENTRY\((\w+), (\w+)\);", re.M)
_LETTERS = {"int64_t": "q", "double": "d"}  # Of Python's struct module, in which a pointer is P.

Members = list[tuple[str, str, int]]  # (type, name, length if it is an array and else 0)


def source() -> str:
    """The C++ file that defines ascend_ops_interface."""
    headers = sorted(API.glob("*.h"))
    text = re.sub(r"//.*", "", "".join(header.read_text() for header in headers))
    constants = {
        name: int(base) << int(shift or 0)
        for body in _ENUM.findall(text)
        for name, base, shift in re.findall(r"(\w+) = (-?\d+)(?: << (\d+))?", body)
    }
    structs = {name: _members(body, constants) for body, name in _STRUCT.findall(text)}
    description = {
        "structs": {name: list(_fields(structs, name)) for name in structs},
        "entries": dict(_ENTRY.findall(text)),
        "constants": constants,
    }
    lines = [
        "#include <cstddef>",
        "#include <type_traits>",
        *(f'#include "api/{header.name}"' for header in headers),
        *(f"static_assert({claim});" for name in structs for claim in _claims(structs, name)),
        *(f"static_assert({name} == {value});" for name, value in constants.items()),
        f'const char* ascend_ops_interface(void) {{ return R"({json.dumps(description)})"; }}',
    ]
    return "\n".join(lines) + "\n"


def _members(body: str, constants: dict[str, int]) -> Members:
    found = re.findall(r"\s*([^;]+?) (\w+)(?:\[(\w+)\])?;", body)
    return [(kind, name, constants.get(length, 0)) for kind, name, length in found]


def _fields(structs: dict[str, Members], struct: str) -> Iterator[tuple[str, str, int]]:
    """(name, letters, length) for each value that Python supplies.

    A struct of `data` and strides takes one tensor. Any other struct gives its fields to the outer.
    """
    for kind, name, length in structs[struct]:
        if kind not in structs:
            yield name, "P" if kind.endswith("*") else _LETTERS.get(kind, "?"), length
        elif all(field == "data" or field.endswith("_stride") for _, field, _ in structs[kind]):
            yield name, "".join(letters for _, letters, _ in _fields(structs, kind)), length
        else:
            yield from _fields(structs, kind)


def _claims(structs: dict[str, Members], struct: str) -> Iterator[str]:
    """That the members have types that Python can fill, with nothing between or after them."""
    offset = "0"
    for element, name, length in structs[struct]:
        known = element in _LETTERS or element in structs or element.endswith("*")
        kind = f"{element}[{length}]" if length else element
        yield f"std::is_same_v<decltype({struct}::{name}), {kind}> && {str(known).lower()}"
        yield f"offsetof({struct}, {name}) == {offset}"
        offset = f"offsetof({struct}, {name}) + sizeof({kind})"
    yield f"sizeof({struct}) == {offset}"
