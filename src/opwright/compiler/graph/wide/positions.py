"""Masks and biases that are made from positions, in 32 bits: a vector holds twice as many.

before:  broadcast(iota) <= broadcast(iota + 255)
after:   broadcast(int32(iota)) <= broadcast(int32(iota + 255))
"""

from typing import NamedTuple

import numpy as np

from opwright.ir import dtypes, ops
from opwright.ir.graph import Graph
from opwright.ir.node import Node, cast, const

_LARGEST = np.iinfo(dtypes.int32).max


class _Narrow(NamedTuple):
    value: Node
    magnitude: int
    """No element's is greater."""
    is_stretched: bool


def narrow_positions(graph: Graph) -> Graph:
    known: dict[Node, _Narrow] = {}

    def replaced(node: Node, copy: Node) -> Node:
        numbers = [x for x in node.inputs if x.dtype != dtypes.boolean]
        if not all(x in known for x in numbers):
            return copy
        pairs = zip(node.inputs, copy.inputs, strict=True)
        inputs = tuple(known[x].value if x in known else y for x, y in pairs)
        is_stretched = node.op is ops.BROADCAST or any(known[x].is_stretched for x in numbers)
        if node.op in ops.COMPARISONS or (node.op is ops.CAST and node.is_float):
            return copy.with_inputs(inputs) if is_stretched else copy
        if node.dtype == dtypes.int64:
            magnitude = _magnitude(node, *(known[x].magnitude for x in numbers))
            if magnitude is not None and magnitude <= _LARGEST:
                value = cast(copy, dtypes.int32)
                if node.op is ops.CONST:
                    value = const(node.attr, dtypes.int32, node.shape)
                elif is_stretched:
                    value = Node(node.op, inputs, node.shape, dtypes.int32, node.attr, node.origin)
                known[node] = _Narrow(value, magnitude, is_stretched)
        return copy

    return graph.rebuilt(replaced)


def _magnitude(node: Node, *given: int) -> int | None:
    match node.op:
        case ops.IOTA:
            return node.size
        case ops.CONST:
            value: int = node.attr
            return abs(value)
        case ops.ADD | ops.SUB:
            return sum(given)
        case ops.MUL:
            return given[0] * given[1]
        case ops.NEG | ops.ABS | ops.MIN | ops.MAX | ops.WHERE | ops.DIV | ops.REM:
            return max(given)
        case ops.CAST if not given:
            return 1
    return given[0] if node.op in ops.VIEWS else None
