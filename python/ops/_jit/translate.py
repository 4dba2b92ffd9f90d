"""Turns preprocessed Ascend C into C++ for the host model. It needs only the standard library.

A kernel's body becomes a lambda that holds its arguments, and is handed to the model. A launch
becomes an ordinary call while a Configuration is alive, so C++ itself picks the overload and
converts the arguments. No line moves, so the compiler's messages point into the user's files.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

_SIM = "::ascend_ops::sim::"
_TOKEN = re.compile(
    r"""
    (?P<directive> ^[ \t]*\#.* )
    | (?:u8|[uUL])? R" (?P<fence>[^(\s]*) \( (?s:.*?) \) (?P=fence) "
    | " (?:\\.|[^"\\\n])* " | ' (?:\\.|[^'\\\n])* '
    | \d (?:'?[\w.])*
    | \w+ | <<< | >>>(?=\s*[(\#]) | :: | -> | \S
    """,
    re.VERBOSE | re.MULTILINE,
)
_FIRST = re.compile(r"__(?:global|vector|cube|mix)__|<<<")
_LINE_MARKER = re.compile(r'^# \d+ "(.*)"', re.MULTILINE)
_TYPES = {"__vector__": "{0, 1, false}", "__cube__": "{1, 0, false}"}
_RATIOS = {"(0,1)", "(1,0)", "(1,1)", "(1,2)"}
_PAIRS = {"(": ")", "[": "]", "{": "}"}
_WITH_PARENTHESES = {"__attribute__", "__mix__"}
_BEFORE_A_STATEMENT = {"return", "else", "do"}


def translate(source: str) -> str:
    """`source` was preprocessed with the model's headers and -DASCEND_SIM_TRANSLATED."""
    return _Translation(source).text()


def kernel_names(source: str) -> list[str]:
    """The __global__ functions that `source` defines, without their namespaces."""
    return list(dict.fromkeys(_Translation(source).kernels))


class _Translation:
    def __init__(self, source: str) -> None:
        first = _FIRST.search(source)
        start = source.rfind("\n", 0, first.start()) + 1 if first else len(source)
        self._source = source
        self._tokens = [m for m in _TOKEN.finditer(source, start) if not m["directive"]]
        self._words = [*(token[0] for token in self._tokens), ""]  # Also at index -1.
        self._changed: dict[int, str] = {}
        self.kernels: list[str] = []
        declared: dict[str, str] = {}  # Types, by the kernel's name.
        for at, word in enumerate(self._words):
            if word == "__global__":
                self._kernel(at, declared)
            elif word == "<<<" and self._words[at - 1] != "operator":
                self._launch(at)
            elif word in _TYPES or word == "__mix__":
                self._blank(at, self._marker(at)[1])
            elif word == "g_coreType" and self._words[at - 3 : at] == ["if", "constexpr", "("]:
                self._blank(at - 2, at - 2)  # Here one build serves both kinds of core.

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

    def _marker(self, at: int) -> tuple[str, int]:
        """The KernelType that a marker names, and the marker's last token."""
        if self._words[at] in _TYPES:
            return _TYPES[self._words[at]], at
        last = self._find(at + 1, ")") or at
        ratio = "".join(self._words[at + 1 : last + 1])
        if ratio not in _RATIOS:
            return "__mix__takes_only_0_1_or_1_0_or_1_1_or_1_2", last
        return f"{{{ratio[1:-1]}, true}}", last

    def _kernel(self, at: int, declared: dict[str, str]) -> None:
        self._blank(at, at)
        words, first = self._words, at
        while words[first - 1] not in ("", ";", "{", "}"):
            first -= 1
        body = self._find(at, ";", "{")
        if body is None:
            return  # The compiler will say what is wrong.
        name = self._name_declared(at)
        for index in range(first, body):
            if words[index] in _TYPES or words[index] == "__mix__":
                declared[name] = self._marker(index)[0]
        end = self._find(body, "}")
        if words[body] == ";" or end is None:
            return
        kind = declared.pop(name, None) or self._stated_type(body, end) or self._deduced_type()
        self.kernels.append(name)
        self._changed[body] = (
            f"{{ {_SIM}Configuration::Start({{__func__, {_SIM}Here()}}, {kind}, {_SIM}kStrict, "
            f"{_SIM}Closure([=]() mutable -> void {{"
        )
        self._changed[end] = "})); }"

    def _name_declared(self, at: int) -> str:
        for index in self._outside_brackets(at):
            if self._words[index] == "(" and self._words[index - 1] not in _WITH_PARENTHESES:
                specialised = self._words[index - 1] in (">", ">>>")
                return self._words[(self._opening(index - 1) if specialised else index) - 1]
        return ""

    def _stated_type(self, first: int, last: int) -> str | None:
        """What KERNEL_TASK_TYPE_DEFAULT says between these tokens."""
        for at in range(first, last):
            if self._words[at] == "DeclareKernelType":
                return " ".join(self._words[at + 2 : self._find(at + 1, ")")])
        return None

    def _deduced_type(self) -> str:
        """bisheng deduces the type of a file's only kernel from its code. This goes by words."""
        _, *parts = _LINE_MARKER.split(self._source)
        files = parts[::2]
        model = next((f for f in files if f.endswith("/kernel_operator.h")), "?/").rpartition("/")[
            0
        ]
        own = "".join(
            t for f, t in zip(files, parts[1::2], strict=True) if not f.startswith(model + "/")
        )
        if self._words.count("__global__") > 1 or not re.search(r"\bMmad\w*\s*[(<]", own):
            return _TYPES["__vector__"]
        return "{1, 2, true}" if re.search(r"\bVEC(IN|OUT|CALC)\b", own) else _TYPES["__cube__"]

    def _launch(self, at: int) -> None:
        close = self._find(at, ">>>", ";")
        if close is None or self._words[close] != ">>>":
            return
        last = self._find(close + 1, ")")
        if last is None:
            return
        first = self._start_of_callee(at)
        parts = (
            self._words[i] + " " * (self._tokens[i].end() != self._tokens[i + 1].start())
            for i in range(at + 1, close)
        )
        configuration = f"{_SIM}Configuration({_SIM}Here(), {''.join(parts)})"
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
