"""Convolutions as a row kernel's sums, for groups with too few outputs to fill a vector."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import product
from operator import add

import numpy as np

from opwright.compiler.graph.convolutions.form import (
    BATCH,
    CHANNEL,
    GROUP,
    OUTPUT,
    Form,
    in_order,
)
from opwright.compiler.graph.operands import copied
from opwright.ir import build, ops
from opwright.ir.node import Node, apply, where

_MOST_UNROLLED = 9
_MOST_IN_A_LINE = 16


def summed(form: Form, windows: Node, filters: Node, marks: Node | None = None) -> Node:
    """Where `marks` has no bit set, `windows` has padding that must add no term."""
    if form.channels_last and form.pads_first:
        filters = in_order(filters, [*range(2, filters.ndim), 0, 1], copied)
    filters = build.reshape(filters, (1, *filters.shape, *form.units))
    *outer, last = form.positions
    order = [BATCH, GROUP, OUTPUT, CHANNEL, *form.taps, *form.positions]
    if form.channels_last:
        order = [BATCH, *outer, CHANNEL, *form.taps, last, GROUP, OUTPUT]
    totals = []
    lines = _in_lines(form, windows, filters)
    if marks:
        marked = _in_lines(form, marks, filters)
        lines = [
            [(a, where(_is_padding(mark), 0, b)) for (a, b), (mark, _) in zip(*both, strict=True)]
            for both in zip(lines, marked, strict=True)
        ]
    for (a, b), *others in lines:
        terms = reduce(_multiply_add, others, a * b)
        totals.append(_total(terms, order, [CHANNEL, *form.taps]))
    y = reduce(add, totals)
    return build.reshape(y, (*y.shape[:3], *y.shape[-len(form.units) :]))


def _is_padding(marks: Node) -> Node:
    return Node(ops.BITCAST, (marks,), marks.shape, np.dtype(f"i{marks.dtype.itemsize}")).equals(0)


def filter_by_sums(form: Form, windows: Node, y: Node) -> Node:
    order = [BATCH, GROUP, OUTPUT, CHANNEL, *form.taps, *form.positions]
    if form.channels_last:
        order = [BATCH, *form.taps, *form.positions, GROUP, OUTPUT, CHANNEL]
    pairs = _each_tap(form, windows, y)
    totals = [_total(a * b, order, [BATCH, *form.positions]) for a, b in pairs]
    shape = (
        *totals[0].shape[:CHANNEL],
        *windows.shape[CHANNEL : -len(form.units)],
        *form.units,
    )
    return build.reshape(build.concat(totals, form.taps[-1]), shape)


def _unrolled(form: Form, windows: Node) -> list[int]:
    """The axes of taps that a kernel spells out. It has a loop for the others."""
    if math.prod(windows.shape[axis] for axis in form.taps) <= _MOST_UNROLLED:
        return form.taps
    return form.taps[-1:] * (windows.shape[form.taps[-1]] <= _MOST_IN_A_LINE)


def _each_tap(form: Form, windows: Node, other: Node) -> list[tuple[Node, Node]]:
    shape = tuple(map(max, windows.shape, other.shape))
    axes, pairs = _unrolled(form, windows), []
    for place in product(*(range(shape[axis]) for axis in axes)):
        a, b = build.broadcast(windows, shape), build.broadcast(other, shape)
        for axis, tap in zip(axes, place, strict=True):
            a, b = (build.slice_axis(x, axis, tap, 1) for x in (a, b))
        pairs.append((a, b))
    return pairs


def _in_lines(form: Form, windows: Node, filters: Node) -> list[list[tuple[Node, Node]]]:
    """Factors whose products are added in registers. A long axis is cut into equal pieces."""
    pairs, axis = _each_tap(form, windows, filters), form.taps[-1]
    length, rest = divmod(pairs[0][0].shape[axis], _MOST_IN_A_LINE)
    if not length:
        return [pairs]
    ((a, b),), end = pairs, length * _MOST_IN_A_LINE
    lines = [(n, length) for n in range(0, end, length)], [(end + n, 1) for n in range(rest)]
    return [
        [(build.slice_axis(a, axis, *cut), build.slice_axis(b, axis, *cut)) for cut in line]
        for line in filter(None, lines)
    ]


def _multiply_add(total: Node, pair: tuple[Node, Node]) -> Node:
    return apply(ops.FMA, *pair, total) if total.is_float else pair[0] * pair[1] + total


def _total(terms: Node, order: Sequence[int], axes: Sequence[int]) -> Node:
    return in_order(terms, order, lambda x: build.reduce(x, ops.ADD, [*map(order.index, axes)]))
