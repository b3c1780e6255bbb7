"""Rewrites every reduction as the two kinds that a kernel can do: along rows and down columns.

Long sums are cut into blocks whose sizes depend on the shape alone. That keeps rounding errors
small, gives threads separate work, and makes the result the same for any number of threads.
"""

import math
from typing import NamedTuple

from opwright.ir import build, ops
from opwright.ir.node import Node, Shape, apply
from opwright.ir.ops import Op
from opwright.ir.rewrite import Rules

RULES = Rules()

ROW_FOLD = Op("row_fold")
COLUMN_FOLD = Op("column_fold")

CHUNK_ROWS = 64
_LONGEST_ROW = 1 << 18
_LONGEST_OF_FEW_ROWS = 1 << 15
_FEW_ROWS = 16
_ROW_BLOCK = 4096
_USEFUL_ROW = 32
_PARAMETER_WIDTH = 1 << 14


class Fold(NamedTuple):
    """The input is read as rows of `width` elements.

    A row fold gives one value for each row. A column fold takes the rows in groups of
    `group_rows`, and gives one row for each chunk of `CHUNK_ROWS` rows in each group.
    """

    combine: Op
    width: int
    group_rows: int = 0


@RULES.on(ops.REDUCE)
def fold(node: Node) -> Node:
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
        useful = (axis for axis in range(end - 1, start, -1) if _tail(x, axis) >= _USEFUL_ROW)
        start = next(useful, start)
        outer, length, inner = (math.prod(part) for part in _split(x.shape, start, end))
    if inner == 1:
        folded = _along_rows(build.reshape(x, (outer, length)), combine)
    else:
        folded = _down_columns(build.reshape(x, (outer, length, inner)), combine)
    shape = (*x.shape[:start], *[1] * (end - start), *x.shape[end:])
    return build.reduce(build.reshape(folded, shape), combine, axes)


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
        return Node(ROW_FOLD, (x,), (rows, 1), x.dtype, Fold(combine, width))
    blocks, rest = divmod(width, _ROW_BLOCK)
    whole = build.slice_axis(x, 1, 0, width - rest)
    partial = _along_rows(build.reshape(whole, (rows * blocks, _ROW_BLOCK)), combine)
    total = _along_rows(build.reshape(partial, (rows, blocks)), combine)
    if rest == 0:
        return total
    return apply(combine, total, _along_rows(build.slice_axis(x, 1, width - rest, rest), combine))


def _down_columns(x: Node, combine: Op) -> Node:
    groups, _, width = x.shape
    # A weight's gradient always gets a finishing stage, so a larger batch needs no new kernel.
    stages_owed = 2 if groups == 1 and width <= _PARAMETER_WIDTH else 1
    while x.shape[1] > 1 or stages_owed > 0:
        rows = x.shape[1]
        shape = (groups, math.ceil(rows / CHUNK_ROWS), width)
        x = Node(COLUMN_FOLD, (x,), shape, x.dtype, Fold(combine, width, rows))
        stages_owed -= 1
    return x
