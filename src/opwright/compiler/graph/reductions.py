"""Rewrites every reduction as the two kinds that a kernel can do: along rows and down columns.

Long sums are cut into blocks whose sizes depend on the shape alone. That keeps rounding errors
small, gives threads separate work, and makes the result the same for any number of threads.
"""

import math
from typing import NamedTuple

from opwright.compiler.graph.half_products import stored_as
from opwright.compiler.graph.operands import prologue_behind
from opwright.compiler.traits import Costs, Traits
from opwright.ir import build, dtypes, ops
from opwright.ir.node import Node, Shape, apply, cast
from opwright.ir.ops import Op
from opwright.ir.rewrite import Rules
from opwright.ir.sizes import divides, estimate, magnitude

_RULES = Rules()

ROW_REDUCTION = Op("row_reduction")
COLUMN_REDUCTION = Op("column_reduction")

_LONGEST_ROW = 1 << 18
_LONGEST_OF_FEW_ROWS = 1 << 15
_FEW_ROWS = 16
_ROW_BLOCK = 4096
_LONGEST_SCATTER = 4096
_DEEPEST_PRODUCT = 1 << 16
_PRODUCT_TILE, _SHALLOWEST_PART = 64 * 64, 512
_USEFUL_ROW = 32
_FEW_PARTIAL_SUMS, _MOST_PARTIAL_SUMS = 64, 1024


class Reduction(NamedTuple):
    """The input is read as rows of `width` elements.

    Along rows it gives one value for each row. Down columns it takes the rows in groups of
    `group_rows`, and gives one row for each chunk of the target's `chunk_rows` in each group.
    """

    combine: Op
    width: int
    group_rows: int = 0


def rules(traits: Traits) -> Rules:
    found = Rules(_RULES)
    found.on(ops.REDUCE)(lambda node: as_rows_or_columns(node, traits))
    found.on(ops.MATMUL)(lambda node: split_depth(node, traits.costs))
    return found


def as_rows_or_columns(node: Node, traits: Traits) -> Node:
    """Reduces the last run of neighbouring axes. The rule fires again for earlier ones."""
    (x,) = node.inputs
    combine, axes = node.attr
    end = axes[-1] + 1
    start = end - 1
    while start > 0 and (start - 1 in axes or x.shape[start - 1] == 1):
        start -= 1
    outer, length, inner = (math.prod(part) for part in _split(x.shape, start, end))
    if inner == 1 and (outer == 1 or _is_too_long(outer, length)):
        # Rows like those of the neighbouring ops fuse with them, whatever the batch size.
        useful = (
            axis for axis in range(end - 1, start, -1) if magnitude(_tail(x, axis)) >= _USEFUL_ROW
        )
        start = next(useful, start)
        outer, length, inner = (math.prod(part) for part in _split(x.shape, start, end))
    if inner == 1:
        reduced = _along_rows(build.reshape(x, (outer, length)), combine)
    else:
        reduced = _down_columns(build.reshape(x, (outer, length, inner)), combine, traits)
    shape = (*x.shape[:start], *[1] * (end - start), *x.shape[end:])
    return build.reduce(build.reshape(reduced, shape), combine, axes)


def _split(shape: Shape, start: int, end: int) -> tuple[Shape, Shape, Shape]:
    return shape[:start], shape[start:end], shape[end:]


def _tail(x: Node, axis: int) -> int:
    return math.prod(x.shape[axis:])


def _is_too_long(rows: int, width: int) -> bool:
    return width > (_LONGEST_ROW if rows >= _FEW_ROWS else _LONGEST_OF_FEW_ROWS)


