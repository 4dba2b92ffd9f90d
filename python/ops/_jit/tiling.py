"""The C++ side of an operator's tiling: its structs, which of them a kernel reads, and its fields.

A host header cannot be compiled without CANN, so the structs and the constants that size their
arrays are read from its text, as CANN's own build does.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from . import translate
from .source import CompileError, Source, read

_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">\n]+)', re.MULTILINE)
_STRUCT = re.compile(r"BEGIN_TILING_DATA_DEF\s*\(\s*(\w+)\s*\)(.*?)END_TILING_DATA_DEF", re.DOTALL)
_FIELD = re.compile(r"TILING_DATA_FIELD_DEF(_ARR|_STRUCT|)\s*\(((?:[^()]|\([^()]*\))*)\)")
_CLASS = re.compile(r"REGISTER_TILING_DATA_CLASS\s*\(\s*(\w+)\s*,\s*([\w:]+)\s*\)")
_CONSTANT = re.compile(
    r"\bconst(?:expr)?\s[\w\s:]*?(\w+)\s*=\s*([^;{}]+);|^\s*#\s*define\s+(\w+)[ \t]+(.+)",
    re.MULTILINE,
)
_REGISTERED = re.compile(r'::RegisterTiling<(.*?)>\(\s*"(.*?)"\s*\)')
_READ = re.compile(r"::(?:Read|Register)Tiling<([^\n]*?)>\(")
_PLACEHOLDER = re.compile(r"\bascend_ops_tiling\b")
_DEFINITION = (
    r"\b(?:struct|class)\s+(?:(?:alignas|__attribute__)\s*\([^{;]*\)\s*)?(\w+)[^;{}()]*\{"
    r"|\busing\s+(\w+)\s*=|\btypedef\b(?=(?:[^;{}]|\{(?:[^{}]|\{[^{}]*\})*\})*?\b(\w+)\s*;)"
)
_KEYWORDS = {"true", "false", "nullptr", "int", "float", "double", "bool", "char", "long", "short"}
_WORD = re.compile(r"\b[A-Za-z_]\w*")


class Declarations(NamedTuple):
    structs: dict[str, str]  # Their C++, by name.
    classes: dict[str, str]  # Their names, by the operator that they are registered for.

    def text(self, namespace: str) -> str:
        exports = "".join(f"using {namespace}::{name};\n" for name in self.structs)
        return f"namespace {namespace} {{\n{''.join(self.structs.values())}}}\n{exports}"

    def default(self, kernel: str, key: int) -> str:
        """An operator's name is its kernel's in camel case, and may end with a tiling key."""
        plain = {op.lower(): name for op, name in self.classes.items()}
        own = kernel.replace("_", "").lower()
        keyed = [name for op, name in plain.items() if op.endswith(f"_{key}")]
        general = [name for op, name in plain.items() if not re.search(r"_\d+$|op$", op)]
        choices = [plain.get(f"{own}_{key}"), plain.get(own), *keyed, *general, *plain.values()]
        return next(filter(None, choices), None) or list(self.structs)[-1]


def declarations(
    headers: Iterable[Path], folders: Sequence[Path] = (), macros: Mapping[str, str] | None = None
) -> Declarations:
    text = _with_includes(headers, folders, set())
    constants = {a or c: b or d for a, b, c, d in reversed(_CONSTANT.findall(text))}
    constants |= macros or {}

    def expanded(size: str, outer: tuple[str, ...] = ()) -> str:
        def value(word: re.Match[str]) -> str:
            known = word[0] in constants and word[0] not in outer
            return f"({expanded(constants[word[0]], (*outer, word[0]))})" if known else word[0]

        return _WORD.sub(value, re.sub(r"\w+::", "", size))

    structs: dict[str, str] = {}
    for name, body in _STRUCT.findall(text):
        fields = []
        for form, arguments in _FIELD.findall(body):
            kind, *size, field = (" ".join(each.split()) for each in arguments.split(","))
            kind = kind.removeprefix("optiling::")
            aligned = "alignas(8) " * (form == "_STRUCT")
            fields.append(f"{aligned}{kind} {field}{''.join(f'[{expanded(n)}]' for n in size)};")
        structs.setdefault(name, f"struct {name} {{ {' '.join(fields)} }};\n")
    classes = {op: name.rpartition("::")[2] for op, name in _CLASS.findall(text)}
    return Declarations(structs, classes)


def _with_includes(headers: Iterable[Path], folders: Sequence[Path], seen: set[Path]) -> str:
    """Without comments. Headers that are not there, such as CANN's own, are left out."""
    parts = []
    for header in headers:
        if header.is_file() and header.resolve() not in seen:
            seen.add(header.resolve())
            text = _COMMENT.sub(lambda found: found[1] or " ", read(header))
            names = _INCLUDE.findall(text)
            included = (folder / name for name in names for folder in (header.parent, *folders))
            parts += [_with_includes(included, folders, seen), text]
    return "\n".join(parts)


