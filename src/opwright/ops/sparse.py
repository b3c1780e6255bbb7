"""Sparse tensors, as lists of coordinates and values."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright.errors import ArgumentError, BoundsError, DTypeError, ShapeError, UnfusableError
from opwright.frontend.tensor.tape import TENSORS
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tensor.trees import Composite
from opwright.frontend.tracing.primitive import primitive
from opwright.frontend.tracing.trace import wrap
from opwright.ir.node import Shape
from opwright.ops.checks import (
    Axes,
    as_shape,
    checked_index,
    common_shape,
    integers,
    many_axes,
    one_of,
    operand,
)
from opwright.ops.create import tensor, zeros
from opwright.ops.elementwise import add, divide, multiply, negative, subtract
from opwright.ops.indexing import take
from opwright.ops.reduce import sum
from opwright.ops.scatter import scatter_add
from opwright.ops.shape import concat
from opwright.runtime.array_libraries import library_of
from opwright.runtime.context import current


class SparseTensor(Composite):
    """Make one with `opwright.sparse`. Entries at the same coordinates add up."""

    __array_ufunc__ = None  # NumPy's operators then defer to ours.

    def __init__(self, indices: Array, values: Array, shape: Shape) -> None:
        self.indices, self.values, self.shape = indices, values, shape

    def _parts(self) -> tuple[Any, ...]:
        return self.indices, self.values, self.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def nnz(self) -> int:
        """The number of stored entries, counting duplicates and zeros."""
        return len(self.values)

    @property
    def dtype(self) -> Any:
        """That of the values."""
        return self.values.dtype

    @property
    def T(self) -> "SparseTensor":  # noqa: N802
        """With the axes reversed. It shares the values."""
        return SparseTensor(self.indices[::-1], self.values, self.shape[::-1])

    def __repr__(self) -> str:
        return f"sparse(shape={self.shape}, nnz={self.nnz}, dtype={self.dtype})"

    def to_dense(self) -> Array:
        """An ordinary array, through which gradients reach the values."""
        return _dense(self)

    def to_scipy(self) -> Any:
        """A `scipy.sparse.coo_array` with a copy of the entries."""
        from scipy.sparse import coo_array

        values, indices = (tensor(x).numpy() for x in (self.values, self.indices))
        return coo_array((values, tuple(indices)), self.shape)

    def sum(self, axis: Axes = None) -> Any:
        """Dense if at most one axis is left, and otherwise sparse."""
        summed = many_axes("sum", axis, self.shape)
        kept = [n for n in range(self.ndim) if n not in summed]
        if not kept:
            return sum(self.values)
        values = sum(self.values[None], 0)  # In the dtype of a sum, so that small integers widen.
        rest = SparseTensor(self.indices[kept], values, tuple(self.shape[n] for n in kept))
        return rest.to_dense() if len(kept) == 1 else rest

    def _beside(self, other: Array) -> "SparseTensor":
        """Values that need no gradient serve as constants for any library's arrays."""
        library = library_of(other)
        is_plain = (
            isinstance(self.values, Tensor) and not current.trace and not self.values.requires_grad
        )
        if is_plain and library and library is not TENSORS:
            return SparseTensor(np.asarray(self.indices), self.values.numpy(), self.shape)
        return self

    def _scaled(self, how: Any, other: Array) -> "SparseTensor":
        """Only the stored entries meet `other`, so the rest stay 0 even beside NaN."""
        own = self._beside(other)
        factors = _at_entries(own, other) if np.ndim(other) else other
        return SparseTensor(self.indices, how(own.values, factors), self.shape)

    def __mul__(self, other: Array) -> "SparseTensor":
        if isinstance(other, SparseTensor):
            return _both_elementwise(self, other)
        return self._scaled(multiply, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Array) -> "SparseTensor":
        if isinstance(other, SparseTensor):
            return other.__rtruediv__(self)
        return self._scaled(divide, other)

    def __rtruediv__(self, other: Array) -> "SparseTensor":
        raise DTypeError("Dividing by a sparse tensor divides by its zeros. Use .to_dense().")

    def __neg__(self) -> "SparseTensor":
        return SparseTensor(self.indices, negative(self.values), self.shape)

    def __add__(self, other: Array) -> Array:
        if not isinstance(other, SparseTensor):
            if not np.ndim(other):
                raise DTypeError("A number would fill a sparse tensor. Add it to .to_dense().")
            return add(self._beside(other).to_dense(), other)
        if other.shape != self.shape:
            raise ShapeError(
                f"Cannot add sparse tensors of the shapes {self.shape} and {other.shape}."
            )
        indices, values = (
            concat([self.indices, other.indices], 1),
            concat([self.values, other.values]),
        )
        return SparseTensor(indices, values, self.shape)

    __radd__ = __add__

    def __sub__(self, other: Array) -> Array:
        if isinstance(other, SparseTensor) or not np.ndim(other):
            return self + -other
        return subtract(self._beside(other).to_dense(), other)

    def __rsub__(self, other: Array) -> Array:
        return subtract(other, self._beside(other).to_dense()) if np.ndim(other) else -self + other

    def __matmul__(self, other: Array) -> Array:
        if isinstance(other, SparseTensor):
            return _both_multiplied(self, other)
        return _product(self._beside(other), other, False)

    def __rmatmul__(self, dense: Array) -> Array:
        return _product(self._beside(dense), dense, True)