def _along_rows(x: Node, combine: Op) -> Node:
    rows, width = x.shape
    if width == 1:
        return x
    if not _is_too_long(rows, width):
        return Node(ROW_REDUCTION, (x,), (rows, 1), x.dtype, Reduction(combine, width))
    # With no rest, the sum's loop is as long as its neighbours', and fuses with them.
    dividing = (n for n in range(_ROW_BLOCK, _ROW_BLOCK // 8, -1) if divides(n, width))
    block = next(dividing, _ROW_BLOCK)
    blocks, rest = divmod(width, block)
    whole = build.slice_axis(x, 1, 0, width - rest)
    partial = _along_rows(build.reshape(whole, (rows * blocks, block)), combine)
    total = _along_rows(build.reshape(partial, (rows, blocks)), combine)
    if rest == 0:
        return total
    return apply(combine, total, _along_rows(build.slice_axis(x, 1, width - rest, rest), combine))


def _down_columns(x: Node, combine: Op, traits: Traits) -> Node:
    groups, _, width = x.shape
    if not traits.costs.is_native:
        return _down_a_grid(x, combine, traits)
    stages_owed = 2 if groups == 1 and width <= traits.widest_finished_sum else 1
    while x.shape[1] > 1 or stages_owed > 0:
        rows = x.shape[1]
        shape = (groups, -(-rows // traits.chunk_rows(rows, width)), width)
        x = Node(COLUMN_REDUCTION, (x,), shape, x.dtype, Reduction(combine, width, rows))
        stages_owed -= 1
    return x


def _down_a_grid(x: Node, combine: Op, traits: Traits) -> Node:
    """Each column of partial sums is finished as a row, so that what follows it fuses."""
    groups, rows, width = x.shape
    source = build.without_views(x)
    is_stored = source.op in (ops.MATMUL, ops.RESULT, ROW_REDUCTION) and rows <= _FEW_PARTIAL_SUMS
    while not is_stored or rows > _MOST_PARTIAL_SUMS:
        shape = (groups, -(-rows // traits.chunk_rows(rows, width)), width)
        x = Node(COLUMN_REDUCTION, (x,), shape, x.dtype, Reduction(combine, width, rows))
        rows, is_stored = shape[1], True
    return _along_rows(build.reshape(build.transpose_matrices(x), (groups * width, rows)), combine)


@_RULES.on(ops.SCATTER_ADD)
def long_scatter(node: Node) -> Node | None:
    """Updates that meet are added one after another. Where many may, that is done in float64."""
    base, index, updates = node.inputs
    is_crowded = index.shape[node.attr] >= max(_LONGEST_SCATTER, base.shape[node.attr])
    if node.dtype != dtypes.float32 or not is_crowded:
        return None
    base, updates = (cast(x, dtypes.float64) for x in (base, updates))
    return cast(build.scatter_add(base, index, updates, node.attr), node.dtype)


def split_depth(node: Node, costs: Costs) -> Node | None:
    """Very many slabs in a row would lose digits, and a few deep tiles would leave a grid idle."""
    left, right = node.inputs
    depth, axis = left.shape[-1], node.ndim - 2
    if left.dtype != dtypes.float32 or prologue_behind(left):
        return None
    parts = costs.programs * _PRODUCT_TILE // max(estimate(node.size), _PRODUCT_TILE)
    block = max(1 << (estimate(depth) // max(parts, 1)).bit_length() >> 1, _SHALLOWEST_PART)
    # A library splits its own products.
    is_idle = stored_as(left) is not None and parts > 1 and estimate(depth) >= 4 * block
    if not (is_idle and depth >= 2 * block):
        if depth <= _DEEPEST_PRODUCT:
            return None
        block = _ROW_BLOCK
    blocks, rest = divmod(depth, block)

    def cut(x: Node, start: int, length: int) -> Node:
        return build.slice_axis(x, axis, start, length)

    def in_blocks(x: Node) -> Node:
        return build.reshape(cut(x, 0, depth - rest), (*x.shape[:axis], blocks, block, x.shape[-1]))

    flip = build.transpose_matrices
    products = build.matmul(flip(in_blocks(flip(left))), in_blocks(right), node.attr)
    total = build.reshape(build.reduce(products, ops.ADD, [axis]), node.shape)
    return total + build.matmul(
        flip(cut(flip(left), depth - rest, rest)), cut(right, depth - rest, rest), node.attr
    )
