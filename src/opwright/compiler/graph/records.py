"""Turns what a graph records into extra outputs, so that it fuses like any other work."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opwright.ir import build, ops
from opwright.ir.dtypes import DType
from opwright.ir.graph import Graph
from opwright.ir.loops import all_nodes, with_body
from opwright.ir.node import Node, Shape


class Record(NamedTuple):
    sink: Callable[..., None]
    """After a run it gets one list, with the arrays of each record that names it."""
    forms: list[tuple[Shape, DType]]


def as_outputs(graph: Graph) -> tuple[Graph, list[Record]]:
    """The values follow the graph's own outputs. Those from a loop are stacked.

    The effects that remain are checks. A loop's body keeps none: it returns a value from each.
    """
    if not graph.effects and not any(node.op is ops.RECORD for node in all_nodes(graph)):
        return graph, []
    checks: list[Node] = []
    found: list[tuple[Callable[..., None], tuple[Node, ...]]] = []

    def take(node: Node, copy: Node) -> Node:
        if node.op is ops.RECORD:
            found.append((node.attr, copy.inputs[1:]))
            return copy.inputs[0]
        if node.op is not ops.LOOP:
            return copy
        body, inside = as_outputs(node.attr.body)
        witnesses = [build.reduce(x, ops.MAX, range(x.ndim)) for x in body.effects]
        body = Graph(body.inputs, (*body.outputs, *witnesses))
        bundle = with_body(node, lambda _: body, copy.inputs)
        extra = iter(bundle.results[len(node.attr.body.outputs) :])
        found.extend((sink, tuple(next(extra) for _ in forms)) for sink, forms in inside)
        checks.extend(extra)
        return bundle

    rebuilt = graph.rebuilt(take)
    pairs = zip(graph.effects, rebuilt.effects, strict=True)
    checks += [new for old, new in pairs if old.op is ops.CHECK_INDEX]
    outputs = (*rebuilt.outputs, *(value for _, values in found for value in values))
    records = [Record(sink, [(x.shape, x.dtype) for x in values]) for sink, values in found]
    return Graph(graph.inputs, outputs, rebuilt.updates, tuple(checks)), records


def deliver(records: Sequence[Record], arrays: Sequence[NDArray[Any]]) -> None:
    """Hands the extra outputs of a run to their sinks."""
    remaining, by_sink = iter(arrays), defaultdict(list)
    for sink, forms in records:
        by_sink[sink].append([next(remaining) for _ in forms])
    for sink, recorded in by_sink.items():
        sink(recorded)


@contextmanager
def collected(records: Sequence[Record]) -> Iterator[list[int]]:
    """Gives the addresses of the extra outputs, and delivers those after the run."""
    arrays = [np.empty(*form) for _, forms in records for form in forms]
    yield [array.ctypes.data for array in arrays]
    deliver(records, arrays)
