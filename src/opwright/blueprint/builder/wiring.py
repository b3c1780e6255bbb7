"""Joining layers to the edges of a model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from opwright.blueprint.builder.layers import PrimitiveModel, matched, port_of
from opwright.blueprint.errors import BlueprintError, shown, suggestion
from opwright.blueprint.format.entries import CatalogueEntry
from opwright.blueprint.format.flow import (
    Constraint,
    Declared,
    Flow,
    FlowStep,
    Foreign,
    Free,
    Number,
)
from opwright.blueprint.format.steps import checked_name, step_for
from opwright.blueprint.shapes.ports import NO_VALUE, IOKey, Port
from opwright.runtime.array_libraries import library_of


class Board:
    """What has been added to a model so far."""

    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.makers = {edge: step.id for edge, step in flow.producers().items()}
        self.ids = {step.id for step in flow.steps}
        self.named: dict[str, bool] = {}
        """The results that were given names, and whether an `IOKey` made each an output."""
        self.last: str | None = next(iter(flow.outputs.values()), None)
        self._ports: dict[Any, dict[str, Any]] = {}
        self._anonymous: dict[IOKey, str] = {}
        self._counts: Counter[str] = Counter()

    def finished(self) -> Flow:
        """With every free edge's role, and the outputs."""
        flow = self.flow.copy()
        flow.free = {
            edge: x._replace(role=x.role or "data")
            for edge, x in flow.free.items()
            if edge not in self.makers
        }
        for edge in flow.free.keys() & self.ids:
            raise BlueprintError("duplicate", edge, f"{edge!r} names both an input and a node.")
        used = {edge for step in flow.steps for edge in step.edges}
        used |= {x.next for x in flow.free.values() if x.next}
        for edge, is_exposed in self.named.items():
            if is_exposed or edge == "output" or edge not in used:
                flow.outputs[edge] = edge
        if self.last is None:
            raise BlueprintError("wiring", None, "The model has no layer.")
        if not flow.outputs or self.last not in (*flow.outputs.values(), *used):
            is_taken = "output" in flow.outputs or "output" in flow.free
            flow.outputs[self.last if is_taken else "output"] = self.last
        return flow

    def add(self, layer: Any, ports: dict[str, Any], inner: Board | None, chain: bool) -> None:
        """`inner` is the layer's own, if it is a model. After a refusal, nothing has changed."""
        if layer in self._ports:
            raise BlueprintError(
                "wiring",
                layer.name,
                "A layer can be added once. Make another, and to share weights wire both to one "
                "name, as in weight='w'.",
            )
        stem = "model" if inner else layer.formula_key
        joint = _Joint(self, self._id(layer.name, stem), self.last if chain else None)
        if inner:
            joint.nest(inner.finished(), inner.last, ports)
        elif layer._entry:
            joint.catalogued(layer, layer._entry, ports)
        else:
            joint.foreign(layer, ports)
        if not inner and type(layer).set_constraints is not PrimitiveModel.set_constraints:
            edges = {port: x for port, x in joint.edges.items() if isinstance(x, str)}
            joint.flow.constraints.append(Constraint(joint.id, layer, edges))

        self.flow.absorb(joint.flow, "", {})
        self.makers |= dict.fromkeys([*joint.results, *joint.flow.producers()], joint.id)
        self.ids |= {joint.id, *(step.id for step in joint.flow.steps)}
        self.named |= joint.named
        self._anonymous |= joint.anonymous
        self._ports[layer], self.last = joint.edges, joint.results[0]
        self._counts[stem] += 1

    def _id(self, name: str | None, stem: str) -> str:
        stem, count = (stem, self._counts[stem]) if name is None else (checked_name(name), 1)
        while name is None or name in self.ids:
            name, count = f"{stem}_{count}", count + 1
        return name

    def edge_at(self, port: Port, user: str) -> str:
        if port.owner is self:
            return port.name
        edges, entry = self._ports.get(port.owner, {}), getattr(port.owner, "_entry", None)
        edge = edges.get(port.name, edges.get(port_of(entry, port.name)) if entry else None)
        if not isinstance(edge, str):
            message = f"Node {user!r} is wired to {port.name!r} of something not in this model."
            raise BlueprintError("dangling", user, message)
        return edge


