"""Which axes of the values in a loop's body line up with one another, as an einsum's labels do."""

from collections.abc import Iterator

from opwright.compiler.graph.partition import Partition
from opwright.compiler.graph.wide.axes import labels_of
from opwright.ir import ops
from opwright.ir.graph import ordered
from opwright.ir.loops import Loop
from opwright.ir.node import Node
from opwright.ir.strides import reshape_groups

Dimension = tuple[Node, int]
"""An axis past the node's own is one that it sums over."""


def long_axes(node: Node) -> list[int]:
    return [axis for axis, length in enumerate(node.shape) if length > 1]


def links(node: Node) -> Iterator[tuple[int, int, int | None]]:
    """For each long axis of each input: their numbers, and the axis that it becomes, if any."""
    labels = labels_of(node)
    if node.op is ops.RESHAPE:
        groups = reshape_groups(node.inputs[0].shape, node.shape)
        kept = {olds[0]: news[0] for olds, news in groups if len(olds) == len(news) == 1}
        labels = [list(map(kept.get, range(node.inputs[0].ndim)))]
    for n, x in enumerate(node.inputs):
        yield from ((n, axis, labels[n][axis] if labels else None) for axis in long_axes(x))


class Alignment:
    def __init__(self, spec: Loop) -> None:
        body, self._classes = spec.body, Partition[Dimension]()
        self.nodes = ordered([*body.inputs, *body.outputs])
        whole: list[Dimension] = []
        for node in self.nodes:
            reached = set()
            for n, axis, label in links(node):
                reached.add(label)
                if label is None:
                    whole.append((node.inputs[n], axis))
                # One constant may serve axes that have nothing else in common.
                elif node.inputs[n].op is not ops.CONST or node.op is ops.MATMUL:
                    self._classes.join((node.inputs[n], axis), (node, label))
            if node.op not in (ops.INPUT, ops.CONST, ops.IOTA, ops.BROADCAST):
                whole += [(node, axis) for axis in long_axes(node) if axis not in reached]
        for variable, following in zip(body.inputs[: spec.carried], body.outputs, strict=False):
            for axis in long_axes(variable):
                self._classes.join((variable, axis), (following, axis))
        for node in self.nodes:
            own = self.of(node)
            whole += [x for x in own if own.count(x) > 1]
        self.whole = set(map(self._classes.leader, whole))
        """The classes that some op needs all of, or that a value has twice."""

    def __getitem__(self, dimension: Dimension) -> Dimension:
        """One that stands for its class."""
        return self._classes.leader(dimension)

    def of(self, node: Node) -> list[Dimension]:
        return [self[node, axis] for axis in long_axes(node)]
