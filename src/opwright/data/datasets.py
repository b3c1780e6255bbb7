"""Datasets of arrays, and parts of other datasets."""

import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from opwright.data.collate import as_numpy, collate, contiguous
from opwright.data.order import Indices, chosen_seed, shuffled
from opwright.errors import ArgumentError, BoundsError, DTypeError, ShapeError
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.ir.dtypes import as_dtype
from opwright.ops.checks import whole
from opwright.runtime.array_libraries import addressable

_Item_co = TypeVar("_Item_co", covariant=True)


class Indexable(Protocol):
    """All that is asked of a dataset."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Dataset(Generic[_Item_co]):
    """A base for classes with `__len__` and `__getitem__`. Any object that has both will do."""

    def __getitem__(self, index: int) -> _Item_co:
        raise DTypeError(f"{type(self).__name__} must define __getitem__ to be a dataset.")


def length_of(op: str, dataset: Indexable) -> int:
    for method in ("__len__", "__getitem__"):
        if not hasattr(dataset, method):
            raise DTypeError(
                f"{op} needs a dataset, with __len__ and __getitem__, but "
                f"{type(dataset).__name__} has no {method}."
            )
    return len(dataset)


def batch_of(dataset: Indexable, indices: Indices) -> Any:
    """The items at `indices`, stacked.

    A class may define `_stacked_items` beside `__getitem__` to fetch them all at once. A subclass
    that overrides `__getitem__` alone does not inherit that, since its items are different.
    """
    owner = next((base for base in type(dataset).__mro__ if "__getitem__" in vars(base)), object)
    if stacked_items := vars(owner).get("_stacked_items"):
        return stacked_items(dataset, indices)
    return collate([dataset[index] for index in indices.tolist()])


def position_in(dataset: Indexable, index: int, length: int) -> int:
    """`index` counted from the front."""
    name = type(dataset).__name__
    if not -length <= (index := whole(name, "an index", index)) < length:
        raise BoundsError(f"The index {index} is outside a {name} of {length} items.")
    return index % length


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """Item n is a tuple of the n-th rows of the arrays. Their memory is shared, not copied."""

    def __init__(self, *arrays: Array) -> None:
        columns = [as_numpy(array) for array in arrays]
        if len({column.shape[:1] for column in columns}) != 1 or not columns[0].ndim:
            shapes = " and ".join(str(column.shape) for column in columns) or "none"
            raise ShapeError(
                f"TensorDataset needs arrays whose first axes have one length, but got {shapes}."
            )
        for column in columns:
            as_dtype(column.dtype)  # Its error lists the dtypes to convert to.
        self.tensors = tuple(Tensor(addressable(column)) for column in columns)

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        """`index` may also be a slice or an array. The rows are copies."""
        if not isinstance(index, slice):
            many = not isinstance(index, tuple) and np.ndim(index)
            index = as_numpy(index) if many else position_in(self, index, len(self.tensors[0]))
        return tuple(contiguous(np.array(as_numpy(tensor)[index])) for tensor in self.tensors)

    def _stacked_items(self, indices: Indices) -> tuple[Tensor, ...]:
        return tuple(contiguous(as_numpy(tensor)[indices]) for tensor in self.tensors)


class Subset(Dataset[Any]):
    """The items of `dataset` at `indices`. A `range` is never written out."""

    def __init__(self, dataset: Indexable, indices: Sequence[int] | Array) -> None:
        self.dataset, length = dataset, length_of("Subset", dataset)
        self.indices = indices if isinstance(indices, range) else _as_indices(indices)
        if len(self.indices):
            is_range = isinstance(indices, range)
            ends = [indices[0], indices[-1]] if is_range else self.indices
            for index in (np.min(ends), np.max(ends)):
                position_in(dataset, int(index), length)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        """`index` may also be a slice, if the dataset takes arrays."""
        if isinstance(index, slice):
            return self.dataset[np.asarray(self.indices[index], np.int64)]  # type: ignore[index]
        return self.dataset[int(self.indices[position_in(self, index, len(self.indices))])]

    def _stacked_items(self, indices: Indices) -> Any:
        if isinstance(self.indices, range):
            return batch_of(self.dataset, self.indices.start + self.indices.step * indices)
        return batch_of(self.dataset, self.indices[indices])


def _as_indices(indices: Any) -> Indices:
    array = as_numpy(indices)
    if array.ndim != 1:
        raise ShapeError(f"Subset needs indices with one axis, not shape {array.shape}.")
    if array.dtype.kind not in "iu" and array.size:
        hint = " Use np.flatnonzero(mask)." if array.dtype.kind == "b" else ""
        raise DTypeError(f"Subset needs integers as indices, not {array.dtype}.{hint}")
    return array.astype(np.int64)


def random_split(
    dataset: Indexable, lengths: Sequence[float], *, seed: int | None = None
) -> list[Subset]:
    """Deals the items out at random. `lengths` are counts, or fractions that add up to 1."""
    total = length_of("random_split", dataset)
    bounds = itertools.accumulate(_counts(list(lengths), total), initial=0)
    key = f"split {chosen_seed('random_split', seed)}"
    return [
        Subset(dataset, shuffled(total, key, start, stop))
        for start, stop in itertools.pairwise(bounds)
    ]


def _counts(lengths: list[Any], total: int) -> list[int]:
    if all(isinstance(n, numbers.Real) for n in lengths) and min(lengths, default=0) >= 0:
        if all(isinstance(n, numbers.Integral) for n in lengths) and sum(lengths) == total:
            return [int(length) for length in lengths]
        if math.isclose(sum(lengths), 1):
            counts = [math.floor(total * fraction) for fraction in lengths]
            # What rounding down leaves over goes to the first parts, one item each.
            each, extra = divmod(total - sum(counts), len(counts))
            return [count + each + (n < extra) for n, count in enumerate(counts)]
    raise ArgumentError(
        f"random_split needs counts that add up to the dataset's {total} items, or fractions "
        f"that add up to 1, and none below 0, but got {lengths}."
    )
