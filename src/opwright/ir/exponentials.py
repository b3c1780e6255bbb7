"""Sums of `exp(x - max(x))` times something: softmax and its relatives, however they are spelled.

Such a sum is linear in its exponentials. So a factor that is the same for a whole row can be
applied after the sum, and the sum can follow a maximum that is still growing.
"""

import math
from collections.abc import Container
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from opwright.ir import build, dtypes, ops
from opwright.ir.graph import set_origin
from opwright.ir.node import Node, apply, cast, const, where
from opwright.ir.pieces import piece_alone
from opwright.ir.sizes import is_symbolic, outgrows
from opwright.ir.strides import reshape_groups

SMALLEST_HOISTED = 1 << 13
"""Of the weights. Below this a formula rounds as it was written, at no cost worth naming."""
_LONGEST_PATH = 12
_MOST_TERMS = 2

Path = tuple[tuple[Node, int], ...]
"""The ops that follow a value, each with the number of the input by which it comes in."""


class Term(NamedTuple):
    """`exp(scores - shift)`, and what is then done to it."""

    weights: Node
    scores: Node
    shift: Node
    """Before it is broadcast."""
    peak: Node
    """The reduction of `scores` that `shift` comes from."""
    path: Path = ()


def terms_of(x: Node, opaque: Container[Node] = (), depth: int = _LONGEST_PATH) -> list[Term]:
    """Those whose sum `x` is, or none. A `where` ends the search, since it may be hiding a NaN."""
    if x in opaque or not depth:
        return []

    def through(n: int) -> list[Term]:
        found = terms_of(x.inputs[n], opaque, depth - 1)
        return [term._replace(path=(*term.path, (x, n))) for term in found]

    match x.op:
        case ops.EXP:
            return _shifted_exponential(x)
        case ops.MUL:
            return through(0) or through(1)
        case ops.ADD | ops.SUB if (left := through(0)) and (right := through(1)):
            return left + right if len(left + right) <= _MOST_TERMS else []
        case ops.CAST if x.is_float and not (x.attr and x.dtype == dtypes.float16):
            return through(0)  # In float16, the gradient of an undivided weight could vanish.
        case ops.SLICE if piece := piece_alone(x, opaque):
            return terms_of(piece, opaque, depth - 1)
        case ops.DIV | ops.NEG | ops.ALIAS | ops.RESHAPE | ops.PERMUTE | ops.BROADCAST:
            return through(0)
    return []


def _shifted_exponential(x: Node) -> list[Term]:
    (difference,) = x.inputs
    if difference.op is not ops.SUB or difference.inputs[1].op is not ops.BROADCAST:
        return []
    scores, (shift,) = difference.inputs[0], difference.inputs[1].inputs
    peak = _peak_behind(shift, _unmarked(scores))
    return [Term(x, scores, shift, peak)] if peak and peak.shape == shift.shape else []


def _unmarked(x: Node) -> Node:
    while x.op in ops.GRADIENT_MARKERS:
        x = x.inputs[0]
    return x


def _peak_behind(shift: Node, scores: Node, depth: int = _LONGEST_PATH) -> Node | None:
    """The maximum of `scores`, if `shift` is no less wherever that is finite."""
    x = _unmarked(shift)
    if x.op is ops.REDUCE:
        return x if x.attr[0] is ops.MAX and _unmarked(x.inputs[0]) is scores else None
    if x.op is ops.RESHAPE or x.op is ops.MAX:
        sources = x.inputs
    elif x.op is ops.MIN and x.is_float and x.inputs[1].is_const(largest(x)):
        sources = x.inputs[:1]
    elif x.op is ops.WHERE and _tests_finite(*x.inputs[:2]):
        sources = x.inputs[1:2]
    else:
        return None
    found = (_peak_behind(source, scores, depth - 1) for source in sources if depth)
    return next(filter(None, found), None)


def _tests_finite(condition: Node, x: Node) -> bool:
    if condition.op is not ops.LT or build.constant_behind(condition.inputs[1]) != math.inf:
        return False
    return condition.inputs[0].op is ops.ABS and condition.inputs[0].inputs[0] is x


def largest(x: Node) -> float:
    return float(np.finfo(dtypes.widened(x.dtype)).max)


def viewed(small: Node, view: Node) -> Node | None:
    """What to broadcast for `view` of `small`'s broadcast. None if that mixes two kinds of axis."""
    if view.op is ops.PERMUTE:
        return build.permute(small, view.attr)
    if view.op is not ops.RESHAPE:
        return small
    shape = [1] * view.ndim
    for olds, news in reshape_groups(view.inputs[0].shape, view.shape):
        stretched = {small.shape[axis] == 1 for axis in olds}
        if len(stretched) > 1:
            return None
        for axis in news if False in stretched else ():
            shape[axis] = view.shape[axis]
    return build.reshape(small, tuple(shape))


