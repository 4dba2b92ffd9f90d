"""Builds Ascend C against the host model: as bisheng does, once for each place that it runs in.

The cache goes by the preprocessed texts, so it sees every included file, and a header that newly
hides another, with no bookkeeping. A hit costs only the preprocessor's runs.
"""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from . import cache, lacking, library, tiling, translate
from .source import LIBRARIES, CompileError, Source, compile_with, read
from .translate import CUBE, MIXED, VECTOR, Kind

MODEL = LIBRARIES / "libascend_ops_model.so"
HEADERS = LIBRARIES / "model"

# A kernel's own code takes little of a launch's time, so it is not worth optimising.
_FLAGS = ("-std=c++17", "-O0", "-fPIC", "-pthread", "-ffp-contract=off")
# For csrc/sim/launch/instrumentation.cpp and call_chains.cpp. The sanitizer's runtime is not used.
_WATCHED = ("-fsanitize=thread", "-fsanitize-coverage=trace-pc", "-fno-inline", "-gdwarf-4", "-g1")
# What a kernel does not need, such as a sample's main and its libraries, is left out.
_TRIMMED = ("-fvisibility=hidden", "-ffunction-sections", "-fdata-sections")
# The model's fields are wider than the vendor's, and it knows none of bisheng's attributes.
_WARNINGS = ("-Wreturn-type", "-Wuninitialized", "-Wno-narrowing", "-Wno-attributes")
# Once macros are expanded, clang takes some of what they hold for slips.
_FOR_CLANG = (
    *("-Wno-parentheses-equality", "-Wno-tautological-compare", "-Wno-constant-logical-operand"),
    *("-Wno-unused-value", "-Wno-c++20-extensions", "-Wno-pass-failed"),
)
_FOR_GCC = ("-fno-gnu-unique",)
_LINK = (
    *("-pthread", "-Wl,--gc-sections", "-Wl,--no-undefined", str(MODEL)),
    *(f"-Wl,--wrap={name}" for name in ("memcpy", "memmove", "memset")),
    *("-Xlinker", f"-rpath={LIBRARIES}"),
    *("-Xlinker", f"--version-script={HEADERS / 'jit/exports.map'}"),
)
# The codes of model/framework.h, for the types that DTYPE_X may stand for.
_TYPE_CODES = {
    **{"float": 0, "half": 1, "int8_t": 2, "int32_t": 3, "uint8_t": 4, "int16_t": 6, "uint16_t": 7},
    **{"uint32_t": 8, "int64_t": 9, "uint64_t": 10, "double": 11, "bool": 12, "bfloat16_t": 27},
    "int4b_t": 29,
}
_OPERATOR_MACROS = ("DTYPE_", "ORIG_DTYPE_", "FORMAT_")
# Not in the style of a macro, so no header is configured by it.
_PLAIN_NAME = re.compile(r"[A-Z]\d?|(?!_)\w*[a-z]\w*")
# The model's functions that show what an object file does.
_PRODUCTS = re.compile(r"sim8Multiply")
_VECTOR_WORK = re.compile(r"sim\w*Operand")
_COPIES = re.compile(r"sim\d+Copy")
_SIGNALS = re.compile(r"sim\d+(RaiseCrossCoreFlag|SyncVectorCores|SyncAllCores)")


class _Place(Enum):
    """With the macros that bisheng defines for it."""

    HOST = ("ASCEND_SIM_CORE=0", "__NPU_HOST__")
    CUBE = ("ASCEND_SIM_CORE=1", "__CCE_AICORE__=220", "__DAV_CUBE__", "__DAV_C220_CUBE__")
    VECTOR = ("ASCEND_SIM_CORE=2", "__CCE_AICORE__=220", "__DAV_VEC__", "__DAV_C220_VEC__")


class Built(NamedTuple):
    path: Path
    warnings: list[str]


def build(
    source: Source,
    epilogue: str,
    name: str,
    link_flags: Sequence[str],
    kernels: Sequence[str] | None = None,
) -> Built:
    """A file called `name`, from the user's file and then `epilogue`.

    It has only `kernels` and no host code. Without `kernels` it is the whole program.
    """
    cache.folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        return _Build(source, epilogue, kernels).link(name, link_flags)
    except CompileError as error:
        raise CompileError(f"{error}\n{lacking.explain(str(error))}".rstrip()) from None


