"""Decides, once for each product, whether it is rounded before the addition that uses it.

A backward kernel recomputes forward values and compares them with saved ones, so a value must
round the same way wherever it appears. This pass therefore runs when a graph is born, before it
is differentiated or cut up. A product with several users is marked, so that it stays rounded in
a derived graph where only one of them is left. Otherwise `t - max(t)` with `t = 0.3 * x` would
be -119 at x = -1e10.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from opwright.ir import ops
from opwright.ir.graph import Graph, ordered
from opwright.ir.loops import with_body
from opwright.ir.node import Node, apply

_FUSED = {ops.MUL: ops.FMA, ops.MUL0: ops.FMA0}


def place_fmas(graph: Graph) -> Graph:
    shared = _shared_values(ordered(graph.results), graph.results)

    def place(node: Node, copy: Node) -> Node:
        if node.op in (ops.ADD, ops.SUB) and node.is_float:
            return _fuse(copy)
        if node.op is ops.LOOP:
            return with_body(node, place_fmas, copy.inputs)
        if node in shared and (product := _product(copy)):
            product.attr = ops.ROUNDED
        return copy

    return graph.rebuilt(place)


def _shared_values(nodes: Sequence[Node], results: Sequence[Node]) -> set[Node]:
    """The nodes whose value is used more than once, counting equal nodes as one."""
    value: dict[Node, Node] = {}
    by_key: dict[Hashable, Node] = {}
    uses: dict[Node, int] = defaultdict(int)
    for node in nodes:
        inputs = [value[source] for source in node.inputs]
        if node.op in ops.GRADIENT_MARKERS:
            value[node] = inputs[0]
            continue
        value[node] = by_key.setdefault(node.key(inputs), node)
        if value[node] is node:
            for source in inputs:
                uses[source] += 1
    for node in results:
        uses[value[node]] += 1
    return {node for node in nodes if uses[value[node]] > 1}


def _product(node: Node) -> Node | None:
    """The product that `node` is, or is the negation of, if it may still be fused."""
    inner = node.inputs[0] if node.op is ops.NEG else node
    return inner if inner.op in _FUSED and inner.attr is None else None


def _fuse(node: Node) -> Node:
    left, right = node.inputs
    subtract = node.op is ops.SUB
    left_product, right_product = _product(left), _product(right)
    left_negated, right_negated = left.op is ops.NEG, subtract != (right.op is ops.NEG)
    if left_product and right_product and left_negated != right_negated:
        # Equal products must cancel exactly, as in a cross product or a variance.
        left_product.attr = right_product.attr = ops.ROUNDED
    elif right_product:
        a, b = right_product.inputs
        return apply(_FUSED[right_product.op], -a if right_negated else a, b, left)
    elif left_product:
        a, b = left_product.inputs
        addend = -right if subtract else right
        return apply(_FUSED[left_product.op], -a if left_negated else a, b, addend)
    return node
