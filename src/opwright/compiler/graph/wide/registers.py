"""Whether a loop's body fits in one kernel's registers."""

from opwright.compiler.graph.alignment import Alignment, long_axes
from opwright.ir import ops
from opwright.ir.graph import ordered
from opwright.ir.loops import TileLoop

LONGEST_AXIS = 128
MOST_LIGHT_PRODUCTS = 3
"""With more in a tile, as for the gradients of attention's keys, registers run short."""
MOST_TURNS, LARGEST_TABLE = 512, 8192
"""For the values from which a program finds its turns."""
_HELD = frozenset({ops.INPUT, ops.CONST, ops.IOTA, ops.REDUCE, ops.MATMUL}) | ops.VIEWS - {
    ops.SLICE
}


class UnfitError(Exception):
    pass


def tile_axes(spec: TileLoop) -> Alignment:
    alignment = Alignment(spec)
    tiles = set(ordered(spec.body.outputs[: spec.stacked.stop]))
    for node in alignment.nodes:
        is_held = node.op in _HELD or (node.op.elementwise and node.op is not ops.CHECK_INDEX)
        is_too_long = node in tiles and max(node.shape, default=1) > LONGEST_AXIS
        if not is_held or len(long_axes(node)) > 2 or is_too_long:
            raise UnfitError
        if node.op is ops.MATMUL and min(*node.shape[-2:], node.inputs[0].shape[-1]) == 1:
            raise UnfitError
    if alignment.whole:
        raise UnfitError
    return alignment
