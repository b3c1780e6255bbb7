"""Rearranging elements. On a `Tensor`, whatever can be a view is one."""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import count, cycle, islice, pairwise
from typing import Any

import numpy as np

from opwright.errors import DTypeError, ShapeError
from opwright.frontend.tensor.probabilities import carried, lists_marks
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tensor.trees import leaves, map_leaves
from opwright.frontend.tracing.primitive import primitive
from opwright.frontend.tracing.trace import node_of, wrap
from opwright.frontend.tracing.views import view
from opwright.ir import build, dtypes
from opwright.ir.dtypes import default_dtype
from opwright.ir.node import Node, cast, const
from opwright.ir.sizes import is_symbolic
from opwright.ops.checks import (
    Axes,
    as_shape,
    at_least,
    common_shape,
    many_axes,
    method,
    one_axis,
    one_of,
    promoted,
    whole,
    wholes,
)
from opwright.ops.elementwise import where
from opwright.ops.indexing import rows_at
from opwright.runtime.context import recordable


def _listed(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray) else value


def viewing(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs `function` directly on a `Tensor`, so that memory is shared, and else as a primitive."""
    compiled = primitive(function)

    @functools.wraps(function)
    def call(x: Array, *args: Any, **kwargs: Any) -> Any:
        # Lengths and axes are fixed at compile time, even if they come as a NumPy array.
        args, kwargs = map_leaves(_listed, (args, kwargs))
        if isinstance(x, Tensor):
            return function(x, *args, **kwargs)
        return map_leaves(functools.partial(carried, x), compiled(x, *args, **kwargs))

    return recordable(call)


@method
@viewing
def reshape(x: Array, shape: Any) -> Array:
    """The same elements in another shape. One length may be -1, for whatever is left."""
    lengths = wholes("reshape", "a length", shape)
    known = math.prod(length for length in lengths if length != -1)
    new = lengths
    if lengths.count(-1) == 1 and known > 0:
        new = tuple(x.size // known if length == -1 else length for length in lengths)
    if any(length < 0 for length in new) or math.prod(new) != x.size:
        raise ShapeError(f"reshape cannot make the shape {lengths} from {x.shape}.")
    return view(x, lambda node: build.reshape(node, new))


@method
@viewing
def flatten(x: Array, start_axis: int = 0, end_axis: int = -1) -> Array:
    """`x` with the axes from `start_axis` to `end_axis`, both included, merged into one."""
    shape = x.shape or (1,)
    first, last = (one_axis("flatten", axis, shape) for axis in (start_axis, end_axis))
    if first > last:
        raise ShapeError(f"flatten got a start_axis {start_axis} after its end_axis {end_axis}.")
    return reshape(x, (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]))


@method
@viewing
def permute(x: Array, axes: Sequence[int]) -> Array:
    """Axis n of the result is axis `axes[n]` of `x`."""
    order = many_axes("permute", axes, x.shape)
    if len(order) != x.ndim:
        raise ShapeError(f"permute needs all {x.ndim} axes of shape {x.shape}, but got {axes}.")
    return view(x, lambda node: build.permute(node, order))


@method
@viewing
def transpose(x: Array, axes: Sequence[int] | None = None) -> Array:
    """As `permute`, but reverses the axes if none are given."""
    return permute(x, range(x.ndim)[::-1] if axes is None else axes)


@method
@viewing
def swapaxes(x: Array, axis1: int, axis2: int) -> Array:
    """`x` with two axes exchanged, as PyTorch's `transpose` does."""
    a, b = (one_axis("swapaxes", axis, x.shape) for axis in (axis1, axis2))
    return permute(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


@method
@viewing
def expand_dims(x: Array, axis: int | Sequence[int]) -> Array:
    """`x` with new axes of length 1, at these positions of the result."""
    count = len(wholes("expand_dims", "an axis", axis))
    new, old = many_axes("expand_dims", axis, x.shape, count), iter(x.shape)
    return reshape(x, [1 if n in new else next(old) for n in range(x.ndim + count)])


@method
@viewing
def squeeze(x: Array, axis: Axes = None) -> Array:
    """`x` without the given axes, which must have length 1, or without all such axes."""
    axes = many_axes("squeeze", axis, x.shape)
    if axis is not None and any(x.shape[n] != 1 for n in axes):
        raise ShapeError(f"squeeze can only drop axes of length 1, not {axis} of shape {x.shape}.")
    return reshape(x, [length for n, length in enumerate(x.shape) if length != 1 or n not in axes])


@method
@viewing
def broadcast_to(x: Array, shape: Any) -> Array:
    """`x` repeated along new first axes and along those of length 1. A tensor gives a view."""
    new = as_shape("broadcast_to", shape)
    pairs = zip(reversed(x.shape), reversed(new), strict=False)
    if len(new) < x.ndim or any(old not in (1, length) for old, length in pairs):
        raise ShapeError(f"broadcast_to cannot make the shape {new} from {x.shape}.")
    return view(x, lambda node: build.broadcast(node, new))


def broadcast_shapes(*shapes: Any) -> tuple[int, ...]:
    """The shape that arrays of all these shapes broadcast to."""
    return common_shape("broadcast_shapes", [as_shape("broadcast_shapes", x) for x in shapes])


@recordable
def broadcast_arrays(*arrays: Array) -> tuple[Array, ...]:
    """Each array, broadcast to the shape that they share."""
    shape = common_shape("broadcast_arrays", [tuple(np.shape(x)) for x in arrays])
    return tuple(broadcast_to(x, shape) for x in arrays)


@method
@viewing
def flip(x: Array, axis: Axes = None) -> Array:
    """`x` in reverse order along the given axes, or along all. A tensor gives a view."""
    axes = many_axes("flip", axis, x.shape)
    return x[tuple(slice(None, None, -1 if n in axes else 1) for n in range(x.ndim))]


@viewing
def split(x: Array, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Array]:
    """Equal parts if given their number, else the parts between the given positions."""
    axis = one_axis("split", axis, x.shape)
    length = x.shape[axis]
    cuts = list(wholes("split", "a position", indices_or_sections))
    if isinstance(indices_or_sections, int | np.integer):
        if cuts[0] < 1 or length % cuts[0]:
            raise ShapeError(
                f"split cannot cut axis {axis} of {x.shape} into {cuts[0]} equal parts."
            )
        cuts = [n * length // cuts[0] for n in range(1, cuts[0])]
    return [x[(slice(None),) * axis + (slice(*ends),)] for ends in pairwise([0, *cuts, length])]


@viewing
def unstack(x: Array, axis: int = 0) -> tuple[Array, ...]:
    """The slices of `x` along `axis`, each without that axis."""
    axis = one_axis("unstack", axis, x.shape)
    return tuple(x[(slice(None),) * axis + (n,)] for n in range(x.shape[axis]))


def _joinable(op: str, arrays: Sequence[Array]) -> list[Node]:
    if not len(arrays):
        raise ShapeError(f"{op} needs at least one array.")
    nodes, weak = promoted(list(arrays))
    return [cast(node, default_dtype(node.dtype)) for node in nodes] if weak else nodes


@method
@primitive
def concat(arrays: Sequence[Array], axis: int = 0) -> Array:
    """Joins arrays along an axis that they have, in their common dtype."""
    nodes = _joinable("concat", arrays)
    axis = one_axis("concat", axis, nodes[0].shape)
    if len({(node.ndim, build.resized(node.shape, axis, 0)) for node in nodes}) > 1:
        shapes = ", ".join(str(node.shape) for node in nodes)
        raise ShapeError(f"concat needs shapes that differ only on axis {axis}, but got {shapes}.")
    return wrap(build.concat(nodes, axis))


@method
@primitive
def stack(arrays: Sequence[Array], axis: int = 0) -> Array:
    """Joins arrays of one shape along a new axis, in their common dtype."""
    nodes = _joinable("stack", arrays)
    shape = nodes[0].shape
    if any(node.shape != shape for node in nodes):
        shapes = ", ".join(str(node.shape) for node in nodes)
        raise ShapeError(f"stack needs equal shapes, but got {shapes}.")
    axis = one_axis("stack", axis, shape, 1)
    shape = (*shape[:axis], 1, *shape[axis:])
    return wrap(build.concat([build.reshape(node, shape) for node in nodes], axis))


def stacked(x: Any) -> Any:
    """A list that stands for an array is stacked if that keeps the marks of probabilities."""
    return stack(x) if lists_marks(x) else x


@recordable
def pad(x: Array, pad_width: Any, mode: str = "constant", *, constant_values: float = 0) -> Array:
    """Widens `x`. `pad_width` is (before, after) for each axis, and `mode` is as in NumPy."""
    if isinstance(constant_values, tuple | list):
        raise DTypeError(f"pad needs one number as constant_values, not {constant_values}.")
    return _pad(x, map_leaves(_listed, pad_width), mode, constant_values=constant_values)


@primitive
def _pad(x: Array, pad_width: Any, mode: str, *, constant_values: float) -> Array:
    one_of("pad", "mode", mode, ("constant", "edge", "reflect", "symmetric", "wrap"))
    given = [whole("pad", "a width", width) for width in leaves(pad_width)]
    try:  # By their positions, since NumPy would fix a symbolic width.
        numbers = count()
        pairs = np.broadcast_to(map_leaves(lambda _: next(numbers), pad_width), (x.ndim, 2))
    except ValueError:
        raise ShapeError(f"pad cannot apply the widths {pad_width} to shape {x.shape}.") from None
    if not all(width > -1 for width in given):
        raise ShapeError(f"pad needs widths of 0 or more, but got {pad_width}.")
    padded, inside = node_of(x), const(True, dtypes.boolean, x.shape)
    for axis, pair in enumerate(pairs):
        before, after = (given[n] for n in pair)
        if mode == "constant":
            padded, inside = (build.pad(node, axis, before, after) for node in (padded, inside))
        elif before or after:
            if not x.shape[axis]:
                raise ShapeError(f"pad cannot extend an empty axis of {x.shape} in mode {mode!r}.")
            padded = rows_at(padded, _sources(x.shape[axis], before, after, mode), axis)
    if constant_values == 0 or mode != "constant":
        return wrap(padded)
    return where(wrap(inside), wrap(padded), wrap(const(constant_values, x.dtype)))


def _sources(length: int, before: int, after: int, mode: str) -> Node:
    """For each position of a padded axis, the one that it copies."""
    reach = max(before, after)
    # All lengths beyond the margins' reach copy the same places, as counted from their ends.
    size = 2 * int(reach) + 2 if is_symbolic(length) and length > reach else int(length)

    def margin(places: Any) -> Node:
        if mode == "edge" or size == 1:
            places = places.clip(0, size - 1)
        elif mode == "wrap":
            places = places % size
        else:
            period = 2 * size - 2 * (mode == "reflect")
            places = np.minimum(places % period, period - (mode == "symmetric") - places % period)
        if not is_symbolic(length):
            return build.array(places)
        return build.array(places) + build.array(np.where(places > reach, 1, 0)) * (length - size)

    left, right = margin(np.arange(-before, 0)), margin(np.arange(size, size + after))
    return build.concat([left, build.iota(length), right], 0)


@recordable
def repeat(x: Array, repeats: int | Sequence[int], axis: int | None = None) -> Array:
    """Each element `repeats` times, or as often as its own entry there says."""
    return _repeat(x, _listed(np.asarray(repeats)), axis)


@primitive
def _repeat(x: Array, repeats: Any, axis: int | None) -> Array:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, one_axis("repeat", axis, x.shape))
    counts = [at_least("repeat", "a count", n, 0) for n in wholes("repeat", "a count", repeats)]
    if len(counts) == 1:
        spread = broadcast_to(
            expand_dims(x, axis + 1), (*x.shape[: axis + 1], *counts, *x.shape[axis + 1 :])
        )
        return spread.reshape(build.resized(x.shape, axis, x.shape[axis] * counts[0]))
    if len(counts) != x.shape[axis]:
        raise ShapeError(f"repeat got {len(counts)} counts for axis {axis} of shape {x.shape}.")
    return wrap(rows_at(node_of(x), build.array(np.arange(len(counts)).repeat(counts)), axis))


@primitive
def unfold(x: Array, axis: int, size: int, step: int = 1) -> Array:
    """The windows of `size` that start every `step` along `axis`. A new last axis runs in each."""
    axis = one_axis("unfold", axis, x.shape)
    size, step = at_least("unfold", "size", size, 1), at_least("unfold", "step", step, 1)
    if size > x.shape[axis]:
        raise ShapeError(f"unfold cannot fit a window of {size} into axis {axis} of {x.shape}.")
    count, spec = (x.shape[axis] - size) // step + 1, build.Window(axis, x.ndim, step, 1)
    return wrap(build.window(build.reshape(node_of(x), (*x.shape, 1)), spec, count, size))


@primitive
def roll(x: Array, shift: int | Sequence[int], axis: Axes = None) -> Array:
    """Moves the elements along `axis`. Those that leave at one end come in at the other."""
    if axis is None:
        return roll(x.reshape(-1), shift, 0).reshape(x.shape)
    shifts, axes = wholes("roll", "a shift", shift), wholes("roll", "an axis", axis)
    if len({len(shifts), len(axes)} - {1}) > 1:
        raise ShapeError(f"roll needs one shift for each axis, but got {shift} for {axis}.")
    for steps, n in islice(zip(cycle(shifts), cycle(axes)), max(len(shifts), len(axes))):
        n = one_axis("roll", n, x.shape)
        x = concat(split(x, [-steps % max(x.shape[n], 1)], n)[::-1], n)
    return x
