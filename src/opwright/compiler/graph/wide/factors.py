"""Prepares the products of wide values for one kernel, which wants its operands as they are stored.

before:  (do * scale) @ v.T                 p.T @ (do * scale)
after:   (do @ v.T) * scale                 (p * scale).T @ do

A softmax that divides last leaves such factors. In float16, `do * scale` could also vanish.
"""

from collections.abc import Iterator

from opwright.compiler.graph.half_products import as_rounded, is_half_product, operand_dtype
from opwright.ir import build, dtypes, ops
from opwright.ir.exponentials import makes_room, viewed
from opwright.ir.graph import Graph, ordered
from opwright.ir.node import Node, apply


def around_stored_weights(graph: Graph) -> Graph:
    """A softmax that is too small for tiles has the same factors, and must round as well."""
    nodes = ordered(graph.results)
    if not any(map(is_half_product, nodes)):
        return graph
    steps = [x for x in nodes if x.op.elementwise or x.op in ops.REARRANGEMENTS]
    weights = {x for x in steps if x.op is ops.EXP and x.inputs[0].op is ops.SUB}
    for x in steps:
        weights.update([x] if weights.intersection(x.inputs) else ())
    for x in reversed(steps):
        weights.update(x.inputs if x in weights else ())
    return with_stored_operands(graph, weights) if weights else graph


def with_stored_operands(graph: Graph, wide: set[Node]) -> Graph:
    products = {x for x in ordered(graph.results) if x.op is ops.MATMUL and {x, *x.inputs} & wide}
    halves = {x: dtype for x in products if (dtype := operand_dtype(x)) is not None}
    rounded = {y: dtype for x, dtype in halves.items() for y in _cotangents(x, wide)}

    def replaced(node: Node, copy: Node) -> Node:
        terms = node.inputs[0] if node.op is ops.REDUCE and node.attr[0] is ops.ADD else None
        if terms and terms.op in (ops.MUL, ops.MUL0) and rounded.keys() & {*terms.inputs}:
            # The sum of `do * o` is to cancel `do @ v.T`, so both must have the same `do`.
            pairs = zip(terms.inputs, copy.inputs[0].inputs, strict=True)
            given = [as_rounded(y, rounded[x]) if x in rounded else y for x, y in pairs]
            return copy.with_inputs([terms.with_inputs(given)])
        if node not in products:
            return copy
        operands, after = list(copy.inputs), []
        for side in (n for n in (0, 1) if node.inputs[n] not in wide):
            if found := _movable(operands[side], node):
                rest, factor, op = found
                other = operands[1 - side]
                if node.inputs[1 - side] in wide and factor.shape[side - 2] == 1:
                    turned = build.broadcast(build.transpose_matrices(factor), other.shape)
                    operands[side], operands[1 - side] = rest, other * turned
                elif factor.shape[-1 - side] == 1:
                    operands[side] = rest
                    after.append((op, factor))
            if node in halves:
                operands[side] = as_rounded(operands[side], halves[node])
        product = copy.with_inputs(operands)
        for op, factor in after:
            product = apply(op, product, build.broadcast(factor, product.shape))
        return product

    return graph.rebuilt(replaced)


def _movable(operand: Node, product: Node) -> tuple[Node, Node, ops.Op] | None:
    """float16 has so small a range that no factor can make its float32 sums overflow."""
    found = _factored(operand)
    is_float16 = operand_dtype(product) is dtypes.float16
    return found if found and (is_float16 or makes_room(found[1])) else None


def _cotangents(product: Node, wide: set[Node]) -> Iterator[Node]:
    """What the operands of a wide product are without their factors."""
    for operand in product.inputs if product in wide else ():
        if found := _movable(operand, product):
            x = found[0]
            yield x
            while x.op in ops.VIEWS:
                yield (x := x.inputs[0])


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
