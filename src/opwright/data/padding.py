"""Batches of sequences that differ in length."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opwright.data.collate import as_numpy, collate, contiguous, parts_of, rebuilt
from opwright.errors import ArgumentError, DTypeError, ShapeError
from opwright.ir import dtypes
from opwright.ops.checks import at_least, is_number, one_of, wholes
from opwright.runtime.array_libraries import library_of

_OP = "PaddingCollator"
Ragged: TypeAlias = "NDArray[Any] | list[Ragged]"


class PaddingCollator:
    """A `collate_fn` that pads each array, or list of numbers, to the longest in its batch.

    `value` and `axis` may be dictionaries by the keys or positions of an item's parts. With
    `lengths` or `mask`, a padded part becomes a tuple of its values and those.
    """

    def __init__(
        self,
        value: Any = 0,
        *,
        axis: Any = 0,
        side: str = "right",
        length: int | None = None,
        multiple_of: int = 1,
        lengths: bool = False,
        mask: bool = False,
    ) -> None:
        one_of(_OP, "side", side, ("left", "right"))
        self.value, self.axis, self.side = value, axis, side
        self.length = None if length is None else at_least(_OP, "length", length, 0)
        self.multiple_of = at_least(_OP, "multiple_of", multiple_of, 1)
        if self.length and self.length % self.multiple_of:
            raise ArgumentError(f"{_OP} got length={length}, which {multiple_of=} does not divide.")
        self.lengths, self.mask = lengths, mask

    def __call__(self, items: Sequence[Any]) -> Any:
        if not len(items):
            raise ArgumentError(f"{_OP} needs one item or more.")
        return self._batch(items, self.value, self.axis, "item")

    def _batch(self, items: Sequence[Any], value: Any, axis: Any, where: str) -> Any:
        first, depths = items[0], [_depth(item) for item in items]
        is_text = all(type(x) is list and all(isinstance(y, str) for y in x) for x in items)
        if is_text and any(items):
            return list(items)
        if not all(depths) and isinstance(first, Mapping | tuple | list):
            parts = parts_of(items, where)
            values = _by_part("value", value, first, where)
            axes = _by_part("axis", axis, first, where)
            batches = [
                self._batch(part, values[key], axes[key], f"{where}[{key!r}]")
                for key, part in parts.items()
            ]
            return rebuilt(first, batches)
        for name, setting in (("value", value), ("axis", axis)):
            if isinstance(setting, Mapping):
                raise ArgumentError(f"{_OP} got a dictionary as {name}, but {where} has no parts.")
        if not all(depths):
            return collate(items, where)
        if axis is None:
            arrays = list(map(as_numpy, items))
            dtype = _common_dtype(arrays, value)
            return collate([x.astype(dtype, copy=False) for x in arrays], where)
        return self._padded(items, value, axis, where)

    def _padded(self, items: Sequence[Any], value: Any, axis: Any, where: str) -> Any:
        sequences = [_converted(item) for item in items]
        ndim = max(map(_depth, items))
        axes = _axes(axis, ndim, where)
        sizes = [list(_sizes(x, 0, ndim, where)) for x in sequences]
        extents = np.zeros((len(items), ndim), np.int64)
        for row, found in zip(extents, sizes, strict=True):
            for n, size in found:
                row[n] = max(row[n], size)
        shape = extents.max(0).tolist()
        for n, size in itertools.chain.from_iterable(sizes):
            if n not in axes and size != shape[n]:
                raise ShapeError(
                    f"{_OP} pads axis {axis} of {where}, but its axis {n} has the lengths {size} "
                    f"and {shape[n]}. Make them alike, or name that in axis=."
                )
        for n in axes:
            shape[n] = self._padded_length(shape[n], where)
        dtype = _common_dtype(list(_arrays(sequences)), value)
        values = np.full((len(items), *shape), _filler(value, dtype, where), dtype)
        real = np.zeros([len(items), *(shape[n] if n in axes else 1 for n in range(ndim))], bool)
        for sequence, own_values, own_real in zip(sequences, values, real, strict=True):
            self._write(sequence, own_values, own_real)
        results = [values]
        if self.lengths:
            results.append(extents[:, axes if np.ndim(axis) else axes[0]])
        if self.mask:
            results.append(real.squeeze(tuple(n + 1 for n in range(ndim) if n not in axes)))
        return tuple(map(contiguous, results)) if len(results) > 1 else contiguous(values)

    def _padded_length(self, longest: int, where: str) -> int:
        if self.length is None:
            return longest + -longest % self.multiple_of
        if longest > self.length:
            raise ShapeError(
                f"{_OP} got length={self.length}, but one {where} is {longest} long. Shorten it "
                "in the dataset."
            )
        return self.length

    def _write(self, sequence: Ragged, values: NDArray[Any], real: NDArray[Any]) -> None:
        """`real` has the length 1 on each axis that is not padded."""
        if isinstance(sequence, list) and sequence:
            start = len(values) - len(sequence) if self.side == "left" else 0
            for n, inner in enumerate(sequence, start):
                self._write(inner, values[n], real[min(n, len(real) - 1)])
            return
        place = [
            slice(full - size, full) if self.side == "left" else slice(size)
            for size, full in zip(np.shape(sequence), values.shape, strict=False)
        ]
        if np.size(sequence):
            values[*place] = sequence
        pairs = zip(place, real.shape, values.shape, strict=False)
        real[*(part if own == full else slice(None) for part, own, full in pairs)] = True


def _depth(item: Any) -> int:
    """The axes of an array or of nested lists of numbers, and 0 for anything else."""
    if not isinstance(item, list):
        return len(item.shape) if library_of(item) else 0
    if all(map(_is_scalar, item)):
        return 1
    inner = [_depth(x) if isinstance(x, list) else 0 for x in item]
    # An empty list may stand for any number of axes.
    known = {depth for depth, x in zip(inner, item, strict=True) if not depth or x}
    return max(inner) + 1 if 0 not in known and len(known) < 2 else 0


def _is_scalar(x: Any) -> bool:
    if isinstance(x, int | float | complex | np.number | np.bool_):
        return True
    return not isinstance(x, str | bytes) and bool(library_of(x)) and not x.shape


def _converted(item: Any) -> Ragged:
    if not isinstance(item, list):
        return as_numpy(item)
    if not item or isinstance(item[0], list):
        return [_converted(inner) for inner in item]
    return as_numpy([as_numpy(x) for x in item] if library_of(item[0]) else item)


def _arrays(sequence: Ragged) -> Iterator[NDArray[Any]]:
    if isinstance(sequence, list):
        for inner in sequence:
            yield from _arrays(inner)
    else:
        yield sequence


def _sizes(sequence: Ragged, first: int, ndim: int, where: str) -> Iterator[tuple[int, int]]:
    """Each axis from `first` on with its length, once for each list or array along it."""
    if isinstance(sequence, list) and first < ndim:
        yield first, len(sequence)
        for inner in sequence:
            yield from _sizes(inner, first + 1, ndim, where)
    elif (own := first + np.ndim(sequence)) == ndim:
        yield from enumerate(np.shape(sequence), first)
    else:
        raise ShapeError(
            f"{_OP} cannot pad a batch in which one {where} has {ndim} axes and another has {own}."
        )


def _axes(axis: Any, ndim: int, where: str) -> list[int]:
    given = wholes(_OP, "an axis", axis)
    axes = [n % ndim for n in given]
    if not all(-ndim <= n < ndim for n in given) or len(set(axes)) < len(axes):
        raise ShapeError(f"{_OP} cannot pad axis {axis} of {where}, which has {ndim} axes.")
    return axes


def _common_dtype(arrays: list[NDArray[Any]], value: Any) -> np.dtype[Any]:
    """Integers beside floats take the floats' dtype. Empty arrays count only if all are."""
    found = {x.dtype for x in arrays if x.size} or {x.dtype for x in arrays}
    if not found:
        return as_numpy(value if is_number(value) else 0).dtype
    known = [dtypes.as_dtype(x) for x in found]
    return np.result_type(*([x for x in known if dtypes.is_inexact(x)] or known))


