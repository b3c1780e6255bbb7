"""Special functions, as formulas of core ops. So they fuse, and have derivatives of any order."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

from opwright.autodiff.rules import chain
from opwright.errors import ArgumentError
from opwright.frontend.tensor.tensor import Array
from opwright.frontend.tracing.primitive import primitive
from opwright.ir import build, dtypes, ops
from opwright.ir.dtypes import DType
from opwright.ir.node import Node, apply, cast, where
from opwright.ops.checks import at_least
from opwright.ops.elementwise import compute

_HUGE = 2.0**27
"""From here on, `x * x + 1` is `x * x` in every dtype."""
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
_ASYMPTOTIC = 10
"""From here on, Stirling's series with those terms is exact in float64."""
_WINITZKI = 0.147
_HIGHEST_ORDER = 170
"""Its factorial is the last that a float holds."""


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


def _hurwitz(s: Node, q: Node, inverse_power: Callable[[Node], Node]) -> Node:
    """The sum of `(q + k) ** -s` over all `k`. Euler and Maclaurin's formula gives its tail."""

    def from_positive(q: Node) -> Node:
        z = q + _ASYMPTOTIC
        tail, term = z / (s - 1) + 0.5, s / z
        for k, b in enumerate(_BERNOULLI, 1):
            tail += term * (b / math.factorial(2 * k))
            term *= (s + (2 * k - 1)) * (s + 2 * k) / (z * z)
        tail = where(q.equals(math.inf), 0, tail * inverse_power(z))
        return sum((inverse_power(q + k) for k in reversed(range(_ASYMPTOTIC))), start=tail)

    # The negative terms are those of two other sums, but for their sign.
    fraction, half = q - apply(ops.FLOOR, q), s * 0.5
    negative = from_positive(1 - fraction) - from_positive(1 - apply(ops.MIN, q, 0))
    negative = where(half.equals(apply(ops.FLOOR, half)), negative, -negative)
    return from_positive(where(q < 0, fraction, abs(q))) + where(q < 0, negative, 0)


def _zeta(s: Node, q: Node) -> Node:
    dtype, s, q = s.dtype, cast(s, dtypes.float64), cast(q, dtypes.float64)
    y = _hurwitz(s, q, lambda x: apply(ops.EXP, -s * _log(x)))
    y = where((q < 0) & s.differs(apply(ops.FLOOR, s)), math.nan, y)
    y = where(s.equals(1) | ((q <= 0) & q.equals(apply(ops.FLOOR, q))), math.inf, y)
    return cast(where(s < 1, math.nan, y), dtype)


def _polygamma(order: int, x: Node) -> Node:
    def inverse_power(x: Node) -> Node:
        y = inverse = 1 / x
        for digit in f"{order + 1:b}"[1:]:
            y = y * y * inverse if digit == "1" else y * y
        return y

    scale = math.gamma(order + 1) * (1 if order % 2 else -1)
    return _hurwitz(x.like(order + 1), x, inverse_power) * scale


def _erfc_parts(x: Node, dtype: DType) -> tuple[Node, Node, Node]:
    """Whether `1 - erf(x)` would cancel for `dtype`, `erf(x)`, and Laplace's fraction for erfcx."""
    start, depth = (2, 24) if dtype == dtypes.float64 else (4, 4)
    square = x * x
    fraction = square + (2 * depth + 0.5)
    for k in range(depth, 0, -1):
        fraction = square + (2 * k - 1.5) - k * (k - 0.5) / fraction
    return x > start, apply(ops.ERF, x), where(x > _HUGE, 1 / x, x / fraction) / math.sqrt(math.pi)


def _error_tail(x: Node, *, scaled: bool) -> Node:
    wide = cast(x, dtypes.float64)
    is_far, erf, far = _erfc_parts(wide, x.dtype)
    if scaled:
        return cast(where(is_far, far, (1 - erf) * apply(ops.EXP, wide * wide)), x.dtype)
    return cast(where(is_far, far * apply(ops.EXP, -(wide * wide)), 1 - erf), x.dtype)


def _inverse_erf(x: Node, tail: Node, dtype: DType) -> Node:
    """`tail` is `1 - abs(x)`, with all its digits. Newton's method refines Winitzki's estimate."""
    size = abs(x)
    wanted = where(size < 0.5, apply(ops.LOG1P, -size), _log(tail))
    inner = where(size < 0.5, apply(ops.LOG1P, -(size * size)), wanted + apply(ops.LOG1P, size))
    middle = inner * 0.5 + 2 / (math.pi * _WINITZKI)
    y = apply(ops.SQRT, abs(apply(ops.SQRT, middle * middle - inner / _WINITZKI) - middle))
    # The logarithm of erfc is almost a parabola, so each step doubles the digits.
    for _ in range(3 if dtype == dtypes.float64 else 2):
        is_far, erf, far = _erfc_parts(y, dtype)
        reached = where(is_far, _log(far) - y * y, apply(ops.LOG1P, -erf))
        erfcx = where(is_far, far, (1 - erf) * apply(ops.EXP, y * y))
        y += (reached - wanted) * erfcx * (math.sqrt(math.pi) / 2)
    y = where(tail.equals(0), math.inf, y)
    return build.custom([where(x < 0, -y, y)], [x], _ERFINV_GRADIENT)[0]


_ERFINV_GRADIENT = build.NamedRule(
    "erfinv", lambda g, y: chain(g, apply(ops.EXP, y * y) * (math.sqrt(math.pi) / 2))
)


def _erfinv(x: Node) -> Node:
    wide = cast(x, dtypes.float64)
    return cast(_inverse_erf(wide, 1 - abs(wide), x.dtype), x.dtype)


def _ndtri(p: Node) -> Node:
    wide = cast(p, dtypes.float64)
    y = _inverse_erf(wide * 2 - 1, apply(ops.MIN, wide, 1 - wide) * 2, p.dtype)
    return cast(y * math.sqrt(2), p.dtype)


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


@primitive
def polygamma(n: int, x: Array) -> Array:
    """The derivative of order `n` of `digamma`."""
    if at_least("polygamma", "n", n, 0) > _HIGHEST_ORDER:
        raise ArgumentError(f"polygamma takes an order of at most {_HIGHEST_ORDER}, not {n}.")
    formula = functools.partial(_polygamma, n) if n else _digamma
    return compute("polygamma", _widely(formula), x, kinds="f")


@primitive
def erfinv(x: Array) -> Array:
    """The inverse of `erf`. NaN outside -1 to 1."""
    return compute("erfinv", _erfinv, x, kinds="f")


def ndtri(p: Array) -> Array:
    """The quantiles of the standard normal distribution."""
    return compute("ndtri", _ndtri, p, kinds="f")


def zeta(s: Array, q: Array) -> Array:
    """Hurwitz's zeta function."""
    return compute("zeta", _zeta, s, q, kinds="f")


def erfcx(x: Array) -> Array:
    """`exp(x * x) * erfc(x)`."""
    return compute("erfcx", functools.partial(_error_tail, scaled=True), x, kinds="f")


def bessel_i(x: Array, *, order: int, scaled: bool) -> Array:
    """The modified Bessel function of order 0 or 1. If `scaled`, it is divided by `exp(abs(x))`."""
    return compute("bessel_i", functools.partial(_bessel, order=order, scaled=scaled), x, kinds="f")
