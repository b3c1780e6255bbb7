"""`Model`: a graph of named ops that exists before any array does."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from opwright.blueprint.builder import drawing, identity, writing
from opwright.blueprint.builder.layers import PrimitiveModel, Wiring
from opwright.blueprint.builder.lowering import check_computable, lowered, ordered
from opwright.blueprint.builder.wiring import Board
from opwright.blueprint.errors import BlueprintError, refusal, shown, suggestion
from opwright.blueprint.format import document
from opwright.blueprint.format.flow import Declared, Flow, Free, Pattern, pattern_of, with_sizes
from opwright.blueprint.format.scans import enclosing
from opwright.blueprint.format.weights import Start
from opwright.blueprint.run.module import BuiltModel
from opwright.blueprint.run.parameters import check_parameters
from opwright.blueprint.shapes.finite import check_finite
from opwright.blueprint.shapes.ports import Port, dtype_of
from opwright.blueprint.shapes.solver import Solution
from opwright.errors import DTypeError
from opwright.nn import Module


@dataclass(frozen=True)
class Cost:
    """What `Model.cost` gives."""

    parameters: int
    flops: int
    """Of one forward pass."""
    bytes: int
    """What the nodes of one forward pass read and write, before they are fused."""


class Model:
    """Add layers with `|=`, or with `+=` to feed each from the one before."""

    def __init__(self, name: str | None = None) -> None:
        self.name = name
        self._board = Board(Flow())
        self._solved: tuple[Solution, Flow] | None = None

    # Building

    def __ior__(self, layer: Any) -> Self:
        return self._add(layer, chain=False)

    def __iadd__(self, layer: Any) -> Self:
        return self._add(layer, chain=True)

    def __call__(self, **ports: Any) -> Wiring:
        return Wiring(self, ports)

    def _add(self, given: Any, chain: bool) -> Self:
        layer, ports = given if isinstance(given, Wiring) else (given, {})
        if isinstance(layer, type):
            raise DTypeError(f"Add an instance, as in {layer.__name__}(), and not the class.")
        if not isinstance(layer, Model | PrimitiveModel):
            layer = PrimitiveModel(layer)
        if layer is self:
            raise BlueprintError("cycle", self.name, "A model cannot hold itself.")
        inner = layer._board if isinstance(layer, Model) else None
        self._board.add(layer, ports, inner, chain)
        self._solved = None
        return self

    @property
    def cout(self) -> Port:
        """The first result of the layer that was added last."""
        if self._board.last is None:
            raise BlueprintError("wiring", None, "The model has no cout until it has a layer.")
        return Port(self._board, self._board.last)

    def declare(
        self, key: str, shape: Sequence[int | str | None] | None = None, dtype: Any = None
    ) -> None:
        """Says what an edge's shape or dtype is."""
        self._board.flow.declared.append(declaration(self._flow(), key, shape, dtype))
        self._solved = None

    def bind_state(self, key: str, next: str, start: Start = 0.0) -> None:
        """Makes the input `key` state: each call takes the value that `next` had in the last."""
        flow = self._flow()
        if key not in flow.free:
            raise BlueprintError("wiring", key, f"{shown(key)} is not an input of the model.")
        self._board.flow.free[key] = Free("state", None, edge_named(flow, next))
        self._board.flow.start_with(key, start)
        self._solved = None

    # Reading

    def _flow(self) -> Flow:
        return self._board.finished()

    def _solution(self, sizes: Mapping[str, int]) -> Solution:
        if self._solved is None or sizes:
            flow = with_sizes(lowered(self._flow(), None))
            solved = Solution(ordered(flow), checked_sizes(sizes)), flow
            if sizes:
                return solved[0]
            self._solved = solved
        return self._solved[0]

    def _computable(self, sizes: Mapping[str, int]) -> Solution:
        solution = self._solution(sizes)
        check_computable(solution.flow, None)
        return solution

    def shapes(self, **sizes: int) -> dict[str, Pattern | None]:
        """The shape of each edge and output. A length is a number, a formula, or None."""
        solution = self._solution(sizes)
        edges = solution.flow.edges_by_key()
        edges |= {x.id: x.outputs[0] for x in solution.flow.steps if solution.is_single(x)}
        return {name: solution.pattern(x) for name, x in (edges | solution.flow.outputs).items()}

    def cost(self, **sizes: int) -> Cost:
        """Its parameters, FLOPs and bytes, with these lengths for the named sizes."""
        solution = self._computable(sizes)
        flow, unsolved = solution.live, solution.flow.having("data")
        parameters = sum(math.prod(solution.form(x).shape) for x in flow.having("parameter"))
        for edge in (*unsolved, *(x for step in flow.steps for x in step.outputs.values())):
            solution.form(edge)
        flops = moved = 0
        for step, scans in enclosing(flow).items():
            repeats = math.prod(map(solution.step_count, scans))
            flops += repeats * solution.outcomes[step].flops
            moved += repeats * solution.outcomes[step].bytes
        return Cost(parameters, flops, moved)

    def hash(self) -> str:
        """The same for models that differ only in their names and the order of their nodes."""
        return identity.digest(self._solution({}))

    def to_dict(self) -> dict[str, Any]:
        """What `load` takes, as data that JSON can hold."""
        solution = self._computable({})
        assert self._solved
        return writing.written(solution, self._solved[1].steps)

    def draw(self, style: Literal["mermaid", "graphviz"] = "mermaid") -> str:
        """The source of a picture of the graph."""
        return drawing.drawn(self._solution({}), style)

    def __str__(self) -> str:
        return drawing.listed(self._solution({}))

    def build(self, **sizes: int) -> Module:
        """A module with fresh weights, to call with the inputs in order."""
        solution = self._computable(sizes)
        check_finite(solution)
        return BuiltModel(solution)


