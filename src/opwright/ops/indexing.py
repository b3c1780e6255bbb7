"""Reading and writing by position. An index that is out of range raises `IndexError`."""

import math
from typing import Any, NamedTuple

import numpy as np

from opwright.errors import ArgumentError, BoundsError, DTypeError, ShapeError, TraceError
from opwright.frontend.tensor.probabilities import note_write
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tensor.trees import leaves
from opwright.frontend.tracing.primitive import primitive
from opwright.frontend.tracing.trace import node_of, wrap
from opwright.frontend.tracing.views import assign, fit, view
from opwright.ir import build, dtypes, ops
from opwright.ir.node import Node, Shape, apply, const, where
from opwright.ops.checks import (
    checked_index,
    common_shape,
    dtype_of,
    integers,
    method,
    one_axis,
    whole,
)
from opwright.runtime.array_libraries import library_of
from opwright.runtime.context import current, recordable


def _is_array(item: Any) -> bool:
    return isinstance(item, list | tuple) or library_of(item) is not None


def _spelled_out(items: tuple[Any, ...], shape: Shape) -> list[Any]:
    """One item for each axis, and None for each new one."""
    if any(isinstance(item, bool | np.bool_) for item in items):
        raise DTypeError("A boolean is not an index. Use ow.where to choose by a condition.")
    ellipses = [n for n, item in enumerate(items) if item is ...]
    spare = len(shape) - sum(item is not None and item is not ... for item in items)
    if spare < 0 or len(ellipses) > 1:
        raise BoundsError(f"The index has too many parts for an array of shape {shape}.")
    at = ellipses[0] if ellipses else len(items)
    return [*items[:at], *[slice(None)] * spare, *items[at + 1 :]]


