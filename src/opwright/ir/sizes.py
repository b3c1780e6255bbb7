"""Symbolic sizes, which stand wherever an int does: in shapes, strides, indices and constants.

Arithmetic gives a new formula. A comparison answers for the present sizes, and the active
`Assumptions` note that. Whatever else needs a plain number gets one, and fixes the size.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from opwright.errors import TraceError
from opwright.ir import polynomials
from opwright.ir.assumptions import Assumptions, active
from opwright.ir.polynomials import Polynomial


class Size:
    __slots__ = ("_hash", "terms")
    __array_ufunc__ = None

    def __init__(self, terms: Polynomial) -> None:
        self.terms, self._hash = terms, hash(terms)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """So that `isinstance` answers as for the value."""
        return int

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return polynomials.text(self.terms)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Size, (self.terms,)

    def __index__(self) -> int:
        value = _assumptions().value(self.terms)
        _assumptions().is_zero(polynomials.add(self.terms, polynomials.constant(value), -1))
        return value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(operator.index(self), dtype)

    def __getattr__(self, name: str) -> Any:
        if not hasattr(int, name):
            raise AttributeError(f"'int' object has no attribute {name!r}")
        return self if name == "real" else getattr(operator.index(self), name)

    def __bool__(self) -> bool:
        return not _assumptions().is_zero(self.terms)

    def __neg__(self) -> Any:
        return sized(polynomials.add((), self.terms, -1))

    def __abs__(self) -> Any:
        return -self if _assumptions().is_negative(self.terms) else self

    def __pos__(self) -> Size:
        return self

    __ceil__ = __floor__ = __trunc__ = __pos__


def sized(terms: Polynomial) -> Any:
    number = polynomials.as_number(terms)
    return Size(terms) if number is None else number


def terms_of(size: Any) -> Polynomial:
    return size.terms if type(size) is Size else polynomials.constant(int(size))


def is_symbolic(value: Any) -> bool:
    return type(value) is Size


def estimate(size: Any) -> Any:
    """Its present value, for a choice that is right at any other too."""
    return _assumptions().value(size.terms) if type(size) is Size else size


def magnitude(size: int) -> int:
    """A key that puts a size before its multiples, and assumes nothing."""
    return abs(polynomials.far_out(terms_of(size))) if is_symbolic(size) else size


def outgrows(a: int, b: int) -> bool:
    """`a > b`. It is taken for granted if `a` has a higher power of the symbols."""
    return (is_symbolic(a) and magnitude(a) > 1_000 * magnitude(b)) or a > b


def exact_quotient(size: int, divisor: int) -> int | None:
    """None unless it leaves no remainder, whatever the symbols are."""
    if not (is_symbolic(size) or is_symbolic(divisor)):
        return None if size % divisor else size // divisor
    quotient, rest = polynomials.long_division(terms_of(size), terms_of(divisor))
    return None if rest else sized(quotient)


def divides(divisor: int, size: int) -> bool:
    return exact_quotient(size, divisor) is not None


def same(a: Any, b: Any) -> bool:
    """Whether two sizes or shapes are equal whatever the symbols are. It assumes nothing."""
    if active.assumptions is None:
        return bool(a == b)
    if type(a) is tuple:
        return len(a) == len(b) and all(map(same, a, b))
    return terms_of(a) == terms_of(b)


def _assumptions() -> Assumptions:
    if active.assumptions is None:
        raise TraceError("This length was read while a function was being traced, and kept.")
    return active.assumptions


def _floor_division(a: Polynomial, b: Polynomial) -> Polynomial:
    """A quotient of 0 or 1 is a plain number, since so much depends on those two."""
    assumptions = _assumptions()
    sign = -1 if assumptions.is_negative(b) else 1
    if assumptions.is_zero(b):
        raise ZeroDivisionError("integer division or modulo by zero")
    whole, rest = polynomials.long_division(a, b)
    if not rest:
        return whole
    if abs(more := assumptions.value(rest) // assumptions.value(b)) > 1:
        return polynomials.floor_division(a, b)
    left = polynomials.add(rest, b, -more)
    for bound in (left, polynomials.add(left, b, -1)):
        assumptions.is_negative(polynomials.add((), bound, sign))
    return polynomials.add(whole, polynomials.constant(more))


def _is_equal(a: Polynomial, b: Polynomial) -> bool:
    if a == b:
        return True
    is_special = polynomials.as_number(b) in (0, 1)
    assumptions = _assumptions()
    return (is_special or assumptions.is_exact) and assumptions.is_zero(polynomials.add(a, b, -1))


def _is_less(a: Polynomial, b: Polynomial) -> bool:
    """Code that has found a length to be under 2 goes on to treat it as a plain 0 or 1."""
    for size, bound in ((a, b), (b, a)):
        if polynomials.as_number(bound) in (0, 1, 2) and _assumptions().value(size) in (0, 1):
            operator.index(sized(size))
    return _assumptions().is_negative(polynomials.add(a, b, -1))


def _modulo(a: Polynomial, b: Polynomial) -> Polynomial:
    return polynomials.add(a, polynomials.multiply(_floor_division(a, b), b), -1)


_ON_TERMS: dict[str, Callable[[Polynomial, Polynomial], Any]] = {
    "add": lambda a, b: sized(polynomials.add(a, b)),
    "sub": lambda a, b: sized(polynomials.add(a, b, -1)),
    "mul": lambda a, b: sized(polynomials.multiply(a, b)),
    "floordiv": lambda a, b: sized(_floor_division(a, b)),
    "mod": lambda a, b: sized(_modulo(a, b)),
    "divmod": lambda a, b: (sized(_floor_division(a, b)), sized(_modulo(a, b))),
    "eq": _is_equal,
    "ne": lambda a, b: not _is_equal(a, b),
    "lt": _is_less,
    "gt": lambda a, b: _is_less(b, a),
    "le": lambda a, b: not _is_less(b, a),
    "ge": lambda a, b: not _is_less(a, b),
}
_ROUNDED_FOR = {"lt": math.ceil, "ge": math.ceil, "le": math.floor, "gt": math.floor}
"""Beside a whole number, a fraction compares as its neighbour does."""


def _operator(name: str, *, is_reflected: bool) -> Callable[[Size, Any], Any]:
    on_terms, on_numbers = _ON_TERMS.get(name), getattr(operator, f"__{name}__", divmod)
    order = -1 if is_reflected else 1

    def method(self: Size, other: Any) -> Any:
        kind = type(other)
        if kind is float and name in _ROUNDED_FOR:
            if not math.isfinite(other):
                return on_numbers(0, other)
            other, kind = _ROUNDED_FOR[name](other), int
        if on_terms and (kind is Size or issubclass(kind, int | np.integer)):
            return on_terms(*(self.terms, terms_of(other))[::order])
        if name == "pow" and kind is int and not is_reflected and 0 <= other <= 4:
            return math.prod([self] * other)
        if kind is Size or issubclass(kind, int | float | complex | np.generic | np.ndarray):
            other = operator.index(other) if kind is Size else other
            return on_numbers(*(operator.index(self), other)[::order])
        return NotImplemented

    return method


def _on_the_value(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *rest: function(operator.index(self), *rest)


for _name in (*_ON_TERMS, "truediv", "pow", "lshift", "rshift", "and", "or", "xor"):
    setattr(Size, f"__{_name}__", _operator(_name, is_reflected=False))
    if hasattr(int, f"__r{_name}__"):
        setattr(Size, f"__r{_name}__", _operator(_name, is_reflected=True))
for _function in (int, float, complex, str, format, round, operator.invert):
    setattr(Size, f"__{_function.__name__}__", _on_the_value(_function))
