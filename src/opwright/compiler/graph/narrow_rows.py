"""Very many rows of two to four numbers, such as points or pixels, taken apart into components.

A loop along such a row would leave most lanes of a vector empty. Once the ops that tell rows from
columns work on single columns, everything around them follows, and vectors run down the rows.
"""

from opwright.ir import build, ops
from opwright.ir.node import Node
from opwright.ir.rewrite import Rules
from opwright.ir.sizes import magnitude

RULES = Rules()

_WIDEST = 4
_FEWEST_ROWS = 4096
"""Below this it saves microseconds, and costs longer kernels to compile."""
_SHORTEST_RUN = 16


def _narrow_axes(node: Node) -> tuple[int, int] | None:
    """The last two axes that have a length, if those are long and narrow."""
    spread = [axis for axis, length in enumerate(node.shape) if length != 1]
    if len(spread) < 2:
        return None
    rows, width = (node.shape[axis] for axis in spread[-2:])
    is_narrow = (
        magnitude(width) <= _WIDEST
        and rows >= _SHORTEST_RUN
        and node.size >= _FEWEST_ROWS * width > 0
    )
    return (spread[-2], spread[-1]) if is_narrow else None


@RULES.on(ops.BROADCAST)
def narrow_broadcast(node: Node) -> Node | None:
    (x,) = node.inputs
    if not (axes := _narrow_axes(node)) or [x.shape[axis] for axis in axes].count(1) != 1:
        return None
    last = axes[1]
    starts = (min(n, x.shape[last] - 1) for n in range(node.shape[last]))
    shape = build.resized(node.shape, last, 1)
    return build.concat(
        [build.broadcast(build.slice_axis(x, last, n, 1), shape) for n in starts], last
    )


@RULES.on(ops.REDUCE)
def narrow_column_sums(node: Node) -> Node | None:
    (x,) = node.inputs
    combine, reduced = node.attr
    if not (axes := _narrow_axes(x)) or axes[0] not in reduced or axes[1] in reduced:
        return None
    columns = (build.slice_axis(x, axes[1], n, 1) for n in range(x.shape[axes[1]]))
    return build.concat([build.reduce(column, combine, reduced) for column in columns], axes[1])