class _Build:
    def __init__(self, source: Source, epilogue: str, kernels: Sequence[str] | None) -> None:
        self._source, self._epilogue, self._wanted = source, epilogue, kernels
        self._compiler = _compiler()
        self._library = library.find(source)
        self._warnings: list[str] = []
        self._texts: dict[_Place, str] = {}  # Only the first one's symbols stay global.
        self._kinds: set[Kind | None] = set()
        self._choose_places()

    def link(self, name: str, link_flags: Sequence[str]) -> Built:
        is_clang = "ascend_ops_is_clang" in next(iter(self._texts.values()))
        flags = [*_FLAGS, *_WATCHED, *_TRIMMED, *_WARNINGS, *(_FOR_CLANG if is_clang else _FOR_GCC)]
        flags += [*_user_flags("CXXFLAGS"), "-x", "c++-cpp-output", "-c"]
        link = [*_LINK, *link_flags, *_user_flags("LDFLAGS")]

        def make(result: Path) -> str:
            warnings: list[str] = []
            objects = {place: result.with_name(f"{place.name}.o") for place in self._texts}
            for place, file in objects.items():
                try:
                    self._run([*flags, "-", "-o", file], self._translated(place), warnings)
                except CompileError as error:
                    raise CompileError(f"{error}{'' if is_clang else lacking.NOT_CLANG}") from None
            shared = _shared_by_all(self._deduced_kind(objects))
            # The same inline function differs from place to place, so each keeps its own.
            for file in list(objects.values())[1:]:
                self._tool("objcopy", "--remove-section=.group", "--keep-global-symbol=-", file)
            linked = [*map(str, objects.values()), *link, "-fPIC", "-fvisibility=hidden"]
            self._run([*linked, "-x", "c++", "-", "-o", result], shared)
            return "\n".join(warnings)

        scripts = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
        inputs = (self._texts, self._wanted, self._source.tiling_key, flags, link, scripts)
        path = cache.built(name, (inputs, cache.identity(self._compiler)), make)
        warnings = [*self._warnings, *(cache.note(path) or "").splitlines()]
        warnings += tiling.unknown_key(self._source, "".join(self._texts.values()))
        return Built(path, list(dict.fromkeys(warnings)))

    def _choose_places(self) -> None:
        """Those that the kernels' markers name. Without one, both if there may be a product."""
        wanted, texts = self._wanted, self._texts
        if wanted is None:
            texts[_Place.HOST] = self._preprocess(_Place.HOST)
        defined: dict[str, None] = {}
        for place in (_Place.VECTOR, _Place.CUBE):
            text = self._preprocess(place)
            found = translate.kernels(text, self._source.tiling_key)
            defined |= dict.fromkeys(name for name, _ in found)
            kinds = {kind for name, kind in found if wanted is None or name in wanted}
            self._kinds |= kinds
            if place is _Place.VECTOR:
                needed = any(kind is None or kind.vectors for kind in kinds)
            else:
                needed = any(kind and kind.cubes for kind in kinds)
                needed |= None in kinds and (_Place.VECTOR not in texts or _names_a_product(text))
            if needed:
                texts[place] = text
            complete = wanted is not None and defined.keys() >= set(wanted)
            if complete and all(kind and not kind.cubes for kind in kinds):
                break
        for name in wanted or ():
            if name not in defined:
                raise CompileError(
                    f"{self._source.path} defines no __global__ function called {name}; "
                    f"it has {', '.join(defined) or 'none'}"
                )

    def _preprocess(self, place: _Place) -> str:
        source, vendor = self._source, self._library
        own = [each for each in source.include_dirs if not (vendor and vendor.holds(each))]
        system = [HEADERS / "aliases"]
        if vendor:
            system = [vendor.old_names, *system, *vendor.folders]
        macros = ["ASCEND_SIM_TRANSLATED", "__CCE__", "__NPU_ARCH__=2201", *place.value]
        macros += _framework_macros(source)
        is_typed = any(name.startswith(_OPERATOR_MACROS) for name in source.macros)
        if not is_typed and (self._wanted is None or Path(source.path).suffix == ".asc"):
            macros.append("ASCEND_SIM_NO_OPERATOR")
        command = [*_FLAGS, "-Wcomment", "-Wundef", *_user_flags("CXXFLAGS"), "-E", f"-I{HEADERS}"]
        command += [f"-D{macro}" for macro in macros]
        command += source._replace(include_dirs=tuple(own)).flags
        command += [word for folder in system for word in ("-isystem", str(folder))]
        plain = [name for name in source.macros if _PLAIN_NAME.fullmatch(name)]
        ours = [
            "#include <model/compiler.h>",
            # The version is for the cache, which cannot see through a wrapper such as ccache.
            "static const char* const ascend_ops_compiler = __VERSION__;",
            "#ifdef __clang__\nstruct ascend_ops_is_clang;\n#endif",
            vendor.prologue if vendor else "",
            "#include <kernel_operator_list_tensor_intf.h>" if plain else "",  # With all the rest.
        ]
        lines = [
            *_without_macros(plain, ours),
            tiling.prologue(source, own, (self._wanted or [""])[0]),
            source.directive,
            '#line 1 "the entry points"',
            *_without_macros(  # The file may have defined T itself.
                ["T", *plain], ["#include <kernel_operator.h>", "#include <jit/parameters.h>"]
            ),
            # Each kind of core needs the entry points, which instantiate a kernel's template.
            self._epilogue if self._wanted is not None or place is _Place.HOST else "",
        ]
        warnings: list[str] = []
        text = self._run([*command, "-x", "c++", "-"], "\n".join(lines), warnings)
        # An undefined macro counts as 0. That is usual, but for a type's code, where 0 means float.
        self._warnings += [w for w in warnings if "undef]" not in w or "ORIG_DTYPE_" in w]
        return text

    def _translated(self, place: _Place) -> str:
        only = () if place is _Place.HOST else self._wanted
        text = translate.translate(self._texts[place], only, self._source.tiling_key)
        return tiling.resolved(self._source, library.with_loans(text))

    def _deduced_kind(self, objects: dict[_Place, Path]) -> Kind:
        """Of the kernels that have no marker, from the calls that each kind of core reaches."""
        if None not in self._kinds:
            return VECTOR
        cube, vector = (
            self._tool("nm", "--undefined-only", objects[place]) if place in objects else ""
            for place in (_Place.CUBE, _Place.VECTOR)
        )
        explained = any(kind and kind.cubes for kind in self._kinds)
        if vector and (explained or not _PRODUCTS.search(cube)):
            return VECTOR._replace(synchronised=bool(_SIGNALS.search(vector)))
        works = _VECTOR_WORK.search(vector) or _SIGNALS.search(vector)
        copies = _COPIES.search(vector) and not _PRODUCTS.search(vector)
        # A position is often only an argument, which no symbol shows.
        has_buffers = vector and re.search(r"\bVEC(IN|OUT|CALC)\b", read(self._source.path))
        return MIXED if works or copies or has_buffers else CUBE

    def _run(
        self, arguments: Sequence[str | Path], text: str = "", warnings: list[str] | None = None
    ) -> str:
        return compile_with([*self._compiler, *arguments], self._source, text, warnings)

    def _tool(self, name: str, *arguments: str | Path) -> str:
        program = shutil.which(name) or self._run([f"-print-prog-name={name}"]).strip()
        return compile_with([program, *arguments], self._source)


