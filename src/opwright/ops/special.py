"""Special functions, as formulas of core ops. So they fuse, and have derivatives of any order."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

from opwright.frontend.primitive import primitive
from opwright.frontend.tensor import Array
from opwright.ir import dtypes, ops
from opwright.ir.node import Node, apply, cast, where
from opwright.ops.elementwise import compute

_HUGE = 2.0**27
"""From here on, `x * x + 1` is `x * x` in every dtype."""
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
_ASYMPTOTIC = 10
"""From here on, Stirling's series with those terms is exact in float64."""


def _log(x: Node) -> Node:
    return apply(ops.LOG, x)


def _arcsinh(x: Node) -> Node:
    size = where(x < 0, -x, x)  # Unlike `abs`, this has a slope at 0.
    square = size * size
    near = apply(ops.LOG1P, size + square / (1 + apply(ops.SQRT, 1 + square)))
    y = where(size > _HUGE, _log(size) + math.log(2), near)
    return where(x < 0, -y, y)


def _arccosh(x: Node) -> Node:
    near = apply(ops.LOG1P, x - 1 + apply(ops.SQRT, x - 1) * apply(ops.SQRT, x + 1))
    return where(x > _HUGE, _log(x) + math.log(2), near)


def _arctanh(x: Node) -> Node:
    return (apply(ops.LOG1P, x) - apply(ops.LOG1P, -x)) * 0.5


def _widely(formula: Callable[[Node], Node]) -> Callable[[Node], Node]:
    """For one whose terms cancel."""
    return lambda x: cast(formula(cast(x, dtypes.float64)), x.dtype)


def _polynomial(coefficients: Sequence[float], x: Node) -> Node:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _reduced(x: Node) -> tuple[Node, Node, Node]:
    """`x` reflected to 0 or more, that raised to where the series holds, and the angle of `x`."""
    positive = where(x < 0, 1 - x, x)
    large = where(positive < _ASYMPTOTIC, positive + _ASYMPTOTIC, positive)
    return positive, large, (x - apply(ops.ROUND, x)) * math.pi


def _lgamma(x: Node) -> Node:
    positive, z, angle = _reduced(x)
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    series = (z - 0.5) * _log(z) - z + math.log(math.tau) / 2 + _polynomial(terms, 1 / (z * z)) / z
    rising = math.prod((positive + k for k in range(1, _ASYMPTOTIC)), start=positive)
    y = series - where(positive < _ASYMPTOTIC, _log(rising), 0)
    y = where(x < 0, math.log(math.pi) - _log(abs(apply(ops.SIN, angle))) - y, y)
    y = where(x.equals(1) | x.equals(2), y - apply(ops.STOP_GRADIENT, y), y)
    return where(abs(x).equals(math.inf), math.inf, y)


def _digamma(x: Node) -> Node:
    positive, z, angle = _reduced(x)
    terms = [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))]
    series = _log(z) - 0.5 / z - _polynomial(terms, 1 / (z * z))
    steps = sum((1 / (positive + k) for k in range(1, _ASYMPTOTIC)), start=1 / positive)
    y = series - where(positive < _ASYMPTOTIC, steps, 0)
    reflected = y - math.pi * apply(ops.COS, angle) / apply(ops.SIN, angle)
    return where(x < 0, where(angle.equals(0), math.nan, reflected), y)


def _error_tail(x: Node, *, scaled: bool) -> Node:
    """Where `1 - erf` would cancel, Laplace's continued fraction takes over."""
    start, depth = (2, 24) if x.dtype == dtypes.float64 else (4, 4)
    wide = cast(x, dtypes.float64)
    square = wide * wide
    fraction = square + (2 * depth + 0.5)
    for k in range(depth, 0, -1):
        fraction = square + (2 * k - 1.5) - k * (k - 0.5) / fraction
    near = 1 - apply(ops.ERF, wide)
    far = where(wide > _HUGE, 1 / wide, wide / fraction) / math.sqrt(math.pi)
    if scaled:
        return cast(where(wide > start, far, near * apply(ops.EXP, square)), x.dtype)
    return cast(where(wide > start, far * apply(ops.EXP, -square), near), x.dtype)


def _bessel(x: Node, *, order: int, scaled: bool) -> Node:
    """The power series, whose terms are all positive, and beyond it Hankel's expansion."""
    start, count, far_count = (20, 40, 30) if x.dtype == dtypes.float64 else (10, 20, 14)
    wide = cast(x, dtypes.float64)
    size = abs(wide)
    terms = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(count)]
    near = _polynomial(terms, wide * wide * 0.25) * (wide * 0.5 if order else 1)
    ratios = (((2 * k - 1) ** 2 - 4 * order) / (8 * k) for k in range(1, far_count))
    far = _polynomial([*itertools.accumulate(ratios, operator.mul, initial=1.0)], 1 / size)
    far = (where(wide < 0, -far, far) if order else far) / apply(ops.SQRT, size * math.tau)
    if scaled:
        return cast(where(size > start, far, near * apply(ops.EXP, -size)), x.dtype)
    return cast(where(size > start, far * apply(ops.EXP, size), near), x.dtype)


@primitive
def arcsinh(x: Array) -> Array:
    """The inverse of `sinh`."""
    return compute("arcsinh", _arcsinh, x, kinds="f")


@primitive
def arccosh(x: Array) -> Array:
    """The inverse of `cosh`. NaN below 1."""
    return compute("arccosh", _arccosh, x, kinds="f")


@primitive
def arctanh(x: Array) -> Array:
    """The inverse of `tanh`. NaN outside -1 to 1."""
    return compute("arctanh", _arctanh, x, kinds="f")


@primitive
def lgamma(x: Array) -> Array:
    """The logarithm of the gamma function's magnitude."""
    return compute("lgamma", _widely(_lgamma), x, kinds="f")


@primitive
def digamma(x: Array) -> Array:
    """The derivative of `lgamma`."""
    return compute("digamma", _widely(_digamma), x, kinds="f")


@primitive
def erfc(x: Array) -> Array:
    """`1 - erf(x)`, accurate for large `x`."""
    return compute("erfc", functools.partial(_error_tail, scaled=False), x, kinds="f")


def erfcx(x: Array) -> Array:
    """`exp(x * x) * erfc(x)`."""
    return compute("erfcx", functools.partial(_error_tail, scaled=True), x, kinds="f")


def bessel_i(x: Array, *, order: int, scaled: bool) -> Array:
    """The modified Bessel function of order 0 or 1. If `scaled`, it is divided by `exp(abs(x))`."""
    return compute("bessel_i", functools.partial(_bessel, order=order, scaled=scaled), x, kinds="f")
