"""The shardings of an operation's results, which JAX needs in advance on a mesh with explicit axes.

Each mesh axis follows its array axis through the graph. A choice here moves data, and never
changes a value.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import mul
from typing import Any, TypeAlias

from opwright.ir import ops
from opwright.ir.convolution import Role
from opwright.ir.graph import Graph, ordered
from opwright.ir.loops import Loop
from opwright.ir.node import Node, Shape

Spec: TypeAlias = tuple[Any, ...]
"""For each axis of an array: a mesh axis, a tuple of them, or None."""


def result_specs(graph: Graph, given: Sequence[Spec], mesh: Mapping[Any, int]) -> list[Spec]:
    specs: dict[Node, Any] = dict(zip(graph.inputs, given, strict=True))
    for node in ordered(graph.outputs):
        inputs = [specs[x] for x in node.inputs]
        if node.op is ops.LOOP:
            specs[node] = _of_loop(node.attr, inputs, mesh)
        elif node.op is ops.CUSTOM:
            specs[node] = inputs
        elif node not in specs:
            specs[node] = _merged(node.shape, _candidates(node, inputs), mesh)
    return [specs[y] for y in graph.outputs]


def _candidates(node: Node, inputs: list[Any]) -> list[Spec]:
    match node.op:
        case ops.RESULT:
            return [inputs[0][node.attr]]
        case ops.RECORD:
            return inputs[:1]
        case ops.PERMUTE:
            return [tuple(inputs[0][n] for n in node.attr)]
        case ops.RESHAPE:
            # Of the axes with equally many elements before them, only the last is longer than 1.
            by_start = dict(zip(_starts(node.inputs[0].shape), inputs[0], strict=True))
            return [tuple(map(by_start.get, _starts(node.shape)))]
        case ops.MATMUL:
            a, b = inputs
            return [(*a[:-1], None), (*b[:-2], None, b[-1])]
        case ops.CONVOLVE:
            roles = zip(node.attr.takes, inputs, strict=True)
            batches = [spec[:1] for role, spec in roles if role != Role.FILTER]
            return [] if node.attr.gives == Role.FILTER else batches
        case ops.GROUPED_MATMUL:
            return []
        case ops.GATHER:
            return [inputs[1], _without(inputs[0], node.attr)]
        case ops.SCATTER_ADD | ops.SCATTER_MAX:
            return [inputs[0], _without(inputs[2], node.attr)]
    return inputs


def _starts(shape: Shape) -> list[int]:
    return list(accumulate(shape, mul, initial=1))[:-1]


def _without(spec: Spec, axis: int) -> Spec:
    return (*spec[:axis], None, *spec[axis + 1 :])


def _merged(shape: Shape, candidates: list[Spec], mesh: Mapping[Any, int]) -> Spec:
    """Earlier candidates win. A mesh axis is used once, on a length that it divides."""
    merged: list[Any] = [None] * len(shape)
    used: set[Any] = set()
    for spec in candidates:
        for axis, entry in enumerate(spec):
            if entry is not None and merged[axis] is None and shape[axis] > 1:
                names = entry if isinstance(entry, tuple) else (entry,)
                if used.isdisjoint(names) and shape[axis] % math.prod(mesh[x] for x in names) == 0:
                    merged[axis] = entry
                    used.update(names)
    return tuple(merged)


def _of_loop(loop: Loop, operands: list[Spec], mesh: Mapping[Any, int]) -> list[Spec]:
    given = [x[1:] if loop.is_sliced(n) else x for n, x in enumerate(operands)]
    # A carried value may start whole and be sharded from the second iteration on.
    given[: loop.carried] = result_specs(loop.body, given, mesh)[: loop.carried]
    results = result_specs(loop.body, given, mesh)
    steps = [x[0] for n, x in enumerate(operands) if loop.is_sliced(n)]
    for n, y in enumerate(loop.body.outputs[loop.carried :], loop.carried):
        candidates = [(None, *results[n]), *((x,) for x in steps)]
        results[n] = _merged((loop.iterations, *y.shape), candidates, mesh)
    return results
