"""Spells convolutions, windows and grouped matmuls in the ops that every array library has."""

from opwright.compiler.graph import simplify
from opwright.compiler.graph.convolutions.lowering import lower_convolutions
from opwright.compiler.graph.operands import PROLOGUE
from opwright.compiler.traits import GRID
from opwright.ir import build, ops
from opwright.ir.graph import Graph
from opwright.ir.groups import as_masked_products
from opwright.ir.loops import all_nodes, with_body
from opwright.ir.node import Node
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
        node.inputs[0], build.taps_merged(build.window_places(node), node.attr), axis
    )
    beside = axis + (taps > axis)
    return build.move_axis(
        build.reshape(found, build.move_axis(node, taps, beside).shape), beside, taps
    )


@_RULES.on(ops.LOOP)
def in_body(node: Node) -> Node | None:
    return with_body(node, with_common_ops, node.inputs) if _has_uncommon(node.attr.body) else None


def _has_uncommon(graph: Graph) -> bool:
    return any(node.op in _UNCOMMON for node in all_nodes(graph))


def with_common_ops(graph: Graph) -> Graph:
    if not _has_uncommon(graph):
        return graph
    strides = [contiguous(x.shape) for x in graph.inputs]
    return _RULES.apply_to(lower_convolutions(_RULES.apply_to(graph), strides, GRID.costs))
