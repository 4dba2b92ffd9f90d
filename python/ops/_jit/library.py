"""Puts the vendor's high-level API on top of the model, if a user passes its headers.

Those headers include the vendor's basic API, partly by relative paths. Defining its include guards
beforehand leaves those files empty, and the model takes their place. A few of them hold only the
library's own constants and structs. Those are read in a namespace apart, and lend the names that
the model lacks.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from . import cache, tiling, translate
from .source import Source, read

_LIBRARY = "include/adv_api"
_REPLACED = (
    *("include/kernel_operator.h", "include/basic_api/*.h", "include/utils/base/*.h"),
    *("impl/basic_api/*.h", "impl/basic_api/utils/*.h", "impl/utils/*.h"),
    *("impl/basic_api/dav_c220/*.h", "include/adv_api/hccl/hccl.h"),
)
_KEPT = ("include/utils/std/*.h", "impl/basic_api/kernel_operator_layout.h")
_LENDING = tuple(
    f"impl/basic_api/utils/kernel_utils_{name}.h"
    for name in ("ceil_oom_que", "constants", "mode", "mode_cpu", "struct_*")
)
_MESSAGES = ("impl/basic_api/dav_c220/kfc/kfc_comm_*.h",)  # Between a Matmul's two halves.
_LOANS = "ascend_ops_loans"  # Where the lent names go.
_SEARCHED = (".", "include", _LIBRARY, "include/basic_api", "impl", "impl/basic_api")
_GUARD = re.compile(r"^#ifndef (\w+)\s+#define \1\s*$", re.MULTILINE)
_DECLARED = re.compile(
    r"^(?:(?:struct|union|class|enum class|using) (\w+)\b(?!<)"
    r"| ?(?:const|constexpr|inline)\b[\w :]* (\w+) ?[=(])",
    re.MULTILINE,
)
_LINK = re.compile(r"CREATE_LINK\s+([\w./]+)\s+\S+/include/adv_api/([\w/.]+)")


class Library(NamedTuple):
    root: Path  # It has include/adv_api and impl/adv_api.

    def holds(self, folder: Path) -> bool:
        """Whether that is one of the vendor's own include folders."""
        folder = folder.resolve()
        return folder == self.root or any(
            folder.is_relative_to(self.root / part) for part in ("include", "impl")
        )

    @property
    def folders(self) -> list[Path]:
        return [self.root / part for part in _SEARCHED]

    @property
    def old_names(self) -> Path:
        """A folder with the names that CANN's installer adds, such as lib/matmul_intf.h."""
        folder = cache.folder() / f"{cache.digest(sorted(_forwarders(self.root).items()))}-headers"
        if not folder.exists():
            _write_forwarders(self.root, folder)
        return folder

    @property
    def prologue(self) -> str:
        return _prologue(self.root)


def find(source: Source) -> Library | None:
    """In a checkout of asc-devkit, or in the `asc` folder of an installed CANN."""
    for folder in map(Path.resolve, source.include_dirs):
        for root in (folder, *folder.parents[:2]):
            if (root / _LIBRARY).is_dir() and Library(root).holds(folder):
                return Library(root)
    return None


def with_loans(text: str) -> str:
    """The preprocessed `text`, with each lent name that the model does not have itself."""
    model, start, rest = text.partition("namespace ascend_ops_vendor {")
    lending, _, rest = rest.partition(_LOANS)
    if not start:
        return text
    taken = set(
        re.findall(r"\w+", "".join(t for _, system, t in translate.files(model) if not system))
    )
    lending = re.sub(r"template <typename \w+>\s*class (Local|Global)Tensor;", "", lending)
    outside = re.sub(r"namespace \w*Internal \{.*?\n\}", "", lending, flags=re.DOTALL)
    lent = dict.fromkeys(a or b for a, b in _DECLARED.findall(outside))
    taken |= {name for name in lent if name.endswith("_t")}
    loans = (f"using ascend_ops_vendor::AscendC::{name};" for name in lent if name not in taken)
    return f"{model}{start}{lending}namespace AscendC {{ {' '.join(loans)} }}{rest}"


@functools.cache
def _prologue(root: Path) -> str:
    def files(patterns: Sequence[str]) -> list[Path]:
        return [path for pattern in patterns for path in sorted(root.glob(pattern))]

    def includes(paths: Sequence[Path]) -> str:
        return "\n".join(f"#include <{path.relative_to(root)}>" for path in paths)

    kept, lending = files(_KEPT), files(_LENDING)
    replaced = (path for path in files(_REPLACED) if path not in (*kept, *lending))
    guards = (found[1] for path in replaced if (found := _GUARD.search(read(path))))
    structs = tiling.declarations(files([f"{_LIBRARY}/**/*_tilingdata.h"]))
    return "\n".join(
        [
            *(f"#define {guard}" for guard in dict.fromkeys(guards)),
            "#define ASCEND_SIM_LIBRARY\n#define __ASCENDC_INCLUDE_INTERNAL_HEADERS__",
            "#include <kernel_operator.h>\n#include <math.h>\n#include <stdlib.h>",
            '#pragma push_macro("K_MAX_SHAPE_DIM")\n#define K_MAX_SHAPE_DIM 8',
            includes(kept),
            "namespace ascend_ops_vendor {\nusing namespace ::AscendC;",
            includes(lending),
            f"}}\n{_LOANS}",
            structs.text("AscendC::tiling"),
            "#include <model/library_matmul.h>",
            includes(files(_MESSAGES)),
            "#include <adv_api/kernel_api.h>",
            '#pragma pop_macro("K_MAX_SHAPE_DIM")\n',  # Kernels define it for themselves.
        ]
    )


@functools.cache
def _forwarders(root: Path) -> dict[str, Path]:
    """By the names under lib/ that an installed CANN has. Its build script lists the older ones."""
    library = root / _LIBRARY
    found = {str(path.relative_to(library)): path for path in library.rglob("*.h")}
    script = root / "impl/adv_api/cmake/kernel_headers.cmake"
    for target, name in _LINK.findall(read(script)) if script.is_file() else ():
        path = Path(os.path.normpath((library / name).parent / target))
        found |= {f"{name}/{each.name}": each for each in path.glob("*.h")} or {name: path}
    return found


def _write_forwarders(root: Path, folder: Path) -> None:
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="building-", dir=folder.parent) as scratch:
        for name, path in _forwarders(root).items():
            file = Path(scratch, "all/lib", name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"#include <{path.relative_to(root)}>\n")
        with contextlib.suppress(OSError):  # Another process was first.
            Path(scratch, "all").rename(folder)
