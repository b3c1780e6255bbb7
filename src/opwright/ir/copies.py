"""Copies of a graph or a plan with other values for its symbolic sizes.

It is pickled once, with a hole for each size. Filling the holes then runs at the speed of C.
"""

import io
import pickle
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from opwright.errors import Origin
from opwright.ir import dtypes, ops, polynomials
from opwright.ir.assumptions import Assumptions, Values
from opwright.ir.graph import Graph, ordered
from opwright.ir.node import Bundle, Node
from opwright.ir.polynomials import Polynomial
from opwright.ir.sizes import Size, is_symbolic, sized

_Value = TypeVar("_Value")
_PLAIN = (int, float, complex, bool, str, type(None), tuple, list, dict, set, frozenset)


class Shared:
    """A dataclass that holds no size, so that all copies can have the same one."""


class Stencil(Generic[_Value]):
    """Containers, nodes and dataclasses are copied. Any other object is shared.

    One of those that holds sizes has the method `with_sizes(change)`.
    """

    def __init__(self, value: _Value) -> None:
        writer = _Writer(file := io.BytesIO())
        writer.dump(value)
        self._data, self._holes = file.getvalue(), writer.holes
        self._sizes = [(n, x.terms) for n, x in enumerate(self._holes) if is_symbolic(x)]
        self._owners = [n for n, x in enumerate(self._holes) if hasattr(type(x), "with_sizes")]

    def at(self, values: Values) -> _Value:
        return self.changed(partial(_evaluated, values))

    def solved(self, assumptions: Assumptions) -> _Value:
        return self.changed(partial(_substituted, dict(assumptions.solved)))

    def changed(self, change: Callable[[Polynomial], Any]) -> _Value:
        filling = list(self._holes)
        for n, terms in self._sizes:
            filling[n] = change(terms)
        for n in self._owners:
            filling[n] = filling[n].with_sizes(change)
        reader = Reader(io.BytesIO(self._data))
        reader.persistent_load = filling.__getitem__  # type: ignore[method-assign]
        value: _Value = reader.load()
        return value


def _evaluated(values: Values, terms: Polynomial) -> Any:
    return polynomials.evaluated(terms, values)


def _substituted(known: dict[int, Polynomial], terms: Polynomial) -> Any:
    return sized(polynomials.substituted(terms, known))


class Reader(pickle.Unpickler):
    """Unlike its base, it takes attributes."""


class GraphPickler(pickle.Pickler):
    """It lists a graph's nodes in order, so that depth is no limit and they keep that order."""

    def reducer_override(self, x: Any) -> Any:
        if type(x) is Graph:
            nodes = ordered([*x.inputs, *x.results])
            return after_nodes, (nodes, Graph, x.inputs, x.outputs, x.updates, x.effects)
        if type(x) is Bundle:
            forms = [(y.shape, y.dtype) for y in x.results]
            return Bundle, (x.op, x.inputs, forms, x.attr, x.origin)
        if not issubclass(type(x), Node):
            return NotImplemented
        if x.op is ops.RESULT:
            return _result, (x.inputs[0], x.attr)
        make = _constant if x.op is ops.CONST and is_symbolic(x.attr) else Node
        return make, (x.op, x.inputs, x.shape, x.dtype, x.attr, x.origin)


def after_nodes(nodes: list[Node], make: Callable[..., _Value], *arguments: Any) -> _Value:
    """Unpickling its arguments has made the nodes, each after its inputs."""
    return make(*arguments)


def _result(bundle: Bundle, number: int) -> Node:
    return bundle.results[number]


def _constant(op: Any, inputs: Any, shape: Any, dtype: Any, value: Any, origin: Any) -> Node:
    value = value if is_symbolic(value) else dtypes.as_scalar(value, dtype)
    return Node(op, inputs, shape, dtype, value, origin)


class _Writer(GraphPickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.holes: list[Any] = []
        self._places: dict[Any, int] = {}

    def persistent_id(self, x: Any) -> int | None:
        kind = type(x)
        if kind in _PLAIN or (issubclass(kind, (Node, tuple)) and kind is not Origin):
            return None
        if is_dataclass(kind) and not issubclass(kind, (Shared, ops.Op)):
            return None
        key = x.terms if kind is Size else id(x)
        if key not in self._places:
            self._places[key] = len(self.holes)
            self.holes.append(x)
        return self._places[key]
