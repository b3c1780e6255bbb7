"""The tape as users see it: a tensor's `grad_fn`, and the whole graph behind a result."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opwright.errors import ArgumentError, DTypeError, GradientError, ShapeError, TraceError
from opwright.frontend.tensor import tape
from opwright.frontend.tensor.methods import METHODS
from opwright.frontend.tensor.tape import Edge, Entry, Leaf
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tensor.trees import map_leaves
from opwright.frontend.transforms.linearised import as_tensor
from opwright.ir.dtypes import DType, is_inexact
from opwright.ir.node import Shape
from opwright.runtime.array_libraries import settled
from opwright.runtime.context import current, no_grad, recording_gradients, setting

_NAMES = {"_written": "assign", "_pick": "getitem", "converted": "astype", "_inverse": "inv"}
"""Of internal ops, by what the user wrote."""


def _refuse_tracing(what: str) -> None:
    if current.trace:
        raise TraceError(f"{what} reads the tape, which compiled code has none of. See ow.explain.")


def _form(edge: Edge) -> tuple[Shape, DType]:
    if isinstance(edge.entry, Leaf):
        return edge.entry.tensor.shape, edge.entry.tensor.dtype
    return edge.entry.split.forward.outputs[edge.output]


def _seed(edge: Edge, device: str, gradient: Array) -> Tensor:
    shape, dtype = _form(edge)
    seed = tape.moved(Tensor(np.ones(shape, dtype)), device)
    if gradient is None and seed.size == 1:
        return seed
    if gradient is None or tuple(np.shape(gradient)) != shape:
        raise ShapeError(f"backward needs a gradient of the result's shape, {shape}.")
    with no_grad():
        return seed.copy_(gradient)


@dataclass(frozen=True, repr=False)
class GradFn:
    """One result of a recorded operation."""

    _edge: Edge
    _device: str = field(compare=False)

    @property
    def _entry(self) -> Entry:
        assert isinstance(self._edge.entry, Entry)
        return self._edge.entry

    @property
    def name(self) -> str:
        """That of the op, the primitive or the `jit` function."""
        name = "to" if self._entry.home else self._entry.split.forward.name
        return _NAMES.get(name, name.lstrip("_"))

    @property
    def inputs(self) -> list["GradFn | Tensor | None"]:
        """For each input, its `grad_fn`, or itself if it is a leaf, or None with no gradient."""
        return [x and _source(x, self._entry.home or self._device) for x in self._entry.edges]

    def backward(self, gradient: Array = None) -> list[Tensor | None]:
        """From the gradient of the result, that of each of `inputs`."""
        _refuse_tracing("grad_fn")
        entry, seed = self._entry, _seed(self._edge, self._device, gradient)
        present = tuple(n == self._edge.output for n in range(len(entry.split.tracked)))
        operation, reaches = entry.split.backward(present)
        results = tape.run(operation, [*entry.restore(tracked=False), seed])
        found = {
            n: tape.moved(x, entry.home or x.device) for n, x in zip(reaches, results, strict=True)
        }
        return [found.get(n) for n in range(len(entry.edges))]

    def __repr__(self) -> str:
        return f"<grad_fn {self.name}>"


def _source(edge: Edge, device: str) -> GradFn | Tensor:
    return edge.entry.tensor if isinstance(edge.entry, Leaf) else GradFn(edge, device)


def grad_fn(x: Tensor) -> GradFn | None:
    _refuse_tracing("grad_fn")
    edge = tape.edge_of(x)
    return GradFn(edge, x.device) if edge and isinstance(edge.entry, Entry) else None


METHODS.update(grad_fn=grad_fn)


@dataclass(frozen=True, eq=False)
class GraphNode:
    id: int
    operation: str
    inputs: tuple[int, ...]
    shape: Shape
    dtype: DType
    output: Tensor | None = field(repr=False)
    grad_fn: GradFn | None = field(repr=False)

    def __str__(self) -> str:
        inputs = ", ".join(f"%{n}" for n in self.inputs)
        return f"%{self.id} = {self.operation}({inputs}): {self.dtype}{list(self.shape)}"


class ComputationGraph:
    """Make one with `opwright.computation_graph`. A node comes after its inputs."""

    def __init__(self, source: Tensor | Callable[..., Any], args: tuple[Any, ...]) -> None:
        self._function = source if callable(source) else None
        if self._function:
            self.forward(*args)
        else:
            self._read(source, [], {})

    @property
    def edges(self) -> list[tuple[int, int]]:
        """The id of an input and of its user, for each use."""
        return [(n, node.id) for node in self.nodes for n in node.inputs]

    def forward(self, *args: Any) -> list[Tensor | None]:
        """Records the function on these arguments instead, and gives each node's output."""
        _refuse_tracing("computation_graph")
        if self._function is None:
            raise ArgumentError("Only the graph of a function can run again, not that of a tensor.")
        variables: list[Tensor] = []

        def variable(value: Any) -> Any:
            x = as_tensor(value)
            if not (isinstance(x, Tensor) and is_inexact(x.dtype)):
                return x
            variables.append(tape.private_copy(x).requires_grad_())
            return variables[-1]

        kept: dict[Edge, Tensor] = {}
        with setting("kept_outputs", kept), recording_gradients(True):
            result = settled(self._function(*map_leaves(variable, args)))
        self._read(result, variables, kept)
        return [node.output for node in self.nodes]

    def backward(self, gradient: Array = None) -> list[Tensor | None]:
        """The result's gradient by each node. It frees nothing, and changes no `.grad`."""
        _refuse_tracing("computation_graph")
        seeds = {self._start: _seed(self._start, self._device, gradient)}
        found = tape.propagate(seeds, None, keep=True, record=False, everywhere=True)
        return [found.get(edge) for edge in self._ids]

    def _read(self, result: Any, variables: list[Tensor], kept: dict[Edge, Tensor]) -> None:
        if not isinstance(result, Tensor):
            raise DTypeError(f"A graph ends in one tensor, not in {type(result).__name__}.")
        if (start := tape.edge_of(result)) is None:
            raise GradientError("This tensor was not computed from any that requires a gradient.")
        self._start, self._device = start, result.device
        self._ids: dict[Edge, int] = {}
        self.nodes: list[GraphNode] = []
        kept = kept | {start: tape.private_copy(result)}
        # Depth first, without recursion, since a tape may be long. The arguments come out first.
        pending = [(start, result.device), *((Edge(Leaf(x), 0), x.device) for x in variables[::-1])]
        while pending:
            edge, device = pending[-1]
            entry = edge.entry
            inputs = [x for x in entry.edges if x] if isinstance(entry, Entry) else []
            if isinstance(entry, Entry) and (missing := [x for x in inputs if x not in self._ids]):
                pending += [(x, entry.home or device) for x in missing[::-1]]
                continue
            pending.pop()
            if edge not in self._ids:
                self._add(edge, device, tuple(self._ids[x] for x in inputs), kept.get(edge))

    def _add(self, edge: Edge, device: str, inputs: tuple[int, ...], output: Tensor | None) -> None:
        self._ids[edge] = number = len(self.nodes)
        if isinstance(source := _source(edge, device), Tensor):
            self.nodes.append(GraphNode(number, "leaf", (), *_form(edge), source, None))
            return
        entry = source._entry
        is_view = len(entry.edges) == 1 and entry.split.forward.name == "view"
        if is_view and output is None and (base := self.nodes[inputs[0]].output) is not None:
            with no_grad():  # The tape records no result for a view, or for a move.
                output = tape.moved(tape.run(entry.split.forward, [base])[0], device)
        self.nodes.append(GraphNode(number, source.name, inputs, *_form(edge), output, source))

    def __repr__(self) -> str:
        return "\n".join(map(str, self.nodes))


def computation_graph(source: Any, *args: Any) -> ComputationGraph:
    """The operations that gradients follow, behind a tensor or in a function of `args`."""
    _refuse_tracing("computation_graph")
    if args and not callable(source):
        raise ArgumentError("computation_graph takes arguments only for a function.")
    return ComputationGraph(settled(source), args)