def load(source: Mapping[str, Any] | str | os.PathLike[str], /, **sizes: int) -> Model:
    """Checks a blueprint, or a JSON file of one. `sizes` fix the lengths of some of its names."""
    flow, sizes = document.read(source), checked_sizes(sizes)
    for name, place in flow.places().items():
        if name in sizes:
            shape = next(x.shape for x in flow.declared if x.edge == place[0])
            lengths = tuple(sizes.get(x) if isinstance(x, str) else None for x in shape or ())
            flow.declared.append(Declared(place[0], lengths, None, place[0]))
    model = Model()
    model._board = Board(flow)
    solution = model._solution({})
    if all(solution.pattern(edge) is not None for edge in flow.having("data")):
        check_parameters(solution)
        check_finite(solution)
        for step in solution.flow.steps:
            if step not in solution.outcomes:
                unknown = (x for x in step.edges if solution.facts.shape(x) is None)
                raise solution.unresolved(next(unknown, step.outputs[0]))
    return model


def checked_sizes(sizes: Mapping[str, Any]) -> dict[str, int]:
    lengths: Any = {name: pattern_of([x], name)[0] for name, x in sizes.items()}
    for name in (name for name, x in lengths.items() if not isinstance(x, int)):
        raise refusal("shape", None, f"The size {name!r} must be a number, not {sizes[name]!r}.")
    return lengths  # type: ignore[no-any-return]


def edge_named(flow: Flow, key: str) -> str:
    edges = flow.edges_by_key()
    if key not in edges:
        message = f"The model has no key {shown(key)}.{suggestion(str(key), list(edges))}"
        raise BlueprintError("dangling", key, message)
    return edges[key]


def declaration(flow: Flow, key: str, shape: Any, dtype: Any) -> Declared:
    return Declared(
        edge_named(flow, key),
        None if shape is None else pattern_of(shape, key),
        None if dtype is None else dtype_of(dtype),
        key,
    )
