"""Sorting and what builds on it. Sorts are stable, and NaN counts as the greatest value."""

import math

from opwright.errors import ArgumentError, ShapeError
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tracing.primitive import primitive
from opwright.frontend.tracing.trace import active, node_of, wrap
from opwright.ir import build, dtypes, ops
from opwright.ops.bits import sort_key
from opwright.ops.checks import along_axis, floats, one_of, real_numbers, tested, whole
from opwright.ops.create import arange, zeros
from opwright.ops.elementwise import isnan, minimum, where
from opwright.ops.indexing import rows_at
from opwright.ops.shape import concat, pad

_BLOCK = 32
MOST_PICKED = 16
_FEWEST_FOR_PICKING = 4096
"""Below this a sort takes microseconds, and needs no kernel to be compiled."""


def _order(op: str, x: Tensor, axis: int | None, descending: bool) -> tuple[Tensor, int, Tensor]:
    x = real_numbers(op, x)
    x, axis = along_axis(op, x, axis)
    if not descending:
        return x, axis, wrap(build.argsort(node_of(x), axis))
    # Sorted backwards and read backwards, ties keep their order.
    return x, axis, x.shape[axis] - 1 - wrap(build.argsort(node_of(x.flip(axis)), axis)).flip(axis)


def _leading(op: str, x: Tensor, axis: int, count: int, descending: bool) -> Tensor:
    """The first `count` positions in sorted order. A few are picked one by one, with no sort."""
    length = x.shape[axis]
    is_few = 0 < count <= min(MOST_PICKED, length // 2) and length < 2**31
    if not (is_few and x.size >= _FEWEST_FOR_PICKING and dtypes.kind(x.dtype) == "f"):
        order = _order(op, x, axis, descending)[2]
        return wrap(build.slice_axis(node_of(order), axis, 0, count))
    rows = x.detach().swapaxes(axis, -1)
    keys = wrap(sort_key(node_of(where(isnan(rows), math.nan, where(rows == 0, 0, rows)))))
    keys, places, found = keys if descending else ~keys, arange(length, dtype="int32"), []
    for _ in range(count):
        found.append(
            where(keys == keys.max(-1, keepdims=True), places, length).min(-1, keepdims=True)
        )
        keys = where(places == found[-1], build.identity(ops.MAX, keys.dtype), keys)
    picked: Tensor = concat(found, -1).astype(dtypes.int64).swapaxes(axis, -1)
    return picked


def _at(x: Tensor, positions: Tensor, axis: int) -> Tensor:
    return wrap(build.gather(node_of(x), node_of(positions), axis))


def _is_before(a: Tensor, b: Tensor) -> Array:
    return (a < b) | (isnan(b) & ~isnan(a))


@primitive
def argsort(x: Array, axis: int | None = -1, *, descending: bool = False) -> Array:
    """The positions that sort `x` along `axis`."""
    return _order("argsort", tested(x), axis, descending)[2]


@primitive
def sort(x: Array, axis: int | None = -1, *, descending: bool = False) -> Array:
    """The values in order along `axis`, or flattened. NaN counts as the greatest."""
    x, axis, order = _order("sort", x, axis, descending)
    return _at(x, order, axis)


def _position_of_rank(x: Tensor, k: int) -> Tensor:
    """Of each row's k-th greatest. It lies in one of the k blocks with the greatest maxima."""
    *rows, length = x.shape
    last = len(rows)
    if length < 4 * k * _BLOCK:
        return _leading("top_k", x, last, k, descending=True)[..., k - 1 : k]
    padded = pad(x, [*[(0, 0)] * last, (0, -length % _BLOCK)], constant_values=-math.inf)
    maxima = padded.reshape(*rows, padded.shape[-1] // _BLOCK, _BLOCK).max(-1)
    # In their own order again, so that ties still go to the lower index.
    blocks = sort(_leading("top_k", maxima, last, k, descending=True))
    candidates = (blocks[..., None] * _BLOCK + arange(_BLOCK)).reshape(*rows, k * _BLOCK)
    return _at(candidates, _position_of_rank(_at(padded, candidates, last), k), last)


@primitive
def top_k(x: Array, k: int, axis: int = -1) -> Array:
    """`x` with all but its `k` greatest entries along `axis` set to -inf.

    A tie goes to the lower index. The gradient flows to the entries that are kept.
    """
    x = floats("top_k", tested(x))
    x, axis = along_axis("top_k", x, axis)
    length, k = x.shape[axis], whole("top_k", "k", k)
    if not 0 <= k <= length:
        raise ArgumentError(f"top_k cannot keep {k} entries of axis {axis} in shape {x.shape}.")
    if k == 0:
        return where(False, x, -math.inf)
    last = _position_of_rank(x.detach().swapaxes(axis, -1), k).swapaxes(axis, -1)
    least, positions = (
        _at(x, last, axis),
        arange(length).reshape(length, *[1] * (x.ndim - 1 - axis)),
    )
    kept = _is_before(least, x) | (~_is_before(x, least) & (positions <= last))
    return where(kept, x, -math.inf)


@primitive
def topk(x: Array, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Array, Array]:
    """The `k` greatest values along `axis` in order, or the least, and their positions."""
    x = real_numbers("topk", tested(x))
    x, axis = along_axis("topk", x, axis)
    if not 0 <= whole("topk", "k", k) <= x.shape[axis]:
        raise ArgumentError(f"topk cannot take {k} entries of axis {axis} in shape {x.shape}.")
    positions = _leading("topk", x, axis, k, largest)
    return _at(x, positions, axis), positions


@primitive
def searchsorted(a: Array, v: Array, side: str = "left") -> Array:
    """For each of `v`, the first or last position in the sorted vector `a` where it could go."""
    op = "searchsorted"
    one_of(op, "side", side, ("left", "right"))
    # Nothing here is rounded to float32, which would move a value past its neighbours.
    a, v = (active().adopt(tested(x)) for x in (a, v))
    kinds = {dtypes.kind(real_numbers(op, x).dtype) for x in (a, v)}
    if len(kinds) > 1 and "f" in kinds:
        a, v = a.astype(dtypes.float64), v.astype(dtypes.float64)
    if a.ndim != 1:
        raise ShapeError(f"{op} needs a sorted array with one axis, not shape {a.shape}.")
    passed = zeros(v.shape, dtypes.int64)
    for bit in reversed(range(len(a).bit_length())):
        further = minimum(passed + (1 << bit), len(a))
        met = wrap(rows_at(node_of(a), node_of(further - 1), 0))
        passed = where(
            _is_before(met, v) if side == "left" else ~_is_before(v, met), further, passed
        )
    return passed
