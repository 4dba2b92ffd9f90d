"""Says so when a compile error comes from a part of Ascend C that the host model lacks."""

from __future__ import annotations

import re

_NAME = r"['‘](?:[\w:]*::)?(\w+)[^'’]*['’]"  # noqa: RUF001
# What g++ and clang say of a name that AscendC, or one of its classes, does not have.
_UNKNOWN = re.compile(
    rf"error: {_NAME} (?:is not a member of|in namespace) .AscendC"
    rf"|error: .(?:class|struct|const class|const struct) AscendC::.* has no member named {_NAME}"
    rf"|error: .AscendC::(\w+). has not been declared"
    rf"|error: no (?:member|template|type) named {_NAME} in (?:namespace )?.AscendC"
)
# After `using namespace AscendC` nothing tells the vendor's names from slips, but for their case.
_UNDECLARED = re.compile(
    r"error: (?:.([A-Z]\w+). (?:was not declared|does not name a type|has not been declared)"
    r"|there are no arguments to .([A-Z]\w+). that depend"
    r"|(?:use of undeclared identifier|unknown type name|no template named) .([A-Z]\w+))"
)
_UNMATCHED = re.compile(
    r"error: no matching function for call to .(?:[\w:]*::)?([A-Z]\w+)[<(].*AscendC::"
    r"|error: no matching function for call to '([A-Z]\w+)'\n(?:.*\n){2}.*/model/\w+\.h:.* note:"
)
_HEADER = re.compile(
    r"fatal error: .?((?:lib|adv_api|tiling|kernel_tiling|c_api|simt_api|tensor_api|basic_api)"
    r"/[\w/.]+\.h)"
)
_DTYPE = re.compile(r"error: .*?\b(DTYPE_\w+)")
_SCOPE = (
    "The host model has most of the basic API of an Atlas A2; docs/host-model-calls.md lists it. "
    "The high-level API needs the vendor's headers: get https://gitcode.com/cann/asc-devkit, and "
    "pass its folder in include_dirs."
)
NOT_CLANG = (
    "\nThis was g++. bisheng is a clang, and takes C++ that g++ refuses. clang++ is used where it "
    "is installed, unless CXX is set."
)


def explain(compiler_output: str) -> str:
    """Lines to add to the compiler's, or nothing."""
    found = [
        *(f"{name} is not in the host model." for name in _names(_HEADER, compiler_output)),
        *(f"{name} is not in the host model." for name in _names(_UNKNOWN, compiler_output)),
        *(
            f"If {name} is a name of Ascend C, it is not in the host model."
            for name in _names(_UNDECLARED, compiler_output)
        ),
        *(
            f"If Ascend C has this form of {name}, it is not in the host model."
            for name in _names(_UNMATCHED, compiler_output)
        ),
    ]
    types = _names(_DTYPE, compiler_output)
    found = [line for line in found if "DTYPE_" not in line]
    lines = [f"CANN defines {name} as an argument's type; give it in defines." for name in types]
    return "\n".join([*lines, *found, *[_SCOPE] * bool(found)])


def _names(pattern: re.Pattern[str], text: str) -> list[str]:
    return list(dict.fromkeys(match[match.lastindex or 0] for match in pattern.finditer(text)))
