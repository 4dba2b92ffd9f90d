"""What a mod gets in place of a score and its indices: tensors that hand every call to a tracer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._runtime import torch_private as private
from .functions import NAMES
from .hoisting import found
from .registers import Unsupported

_DESCRIBING = {"get", "dim", "numel", "len", "hash", "is_floating_point", "is_complex"}
_VIEWING = {"T", "mT", "H", "mH", "imag", "data"}
_SHAPE = Tensor.shape.__get__  # type: ignore[attr-defined]
_READING = {"item", "tolist", "numpy", "array", "index", "iter", "setitem"}


class Untraceable(Unsupported):
    """A mod does more than apply torch functions to its arguments."""

    def __init__(self, does: str) -> None:
        super().__init__(f"the mod {does}, so it cannot be traced; use plain torch functions")


class StandIn(Tensor):
    tracer: Any
    value: Any
    sizes: torch.Size

    @staticmethod
    def __new__(
        cls: type[StandIn], tracer: Any, value: Any, shape: Sequence[int], dtype: torch.dtype
    ) -> StandIn:
        self = private.tensor_without_data(cls, shape, dtype=dtype, device=tracer.device)
        self.tracer, self.value, self.sizes = tracer, value, torch.Size(shape)
        return self

    def __init__(self, *_: Any) -> None:
        pass

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        spelling = getattr(func, "__name__", "")
        name, kwargs = spelling.strip("_"), kwargs or {}
        if name == "size" or func == _SHAPE:  # torch.jit.trace would record the call.
            axis = kwargs.get("dim", args[1] if len(args) > 1 else None)
            return args[0].sizes if axis is None else args[0].sizes[axis]
        if name in ("repr", "format"):
            return f"a stand-in of {args[0].dtype} and shape {list(args[0].sizes)}"
        if name == "get" and (field := getattr(func.__self__, "__name__", "")) in _VIEWING:
            # Said before it dispatches: a selective checkpoint cannot repeat an op that raised.
            raise Untraceable(f"reads .{field} of a score or an index")
        if name in _DESCRIBING:
            return super().__torch_function__(func, (cls,), args, kwargs)
        if (spelling.startswith("__") and name in ("bool", "int", "float")) or name in _READING:
            raise Untraceable(f"applies {spelling} to a score or an index")
        if kwargs.get("out") is not None or kwargs.get("inplace"):
            raise Untraceable(f"calls {name} with out or inplace")
        kwargs = {key: x for key, x in kwargs.items() if key not in ("out", "inplace")}
        tracer = found(StandIn, args, kwargs)[0].tracer
        if spelling.startswith("__i") and hasattr(Tensor, f"__{name[1:]}__"):
            return tracer.in_place(getattr(Tensor, f"__{name[1:]}__"), args, kwargs)
        if spelling.endswith("_") and not spelling.startswith("_"):
            return tracer.in_place(getattr(Tensor, name, None), args, kwargs)
        return tracer.call(NAMES.get(name, name), func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise Untraceable(f"reaches {func} other than through a torch function")


class StandInsFirst(TorchFunctionMode):
    """Keeps calls on stand-ins from other modes, such as torch.export's, which would read them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if found(StandIn, args, kwargs):
            return StandIn.__torch_function__(func, types, args, kwargs)
        return func(*args, **kwargs or {})


class AutogradWatch:
    """Notices code under no_grad or in an autograd.Function, whose gradient is its own."""

    def __init__(self) -> None:
        self._matters = torch.is_grad_enabled() or private.dual_level_active()
        self._modes = _modes()

    def check(self) -> None:
        if self._matters and _modes() != self._modes:
            raise Untraceable("uses an autograd.Function or no_grad")


def _modes() -> tuple[bool, bool]:
    return torch.is_grad_enabled(), private.forward_grad_enabled()
