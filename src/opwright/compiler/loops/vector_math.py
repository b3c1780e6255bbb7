"""Transcendental functions as plain arithmetic in kernel IR, once for every target.

Each reduces its argument to a small range and evaluates a polynomial there. The polynomials are
fitted by `tools/fit_polynomials.py`. NaN passes through all of them.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from opwright.compiler.loops.polynomials import ERF_SPLIT, LN2, PI, POLYNOMIALS
from opwright.compiler.schedule.kernel import LDEXP, LIBRARY
from opwright.ir import dtypes, ops
from opwright.ir.node import Node, Operand, apply, bitcast, cast, const, where
from opwright.ir.rewrite import Rules

RULES = Rules()
WITH_LDEXP = Rules()
"""For targets on which that is one instruction. The results are the same, bit for bit."""


class _Format:
    """The facts about one floating-point dtype that the functions need."""

    def __init__(self, name: str, integer: dtypes.DType, largest_angle: float) -> None:
        info = np.finfo(name)
        self.integer = integer
        self.bits = info.bits
        self.fraction_bits = info.nmant
        self.bias = info.maxexp - 1
        self.smallest_normal = float(info.smallest_normal)
        self.overflow = (info.maxexp + 0.25) * math.log(2)
        self.underflow = (info.minexp - info.nmant - 1) * math.log(2)
        # Adding this rounds to an integer, and leaves that integer in the low bits.
        self.rounder = 1.5 * 2.0**info.nmant
        self.largest_angle = largest_angle
        self.polynomials, self.ln2, self.pi = POLYNOMIALS[name], LN2[name], PI[name]


_FORMATS = {
    dtypes.float32: _Format("float32", dtypes.int32, 1e5),
    dtypes.float64: _Format("float64", dtypes.int64, 1e9),
}


def _fma(a: Operand, b: Operand, c: Operand) -> Node:
    return apply(ops.FMA, a, b, c)


def _polynomial(x: Node, name: str) -> Node:
    *lower, highest = _FORMATS[x.dtype].polynomials[name]
    total = x.like(highest)
    for coefficient in reversed(lower):
        total = _fma(total, x, coefficient)
    return total


def _minus_multiple(x: Node, count: Node, parts: Sequence[float]) -> Node:
    """`x - count * c`, for a constant given in parts of falling size so that no digit is lost."""
    for part in parts:
        x = _fma(count, -part, x)
    return x


def _at_most(x: Node, limit: float) -> Node:
    return where(x > limit, limit, x)


def with_sign_of(magnitude: Node, x: Node) -> Node:
    form = _FORMATS[x.dtype]
    sign = bitcast(x, form.integer) & -(1 << form.bits - 1)
    return bitcast(bitcast(magnitude, form.integer) | sign, x.dtype)


def _power_of_two(exponent: Node, dtype: dtypes.DType) -> Node:
    form = _FORMATS[dtype]
    return bitcast((exponent + form.bias) << form.fraction_bits, dtype)


def _split_exponential(x: Node) -> tuple[Node, Node]:
    """An integer n and a small p with exp(x) = 2**n * (1 + p)."""
    form = _FORMATS[x.dtype]
    shifted = _fma(x, 1 / math.log(2), form.rounder)
    r = _minus_multiple(x, shifted - form.rounder, form.ln2)
    return _rounded_integer(shifted), _small_expm1(r)


def _rounded_integer(shifted: Node) -> Node:
    form = _FORMATS[shifted.dtype]
    rounder_bits = int(np.array(form.rounder, shifted.dtype).view(form.integer))
    return bitcast(shifted, form.integer) - rounder_bits


def _small_expm1(r: Node) -> Node:
    return _fma(r * r, _polynomial(r, "exp"), r)


def _scaled(n: Node, p: Node) -> Node:
    """2**n * (1 + p). Two factors reach the subnormal and the largest numbers; one could not."""
    form = _FORMATS[p.dtype]
    both = n + 2 * form.bias
    first = (both >> 1) << form.fraction_bits
    half, rest = (bitcast(x, p.dtype) for x in (first, (both << form.fraction_bits) - first))
    return _fma(p, half, half) * rest


def _scaled_by_ldexp(n: Node, p: Node) -> Node:
    return Node(LDEXP, (p + 1, n), (), p.dtype)


@WITH_LDEXP.on(ops.EXP)
def quick_exp(node: Node) -> Node | None:
    return _exp(node.inputs[0], _scaled_by_ldexp) if node.dtype == dtypes.float32 else None


@RULES.on(ops.EXP)
def exp(node: Node) -> Node:
    return _exp(node.inputs[0], _scaled)


def _exp(x: Node, scaled: Callable[[Node, Node], Node]) -> Node:
    form = _FORMATS[x.dtype]
    # Underflowing to zero by arithmetic is very slow on some CPUs, and masks make it common.
    vanishes = x < form.underflow
    n, p = _split_exponential(where(vanishes, 0, _at_most(x, form.overflow)))
    return where(vanishes, 0, scaled(n, p))


@RULES.on(ops.EXP2)
def exp2(node: Node) -> Node:
    (x,) = node.inputs
    form = _FORMATS[x.dtype]
    vanishes = x < -form.bias - form.fraction_bits
    x = where(vanishes, 0, _at_most(x, form.bias + 2))
    shifted = x + form.rounder
    r = (x - (shifted - form.rounder)) * math.log(2)
    return where(vanishes, 0, _scaled(_rounded_integer(shifted), _small_expm1(r)))


@RULES.on(ops.SINH, ops.COSH)
def hyperbolic(node: Node) -> Node:
    """From half of exp(|x|), which is still finite where the whole is not."""
    (x,) = node.inputs
    n, p = _split_exponential(_at_most(abs(x), _FORMATS[x.dtype].overflow + 1))
    half = _scaled(n - 1, p)
    if node.op is ops.COSH:
        return half + 0.25 / half
    scale = _power_of_two(n & 1, x.dtype)
    grown = _fma(p, scale, scale - 1)
    near_zero = _fma(grown * grown / (grown + 1), -0.5, grown)
    return with_sign_of(where(abs(x) < 1, near_zero, half - 0.25 / half), x)


@RULES.on(ops.EXPM1)
def expm1(node: Node) -> Node:
    (x,) = node.inputs
    n, p = _split_exponential(where(x < -40, -40, _at_most(x, _FORMATS[x.dtype].overflow)))
    half = _power_of_two(n - 1, x.dtype)
    return where(n.equals(0), p, _fma(p, half, half - 0.5) * 2)


@RULES.on(ops.TANH)
def tanh(node: Node) -> Node:
    (x,) = node.inputs
    n, p = _split_exponential(_at_most(abs(x), 20) * 2)
    scale = _power_of_two(n, x.dtype)
    grown = _fma(p, scale, scale - 1)
    return with_sign_of(grown / (grown + 2), x)


@RULES.on(ops.LOG, ops.LOG2)
def log(node: Node) -> Node:
    (x,) = node.inputs
    form = _FORMATS[x.dtype]
    subnormal = x < form.smallest_normal
    bits = bitcast(where(subnormal, x * 2.0**form.bits, x), form.integer)
    # x = 2**exponent * (1 + f), with 1 + f between the square roots of 1/2 and of 2.
    lowest = int(np.array(math.sqrt(0.5), x.dtype).view(form.integer))
    shift = (bits - lowest) >> form.fraction_bits
    f = bitcast(bits - (shift << form.fraction_bits), x.dtype) - 1
    exponent = cast(cast(shift, dtypes.int32), x.dtype)
    exponent = where(subnormal, exponent - form.bits, exponent)
    s = f / (f + 2)
    near_one = _fma(s, _fma(s * s, _polynomial(s * s, "log"), -f), f)
    if node.op is ops.LOG2:
        ordinary = _fma(near_one, 1 / math.log(2), exponent)
    else:
        ordinary = _fma(exponent, form.ln2[0], _fma(exponent, form.ln2[1], near_one))
    special = where(x < 0, math.nan, where(x.equals(0), -math.inf, x))
    return where((x > 0) & (x < math.inf), ordinary, special)


@RULES.on(ops.LOG1P)
def log1p(node: Node) -> Node:
    (x,) = node.inputs
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return apply(ops.LOG, rounded) + where((rounded > 0) & (x < math.inf), lost, 0)


@RULES.on(ops.SIN, ops.COS)
def sine(node: Node) -> Node:
    """sin(r + n pi) is ±sin(r), and the cosine is the same half a turn of n along."""
    (x,) = node.inputs
    form = _FORMATS[x.dtype]
    if node.op is ops.SIN:
        shifted = _fma(x, 1 / math.pi, form.rounder)
        turns = shifted - form.rounder
    else:
        shifted = _fma(x, 1 / math.pi, 0.5) + form.rounder
        turns = shifted - form.rounder - 0.5
    r = _minus_multiple(x, turns, form.pi)
    value = _fma(r * r * r, _polynomial(r * r, "sin"), r)
    flip = bitcast(shifted, form.integer) << form.bits - 1
    value = bitcast(bitcast(value, form.integer) ^ flip, x.dtype)
    # A huge angle needs hundreds of digits of pi, which the C library has.
    return Node(LIBRARY, (abs(x) > form.largest_angle, value, x), (), x.dtype, node.op.name)


@RULES.on(ops.ATAN2)
def arctangent(node: Node) -> Node:
    """The angle within the first eighth of a turn, then reflected to where the point is."""
    y, x = node.inputs
    form = _FORMATS[x.dtype]
    steep = abs(y) > abs(x)
    low, high = where(steep, abs(x), abs(y)), where(steep, abs(y), abs(x))
    slope = low / high
    angle = _fma(slope * slope * slope, _polynomial(slope * slope, "atan"), slope)
    angle = where(low.equals(high), where(low > 0, x.like(math.pi / 4), 0), angle)
    behind = bitcast(x, form.integer) < 0
    half_turns = where(steep, 0.5, cast(behind, x.dtype))
    angle = _fma(half_turns, form.pi[1], where(steep ^ behind, -angle, angle))
    angle = _fma(half_turns, form.pi[0], angle)
    return with_sign_of(angle, y)


@RULES.on(ops.ERF)
def erf(node: Node) -> Node:
    (x,) = node.inputs
    size = _at_most(abs(x), 4 if x.dtype == dtypes.float32 else 6)
    near_zero = _fma(size, _polynomial(size * size, "erf"), size)
    n, p = _split_exponential(_polynomial(where(size < ERF_SPLIT, 0, size - ERF_SPLIT), "log_erfc"))
    scale = _power_of_two(n, x.dtype)
    return with_sign_of(where(size < ERF_SPLIT, near_zero, _fma(-p, scale, 1 - scale)), x)


@RULES.on(ops.POW)
def power(node: Node) -> Node:
    """exp(y log x) loses digits, so float32 works in float64, and float64 asks the C library."""
    x, y = node.inputs
    if x.dtype == dtypes.float64:
        return Node(LIBRARY, (const(True, dtypes.boolean), x, x, y), (), x.dtype, "pow")
    logarithm = apply(ops.LOG, cast(abs(x), dtypes.float64))
    size = cast(apply(ops.EXP, logarithm * cast(y, dtypes.float64)), x.dtype)
    size = where(y.equals(0) | abs(x).equals(1), 1, size)
    whole = apply(ops.FLOOR, y).equals(y)
    odd = whole & apply(ops.FLOOR, y * 0.5).differs(y * 0.5)
    undefined = (x < 0) & (x > -math.inf) & (whole ^ True)
    return where(undefined, math.nan, where(odd, with_sign_of(size, x), size))
