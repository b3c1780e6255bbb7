"""Cortex values are Python's floats, strings, booleans, None, lists and dicts, and library objects.

Lists and dicts are shared until one holder writes to them: see `access.owned`.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opwright.errors import ArgumentError, DTypeError, TraceError
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.transforms.lazy import Lazy
from opwright.nn import Module
from opwright.ops.sparse import SparseTensor
from opwright.runtime.context import current, follow, guard, live_setting

LONGEST_ARRAY = 20_000_000
LONGEST_STRING = 200_000_000
DEEPEST_DATA = 1000
DENSE = (Tensor, Lazy)
TENSORS = (Tensor, Lazy, SparseTensor)


class Varying:
    """A number inside `jit`, which may differ on the next call. `read` gives it for this one."""

    __slots__ = ("cost", "read")

    def __init__(self, read: Callable[[], float], cost: int = 1) -> None:
        self.read, self.cost = read, cost

    def fixed(self) -> float:
        """Its value. The compiled program then serves only for that one."""
        guard(self, lambda: repr(self.read()))
        return self.read()

    def live(self) -> Any:
        """As an input of the compiled program."""
        return live_setting(self, self.read)


def followed(value: Any) -> Any:
    """Shows a trace the library's objects in a variable, such as layers and optimizers."""
    for leaf in leaves_of(value) if current.watch else ():
        if not isinstance(leaf, TENSORS):
            follow(leaf)
    return value


def fixed(value: Any) -> Any:
    return value.fixed() if type(value) is Varying else value


_KINDS: list[tuple[Any, str]] = [
    (bool, "a boolean"),
    (float | Varying, "a number"),
    (str, "a string"),
    (type(None), "null"),
    (list, "an array"),
    (dict, "a dictionary"),
    (DENSE, "a tensor"),
    (SparseTensor, "a sparse tensor"),
    (slice, "a slice"),
]


def kind_of(value: Any) -> str:
    for kind, name in _KINDS:
        if isinstance(value, kind):
            return name
    is_function = callable(value) and not isinstance(value, Module)
    return "a function" if is_function else f"an object ({type(value).__name__})"


def number(value: Any, what: str) -> float:
    """A tensor with no axes serves too."""
    if type(value) is float:
        return value
    if type(value) is Varying:
        return value.fixed()
    if isinstance(value, DENSE) and not value.shape:
        return float(value)
    raise DTypeError(f"{what} must be a number, not {kind_of(value)}.")


def whole(value: Any, what: str) -> int:
    found = value if type(value) is float else number(value, what)
    if not found.is_integer():
        raise ArgumentError(f"{what} must be a whole number, not {text_of(found)}.")
    return math.trunc(found)


def check_length(length: float) -> None:
    if length > LONGEST_ARRAY:
        raise ArgumentError(f"An array holds at most {LONGEST_ARRAY:,} items. Use a tensor.")


def check_text(length: int) -> None:
    if length > LONGEST_STRING:
        raise ArgumentError(f"A string holds at most {LONGEST_STRING:,} characters.")


def _check_depth(depth: int) -> None:
    if depth > DEEPEST_DATA:
        raise ArgumentError(f"This value is nested more than {DEEPEST_DATA:,} deep.")


def counted(start: Any, stop: Any, step: Any = 1.0) -> tuple[int, range | Iterator[float]]:
    """The length of a range, and its numbers as they are needed. Whole ones are integers."""
    first, end, stride = (number(x, "Each part of a range") for x in (start, stop, step))
    if not stride or not all(map(math.isfinite, (first, end, stride, (end - first) / stride))):
        raise ArgumentError("A range needs finite ends, and a step other than 0.")
    length = max(0, math.ceil((end - first) / stride))
    if length and (first + (length - 1) * stride - end) * stride >= 0:  # It was rounded up.
        length -= 1
    if first.is_integer() and stride.is_integer():
        return length, range(int(first), int(first) + length * int(stride), int(stride))
    return length, (first + n * stride for n in range(length))


def array_of_range(start: Any, stop: Any, step: Any = 1.0) -> list[float]:
    length, numbers = counted(start, stop, step)
    check_length(length)
    return list(map(float, numbers))


def truthy(value: Any) -> bool:
    if isinstance(value, TENSORS) and (isinstance(value, SparseTensor) or value.size != 1):
        raise DTypeError(
            f"A tensor of shape {value.shape} is neither true nor false. Use any or all."
        )
    return bool(fixed(value))


def equal(a: Any, b: Any, depth: int = 0) -> bool:
    a, b = fixed(a), fixed(b)
    if isinstance(a, DENSE) and isinstance(b, DENSE):
        return a.shape == b.shape and bool((a == b).all())
    if type(a) is not type(b):
        return False
    if isinstance(a, SparseTensor):
        raise DTypeError("Sparse tensors are not compared. Use .to_dense[].")
    if type(a) not in (list, dict):
        return bool(a == b)
    _check_depth(depth)
    if a is b:
        return True
    if len(a) != len(b) or (type(a) is dict and a.keys() != b.keys()):
        return False
    for key in a if type(a) is dict else range(len(a)):
        if not equal(a[key], b[key], depth + 1):
            return False
    return True


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """A copy with each leaf changed. Shared parts count each time, so its size is bounded."""
    seen = 0

    def visit(part: Any, depth: int) -> Any:
        nonlocal seen
        if type(part) not in (list, dict):
            return change(part)
        _check_depth(depth)
        check_length(seen := seen + len(part))
        if type(part) is dict:
            return {key: visit(x, depth + 1) for key, x in part.items()}
        return [visit(x, depth + 1) for x in part]

    return visit(value, 0)


def leaves_of(value: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, value)
    return found


def text_of(value: Any, depth: int = 0) -> str:
    if type(value) is str:
        return value
    if type(value) is float or type(value := fixed(value)) is float:
        if value.is_integer() and abs(value) < 1e15:
            return str(math.trunc(value))
        return np.format_float_positional(value, trim="-")
    if type(value) in (list, dict):
        return _text_of_items(value, depth)
    if value is None or type(value) is bool:
        return "null" if value is None else str(value).lower()
    if isinstance(value, Tensor) and value._array is None:
        raise TraceError("A tensor has no text while its function is compiled. Pass it to print.")
    has_text = any("__repr__" in vars(kind) for kind in type(value).__mro__[:-1])
    return str(value) if has_text else f"<{type(value).__name__}>"


def _text_of_items(items: Any, depth: int) -> str:
    _check_depth(depth)
    pieces, length, is_array = [], 0, type(items) is list
    for item in items:
        if is_array:
            pieces.append(text_of(item, depth + 1))
        else:
            pieces.append(f"{quoted(item)}: {text_of(items[item], depth + 1)}")
        check_text(length := length + len(pieces[-1]) + 2)
    return ("[{}]" if is_array else "{{{}}}").format(", ".join(pieces))


def quoted(key: Any) -> str:
    return f'"{key}"' if type(key) is str else text_of(key)
