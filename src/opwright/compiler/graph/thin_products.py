"""A matrix times a few vectors, and a large batch of tiny matrices, as sums of products.

The matmul kernel first copies its right operand into panels, which only many rows repay. A row
kernel reads the matrix once, in the order in which it lies, and that is all the time this takes.
"""

from collections.abc import Sequence
from functools import cache, reduce
from operator import add

from opwright.compiler.graph.layouts import likely_strides
from opwright.compiler.graph.operands import PROLOGUE
from opwright.compiler.traits import Costs
from opwright.ir import build, ops
from opwright.ir.graph import Graph
from opwright.ir.node import Node
from opwright.ir.sizes import magnitude
from opwright.ir.strides import Strides

_SMALLEST_MATRIX = 1 << 14
"""Below this it saves microseconds, and costs a kernel to compile."""
_SHORTEST_SIDE = 32
_MOST_UNROLLED_TERMS = 64


def as_sums(graph: Graph, strides: Sequence[Strides], costs: Costs) -> Graph:
    layouts = cache(lambda: likely_strides(graph, strides))

    def replace(node: Node, copy: Node) -> Node:
        if node.op is not ops.MATMUL or node.inputs[1].op is PROLOGUE:
            return copy
        left, right = copy.inputs
        flip = build.transpose_matrices
        if _is_tiny(left, right):
            return _unrolled(left, right)
        # Only the right operand is packed, and transposed if its columns lie along memory.
        if _is_thin(left, right, costs, copies=3):
            found = layouts()[node.inputs[1]]
            if (costs.is_native and _lies_by_columns(found)) or _is_thin(left, right, costs):
                return _sums(left, right, found)
        # So few columns leave most of a core's lanes empty, whatever the other sides are.
        if _is_thin(flip(right), flip(left), costs, has_any_shape=costs.is_native):
            return flip(_sums(flip(right), flip(left), layouts()[node.inputs[0]][-2:][::-1]))
        return copy

    return graph.rebuilt(replace)


def vector_products_as_sums(node: Node) -> Node | None:
    """Of any size, for a body that must be plain arithmetic."""
    left, right = node.inputs
    flip, upright = build.transpose_matrices, (2, 1)

    def strides(matrix: Node) -> Strides:
        return upright[:: -1 if build.is_transposed(matrix) else 1]

    if left.shape[-1] == 1:
        return build.broadcast(left, node.shape) * build.broadcast(right, node.shape)
    if left.shape[-2] == 1:
        return _sums(left, right, strides(right))
    return (
        flip(_sums(flip(right), flip(left), strides(left)[::-1])) if right.shape[-1] == 1 else None
    )


def _is_tiny(left: Node, right: Node) -> bool:
    terms = left.shape[-2] * left.shape[-1] * right.shape[-1]
    return 0 < magnitude(terms) <= _MOST_UNROLLED_TERMS and left.size >= _SMALLEST_MATRIX


def _unrolled(left: Node, right: Node) -> Node:
    """One expression for each entry, so that vectors run along the batch."""
    axis = left.ndim - 2

    def entry(x: Node, row: int, column: int) -> Node:
        return build.slice_axis(build.slice_axis(x, axis, row, 1), axis + 1, column, 1)

    def total(row: int, column: int) -> Node:
        inner = range(left.shape[-1])
        return reduce(add, (entry(left, row, n) * entry(right, n, column) for n in inner))

    rows = ([total(row, n) for n in range(right.shape[-1])] for row in range(left.shape[-2]))
    return build.concat([build.concat(row, axis + 1) for row in rows], axis)


def _is_thin(
    vectors: Node, matrix: Node, costs: Costs, copies: int = 1, has_any_shape: bool = False
) -> bool:
    if not costs.prefers_sums(magnitude(vectors.shape[-2]), copies=copies):
        return False
    is_large = matrix.size >= _SMALLEST_MATRIX and vectors.size > 0
    return is_large and (has_any_shape or min(matrix.shape[-2:]) >= _SHORTEST_SIDE)


def _lies_by_columns(strides: Strides) -> bool:
    return abs(magnitude(strides[-2])) < abs(magnitude(strides[-1]))


def _sums(vectors: Node, matrix: Node, strides: Strides) -> Node:
    """`vectors @ matrix`. The sums of all vectors fuse into one sweep."""
    *batch, depth, columns = matrix.shape
    axis = len(batch)
    along_rows = _lies_by_columns(strides)
    if along_rows:
        matrix = build.transpose_matrices(matrix)
    results = []
    for n in range(vectors.shape[-2]):
        vector = build.slice_axis(vectors, axis, n, 1)
        vector = vector if along_rows else build.reshape(vector, (*batch, depth, 1))
        terms = matrix * build.broadcast(vector, matrix.shape)
        total = build.reduce(terms, ops.ADD, [axis + along_rows])
        results.append(build.reshape(total, (*batch, 1, columns)))
    return build.concat(results, axis)
