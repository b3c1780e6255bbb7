"""Matrix products and table look-ups."""

import math
from collections.abc import Callable

from opwright.errors import ShapeError
from opwright.frontend.tensor.tensor import Array
from opwright.frontend.tracing.primitive import primitive
from opwright.frontend.tracing.trace import active, node_of, wrap
from opwright.ir import build, dtypes, ops
from opwright.ir.groups import product_by_group
from opwright.ir.node import Node, make_complex, parts
from opwright.ops.checks import (
    checked_index,
    common_shape,
    floats,
    integers,
    method,
    one_axis,
    promoted,
)
from opwright.ops.indexing import rows_at
from opwright.ops.precision import narrows
from opwright.ops.shape import stack, unstack
from opwright.ops.tables import sparse_table, sum_of_sparse_product


@method
@primitive
@narrows
def matmul(x1: Array, x2: Array) -> Array:
    """As `numpy.matmul`: vectors count as a row and a column, and batch axes broadcast."""
    (a, b), _ = promoted((x1, x2))
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(2, b.ndim)]:
        raise ShapeError(
            f"matmul cannot multiply the shapes {a.shape} and {b.shape}: the rows of the first "
            "must be as long as the columns of the second."
        )
    batch = common_shape("matmul", [a.shape[:-2], b.shape[:-2]])
    shape = (*batch, *a.shape[-2:-1], *b.shape[-1:][: b.ndim - 1])
    if b.ndim == 1:
        b = build.reshape(b, (b.size, 1))
    if a.ndim == 1 or b.ndim == 2:
        # One tall product: the weight's gradient then needs no sum over the batch.
        a = build.reshape(a, (math.prod(a.shape[:-1]), a.shape[-1]))
    if b.ndim > 2:
        a, b = (build.broadcast(node, (*batch, *node.shape[-2:])) for node in (a, b))
    return wrap(build.reshape(by_parts(_product, a, b), shape))


def by_parts(product: Callable[[Node, Node], Node], a: Node, b: Node) -> Node:
    """Any product of real arrays, also for complex ones."""
    if not a.is_complex:
        return product(a, b)
    (p, q), (r, s) = parts(a), parts(b)
    if q.is_const(0) or s.is_const(0):
        return make_complex(product(p, r), product(q, r) if s.is_const(0) else product(p, s))
    return make_complex(product(p, r) - product(q, s), product(p, s) + product(q, r))


def _product(a: Node, b: Node) -> Node:
    is_sparse = a.ndim == 2 and (sparse_table(a) is not None or sparse_table(b) is not None)
    return build.matmul(a, b) if a.is_float and not is_sparse else _term_by_term(a, b)


@primitive
@narrows
def grouped_matmul(x: Array, weights: Array, groups: Array) -> Array:
    """Each row of `x` times the matrix of `weights` that its entry in `groups` names.

    `x` is (..., in), `weights` (count, in, out), and `groups` broadcasts against the rows. It takes
    one product for each row, however many matrices there are.
    """
    op = "grouped_matmul"
    (a, b), _ = promoted((floats(op, x), floats(op, weights)))
    if b.ndim != 3 or a.shape[-1:] != b.shape[1:2] or not b.shape[0]:
        raise ShapeError(
            f"{op} needs weights of shape (count, in, out) for rows of shape (..., in), but got "
            f"weights {b.shape} and rows {a.shape}."
        )
    chosen = checked_index("The group", integers(op, "groups", groups), b.shape[0], from_end=False)
    shape = common_shape(op, [a.shape[:-1], chosen.shape])
    count = math.prod(shape)
    rows = build.reshape(build.broadcast(a, (*shape, a.shape[-1])), (count, a.shape[-1]))
    y = product_by_group(rows, b, build.reshape(build.broadcast(chosen, shape), (count,)))
    return wrap(build.reshape(y, (*shape, b.shape[-1])))


def _term_by_term(a: Node, b: Node) -> Node:
    shape = (*a.shape, b.shape[-1])
    left = build.broadcast(build.reshape(a, (*a.shape, 1)), shape)
    right = build.broadcast(build.reshape(b, (*b.shape[:-2], 1, *b.shape[-2:])), shape)
    terms, axes = left * right, [len(shape) - 2]
    return sum_of_sparse_product(terms, axes) or build.reduce(terms, ops.ADD, axes)


@primitive
def dot(a: Array, b: Array) -> Array:
    """As `numpy.dot`: a sum over the last axis of `a` and the last but one of `b`."""
    a, b = map(active().adopt, (a, b))
    if not a.ndim or not b.ndim:
        return a * b
    inner = max(b.ndim - 2, 0)
    if a.shape[-1] != b.shape[inner]:
        raise ShapeError(f"dot cannot multiply the shapes {a.shape} and {b.shape}.")
    b = b.permute(inner, *(axis for axis in range(b.ndim) if axis != inner)) if b.ndim > 1 else b
    if a.ndim == b.ndim == 1 and dtypes.is_inexact((terms := a * b).dtype):
        return terms.sum()
    return matmul(a, b.reshape(b.shape[0], math.prod(b.shape[1:]))).reshape(
        a.shape[:-1] + b.shape[1:]
    )


@primitive
def outer(a: Array, b: Array) -> Array:
    """Each element of `a` times each of `b`, as a matrix."""
    return a.reshape(a.size, 1) * b.reshape(1, b.size)


@primitive
def cross(a: Array, b: Array, *, axis: int = -1) -> Array:
    """The cross product of vectors of 3 components along `axis`."""
    if any(x.shape[one_axis("cross", axis, x.shape)] != 3 for x in (a, b)):
        raise ShapeError(f"cross needs length 3 on axis {axis}, but got {a.shape} and {b.shape}.")
    u, v = unstack(a, axis), unstack(b, axis)
    common_shape("cross", [u[0].shape, v[0].shape])
    return stack([u[n - 2] * v[n - 1] - u[n - 1] * v[n - 2] for n in range(3)], axis)


@primitive(shapes="... d, d r, r d -> ... d")
def low_rank_matmul(x: Array, a: Array, b: Array) -> Array:
    """`x + x @ a @ b`, without ever forming `a @ b`."""
    return x + x @ a @ b


@primitive
@narrows
def linear(x: Array, weight: Array, bias: Array = None) -> Array:
    """`x @ weight.T + bias`, with `weight` of shape (out_features, in_features)."""
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ShapeError(
            f"linear needs a weight of shape (out, in) for an input of shape (..., in), but got "
            f"weight {weight.shape} and input {x.shape}."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ShapeError(f"linear needs a bias of shape {weight.shape[:1]}, not {bias.shape}.")
    product = matmul(x, weight.T)
    return product if bias is None else product + bias


@primitive
def embedding(ids: Array, table: Array) -> Array:
    """The rows of `table` that `ids` name."""
    if table.ndim != 2:
        raise ShapeError(f"embedding needs a table with two axes, not shape {table.shape}.")
    index = checked_index(
        "The id", integers("embedding", "ids", ids), table.shape[0], from_end=False
    )
    return wrap(rows_at(node_of(table), index, 0))
