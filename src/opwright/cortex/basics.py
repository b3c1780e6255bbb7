"""The builtins for numbers, strings, arrays and dictionaries."""

import math
from collections.abc import Callable
from typing import Any

import opwright as ow
from opwright.cortex.native import Builtin, Native
from opwright.cortex.values import (
    TENSORS,
    array_of_range,
    check_length,
    kind_of,
    leaves_of,
    number,
    text_of,
    whole,
)
from opwright.errors import ArgumentError, DTypeError, ShapeError
from opwright.runtime.context import current

_KIND_NAMES: dict[type, str] = {str: "a string", list: "an array", dict: "a dictionary"}


def _needs(name: str, kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise DTypeError(f"{name} needs {_KIND_NAMES[kind]}, not {kind_of(value)}.")
    return value


def _print(*values: Any) -> None:
    if current.trace and current.trace.has_state:
        current.trace.defer(_print, *values, changes=())
    else:
        print(" ".join([text_of(x) for x in values]))


def _len(value: Any) -> float:
    if isinstance(value, TENSORS):
        if not value.shape:
            raise ShapeError("A tensor with no axes has no length.")
        return float(value.shape[0])
    if type(value) not in _KIND_NAMES:
        raise DTypeError(f"len does not take {kind_of(value)}.")
    return float(len(value))


def _range(start: Any, stop: Any = None, step: Any = 1.0) -> list[float]:
    return array_of_range(0.0, start, step) if stop is None else array_of_range(start, stop, step)


def _push(array: Any, value: Any) -> list[Any]:
    check_length(len(_needs("push", list, array)) + 1)
    return [*array, value]


def _pop(array: Any) -> Any:
    if not _needs("pop", list, array):
        raise ArgumentError("pop got an empty array.")
    return array[-1]


def _substring(text: Any, start: Any, count: Any) -> Any:
    first, length = whole(start, "The start"), whole(count, "The count")
    if first < 0 or length < 0:
        raise ArgumentError("substring needs a start and a count of 0 or more.")
    return _needs("substring", str, text)[first : first + length]


def _split(text: Any, separator: Any = None) -> list[str]:
    if separator is not None:
        _needs("split", str, separator)
    check_length(text.count(separator or "") if separator is not None else len(text) // 2)
    return list(text if separator == "" else text.split(separator))


def _sqrt(x: float) -> float:
    if x < 0:
        raise ArgumentError(f"{text_of(x)} has no square root.")
    return math.sqrt(x)


def rounded(x: float) -> float:
    fraction, integer = math.modf(x)
    return integer + math.copysign(abs(fraction) >= 0.5, x)


def _on_a_number(name: str, function: Callable[[float], float]) -> Builtin:
    def compute(x: Any) -> float:
        return function(number(x, f"The argument of {name}"))

    return _Either(name, compute, lambda args, _: isinstance(args[0], (list, *TENSORS)))


def _extreme(name: str, choose: Callable[[list[float]], float]) -> Builtin:
    def compute(*values: Any) -> float:
        items = values[0] if len(values) == 1 and type(values[0]) is list else values
        if not (numbers := [number(x, f"What {name} compares") for x in items]):
            raise ArgumentError(f"{name} needs at least one number.")
        return math.nan if any(map(math.isnan, numbers)) else choose(numbers)

    def wants_library(args: list[Any], keywords: dict[str, Any]) -> bool:
        if not any(isinstance(x, TENSORS) for x in leaves_of(args)):
            return bool(keywords)
        # Python would take `max[t, 0]` for an axis, and a reader of `max[a, b]` for a bound.
        if len(args) > 1:
            raise ArgumentError(
                f"{name} of a tensor takes its axis by name, as in {name}[t, axis: 0]. To "
                f"compare element by element, use {name}imum."
            )
        return True

    return _Either(name, compute, wants_library)


class _Either(Builtin):
    """A builtin that shares its name with a function of the library, and chooses by argument."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        wants_library: Callable[[list[Any], dict[str, Any]], bool],
    ) -> None:
        super().__init__(name, function)
        self._library, self._wants_library = Native(name, getattr(ow, name)), wants_library

    def bind(self, args: list[Any], keywords: dict[str, Any]) -> Any:
        try:
            return super().bind(args, keywords)
        except ArgumentError:
            return self._library.bind(args, keywords)

    def _call(self, args: list[Any], keywords: dict[str, Any]) -> Any:
        if not args or self._wants_library(args, keywords):
            return self._library.invoke(args, keywords)
        return self.function(*args, **keywords)


def _whole_part(rounding: Callable[[float], int]) -> Callable[[float], float]:
    return lambda x: float(rounding(x)) if math.isfinite(x) else x


PLAIN: dict[str, Callable[..., Any]] = {
    "print": _print,
    "str": lambda value: text_of(value),
    "len": _len,
    "range": _range,
    "keys": lambda dictionary: list(_needs("keys", dict, dictionary)),
    "values": lambda dictionary: list(_needs("values", dict, dictionary).values()),
    "push": _push,
    "pop": _pop,
    "substring": _substring,
    "upper": lambda text: _needs("upper", str, text).upper(),
    "lower": lambda text: _needs("lower", str, text).lower(),
}
"""None of these calls back into Cortex, so compiled code may call them directly."""
_NUMERIC: dict[str, Callable[[float], float]] = {
    "abs": abs,
    "sqrt": _sqrt,
    "floor": _whole_part(math.floor),
    "ceil": _whole_part(math.ceil),
    "round": rounded,
}
BASICS: dict[str, Builtin] = {
    **{name: Builtin(name, function) for name, function in PLAIN.items()},
    **{name: _on_a_number(name, function) for name, function in _NUMERIC.items()},
    "min": _extreme("min", min),
    "max": _extreme("max", max),
    "split": _Either("split", _split, lambda args, _: type(args[0]) is not str),
}
