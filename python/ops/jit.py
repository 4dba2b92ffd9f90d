"""Builds your own Ascend C kernel, and launches it on the host model or on a card."""

from __future__ import annotations

import ctypes
import functools
import itertools
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ._jit import card, fields, host, parameters, rules, source
from ._jit.rules import ViolationWarning
from ._jit.source import CompileError, CompileWarning, Source, StrPath
from ._runtime import host_model, npu
from ._runtime.libraries import Library

__all__ = ["CompileError", "CompileWarning", "Kernel", "ViolationWarning", "load"]

_NAME = re.compile(r"(?:::)?(?:\w+::)*([A-Za-z_]\w*) *(<>)?", re.ASCII)
_PARENTHESES = re.compile(r"\([\w :,<>=!?+*/%&|^~.-]*\)", re.ASCII)
_ANGLES = re.compile(r"<[\w :,+*/%&|^~.-]*>", re.ASCII)


def load(
    path: StrPath,
    name: str,
    *,
    include_dirs: Iterable[StrPath] = (),
    defines: Mapping[str, object] | None = None,
    tiling: StrPath | None = None,
    tiling_key: int = 0,
    allow: Iterable[str] = (),
) -> Kernel:
    """Builds a kernel, or takes it from the cache.

    Args:
        path: a file of plain Ascend C. It may include the tile headers, torch_ascend_ops/*.h.
        name: a `__global__` function in it, with its template arguments if it has any.
        include_dirs: more folders to look for headers in. The vendor's give its high-level API.
        defines: macros, with their values as text or numbers. None stands for 1.
        tiling: an operator's host header, which declares its struct with BEGIN_TILING_DATA_DEF.
        tiling_key: what TILING_KEY_IS compares with.
        allow: rules of the host model whose violations are only a `ViolationWarning`.

    Raises:
        CompileError: with the compiler's message.
    """
    file = source.checked(path, include_dirs, defines, tiling, tiling_key)
    return _load_all(file, [name], rules.waived(allow))[name]


