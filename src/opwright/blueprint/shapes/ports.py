"""How layers name their ports, and speak of the shapes there."""

from __future__ import annotations

import copy
import operator
from collections.abc import Sequence
from enum import Enum
from typing import Any, Self

from opwright.blueprint.errors import refusal
from opwright.blueprint.format.flow import Constraint, pattern_of
from opwright.blueprint.format.weights import Start
from opwright.blueprint.shapes.facts import Facts, Unknown
from opwright.blueprint.shapes.lengths import EXAMPLE, examples, read_off
from opwright.blueprint.shapes.outcomes import text_of
from opwright.errors import DTypeError
from opwright.ir.assumptions import Values
from opwright.ir.dtypes import DType, as_dtype
from opwright.ir.node import Shape

NO_VALUE: Any = type("NoValue", (), {"__repr__": lambda self: "no value"})()


def dtype_of(spec: Any) -> DType:
    """Also takes PyTorch's and MLX's own."""
    is_foreign = type(spec).__module__.startswith(("torch", "mlx"))
    return as_dtype(str(spec).rpartition(".")[2] if is_foreign else spec)


class IOKey:
    """An edge's name, and what is known of it. In a layer's constructor it declares a port."""

    def __init__(
        self,
        name: str | None = None,
        value: Any = NO_VALUE,
        shape: Sequence[int | str | None] | None = None,
        dtype: Any = None,
        differentiable: bool | None = None,
        start: Start = None,
    ) -> None:
        self.name, self.value, self.differentiable, self.start = name, value, differentiable, start
        self.shape = None if shape is None else pattern_of(shape, name)
        self.dtype = None if dtype is None else dtype_of(dtype)

    def __repr__(self) -> str:
        return f"IOKey({self.name!r})"


class UpdateType(Enum):
    """What `set_constraints` has settled of a port."""

    SHAPE = "shape"
    TYPE = "dtype"


class Updates:
    """The changes that `set_constraints` has made, as pairs of a port's name and a kind."""

    def __init__(self, *changes: tuple[str, UpdateType]) -> None:
        self.changes = set(changes)

    def __ior__(self, other: Updates) -> Self:
        self.changes |= other.changes
        return self


class _View:
    """What one call of `set_constraints` sees, and what it says."""

    def __init__(self, shapes: dict[str, Shape | None], dtypes: dict[str, DType | None]) -> None:
        self.shapes, self.dtypes = shapes, dtypes
        self.said: list[tuple[str, Any]] = []


class Port:
    """One port of one layer. It serves to wire another layer, and in `set_constraints`."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name

    @property
    def _view(self) -> _View:
        if (view := vars(self.owner).get("_view")) is None:
            raise DTypeError("A port has a shape only in set_constraints. See Model.shapes().")
        return view  # type: ignore[no-any-return]

    @property
    def shape(self) -> Shape | None:
        """None until every length is known."""
        return self._view.shapes.get(self.name)

    @property
    def dtype(self) -> DType | None:
        """None until it is known."""
        return self._view.dtypes.get(self.name)

    def set_shape(self, shape: Sequence[int | None]) -> Updates:
        """Says what the port's shape is. None leaves a length open."""
        lengths = tuple(None if x is None else operator.index(x) for x in shape)
        self._view.said.append((self.name, pattern_of(lengths, self.name)))
        if None not in lengths and self.shape is None:
            self._view.shapes[self.name] = lengths  # type: ignore[assignment]
        return Updates((self.name, UpdateType.SHAPE))

    def set_dtype(self, dtype: Any) -> Updates:
        """Says what the port's dtype is."""
        self._view.said.append((self.name, dtype_of(dtype)))
        return Updates((self.name, UpdateType.TYPE))


def constrained(constraint: Constraint, facts: Facts) -> None:
    """Learns what a layer's `set_constraints` says, from examples of the named lengths."""
    node, edges = constraint.id, constraint.edges
    known = [x for edge in edges.values() for x in facts.shape(edge) or () if x.number is None]
    runs = {x: _said(constraint, facts, x) for x in examples(known)}
    forms = ([(port, isinstance(x, tuple) and len(x)) for port, x in y] for y in runs.values())
    if len(set(map(tuple, forms))) > 1:
        return  # It branches on a length that is still open.
    for n, (port, said) in enumerate(runs[EXAMPLE]):
        if port in edges and isinstance(said, tuple):
            (shape,) = read_off({x: [y[n][1]] for x, y in runs.items()}, known, None)
            facts.set_shape(edges[port], [Unknown(x, node) for x in shape], node)
        elif port in edges:
            facts.set_dtype(edges[port], said, node)


def _said(constraint: Constraint, facts: Facts, values: Values) -> list[tuple[str, Any]]:
    shapes = {port: facts.shape(edge) for port, edge in constraint.edges.items()}
    view = _View(
        {port: None if x is None else tuple(n.at(values) for n in x) for port, x in shapes.items()},
        {port: facts.dtype(edge) for port, edge in constraint.edges.items()},
    )
    layer = copy.copy(constraint.layer)
    layer._view = view
    try:
        layer.set_constraints(Updates())
    except Exception as error:
        sources = (facts.shapes[edge].source for edge in constraint.edges.values())
        message = f"The constraints of node {constraint.id!r} fail. {text_of(error)}"
        message += facts.origins(sources, [constraint.id])
        raise refusal("shape", constraint.id, message) from error
    return view.said
