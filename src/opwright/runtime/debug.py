"""`debug`: programs run op by op, and a NaN or infinity is followed back to where it arose."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright.compiler.graph.passes import prepared
from opwright.compiler.graph.records import collected
from opwright.errors import NonFiniteError
from opwright.ir import ops
from opwright.ir.graph import Graph, ordered
from opwright.ir.node import Node
from opwright.ir.strides import Strides
from opwright.runtime.context import current, setting
from opwright.targets.llvm.allocator import array_at
from opwright.targets.reference.evaluator import evaluate

Values = Mapping[Node, Any]


@contextmanager
def debug() -> Iterator[None]:
    """Runs op by op, and names the line of the first NaN or infinity that reaches a result.

    An infinity that was written as such, as in a mask, is no fault.
    """
    with setting("debugging", True):
        yield


class EvaluatedProgram:
    """Stands in for a compiled program, and runs as NumPy's ops."""

    def __init__(self, graph: Graph, strides: Sequence[Strides]) -> None:
        self.graph, self.strides, self.records = prepared(graph, strides)

    def run(self, addresses: Sequence[int], openmp: object = None) -> None:
        graph, count = self.graph, len(self.strides)
        given = zip(addresses, graph.inputs, self.strides, strict=False)
        inputs = [array_at(address, x.shape, x.dtype, strides) for address, x, strides in given]
        results = [
            np.array(result)
            for result in evaluate(graph, inputs, _inspect if current.debugging else None)
        ]
        with collected(self.records) as extra:
            places = zip([*addresses[count:], *extra], graph.outputs, strict=True)
            outputs = [array_at(address, y.shape, y.dtype) for address, y in places]
            targets = (*outputs, *(inputs[n] for n in graph.updates))
            for target, result in zip(targets, results, strict=True):
                target[...] = result


def _inspect(graph: Graph, values: Values) -> None:
    faults = {y: ~np.isfinite(values[y]) for y in graph.results if y.is_float}
    first = None
    for node in reversed(ordered(graph.results)):
        if node in faults and faults[node].any() and node.inputs and node.op is not ops.RESULT:
            inherited = _inherited(node, faults[node], values)
            for source, places in inherited.items():
                faults[source] = faults.get(source, False) | places
            first = _complaint(node, faults[node], inherited, values) or first
    if first:
        raise first


def _inherited(node: Node, places: NDArray[Any], values: Values) -> dict[Node, NDArray[Any]]:
    """The elements of each input that are not finite, and may have passed that on."""
    found: dict[Node, NDArray[Any]] = {}
    for n, source in enumerate(node.inputs):
        if source.is_float:
            bad = ~np.isfinite(values[source]) & (places if node.op.elementwise else True)
            if node.op is ops.WHERE:
                bad &= values[node.inputs[0]] == (n == 1)
            if bad.any():
                found[source] = found.get(source, False) | bad
    return found


def _complaint(
    node: Node, places: NDArray[Any], inherited: dict[Node, NDArray[Any]], values: Values
) -> NonFiniteError | None:
    is_nan = bool((np.isnan(values[node]) & places).any())
    with_nan = [x for x, bad in inherited.items() if (np.isnan(values[x]) & bad).any()]
    if any(x.op is ops.INPUT for x in with_nan):
        message = "An input of this line, or the gradient that came to it, already holds NaN."
    elif (is_nan and not with_nan) or not inherited:
        message = (
            f"The first {'NaN' if is_nan else 'infinity'} comes from this line or its gradient, "
            f"in '{node.op}' on the shape {node.shape}."
        )
    else:
        return None
    origin = node.origin or node.inputs[0].origin
    return NonFiniteError(
        message, origin if origin and not origin.in_library else current.forward_line
    )
