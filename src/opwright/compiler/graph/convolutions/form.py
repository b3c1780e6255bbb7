"""The axes on which a convolution's three arrays meet, and its image as windows over them."""

import math
from collections.abc import Callable, Sequence

from opwright.compiler.graph.operands import copied
from opwright.compiler.traits import Costs
from opwright.ir import build, ops
from opwright.ir.convolution import Slide
from opwright.ir.node import Node, Shape

FULL_COLUMNS = 16

# All three arrays are seen on the axes (batch, group, output, channel, *taps, *positions).
BATCH, GROUP, OUTPUT, CHANNEL = range(4)


class Form:
    """The layout in which one convolution is computed."""

    def __init__(self, axes: int, channels_last: bool, costs: Costs, is_paired: bool) -> None:
        self.channels_last, self._costs, self.units = channels_last, costs, (1,) * axes
        self._is_paired = is_paired
        self.pads_first = costs.is_native
        """On a core, a padded copy of the image spares the kernel its masks."""
        self.taps, self.positions = (list(range(n, n + axes)) for n in (4, 4 + axes))
        self.depth = [*self.taps, CHANNEL] if channels_last else [CHANNEL, *self.taps]

    def prefers_sums(self, columns: int, x: Node) -> bool:
        return not x.is_float or self._costs.prefers_sums(columns, copies=0)

    def matmul(self, left: Node, right: Node) -> Node:
        op = ops.PAIRED_MATMUL if self._is_paired else ops.MATMUL
        return Node(op, (left, right), (*left.shape[:-1], right.shape[-1]), left.dtype)

    def padded(self, x: Node, slides: Sequence[Slide], taps: Shape, space: Shape) -> Node:
        reaches = [
            (-slide.before, (count - 1) * slide.stride + (n - 1) * slide.dilation + 1)
            for slide, n, count in zip(slides, taps, space, strict=True)
        ]
        return self.stored(x, reaches)

    def stored(self, x: Node, stretches: Sequence[tuple[int, int]]) -> Node:
        """Those stretches of its last axes, each a start and a length."""
        padded = x
        for axis, stretch in enumerate(stretches, 3):
            padded = framed(padded, axis, *stretch)
        if not (self._is_paired or (self.pads_first and reach_outside(x, stretches))):
            return padded
        return channels_last_copy(padded) if self.channels_last else copied(padded)

    def windows(self, x: Node, slides: Sequence[Slide], taps: Shape, space: Shape) -> Node:
        """Of an image that has its padding already. A negative `before` skips so many elements."""
        x = build.reshape(x, (*x.shape[:2], 1, x.shape[2], *self.units, *x.shape[3:]))
        for n, slide in enumerate(slides):
            axis, start = self.positions[n], max(-slide.before, 0)
            x = build.slice_axis(x, axis, start, x.shape[axis] - start)
            spec = build.Window(axis, self.taps[n], slide.stride, slide.dilation)
            x = build.window(x, spec, space[n], taps[n])
        return x

    def laid_out(self, y: Node) -> Node:
        """The work that follows joins the kernel that transposes a product."""
        return copied(y) if self.pads_first and not self.channels_last else y


def reach_outside(x: Node, stretches: Sequence[tuple[int, int]]) -> bool:
    return any(a < 0 or a + n > m for (a, n), m in zip(stretches, x.shape[3:], strict=True))


def framed(x: Node, axis: int, start: int, length: int) -> Node:
    """That stretch of the axis, with zeros where it lies outside."""
    first, end = (min(max(n, 0), x.shape[axis]) for n in (start, start + length))
    before = min(max(-start, 0), length)
    inside = build.slice_axis(x, axis, first, end - first)
    return build.pad(inside, axis, before, length - before - (end - first))


def arranged(x: Node, *runs: Sequence[int]) -> Node:
    """With one axis for each run of its axes. Those that are left out have length 1."""
    order = [axis for run in runs for axis in run]
    x = build.permute(x, [*order, *(axis for axis in range(x.ndim) if axis not in order)])
    lengths = iter(x.shape)
    return build.reshape(x, tuple(math.prod(next(lengths) for _ in run) for run in runs))


def restored(x: Node, shape: Shape, *runs: Sequence[int]) -> Node:
    """The inverse of `arranged`, for a value of this shape."""
    order = [axis for run in runs for axis in run]
    order += [axis for axis in range(len(shape)) if axis not in order]
    x = build.reshape(x, tuple(shape[axis] for axis in order))
    return build.permute(x, [order.index(axis) for axis in range(len(shape))])


def in_order(x: Node, order: Sequence[int], change: Callable[[Node], Node]) -> Node:
    """`change`, applied while the axes are nested in `order`."""
    return build.permute(change(build.permute(x, order)), [order.index(n) for n in range(x.ndim)])


def channels_last_copy(x: Node) -> Node:
    return in_order(x, [0, *range(3, x.ndim), 1, 2], copied)
