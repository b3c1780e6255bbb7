"""Operands that a matmul computes for itself, a tile at a time, and that are never stored.

before:  w = cast(int8) * scale;  y = matmul(x, transpose(w))
after:   y = matmul(x, transpose(prologue(cast(int8) * scale)))
"""

import math

from opwright.compiler.traits import Costs
from opwright.ir import build, ops
from opwright.ir.graph import Graph, ordered
from opwright.ir.node import Node
from opwright.ir.ops import Op
from opwright.ir.sizes import magnitude

PROLOGUE = Op("prologue", cost=0)
"""Its input, which only a matmul reads, directly or transposed.

With the attr True, its padding adds no terms, even against an infinite other operand. On a grid
that is what a mask hides. A core reads a padded copy, in which only the padding is +0.
"""
COPY = Op("copy", cost=0)
"""Its input, computed with its axes nested in order and, if it is stored, contiguous."""

_MOST_INSTRUCTIONS = 32


def prologue(x: Node, *, skips_padding: bool = False) -> Node:
    return Node(PROLOGUE, (x,), x.shape, x.dtype, skips_padding or None)


def copied(x: Node) -> Node:
    return Node(COPY, (x,), x.shape, x.dtype)


def prologue_behind(operand: Node) -> Node | None:
    source = operand.inputs[0] if operand.op is ops.PERMUTE else operand
    return source if source.op is PROLOGUE else None


def compute_while_packing(graph: Graph, costs: Costs) -> Graph:
    """For each large operand that is made cheaply from far fewer bytes."""
    nodes = ordered(graph.results)
    kept = set(map(build.without_reshapes, graph.results))

    def inlined(operand: Node) -> Node:
        is_flipped = build.is_transposed(operand)
        source = build.transpose_matrices(operand) if is_flipped else operand
        return build.transpose_matrices(prologue(source)) if is_flipped else prologue(source)

    def replaced(node: Node, copy: Node) -> Node:
        if node.op not in (ops.MATMUL, ops.GROUPED_MATMUL):
            return copy
        chosen = [magnitude(x.size) > costs.tile and _is_widened(x, kept) for x in node.inputs[:2]]
        if not any(chosen):
            return copy
        pair = [inlined(x) if flag else x for x, flag in zip(copy.inputs, chosen, strict=False)]
        return copy.with_inputs([*pair, *copy.inputs[2:]])

    return graph.rebuilt(replaced) if any(x.op is ops.CAST for x in nodes) else graph


def _is_widened(operand: Node, kept: set[Node]) -> bool:
    """From arrays in memory or, failing that, from values that are rounded to 16 bits."""
    while operand.op in ops.VIEWS:
        operand = operand.inputs[0]
    sources = (_made_from(operand, kept, stops) for stops in (False, True))
    return any(3 * size <= 2 * magnitude(operand.size) * operand.dtype.itemsize for size in sources)


def _made_from(operand: Node, kept: set[Node], stops_at_rounding: bool) -> float:
    """How many bytes. Infinity unless a few instructions make it, a conversion among them."""
    pending, instructions, size, is_cast = [operand], 0, 0, False
    for node in pending:
        is_stored = node in kept or (stops_at_rounding and node.op is ops.CAST and node.attr)
        if (node.op.elementwise or node.op in ops.VIEWS) and not is_stored:
            instructions += node.op.cost
            is_cast |= node.op is ops.CAST and 2 * magnitude(node.size) >= magnitude(operand.size)
            pending += [x for x in node.inputs if x not in pending]
        elif node.op is not ops.CONST:
            size += magnitude(node.size) * node.dtype.itemsize
        if instructions > _MOST_INSTRUCTIONS:
            return math.inf
    return size if is_cast else math.inf
