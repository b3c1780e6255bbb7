"""Keeps a saturated softmax's gradient at zero when its division comes after a product.

In `(exp(s) @ v) / total`, a weight's cotangent is `do . v - do . o`. If that weight is the whole
total, the two are one sum in two orders, and large scores would magnify the rounding that is left.
"""

import math
from collections.abc import Container

import numpy as np

from opwright.ir import build, dtypes, ops
from opwright.ir.exponentials import Term, after_sum, by_rows, terms_of, viewed
from opwright.ir.node import Node, cast, where


class Saturation:
    """It follows a backward sweep, which meets an exponential after all of its users."""

    def __init__(self, sources: Container[Node]) -> None:
        self._sources = sources
        self._totals: dict[Node, Node] = {}
        self._errors: dict[Node, Node] = {}

    def corrected(self, node: Node, cotangent: Node) -> Node:
        if node.op is ops.REDUCE and node.attr[0] is ops.ADD:
            self._totals[node.inputs[0]] = node
        for side, operand in enumerate(node.inputs if node.op is ops.MATMUL else ()):
            for term in terms_of(operand, self._sources):
                if error := _rounding_error(term, node, side, cotangent):
                    earlier = self._errors.get(term.weights)
                    self._errors[term.weights] = earlier + error if earlier else error
        error, total = self._errors.get(node), self._totals.get(node)
        if not error or not total or total.shape != error.shape:
            return cotangent
        error = build.broadcast(where(total.equals(1), error, -1), node.shape)
        return where(abs(cotangent) <= error, 0, cotangent)


def _rounding_error(term: Term, product: Node, side: int, cotangent: Node) -> Node | None:
    """For each row, a bound on that of `do . o`. None if the weights are divided already."""
    rows = [term.shift]
    for node, n in term.path:
        is_scaled = node.op in (ops.MUL, ops.DIV) and by_rows(node.inputs[1 - n], rows[-1])
        if is_scaled or not (moved := viewed(rows[-1], node)):
            return None
        rows.append(moved)
    if not after_sum(rows[-1], product, side):
        return None
    axis = product.ndim - 1 - side
    epsilon = _epsilon(dtypes.widened(product.dtype)) * math.sqrt(product.shape[axis])
    epsilon += sum(_epsilon(x.dtype) for x, _ in term.path if x.op is ops.CAST and x.attr)
    sizes = build.reduce(abs(cotangent * product), ops.ADD, [axis])
    error = build.reduce(sizes, ops.ADD, [n for n, x in enumerate(rows[-1].shape) if x == 1])
    for (node, _), before in zip(term.path[::-1], rows[-2::-1], strict=True):
        if node.op is ops.PERMUTE:
            error = build.permute(error, [node.attr.index(n) for n in range(node.ndim)])
        error = build.reshape(error, before.shape)
    return cast(error * epsilon, term.weights.dtype)


def _epsilon(dtype: dtypes.DType) -> float:
    return 2**-7 if dtype.kind == "V" else float(np.finfo(dtype).eps)  # NumPy lacks bfloat16.