def _kept(length: int, start: int | None, stop: int | None, step: int | None) -> tuple[int, ...]:
    """The first position of a slice, how many it has, and its step. `range` would fix a size."""
    step = 1 if step is None else step
    ends = (0, length) if step > 0 else (length - 1, -1)
    start, stop = (
        end if x is None else max(min(x + length if x < 0 else x, ends[step > 0]), ends[step < 0])
        for x, end in zip((start, stop), ends, strict=True)
    )
    return start, max(-((start - stop) // step), 0), step


def _basic(node: Node, items: list[Any]) -> Node:
    shape, axis, given = [], 0, node.shape
    for item in items:
        if item is None:
            shape.append(1)
            continue
        length = given[axis]
        if isinstance(item, slice):
            parts = (item.start, item.stop, item.step)
            if item.step == 0:
                raise ArgumentError("A slice cannot have a step of 0.")
            start, count, step = _kept(
                length, *(x if x is None else whole("A slice", "a bound", x) for x in parts)
            )
            node = build.slice_axis(node, axis, start, count, step)
            shape.append(count)
        else:
            position = whole("Indexing", "an index", item)
            if not -length <= position < length:
                raise BoundsError(f"The index {position} is outside axis {axis} of shape {given}.")
            node = build.slice_axis(node, axis, position + length * (position < 0), 1)
        axis += 1
    return build.reshape(node, tuple(shape))


def _is_mask(item: Any) -> bool:
    if library_of(item):
        return dtype_of(item) == dtypes.boolean
    return (
        _is_array(item)
        and bool(leaves(item))
        and all(isinstance(x, bool | np.bool_) for x in leaves(item))
    )


def _without_masks(index: Any, shape: Shape) -> tuple[Any, ...]:
    """A boolean mask stands for the positions at which it is true."""
    items = index if isinstance(index, tuple) else (index,)
    counts = [np.ndim(x) if _is_mask(x) else int(x is not None and x is not ...) for x in items]
    found, axis = [], 0
    for item, count in zip(items, counts, strict=True):
        if not _is_mask(item):
            found.append(item)
        elif current.trace and isinstance(item, Tensor):
            raise TraceError(
                "A boolean mask selects a number of elements that is not known while tracing. "
                "Use ow.where(mask, a, b), which keeps the shape."
            )
        else:
            _check_mask(item, shape[axis:], shape)
            found += np.nonzero(np.asarray(item))
        axis += max(len(shape) - sum(counts), 0) if item is ... else count
    return tuple(found)


def _check_mask(mask: Any, axes: Shape, shape: Shape) -> None:
    if not np.ndim(mask) or tuple(np.shape(mask)) != axes[: np.ndim(mask)]:
        raise BoundsError(
            f"A mask of shape {tuple(np.shape(mask))} does not fit its axes in {shape}."
        )


class _Picks(NamedTuple):
    """The part of an index that is made of arrays."""

    indices: list[Array]
    axes: tuple[int, ...]
    place: int
    """Where their common shape goes in the result."""


def _parsed(x: Tensor, index: tuple[Any, ...]) -> tuple[Tensor, _Picks | None]:
    """The view that the slices give, and what is left to pick from it."""
    items = _spelled_out(index, x.shape)
    if not any(map(_is_array, items)):
        return view(x, lambda node: _basic(node, items)), None
    # Beside an array, a whole number counts as an array too, as in NumPy.
    picks = {n: x for n, x in enumerate(items) if x is not None and not isinstance(x, slice)}
    slices = [slice(None) if n in picks else item for n, item in enumerate(items)]
    # Even an ellipsis that stands for no axis separates them.
    places = [n for n, x in enumerate(index) if not (x is None or x is ... or isinstance(x, slice))]
    place = min(picks) if places[-1] - places[0] == len(places) - 1 else 0
    return view(x, lambda node: _basic(node, slices)), _Picks(
        [*picks.values()], tuple(picks), place
    )


@method
@recordable
def getitem(x: Array, index: Any) -> Array:
    index = _without_masks(index, x.shape)
    if not isinstance(x, Tensor):
        return _getitem_of_any(x, index)
    rest, picks = _parsed(x, index)
    return _pick(rest, picks) if picks else rest


_getitem_of_any = primitive(getitem)


def _as_table(x: Tensor, picks: _Picks) -> tuple[Node, Node, list[int]]:
    """`x` with the picked axes merged into one, the index into that, and the order of its axes."""
    indices, axes, place = picks
    given, flat = [integers("Indexing", "an index array", index) for index in indices], None
    shape = common_shape("Indexing", [index.shape for index in given])
    for axis, index in zip(axes, given, strict=True):
        index = checked_index("The index", index, x.shape[axis], from_end=True)
        index = build.broadcast(index, shape)
        flat = index if flat is None else flat * x.shape[axis] + index
    assert flat is not None
    others = [axis for axis in range(x.ndim) if axis not in axes]
    order = [*others[:place], *axes, *others[place:]]
    node, merged = build.permute(node_of(x), order), math.prod(x.shape[axis] for axis in axes)
    return (
        build.reshape(node, (*node.shape[:place], merged, *node.shape[place + len(axes) :])),
        flat,
        order,
    )


@primitive
def _pick(x: Tensor, picks: _Picks) -> Tensor:
    table, index, _ = _as_table(x, picks)
    return wrap(rows_at(table, index, picks.place))


@primitive
def _put(x: Tensor, picks: _Picks, value: Array) -> Tensor:
    """`x` with `value` at the picked places. Of several for one place, the last one stays."""
    (table, index, order), axis = _as_table(x, picks), picks.place
    before, length, after = table.shape[:axis], table.shape[axis], table.shape[axis + 1 :]
    values = fit(value, (*before, *index.shape, *after), x.dtype)
    if not index.size:
        return x
    winners = _last_writers(build.reshape(index, (index.size,)), length)
    values = build.reshape(values, (*before, index.size, *after))
    written = build.broadcast(build.reshape(winners >= 0, (length, *[1] * len(after))), table.shape)
    table = where(written, rows_at(values, apply(ops.MAX, winners, 0), axis), table)
    table = build.reshape(table, tuple(x.shape[n] for n in order))
    return wrap(build.permute(table, [order.index(n) for n in range(x.ndim)]))


def _last_writers(index: Node, length: int) -> Node:
    """For each of `length` places, the last position in `index` that names it, or -1."""
    return build.scatter_max(const(-1, index.dtype, (length,)), index, build.iota(index.size), 0)


@primitive
def _put_where(x: Tensor, mask: Array, value: Array) -> Tensor:
    chosen = node_of(mask)
    new = build.broadcast(fit(value, x.shape[chosen.ndim :], x.dtype), x.shape)
    chosen = build.reshape(chosen, chosen.shape + (1,) * (x.ndim - chosen.ndim))
    return wrap(where(build.broadcast(chosen, x.shape), new, node_of(x)))


def rows_at(table: Node, index: Node, axis: int) -> Node:
    """Replaces `axis` by the shape of `index`, which is already checked."""
    before, after = table.shape[:axis], table.shape[axis + 1 :]
    column = build.reshape(index, (index.size, *[1] * len(after)))
    picked = build.gather(table, build.broadcast(column, (*before, index.size, *after)), axis)
    return build.reshape(picked, (*before, *index.shape, *after))


@method
def setitem(x: Tensor, index: Any, value: Array) -> None:
    if _is_mask(index) and math.prod(np.shape(value)[: np.ndim(index) - x.ndim or None]) == 1:
        # One value for all that the mask selects: their number is not needed, so this traces.
        _check_mask(index, x.shape, x.shape)
        assign(x, _put_where(x, index, value))
    else:
        rest, picks = _parsed(x, _without_masks(index, x.shape))
        assign(rest, _put(rest, picks, value) if picks else value)
    note_write(value, x)


@primitive
def take(x: Array, indices: Array, axis: int | None = None) -> Array:
    """The entries at `indices` along `axis`, or of the flattened array."""
    if axis is None:
        x, axis = x.reshape(-1), 0
    axis = one_axis("take", axis, x.shape)
    return _pick(x, _Picks([indices], (axis,), axis))


@primitive
def take_along_axis(x: Array, indices: Array, axis: int = -1) -> Array:
    """For each position of `indices`, the entry of `x` that it names along `axis`."""
    op, table = "take_along_axis", node_of(x)
    axis, index = one_axis(op, axis, x.shape), integers(op, "indices", indices)
    if index.ndim != x.ndim:
        raise ShapeError(
            f"{op} needs indices with {x.ndim} axes like {x.shape}, not {index.shape}."
        )
    shape = common_shape(op, [build.resized(node.shape, axis, 1) for node in (table, index)])
    index = checked_index("The index", index, x.shape[axis], from_end=True)
    table, index = (
        build.broadcast(n, build.resized(shape, axis, n.shape[axis])) for n in (table, index)
    )
    return wrap(build.gather(table, index, axis))
