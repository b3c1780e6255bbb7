"""Arithmetic, comparisons and functions of single elements. All broadcast as in NumPy."""

import builtins
import functools
import math
from collections.abc import Callable
from typing import Any

from opwright.errors import DTypeError
from opwright.frontend.tensor.methods import METHODS
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tracing.primitive import primitive
from opwright.frontend.tracing.trace import node_of, wrap
from opwright.ir import build, dtypes, ops
from opwright.ir import node as ir
from opwright.ir.dtypes import default_dtype
from opwright.ir.node import Node, Shape, apply, cast
from opwright.ir.ops import Op
from opwright.ops.checks import common_shape, method, promoted, tested, unrounded
from opwright.ops.complex import exponential, magnitude, over, same, times
from opwright.runtime.array_libraries import library_of
from opwright.runtime.context import recordable

_LARGEST_UNROLLED_POWER = 16
_CHOOSERS = ("a comparison", "maximum", "minimum")
_JUMPING = ("a comparison", "ceil", "floor", "floor_divide", "remainder", "round", "sign")


def compute(
    name: str, how: Op | Callable[..., Node], *values: Array, kinds: str = "fiub"
) -> Tensor:
    """Promotes and broadcasts. `kinds` are the dtype kinds taken; without "i", integers convert."""
    if name in _JUMPING:
        values = tuple(map(tested, values))
    nodes, weak = promoted(values, to_float="i" not in kinds, exact=name in _CHOOSERS)
    if dtypes.kind(nodes[0].dtype) not in kinds:
        raise DTypeError(f"{name} does not take {nodes[0].dtype} arrays.")
    shape = common_shape(name, [node.shape for node in nodes])
    nodes = [_spread(node, shape) for node in nodes]
    result = apply(how, *nodes) if isinstance(how, Op) else how(*nodes)
    return wrap(result, weak=weak and result.is_inexact)


def _spread(x: Node, shape: Shape) -> Node:
    """Constants stay in plain sight, such as a power's exponent or a real number's zero part."""
    if x.op is ops.COMPLEX:
        return ir.make_complex(*(_spread(part, shape) for part in x.inputs))
    return ir.const(x.attr, x.dtype, shape) if x.op is ops.CONST else build.broadcast(x, shape)


@method
@primitive
def add(x1: Array, x2: Array) -> Array:
    """`x1 + x2`. Booleans are or-ed, and integers wrap around."""
    return compute("add", ops.ADD, x1, x2, kinds="cfiub")


@method
@primitive
def subtract(x1: Array, x2: Array) -> Array:
    """`x1 - x2`. Integers wrap around, and two booleans are refused."""
    return compute("subtract", ops.SUB, x1, x2, kinds="cfiu")


@method
@primitive
def multiply(x1: Array, x2: Array) -> Array:
    """`x1 * x2`. Booleans are and-ed, and integers wrap around."""
    return compute("multiply", times, x1, x2, kinds="cfiub")


@primitive
def add_scaled(x1: Array, x2: Array, alpha: Array, *, subtracts: bool = False) -> Array:
    """`x1 + alpha * x2`, where the product is taken in the dtype of the sum."""
    dtype = promoted((x1, x2))[0][0].dtype
    if isinstance(x2, Tensor) and not x2._weak and x2.dtype != dtype:
        x2 = unrounded(x2, dtype)
    return (subtract if subtracts else add)(x1, multiply(x2, alpha))


METHODS["add_scaled"] = functools.partial(add_scaled)  # As an op, it would join the catalogue.


@method
@primitive
def divide(x1: Array, x2: Array) -> Array:
    """`x1 / x2`. Integers give float32; `floor_divide` keeps them whole."""
    return compute("divide", over, x1, x2, kinds="cf")


def _overshoots(rest: Node, divisor: Node) -> Node:
    """Whether truncating division went toward zero where flooring goes away from it."""
    return rest.differs(0) & (rest < 0).differs(divisor < 0)


