"""Reductions. `axis` is one axis, several, or None for all."""

import math
from collections.abc import Callable
from typing import Any

from opwright.errors import ArgumentError, ShapeError
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tracing.primitive import primitive
from opwright.frontend.tracing.trace import node_of, wrap
from opwright.frontend.transforms.derivatives import stop_gradient
from opwright.ir import build, dtypes, ops
from opwright.ir.node import Node, cast
from opwright.ir.ops import Op
from opwright.ops.checks import (
    Axes,
    floats,
    inexact,
    many_axes,
    method,
    one_axis,
    operand,
    real_numbers,
    tested,
)
from opwright.ops.create import arange
from opwright.ops.elementwise import exp, isnan, log, multiply, sqrt, where
from opwright.ops.shape import pad, split
from opwright.ops.tables import sum_of_sparse_product
from opwright.runtime.context import recordable


def _reduce(op: str, x: Node, combine: Op, axis: Axes, keepdims: bool) -> Tensor:
    axes = many_axes(op, axis, x.shape)
    if combine is ops.ADD:
        node = sum_of_sparse_product(x, axes) or build.reduce(x, combine, axes)
    else:
        node = build.reduce(node_of(real_numbers(op, wrap(x))), combine, axes)
    kept = tuple(length for n, length in enumerate(x.shape) if n not in axes)
    return wrap(node if keepdims else build.reshape(node, kept))


def _count(op: str, x: Tensor, axis: Axes) -> int:
    shape = node_of(x).shape
    return math.prod(shape[n] for n in many_axes(op, axis, shape))


def _extreme(op: str, x: Tensor, combine: Op, axis: Axes, keepdims: bool) -> Tensor:
    if _count(op, x, axis) == 0:
        raise ShapeError(f"{op} has no value over an empty axis, as in shape {x.shape}.")
    return _reduce(op, node_of(operand(x)), combine, axis, keepdims)


