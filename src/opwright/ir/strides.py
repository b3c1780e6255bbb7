"""Where the elements of a view lie in memory. Strides count elements, not bytes."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from opwright.ir import ops
from opwright.ir.node import Node, Shape
from opwright.ir.sizes import estimate, magnitude, same

Strides: TypeAlias = tuple[int, ...]


class Layout(NamedTuple):
    offset: int
    strides: Strides


def check_size(size: int) -> None:
    """NumPy raises a `MemoryError` only for sizes that it can count."""
    if estimate(size) >> 62:
        raise MemoryError(f"Unable to allocate {size:,} bytes, which no address can reach.")


def largest_divisor(length: int, most: int) -> int:
    """The longest block, of at most `most` but at least 1, that leaves no remainder."""
    return next((n for n in range(min(most, length), 0, -1) if length % n == 0), 1)


def contiguous(shape: Shape) -> Strides:
    strides, step = [], 1
    for length in reversed(shape):
        strides.append(step)
        step *= length
    return tuple(reversed(strides))


def is_contiguous(shape: Shape, strides: Strides) -> bool:
    expected = contiguous(shape)
    return all(n == 1 or same(a, b) for n, a, b in zip(shape, strides, expected, strict=True))


def strides_like(shape: Shape, strides: Strides, other: Shape) -> Strides:
    """For an array of the `other` shape whose axes lie in the same order, with the same gaps."""
    found, step, scaled = list(strides), 1, 1
    for axis in sorted(range(len(shape)), key=lambda n: (abs(strides[n]), shape[n] > 1, -n)):
        if abs(strides[axis]) == step:
            found[axis] = scaled if strides[axis] > 0 else -scaled
        if strides[axis] and shape[axis] > 1:
            step = abs(strides[axis]) * shape[axis]
            scaled = (found[axis] if strides[axis] > 0 else -found[axis]) * other[axis]
    return tuple(found)


def reshape_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The smallest runs of old and of new axes that hold the same elements, without unit axes."""
    olds = [axis for axis, length in enumerate(old) if length != 1]
    news = [axis for axis, length in enumerate(new) if length != 1]
    groups = []
    while olds:
        left, right = [olds.pop(0)], [news.pop(0)]
        left_size, right_size = old[left[0]], new[right[0]]
        while not same(left_size, right_size) and (olds or news):
            if not news or (olds and magnitude(left_size) < magnitude(right_size)):
                left.append(olds.pop(0))
                left_size *= old[left[-1]]
            else:
                right.append(news.pop(0))
                right_size *= new[right[-1]]
        groups.append((left, right))
    return groups


def through_view(view: Node, source: Layout) -> Layout | None:
    """The layout of `view`, given that of its input. None for a reshape that needs a copy."""
    offset, strides = source
    old = view.inputs[0].shape
    if view.op is ops.PERMUTE:
        return Layout(offset, tuple(strides[axis] for axis in view.attr))
    if view.op is ops.BROADCAST:
        return Layout(offset, tuple(s if n != 1 else 0 for s, n in zip(strides, old, strict=True)))
    if view.op is ops.SLICE:
        axis, start, step = view.attr
        stepped = (*strides[:axis], strides[axis] * step, *strides[axis + 1 :])
        return Layout(offset + start * strides[axis], stepped)
    if view.op is ops.WINDOW:
        axis, taps, stride, dilation = view.attr
        moved = {axis: strides[axis] * stride, taps: strides[axis] * dilation}
        return Layout(offset, tuple(moved.get(n, x) for n, x in enumerate(strides)))
    new = [0] * view.ndim
    for olds, news in reshape_groups(old, view.shape) if view.size else ():
        if any(strides[a] != strides[b] * old[b] for a, b in pairwise(olds)):
            return None
        stride = strides[olds[-1]]
        for axis in reversed(news):
            new[axis] = stride
            stride *= view.shape[axis]
    return Layout(offset, tuple(new))


def undone(x: Node, views: Sequence[Node]) -> Node:
    """`x` as it would be before these reshapes and permutes, whose shape it has."""
    for view in reversed(views):
        order = view.attr and tuple(sorted(range(view.ndim), key=view.attr.__getitem__))
        x = Node(view.op, (x,), view.inputs[0].shape, x.dtype, order)
    return x


def strides_from(view: Node, source: Node) -> Strides | None:
    """Those of a chain of views in a contiguous `source`. None unless it starts at its start."""
    views = []
    while view is not source:
        views.append(view)
        (view,) = view.inputs
    layout: Layout | None = Layout(0, contiguous(source.shape))
    for step in reversed(views):
        layout = layout and through_view(step, layout)
    return layout.strides if layout and not layout.offset else None
