"""Layers: an op with named ports, ready to be wired into a model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from opwright.blueprint.errors import BlueprintError
from opwright.blueprint.format.entries import CatalogueEntry, entry_of
from opwright.blueprint.format.flow import Flow
from opwright.blueprint.shapes.ports import NO_VALUE, IOKey, Port, Updates

_SYNONYMS = {"power": {"base": "x1", "exponent": "x2"}}


class Wiring(NamedTuple):
    """A layer or a model, and what its ports are to be joined to."""

    layer: Any
    ports: dict[str, Any]


class Composite(Protocol):
    """What `create_model` gives: a `Model`, of which a layer needs only the graph."""

    def _flow(self) -> Flow: ...


class PrimitiveModel:
    """One node. `op` is an `ow.primitive`, or the key under which backends know its function.

    Each `IOKey` declares a port, in the order of the function's arguments. Those whose names start
    with "output" or end with "_out" are its results. Any other value is an option.
    """

    class_name: str | None = None

    def __init__(
        self,
        op: str | Callable[..., Any] | CatalogueEntry,
        /,
        *,
        name: str | None = None,
        **ports: Any,
    ) -> None:
        self.name = name
        self._entry = (
            None if isinstance(op, str) else op if isinstance(op, CatalogueEntry) else entry_of(op)
        )
        self.formula_key = self._entry.name if self._entry else str(op)
        self._declare(ports)
        if not self._entry and not self._outputs:
            raise BlueprintError(
                "wiring",
                name,
                f"{self.formula_key!r} declares no result. Add output=IOKey('output').",
            )

    def _declare(self, ports: Mapping[str, Any]) -> None:
        self._ports = {k: x if isinstance(x, IOKey) else IOKey(value=x) for k, x in ports.items()}

    def __call__(self, **ports: Any) -> Wiring:
        return Wiring(self, ports)

    def __getattr__(self, name: str) -> Port:
        ports, entry = vars(self).get("_ports", ()), vars(self).get("_entry")
        if name in ports or (entry and (name == "output" or port_of(entry, name) in entry.inputs)):
            return Port(self, name)
        raise AttributeError(f"{type(self).__name__} has no attribute or port {name!r}.")

    def __repr__(self) -> str:
        return f"<{self.class_name or type(self).__name__} {self.formula_key!r}>"

    def set_constraints(self, updates: Updates) -> None:
        """Override it to work out some ports' shapes and dtypes from others'."""

    def create_model(self) -> Composite | None:
        """Override it to define the layer from others, for backends with no function for it."""
        return None

    @property
    def _outputs(self) -> list[str]:
        return [x for x in self._ports if x.startswith("output") or x.endswith("_out")]

    @property
    def _values(self) -> dict[str, Any]:
        return {port: x.value for port, x in self._ports.items() if x.value is not NO_VALUE}

    @property
    def _inputs(self) -> list[str]:
        return [port for port in self._ports if port not in (*self._outputs, *self._values)]


class Operator(PrimitiveModel):
    """The base of layers that are made of others, by `create_model`."""


def port_of(entry: CatalogueEntry, name: str) -> str:
    """Any op's first input is also "input" or "left", and its second is "right"."""
    if name in entry.inputs or name in entry.options:
        return name
    ports = list(entry.inputs)
    synonyms = dict(zip(("left", "right"), ports, strict=False))
    synonyms |= dict(zip(["input"], ports, strict=False)) | _SYNONYMS.get(entry.name, {})
    return synonyms.get(name, name)


def matched(entry: CatalogueEntry, ports: Mapping[str, bool]) -> dict[str, str]:
    """The op's name for each port: its own or else, for an array, the next that is free."""
    found = {port: port_of(entry, port) for port in ports}
    known = {*entry.inputs, *entry.options}
    spare = [port for port in entry.inputs if port not in found.values()]
    for port, is_array in ports.items():
        if found[port] not in known and is_array and spare:
            found[port] = spare.pop(0)
    return found
