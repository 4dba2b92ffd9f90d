"""Builds your own Ascend C kernel, and launches it on the host model or on a card."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor

from . import sim
from ._jit import host, parameters, source
from ._jit.source import CompileError, Source, StrPath
from ._runtime.libraries import Library

__all__ = ["CompileError", "Kernel", "load"]

_NAME = re.compile(r"(?:::)?(?:\w+::)*(?P<bare>[A-Za-z_]\w*) *(<[\w :,<>()+*&.|-]*>)?", re.ASCII)


def load(
    path: StrPath,
    name: str,
    *,
    include_dirs: Iterable[StrPath] = (),
    defines: Mapping[str, object] | None = None,
) -> Kernel:
    """Builds a kernel, or takes it from the cache.

    Args:
        path: a file of plain Ascend C. It may include the tile headers, torch_ascend_ops/*.h.
        name: a `__global__` function in it, with its template arguments if it has any.
        include_dirs: more folders to look for headers in.
        defines: macros, with their values as text or numbers. None stands for 1.

    Raises:
        CompileError: with the compiler's message.
    """
    return _load_all(source.checked(path, include_dirs, defines), [name])[name]


class Kernel:
    """What `load` returns."""

    def __init__(self, file: Source, name: str, library: Library, entry: str) -> None:
        self._file, self._name, self._library, self._entry = file, name, library, entry
        self._parameters = parameters.read(getattr(library, f"ascend_ops_{entry}_parameters")())

    def __repr__(self) -> str:
        return (
            f"<kernel {self._name}({', '.join(map(str, self._parameters))}) of {self._file.path}>"
        )

    def launch(self, blocks: int, *args: object) -> None:
        """Runs `kernel<<<blocks>>>(*args)`: on the host model for CPU tensors, else on their card.

        A pointer takes a tensor or None, a scalar a number, and a struct bytes or a
        `ctypes.Structure`. A violation on the model raises RuntimeError.
        """
        packed = parameters.pack(self._name, self._parameters, blocks, args)
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if len(devices := {str(tensor.device) for tensor in tensors}) > 1:
            raise ValueError(
                f"{self._name}: the tensors must share a device, got {sorted(devices)}"
            )
        self._on_model(packed, tensors)

    def _on_model(self, packed: bytes, tensors: Sequence[Tensor], workspace: bool = False) -> None:
        with sim._launching(self._library, tensors, workspace=workspace, kernel=self._name):
            failed = getattr(self._library, f"ascend_ops_{self._entry}")(packed)
        if failed:
            reason = self._library.text("ascend_ops_last_error")
            raise RuntimeError(f"kernel {self._name} failed on the host model: {reason}")


def _load_all(file: Source, names: Sequence[str]) -> dict[str, Kernel]:
    """Kernels of one file, in one build."""
    bare_names = [_bare_name(name) for name in names]
    entries = "".join(_entry(f"jit{number}", name) for number, name in enumerate(names))
    text = host.preprocess(
        file, f"#include <kernel_operator.h>\n#include <jit/parameters.h>\n{entries}"
    )
    library = Library(str(host.build(file, text, "kernel.so", ["-shared"], bare_names)))
    return {name: Kernel(file, name, library, f"jit{number}") for number, name in enumerate(names)}


def _bare_name(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, got {type(name).__name__}")
    found = _NAME.fullmatch(name)
    if not found:
        raise ValueError(
            f"name must be a function's, such as 'add' or 'add<half, 8>', got {name!r}"
        )
    return found["bare"]


def _entry(entry: str, name: str) -> str:
    qualified = "::" + name.removeprefix(
        "::"
    )  # A kernel may share its name with a call of the API.
    return (
        f'#line 1 "the launch of {name}, which must name one function, with all its template '
        'arguments"\n'
        f"ASCEND_OPS_JIT_EXPORT const void* ascend_ops_{entry}_parameters() "
        f"{{ return ::ascend_ops::jit::ParametersOf({qualified}); }} "
        f"ASCEND_OPS_JIT_EXPORT int64_t ascend_ops_{entry}(const char* ascend_ops_arguments) "
        f"{{ return ::ascend_ops::jit::LaunchWith({qualified}, ascend_ops_arguments); }}\n"
    )
