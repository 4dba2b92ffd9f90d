"""Turns preprocessed Ascend C into C++ for the host model. It needs only the standard library.

A kernel's body moves into a local struct, and is handed to the model with its arguments. A launch
becomes an ordinary call while a Configuration is alive, so C++ itself picks the overload and
converts the arguments. No line moves, so the compiler's messages point into the user's files.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

_SIM = "::ascend_ops::sim::"
_LITERAL = r"""
    (?P<directive> ^[ \t]*\#.* )
    | (?:u8|[uUL])? R" (?P<fence>[^(\s]*) \( (?s:.*?) \) (?P=fence) "
    | " (?:\\.|[^"\\\n])* " | ' (?:\\.|[^'\\\n])* '
    | \b \d (?:'?[\w.])*
"""
_FLAGS = re.VERBOSE | re.MULTILINE
_TOKEN = re.compile(_LITERAL + r"| \w+ | <<< | >>>(?=\s*[(\#]) | :: | -> | \.\.\. | \S", _FLAGS)
_UB_POINTER = r"[\w\s:<>]* \b__ubuf__\b [\w\s:<>]* \*"
# The expressions that mean something else on a core than in the host's C++.
_DIALECT = re.compile(
    _LITERAL
    + rf"""
    | (?P<core_test> \bif\b ) (?= \s* \( ::ascend_ops::sim::kCoreType\b )
    | (?P<space> \[ \s* (?:host \s* , \s*)? aicore \s* \] | \b__ubuf__\b )
    | (?P<semicolon> \bascend_ops_semicolon\b ) (?= \s* (?P<ended> [;,)] )? )
    | \breinterpret_cast \s* (?P<named_cast> < {_UB_POINTER} \s* > )
    | (?P<cast> \( {_UB_POINTER} \s* \) ) (?= \s* (?!const\b) [\w(&*] )
    | \boperator \s* % | (?P<remainder> %=? ) (?! =? \s* [1-9] )
    """,
    _FLAGS,
)
_FIRST = re.compile(r"__(?:global|vector|cube|mix)__|<<<")
_LINE_MARKER = re.compile(r'^# \d+ "(.*)"(.*)', re.MULTILINE)
_PAIRS = {"(": ")", "[": "]", "{": "}"}
_WITH_PARENTHESES = {"__attribute__", "__mix__"}
_BEFORE_A_STATEMENT = {"return", "else", "do"}
_QUALIFIERS = {"const", "volatile", "struct", "class", "enum", "typename", "__ubuf__"}
_ENDS_A_TYPE = {"bool", "char", "short", "int", "long", "unsigned", "signed", "float", "double"}
_ENDS_A_TYPE |= {"const", "volatile", "__restrict", "__restrict__"}


class Kind(NamedTuple):
    """The cores of a block, as sim::KernelType has them."""

    cubes: int
    vectors: int
    synchronised: bool

    def __str__(self) -> str:
        return f"{{{self.cubes}, {self.vectors}, {str(self.synchronised).lower()}}}"


VECTOR, CUBE, MIXED = Kind(0, 1, False), Kind(1, 0, False), Kind(1, 2, True)
_MARKERS = {"__vector__": VECTOR, "__cube__": CUBE}
_ATTRIBUTES = {"((aiv))": VECTOR, "((aic))": CUBE}  # The older spelling.
_RATIOS = {f"({c},{v})": Kind(c, v, True) for c, v in ((0, 1), (1, 0), (1, 1), (1, 2))}
_TASK_TYPES = {
    "KERNEL_TYPE_AIV_ONLY": VECTOR,
    "KERNEL_TYPE_AIC_ONLY": CUBE,
    "KERNEL_TYPE_MIX_AIV_1_0": _RATIOS["(0,1)"],
    "KERNEL_TYPE_MIX_AIC_1_0": _RATIOS["(1,0)"],
    "KERNEL_TYPE_MIX_AIC_1_1": _RATIOS["(1,1)"],
    "KERNEL_TYPE_MIX_AIC_1_2": MIXED,
}


def translate(source: str, only: Collection[str] | None = None, tiling_key: int = 0) -> str:
    """`source` was preprocessed with the model's headers and -DASCEND_SIM_TRANSLATED.

    Kernels that are not among `only` lose their bodies.
    """
    return _in_host_dialect(_Translation(source, only, tiling_key).text())


def kernels(source: str, tiling_key: int = 0) -> list[tuple[str, Kind | None]]:
    """The __global__ functions that `source` defines, with the kinds that they are marked as."""
    return _Translation(source, None, tiling_key).kernels


def integer(text: str) -> int | None:
    """The value of a decimal or hexadecimal literal, which may stand in parentheses."""
    found = re.fullmatch(r"[\s(]*(0|[1-9]\d*|0[xX][\da-fA-F]+)[uUlL]*[\s)]*", text.replace("'", ""))
    return int(found[1], 0) if found else None


def files(source: str) -> Iterator[tuple[str, bool, str]]:
    """Each stretch of `source` with its file, and whether that is a system header."""
    starts = list(_LINE_MARKER.finditer(source))
    yield "", True, source[: starts[0].start() if starts else None]
    for marker, following in zip(starts, [*starts[1:], None], strict=False):
        yield marker[1], "3" in marker[2], source[marker.start() : following and following.start()]


def _in_host_dialect(source: str) -> str:
    """model/compiler.h has the other half."""
    compiler = re.search(r'^# \d+ "(.*/)model/compiler\.h"', source, re.MULTILINE)
    if not compiler:
        return source
    is_users = "kCoreType" in source  # The package's own kernels keep the trap of a zero divisor.

    def rewritten(text: str, guards_remainders: bool) -> str:
        def replace(found: re.Match[str]) -> str:
            if found["core_test"]:
                return "if constexpr"
            if found["semicolon"]:
                return "" if found["ended"] else ";"
            if found["space"]:
                return re.sub(r"\S", " ", found[0])
            if found["named_cast"]:
                return f" {_SIM}UbCast{found['named_cast']}".replace("__ubuf__", "")
            if found["cast"]:
                return f"{found[0]}({_SIM}UbAddress)".replace("__ubuf__", "")
            if found["remainder"] and guards_remainders:
                return f"{found[0]} {_SIM}Modulo() {found[0]}"
            return found[0]

        return _DIALECT.sub(replace, text)

    parts = []
    for file, is_system, text in files(source):
        guards = is_users and not is_system and not file.startswith(compiler[1])
        marked = any(word in text for word in ("__ubuf__", "kCoreType", "aicore", "_semicolon"))
        parts.append(rewritten(text, guards) if marked or (guards and "%" in text) else text)
    # g++ puts a line marker between an `if` in a system header and one of the model's macros.
    return re.sub(
        r"\bif(?=\s*(?:\n#.*)+\s*\(::ascend_ops::sim::kCoreType\b)", "if constexpr", "".join(parts)
    )


class _Translation:
    def __init__(self, source: str, only: Collection[str] | None, tiling_key: int) -> None:
        first = _FIRST.search(source)
        start = source.rfind("\n", 0, first.start()) + 1 if first else len(source)
        self._source, self._only, self._tiling_key = source, only, tiling_key
        # On the virtual card one build serves both kinds of core.
        self._per_core = "kCoreType" in source
        self._tokens = [m for m in _TOKEN.finditer(source, start) if not m["directive"]]
        self._words = [*(token[0] for token in self._tokens), ""]  # Also at index -1.
        self._changed: dict[int, str] = {}
        self.kernels: list[tuple[str, Kind | None]] = []
        declared: dict[str, Kind | None] = {}  # By the kernel's name.
        for at, word in enumerate(self._words):
            if word == "__global__":
                self._kernel(at, declared)
            elif word == "<<<" and self._words[at - 1] != "operator":
                self._launch(at)
            elif word in _MARKERS or word == "__mix__":
                kind, last = self._marker(at)
                self._blank(at, last)
                if kind is None:
                    self._changed[at] = "__mix__takes_only_0_1_or_1_0_or_1_1_or_1_2"
            elif not self._per_core and self._words[at : at + 3] == [
                "constexpr",
                "(",
                "g_coreType",
            ]:
                self._blank(at, at)

    def text(self) -> str:
        parts, end = [], 0
        for at, text in sorted(self._changed.items()):
            parts += [self._source[end : self._tokens[at].start()], text]
            end = self._tokens[at].end()
        return "".join([*parts, self._source[end:]])

    def _blank(self, first: int, last: int) -> None:
        for at in range(first, last + 1):
            self._changed[at] = " " * len(self._words[at])

    def _outside_brackets(self, at: int) -> Iterator[int]:
        """The tokens from `at` on that no later bracket encloses, up to a bracket opened before."""
        depth = 0
        for index in range(at, len(self._tokens)):
            depth -= self._words[index] in _PAIRS.values()
            if depth <= 0:
                yield index
            if depth < 0:
                return
            depth += self._words[index] in _PAIRS

    def _find(self, at: int, *words: str) -> int | None:
        return next((i for i in self._outside_brackets(at) if self._words[i] in words), None)

    def _spelling(self, first: int, end: int) -> str:
        """The tokens from `first` up to `end`, on one line."""
        return "".join(
            self._words[i] + " " * (self._tokens[i].end() != self._tokens[i + 1].start())
            for i in range(first, end)
        )

    def _marker(self, at: int) -> tuple[Kind | None, int]:
        """The kind that a marker names, and the marker's last token."""
        if self._words[at] in _MARKERS:
            return _MARKERS[self._words[at]], at
        last = self._find(at + 1, ")") or at
        return _RATIOS.get("".join(self._words[at + 1 : last + 1])), last

    def _kernel(self, at: int, declared: dict[str, Kind | None]) -> None:
        self._blank(at, at)
        words, first = self._words, at
        while words[first - 1] not in ("", ";", "{", "}"):
            first -= 1
        body, opening = self._find(at, ";", "{"), self._parameter_list(at)
        if body is None or opening is None:
            return  # The compiler will say what is wrong.
        specialised = words[opening - 1] in (">", ">>>")
        name = words[(self._opening(opening - 1) if specialised else opening) - 1]
        for index in range(first, body):
            if words[index] in _MARKERS or words[index] == "__mix__":
                declared[name] = self._marker(index)[0]
            elif kind := _ATTRIBUTES.get("".join(words[index : index + 5])):
                declared[name] = kind
        end = self._find(body, "}")
        if words[body] == ";" or end is None:
            return
        kind = declared.pop(name, None) or self._stated_kind(body, end)
        self.kernels.append((name, kind))
        parameters, arguments = self._parameters(opening)
        self._changed[body] = (
            f"{{ const auto ascend_ops_site = {_SIM}Here(); "
            f"struct ascend_ops_body {{ static void ascend_ops_run({parameters}) {{"
        )
        if self._only is not None and name not in self._only:
            self._blank(body + 1, end - 1)
        deduced = f"{_SIM}ascend_sim_deduced_type" if self._per_core else VECTOR
        self._changed[end] = (
            f"}} }}; {_SIM}StartKernel<ascend_ops_body>({{__func__, ascend_ops_site}}, "
            f"{kind or deduced}, {_SIM}kStrict{arguments}); }}"
        )

    def _parameter_list(self, at: int) -> int | None:
        openings = (i for i in self._outside_brackets(at) if self._words[i] == "(")
        return next((i for i in openings if self._words[i - 1] not in _WITH_PARENTHESES), None)

    def _parameters(self, opening: int) -> tuple[str, str]:
        """Their declarations without defaults, and their names, each after a comma.

        One that has no name is given one.
        """
        words, declarations, names = self._words, [], ""
        first, default, angles, close = opening + 1, None, 0, self._find(opening, ")")
        for at in self._outside_brackets(first):
            word, closing = words[at], at == close
            if default is None:
                angles += {"<": 1, ">": -1, ">>>": -3}.get(word, 0)
                default = at if word == "=" else None
            if not (closing or (word == "," and not angles)):
                continue
            end = default or at
            if words[first:end] not in ([], ["void"]):
                declaration, name = self._named(first, end)
                declarations.append(declaration)
                names += f", {name}" + "..." * ("..." in words[first:end])
            first, default = at + 1, None
        return ", ".join(declarations), names

    def _named(self, first: int, end: int) -> tuple[str, str]:
        words, last = self._words, end - 1
        while words[last] == "]" or (words[last] == ")" and "__attribute__" in words[first:last]):
            last = self._opening(last) - 1 - (words[last] == ")")
        typed = set(words[first:last]) - _QUALIFIERS and words[last - 1] != "::"
        if typed and words[last].isidentifier() and words[last] not in _ENDS_A_TYPE:
            return self._spelling(first, end), words[last]
        name = f"ascend_ops_{first}"
        self._changed[last] = f"{words[last]} {name}"
        return f"{self._spelling(first, last + 1)} {name}{self._spelling(last + 1, end)}", name

    def _stated_kind(self, first: int, last: int) -> Kind | None:
        """What KERNEL_TASK_TYPE says for the tiling key between these tokens, or the default."""
        default = None
        for at in range(first, last):
            if self._words[at] != "DeclareKernelType":
                continue
            kind, *key = self._words[at + 2 : self._find(at + 1, ")")]
            if not key:
                default = default or _TASK_TYPES.get(kind)
            elif integer("".join(key[1:])) == self._tiling_key:
                return _TASK_TYPES.get(kind)
        return default

    def _launch(self, at: int) -> None:
        close = self._find(at, ">>>", ";")
        if close is None or self._words[close] != ">>>":
            return
        last = self._find(close + 1, ")")
        if last is None:
            return
        first = self._start_of_callee(at)
        configuration = f"{_SIM}Configuration({_SIM}Here(), {self._spelling(at + 1, close)})"
        self._changed[first] = f"({configuration}, {self._words[first]}"
        self._changed[last] = "))"
        self._blank(at, close)

    def _start_of_callee(self, launch: int) -> int:
        """Goes back over a name such as `space::kernel<T, (a > b)>`, `table[i]` or `(*kernel)`."""
        words, at = self._words, launch - 1
        while at > 0:
            if words[at] in (">", ">>>", "]"):
                at = self._opening(at) - 1
                continue
            if words[at] == ")":
                return self._opening(at)
            at -= words[at - 1] == "template"
            if words[at - 1] not in ("::", ".", "->"):
                break
            outer = words[at - 2]
            if outer in _BEFORE_A_STATEMENT or not (outer.isidentifier() or outer in (">", "]")):
                return at - 1
            at -= 2
        return max(at, 0)

    def _opening(self, close: int) -> int:
        angles = brackets = 0
        for at in range(close, -1, -1):
            word = self._words[at]
            brackets += (word in _PAIRS.values()) - (word in _PAIRS)
            if not brackets:
                angles += {">": 1, ">>>": 3, "<": -1}.get(word, 0)
                if not angles:
                    return at
        return 0
