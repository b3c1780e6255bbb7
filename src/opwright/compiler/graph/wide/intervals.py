"""Interval arithmetic, as a graph: the least and the greatest element that each tile can have.

Rounding is monotonic, so the bounds hold for the rounded values when they are rounded alike.
"""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import and_
from typing import NamedTuple

import numpy as np

from opwright.ir import build, dtypes, ops
from opwright.ir.dtypes import DType
from opwright.ir.graph import ordered
from opwright.ir.node import Node, Shape, apply, cast, const, rounded, where


class Interval(NamedTuple):
    """Each has an element for each tile. A boolean counts as the integer 0 or 1."""

    low: Node
    high: Node
    holds: Node
    """Where this is false, the tile may have any value, and NaN too."""

    @property
    def magnitude(self) -> Node:
        return _greatest(abs(self.low), abs(self.high))

    def only(self, value: float) -> Node:
        return self.holds & self.low.equals(value) & self.high.equals(value)

    def where(self, condition: Node) -> "Interval":
        return self._replace(holds=self.holds & condition)


def _held_as(dtype: DType) -> DType:
    return dtypes.int32 if dtype.kind == "b" else dtypes.widened(dtype)


def _least(*values: Node) -> Node:
    return reduce(lambda a, b: apply(ops.MIN, a, b), dict.fromkeys(values))


def _greatest(*values: Node) -> Node:
    return reduce(lambda a, b: apply(ops.MAX, a, b), dict.fromkeys(values))


def _is_number(x: Node) -> Node:
    return x.equals(x)


def spread(x: Node, grid: Shape) -> Node:
    """With one axis for all tiles. The grid's own are short, and would be taken apart."""
    return build.reshape(build.broadcast(x, grid), (math.prod(grid),))


def of_tiles(tiles: Node, grid: Shape) -> Interval:
    """Of an array whose leading axes are `grid`, or broadcast to it."""
    x, inner = cast(tiles, _held_as(tiles.dtype)), range(len(grid), tiles.ndim)
    low, high = (
        spread(build.reshape(build.reduce(x, op, inner), x.shape[: len(grid)]), grid)
        for op in (ops.MIN, ops.MAX)
    )
    return Interval(low, high, _is_number(high))


def bounded(roots: Sequence[Node], given: Mapping[Node, Interval], grid: Shape) -> list[Interval]:
    """Of values in the body of a loop over `grid`. `given` has at least its inputs."""
    found = dict(given)
    for node in ordered(roots, stop=given):
        if node not in found:
            found[node] = _derived(node, [found[x] for x in node.inputs], (math.prod(grid),))
    return [found[x] for x in roots]


def _constant(low: float, high: float, dtype: DType, grid: Shape, holds: bool = True) -> Interval:
    first = const(low, _held_as(dtype), grid)
    last = first if low == high else first.like(high)
    return Interval(first, last, const(holds, dtypes.boolean, grid))


def _derived(node: Node, inputs: list[Interval], grid: Shape) -> Interval:
    kinds = {dtypes.kind(x.dtype) for x in (node, *node.inputs)}
    if node.op is ops.CONST:
        return _constant(node.attr, node.attr, node.dtype, grid, node.attr == node.attr)
    if node.op in ops.VIEWS or node.op is ops.GATHER:
        return inputs[0]
    if node.op is ops.WHERE:
        return _chosen(inputs[0], *(_in_branch(node, n, inputs[n]) for n in (1, 2)))
    if "u" not in kinds and "c" not in kinds and (found := _computed(node, inputs)):
        return found
    return unknown(node, grid)


def unknown(node: Node, grid: Shape) -> Interval:
    if node.is_inexact:
        return _constant(0, 0, dtypes.real_of(node.dtype), grid, False)
    least, most = (build.identity(op, node.dtype) for op in (ops.MAX, ops.MIN))
    return _constant(least, most, node.dtype, grid)


def _computed(node: Node, inputs: list[Interval]) -> Interval | None:
    a, *others = inputs
    is_boolean = node.inputs[0].dtype.kind == "b"
    if node.op in ops.COMPARISONS or (is_boolean and node.op is ops.XOR):
        return _compared(node.op, a, *others)
    if node.op in (ops.MIN, ops.MAX) or (is_boolean and node.op in (ops.AND, ops.OR)):
        pick, (b,) = _least if node.op in (ops.MIN, ops.AND) else _greatest, others
        return Interval(pick(a.low, b.low), pick(a.high, b.high), a.holds & b.holds)
    if node.op is ops.CAST:
        return _converted(node, a)
    if node.op is ops.REDUCE and node.attr[0] is not ops.ADD:
        return a
    if is_boolean:
        return None
    if node.is_float:
        return _of_floats(node, inputs)
    # Small enough integers cannot wrap around.
    most = np.iinfo(node.dtype).max
    limit = math.isqrt(most) if node.op is ops.MUL else most // 2
    found = _arithmetic(node.op, inputs)
    return found and found.where(
        reduce(and_, ((x.low > -limit) & (x.high < limit) for x in inputs))
    )


