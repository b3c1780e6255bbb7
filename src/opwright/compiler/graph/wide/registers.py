"""Whether a loop's body fits in one kernel's registers, and how its tiles' axes line up."""

from opwright.compiler.graph.wide.axes import labels_of
from opwright.ir import ops
from opwright.ir.graph import ordered
from opwright.ir.loops import TileLoop
from opwright.ir.node import Node

LONGEST_AXIS = 128
_HELD = frozenset({ops.INPUT, ops.CONST, ops.REDUCE, ops.MATMUL}) | ops.VIEWS - {ops.SLICE}

Dimension = tuple[Node, int]


class UnfitError(Exception):
    pass


def long_axes(node: Node) -> list[int]:
    return [axis for axis, length in enumerate(node.shape) if length > 1]


def tile_axes(spec: TileLoop) -> dict[Dimension, Dimension]:
    """For each axis longer than 1, one that stands for all those that line up with it."""
    leaders: dict[Dimension, Dimension] = {}

    def leader(x: Dimension) -> Dimension:
        while leaders.setdefault(x, x) != x:
            x = leaders[x]
        return x

    def join(a: Dimension, b: Dimension) -> None:
        leaders[leader(a)] = leader(b)

    body = spec.body
    nodes = ordered([*body.inputs, *body.outputs])
    for node in nodes:
        is_held = node.op in _HELD or (node.op.elementwise and node.op is not ops.CHECK_INDEX)
        if not is_held or len(long_axes(node)) > 2 or max(node.shape, default=1) > LONGEST_AXIS:
            raise UnfitError
        if node.op is ops.MATMUL and min(*node.shape[-2:], node.inputs[0].shape[-1]) == 1:
            raise UnfitError
        if node.op is ops.RESHAPE:
            (x,) = node.inputs
            if [x.shape[n] for n in long_axes(x)] != [node.shape[n] for n in long_axes(node)]:
                raise UnfitError
            for old, new in zip(long_axes(x), long_axes(node), strict=True):
                join((x, old), (node, new))
        for x, labels in zip(node.inputs, labels_of(node), strict=False):
            for axis in long_axes(x) if x.op is not ops.CONST or node.op is ops.MATMUL else ():
                if (label := labels[axis]) is not None:
                    join((x, axis), (node, label))
    for variable, following in zip(body.inputs[: spec.carried], body.outputs, strict=False):
        for axis in long_axes(variable):
            join((variable, axis), (following, axis))
    found = {(x, axis): leader((x, axis)) for x in nodes for axis in long_axes(x)}
    is_square = any(len({found[x, n] for n in long_axes(x)}) < len(long_axes(x)) for x in nodes)
    if is_square or len(body.outputs) > spec.carried:
        raise UnfitError
    return found
