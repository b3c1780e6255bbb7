"""Lowers convolutions to products or sums over windows, which are views and are never stored.

before:  y = convolve(x, w)
after:   y = transpose(matmul(windows(pad(x)) as (pixels, channels * taps), transpose(w)))
"""

import math
from collections.abc import Sequence

from opwright.compiler.graph.convolutions.form import (
    FULL_COLUMNS,
    GROUP,
    OUTPUT,
    Form,
    channels_last_copy,
)
from opwright.compiler.graph.convolutions.pairs import in_pairs, suits_pairs
from opwright.compiler.graph.convolutions.phases import transposed
from opwright.compiler.graph.convolutions.pixels import (
    by_lines,
    by_planes,
    suits_lines,
    suits_planes,
)
from opwright.compiler.graph.convolutions.products import (
    filter_by_products,
    mixed_channels,
    multiplied,
)
from opwright.compiler.graph.convolutions.sums import filter_by_sums, summed
from opwright.compiler.graph.convolutions.winograd.lowering import by_winograd, suits_winograd
from opwright.compiler.graph.layouts import is_channels_last, likely_strides
from opwright.compiler.graph.operands import copied
from opwright.compiler.traits import Traits
from opwright.ir import build, ops
from opwright.ir.convolution import Role, Slide, arrays_of
from opwright.ir.graph import Graph, ordered
from opwright.ir.node import Node, Shape, cast
from opwright.ir.strides import Strides

_SHORTEST_ROW = 8
_FEW_CHANNELS = 12


def lower_convolutions(graph: Graph, strides: Sequence[Strides], traits: Traits) -> Graph:
    if all(node.op is not ops.CONVOLVE for node in ordered(graph.results)):
        return graph
    layouts, costs = likely_strides(graph, strides), traits.costs

    def lowered(node: Node, copy: Node) -> Node:
        if node.op is not ops.CONVOLVE:
            return copy
        is_paired = suits_pairs(copy)
        copy = copy.with_inputs([cast(x, node.dtype) for x in copy.inputs])
        (slides, gives), (a, b) = node.attr, copy.inputs
        image = node.inputs[gives == Role.IMAGE]
        was_last = is_channels_last(image, layouts[image])
        if is_paired:
            a, b = in_pairs(copy)
        elif traits.uses_winograd and suits_winograd(copy):
            found = by_winograd(copy)
            return found if was_last or gives == Role.FILTER else copied(found)
        is_last = _suits_channels_last(node, was_last) if costs.is_native else was_last
        if costs.is_native and (is_last or was_last):
            a, b = (
                x if role == Role.FILTER else _stored(x, layouts[old], is_last)
                for role, x, old in zip(node.attr.takes, (a, b), node.inputs, strict=True)
            )
        direct = (transposed, _filter, _output)[gives]
        found = direct(Form(len(slides), is_last, costs, is_paired), a, b, slides, node.shape[3:])
        if is_last == was_last or gives == Role.FILTER:
            return found
        return channels_last_copy(found) if was_last else copied(found)

    return graph.rebuilt(lowered)


def _suits_channels_last(node: Node, was_last: bool) -> bool:
    """On a core, vectors run along the last axis. The layout changes only where they are poor."""
    return not _has_poor_channels(node) if was_last else _has_poor_rows(node)


def _has_poor_rows(node: Node) -> bool:
    """Whether a depthwise convolution gains enough from vectors of groups to be transposed."""
    _, filters, output = (arrays_of(node)[role] for role in Role)
    is_depthwise = filters.shape[1:3] == (1, 1) and filters.shape[0] >= FULL_COLUMNS
    is_interleaved = node.attr.gives == Role.IMAGE and node.attr.slides[-1].stride > 1
    return is_depthwise and (is_interleaved or 1 < output.shape[-1] < _SHORTEST_ROW)


def _has_poor_channels(node: Node) -> bool:
    """Whether so few channels come of each group that vectors of pixels repay two transposes."""
    (slides, gives), (_, outputs, channels, *taps) = node.attr, arrays_of(node)[Role.FILTER].shape
    is_dense = all(x.stride == 1 for x in slides) and math.prod(taps) > 1
    is_narrow = node.shape[2] <= _FEW_CHANNELS and min(outputs, channels) > 1
    return gives != Role.FILTER and is_dense and is_narrow and node.shape[-1] >= _SHORTEST_ROW


def _stored(x: Node, strides: Strides, channels_last: bool) -> Node:
    """A value that is computed would otherwise be stored with its channels first."""
    if not channels_last:
        return copied(x)
    source = build.without_views(x)
    return x if source.op in ops.GIVEN and is_channels_last(x, strides) else channels_last_copy(x)


def _output(form: Form, x: Node, filters: Node, slides: Sequence[Slide], space: Shape) -> Node:
    taps, as_sums = filters.shape[3:], form.prefers_sums(filters.shape[1], x)
    is_pointwise = {*taps} == {1} and {*slides} == {Slide()} and space == x.shape[3:]
    is_wide = math.prod(space) >= filters.shape[1] and not form.channels_last
    if is_pointwise and is_wide and not as_sums:
        return mixed_channels(form, x, filters)
    padded = form.padded(x, slides, taps, space)
    windows = form.windows(padded, slides, taps, space)
    if as_sums:
        y = summed(form, windows, filters)
        return channels_last_copy(y) if form.channels_last and form.pads_first else y
    if suits_lines(form, padded, filters.shape[1], slides, space):
        return by_lines(form, padded, filters, slides, space)
    if suits_planes(form, filters, slides, space):
        return by_planes(form, windows, filters)
    return form.laid_out(multiplied(form, windows, filters))


def _filter(form: Form, x: Node, y: Node, slides: Sequence[Slide], taps: Shape) -> Node:
    space = y.shape[3:]
    windows = form.windows(form.padded(x, slides, taps, space), slides, taps, space)
    y = build.reshape(y, (*y.shape[:3], 1, *form.units, *space))
    if form.prefers_sums(y.shape[OUTPUT], y):
        found = filter_by_sums(form, windows, y)
    else:
        found = filter_by_products(form, windows, y)
    return build.reshape(found, found.shape[GROUP : -len(space)])
