"""Rows that each meet one of several matrices: sorted by group, multiplied, and put back."""

import math
from collections.abc import Container, Sequence
from typing import Any

from opwright.ir import build, dtypes, ops
from opwright.ir.graph import set_origin
from opwright.ir.node import Node, Shape, const, where
from opwright.ir.strides import reshape_groups

_SMALLEST_MATRIX = 1024
"""Smaller ones are gathered sooner than their rows are sorted."""


class _Reordering:
    """The gradient of a permutation is its inverse, which is a gather too and not a scatter."""

    def __repr__(self) -> str:
        return "reordering"

    def __call__(self, cotangents: Sequence[Node], _: Any, given: Sequence[Node]) -> list[Any]:
        _, order, inverse = given
        return [_reordered(cotangents[0], inverse, order), None, None]


def _reordered(rows: Node, order: Node, inverse: Node) -> Node:
    index = build.broadcast(build.reshape(order, (order.size, 1)), rows.shape)
    return build.custom([build.gather(rows, index, 0)], [rows, order, inverse], _Reordering())[0]


def product_by_group(rows: Node, matrices: Node, groups: Node) -> Node:
    """`rows[n] @ matrices[groups[n]]` for each n. `groups` must already be inside the axis."""
    order = build.argsort(groups, 0)
    inverse = build.scatter_add(order.like(0), order, build.iota(order.size), 0)
    empty = const(0, dtypes.int64, (matrices.shape[0] + 1,))
    bounds = build.cumsum(build.scatter_add(empty, groups + 1, groups.like(1), 0))
    products = build.grouped_matmul(_reordered(rows, order, inverse), matrices, bounds)
    return _reordered(products, inverse, order)


def as_grouped(product: Node, opaque: Container[Node] = ()) -> Node | None:
    """For `x[:, None] @ weights[chosen]`, on either side or as an einsum."""
    if product.op is not ops.MATMUL:
        return None
    for side in (1, 0):
        if found := _with_gathered(product, side, opaque):
            set_origin(found, product.origin)
            return found
    return None


def _with_gathered(product: Node, side: int, opaque: Container[Node]) -> Node | None:
    views, gather = list[Node](), product.inputs[side]
    while gather.op in (ops.RESHAPE, ops.PERMUTE) and gather not in opaque:
        views.insert(0, gather)
        gather = gather.inputs[0]
    if gather.op is not ops.GATHER or gather.attr or gather.ndim != 3 or gather in opaque:
        return None
    table, index = gather.inputs
    is_whole = index.op is ops.BROADCAST and index.inputs[0].size == index.shape[0]
    if not is_whole or gather.size <= table.size or math.prod(table.shape[1:]) < _SMALLEST_MATRIX:
        return None
    # The gathered matrices as (*choices, first, second), and where those axes end up.
    is_unpacked = views and views[0].op is ops.RESHAPE and views[0].shape[-2:] == table.shape[1:]
    shape = views[0].shape if is_unpacked else gather.shape
    if min(table.shape[1:]) < 2 or not (axes := _followed(shape, views)):
        return None
    *batch, depth, columns = axes if side else [*axes[:-2], axes[-1], axes[-2]]
    if {*depth, *columns[-1:]} != {len(shape) - 2, len(shape) - 1} or len(depth) != 1:
        return None

    flip = build.transpose_matrices
    rows = product.inputs[0] if side else flip(product.inputs[1])
    order = [*(axis for run in batch for axis in run), *columns[:-1]]
    order += [axis for axis in range(len(shape) - 2) if axis not in order]
    chosen = build.permute(build.reshape(index.inputs[0], shape[:-2]), order)
    outer, (height, width) = math.prod(rows.shape[:-2]), rows.shape[-2:]
    grid = (outer, height, chosen.size // outer)
    chosen = build.broadcast(build.reshape(chosen, (outer, 1, grid[2])), grid)
    each = build.broadcast(build.reshape(rows, (outer, height, 1, width)), (*grid, width))
    found = product_by_group(
        build.reshape(each, (chosen.size, width)),
        table if depth == [len(shape) - 2] else flip(table),
        build.reshape(chosen, (chosen.size,)),
    )
    return (
        build.reshape(found, product.shape)
        if side
        else flip(build.reshape(found, flip(product).shape))
    )


def _followed(shape: Shape, views: Sequence[Node]) -> list[list[int]] | None:
    """For each axis after the views, the long axes of `shape` that it has. None if one is cut."""
    axes = [[axis] * (length > 1) for axis, length in enumerate(shape)]
    for view in views:
        if view.op is ops.PERMUTE:
            axes = [axes[axis] for axis in view.attr]
            continue
        order, axes = [axis for run in axes for axis in run], [[] for _ in view.shape]
        for olds, news in reshape_groups(tuple(shape[axis] for axis in order), view.shape):
            if len(news) > 1:
                return None
            axes[news[0]] = [order[n] for n in olds]
    return axes


def as_masked_products(node: Node) -> Node:
    """For a library that has no grouped matmul: every group's product over all the rows."""
    a, b, bounds = node.inputs
    count, length = bounds.size - 1, a.shape[int(node.attr)]
    starts, ends = (
        build.broadcast(
            build.reshape(build.slice_axis(bounds, 0, n, count), (count, 1)), (count, length)
        )
        for n in (0, 1)
    )
    at = build.broadcast(build.iota(length), (count, length))

    def own(x: Node) -> Node:
        """Each group's rows of `x`, and zeros for the others."""
        x = build.broadcast(x, (count, *x.shape[-2:]))
        inside = build.reshape((starts <= at) & (at < ends), (count, length, 1))
        return where(build.broadcast(inside, x.shape), x, 0)

    flip = build.transpose_matrices
    if node.attr:
        return build.matmul(flip(own(flip(a))), own(b))
    products = own(build.matmul(build.broadcast(a, (count, *a.shape)), b))
    return build.reshape(build.reduce(products, ops.ADD, [0]), node.shape)
