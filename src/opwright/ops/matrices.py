"""Diagonals, triangular systems, inverses and determinants."""

import math

import numpy as np

from opwright.errors import ArgumentError, ShapeError
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tracing.primitive import primitive
from opwright.ir import dtypes
from opwright.ops.checks import common_shape, floats, inexact, many_axes, whole
from opwright.ops.create import arange, eye, ones
from opwright.ops.elementwise import where
from opwright.ops.indexing import take_along_axis
from opwright.ops.scan import scan
from opwright.ops.shape import concat
from opwright.runtime.array_libraries import library_of
from opwright.runtime.context import current, recordable


def on_diagonal(x: Tensor, offset: int, axis1: int, axis2: int) -> Tensor:
    """It is made of views alone, so a write to it reaches `x` wherever a reshape is a view."""
    axes = many_axes("diagonal", (axis1, axis2), x.shape)
    offset = whole("diagonal", "an offset", offset)
    x = x.permute(*(n for n in range(x.ndim) if n not in axes), *axes)
    x = x[..., max(-offset, 0) :, max(offset, 0) :]
    length = min(x.shape[-2:])
    flat: Tensor = x[..., :length, :length].reshape(*x.shape[:-2], length * length)
    return flat[..., :: length + 1]


@primitive
def diagonal(x: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """The entries `[i, i + offset]` of the two axes, along a new last axis."""
    return on_diagonal(x, offset, axis1, axis2).clone()


def _substituted(a: Tensor, b: Tensor, lower: bool, unit_diagonal: bool) -> Array:
    """Solves for one half of the unknowns, and takes those out of the other half's equations."""
    if a.shape[-1] <= 1:
        return b if unit_diagonal or not a.size else b / a
    halves = slice(a.shape[-1] // 2), slice(a.shape[-1] // 2, None)
    first, second = halves if lower else halves[::-1]
    known = _substituted(a[..., first, first], b[..., first, :], lower, unit_diagonal)
    rest = b[..., second, :] - a[..., second, first] @ known
    found = [known, _substituted(a[..., second, second], rest, lower, unit_diagonal)]
    return concat(found if lower else found[::-1], -2)


@primitive
def solve_triangular(
    a: Array, b: Array, *, lower: bool = False, unit_diagonal: bool = False
) -> Array:
    """The `x` with `a @ x == b`. It reads only one triangle of `a`, and is for small matrices."""
    a, b = inexact(a), inexact(b)
    if min(a.ndim, b.ndim) < 2 or not a.shape[-2] == a.shape[-1] == b.shape[-2]:
        raise ShapeError(
            f"solve_triangular needs shapes (..., n, n) and (..., n, k), not {a.shape} and "
            f"{b.shape}."
        )
    batch = common_shape("solve_triangular", [a.shape[:-2], b.shape[:-2]])
    return _substituted(a, b.broadcast_to((*batch, *b.shape[-2:])), lower, unit_diagonal).clone()


def _square(op: str, a: Array) -> Array:
    a = floats(op, a)
    if a.ndim < 2 or a.shape[-2] != a.shape[-1]:
        raise ShapeError(f"{op} needs square matrices, of shape (..., n, n), not {a.shape}.")
    return a


def _swapped(m: Tensor, k: Tensor, other: Tensor, axis: int) -> Array:
    """`m` with its row or column `k` and the `other` exchanged. Each matrix has its own `other`."""
    places, other = arange(m.shape[axis]), other[..., None]
    order = where(places == k, other, where(places == other, k, places))
    return take_along_axis(m, order[..., None] if axis == -2 else order[..., None, :], axis)


def _line(m: Tensor, k: Tensor, axis: int) -> Array:
    """Row or column `k`, which keeps its axis."""
    return take_along_axis(m, k.reshape((1,) * m.ndim), axis)


@primitive
def _inverse(a: Array) -> Array:
    """Gauss-Jordan elimination with partial pivoting, in float64."""
    a = _square("inv", a)
    if not a.size:
        return a.clone()
    n, wide = a.shape[-1], a.astype(dtypes.float64)
    rows = arange(n)[:, None]

    def eliminate(m: Tensor, k: Tensor) -> tuple[Array, None]:
        m = _swapped(m, k, where(rows >= k, abs(_line(m, k, -1)), -1)[..., 0].argmax(-1), -2)
        row = _line(m, k, -2)
        row = row / _line(row, k, -1)
        return where(rows == k, row, m - _line(m, k, -1) * row), None

    # Rows of one size, so that a row's units do not decide the pivots.
    sizes, unit = abs(wide).max(-1, keepdims=True), eye(n, dtype=dtypes.float64)
    found = scan(eliminate, concat([wide / sizes, unit / sizes], -1), arange(n))[0][..., n:]
    # The condition number of the determinant, which scaling a row or a column does not change.
    condition = abs(found.swapaxes(-1, -2) * wide).sum((-2, -1), keepdims=True)
    return where(condition * np.finfo(np.float64).eps < 0.25, found, math.nan).astype(a.dtype)


@_inverse.defvjp
def _(grad: Array, output: Array, a: Array) -> Array:
    transposed = output.swapaxes(-1, -2)
    return -(transposed @ grad @ transposed)


@recordable
def inv(a: Array) -> Array:
    """The inverse of each matrix. A singular one raises, or inside compiled code gives NaN."""
    result = _inverse(a)
    library = library_of(result)
    if current.trace or not library or library.defers or not library.is_readable(result):
        return result
    if np.isnan(library.to_numpy(result)).any():
        raise ArgumentError("inv got a matrix that is singular to within rounding, or not finite.")
    return result


@primitive
def det(a: Array) -> Array:
    """The determinant of each matrix. Its gradient is right for singular matrices too."""
    a = _square("det", a)
    n, m = a.shape[-1], a.astype(dtypes.float64)
    if n < 2:
        return a[..., 0, 0].clone() if n else ones(a.shape[:-2], a.dtype)
    places = arange(n)

    # Complete pivoting leaves zero pivots for the end, where a formula needs no division.
    def eliminate(m: Tensor, k: Tensor) -> tuple[Array, Array]:
        sizes = where((places[:, None] >= k) & (places >= k), abs(m.detach()), -1)
        greatest = sizes.flatten(-2).argmax(-1)
        row, column = greatest // n, greatest % n
        m = _swapped(_swapped(m, k, row, -2), k, column, -1)
        pivot = _line(_line(m, k, -2), k, -1)
        rest = m - _line(m, k, -1) / where(pivot == 0, 1, pivot) * _line(m, k, -2)
        return rest, where((row == k) == (column == k), pivot[..., 0, 0], -pivot[..., 0, 0])

    pivots = None
    if n > 2:
        m, pivots = scan(eliminate, m, arange(n - 2), checkpoint_every=8 if n > 64 else None)
    last = m[..., -2, -2] * m[..., -1, -1] - m[..., -2, -1] * m[..., -1, -2]
    return (last if pivots is None else last * pivots.prod(0)).astype(a.dtype)
