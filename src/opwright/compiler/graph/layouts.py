"""How each value lies in memory, or would best: as the arrays that it is made from."""

import math
from collections.abc import Sequence

from opwright.compiler.graph.operands import copied
from opwright.compiler.traits import Costs
from opwright.ir import build, ops
from opwright.ir.convolution import Role
from opwright.ir.graph import Graph, ordered
from opwright.ir.node import Node, Shape
from opwright.ir.sizes import magnitude
from opwright.ir.strides import Layout, Strides, contiguous, through_view

_FEWEST_LANES, _FEWEST_STEPS = 4, 8


def is_channels_last(image: Node, strides: Strides) -> bool:
    """Of a convolution's (batch, group, channel, *space)."""
    long = [axis for axis in range(1, image.ndim) if image.shape[axis] > 1 and strides[axis]]
    return bool(long) and long[-1] > 2 and min(long, key=lambda n: abs(magnitude(strides[n]))) <= 2


def likely_strides(graph: Graph, strides: Sequence[Strides]) -> dict[Node, Strides]:
    found = dict(zip(graph.inputs, strides, strict=True))
    for node in ordered(graph.results):
        if node not in found:
            found[node] = _from_inputs(node, found) or contiguous(node.shape)
    return found


def copy_transposed_tables(graph: Graph, strides: Sequence[Strides]) -> Graph:
    """Rows that are gathered many times over should lie in whole vectors."""

    def takes_rows(node: Node) -> bool:
        if node.op is not ops.GATHER or node.attr == node.ndim - 1:
            return False
        table, index = node.inputs
        is_shared = index.op is ops.BROADCAST and index.inputs[0].shape[-1] == 1
        return (
            is_shared
            and magnitude(node.size) >= magnitude(table.size)
            and magnitude(node.shape[-1]) > _FEWEST_LANES
        )

    if not any(map(takes_rows, ordered(graph.results))):
        return graph
    layouts, copies = likely_strides(graph, strides), dict[Node, Node]()

    def replaced(node: Node, copy: Node) -> Node:
        if not takes_rows(node) or abs(layouts[node.inputs[0]][-1]) <= 1:
            return copy
        table, index = copy.inputs
        return copy.with_inputs([copies.setdefault(table, copied(table)), index])

    return graph.rebuilt(replaced)


def copy_transposed_sequences(graph: Graph, strides: Sequence[Strides], costs: Costs) -> Graph:
    """Where the steps of a recurrence are neighbours, each would read a column, a line apart."""

    def is_recurrence(node: Node) -> bool:
        return node.op is ops.LOOP and magnitude(node.attr.serial_iterations) >= _FEWEST_STEPS

    if not (costs.is_native and any(map(is_recurrence, ordered(graph.results)))):
        return graph
    layouts = likely_strides(graph, strides)

    def reads_columns(x: Node, leading: Shape) -> bool:
        is_wide = magnitude(math.prod(x.shape[len(leading) :])) >= _FEWEST_LANES
        is_sequence = leading and magnitude(leading[-1]) > 1 and _is_whole(x, layouts[x])
        return bool(is_sequence and is_wide and abs(magnitude(layouts[x][len(leading) - 1])) == 1)

    def replaced(node: Node, copy: Node) -> Node:
        if not is_recurrence(node):
            return copy
        pairs = enumerate(zip(node.inputs, copy.inputs, strict=True))
        return copy.with_inputs(
            [copied(y) if reads_columns(x, node.attr.leading(n)) else y for n, (x, y) in pairs]
        )

    return graph.rebuilt(replaced)


def sum_channels_in_memory_order(graph: Graph, strides: Sequence[Strides]) -> Graph:
    """A sum over the batch and the pixels goes down columns if the channels lie last."""

    def keeps_channels(node: Node) -> bool:
        if node.op is not ops.REDUCE or node.ndim - 1 not in node.attr[1]:
            return False
        return len(node.attr[1]) > 1 and magnitude(node.size) > _FEWEST_LANES and node.shape[0] == 1

    if not any(map(keeps_channels, ordered(graph.results))):
        return graph
    layouts = likely_strides(graph, strides)

    def replaced(node: Node, copy: Node) -> Node:
        if not keeps_channels(node) or not _is_whole(source := node.inputs[0], layouts[source]):
            return copy
        order = sorted(
            range(node.ndim), key=lambda n: (source.shape[n] > 1, -magnitude(layouts[source][n]))
        )
        if order[-1] in node.attr[1]:
            return copy
        axes = [*map(order.index, node.attr[1])]
        total = build.reduce(build.permute(copy.inputs[0], order), node.attr[0], axes)
        return build.permute(total, [*map(order.index, range(node.ndim))])

    return graph.rebuilt(replaced)


def _from_inputs(node: Node, found: dict[Node, Strides]) -> Strides | None:
    if node.op in ops.STRIDED_VIEWS:
        layout = through_view(node, Layout(0, found[node.inputs[0]]))
        return layout and layout.strides
    if node.op.elementwise:
        whole = (x for x in node.inputs if x.op is not ops.CONST and _is_whole(x, found[x]))
        return next(map(found.get, whole), None)
    if node.op is ops.CONVOLVE and node.attr.gives != Role.FILTER:
        image = node.inputs[node.attr.gives == Role.IMAGE]
        if is_channels_last(image, found[image]):
            batch, *space, group, channel = contiguous(
                (node.shape[0], *node.shape[3:], *node.shape[1:3])
            )
            return (batch, group, channel, *space)
    return None


def _is_whole(x: Node, strides: Strides) -> bool:
    return all(stride or length == 1 for stride, length in zip(strides, x.shape, strict=True))
