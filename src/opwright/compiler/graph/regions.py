"""Finds the values that are too wide to store, such as the T x T scores of attention.

A *region* starts at matmuls whose results outgrow their operands, takes in all the elementwise work
on those, and is left only through reductions and matmuls that shrink it again: its *exits*. A block
of its rows can be computed without the others, so `tiles.py` never holds more than that.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from opwright.ir import ops
from opwright.ir.node import Node

ROWS, COLUMNS = -2, -1

_SMALLEST_PLANE = 1 << 13
_DEEPEST_LAYER = 256
_WIDEST_HIDDEN_LAYER = 4


@dataclass(eq=False)
class Region:
    cut: dict[Node, int]
    """Each wide value, and its axis that is cut in blocks: `ROWS`, or `COLUMNS` if transposed."""
    exits: list[Node] = field(default_factory=list)


def across(axis: int) -> int:
    return ROWS + COLUMNS - axis


def find_regions(nodes: Sequence[Node], results: Sequence[Node]) -> list[Region]:
    neighbours: dict[Node, list[tuple[Node, bool]]] = {}
    leaving: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        sources = [source for source in node.inputs if source in neighbours]
        if not sources and _outgrows_operands(node):
            neighbours[node] = []
        elif sources and (node.op.elementwise or _transposes(node)):
            neighbours[node] = [(source, node.op is ops.PERMUTE) for source in sources]
            for source in sources:
                neighbours[source].append((node, node.op is ops.PERMUTE))
        else:
            for source in sources:
                leaving[source].append(node)

    regions: list[Region] = []
    seen: set[Node] = set()
    for start in neighbours:
        if start not in seen:
            cut, agrees = _connected(start, neighbours)
            seen.update(cut)
            exits = list(dict.fromkeys(user for node in cut for user in leaving[node]))
            stays_inside = cut.keys().isdisjoint(results)
            if agrees and stays_inside and all(_shrinks(x, neighbours) for x in exits):
                regions.append(Region(cut, exits))
    return regions


def _outgrows_operands(node: Node) -> bool:
    if node.op is not ops.MATMUL or not node.size:
        return False
    (rows, columns), depth = node.shape[-2:], node.inputs[0].shape[-1]
    if rows * columns < _SMALLEST_PLANE or not depth:
        return False
    if node.ndim == 2:
        # Without a batch it is more likely a layer, whose result is cheaper stored than redone.
        return depth <= _DEEPEST_LAYER and min(rows, columns) > _WIDEST_HIDDEN_LAYER * depth
    return rows * columns > (rows + columns) * depth


def _transposes(node: Node) -> bool:
    last = node.ndim - 1
    return node.op is ops.PERMUTE and node.attr == (*range(last - 1), last, last - 1)


def _connected(
    start: Node, neighbours: dict[Node, list[tuple[Node, bool]]]
) -> tuple[dict[Node, int], bool]:
    """The values linked to `start`, and whether each is cut one way only. `s + s.T` is not."""
    cut, pending, agrees = {start: ROWS}, [start], True
    while pending:
        node = pending.pop()
        for other, flips in neighbours[node]:
            axis = across(cut[node]) if flips else cut[node]
            if other not in cut:
                pending.append(other)
            agrees &= cut.setdefault(other, axis) == axis
    return cut, agrees


def _shrinks(node: Node, wide: dict[Node, list[tuple[Node, bool]]]) -> bool:
    if node.op is ops.REDUCE:
        return bool(node.attr[1][-1] >= node.ndim - 2)
    return node.op is ops.MATMUL and sum(source in wide for source in node.inputs) == 1
