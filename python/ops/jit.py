"""Builds your own Ascend C kernel, and launches it on the host model or on a card."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ._jit import card, host, parameters, source
from ._jit.source import CompileError, Source, StrPath
from ._runtime import host_model, npu
from ._runtime.libraries import Library

__all__ = ["CompileError", "Kernel", "load"]

_NAME = re.compile(r"(?:::)?(?:\w+::)*([A-Za-z_]\w*) *(<>)?", re.ASCII)
_PARENTHESES = re.compile(r"\([\w :,<>=!?+*/%&|^~.-]*\)", re.ASCII)
_ANGLES = re.compile(r"<[\w :,+*/%&|^~.-]*>", re.ASCII)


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
        if not tensors or tensors[0].is_cpu:
            self._on_model(packed, tensors)
        elif all(npu.in_plain_format(tensor) is tensor for tensor in tensors):
            npu.launch(card.ENTRY, packed, tuple(tensors), self._card_library, self._name)
        else:
            raise ValueError(f"{self._name}: a tensor is in a private format; cast it to ND first")

    @functools.cached_property
    def _card_library(self) -> Library:
        digest = Path(self._library._name).name
        if _build(self._file, [self._name]).name != digest:
            raise RuntimeError(f"{self._file.path} has changed since jit.load; load it again")
        return card.build(self._file, self._name, self._parameters, digest)

    def _on_model(self, packed: bytes, tensors: Sequence[Tensor], workspace: bool = False) -> None:
        with host_model.launching(self._library, tensors, workspace=workspace, kernel=self._name):
            failed = getattr(self._library, f"ascend_ops_{self._entry}")(packed)
            for region, tensor in enumerate(tensor for tensor in tensors if tensor.numel()):
                if self._library.ascend_ops_sim_written(region):
                    torch.autograd.graph.increment_version(tensor)
        if failed:
            reason = self._library.text("ascend_ops_last_error")
            raise RuntimeError(f"kernel {self._name} failed on the host model: {reason}")


def _load_all(file: Source, names: Sequence[str]) -> dict[str, Kernel]:
    """Kernels of one file, in one build."""
    library = Library(str(_build(file, names)))
    return {name: Kernel(file, name, library, f"jit{number}") for number, name in enumerate(names)}


def _build(file: Source, names: Sequence[str]) -> Path:
    bare_names = [_bare_name(name) for name in names]
    epilogue = "#include <kernel_operator.h>\n#include <jit/parameters.h>\n"
    epilogue += "".join(_entry(f"jit{number}", name) for number, name in enumerate(names))
    return host.build(file, host.preprocess(file, epilogue), "kernel.so", ["-shared"], bare_names)


def _bare_name(name: str) -> str:
    """Without namespaces and template arguments. A name goes into C++, so it must be only that."""
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, got {type(name).__name__}")
    outline = name
    while _PARENTHESES.search(outline):
        outline = _PARENTHESES.sub("+", outline)
    while outline.count("<") > 1 and _ANGLES.search(outline):
        outline = _ANGLES.sub("+", outline, 1)
    if not (found := _NAME.fullmatch(_ANGLES.sub("<>", outline))):
        raise ValueError(
            f"name must be a function's, such as 'add' or 'add<half, 8>', got {name!r}"
        )
    return found[1]


def _entry(entry: str, name: str) -> str:
    # From the global scope, since a kernel may share its name with a call of the API.
    qualified = "::" + name.removeprefix("::")
    return (
        f'#line 1 "the launch of {name}, which must name one function, with all its template '
        'arguments"\n'
        f"ASCEND_OPS_JIT_EXPORT const void* ascend_ops_{entry}_parameters() "
        f"{{ return ::ascend_ops::jit::ParametersOf({qualified}); }} "
        f"ASCEND_OPS_JIT_EXPORT int64_t ascend_ops_{entry}(const char* ascend_ops_arguments) "
        f"{{ return ::ascend_ops::jit::LaunchWith({qualified}, ascend_ops_arguments); }}\n"
    )
