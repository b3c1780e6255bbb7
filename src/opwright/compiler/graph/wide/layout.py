"""Views an array as a grid of tiles, and puts tiles together again."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opwright.compiler.graph.wide.sweeps import Part
from opwright.ir import build, ops
from opwright.ir.node import Node, Shape, const
from opwright.ir.sizes import magnitude


class Span(NamedTuple):
    """Blocks of one length along a digit. A last, shorter block is a span of its own."""

    start: int
    blocks: int
    block: int


def spans_of(extent: int, block: int) -> list[Span]:
    """The remainder goes first, so that the long loop is the one that works in the result."""
    count, rest = divmod(extent, block)
    return [*[Span(count * block, 1, rest)] * (rest > 0), Span(0, count, block)]


class Layout:
    """A value's shape, split so that each digit in it is an axis of its own."""

    def __init__(self, part: Part, extents: Sequence[int]) -> None:
        self._part, self._extents = part, extents
        self.shape: list[int] = []
        self.axes: dict[int, int] = {}
        """By the number of the digit."""
        for axis, length in enumerate(part.node.shape):
            here = [(x.inner, n) for n, x in enumerate(part.cut) if x and x.axis == axis]
            for inner, n in sorted(here, key=lambda x: magnitude(x[0]), reverse=True):
                self.axes[n] = len(self.shape) + 1
                self.shape += [length // inner // extents[n], extents[n]]
                length = inner
            self.shape.append(length)

    def grid(self, spans: Sequence[Span]) -> Shape:
        return tuple(x.blocks if n in self.axes else 1 for n, x in enumerate(spans))

    def tile(self, spans: Sequence[Span]) -> Shape:
        return self._part.shape(self._extents, [x.block for x in spans])

    def _interleaved(self, spans: Sequence[Span]) -> tuple[Shape, list[int]]:
        """The shape with a count before each block, and the order that puts the counts first."""
        digits = {axis: n for n, axis in self.axes.items()}
        shape: list[int] = []
        counts = {}
        for axis, length in enumerate(self.shape):
            if axis in digits:
                counts[digits[axis]] = len(shape)
            shape += spans[digits[axis]][1:] if axis in digits else [length]
        first = [counts[n] for n in sorted(counts)]
        return tuple(shape), [*first, *(axis for axis in range(len(shape)) if axis not in first)]

    def cut_up(self, spans: Sequence[Span]) -> Node:
        """With the axes of the grid, and then those of a tile."""
        x = build.reshape(self._part.node, tuple(self.shape))
        for n, axis in self.axes.items():
            x = build.slice_axis(x, axis, spans[n].start, spans[n].blocks * spans[n].block)
        shape, order = self._interleaved(spans)
        x = permuted(build.reshape(x, shape), order)
        return build.reshape(x, self.grid(spans) + self.tile(spans))

    def key(self, spans: Sequence[Span]) -> tuple[Span, ...]:
        """The same for pieces of the grid that give to the same elements."""
        return tuple(x if n in self.axes else Span(0, 1, 1) for n, x in enumerate(spans))

    def joined(self, pieces: Mapping[tuple[Span, ...], Node]) -> Node:
        """The whole value, from what `cut_up` would give for each key."""
        found = {}
        for spans, x in pieces.items():
            shape, order = self._interleaved(spans)
            x = build.reshape(x, tuple(shape[axis] for axis in order))
            lengths = list(self.shape)
            for n, axis in self.axes.items():
                lengths[axis] = spans[n].blocks * spans[n].block
            found[spans] = build.reshape(permuted(x, inverse(order)), tuple(lengths))
        for n in reversed(range(len(self._extents))):
            rows: dict[tuple[Span, ...], list[Node]] = {}
            for spans in sorted(found):
                rows.setdefault(spans[:n], []).append(found[spans])
            found = {x: build.concat(row, self.axes.get(n, 0)) for x, row in rows.items()}
        return build.reshape(found[()], self._part.node.shape)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def permuted(x: Node, order: Sequence[int]) -> Node:
    """A reshape, if that does the same. A result can then be written where it belongs."""
    moved = [axis for axis in order if x.shape[axis] > 1]
    shape = tuple(x.shape[axis] for axis in order)
    if x.op is ops.CONST:
        return const(x.attr, x.dtype, shape)
    return build.reshape(x, shape) if moved == sorted(moved) else build.permute(x, order)
