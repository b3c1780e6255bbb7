"""The JSON format: its schema, and reading it."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from opwright.blueprint import limits
from opwright.blueprint.errors import BlueprintError, refusal, shown, suggestion
from opwright.blueprint.format.entries import CatalogueEntry, entries, entry_named
from opwright.blueprint.format.flow import (
    Declared,
    Flow,
    Free,
    Number,
    Role,
    pattern_of,
    too_many_nodes,
)
from opwright.blueprint.format.scans import SCAN, scan_steps
from opwright.blueprint.format.steps import checked_name, step_for
from opwright.ir import dtypes

FORMAT = 1

_Length = Annotated[int, msgspec.Meta(description="0 or more")] | str | None


class Input(msgspec.Struct, forbid_unknown_fields=True):
    shape: list[_Length] | None
    dtype: str = "float32"


class Parameter(msgspec.Struct, forbid_unknown_fields=True):
    shape: list[_Length] | None = None
    dtype: str | None = None
    start: Literal["uniform", "normal", "inf", "-inf"] | float | list[Any] | None = None


class State(Parameter, forbid_unknown_fields=True):
    next: str | None = None


class Slice(msgspec.Struct, forbid_unknown_fields=True):
    id: str
    of: str


class Carry(msgspec.Struct, forbid_unknown_fields=True):
    id: str
    start: str
    next: str


class Body(msgspec.Struct, forbid_unknown_fields=True):
    """One step of a scan."""

    nodes: "list[Node]"
    slices: list[Slice] = []
    carries: list[Carry] = []
    outputs: list[str] = []


class Node(msgspec.Struct, forbid_unknown_fields=True):
    id: str
    op: str
    inputs: list[str | bool | int | float | None] = []
    options: dict[str, Any] = {}
    body: Body | None = None


class Blueprint(msgspec.Struct, forbid_unknown_fields=True):
    """A model as a graph of named ops."""

    format: Literal[1]
    inputs: dict[str, Input]
    nodes: list[Node]
    outputs: Annotated[list[str], msgspec.Meta(min_length=1)]
    parameters: dict[str, Parameter] = {}
    state: dict[str, State] = {}
    output_names: list[str] | None = None
    schema: str | None = msgspec.field(name="$schema", default=None)


def schema() -> dict[str, Any]:
    """The JSON Schema of a blueprint, with the names of the catalogue's ops."""
    found = msgspec.json.schema(Blueprint)
    found["$defs"]["Node"]["properties"]["op"] = {"enum": sorted({*entries(), "scan"})}
    for kind in ("Input", "Parameter", "State"):
        names = [x.name for x in dtypes.SUPPORTED]
        found["$defs"][kind]["properties"]["dtype"] = {"enum": names + [None] * (kind != "Input")}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **found}


def read(source: Mapping[str, Any] | str | os.PathLike[str]) -> Flow:
    data = _parsed(Path(source).expanduser()) if isinstance(source, str | os.PathLike) else source
    if isinstance(data, Mapping):
        if (number := data.get("format")) != FORMAT:
            said = "no format" if number is None else f"the format {shown(number)}"
            raise BlueprintError("format", None, f"The blueprint has {said}. It must be {FORMAT}.")
        if isinstance(nodes := data.get("nodes"), list) and len(nodes) > limits.NODES:
            raise too_many_nodes()
    try:
        return _Reader(msgspec.convert(data, Blueprint)).flow
    except RecursionError:
        raise BlueprintError("limit", None, "The blueprint is nested too deeply.") from None
    except (msgspec.ValidationError, UnicodeError) as error:
        at = re.search(r"\$\.nodes\[(\d+)\]", str(error))
        node = data["nodes"][int(at[1])] if at else None
        name = node.get("id") if isinstance(node, Mapping) else None
        message = f"This is not a blueprint. {str(error)[:400]}."
        raise BlueprintError("format", name if isinstance(name, str) else None, message) from None


def _parsed(path: Path) -> Any:
    with path.open("rb") as file:
        text = file.read(limits.FILE_BYTES + 1)
    if len(text) > limits.FILE_BYTES:
        raise BlueprintError("limit", None, f"{path} is larger than {limits.FILE_BYTES >> 20} MiB.")
    try:
        return json.loads(text, object_pairs_hook=_object)
    except RecursionError:
        raise BlueprintError("limit", None, f"{path} is nested too deeply.") from None
    except BlueprintError:
        raise
    except ValueError as error:
        raise BlueprintError("format", None, f"{path} is not JSON: {error}.") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise BlueprintError("duplicate", None, f"One object has the key {shown(key)} twice.")
    return found


def _flat(nodes: list[Node], scan: str | None) -> Iterator[tuple[Node, str | None]]:
    """Each node, with the id of the scan whose body has it."""
    for node in nodes:
        yield node, scan
        if node.body:
            yield from _flat(node.body.nodes, node.id)


