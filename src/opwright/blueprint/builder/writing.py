"""A solved model as JSON data, in the format that `format/document.py` reads."""

import math
from collections import Counter
from typing import Any

import numpy as np

from opwright.blueprint.errors import BlueprintError, shown
from opwright.blueprint.format import options
from opwright.blueprint.format.document import FORMAT
from opwright.blueprint.format.entries import CatalogueEntry, entries
from opwright.blueprint.format.flow import FlowStep, Number
from opwright.blueprint.format.scans import STRUCTURE, nested
from opwright.blueprint.shapes.solver import Solution
from opwright.errors import DTypeError
from opwright.frontend.tensor.trees import leaves, map_leaves


def written(solution: Solution, steps: list[FlowStep]) -> dict[str, Any]:
    """`steps` are those of the solution, in the order in which to list them."""
    flow, references = solution.flow, {edge: edge for edge in solution.flow.free}
    for step in steps:
        is_single = solution.is_single(step)
        references |= {
            x: step.id if is_single else f"{step.id}.{n}" for n, x in step.outputs.items()
        }
    uses = Counter(edge for step in steps for edge in step.edges)
    spoken_of = {x.edge for x in flow.declared} | {*flow.outputs.values()}
    implied = {
        edge
        for step in steps
        for port, edge in step.weights.items()
        if edge == f"{step.id}.{port}" and edge in flow.free and edge not in spoken_of
        if uses[edge] == 1 and flow.free[edge].start is None
    }
    document: dict[str, Any] = {"format": FORMAT, "inputs": {}}
    for edge, free in flow.free.items():
        if edge not in implied:
            section = {"data": "inputs", "parameter": "parameters"}.get(free.role or "", "state")
            document.setdefault(section, {})[edge] = _declaration(solution, edge, references)
    document["nodes"] = nested(
        _node(solution, step, references, implied) | {"within": step.within} for step in steps
    )
    document["outputs"] = [references[edge] for edge in flow.outputs.values()]
    if document["outputs"] != list(flow.outputs):
        document["output_names"] = list(flow.outputs)
    return document


def _declaration(solution: Solution, edge: str, references: dict[str, str]) -> dict[str, Any]:
    free, shape = solution.flow.free[edge], solution.pattern(edge)
    plain = [x if type(x) is int or x in solution.names.lengths else None for x in shape or ()]
    found = {"shape": None if shape is None else plain, "dtype": str(solution.facts.dtype(edge))}
    if isinstance(free.start, np.ndarray) and free.start.dtype.kind == "c":
        raise DTypeError(f"JSON cannot hold the complex numbers of {edge!r}.")
    if free.start is not None:
        found["start"] = options.as_json(np.asarray(free.start).tolist())
    return found | ({"next": references[free.next]} if free.next else {})


def _node(
    solution: Solution, step: FlowStep, references: dict[str, str], implied: set[str]
) -> dict[str, Any]:
    assert isinstance(step.op, CatalogueEntry)
    if step.op in STRUCTURE:
        given = {k: x for k, x in solution.options(step).items() if x is not None}
        ports = map_leaves(references.__getitem__, options.as_json(list(step.inputs.values())))
        return {"id": step.id, "op": step.op, "inputs": ports, "options": given}
    if step.spelling in entries() and not step.op.is_registered:
        message = f"The op of node {step.id!r} is not the catalogue's {step.spelling!r}."
        raise BlueprintError("unknown_op", step.id, f"{message} Register it under another name.")
    fixed = solution.options(step)
    if step.weights and implied.issuperset(step.weights.values()):
        sizes = solution.sizes.get(step, {}).items()
        fixed |= {name: x.root.value.number for name, x in sizes if x.root.value}
    inputs: list[Any] = []
    for port in step.op.inputs:
        wired = step.inputs.get(port)
        if isinstance(wired, tuple):
            inputs += [x.value if isinstance(x, Number) else references[x] for x in wired]
        elif wired is not None:
            inputs.append(None if wired in implied else references[wired])
        elif port in fixed and type(x := fixed[port]) in (int, float) and math.isfinite(x):
            inputs.append(fixed.pop(port))
        elif port in fixed and fixed[port] is None and step.op.inputs[port].kind == "weight":
            fixed[port] = False
        elif port not in fixed:
            inputs.append(None)
    while inputs and inputs[-1] is None:
        inputs.pop()
    if odd := [x for x in leaves(fixed) if not isinstance(x, int | float | str | None)]:
        raise DTypeError(f"JSON cannot hold {shown(odd[0])}, an option of node {step.id!r}.")
    node = {"id": step.id, "op": step.spelling, "inputs": inputs}
    return node | ({"options": {k: options.as_json(x) for k, x in fixed.items()}} if fixed else {})
