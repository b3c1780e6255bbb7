"""Contractions with a small constant that is mostly zeros, such as a Cayley table.

They are written out term by term, so that they cost only the non-zero entries.
"""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright.frontend.tracing.trace import active
from opwright.ir import build, ops
from opwright.ir.node import Node
from opwright.ir.sizes import magnitude
from opwright.ops.complex import times
from opwright.targets.reference.evaluator import evaluate_node

_LONGEST_AXIS = 64
MOST_TERMS = 1024
_MOST_FACTORS = 8
_UNCHANGING = (ops.RESHAPE, ops.PERMUTE, ops.SLICE, ops.CAST, ops.STOP_GRADIENT)


def sparse_table(node: Node) -> NDArray[Any] | None:
    """The values of a constant that has few enough non-zeros for this to pay."""
    steps = []
    while node.op in _UNCHANGING:
        steps.append(node)
        node = node.inputs[0]
    shape = steps[0].shape if steps else node.shape
    if not 1 < max(map(magnitude, shape), default=0) <= _LONGEST_AXIS:
        return None

    def seen(array: NDArray[Any]) -> NDArray[Any]:
        return functools.reduce(lambda x, step: evaluate_node(step, x), steps[::-1], array)

    if node.op is ops.INPUT:
        array = active().table_behind(node, lambda array: _is_sparse(seen(array)))
        return None if array is None else seen(array)
    return values if node.op is ops.ARRAY and _is_sparse(values := seen(node.attr.array)) else None


def _is_sparse(values: NDArray[Any]) -> bool:
    # An n x n x n multiplication table has n * n terms. A triangular mask has far more.
    most = min(MOST_TERMS, values.size / 2, 2 * values.size ** (2 / 3))
    return bool(0 < np.count_nonzero(values) <= most)


def over_nonzeros(
    table: NDArray[Any], kept: Sequence[int], term: Callable[[tuple[int, ...]], Node]
) -> Node:
    """The sums of `table[index] * term(index)`, with the table's `kept` axes in front."""
    sums: dict[tuple[int, ...], list[Node]] = defaultdict(list)
    for index in map(tuple, np.argwhere(table).tolist()):
        value = term(index)
        sums[tuple(index[axis] for axis in kept)].append(
            times(value, value.like(table[index].item()))
        )
    zero, lengths = term((0,) * table.ndim).like(0), tuple(table.shape[axis] for axis in kept)
    totals = [functools.reduce(operator.add, sums[at] or [zero]) for at in np.ndindex(lengths)]
    stacked = build.concat([build.reshape(x, (1, *x.shape)) for x in totals], 0)
    return build.reshape(stacked, lengths + zero.shape)


def sum_of_sparse_product(x: Node, axes: Sequence[int]) -> Node | None:
    """`x` summed over `axes`, which stay, if one of its factors is a sparse table."""
    factors = _factors(x, _MOST_FACTORS) if x.op is ops.MUL and x.size else []
    for n, factor in enumerate(factors):
        spanned = [axis for axis, length in enumerate(factor.shape) if length > 1]
        kept = [axis for axis in spanned if axis not in axes]
        length = magnitude(math.prod(x.shape[m] for m in kept))
        fits = len(kept) < len(spanned) and length <= _LONGEST_AXIS
        if fits and (table := sparse_table(factor)) is not None:
            return _expanded(x.shape, axes, table, kept, factors[:n] + factors[n + 1 :])
    return None


def _expanded(
    shape: tuple[int, ...],
    axes: Sequence[int],
    table: NDArray[Any],
    kept: list[int],
    others: list[Node],
) -> Node:
    rest = tuple(1 if spans > 1 else n for spans, n in zip(table.shape, shape, strict=True))

    def picked(factor: Node, index: tuple[int, ...]) -> Node:
        for axis, position in enumerate(index):
            if table.shape[axis] > 1 and factor.shape[axis] > 1:
                factor = build.slice_axis(factor, axis, position, 1)
        return build.broadcast(factor, rest)

    total = over_nonzeros(
        table, kept, lambda at: functools.reduce(times, (picked(x, at) for x in others))
    )
    free = [axis for axis in range(len(shape)) if axis not in kept]
    total = build.reshape(total, (*total.shape[: len(kept)], *(rest[axis] for axis in free)))
    total = build.permute(total, [[*kept, *free].index(axis) for axis in range(len(shape))])
    return build.reduce(total, ops.ADD, axes)


def _factors(x: Node, budget: int) -> list[Node]:
    """Values with as many axes as `x`, whose product broadcasts to it."""
    if budget and x.op is ops.MUL:
        return [factor for source in x.inputs for factor in _factors(source, budget - 1)]
    if x.op is ops.BROADCAST:
        return _factors(x.inputs[0], budget)
    if x.op is ops.RESHAPE and x.inputs[0].op is ops.MUL:
        (source,) = x.inputs
        old, new = ([n for n, length in enumerate(y.shape) if length != 1] for y in (source, x))
        if [source.shape[n] for n in old] == [x.shape[n] for n in new]:
            moved = dict(zip(new, old, strict=True))
            return [
                build.reshape(
                    y, tuple(y.shape[moved[n]] if n in moved else 1 for n in range(x.ndim))
                )
                for y in _factors(source, budget)
            ]
    return [x]
