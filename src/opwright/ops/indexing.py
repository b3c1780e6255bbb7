"""Reading and writing by position. An index that is out of range raises `IndexError`."""

import math
from typing import Any

import numpy as np

from opwright.errors import ArgumentError, BoundsError, DTypeError, ShapeError
from opwright.frontend.hosts import host_of
from opwright.frontend.primitive import primitive
from opwright.frontend.tensor import Array, Tensor
from opwright.frontend.trace import node_of, wrap
from opwright.frontend.views import assign, view
from opwright.ir import build
from opwright.ir.node import Node, Shape, cast
from opwright.ops.checks import checked_index, common_shape, integers, method, one_axis, whole


def _is_array(item: Any) -> bool:
    return isinstance(item, list | tuple) or host_of(item) is not None


def _spelled_out(index: Any, shape: Shape) -> list[Any]:
    """One item for each axis, and None for each new one."""
    items = list(index) if isinstance(index, tuple) else [index]
    if any(isinstance(item, bool | np.bool_) for item in items):
        raise DTypeError("A boolean is not an index. Use ow.where to choose by a condition.")
    ellipses = [n for n, item in enumerate(items) if item is ...]
    spare = len(shape) - sum(item is not None and item is not ... for item in items)
    if spare < 0 or len(ellipses) > 1:
        raise BoundsError(f"The index has too many parts for an array of shape {shape}.")
    at = ellipses[0] if ellipses else len(items)
    return [*items[:at], *[slice(None)] * spare, *items[at + 1 :]]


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
            kept = range(length)[
                slice(*(x if x is None else whole("A slice", "a bound", x) for x in parts))
            ]
            node = build.slice_axis(node, axis, kept.start, len(kept), kept.step)
            shape.append(len(kept))
        else:
            position = whole("Indexing", "an index", item)
            if not -length <= position < length:
                raise BoundsError(f"The index {position} is outside axis {axis} of shape {given}.")
            node = build.slice_axis(node, axis, position % length, 1)
        axis += 1
    return build.reshape(node, tuple(shape))


@method
def getitem(x: Tensor, index: Any) -> Array:
    items = _spelled_out(index, x.shape)
    if not any(map(_is_array, items)):
        return view(x, lambda node: _basic(node, items))
    # Beside an array, a whole number counts as an array too, as in NumPy.
    picks = {n: x for n, x in enumerate(items) if x is not None and not isinstance(x, slice)}
    rest = view(
        x,
        lambda node: _basic(node, [slice(None) if n in picks else x for n, x in enumerate(items)]),
    )
    # Even an ellipsis that stands for no axis separates them.
    written = index if isinstance(index, tuple) else (index,)
    places = [
        n for n, x in enumerate(written) if not (x is None or x is ... or isinstance(x, slice))
    ]
    together = places[-1] - places[0] == len(places) - 1
    return _pick(rest, list(picks.values()), tuple(picks), min(picks) if together else 0)


@primitive
def _pick(x: Tensor, indices: list[Array], axes: tuple[int, ...], place: int) -> Tensor:
    """Indexes `axes` with arrays that broadcast together, and puts their shape at `place`."""
    node, flat = node_of(x), None
    given = [integers("Indexing", "an index array", index) for index in indices]
    shape = common_shape("Indexing", [index.shape for index in given])
    for axis, index in zip(axes, given, strict=True):
        index = checked_index("The index", index, x.shape[axis], from_end=True)
        index = build.broadcast(index, shape)
        flat = index if flat is None else flat * x.shape[axis] + index
    assert flat is not None
    others = [axis for axis in range(x.ndim) if axis not in axes]
    node = build.permute(node, [*others[:place], *axes, *others[place:]])
    merged = math.prod(x.shape[axis] for axis in axes)
    node = build.reshape(node, (*node.shape[:place], merged, *node.shape[place + len(axes) :]))
    return wrap(rows_at(node, flat, place))


def rows_at(table: Node, index: Node, axis: int) -> Node:
    """Replaces `axis` by the shape of `index`, which is already checked."""
    before, after = table.shape[:axis], table.shape[axis + 1 :]
    column = build.reshape(index, (index.size, *[1] * len(after)))
    picked = build.gather(table, build.broadcast(column, (*before, index.size, *after)), axis)
    return build.reshape(picked, (*before, *index.shape, *after))


@method
def setitem(x: Tensor, index: Any, value: Array) -> None:
    if any(map(_is_array, _spelled_out(index, x.shape))):
        raise DTypeError("Assignment takes numbers and slices as indices. See ow.scatter_add.")
    assign(x[index], value)


@primitive
def take(x: Array, indices: Array, axis: int | None = None) -> Array:
    """The entries at `indices` along `axis`, or of the flattened array."""
    if axis is None:
        x, axis = x.reshape(-1), 0
    axis = one_axis("take", axis, x.shape)
    return _pick(x, [indices], (axis,), axis)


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


@primitive
def scatter_add(x: Array, indices: Array, updates: Array, axis: int = 0) -> Array:
    """A copy of `x` with `updates` added at `indices` along `axis`. Repeated indices add up.

    Indices with one axis name whole slices, as in `take`. With as many axes as `x`, they name
    single elements, as in `take_along_axis`.
    """
    op, base = "scatter_add", node_of(x)
    axis, index = one_axis(op, axis, x.shape), integers(op, "indices", indices)
    given = index.shape
    if index.ndim == 1:
        index = build.reshape(index, build.resized((1,) * x.ndim, axis, index.size))
    added = cast(node_of(updates), x.dtype)
    shape = build.resized(x.shape, axis, index.shape[axis]) if index.ndim == x.ndim else None
    if shape is None or common_shape(op, [shape, index.shape, added.shape]) != shape:
        raise ShapeError(
            f"{op} cannot add updates of shape {added.shape} at indices of shape {given} along "
            f"axis {axis} of {x.shape}."
        )
    index = build.broadcast(checked_index("The index", index, x.shape[axis], from_end=True), shape)
    return wrap(build.scatter_add(base, index, build.broadcast(added, shape), axis))