def _without_macros(names: Sequence[str], lines: Sequence[str]) -> list[str]:
    """A user's macro such as T would rename the parameters of the templates in our headers."""
    return [
        *(f'#pragma push_macro("{name}")\n#undef {name}' for name in names),
        *lines,
        *(f'#pragma pop_macro("{name}")' for name in names),
    ]


def _shared_by_all(deduced: Kind) -> str:
    """What model/launch.h and model/framework.h declare."""
    return f"""extern "C" {{
        void* ascend_sim_kernels;
        void* ascend_sim_tilings;
        struct Kind {{ int cubes, vectors; bool synchronised; }};
        Kind ascend_sim_deduced_type = {deduced};
    }}"""


def _names_a_product(text: str) -> bool:
    parts = (part for file, _, part in translate.files(text) if "/_lib/model/" not in file)
    return any(re.search(r"\bMmad\w*\s*[(<]", part) for part in parts if "Mmad" in part)


def _framework_macros(source: Source) -> list[str]:
    """The tiling key, and ORIG_DTYPE_X for each DTYPE_X, unless the user has defined them."""
    given = source.macros
    macros = {"TILING_KEY_VAR": f"{source.tiling_key}ULL"}
    for name, value in given.items():
        if name.startswith("DTYPE_") and value in _TYPE_CODES:
            macros[f"ORIG_{name}"] = str(_TYPE_CODES[value])
    return [f"{name}={value}" for name, value in macros.items() if name not in given]


def _compiler() -> list[str]:
    """bisheng is a clang, so clang takes more of what people write."""
    if not MODEL.exists():
        raise RuntimeError("the host model is not built; install g++, then reinstall the package")
    default = "clang++" if shutil.which("clang++") else "c++"
    command = shlex.split(os.environ.get("CXX") or default)
    if not shutil.which(command[0]):
        raise RuntimeError(f"there is no C++ compiler called {command[0]}; install g++ or set CXX")
    return command


def _user_flags(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))