class _Reader:
    def __init__(self, document: Blueprint) -> None:
        self.flow, self._taken = Flow(), set[str]()
        self._results: dict[str, dict[int, str]] = {}
        self._single: set[str] = set()
        sections: dict[Role, Mapping[str, Input | Parameter]] = {
            "data": document.inputs,
            "parameter": document.parameters,
            "state": document.state,
        }
        if sum(map(len, sections.values())) > limits.NODES:
            message = f"A model can declare at most {limits.NODES:,} values."
            raise BlueprintError("limit", None, message)
        for role, section in sections.items():
            for name, given in section.items():
                self._declare(self._claimed(name), role, given)
        nodes = list(_flat(document.nodes, None))
        if len(nodes) > limits.NODES:
            raise too_many_nodes()
        for node, _ in nodes:
            body = node.body or Body([])
            for name in (node.id, *(x.id for x in body.slices), *(x.id for x in body.carries)):
                self._results[self._claimed(name)] = {0: f"{name}.0"}
        for name in self._taken:
            if (owner := re.fullmatch(r"(.*)\.[0-9]+", name)) and owner[1] in self._results:
                message = f"The name {name!r} would also mean a result of node {owner[1]!r}."
                raise BlueprintError("duplicate", name, message)

        wirings = [self._wiring(node) for node, _ in nodes]
        self._read_outputs(document)
        for name, state in document.state.items():
            if state.next is not None:
                self.flow.meet(name, Free(next=self._edge(state.next, name)))
        for (node, scan), (entry, wiring) in zip(nodes, wirings, strict=True):
            results, is_single = self._results[node.id], node.id in self._single
            if entry is SCAN:
                *variables, step = scan_steps(
                    node.id, given=node.options, results=results, **wiring
                )
                self.flow.steps += [replace(x, outputs=self._results[x.id]) for x in variables]
            else:
                step = step_for(node.id, entry, wiring, node.options, results, node.op)
            step = replace(step, is_single=is_single, within=scan)
            for port, edge in step.weights.items():
                if port not in wiring and edge in self._results:
                    raise BlueprintError("duplicate", edge, f"{edge!r} names a weight and a node.")
            self.flow.add(step)

    def _claimed(self, name: str) -> str:
        if checked_name(name) in self._taken:
            raise BlueprintError("duplicate", name, f"Two things are named {name!r}.")
        self._taken.add(name)
        return name

    def _declare(self, name: str, role: Role, given: Input | Parameter) -> None:
        shape = None if given.shape is None else pattern_of(given.shape, name)
        known = {x.name: x for x in dtypes.SUPPORTED}
        if given.dtype is not None and given.dtype not in known:
            message = f"{name!r} has the dtype {shown(given.dtype)}. They are {', '.join(known)}."
            raise refusal("dtype", name, message)
        self.flow.declared.append(Declared(name, shape, known.get(given.dtype or ""), name))
        self.flow.meet(name, Free(role))
        if isinstance(given, Parameter):
            self.flow.start_with(name, given.start)

    def _edge(self, reference: str, user: str | None) -> str:
        if reference in self._results:
            self._single.add(reference)
            return f"{reference}.0"
        if reference in self._taken:
            return reference
        node, _, index = reference.rpartition(".")
        if node in self._results and re.fullmatch("0|[1-9][0-9]{0,8}", index):
            return self._results[node].setdefault(int(index), reference)
        who = f"Node {user!r}" if user else "An output"
        message = f"{who} refers to {shown(reference)}, which is no input and no node."
        hint = suggestion(reference, sorted(self._taken - {user}))
        raise BlueprintError("dangling", user or reference, message + hint)

    def _wiring(self, node: Node) -> tuple[CatalogueEntry, dict[str, Any]]:
        """Inputs fill the op's ports in order, passing over those that an option fills."""
        if node.body or (node.op == "scan" and node.op not in entries()):
            return SCAN, self._body_wiring(node)
        entry = entry_named(node.op, node.id)
        given = [
            self._edge(x, node.id) if isinstance(x, str) else x if x is None else Number(x)
            for x in node.inputs[: limits.NODE_INPUTS + 1]
        ]
        ports = [port for port in entry.inputs if port not in node.options]
        wiring: dict[str, Any] = {}
        for n, port in enumerate(ports[: len(given)]):
            if entry.inputs[port].kind == "many":
                return entry, wiring | {port: tuple(given[n:])}
            wiring[port] = given[n]
        if len(given) > len(ports):
            takes = f"{entry.name} takes {len(ports)}" + f": {', '.join(ports)}" * bool(ports)
            message = f"Node {node.id!r} has {len(node.inputs)} inputs, but {takes}."
            raise BlueprintError("arity", node.id, message)
        return entry, wiring

    def _body_wiring(self, node: Node) -> dict[str, Any]:
        if node.op != "scan" or not node.body or node.inputs:
            message = f"Node {node.id!r}: a scan has a body and no inputs. No other op has a body."
            raise BlueprintError("format", node.id, message)
        edge = self._edge
        return {
            "slices": {x.id: edge(x.of, x.id) for x in node.body.slices},
            "carries": {x.id: (edge(x.start, x.id), edge(x.next, x.id)) for x in node.body.carries},
            "stacked": [edge(x, node.id) for x in node.body.outputs],
        }

    def _read_outputs(self, document: Blueprint) -> None:
        names = document.outputs if document.output_names is None else document.output_names
        if len(names) != len(document.outputs):
            raise BlueprintError("format", None, "output_names must have a name for each output.")
        if len(names) > limits.NODES:
            raise BlueprintError("limit", None, f"A model has at most {limits.NODES:,} outputs.")
        for name, reference in zip(names, document.outputs, strict=True):
            if name in self.flow.outputs:
                raise BlueprintError("duplicate", name, f"Two outputs are named {shown(name)}.")
            self.flow.outputs[name] = self._edge(reference, None)
