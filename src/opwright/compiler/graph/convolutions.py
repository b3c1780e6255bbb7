"""Lowers convolutions to products or sums over windows, which are views and are never stored.

    before:  y = convolve(x, w)
    after:   y = transpose(matmul(windows(pad(x)) as (pixels, channels * taps), transpose(w)))

With too few outputs in a group to fill a vector, the products are summed by a row kernel instead.
A transposed convolution is one plain convolution for each phase of its stride, so it multiplies
no zeros.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import groupby, product
from operator import add
from typing import NamedTuple

from opwright.compiler.graph.layouts import is_channels_last, likely_strides
from opwright.compiler.graph.operands import copied, prologue
from opwright.ir import build, ops
from opwright.ir.convolution import Role, Slide, arrays_of
from opwright.ir.graph import Graph, ordered
from opwright.ir.node import Node, Shape, apply, const
from opwright.ir.strides import Strides

_FEWEST_COLUMNS = 4
"""Of a matmul that beats a row kernel."""
_FULL_COLUMNS = 16
_SHORTEST_ROW = 8
_MOST_UNROLLED = 9
_MOST_IN_A_LINE = 16

# All three arrays are seen on the axes (batch, group, output, channel, *taps, *positions).
_BATCH, _GROUP, _OUTPUT, _CHANNEL = range(4)


def lower_convolutions(graph: Graph, strides: Sequence[Strides], *, pads_first: bool) -> Graph:
    """With `pads_first`, a padded copy of the image spares the kernel its masks."""
    if all(node.op is not ops.CONVOLVE for node in ordered(graph.results)):
        return graph
    layouts = likely_strides(graph, strides)

    def lowered(node: Node, copy: Node) -> Node:
        if node.op is not ops.CONVOLVE:
            return copy
        (slides, gives), (a, b) = node.attr, copy.inputs
        image = node.inputs[gives == Role.IMAGE]
        was_last = is_channels_last(image, layouts[image])
        is_turned = pads_first and not was_last and _has_poor_rows(node)
        lowering = _Lowering(len(slides), was_last or is_turned, pads_first)
        if is_turned or was_last:
            a, b = (
                x if role == Role.FILTER or not pads_first else _in_memory_order(x, layouts[old])
                for role, x, old in zip(node.attr.takes, copy.inputs, node.inputs, strict=True)
            )
        found = (lowering.image, lowering.filter, lowering.output)[gives](
            a, b, slides, node.shape[3:]
        )
        return copied(found) if is_turned and gives != Role.FILTER else found

    return graph.rebuilt(lowered)


def _has_poor_rows(node: Node) -> bool:
    """Whether a depthwise convolution gains enough from vectors of groups to be transposed."""
    _, filters, output = (arrays_of(node)[role] for role in Role)
    is_depthwise = filters.shape[1:3] == (1, 1) and filters.shape[0] >= _FULL_COLUMNS
    is_interleaved = node.attr.gives == Role.IMAGE and node.attr.slides[-1].stride > 1
    return is_depthwise and (is_interleaved or 1 < output.shape[-1] < _SHORTEST_ROW)


class _Phases(NamedTuple):
    """Neighbouring places within a stride, whose taps meet the same positions of the output."""

    places: int
    taps: int
    first_tap: int
    tap_step: int
    offset: int
    """Of the first position that they meet, from the number of their stride."""
    dilation: int


def _phases(slide: Slide, taps: int) -> list[_Phases]:
    stride, dilation, before = slide
    common = math.gcd(stride, dilation)

    def pattern(phase: int) -> tuple[int, int, int]:
        own = [n for n in range(taps) if (phase + before - n * dilation) % stride == 0]
        if not own:
            return 0, 0, 0
        return len(own), own[0] - phase, (phase + before - own[-1] * dilation) // stride

    runs = ((key, list(run)) for key, run in groupby(range(stride), pattern))
    return [
        _Phases(len(run), count, first + run[0], stride // common, offset, dilation // common)
        for (count, first, offset), run in runs
    ]


def _framed(x: Node, axis: int, start: int, length: int) -> Node:
    """That stretch of the axis, with zeros where it lies outside."""
    first, end = (min(max(n, 0), x.shape[axis]) for n in (start, start + length))
    before = min(max(-start, 0), length)
    inside = build.slice_axis(x, axis, first, end - first)
    return build.pad(inside, axis, before, length - before - (end - first))


def _arranged(x: Node, *runs: Sequence[int]) -> Node:
    """With one axis for each run of its axes. Those that are left out have length 1."""
    order = [axis for run in runs for axis in run]
    x = build.permute(x, [*order, *(axis for axis in range(x.ndim) if axis not in order)])
    lengths = iter(x.shape)
    return build.reshape(x, tuple(math.prod(next(lengths) for _ in run) for run in runs))


def _restored(x: Node, shape: Shape, *runs: Sequence[int]) -> Node:
    """The inverse of `_arranged`, for a value of this shape."""
    order = [axis for run in runs for axis in run]
    order += [axis for axis in range(len(shape)) if axis not in order]
    x = build.reshape(x, tuple(shape[axis] for axis in order))
    return build.permute(x, [order.index(axis) for axis in range(len(shape))])


def _in_order(x: Node, order: Sequence[int], change: Callable[[Node], Node]) -> Node:
    """`change`, applied while the axes are nested in `order`."""
    return build.permute(change(build.permute(x, order)), [order.index(n) for n in range(x.ndim)])


class _Lowering:
    def __init__(self, axes: int, channels_last: bool, pads_first: bool) -> None:
        self._channels_last, self._pads_first, self._units = channels_last, pads_first, (1,) * axes
        self._taps, self._positions = (list(range(n, n + axes)) for n in (4, 4 + axes))
        self._depth = [*self._taps, _CHANNEL] if channels_last else [_CHANNEL, *self._taps]

    def output(self, x: Node, filters: Node, slides: Sequence[Slide], space: Shape) -> Node:
        taps, as_sums = filters.shape[3:], filters.shape[1] < _FEWEST_COLUMNS or not x.is_float
        is_pointwise = {*taps} == {1} and {*slides} == {Slide()} and space == x.shape[3:]
        is_wide = math.prod(space) >= filters.shape[1] and not self._channels_last
        if is_pointwise and is_wide and not as_sums:
            return self._mixed_channels(x, filters)
        windows = self._windows(self._padded(x, slides, taps, space), slides, taps, space)
        if as_sums:
            y = self._summed(windows, filters)
            return _channels_last_copy(y) if self._channels_last and self._pads_first else y
        return self._laid_out(self._multiplied(windows, filters))

    def filter(self, x: Node, y: Node, slides: Sequence[Slide], taps: Shape) -> Node:
        space = y.shape[3:]
        windows = self._windows(self._padded(x, slides, taps, space), slides, taps, space)
        y = build.reshape(y, (*y.shape[:3], 1, *self._units, *space))
        if y.shape[_OUTPUT] < _FEWEST_COLUMNS:
            found = self._filter_by_sums(windows, y)
        else:
            found = self._filter_by_products(windows, y)
        return build.reshape(found, found.shape[_GROUP : -len(space)])

    def image(self, filters: Node, y: Node, slides: Sequence[Slide], space: Shape) -> Node:
        channels, axes = filters.shape[2], range(len(space))
        # Counted from the start of the padding, more phases are alike and share a product.
        shifts = [x.before % x.stride * (channels < _FULL_COLUMNS) for x in slides]
        strides = tuple(
            -(-(n + shift) // x.stride) for n, shift, x in zip(space, shifts, slides, strict=True)
        )
        runs = [
            _phases(x._replace(before=x.before - shift), taps)
            for x, shift, taps in zip(slides, shifts, filters.shape[3:], strict=True)
        ]
        starts = [min(x.offset for x in run) for run in runs]
        ends = [max(x.offset + max(x.taps - 1, 0) * x.dilation for x in run) for run in runs]
        padded = self._stored(
            y, [(a, b - a + n) for a, b, n in zip(starts, ends, strides, strict=True)]
        )
        columns = channels * math.prod(max(x.places for x in run if x.taps) for run in runs)
        as_sums = y.shape[2] == 1 or columns < _FEWEST_COLUMNS or not y.is_float

        # The parts are on the axes (batch, group, *phases, channel, *strides).
        pairs = [n for axis in axes for n in (3 + len(axes) + axis, 2 + axis)]
        is_last = self._channels_last or (self._pads_first and not as_sums)
        order = [0, *pairs, 1, 2 + len(axes)] if is_last else [0, 1, 2 + len(axes), *pairs]

        def joined(chosen: list[_Phases]) -> Node:
            if len(chosen) < len(axes):
                pieces = [joined([*chosen, x]) for x in runs[len(chosen)]]
                return build.concat(pieces, order.index(2 + len(chosen)))
            shape = (*y.shape[:2], *(x.places for x in chosen), channels, *strides)
            part = const(0, y.dtype, shape)
            if all(x.taps for x in chosen):
                moves = [
                    Slide(1, x.dilation, a - x.offset) for x, a in zip(chosen, starts, strict=True)
                ]
                windows = self._windows(padded, moves, tuple(x.taps for x in chosen), strides, True)
                how = self._summed if as_sums else self._multiplied
                part = how(
                    windows,
                    _flipped(filters, chosen, self._depth * (self._pads_first and not as_sums)),
                )
            return build.permute(build.reshape(part, shape), order)

        whole = joined([])
        lengths = [n * x.stride for n, x in zip(strides, slides, strict=True)]
        if is_last:
            whole = build.reshape(whole, (y.shape[0], *lengths, y.shape[1], channels))
            whole = build.permute(
                whole, [0, whole.ndim - 2, whole.ndim - 1, *range(1, whole.ndim - 2)]
            )
        whole = build.reshape(whole, (*y.shape[:2], channels, *lengths))
        for axis in axes:
            whole = build.slice_axis(whole, 3 + axis, shifts[axis], space[axis])
        if is_last and self._pads_first and (tuple(lengths) != space or as_sums):
            whole = _channels_last_copy(whole)
        return self._laid_out(whole) if is_last else whole

    # Operands

    def _padded(self, x: Node, slides: Sequence[Slide], taps: Shape, space: Shape) -> Node:
        reaches = [
            (-slide.before, (count - 1) * slide.stride + (n - 1) * slide.dilation + 1)
            for slide, n, count in zip(slides, taps, space, strict=True)
        ]
        return self._stored(x, reaches)

    def _stored(self, x: Node, stretches: Sequence[tuple[int, int]]) -> Node:
        """Those stretches of its last axes, each a start and a length."""
        padded = x
        for axis, stretch in enumerate(stretches, 3):
            padded = _framed(padded, axis, *stretch)
        is_padded = any(
            a < 0 or a + n > m for (a, n), m in zip(stretches, x.shape[3:], strict=True)
        )
        if not (is_padded and self._pads_first):
            return padded
        return _channels_last_copy(padded) if self._channels_last else copied(padded)

    def _windows(
        self, x: Node, slides: Sequence[Slide], taps: Shape, space: Shape, skips: bool = False
    ) -> Node:
        x = build.reshape(x, (*x.shape[:2], 1, x.shape[2], *self._units, *x.shape[3:]))
        for n, slide in enumerate(slides):
            axis, start = self._positions[n], -slide.before * skips
            x = build.slice_axis(x, axis, start, x.shape[axis] - start)
            spec = build.Window(axis, self._taps[n], slide.stride, slide.dilation)
            x = build.window(x, spec, space[n], taps[n])
        return x

    def _laid_out(self, y: Node) -> Node:
        """The work that follows joins the kernel that transposes a product."""
        return copied(y) if self._pads_first and not self._channels_last else y

    # As products

    def _mixed_channels(self, x: Node, filters: Node) -> Node:
        matrices = build.reshape(filters, filters.shape[:3])
        pixels = build.reshape(x, (*x.shape[:3], math.prod(x.shape[3:])))
        y = build.matmul(build.broadcast(matrices, (x.shape[0], *matrices.shape)), pixels)
        return build.reshape(y, (*y.shape[:3], *x.shape[3:]))

    def _right(self, matrices: Node) -> Node:
        return matrices if self._pads_first else prologue(matrices)

    def _multiplied(self, windows: Node, filters: Node) -> Node:
        filters = build.reshape(filters, (1, *filters.shape, *self._units))
        pixels = [_BATCH, *self._positions]
        left = prologue(_arranged(windows, [_GROUP], pixels, self._depth))
        right = build.transpose_matrices(_arranged(filters, [_GROUP], [_OUTPUT], self._depth))
        shape = (windows.shape[0], *filters.shape[1:3], *windows.shape[-len(self._units) :])
        found = build.matmul(left, self._right(right))
        return _restored(found, shape, [1], [0, *range(3, len(shape))], [2])

    def _filter_by_products(self, windows: Node, y: Node) -> Node:
        """Images share a product until that is as deep as it is tall. The products are added."""
        batch, rows = y.shape[0], math.prod(windows.shape[axis] for axis in self._depth)
        pixels = math.prod(y.shape[_CHANNEL:])
        each = next((n for n in range(1, batch) if batch % n == 0 and n * pixels >= rows), batch)

        def matrices(x: Node, first: list[int], second: list[int]) -> Node:
            x = build.reshape(x, (batch // each, each, *x.shape[1:]))
            return _arranged(
                x, [0], *([axis + 1 for axis in run] for run in ([_GROUP], first, second))
            )

        inner = [_BATCH, *self._positions]
        left, right = matrices(windows, self._depth, inner), matrices(y, inner, [_OUTPUT])
        total = build.reduce(build.matmul(prologue(left), self._right(right)), ops.ADD, [0])
        shape = (1, *y.shape[1:3], *windows.shape[_CHANNEL : -len(self._units)], *self._units)
        return _restored(total, shape, [_GROUP], self._depth, [_OUTPUT])

    # As sums

    def _unrolled(self, windows: Node) -> list[int]:
        """The axes of taps that a kernel spells out. It has a loop for the others."""
        if math.prod(windows.shape[axis] for axis in self._taps) <= _MOST_UNROLLED:
            return self._taps
        return self._taps[-1:] * (windows.shape[self._taps[-1]] <= _MOST_IN_A_LINE)

    def _each_tap(self, windows: Node, other: Node) -> list[tuple[Node, Node]]:
        shape = tuple(map(max, windows.shape, other.shape))
        axes, pairs = self._unrolled(windows), []
        for place in product(*(range(shape[axis]) for axis in axes)):
            a, b = build.broadcast(windows, shape), build.broadcast(other, shape)
            for axis, tap in zip(axes, place, strict=True):
                a, b = (build.slice_axis(x, axis, tap, 1) for x in (a, b))
            pairs.append((a, b))
        return pairs

    def _in_lines(self, windows: Node, filters: Node) -> list[list[tuple[Node, Node]]]:
        """Factors whose products are added in registers. A long axis is cut into equal pieces."""
        pairs, axis = self._each_tap(windows, filters), self._taps[-1]
        length, rest = divmod(pairs[0][0].shape[axis], _MOST_IN_A_LINE)
        if not length:
            return [pairs]
        ((a, b),), end = pairs, length * _MOST_IN_A_LINE
        lines = [(n, length) for n in range(0, end, length)], [(end + n, 1) for n in range(rest)]
        return [
            [(build.slice_axis(a, axis, *cut), build.slice_axis(b, axis, *cut)) for cut in line]
            for line in filter(None, lines)
        ]

    def _summed(self, windows: Node, filters: Node) -> Node:
        if self._channels_last and self._pads_first:
            filters = _in_order(filters, [*range(2, filters.ndim), 0, 1], copied)
        filters = build.reshape(filters, (1, *filters.shape, *self._units))
        *outer, last = self._positions
        order = [_BATCH, _GROUP, _OUTPUT, _CHANNEL, *self._taps, *self._positions]
        if self._channels_last:
            order = [_BATCH, *outer, _CHANNEL, *self._taps, last, _GROUP, _OUTPUT]
        totals = []
        for (a, b), *others in self._in_lines(windows, filters):
            terms = reduce(_multiply_add, others, a * b)
            totals.append(_total(terms, order, [_CHANNEL, *self._taps]))
        y = reduce(add, totals)
        return build.reshape(y, (*y.shape[:3], *y.shape[-len(self._units) :]))

    def _filter_by_sums(self, windows: Node, y: Node) -> Node:
        order = [_BATCH, _GROUP, _OUTPUT, _CHANNEL, *self._taps, *self._positions]
        if self._channels_last:
            order = [_BATCH, *self._taps, *self._positions, _GROUP, _OUTPUT, _CHANNEL]
        pairs = self._each_tap(windows, y)
        totals = [_total(a * b, order, [_BATCH, *self._positions]) for a, b in pairs]
        shape = (
            *totals[0].shape[:_CHANNEL],
            *windows.shape[_CHANNEL : -len(self._units)],
            *self._units,
        )
        return build.reshape(build.concat(totals, self._taps[-1]), shape)


def _multiply_add(total: Node, pair: tuple[Node, Node]) -> Node:
    return apply(ops.FMA, *pair, total) if total.is_float else pair[0] * pair[1] + total


def _total(terms: Node, order: Sequence[int], axes: Sequence[int]) -> Node:
    return _in_order(terms, order, lambda x: build.reduce(x, ops.ADD, [*map(order.index, axes)]))


def _channels_last_copy(x: Node) -> Node:
    return _in_order(x, [0, *range(3, x.ndim), 1, 2], copied)


def _in_memory_order(x: Node, strides: Strides) -> Node:
    """A value that is computed would otherwise be stored with its channels first."""
    source = x
    while source.op in ops.VIEWS:
        source = source.inputs[0]
    return x if source.op in ops.GIVEN and is_channels_last(x, strides) else _channels_last_copy(x)


def _flipped(filters: Node, chosen: Sequence[_Phases], depth: Sequence[int]) -> Node:
    """The filters of those phases, as (group, phases * channel, output, *taps)."""
    count = len(chosen)
    x = build.reshape(filters, (*filters.shape, *[1] * count))
    for axis, run in enumerate(chosen, 3):
        x = build.slice_axis(x, axis, run.first_tap, x.shape[axis] - run.first_tap)
        spec = build.Window(axis, axis + count, run.tap_step, 1)
        x = build.flip(build.window(x, spec, run.taps, run.places), axis)
    taps, columns = list(range(3, 3 + count)), [*range(3 + count, x.ndim), 2]
    if depth:  # It is stored as the matmul's right operand.
        x = _in_order(x, [0, *(1 if n == _CHANNEL else n - 1 for n in depth), *columns], copied)
    return _arranged(x, [0], columns, [1], *([n] for n in taps))
