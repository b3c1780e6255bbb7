"""What the operators do. Tensors answer for themselves, through the library."""

import math
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import opwright as ow
from opwright.cortex.values import (
    DENSE,
    TENSORS,
    Varying,
    array_of_range,
    check_text,
    equal,
    fixed,
    kind_of,
    text_of,
    truthy,
)
from opwright.errors import ArgumentError, DTypeError
from opwright.ir.dtypes import is_inexact
from opwright.runtime.context import current

Binary = Callable[[Any, Any], Any]
_COSTLIEST_VARYING = 64


def _power(base: float, exponent: float) -> float:
    if base == 0 and exponent < 0:
        raise ZeroDivisionError
    try:
        return math.pow(base, exponent)
    except OverflowError:
        return -math.inf if base < 0 and exponent % 2 == 1 else math.inf
    except ValueError:
        raise ArgumentError("A negative number has no fractional power.") from None


def remainder(a: float, b: float) -> float:
    if b == 0:
        raise ZeroDivisionError
    return math.fmod(a, b) if math.isfinite(a) else math.nan


_ORDER: dict[str, Binary] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_SHARED: dict[str, Binary] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "==": operator.eq,
    "!=": operator.ne,
    **_ORDER,
}
ON_NUMBERS: dict[str, Binary] = {**_SHARED, "%": remainder, "**": _power, "..": array_of_range}
_ON_TENSORS: dict[str, Binary] = {
    **_SHARED,
    "%": operator.mod,
    "**": operator.pow,
    "@": operator.matmul,
    "⊗": ow.outer,
}
_IN_PLACE: dict[str, Binary] = {
    "+": operator.iadd,
    "-": operator.isub,
    "*": operator.imul,
    "/": operator.itruediv,
}
_ARITHMETIC = {"+", "-", "*", "/", "%", "**"}
_NUMBERS = (float, Varying)
_OPERANDS = (*TENSORS, *_NUMBERS, bool)


def binary(symbol: str, a: Any, b: Any) -> Any:
    if type(a) is float and type(b) is float and symbol in ON_NUMBERS:
        return ON_NUMBERS[symbol](a, b)
    if symbol == "+" and type(a) in (str, float) and type(b) in (str, float):
        a, b = a if type(a) is str else text_of(a), b if type(b) is str else text_of(b)
        check_text(len(a) + len(b))
        return a + b
    if symbol == "..":
        return array_of_range(a, b)
    if isinstance(a, _NUMBERS) and isinstance(b, _NUMBERS) and symbol in ON_NUMBERS:
        return _on_numbers(symbol, a, b)
    has_tensor = isinstance(a, TENSORS) or isinstance(b, TENSORS)
    if has_tensor and isinstance(a, _OPERANDS) and isinstance(b, _OPERANDS):
        return _ON_TENSORS[symbol](*_for_tensors(symbol, a, b))
    if symbol in ("==", "!=") and not (has_tensor and list in (type(a), type(b))):
        return equal(a, b) == (symbol == "==")
    if symbol in _ORDER and type(a) is type(b) is str:
        return _ORDER[symbol](a, b)
    if symbol == "+" and _joins_text(a) and _joins_text(b):
        return binary("+", text_of(a), text_of(b))
    hint = ""
    if symbol == "+" and str in (type(a), type(b)):
        hint = " Make it a string with str."
    elif list in (type(a), type(b)):
        hint = " For arithmetic on an array, make it a tensor."
    raise DTypeError(f"{symbol} does not take {kind_of(a)} and {kind_of(b)}.{hint}")


def _joins_text(value: Any) -> bool:
    return isinstance(value, (str, *_NUMBERS)) or (isinstance(value, DENSE) and not value.shape)


def _on_numbers(symbol: str, a: Any, b: Any) -> Any:
    if symbol in _ARITHMETIC and Varying in (type(a), type(b)):
        # Worked out again before each run, by the same rules, so no new program is needed.
        x, y = (n if type(n) is Varying else Varying(partial(float, n)) for n in (a, b))
        if x.cost + y.cost <= _COSTLIEST_VARYING:
            result = Varying(lambda: _on_numbers(symbol, x.read(), y.read()), x.cost + y.cost)
            result.read()
            return result
    return ON_NUMBERS[symbol](fixed(a), fixed(b))


def _for_tensors(symbol: str, a: Any, b: Any) -> tuple[Any, Any]:
    """Integers stay integers beside whole numbers. Otherwise they become float64, not float32."""
    if any(isinstance(x, TENSORS) and is_inexact(x.dtype) for x in (a, b)):
        return live(a), live(b)
    a, b = fixed(a), fixed(b)
    is_exact = symbol != "/" and not (symbol == "**" and type(b) is float and b < 0)
    if is_exact and all(x.is_integer() for x in (a, b) if type(x) is float):
        return _beside_integers(a, b), _beside_integers(b, a)
    return _widened(a), _widened(b)


def _widened(value: Any) -> Any:
    return value.astype(ow.float64) if isinstance(value, DENSE) else value


def _beside_integers(value: Any, other: Any) -> Any:
    if type(value) is not float:
        return value
    # A Python integer would need a kernel for each value.
    return ow.tensor(int(value), ow.int64, other.device) if _is_int64(other) else int(value)


def _is_int64(value: Any) -> bool:
    return isinstance(value, ow.Tensor) and value.dtype == ow.int64 and not current.trace


def live(value: Any) -> Any:
    return value.live() if type(value) is Varying else value


def unary(symbol: str, value: Any) -> Any:
    if symbol == "!":
        return not truthy(value)
    if type(value) not in _NUMBERS and not isinstance(value, TENSORS):
        raise DTypeError(f"Prefix {symbol} does not take {kind_of(value)}.")
    if symbol == "+":
        return value
    return _on_numbers("*", value, -1.0) if type(value) is Varying else operator.neg(value)


def writing_to(tensor: Any) -> AbstractContextManager[None]:
    """A write to a parameter is a step of training, which gradients do not follow."""
    base = getattr(tensor, "_base", None)
    is_parameter = getattr(tensor if base is None else base, "_is_leaf_with_grad", False)
    return ow.no_grad() if is_parameter else nullcontext()


def update_in_place(symbol: str, tensor: ow.Tensor, other: Any) -> None:
    if not isinstance(other, _OPERANDS):
        raise DTypeError(f"{symbol}= does not take a tensor and {kind_of(other)}.")
    if not is_inexact(tensor.dtype) and type(other := fixed(other)) is float and other.is_integer():
        other = _beside_integers(other, tensor)
    with writing_to(tensor):
        _IN_PLACE[symbol](tensor, live(other))


def updated(symbol: str, old: Any, other: Any) -> Any:
    """The value after `old += other`."""
    if not isinstance(old, ow.Tensor):
        return binary(symbol, old, other)
    update_in_place(symbol, old, other)
    return old