def with_input(node: Node, n: int, x: Node) -> Node:
    return node.with_inputs([*node.inputs[:n], x, *node.inputs[n + 1 :]])


def after_sum(factor: Node, total: Node, side: int) -> Node | None:
    """`factor` for the result of a matmul or a reduction, unless it varies among what is added."""
    axes = total.attr[1] if total.op is ops.REDUCE else [total.ndim - 1 - side]
    is_even = all(factor.shape[axis] == 1 for axis in axes)
    return build.broadcast(cast(factor, total.dtype), total.shape) if is_even else None


def hoisted(product: Node, opaque: Container[Node] = ()) -> Node | None:
    """`softmax(s) @ v` as `exp(s - max) @ v / total`, and the like.

    The product then need not wait for the total, and its derivative has no sum over the scores.
    """
    if product.op is not ops.MATMUL:
        return None
    for side, weights in enumerate(product.inputs):
        others = product.size, product.inputs[1 - side].size, SMALLEST_HOISTED
        is_wide = all(outgrows(weights.size, x) for x in others)
        if is_wide and (terms := terms_of(weights, opaque)):
            values, room = _with_room(product.inputs[1 - side], product.inputs[0].shape[-1], opaque)
            scaled = with_input(product, 1 - side, values)
            found = [_hoisted_term(term, scaled, side, room) for term in terms]
            if all(found):
                set_origin(total := reduce(add, filter(None, found)), product.origin)
                return total
    return None


def _with_room(values: Node, count: int, opaque: Container[Node]) -> tuple[Node, Node]:
    """Undivided weights add up to as much as `count`, so huge values are first made smaller.

    Also gives the power of two that undoes it, for each matrix. Ordinary values are left alone, as
    tiny ones would lose digits.
    """
    last = (values.ndim - 2, values.ndim - 1)
    if values.dtype == dtypes.float16:
        return values, const(1, values.dtype, (1,) * values.ndim)
    if values.op is ops.BROADCAST and values not in opaque:
        smaller, room = _with_room(values.inputs[0], count, opaque)
        return values.with_inputs([smaller]), room
    peak = build.reduce(abs(apply(ops.STOP_GRADIENT, values)), ops.MAX, last)
    room = where(peak <= math.sqrt(largest(values)), peak.like(1), 1 << _bits_of(count))
    return values * build.broadcast(1 / room, values.shape), room


def makes_room(factor: Node) -> bool:
    """Whether it is one of the factors that `hoisted` puts around a product."""
    pending = [factor]
    for x in pending:
        is_room = x.op is ops.WHERE and x.inputs[1].is_const(1) and x.inputs[2].op is ops.CONST
        if is_room and x.inputs[0].op is ops.LE and x.inputs[0].inputs[1].op is ops.CONST:
            return bool(x.inputs[0].inputs[1].attr > math.sqrt(largest(x)) / 2)
        pending += x.inputs if x.op in (ops.MUL, ops.DIV, *ops.VIEWS) else ()
    return False


def _bits_of(count: int) -> int:
    """No symbolic length is beyond 40 bits, since it counts elements in memory."""
    return 40 if is_symbolic(count) else (count - 1).bit_length()


def _hoisted_term(term: Term, product: Node, side: int, room: Node) -> Node | None:
    weights, model = term.weights, term.shift.like(1)
    factors: list[tuple[ops.Op, Node]] = []
    for node, n in term.path:
        if node.op in (ops.ADD, ops.SUB, ops.NEG):
            is_negated = node.op is ops.NEG or (node.op is ops.SUB and n)
            factors.append((ops.MUL, model.like(-1 if is_negated else 1)))
        elif node.op in (ops.MUL, ops.DIV) and (row := by_rows(node.inputs[1 - n], model)):
            # The gradient of a reciprocal would be larger by the total, and could overflow.
            is_reciprocal = node.op is ops.MUL and row.op is ops.DIV and row.inputs[0].is_const(1)
            factors.append((ops.DIV, row.inputs[1]) if is_reciprocal else (node.op, row))
        elif moved := viewed(model, node):
            weights, model = with_input(node, n, weights), cast(moved, node.dtype)
            factors = [(op, cast(viewed(x, node) or x, node.dtype)) for op, x in factors]
        else:
            return None
    if not factors or not after_sum(model, product, side):
        return None
    scale = build.broadcast(room, shape := tuple(map(max, room.shape, model.shape)))
    for op, factor in factors:
        scale = apply(op, scale, build.broadcast(factor, shape))
    return with_input(product, side, weights) * build.broadcast(scale, product.shape)


def by_rows(x: Node, model: Node) -> Node | None:
    """`x` in the shape of `model`, if it is a broadcast of that."""
    if x.op is ops.CONST:
        return model.like(x.attr)
    if x.op is not ops.BROADCAST:
        return None
    (small,) = x.inputs
    fits = all(n in (1, m) for n, m in zip(small.shape, model.shape, strict=True))
    return build.broadcast(small, model.shape) if fits else None
