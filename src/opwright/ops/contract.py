"""Matrix products and table look-ups."""

import math

from opwright.errors import ShapeError
from opwright.frontend.primitive import primitive
from opwright.frontend.tensor import Array
from opwright.frontend.trace import node_of, wrap
from opwright.ir import build, ops
from opwright.ir.node import Node
from opwright.ops.checks import checked_index, common_shape, integers, method, promoted
from opwright.ops.indexing import rows_at


@method
@primitive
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
    return wrap(build.reshape(build.matmul(a, b) if a.is_float else _exact_matmul(a, b), shape))


def _exact_matmul(a: Node, b: Node) -> Node:
    shape = (*a.shape, b.shape[-1])
    left = build.broadcast(build.reshape(a, (*a.shape, 1)), shape)
    right = build.broadcast(build.reshape(b, (*b.shape[:-2], 1, *b.shape[-2:])), shape)
    return build.reduce(left * right, ops.ADD, [len(shape) - 2])


@primitive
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
    index = checked_index("The id", integers("embedding", "ids", ids), len(table), from_end=False)
    return wrap(rows_at(node_of(table), index, 0))
