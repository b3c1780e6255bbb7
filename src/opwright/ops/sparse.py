"""Sparse tensors, as lists of coordinates and values. No op on them is dense but `to_dense`."""

import math
from typing import Any

import numpy as np

from opwright.errors import BoundsError, DTypeError, ShapeError
from opwright.frontend.tensor.tape import TENSORS
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tensor.trees import Composite
from opwright.frontend.tracing.primitive import primitive
from opwright.frontend.tracing.trace import wrap
from opwright.ir.node import Shape
from opwright.ops.checks import Axes, as_shape, checked_index, integers, many_axes
from opwright.ops.create import tensor, zeros
from opwright.ops.elementwise import divide, multiply, negative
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

    def _scaled(self, how: Any, number: Array) -> "SparseTensor":
        if isinstance(number, SparseTensor) or np.ndim(number):
            raise ShapeError(
                f"A sparse tensor is scaled by one number, not by shape {tuple(np.shape(number))}."
            )
        return SparseTensor(self.indices, how(self._beside(number).values, number), self.shape)

    def __mul__(self, number: Array) -> "SparseTensor":
        return self._scaled(multiply, number)

    __rmul__ = __mul__

    def __truediv__(self, number: Array) -> "SparseTensor":
        return self._scaled(divide, number)

    def __neg__(self) -> "SparseTensor":
        return SparseTensor(self.indices, negative(self.values), self.shape)

    def __add__(self, other: "SparseTensor") -> "SparseTensor":
        if not isinstance(other, SparseTensor):
            raise DTypeError(
                "A sparse tensor adds only to another. For a dense sum, use .to_dense()."
            )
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

    def __sub__(self, other: "SparseTensor") -> "SparseTensor":
        return self + -other

    def __matmul__(self, dense: Array) -> Array:
        return _product(self._beside(dense), dense, False)

    def __rmatmul__(self, dense: Array) -> Array:
        return _product(self._beside(dense), dense, True)


def sparse(indices: Any, values: Any = None, shape: Any = None) -> SparseTensor:
    """`values` at the coordinates `indices`, which is (ndim, nnz). It also takes a SciPy matrix."""
    if values is None and hasattr(indices, "tocoo"):
        entries = indices.tocoo()
        indices, values, shape = np.stack(entries.coords), entries.data, entries.shape
    if values is None or shape is None:
        raise DTypeError("sparse needs indices, values and a shape, or else one SciPy matrix.")
    shape = as_shape("sparse", shape)
    if (library := library_of(values)) is None or library.yields:
        values = tensor(values)
    if not (current.trace and isinstance(indices, Tensor)):
        indices = _private_indices(indices, shape)
        if isinstance(values, Tensor) and not current.trace:
            indices = Tensor(indices).to(values.device)
    if not shape or values.ndim != 1 or indices.shape != (len(shape), len(values)):
        raise ShapeError(
            f"sparse needs indices of shape ({len(shape)}, nnz) and values of shape (nnz,) for the "
            f"shape {shape}, but got {indices.shape} and {tuple(values.shape)}."
        )
    return SparseTensor(indices, values, shape)


def _private_indices(given: Any, shape: Shape) -> Array:
    indices = library.to_numpy(given) if (library := library_of(given)) else np.asarray(given)
    if indices.dtype.kind not in "iu" and indices.size:
        raise DTypeError(f"sparse needs integers as indices, not {indices.dtype}.")
    for axis, (row, length) in enumerate(
        zip(indices if indices.ndim == 2 else (), shape, strict=False)
    ):
        if (bad := row[(row < 0) | (row >= length)]).size:
            raise BoundsError(f"sparse got the index {bad[0]} for axis {axis} of shape {shape}.")
    return indices.astype(np.int32 if max(shape, default=0) < 2**31 else np.int64)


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
    if isinstance(dense, SparseTensor):
        raise DTypeError("@ takes one sparse and one dense tensor, not two sparse ones.")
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
