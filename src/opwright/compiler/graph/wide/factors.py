"""Prepares the products of wide values for one kernel, which wants its operands as they are stored.

before:  (do * scale) @ v.T                 p.T @ (do * scale)
after:   (do @ v.T) * scale                 (p * scale).T @ do

A softmax that divides last leaves such factors. In float16, `do * scale` could also vanish.
"""

from collections.abc import Sequence

from opwright.compiler.graph.half_products import as_rounded
from opwright.compiler.graph.wide.chains import Region
from opwright.ir import build, dtypes, ops
from opwright.ir.exponentials import makes_room, viewed
from opwright.ir.graph import Graph
from opwright.ir.node import Node, apply


def with_stored_operands(graph: Graph, regions: Sequence[Region]) -> Graph:
    wide = {x for region in regions for x in region.wide}

    def replaced(node: Node, copy: Node) -> Node:
        if node.op is not ops.MATMUL or wide.isdisjoint((node, *node.inputs)):
            return copy
        operands, after = list(copy.inputs), []
        for side in (n for n in (0, 1) if node.inputs[n] not in wide):
            found = _factored(operands[side])
            # float16 has so small a range that no factor can make its float32 sums overflow.
            if found and (node.attr == dtypes.float16 or makes_room(found[1])):
                rest, factor, op = found
                other = operands[1 - side]
                if node.inputs[1 - side] in wide and factor.shape[side - 2] == 1:
                    turned = build.broadcast(build.transpose_matrices(factor), other.shape)
                    operands[side], operands[1 - side] = rest, apply(op, other, turned)
                elif factor.shape[-1 - side] == 1:
                    operands[side] = rest
                    after.append((op, factor))
            if node.attr is not None:
                operands[side] = as_rounded(operands[side], node.attr)
        product = copy.with_inputs(operands)
        for op, factor in after:
            product = apply(op, product, build.broadcast(factor, product.shape))
        return product

    return graph.rebuilt(replaced)


def _factored(x: Node) -> tuple[Node, Node, ops.Op] | None:
    """As a value, a factor that is broadcast over it, and the op that multiplies the two."""
    if x.op in (ops.MUL, ops.MUL0):
        for rest, factor in (x.inputs, x.inputs[::-1]):
            if factor.op is ops.BROADCAST and rest.op is not ops.BROADCAST:
                return rest, factor.inputs[0], x.op
    elif x.op in (ops.PERMUTE, ops.RESHAPE, ops.BROADCAST) and (found := _factored(x.inputs[0])):
        moved = viewed(found[1], x)
        return (x.with_inputs(found[:1]), moved, found[2]) if moved else None
    return None