def prologue(source: Source, folders: Sequence[Path], kernel: str) -> str:
    """The structs of the host header, and the one that is registered for the kernel and its key."""
    if source.tiling is None:
        return ""
    found = declarations([source.tiling], folders, source.macros)
    if not found.structs:
        raise CompileError(
            f"{source.tiling} declares no struct with BEGIN_TILING_DATA_DEF; a kernel that uses "
            "REGISTER_TILING_DEFAULT needs no `tiling`"
        )
    return (
        f'#line 1 "the structs of the tiling header"\n{found.text("ascend_ops_header")}'
        f"using ascend_ops_header_tiling = {found.default(kernel, source.tiling_key)};\n"
    )


def resolved(source: Source, text: str) -> str:
    """The preprocessed `text` with the struct that GET_TILING_DATA reads, and with its fields."""
    registered = _REGISTERED.findall(text)
    struct = next((name for name, condition in registered if not condition), None)
    if struct is None and source.tiling:
        struct = "ascend_ops_header_tiling"
    for name, condition in registered:
        if condition:
            holds = condition.replace("TILING_KEY_VAR", f"{source.tiling_key}ULL")
            struct = f"::std::conditional_t<({holds}), {name}, {struct or name}>"
    if struct is None and _PLACEHOLDER.search(text):
        raise CompileError(
            f"{source.path} uses GET_TILING_DATA without REGISTER_TILING_DEFAULT, so pass the host "
            "header that declares its struct as `tiling`"
        )
    text = _PLACEHOLDER.sub(lambda _: struct or "", text)
    visits = "".join(
        f'jit::VisitField<Struct>(visit, "{name}", [](auto* whole) -> decltype(&whole->{name}) '
        f"{{ return &whole->{name}; }});\n"
        for name in _field_names(text)
    )
    return (
        f'{text}\n# 1 "the fields of the tiling" 3\ntemplate <typename Struct> '
        f"void ascend_ops::sim::DescribeFields(FieldVisitor visit) {{\n{visits}}}\n"
    )


def _field_names(text: str) -> list[str]:
    """At least those of every struct that is read. C++ then finds which struct has which."""
    waiting = [word for found in _READ.findall(text) for word in _WORD.findall(found)]
    if not waiting:
        return []
    parts = translate.files(text)
    own = "".join(part for file, is_system, part in parts if not (is_system and "/c++/" in file))
    own = re.sub(r'(?m)^#.*|"(?:\\.|[^"\\\n])*"', "", own)
    definitions: dict[str, list[int]] = {}
    for found in re.finditer(_DEFINITION, own):
        definitions.setdefault(found[found.lastindex or 0], []).append(found.start())
    names: dict[str, None] = {}
    while waiting:
        for start in definitions.pop(waiting.pop(), ()):
            for statement in _statements(own, start):
                declared = re.findall(r"[>*,\s]([A-Za-z_]\w*)\s*(?=,|$)", statement)
                if not re.match(r"\s*(struct|class|using|typedef)\b", statement):
                    names |= dict.fromkeys(each for each in declared if each not in _KEYWORDS)
                waiting += _WORD.findall(statement)
    return list(names)


def _statements(text: str, start: int) -> list[str]:
    """A definition's head and its members, without functions, static members and initialisers."""
    statements, current, depth = [], "", 0
    for token in re.finditer(r"[{};]|[^{};]+", text[start : start + 1_000_000]):
        depth += (token[0] == "{") - (token[0] == "}")
        if token[0] in ("{", "}", ";"):
            statements.append(current)
            current = ""
            if depth == 0 and token[0] == ";":
                break
        elif depth <= 1:
            current = re.sub(r"\b(public|private|protected)\s*:(?!:)", "", token[0])
    plain = (
        re.sub(r"\b(alignas|__attribute__)\s*\(+[^;]*?\)+|\[[^\]]*\]", "", s) for s in statements
    )
    values = (s if re.match(r"\s*using\b", s) else re.sub(r"=[^,]*", "", s) for s in plain)
    return [s.rstrip() for s in values if not re.search(r"[()]|\b(static|operator|template)\b", s)]


def unknown_key(source: Source, text: str) -> list[str]:
    """A warning, if the kernel compares its tiling key with numbers, none of which is the key."""
    compared = re.findall(rf"\({source.tiling_key}ULL == \(((?:[^()]|\([^()]*\))*)\)\)", text)
    keys = {translate.integer(each) for each in compared}
    if not keys or keys & {None, source.tiling_key} or "::IsAmong(" in text:
        return []
    listed = ", ".join(map(str, sorted(key for key in keys if key is not None)))
    return [
        f"{source.path}: warning: tiling_key is {source.tiling_key}, "
        f"but TILING_KEY_IS asks only for {listed}"
    ]