def _floor_divide(a: Node, b: Node) -> Node:
    rest = apply(ops.REM, a, b)
    step_down = cast(_overshoots(rest, b), a.dtype)
    if not a.is_float:
        return a / b - step_down
    return apply(ops.ROUND, ir.where(b.equals(0), a, a - rest) / b) - step_down


def _remainder(a: Node, b: Node) -> Node:
    rest = apply(ops.REM, a, b)
    return ir.where(_overshoots(rest, b), rest + b, rest)


@method
@primitive
def floor_divide(x1: Array, x2: Array) -> Array:
    """Rounds toward minus infinity. An integer divided by zero gives 0."""
    return compute("floor_divide", _floor_divide, x1, x2, kinds="fiu")


@method
@primitive
def remainder(x1: Array, x2: Array) -> Array:
    """Has the sign of `x2`. The remainder of an integer by zero is 0."""
    return compute("remainder", _remainder, x1, x2, kinds="fiu")


@primitive
def fmod(x1: Array, x2: Array) -> Array:
    """The remainder that has the sign of `x1`, as in C."""
    return compute("fmod", ops.REM, x1, x2, kinds="fiu")


def _whole_power(base: Node, exponent: int) -> Node:
    if exponent < 2:
        return base if exponent else base.like(1)
    root = _whole_power(base, exponent // 2)
    return times(times(root, root), base) if exponent % 2 else times(root, root)


def _integer_power(base: Node, exponent: Node) -> Node:
    """By squaring. A negative power rounds to 0, unless the base is 1 or -1."""
    result, square = base.like(1), base
    for bit in range(8 * base.dtype.itemsize):
        result = ir.where(((exponent >> bit) & 1).differs(0), result * square, result)
        square *= square
    return ir.where((exponent < 0) & builtins.abs(base).differs(1), 0, result)


def _power(base: Node, exponent: Node) -> Node:
    fixed = exponent.attr if exponent.op is ops.CONST else math.nan
    if base.is_complex:
        if fixed.imag or fixed.real % 1 != 0:
            raise DTypeError("power of complex numbers needs a Python int as its exponent.")
        factor = base if fixed.real >= 0 else over(base.like(1), base)
        return _whole_power(factor, builtins.abs(int(fixed.real)))
    if not base.is_float:
        if fixed < 0:
            raise DTypeError("power of integers needs an exponent of 0 or more. Use floats.")
        return _whole_power(base, int(fixed)) if fixed >= 0 else _integer_power(base, exponent)
    if builtins.abs(fixed) == 0.5:
        root = apply(ops.SQRT, base)
        return root if fixed > 0 else 1 / root
    if builtins.abs(fixed) <= _LARGEST_UNROLLED_POWER and fixed % 1 == 0:
        return _whole_power(base if fixed >= 0 else 1 / base, builtins.abs(int(fixed)))
    return apply(ops.POW, base, exponent)


@primitive
def _raise_to(x1: Array, x2: Array = None, *, fixed: float | None = None) -> Array:
    return compute("power", _power, x1, x2 if fixed is None else fixed, kinds="cfiu")


@method
@recordable
def power(x1: Array, x2: Array) -> Array:
    """`x1 ** x2`. A complex base needs a Python int as its exponent."""
    # Such exponents become multiplications or a square root, so they are worth a kernel each.
    if isinstance(x2, float) and x2 in (-2, -1, -0.5, 0.5, 2, 3, 4):
        return _raise_to(x1, fixed=x2)
    return _raise_to(x1, x2)


@method
@primitive
def negative(x: Array) -> Array:
    """`-x`. Booleans are refused: use `~x`."""
    return compute("negative", ops.NEG, x, kinds="cfiu")


@method
@primitive
def abs(x: Array) -> Array:
    """The size of each element, which is real for complex ones. The gradient at 0 is 0."""
    return compute("abs", magnitude, x, kinds="cfiub")


@primitive
def sign(x: Array) -> Array:
    """-1, 0 or 1, and NaN for NaN."""

    def of(node: Node) -> Node:
        zero_or_nan = apply(ops.FLOOR, node) if node.is_float else node
        return ir.where(node > 0, 1, ir.where(node < 0, 0 - node.like(1), zero_or_nan))

    return compute("sign", of, x, kinds="fiu")


def _of_floats(op: Op, doc: str) -> Callable[[Array], Array]:
    def function(x: Array) -> Array:
        return compute(op.name, op, x, kinds="f")

    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = doc
    return primitive(function)


exp2 = _of_floats(ops.EXP2, "2 to the power of `x`.")
expm1 = _of_floats(ops.EXPM1, "`exp(x) - 1`, accurate near 0.")
log = _of_floats(ops.LOG, "The natural logarithm.")
log2 = _of_floats(ops.LOG2, "The logarithm to base 2.")
log1p = _of_floats(ops.LOG1P, "`log(1 + x)`, accurate near 0.")
sqrt = _of_floats(ops.SQRT, "The square root.")
sin = _of_floats(ops.SIN, "The sine of `x` radians.")
cos = _of_floats(ops.COS, "The cosine of `x` radians.")
sinh = _of_floats(ops.SINH, "The hyperbolic sine.")
cosh = _of_floats(ops.COSH, "The hyperbolic cosine.")
tanh = _of_floats(ops.TANH, "The hyperbolic tangent.")
erf = _of_floats(ops.ERF, "The error function.")


@primitive
def exp(x: Array) -> Array:
    """e to the power of `x`, which may be complex."""
    return compute("exp", exponential, x, kinds="cf")


@primitive
def rsqrt(x: Array) -> Array:
    """`1 / sqrt(x)`."""
    return 1 / sqrt(x)


@primitive
def tan(x: Array) -> Array:
    """The tangent of `x` radians."""
    return compute("tan", lambda x: apply(ops.SIN, x) / apply(ops.COS, x), x, kinds="f")


@primitive
def arctan2(x1: Array, x2: Array) -> Array:
    """The angle of the point (`x2`, `x1`), from -pi to pi."""
    return compute("arctan2", ops.ATAN2, x1, x2, kinds="f")


@primitive
def arctan(x: Array) -> Array:
    """The angle whose tangent is `x`, from -pi / 2 to pi / 2."""
    return compute("arctan", lambda x: apply(ops.ATAN2, x, 1), x, kinds="f")


def _other_leg(x: Node) -> Node:
    """Of a right triangle with a hypotenuse of 1. Rounded once, it stays accurate near 1."""
    return apply(ops.SQRT, apply(ops.FMA, -x, x, 1))


@primitive
def arcsin(x: Array) -> Array:
    """The angle whose sine is `x`, from -pi / 2 to pi / 2. NaN outside -1 to 1."""
    return compute("arcsin", lambda x: apply(ops.ATAN2, x, _other_leg(x)), x, kinds="f")


@primitive
def arccos(x: Array) -> Array:
    """The angle whose cosine is `x`, from 0 to pi. NaN outside -1 to 1."""
    return compute("arccos", lambda x: apply(ops.ATAN2, _other_leg(x), x), x, kinds="f")


@primitive
def floor(x: Array) -> Array:
    """The greatest whole number that is not above `x`, in the same dtype."""
    return compute("floor", lambda node: apply(ops.FLOOR, node) if node.is_float else node, x)


@primitive
def ceil(x: Array) -> Array:
    """The least whole number that is not below `x`, in the same dtype."""
    return compute("ceil", lambda node: -apply(ops.FLOOR, -node) if node.is_float else node, x)


@primitive
def round(x: Array) -> Array:
    """To the nearest whole number; halves go to the even one."""
    return compute("round", lambda node: apply(ops.ROUND, node) if node.is_float else node, x)


@primitive
def maximum(x1: Array, x2: Array) -> Array:
    """NaN if either is. A tie shares the gradient equally."""
    return compute("maximum", ops.MAX, x1, x2)


@primitive
def minimum(x1: Array, x2: Array) -> Array:
    """NaN if either is. A tie shares the gradient equally."""
    return compute("minimum", ops.MIN, x1, x2)


@primitive
def clip(x: Array, min: Array = None, max: Array = None) -> Array:
    """`x` kept within the bounds. On a bound, the gradient goes to `x`."""
    if min is not None:
        x = where(less(x, min) | isnan(min), min, x)
    if max is not None:
        x = where(less(max, x) | isnan(max), max, x)
    return x


@primitive
def where(condition: Array, x: Array, y: Array) -> Array:
    """`x` where `condition` holds, else `y`. The other one never affects the gradient."""
    chooser = cast(node_of(tested(condition)), dtypes.boolean)
    branches, weak = promoted((x, y), exact=True)
    if weak and chooser.shape:
        branches, weak = [cast(node, default_dtype(node.dtype)) for node in branches], False
    shape = common_shape("where", [node.shape for node in (chooser, *branches)])
    return wrap(
        ir.where(*(build.broadcast(node, shape) for node in (chooser, *branches))), weak=weak
    )


@primitive
def isnan(x: Array) -> Array:
    """True for NaN, and for a complex number with NaN in either part."""
    return not_equal(x, x)


@primitive
def isfinite(x: Array) -> Array:
    """False for NaN and the infinities, and for a complex number with one in either part."""

    def of(node: Node) -> Node:
        # A 16-bit value that overflows once it is stored is not finite.
        real, imag = ir.parts(ir.rounded(node, node.dtype))
        finite = builtins.abs(real) < math.inf
        return finite & (builtins.abs(imag) < math.inf) if node.is_complex else finite

    return compute("isfinite", of, x, kinds="cf")


@method
@primitive
def less(x1: Array, x2: Array) -> Array:
    return compute("a comparison", ops.LT, x1, x2)


@method
@primitive
def less_equal(x1: Array, x2: Array) -> Array:
    return compute("a comparison", ops.LE, x1, x2)


@primitive
def _equal(x1: Array, x2: Array, wanted: bool) -> Array:
    how = same if wanted else lambda a, b: same(a, b) ^ True
    return compute("a comparison", how, x1, x2, kinds="cfiub")


def _is_comparable(value: Any) -> bool:
    return bool(library_of(value)) or isinstance(value, list | tuple) or hasattr(value, "__float__")


@method
@recordable
def equal(x1: Array, x2: Array) -> Array:
    return _equal(x1, x2, True) if _is_comparable(x2) else NotImplemented


@method
@recordable
def not_equal(x1: Array, x2: Array) -> Array:
    return _equal(x1, x2, False) if _is_comparable(x2) else NotImplemented


@method
@primitive
def bitwise_and(x1: Array, x2: Array) -> Array:
    return compute("&", ops.AND, x1, x2, kinds="iub")


@method
@primitive
def bitwise_or(x1: Array, x2: Array) -> Array:
    return compute("|", ops.OR, x1, x2, kinds="iub")


@method
@primitive
def bitwise_xor(x1: Array, x2: Array) -> Array:
    return compute("^", ops.XOR, x1, x2, kinds="iub")


@method
@primitive
def invert(x: Array) -> Array:
    ones = -1 if x.dtype.kind == "i" else 2 ** (8 * x.dtype.itemsize) - 1
    return compute("~", lambda node: node ^ ones, x, kinds="iub")


def _shift(op: Op, x: Node, count: Node) -> Node:
    """Machines disagree on a count beyond the width, so none reaches them."""
    last = 8 * x.dtype.itemsize - 1
    fits = (count >= 0) & (count <= last)
    shifted = apply(op, x, ir.where(fits, count, last))
    return shifted if op is ops.SHR and x.dtype.kind == "i" else ir.where(fits, shifted, 0)


@method
@primitive
def left_shift(x1: Array, x2: Array) -> Array:
    """The bits of `x1`, moved up by `x2`. A count outside the dtype's width gives 0."""
    return compute("left_shift", functools.partial(_shift, ops.SHL), x1, x2, kinds="iu")


@method
@primitive
def right_shift(x1: Array, x2: Array) -> Array:
    """The bits of `x1`, moved down by `x2`. A negative number stays negative."""
    return compute("right_shift", functools.partial(_shift, ops.SHR), x1, x2, kinds="iu")