@method
@primitive
def sum(x: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Booleans and integers are summed as int64."""
    node = node_of(operand(x))
    return _reduce(
        "sum", node if node.is_inexact else cast(node, dtypes.int64), ops.ADD, axis, keepdims
    )


def _statistic(x: Array, how: Callable[[Array], Array]) -> Array:
    """Of integers it is float32, but found in float64 if they would lose digits on the way."""
    x = operand(x)
    if dtypes.is_inexact(x.dtype) or x.dtype.itemsize < 4:
        return how(inexact(x))
    return how(x.astype(dtypes.float64)).astype(dtypes.float32)


@method
@primitive
def mean(x: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Booleans and integers give float32. The mean of no elements is NaN."""
    count = _count("mean", x, axis)
    return _statistic(x, lambda x: _reduce("mean", node_of(x), ops.ADD, axis, keepdims) / count)


def _squared_size(x: Tensor) -> Array:
    return x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x


@method
@primitive
def prod(x: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Booleans and integers are multiplied as int64. The gradient is right at zeros too."""
    axes = many_axes("prod", axis, x.shape)
    x = x if dtypes.is_inexact(x.dtype) else x.astype(dtypes.int64)
    others = [n for n in range(x.ndim) if n not in axes]
    factors = x.permute(*axes, *others).reshape(
        _count("prod", x, axes), math.prod(x.shape[n] for n in others)
    )
    while (length := len(factors)) != 1:
        padded = pad(factors, [(0, length % 2 if length else 2), (0, 0)], constant_values=1)
        factors = multiply(*split(padded, 2))
    return factors.reshape(
        [1 if n in axes else x.shape[n] for n in range(x.ndim) if keepdims or n not in axes]
    )


@method
@recordable
def norm(x: Array, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Array:
    """As `numpy.linalg.norm`, without the norms of singular values. At 0 its gradient is 0."""
    return _norm(x, ord=ord, axis=axis, keepdims=keepdims)


@primitive
def _norm(x: Array, *, ord: Any, axis: Axes, keepdims: bool) -> Array:
    x, axes = inexact(x), many_axes("norm", axis, x.shape)
    if ord is None or (ord, len(axes)) in ((2, 1), ("fro", 2)):
        return sqrt(sum(_squared_size(x), axes, keepdims=keepdims))
    if len(axes) == 2 and ord in (1, math.inf):
        return max(sum(abs(x), axes[ord != 1], keepdims=True), axes, keepdims=keepdims)
    if len(axes) != 1 or isinstance(ord, str) or not ord >= 0:
        raise ArgumentError(
            f"norm has no ord={ord!r} over {len(axes)} axes. Over one axis it takes 0 or more, and "
            "over two 'fro', 1 or inf. To choose the axes, write axis=."
        )
    if ord == math.inf:
        return max(abs(x), axes, keepdims=keepdims)
    if ord == 0:
        return sum((x != 0).astype(dtypes.real_of(x.dtype)), axes, keepdims=keepdims)
    return sum(abs(x) ** ord, axes, keepdims=keepdims) ** (1 / ord)


@method
@primitive
def var(x: Array, axis: Axes = None, *, keepdims: bool = False, ddof: int = 0) -> Array:
    """The summed squares of the distances from the mean, divided by their count less `ddof`."""
    degrees = _count("var", x, axis) - ddof

    def of(x: Array) -> Array:
        squares = _squared_size(x - mean(x, axis, keepdims=True))
        return sum(squares, axis, keepdims=keepdims) / (degrees if degrees > 0 else 0)

    return _statistic(x, of)


@method
@primitive
def std(x: Array, axis: Axes = None, *, keepdims: bool = False, ddof: int = 0) -> Array:
    """The root of `var`. PyTorch's default is `ddof=1`. Over equal elements the gradient is 0."""
    return sqrt(var(x, axis, keepdims=keepdims, ddof=ddof))


@method
@primitive
def max(x: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """NaN if any element is. Tied elements share the gradient equally."""
    return _extreme("max", x, ops.MAX, axis, keepdims)


@method
@primitive
def min(x: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """NaN if any element is. Tied elements share the gradient equally."""
    return _extreme("min", x, ops.MIN, axis, keepdims)


@method
@primitive
def any(x: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Whether some element is other than 0. False if there are none."""
    return _reduce("any", cast(node_of(tested(x)), dtypes.boolean), ops.MAX, axis, keepdims)


@method
@primitive
def all(x: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Whether every element is other than 0. True if there are none."""
    return _reduce("all", cast(node_of(tested(x)), dtypes.boolean), ops.MIN, axis, keepdims)


def _first_extreme(op: str, x: Tensor, combine: Op, axis: int | None, keepdims: bool) -> Array:
    if axis is None:
        return _first_extreme(op, x.reshape(-1), combine, 0, False).reshape([1] * x.ndim * keepdims)
    axis = one_axis(op, axis, x.shape)
    length = x.shape[axis]
    positions = arange(length).reshape(length, *[1] * (x.ndim - 1 - axis))
    found = (x == _extreme(op, x, combine, axis, True)) | isnan(x)
    return min(where(found, positions, length), axis, keepdims=keepdims)


@method
@primitive
def argmax(x: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The first position of the greatest value, or of a NaN."""
    return _first_extreme("argmax", tested(x), ops.MAX, axis, keepdims)


@method
@primitive
def argmin(x: Array, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The first position of the least value, or of a NaN."""
    return _first_extreme("argmin", tested(x), ops.MIN, axis, keepdims)


def safe_shift(op: str, x: Tensor, axis: Axes) -> Array:
    """What to subtract from `x` so that its exponential cannot overflow."""
    peak = stop_gradient(_reduce(op, node_of(floats(op, x)), ops.MAX, axis, True))
    # Not `isfinite`: a 16-bit peak is held in float32, and may be too large to store.
    return where(abs(peak) < math.inf, peak, 0)


@method
@primitive
def logsumexp(x: Array, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """`log(sum(exp(x)))`, with no overflow. It is -inf if all elements are."""
    shift = safe_shift("logsumexp", x, axis)
    total = log(sum(exp(x - shift), axis, keepdims=keepdims))
    return total + shift.reshape(total.shape)
