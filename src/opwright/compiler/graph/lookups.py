"""A few rows of a table that is computed from stored arrays, without computing the rest.

before:  gather(cast(int8) * scale, ids)
after:   cast(gather(int8, ids)) * gather(scale, ids)
"""

from opwright.ir import build, ops
from opwright.ir.node import Node
from opwright.ir.rewrite import Rules
from opwright.ir.sizes import magnitude

RULES = Rules()

_SHARE = 4
"""At most one element in so many is gathered."""
_DEEPEST = 6


@RULES.on(ops.GATHER)
def gather_rises(node: Node) -> Node | None:
    table, index = node.inputs
    is_sparse = _SHARE * magnitude(node.size) <= magnitude(table.size)
    if not (is_sparse and table.op.elementwise and _is_made_from_memory(table, _DEEPEST)):
        return None

    def gathered(x: Node) -> Node:
        if x.op is ops.CONST:
            return Node(ops.CONST, (), node.shape, x.dtype, x.attr)
        return Node(ops.GATHER, (x, index), node.shape, x.dtype, node.attr)

    return Node(table.op, tuple(map(gathered, table.inputs)), node.shape, node.dtype, table.attr)


def _is_made_from_memory(x: Node, depth: int) -> bool:
    """Anything else would have to be stored in its place. An index check must see every element."""
    if x.op is ops.CONST or build.without_views(x).op in ops.GIVEN:
        return True
    is_plain = x.op.elementwise and x.op is not ops.CHECK_INDEX
    return is_plain and depth > 0 and all(_is_made_from_memory(y, depth - 1) for y in x.inputs)