class Kernel:
    """What `load` returns."""

    def __init__(self, file: Source, name: str, library: Library, entry: str, waived: str) -> None:
        self._file, self._name, self._library, self._entry = file, name, library, entry
        self._waived = waived
        self._parameters = parameters.read(getattr(library, f"ascend_ops_{entry}_parameters")())
        self._tilings = fields.Tilings(library.ascend_ops_tilings())

    def __repr__(self) -> str:
        return (
            f"<kernel {self._name}({', '.join(map(str, self._parameters))}) of {self._file.path}>"
        )

    def launch(self, blocks: int, *args: object) -> None:
        """Runs `kernel<<<blocks>>>(*args)`: on the host model for CPU tensors, else on their card.

        A pointer takes a tensor or None, a scalar a number, and a struct bytes or a
        `ctypes.Structure`. An operator's tiling takes a dict, and its dynamic input a list of
        tensors. A violation on the model raises RuntimeError.
        """
        passed, named = self._as_tensors(args)
        packed = parameters.pack(self._name, self._parameters, blocks, passed)
        tensors = [tensor for _, tensor in named]
        if any(made is not given for made, given in zip(passed, args, strict=True)) and not all(
            tensor.is_cpu for tensor in tensors
        ):
            raise ValueError(f"{self._name}: a dict or a list needs CPU tensors beside it")
        if len(devices := {str(tensor.device) for tensor in tensors}) > 1:
            raise ValueError(
                f"{self._name}: the tensors must share a device, got {sorted(devices)}"
            )
        if not tensors or tensors[0].is_cpu:
            self._on_model(packed, tensors, names=[name for name, _ in named])
            for argument in args:
                if isinstance(argument, Mapping):
                    self._tilings.check_read(self._name, argument)
        elif all(npu.in_plain_format(tensor) is tensor for tensor in tensors):
            npu.launch(card.ENTRY, packed, tuple(tensors), self._card_library, self._name)
        else:
            raise ValueError(f"{self._name}: a tensor is in a private format; cast it to ND first")

    def _as_tensors(self, args: Sequence[object]) -> tuple[list[object], list[tuple[str, Tensor]]]:
        """The arguments with a tensor for each dict and list, and all tensors with their names."""
        passed, named = list(args), []
        for at, (parameter, value) in enumerate(zip(self._parameters, args, strict=False)):
            name = f"argument {at + 1}"
            try:
                if parameter.pointer and isinstance(value, Mapping):
                    passed[at] = torch.frombuffer(self._tilings.pack(value), dtype=torch.uint8)
                elif parameter.pointer and parameter.bytes <= 1 and isinstance(value, list | tuple):
                    passed[at] = parameters.tensor_list(parameter, value)
                    named += [(f"tensor {i} of {name}", each) for i, each in enumerate(value)]
            except (TypeError, ValueError) as error:
                raise type(error)(f"{self._name}: {name} ({parameter}) {error}") from None
            if isinstance(tensor := passed[at], Tensor):
                named.append((name, tensor))
        return passed, named

    @functools.cached_property
    def _card_library(self) -> Library:
        if self._tilings or self._file.tiling:
            raise RuntimeError(f"{self._name} is an operator's kernel; CANN builds it for a card")
        digest = Path(self._library._name).name
        if _build(self._file, [self._name]).path.name != digest:
            raise RuntimeError(f"{self._file.path} has changed since jit.load; load it again")
        return card.build(self._file, self._name, self._parameters, digest)

    def _on_model(
        self,
        packed: bytes,
        tensors: Sequence[Tensor],
        workspace: bool = False,
        names: Sequence[str] = (),
    ) -> None:
        library = self._library
        regions = [pair for pair in itertools.zip_longest(tensors, names) if pair[0].numel()]
        with host_model.launching(library, tensors, workspace=workspace, kernel=self._name):
            library.ascend_ops_sim_waive(self._waived.encode())
            for region, (_, name) in enumerate(regions):
                library.ascend_ops_sim_name(region, (name or "").encode())
            failed = getattr(library, f"ascend_ops_{self._entry}")(packed)
            for region, (tensor, _) in enumerate(regions):
                if library.ascend_ops_sim_written(region):
                    torch.autograd.graph.increment_version(tensor)
            library.ascend_ops_sim_warning.restype = ctypes.c_char_p
            waived = list(
                itertools.takewhile(bool, map(library.ascend_ops_sim_warning, itertools.count()))
            )
        reason = failed and library.text("ascend_ops_last_error")
        for message in waived:
            warnings.warn(message.decode(errors="replace"), ViolationWarning, stacklevel=3)
        if failed:
            raise RuntimeError(f"kernel {self._name} failed on the host model: {reason}")


def _load_all(file: Source, names: Sequence[str], waived: str = "") -> dict[str, Kernel]:
    """Kernels of one file, in one build."""
    built = _build(file, names)
    for message in built.warnings:
        warnings.warn(message, CompileWarning, stacklevel=3)
    library = Library(str(built.path))
    return {name: Kernel(file, name, library, f"jit{at}", waived) for at, name in enumerate(names)}


def _build(file: Source, names: Sequence[str]) -> host.Built:
    bare_names = [_bare_name(name) for name in names]
    epilogue = (
        "ASCEND_OPS_JIT_EXPORT const void* ascend_ops_tilings() "
        "{ return ::ascend_ops::sim::ascend_sim_tilings; }\n"
    )
    if file.tiling:
        epilogue += "REGISTER_TILING_FOR_TILINGKEY(nullptr, ascend_ops_header_tiling);\n"
    epilogue += "".join(_entry(f"jit{number}", name) for number, name in enumerate(names))
    return host.build(file, epilogue, "kernel.so", ["-shared"], bare_names)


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
