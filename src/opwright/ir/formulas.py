"""Better formulas for the same value, chosen before it is differentiated.

They change what the derivative is made of, which no later pass could undo.
"""

import math
from collections.abc import Container

from opwright.ir import build, ops
from opwright.ir.exponentials import hoisted
from opwright.ir.graph import Graph, set_origin
from opwright.ir.groups import as_grouped
from opwright.ir.loops import all_nodes, with_body
from opwright.ir.node import Node

SHORTEST_SIDE = 16
"""With a shorter one, a sum of products is as fast as a matmul, and fuses with more."""


def better_formula(node: Node, opaque: Container[Node] = ()) -> Node | None:
    """It still depends on those of `opaque` that `node` does."""
    return hoisted(node, opaque) or _as_matmul(node, opaque) or as_grouped(node, opaque)


def with_better_formulas(graph: Graph) -> Graph:
    def replaced(node: Node, copy: Node) -> Node:
        if node.op is ops.LOOP:
            return with_body(node, with_better_formulas, copy.inputs)
        return better_formula(copy) or copy

    return graph.rebuilt(replaced) if any(map(better_formula, all_nodes(graph))) else graph


def _as_matmul(total: Node, opaque: Container[Node]) -> Node | None:
    """For `(a[:, None] * b[None]).sum(-1)`, with its axes in any order."""
    if total.op is not ops.REDUCE or total.attr[0] is not ops.ADD or not total.is_float:
        return None
    (terms,) = total.inputs
    if terms.op is not ops.MUL or any(x.op is not ops.BROADCAST for x in terms.inputs):
        return None
    (a,), (b,) = (x.inputs for x in terms.inputs)
    inner = list(total.attr[1])
    rows, columns = (
        [n for n, length in enumerate(total.shape) if x.shape[n] < length] for x in (b, a)
    )
    batch = [n for n in range(total.ndim) if n not in (*rows, *inner, *columns)]

    def length(axes: list[int], x: Node = terms) -> int:
        return math.prod(x.shape[n] for n in axes)

    def matrices(x: Node, first: list[int], second: list[int], absent: list[int]) -> Node:
        x = build.permute(x, [*batch, *absent, *first, *second])
        return build.reshape(x, (*(terms.shape[n] for n in batch), length(first), length(second)))

    is_product = length(inner, a) == length(inner, b) == length(inner) and not {*rows} & {*columns}
    if not is_product or min(map(length, (rows, inner, columns))) < SHORTEST_SIDE:
        return None
    if any(x in opaque for x in (terms, *terms.inputs)):
        return None
    product = build.matmul(matrices(a, rows, inner, columns), matrices(b, inner, columns, rows))
    order = [*batch, *rows, *inner, *columns]
    found = build.reshape(hoisted(product, opaque) or product, tuple(total.shape[n] for n in order))
    found = build.permute(found, [order.index(n) for n in range(total.ndim)])
    set_origin(found, total.origin)
    return found
