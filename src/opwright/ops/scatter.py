"""Combining values into the places that indices name."""

import math

from opwright.errors import ShapeError
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tracing.primitive import primitive
from opwright.frontend.tracing.trace import as_stored, node_of, wrap
from opwright.frontend.tracing.views import stored_as
from opwright.ir import build, dtypes, ops
from opwright.ir.node import Node, apply, cast, where
from opwright.ops.bits import from_sort_key, sort_key
from opwright.ops.checks import (
    checked_index,
    common_shape,
    floats,
    integers,
    one_axis,
    one_of,
    real_numbers,
)


def _operands(
    op: str, x: Tensor, indices: Array, updates: Array, axis: int
) -> tuple[Node, Node, Node, int]:
    """The base, the checked index and the updates in one shape, and the axis."""
    axis, index = one_axis(op, axis, x.shape), integers(op, "indices", indices)
    given = index.shape
    if index.ndim == 1:
        index = build.reshape(index, build.resized((1,) * x.ndim, axis, index.size))
    added = stored_as(updates, x.dtype)
    shape = build.resized(x.shape, axis, index.shape[axis]) if index.ndim == x.ndim else None
    if shape is None or common_shape(op, [shape, index.shape, added.shape]) != shape:
        raise ShapeError(
            f"{op} cannot add updates of shape {added.shape} at indices of shape {given} along "
            f"axis {axis} of {x.shape}."
        )
    index = checked_index("The index", index, x.shape[axis], from_end=True)
    return node_of(x), build.broadcast(index, shape), build.broadcast(added, shape), axis


@primitive
def scatter_add(x: Array, indices: Array, updates: Array, axis: int = 0) -> Array:
    """A copy of `x` with `updates` added at `indices` along `axis`. Repeated indices add up.

    Indices with one axis name whole slices, as in `take`. With as many axes as `x`, they name
    single elements, as in `take_along_axis`. The updates are first converted to the dtype of `x`.
    """
    return wrap(build.scatter_add(*_operands("scatter_add", x, indices, updates, axis)))


def _extreme(base: Node, index: Node, updates: Node, axis: int, greatest: bool) -> Node:
    """NaN wins either way."""

    def key(x: Node) -> Node:
        if x.is_float:
            return sort_key(where(x.differs(x), math.nan, x if greatest else -x))
        return sort_key(x) if greatest else sort_key(x) ^ -1

    found = build.scatter_max(key(base), index, key(updates), axis)
    if base.is_float:
        return from_sort_key(found, base.dtype) * (1 if greatest else -1)
    return from_sort_key(found if greatest else found ^ -1, base.dtype)


def _mean(base: Node, has_base: Node, index: Node, terms: Node, counts: Node, axis: int) -> Node:
    """Of the base where it counts, and of the terms with a count of 1."""
    total = build.scatter_add(where(has_base, base, 0), index, terms, axis)
    count = build.scatter_add(cast(has_base, counts.dtype), index, counts, axis)
    return total / cast(apply(ops.MAX, count, 1), base.dtype)


@primitive
def scatter_reduce(
    x: Array,
    indices: Array,
    updates: Array,
    axis: int = 0,
    *,
    reduce: str = "sum",
    include_self: bool = True,
) -> Array:
    """As `scatter_add`, with the "sum", "mean", "max" or "min" of the values that meet.

    Without `include_self`, `x` counts only where no index points. Tied values share the gradient.
    """
    op = "scatter_reduce"
    one_of(op, "reduce", reduce, ("sum", "mean", "max", "min"))
    x = x if reduce == "sum" else (floats if reduce == "mean" else real_numbers)(op, x)
    base, index, values, axis = _operands(op, x, indices, updates, axis)
    ones = cast(index, dtypes.int32).like(1)
    none = cast(base, dtypes.int32).like(0)
    has_base = (none if include_self else build.scatter_max(none, index, ones, axis)).equals(0)
    if reduce == "sum":
        return wrap(build.scatter_add(where(has_base, base, 0), index, values, axis))
    if reduce == "mean":
        return wrap(_mean(base, has_base, index, values, ones, axis))
    base, values = as_stored(base), as_stored(values)
    start = where(has_base, base, build.identity(ops.MAX if reduce == "max" else ops.MIN, x.dtype))
    best = _extreme(start, index, values, axis, reduce == "max")
    if not base.is_float:
        return wrap(best)
    won = values.equals(build.gather(best, index, axis))
    shared = _mean(
        base,
        has_base & base.equals(best),
        index,
        where(won, values, 0),
        cast(won, ones.dtype),
        axis,
    )
    return wrap(apply(ops.OVERWRITE, best, shared))
