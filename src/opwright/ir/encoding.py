"""A graph as plain data, for a file. `decoding.py` reads it, and files.md states the format."""

from collections.abc import Mapping
from typing import Any

from opwright.errors import Error, TraceError
from opwright.ir import ops, polynomials
from opwright.ir.build import Frozen
from opwright.ir.graph import Graph, ordered
from opwright.ir.loops import Loop
from opwright.ir.node import Bundle, Node, placeholder
from opwright.ir.polynomials import Polynomial
from opwright.ir.sizes import is_symbolic

DEEPEST_GRADIENT = 3
"""A custom gradient may call its own op, so its nesting has no end of its own."""


class UnexportableError(TraceError):
    """The function depends on something of this process."""


class Encoder:
    def __init__(self, arrays: dict[Frozen, int], symbols: Mapping[int, Polynomial]) -> None:
        """`arrays` are numbered as they are met. `symbols` gives the file's one for each."""
        self._arrays, self._symbols = arrays, symbols

    def graph(self, graph: Graph, depth: int = 0) -> dict[str, Any]:
        nodes = list(dict.fromkeys([*graph.inputs, *ordered(graph.results)]))
        places = {node: n for n, node in enumerate(nodes)}
        return {
            "nodes": [
                [
                    node.op.name,
                    [places[x] for x in node.inputs],
                    node.dtype.name,
                    self.value(node.shape),
                    self._attr(node, depth),
                ]
                for node in nodes
            ],
            "outputs": [places[x] for x in graph.outputs],
            "effects": [places[x] for x in graph.effects],
        }

    def terms(self, terms: Polynomial) -> Polynomial:
        return polynomials.substituted(terms, self._symbols)

    def value(self, value: Any) -> Any:
        if is_symbolic(value):
            return {"size": self.terms(value.terms)}
        if isinstance(value, tuple):
            return list(map(self.value, value))
        if isinstance(value, complex):
            return {"complex": [value.real, value.imag]}
        if isinstance(value, ops.Op):
            return value.name
        return value.item() if hasattr(value, "dtype") else value

    def _attr(self, node: Node, depth: int) -> Any:
        attr = node.attr
        if node.op in (ops.LIVE, ops.RECORD):
            raise UnexportableError("A telemetry probe or a live value cannot be exported.")
        if node.op is ops.ARRAY:
            return self._arrays.setdefault(attr, len(self._arrays))
        if node.op is ops.CHECK_INDEX:
            error = next(x for x in attr.error.__mro__ if x.__module__ == Error.__module__)
            return self.value((attr.low, attr.size, attr.what, error.__name__, attr.is_index))
        if node.op is ops.LOOP:
            assert type(attr) is Loop
            settings = self.value((attr.carried, attr.sliced, attr.counts, attr.reverse))
            return [self.graph(attr.body, depth), *settings]
        return self._gradient(node, depth + 1) if node.op is ops.CUSTOM else self.value(attr)

    def _gradient(self, node: Node, depth: int) -> list[Any]:
        """The number of results, and then the rule or the reason why there is none."""
        assert isinstance(node, Bundle)
        count = len(node.results)
        if depth > DEEPEST_GRADIENT:
            return [count, f"A file holds a custom gradient up to order {DEEPEST_GRADIENT}."]
        groups = (node.results, node.results, node.inputs[count:])
        given = [[placeholder(x.shape, x.dtype) for x in xs] for xs in groups]
        try:
            found = node.attr(*given)
        except Error as error:  # It matters only if a gradient is ever taken.
            return [count, error.message]
        rule = Graph(tuple(x for xs in given for x in xs), tuple(x for x in found if x))
        return [count, self.graph(rule, depth), [n for n, x in enumerate(found) if x]]
