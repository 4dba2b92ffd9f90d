"""Repeats what a mod did, for a backward that must not call it again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._runtime.torch_private import version_of
from .hoisting import found, replaced
from .stand_ins import AutogradWatch


class _Result:
    """Stands for an argument of the mod, or a result of an earlier call."""

    def __init__(self, number: int) -> None:
        self.number = number


class Replayed(TorchFunctionMode):
    """Calls `mod` the first time, and from then on the torch functions that it called."""

    def __init__(self, mod: Callable[..., Any]) -> None:
        super().__init__()
        self._mod: Any = mod
        self._calls: list[tuple[Any, Any]] = []
        self._captured: list[tuple[Tensor, int]] = []

    def __call__(self, *args: Tensor) -> Any:
        if self._mod is None:
            return self._replay(list(args))
        mod, self._mod, self._watch, self._seen = self._mod, None, AutogradWatch(), list(args)
        try:
            with self:
                result = mod(*args)
            self._result = replaced(Tensor, self._reference, result)
        finally:
            self._seen = []  # Their graph holds this object, in a cycle that is never freed.
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._watch.check()
        arguments = replaced(Tensor, self._reference, (args, kwargs or {}))
        result = func(*args, **kwargs or {})
        self._calls.append((func, arguments))
        self._seen += found(Tensor, result)
        return result

    def _reference(self, tensor: Tensor) -> Any:
        for number, seen in enumerate(self._seen):
            if seen is tensor:
                return _Result(number)
        self._captured.append((tensor, version_of(tensor)))
        return tensor

    def _replay(self, results: list[Tensor]) -> Any:
        if any(version_of(tensor) != version for tensor, version in self._captured):
            raise RuntimeError(
                "a tensor that score_mod or mask_mod captured has been modified by an inplace "
                "operation, but the backward needs it"
            )

        def resolved(arguments: Any) -> Any:
            return replaced(_Result, lambda x: results[x.number], arguments)

        for func, arguments in self._calls:
            args, kwargs = resolved(arguments)
            results.extend(found(Tensor, func(*args, **kwargs)))
        return resolved(self._result)