def sparse(
    indices: Any, values: Any = None, shape: Any = None, *, layout: str | None = None
) -> SparseTensor:
    """`values` at the coordinates `indices`. It also takes a SciPy matrix.

    `indices` has a row for each of the "entries" or for each of the "axes". `layout` says which,
    and is needed if the table is square.
    """
    if layout is not None:
        one_of("sparse", "layout", layout, ("entries", "axes"))
    if values is None and hasattr(indices, "tocoo"):
        entries, layout = indices.tocoo(), "axes"
        indices, values, shape = np.stack(entries.coords), entries.data, entries.shape
    if values is None or shape is None:
        raise DTypeError("sparse needs indices, values and a shape, or else one SciPy matrix.")
    shape = as_shape("sparse", shape)
    if (library := library_of(values)) is None or library.yields:
        values = tensor(values)
    if not shape or values.ndim != 1:
        raise ShapeError(
            f"sparse needs values of shape (nnz,) and a shape with axes, not {tuple(values.shape)} "
            f"and {shape}."
        )
    if current.trace and isinstance(indices, Tensor):
        return SparseTensor(_by_axes(indices, len(values), shape, layout), values, shape)
    indices = _private_indices(_by_axes(_on_host(indices), len(values), shape, layout), shape)
    if isinstance(values, Tensor) and not current.trace:
        indices = Tensor(indices).to(values.device)
    return SparseTensor(indices, values, shape)


def _on_host(given: Any) -> NDArray[Any]:
    try:
        return library.to_numpy(given) if (library := library_of(given)) else np.asarray(given)
    except ValueError:
        raise ShapeError("sparse got rows of indices that differ in length.") from None


def _by_axes(table: Array, nnz: int, shape: Shape, layout: str | None) -> Array:
    """The table of indices, with a row for each axis."""
    if table.shape == (0,) and not nnz:
        return table.reshape(len(shape), 0)
    shapes = {"axes": (len(shape), nnz), "entries": (nnz, len(shape))}
    allowed = [layout] if layout else list(shapes)
    if not (fitting := [x for x in allowed if table.shape == shapes[x]]):
        needed = " or ".join(str(shapes[x]) for x in allowed)
        raise ShapeError(
            f"sparse needs indices of shape {needed} for {nnz} values in the shape {shape}, not "
            f"{table.shape}."
        )
    if len(fitting) > 1 and nnz > 1 and (isinstance(table, Tensor) or (table != table.T).any()):
        raise ArgumentError(
            f'sparse cannot tell how to read {nnz} by {nnz} indices. Set layout to "entries" if '
            'each row holds the coordinates of one value, or to "axes" if each row holds the '
            "positions of all values along one axis."
        )
    return table if fitting[0] == "axes" else table.T


def _private_indices(indices: NDArray[Any], shape: Shape) -> Array:
    if indices.dtype.kind not in "iu" and indices.size:
        raise DTypeError(f"sparse needs integers as indices, not {indices.dtype}.")
    for axis, (row, length) in enumerate(zip(indices, shape, strict=True)):
        if (bad := row[(row < 0) | (row >= length)]).size:
            raise BoundsError(f"sparse got the index {bad[0]} for axis {axis} of shape {shape}.")
    return indices.astype(np.int32 if max(shape) < 2**31 else np.int64, order="C")


def _coordinates(x: SparseTensor) -> list[Tensor]:
    rows = (integers("sparse", "indices", row) for row in x.indices)
    return [
        wrap(checked_index("The index", row, n, from_end=False))
        for row, n in zip(rows, x.shape, strict=True)
    ]


