"""A function that has been run at one point, and can now carry cotangents back from its results."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opwright.autodiff.reverse import vjp
from opwright.errors import DTypeError, TraceError
from opwright.frontend.tensor import tape
from opwright.frontend.tensor.probabilities import carried
from opwright.frontend.tensor.tape import TENSORS, Edge, Leaf, moved
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tensor.trees import filled, leaves, map_leaves
from opwright.frontend.tracing.bodies import Body
from opwright.frontend.tracing.primitive import primitive
from opwright.frontend.tracing.trace import Trace, node_of, wrap
from opwright.frontend.tracing.views import clone, detach
from opwright.ir import build, dtypes, ops
from opwright.ir.node import Node, apply, cast
from opwright.runtime.array_libraries import library_of, settled
from opwright.runtime.context import current, recording_gradients


def as_tensor(value: Any) -> Any:
    value = settled(value)
    library = library_of(value)
    return (
        TENSORS.from_numpy(library.to_numpy(value)) if library and library is not TENSORS else value
    )


def linearise(name: str, function: Callable[[Any], Any], point: Any) -> "Linearised":
    variables = map_leaves(lambda value: _variable(name, value), point)
    with recording_gradients(True):
        value = map_leaves(as_tensor if not current.trace else _adopted, function(variables))
    if current.trace:
        return _InTrace(current.trace, variables, value)
    return _OnTape(variables, value)


def _adopted(value: Any) -> Any:
    return current.trace.adopt(value) if current.trace and library_of(value) else value


def _variable(name: str, value: Any) -> Tensor:
    """The same value under a new identity, so that nested gradients cannot be confused."""
    if current.trace:
        x = current.trace.adopt(value)
    else:
        x = Tensor(np.array(value, dtypes.float32)) if type(value) is float else as_tensor(value)
        x = Tensor(np.array(x)) if isinstance(x, np.floating) else x
    if not isinstance(x, Tensor) or not dtypes.is_inexact(x.dtype):
        got = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise DTypeError(f"{name} can only differentiate against floats, but got {got}.")
    if current.trace:
        own: Tensor = carried(x, wrap(apply(ops.ALIAS, node_of(x)), weak=x._weak), clone)
        return own
    if x.requires_grad and current.records_gradients:
        copy: Tensor = clone(x)
        return copy
    return detach(x).requires_grad_()


class Linearised:
    is_tracked = True
    """Whether a derivative that is being taken further out may need its results."""

    def __init__(self, variables: Any, value: Any) -> None:
        self.point, self.variables = variables, leaves(variables)
        self.value, self.outputs = value, [y for y in leaves(value) if isinstance(y, Tensor)]

    def pull(self, cotangents: Sequence[Tensor | None]) -> list[Tensor]:
        """From one for each output, in its shape and dtype, gives one for each variable."""
        raise NotImplementedError

    def jacobians(self, position: int) -> list[Tensor]:
        """Of one output by each variable, with the output's axes first."""
        raise NotImplementedError


class _InTrace(Linearised):
    def __init__(self, trace: Trace, variables: Any, value: Any) -> None:
        super().__init__(variables, value)
        self._trace = trace
        with recording_gradients(True):
            self._results = [trace.read(y) for y in self.outputs]
            self._sources = [trace.read(x) for x in self.variables]
        if not current.records_gradients:
            self.value = map_leaves(lambda y: clone(y) if isinstance(y, Tensor) else y, value)

    def _pull(self, outputs: Sequence[Node], cotangents: Sequence[Node]) -> list[Node]:
        if current.trace is not self._trace:
            raise TraceError("A pullback made inside a compiled function must be called there.")
        found = zip(vjp(outputs, cotangents, self._sources), self._sources, strict=True)
        gradients = [gradient or source.like(0) for gradient, source in found]
        return (
            gradients
            if current.records_gradients
            else [apply(ops.STOP_GRADIENT, x) for x in gradients]
        )

    def pull(self, cotangents: Sequence[Tensor | None]) -> list[Tensor]:
        given = [(y, g) for y, g in zip(self._results, cotangents, strict=True) if g is not None]
        found = self._pull([y for y, _ in given], [node_of(g) for _, g in given])
        return [wrap(node, weak=x._weak) for node, x in zip(found, self.variables, strict=True)]

    def jacobians(self, position: int) -> list[Tensor]:
        """A native loop over the rows, so that the graph does not grow with their number."""
        y = self._results[position]
        if y.size == 1:
            rows: Sequence[Node] = self._pull([y], [y.like(1)])
        else:
            body = Body(self._trace)
            row = build.broadcast(body.slice_of(build.iota(y.size)), (y.size,))
            unit = build.reshape(cast(build.iota(y.size).equals(row), y.dtype), y.shape)
            rows = body.repeat(y.size, [], self._pull([y], [unit]))
        pairs = zip(rows, self.variables, strict=True)
        return [wrap(build.reshape(node, y.shape + x.shape)) for node, x in pairs]


class _OnTape(Linearised):
    def __init__(self, variables: Any, value: Any) -> None:
        super().__init__(variables, value)
        self._starts = [tape.edge_of(y) for y in self.outputs]
        self._targets = [edge for x in self.variables if (edge := tape.edge_of(x))]
        for x in self.variables:
            x._is_spent_variable = True
        behind = tape.reachable(filter(None, self._starts))
        outside = any(isinstance(x, Leaf) and not x.tensor._is_spent_variable for x in behind)
        self.is_tracked = current.records_gradients and outside
        if not self.is_tracked:
            self.value = filled(
                value, (detach(y) if isinstance(y, Tensor) else y for y in leaves(value))
            )

    def pull(self, cotangents: Sequence[Tensor | None]) -> list[Tensor]:
        if current.trace:
            raise TraceError("A pullback made outside a compiled function cannot be called in it.")
        given = [
            (y, g) for y, g in zip(self._starts, cotangents, strict=True) if y and g is not None
        ]
        record = self.is_tracked or any(g.requires_grad for _, g in given)
        with recording_gradients(record := record and current.records_gradients):
            seeds: dict[Edge, Tensor] = {}
            for start, cotangent in given:
                seeds[start] = tape.accumulate(seeds.get(start), cotangent)
        found = tape.propagate(seeds, self._targets, keep=True, record=record)
        return [
            found[edge] if edge in found else moved(Tensor(np.zeros(x.shape, x.dtype)), x.device)
            for edge, x in zip(self._targets, self.variables, strict=True)
        ]

    def jacobians(self, position: int) -> list[Tensor]:
        y, rows = self.outputs[position], []
        for n in range(y.size):
            unit = np.zeros(y.shape, y.dtype)
            unit.flat[n] = 1
            rows.append(
                self.pull(
                    [
                        moved(Tensor(unit), y.device) if m == position else None
                        for m in range(len(self.outputs))
                    ]
                )
            )
        return [
            _stacked([row[n] for row in rows], x).reshape(y.shape + x.shape)
            for n, x in enumerate(self.variables)
        ]


def _stacked(rows: list[Tensor], like: Tensor) -> Tensor:
    if not any(row.requires_grad for row in rows):
        return moved(Tensor(np.array([row.numpy() for row in rows], like.dtype)), like.device)
    # Pair by pair, so that a few small kernels serve any number of rows.
    blocks = [row[None] for row in rows]
    for _ in range(math.ceil(math.log2(len(rows)))):
        blocks = [_joined(blocks[n : n + 2]) for n in range(0, len(blocks), 2)]
    return blocks[0]


@primitive
def _joined(blocks: list[Tensor]) -> Tensor:
    return wrap(build.concat(list(map(node_of, blocks)), 0))