class _Joint:
    """One layer being added."""

    def __init__(self, board: Board, node: str, feed: str | None) -> None:
        self.board, self.id, self.feed = board, node, feed
        self.flow = Flow()
        self.edges: dict[str, Any] = {}
        self.results: list[str] = []
        self.named: dict[str, bool] = {}
        self.anonymous: dict[IOKey, str] = {}

    def catalogued(
        self, layer: PrimitiveModel, entry: CatalogueEntry, ports: dict[str, Any]
    ) -> None:
        outputs = layer._outputs or ["output"]
        given = {port: x for port, x in (layer._values | ports).items() if port not in outputs}
        names = matched(entry, {x: x in layer._inputs for x in (*layer._inputs, *given)})
        if len({names[port] for port in given}) < len(given):
            raise BlueprintError("wiring", self.id, f"Node {self.id!r} has one input twice.")
        options, wiring = {}, dict[str, Any]()
        for port, x in given.items():
            if (name := names[port]) not in entry.inputs or isinstance(x, bool | None):
                options[name] = _value(x)
            elif entry.inputs[name].kind == "many":
                wiring[name] = tuple(map(self._input, x if isinstance(x, list | tuple) else [x]))
            else:
                wiring[name] = self._input(x, name)
        data = [port for port, x in entry.inputs.items() if x.kind in ("required", "many")]
        labels = (
            ["input"] if len(data) == 1 else ["left", "right"] if data == ["x1", "x2"] else data
        )
        for n, (port, label) in enumerate(zip(data, labels, strict=True)):
            if port not in wiring and port not in options:
                edge = self._unwired(label, is_first=n == 0)
                wiring[port] = (edge,) if entry.inputs[port].kind == "many" else edge
        listed = ports.get("output") if outputs == ["output"] else list(map(ports.get, outputs))
        for x in listed if isinstance(listed, list | tuple) else [listed]:
            self._output(x)
        results = dict(enumerate(self.results))
        step = step_for(self.id, entry, wiring, options, results, layer.formula_key)
        self.flow.add(step)
        self.edges = {**step.inputs, **{port: step.inputs.get(x) for port, x in names.items()}}
        self.edges |= dict(zip(outputs, self.results, strict=False))
        self._declare_ports(layer)

    def foreign(self, layer: PrimitiveModel, ports: dict[str, Any]) -> None:
        self._check_ports(ports, list(layer._ports))
        options = {port: _value(ports.get(port, x)) for port, x in layer._values.items()}
        kinds = {port: layer._ports[port].differentiable for port in layer._inputs}
        first = "input" if "input" in kinds else next(iter(kinds), None)
        for port, differentiable in kinds.items():
            if port in ports:
                wired = self._input(ports[port], port)
            elif port == first or not (differentiable or layer._ports[port].shape is not None):
                wired = self._unwired(port, is_first=port == first)
            else:
                wired = f"{self.id}.{port}"
                self.flow.meet(wired, Free("state" if differentiable is False else None))
            if isinstance(wired, Number):
                options[port] = wired.value
            else:
                self.edges[port] = wired
        inputs, outputs = dict(self.edges), layer._outputs
        self.edges |= {port: self._output(ports.get(port)) for port in outputs}
        op = Foreign(
            layer.formula_key,
            tuple(port for port in layer._ports if port not in outputs),
            tuple(port for port, x in kinds.items() if x and port != first),
            tuple(port for port, x in kinds.items() if x is False and port != first),
            len(outputs),
            layer,
        )
        results = dict(enumerate(self.results))
        self.flow.add(FlowStep(self.id, op, inputs, options, results, layer.formula_key))
        self._declare_ports(layer)

    def nest(self, inner: Flow, cout: str | None, ports: dict[str, Any]) -> None:
        self._check_ports(ports, [*inner.free, *inner.outputs])
        data, renamed = inner.having("data"), {}
        first = "input" if "input" in data else next(iter(data), None)
        for port in inner.free:
            if port in ports:
                renamed[port] = self._edge(ports[port], port)
            elif port in data:
                renamed[port] = self._unwired(port, is_first=port == first)
        self.edges, passed = dict(renamed), []
        for port, edge in sorted(inner.outputs.items(), key=lambda x: x[1] != cout):
            self.edges[port] = self._output(ports.get(port), f"{self.id}.{port}.0")
            if edge in renamed or edge in inner.free:
                passed.append((port, renamed.get(edge, f"{self.id}.{edge}")))
            else:
                renamed[edge] = self.edges[port]
        # Whether an input is data is for the outer model to say.
        free = {x: y._replace(role=None) if x in data else y for x, y in inner.free.items()}
        self.flow.absorb(replace(inner, free=free), f"{self.id}.", renamed)
        for port, edge in passed:
            self.flow.add(FlowStep.copy_of(f"{self.id}.{port}.copy", edge, self.edges[port]))

    def _check_ports(self, ports: Mapping[str, Any], known: list[str]) -> None:
        for port in ports.keys() - set(known):
            message = f"Node {self.id!r} has no port {port!r}. It has {shown(known)}."
            raise BlueprintError("wiring", self.id, message + suggestion(port, known))

    def _declare_ports(self, layer: PrimitiveModel) -> None:
        for port, key in layer._ports.items():
            if isinstance(edge := self.edges.get(port), str):
                self.flow.declared.append(
                    Declared(edge, key.shape, key.dtype, self.id, self.id + ".")
                )
                if port in layer._inputs:
                    self.flow.meet(edge, Free("parameter" if key.differentiable else None))
                    self.flow.start_with(edge, key.start)

    def _unwired(self, port: str, is_first: bool) -> str:
        if is_first and self.feed:
            return self.feed
        is_taken = any(port in x for x in (self.board.flow.free, self.board.makers, self.flow.free))
        edge = f"{self.id}.{port}" if is_taken else port
        self.flow.meet(edge, Free())
        return edge

    def _input(self, given: Any, port: str = "input") -> str | Number:
        value = _value(given)
        is_named = isinstance(given, IOKey) and (given.name or given.differentiable)
        if isinstance(value, np.generic | int | float) and not is_named:
            return Number(value.item() if isinstance(value, np.generic) else value)
        return self._edge(given, port)

    def _edge(self, given: Any, port: str) -> str:
        if isinstance(given, Port):
            return self.board.edge_at(given, self.id)
        key = given if isinstance(given, IOKey) else IOKey(value=given)
        key = IOKey(given) if isinstance(given, str) else key
        edge = self._name(key, f"{self.id}.{port}")
        if key.value is not NO_VALUE:
            library = library_of(key.value)
            if not library and not isinstance(key.value, int | float | list):
                message = f"{port!r} of node {self.id!r} cannot be wired to {shown(key.value)}."
                raise BlueprintError("wiring", self.id, message)
            value = library.to_numpy(key.value) if library else key.value
            earlier = self.flow.free.get(edge, self.board.flow.free.get(edge, Free())).start
            if earlier is not None and not np.array_equal(earlier, value):
                raise BlueprintError("duplicate", self.id, f"{edge!r} is given two values.")
            self.flow.constant(edge, value, key.dtype, is_trained=bool(key.differentiable))
        role = {None: None, True: "parameter", False: "data"}[key.differentiable]
        self.flow.meet(edge, Free(role))  # type: ignore[arg-type]
        self.flow.start_with(edge, key.start)
        return edge

    def _output(self, given: Any, default: str | None = None) -> str:
        default = default or f"{self.id}.{len(self.results)}"
        if not isinstance(given, IOKey | str | None):
            message = f"A result of node {self.id!r} needs a name, not {shown(given)}."
            raise BlueprintError("wiring", self.id, message)
        edge = self._name(given if isinstance(given, IOKey) else IOKey(given), default)
        if edge in self.board.makers or edge in self.results:
            other = self.board.makers.get(edge, self.id)
            message = f"Node {other!r} and node {self.id!r} both make {edge!r}."
            raise BlueprintError("duplicate", self.id, message)
        if edge != default:
            self.named[edge] = isinstance(given, IOKey)
        self.results.append(edge)
        return edge

    def _name(self, key: IOKey, default: str) -> str:
        if key.name is not None:
            edge = checked_name(key.name)
        elif not (edge := self.board._anonymous.get(key) or self.anonymous.get(key, "")):
            while default in self.flow.free:
                default += "_"
            edge = self.anonymous[key] = default
        if key.shape is not None or key.dtype is not None:
            self.flow.declared.append(Declared(edge, key.shape, key.dtype, edge))
        return edge


def _value(given: Any) -> Any:
    return given.value if isinstance(given, IOKey) and given.value is not NO_VALUE else given
