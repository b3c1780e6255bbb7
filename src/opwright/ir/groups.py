"""Rows that each meet one of several matrices: sorted by group, multiplied, and put back."""

from collections.abc import Sequence
from typing import Any

from opwright.ir import build, dtypes, ops
from opwright.ir.node import Node, const, where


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