def _filler(value: Any, dtype: np.dtype[Any], where: str) -> NDArray[Any]:
    if not is_number(value):
        raise DTypeError(f"{_OP} needs a number as the value for {where}, not {value!r}.")
    with np.errstate(all="ignore"):
        filler = np.array(value).astype(dtype)
    rounds = dtypes.is_inexact(dtype) and np.isfinite(filler) == np.isfinite(value)
    if not rounds and filler.item() != value:
        raise DTypeError(f"{_OP} cannot pad {where} with {value}, which {dtype} does not hold.")
    return filler


def _by_part(name: str, setting: Any, item: Any, where: str) -> dict[Any, Any]:
    """One setting for all the parts of `item`, or a dictionary in which those left out get 0."""
    keys = list(item) if isinstance(item, Mapping) else range(len(item))
    if not isinstance(setting, Mapping):
        return dict.fromkeys(keys, setting)
    positions = {field: n for n, field in enumerate(getattr(item, "_fields", ()))}
    given = {positions.get(key, key): x for key, x in setting.items()}
    if unknown := [key for key in given if key not in keys]:
        raise ArgumentError(
            f"{_OP} got {name} for {unknown}, but {where} has the parts {list(positions or keys)}."
        )
    return dict.fromkeys(keys, 0) | given
