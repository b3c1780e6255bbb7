"""Spells convolutions, windows and grouped matmuls in the ops that every array library has."""

import math

from opwright.compiler.graph import simplify
from opwright.compiler.graph.convolutions.form import framed
from opwright.compiler.graph.convolutions.lowering import lower_convolutions
from opwright.compiler.graph.operands import PROLOGUE
from opwright.compiler.traits import GRID
from opwright.ir import build, ops
from opwright.ir.convolution import Role
from opwright.ir.graph import Graph
from opwright.ir.groups import as_masked_products
from opwright.ir.loops import all_nodes, with_body
from opwright.ir.node import Node, const
from opwright.ir.rewrite import Rules
from opwright.ir.strides import contiguous

_RULES = Rules(simplify.RULES)
_RULES.on(PROLOGUE)(lambda node: node.inputs[0])
_RULES.on(ops.GROUPED_MATMUL)(as_masked_products)
_UNCOMMON = frozenset({ops.CONVOLVE, ops.WINDOW, ops.GROUPED_MATMUL})


@_RULES.on(ops.WINDOW)
def gathered_windows(node: Node) -> Node:
    axis, taps, *_ = node.attr
    found = build.gather(
        node.inputs[0],
        build.taps_merged(build.window_places(node.attr, node.shape), node.attr),
        axis,
    )
    beside = axis + (taps > axis)
    return build.move_axis(
        build.reshape(found, build.move_axis(node, taps, beside).shape), beside, taps
    )


@_RULES.on(ops.CONVOLVE)
def scattered_terms(node: Node) -> Node | None:
    """A library's matmul cannot skip padding, so a transposed convolution goes without any."""
    (slides, gives), (filters, y) = node.attr, node.inputs
    if gives != Role.IMAGE or not node.is_float or y.shape[2] == 1:
        return None
    taps, space = filters.shape[3:], y.shape[3:]
    left = build.reshape(filters, (*filters.shape[:2], math.prod(filters.shape[2:])))
    left = build.transpose_matrices(build.broadcast(left, (y.shape[0], *left.shape)))
    terms = build.matmul(left, build.reshape(y, (*y.shape[:3], math.prod(space))))
    image = build.reshape(terms, (*node.shape[:3], *taps, *space))
    for n, (stride, dilation, before) in enumerate(slides):
        spec, length = build.Window(3 + len(slides) + n, 3 + n, stride, dilation), node.shape[3 + n]
        reach = (space[n] - 1) * stride + (taps[n] - 1) * dilation + 1
        shape = build.resized(build.resized(image.shape, spec.taps, 1), spec.axis, reach)
        zeros = const(0, y.dtype, shape)
        places = build.window_places(spec, image.shape)
        places, image = (build.taps_merged(x, spec) for x in (places, image))
        image = framed(
            build.scatter_add(zeros, places, image, spec.axis), spec.axis, before, length
        )
    return build.reshape(image, node.shape)


@_RULES.on(ops.LOOP)
def in_body(node: Node) -> Node | None:
    return with_body(node, with_common_ops, node.inputs) if _has_uncommon(node.attr.body) else None


def _has_uncommon(graph: Graph) -> bool:
    return any(node.op in _UNCOMMON for node in all_nodes(graph))


def with_common_ops(graph: Graph) -> Graph:
    if not _has_uncommon(graph):
        return graph
    strides = [contiguous(x.shape) for x in graph.inputs]
    return _RULES.apply_to(lower_convolutions(_RULES.apply_to(graph), strides, GRID))
