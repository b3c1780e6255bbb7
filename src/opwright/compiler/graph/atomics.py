"""Scatters that a group of threads can do with atomic operations."""

from opwright.ir import build, dtypes, ops
from opwright.ir.node import Node, cast
from opwright.ir.rewrite import Rules

RULES = Rules()


@RULES.on(ops.SCATTER_ADD)
def scatter_of_bytes(node: Node) -> Node | None:
    """There are no atomic additions of fewer than 32 bits."""
    if node.dtype.itemsize >= 4:
        return None
    base, index, updates = node.inputs
    base, updates = (cast(x, dtypes.int32) for x in (base, updates))
    return cast(build.scatter_add(base, index, updates, node.attr), node.dtype)
