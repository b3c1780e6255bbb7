"""`autocast`, and the marks on the ops that follow it."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from opwright.errors import DTypeError
from opwright.frontend.tensor.trees import map_leaves
from opwright.frontend.tracing.trace import active
from opwright.ir.dtypes import HALF_FLOATS, DType, as_dtype, float32
from opwright.ops.convert import astype
from opwright.runtime import devices
from opwright.runtime.array_libraries import library_of
from opwright.runtime.context import current, setting

_Function = TypeVar("_Function", bound=Callable[..., Any])


@contextmanager
def autocast(device_type: str = "cpu", dtype: Any = None, enabled: bool = True) -> Iterator[None]:
    """Inside it, matrix products take and give `dtype`, by default bfloat16, and losses float32."""
    if not isinstance(device_type, str):
        raise DTypeError(f"autocast takes a device first. Write autocast(dtype={device_type}).")
    devices.named(device_type)
    dtype = as_dtype("bfloat16" if dtype is None else dtype)
    if enabled and dtype not in HALF_FLOATS:
        raise DTypeError(f"autocast takes float16 or bfloat16, not {dtype}.")
    with setting("autocast", dtype if enabled else None):
        yield


def narrows(function: _Function) -> _Function:
    """Under `autocast`, the op's operands and result are rounded to 16 bits."""
    return _following_autocast(function, None)


def widens(function: _Function) -> _Function:
    """Under `autocast`, the op's operands and result are float32."""
    return _following_autocast(function, float32)


def _following_autocast(function: _Function, fixed: DType | None) -> _Function:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if current.autocast is None:
            return function(*args, **kwargs)
        convert = functools.partial(_converted, dtype=current.autocast if fixed is None else fixed)
        with setting("autocast", None):
            return convert(function(*map_leaves(convert, args), **map_leaves(convert, kwargs)))

    return cast(_Function, wrapper)


def _converted(value: Any, dtype: DType) -> Any:
    """float64 was asked for on purpose, and stays."""
    if not library_of(value):
        return value
    tensor = active().adopt(value)
    return astype(tensor, dtype) if tensor.dtype in (float32, *HALF_FLOATS) else tensor