def _of_floats(node: Node, inputs: list[Interval]) -> Interval | None:
    a = inputs[0]
    match node.op:
        case ops.EXP | ops.EXP2:  # They are monotonic only to within a rounding error.
            return Interval(apply(node.op, a.low) / 2, apply(node.op, a.high) * 2, a.holds)
        case ops.TANH | ops.ERF:
            return Interval(a.low.like(-1), a.low.like(1), a.holds)
        case ops.MATMUL:
            size = a.magnitude * inputs[1].magnitude
            return _sum(size, node.inputs[0].shape[-1], a.holds & inputs[1].holds)
        case ops.REDUCE:
            return _sum(a.magnitude, node.inputs[0].size, a.holds)
        case ops.SCATTER_ADD:
            size, holds = a.magnitude + inputs[2].magnitude, a.holds & inputs[2].holds
            return _sum(size, node.inputs[2].size, holds)
        case ops.MUL0 | ops.FMA0:
            plain = _arithmetic(ops.MUL if node.op is ops.MUL0 else ops.FMA, inputs)
            is_zero, zero = a.only(0) | inputs[1].only(0), a.low.like(0)
            rest = inputs[2] if node.op is ops.FMA0 else Interval(zero, zero, is_zero)
            return plain and Interval(
                *(where(is_zero, x, y) for x, y in zip(rest, plain, strict=True))
            )
    return _arithmetic(node.op, inputs)


def _sum(term: Node, count: int, holds: Node) -> Interval:
    most = term * (2.0 * count)
    return Interval(-most, most, holds & (most < math.inf))


def _arithmetic(op: ops.Op, inputs: list[Interval]) -> Interval | None:
    a, b, holds = (
        inputs[0],
        inputs[min(1, len(inputs) - 1)],
        reduce(and_, (x.holds for x in inputs)),
    )
    match op:
        case ops.NEG:
            return Interval(-a.high, -a.low, holds)
        case ops.ABS:
            return Interval(_greatest(a.low, -a.high, a.low.like(0)), a.magnitude, holds)
        case ops.SUB:
            return _arithmetic(ops.ADD, [a, Interval(-b.high, -b.low, b.holds)])
        case ops.ADD:
            holds &= _is_number(a.low + b.high) & _is_number(a.high + b.low)
            low, high = a.low + b.low, a.high + b.high
        case ops.MUL | ops.FMA | ops.DIV:
            corners = [(x, y) for x in dict.fromkeys(a[:2]) for y in dict.fromkeys(b[:2])]
            ends = [[], []] if op is not ops.FMA else [[x] for x in inputs[2][:2]]
            low, high = (
                pick(*(apply(op, *corner, *end) for corner in corners))
                for pick, end in zip((_least, _greatest), ends, strict=True)
            )
            if op is ops.DIV:
                holds &= (b.low > 0) | (b.high < 0)
            elif (
                a.low.is_float
            ):  # Inside the intervals, 0 may meet infinity, or one infinity another.
                holds &= a.magnitude * b.magnitude < math.inf
        case ops.REM if not a.low.is_float:
            most = b.magnitude
            low, high = where(a.low < 0, -most, 0), where(a.high > 0, most, 0)
        case _:
            return None
    return Interval(low, high, holds & (low <= high))


def _compared(op: ops.Op, a: Interval, b: Interval) -> Interval:
    if op in (ops.LT, ops.LE):
        always, never = apply(op, a.high, b.low), apply(op, a.low, b.high) ^ True
    else:
        always, never = (a.high <= b.low) & (b.high <= a.low), (a.high < b.low) | (b.high < a.low)
        always, never = (always, never) if op is ops.EQ else (never, always)
    holds = a.holds & b.holds
    low, high = (cast(x, dtypes.int32) for x in (holds & always, (holds & never) ^ True))
    return Interval(low, high, holds.like(True))


def _in_branch(choice: Node, n: int, found: Interval) -> Interval:
    """A branch that is x or -x has the sign that a comparison of x with 0 gives it."""
    condition, branch = choice.inputs[0], choice.inputs[n]
    if condition.op not in (ops.LT, ops.LE) or not branch.is_float:
        return found
    x = branch.inputs[0] if branch.op is ops.NEG else branch
    for side in (0, 1):
        if condition.inputs[side] is x and condition.inputs[1 - side].is_const(0):
            is_positive = (side == 1) ^ (n == 2) ^ (branch is not x)
            low, high = (apply(ops.MAX if is_positive else ops.MIN, y, 0) for y in found[:2])
            return Interval(low, high, found.holds)
    return found


def _chosen(condition: Interval, a: Interval, b: Interval) -> Interval:
    either = _least(a.low, b.low), _greatest(a.high, b.high), a.holds & b.holds
    always, never = condition.only(1), condition.only(0)
    return Interval(
        *(where(always, x, where(never, y, z)) for x, y, z in zip(a, b, either, strict=True))
    )


def _converted(node: Node, a: Interval) -> Interval | None:
    source, dtype = node.inputs[0].dtype, node.dtype
    if dtype.kind == "b":
        return _compared(ops.NE, a, Interval(a.low.like(0), a.low.like(0), a.holds))
    if not node.is_float and (dtypes.is_inexact(source) or dtype.itemsize < source.itemsize):
        return None
    if dtype in dtypes.HALF_FLOATS:
        low, high = (cast(rounded(cast(x, dtypes.float32), dtype), dtypes.float32) for x in a[:2])
    else:
        low, high = (cast(x, dtype) for x in a[:2])
    return Interval(low, high, a.holds)