@primitive
def _dense(x: SparseTensor) -> Array:
    flat, *others = _coordinates(x)
    for row, length in zip(others, x.shape[1:], strict=True):
        flat = flat * length + row
    return scatter_add(zeros(math.prod(x.shape), x.dtype), flat, x.values).reshape(x.shape)


@primitive
def _product(matrix: SparseTensor, dense: Array, reflected: bool) -> Array:
    inner = dense.ndim - 1 if reflected else max(dense.ndim - 2, 0)
    if matrix.ndim != 2 or not dense.ndim or dense.shape[inner] != matrix.shape[not reflected]:
        shapes = (matrix.shape, dense.shape)[:: -1 if reflected else 1]
        raise ShapeError(f"A sparse matmul cannot multiply the shapes {shapes[0]} and {shapes[1]}.")
    rows, columns = _coordinates(matrix.T if reflected else matrix)
    terms = take(dense, columns, inner) * matrix.values.reshape(
        matrix.nnz, *[1] * (dense.ndim - 1 - inner)
    )
    shape = (*dense.shape[:inner], matrix.shape[reflected], *dense.shape[inner + 1 :])
    return scatter_add(zeros(shape, terms.dtype), rows, terms, inner)


@primitive
def _at_entries(x: SparseTensor, dense: Array) -> Array:
    """The elements of `dense`, as if broadcast to the shape of `x`, at the entries of `x`."""
    dense = operand(dense)
    if common_shape("A sparse product", [x.shape, dense.shape]) != x.shape:
        raise ShapeError(f"The shape {dense.shape} does not broadcast to the sparse {x.shape}.")
    rows = zip(_coordinates(x)[x.ndim - dense.ndim :], dense.shape, strict=True)
    return dense[tuple(row * 0 if length == 1 else row for row, length in rows)]


# Two sparse operands. NumPy pairs up the indices, and ops on the values carry the gradients.


def _both_multiplied(a: SparseTensor, b: SparseTensor) -> SparseTensor:
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise ShapeError(f"A sparse matmul cannot multiply the shapes {a.shape} and {b.shape}.")
    left, right = _known_indices(a), _known_indices(b)
    i, j = _equal_pairs(left[1], right[0])
    return _summed_products(
        a, i, b, j, np.stack([left[0, i], right[1, j]]), (a.shape[0], b.shape[1])
    )


def _both_elementwise(a: SparseTensor, b: SparseTensor) -> SparseTensor:
    if a.shape != b.shape:
        raise ShapeError(f"Cannot multiply sparse tensors of the shapes {a.shape} and {b.shape}.")
    left = _known_indices(a)
    _, numbers = _distinct(np.concatenate([left, _known_indices(b)], 1))
    i, j = _equal_pairs(numbers[: a.nnz], numbers[a.nnz :])
    return _summed_products(a, i, b, j, left[:, i], a.shape)


def _known_indices(x: SparseTensor) -> NDArray[Any]:
    if current.trace and isinstance(x.indices, Tensor):
        cause = "multiplies two sparse tensors, whose indices decide the size of the result"
        raise UnfusableError(current.trace.name, cause)
    return _on_host(x.indices)


def _equal_pairs(left: NDArray[Any], right: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Every `i` and `j` with `left[i] == right[j]`."""
    order = np.argsort(right, kind="stable")
    starts, ends = right[order].searchsorted(left), right[order].searchsorted(left, "right")
    counts = ends - starts
    i = np.repeat(np.arange(len(left)), counts)
    return i, order[np.arange(len(i)) + (ends - np.cumsum(counts))[i]]


def _distinct(indices: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The different columns in order, and the position of each column among those."""
    order = np.lexsort(indices[::-1])
    is_new, numbers = np.ones(len(order), bool), np.empty(len(order), np.int64)
    is_new[1:] = np.diff(indices[:, order]).any(0)
    numbers[order] = np.cumsum(is_new) - 1
    return indices[:, order[is_new]], numbers


def _summed_products(
    a: SparseTensor, i: Array, b: SparseTensor, j: Array, indices: NDArray[Any], shape: Shape
) -> SparseTensor:
    """`a.values[i] * b.values[j]` at `indices`, with one entry for each place."""
    places, numbers = _distinct(indices)
    left, right = a._beside(b.values).values, b._beside(a.values).values
    values = _sums(left, i, right, j, numbers, count=places.shape[1])
    return sparse(places, values, shape, layout="axes")


@primitive
def _sums(a: Array, i: Array, b: Array, j: Array, numbers: Array, *, count: int) -> Array:
    terms = take(a, i) * take(b, j)
    return scatter_add(zeros(count, terms.dtype), numbers, terms)
