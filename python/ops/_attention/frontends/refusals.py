"""flash-attn refuses bad arguments with RuntimeError, so our errors in its name are that too."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

_F = TypeVar("_F", bound=Callable[..., Any])


class RefusedValue(ValueError, RuntimeError):
    pass


class RefusedType(TypeError, RuntimeError):
    pass


def refuses_like_flash_attn(function: _F) -> _F:
    @functools.wraps(function)
    def refusing(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except RuntimeError:
            raise
        except (TypeError, ValueError) as error:
            kind = RefusedType if isinstance(error, TypeError) else RefusedValue
            raise kind(*error.args) from error

    return cast(_F, refusing)
