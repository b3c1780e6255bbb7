"""Choosing, for one backend, what computes each layer that only has a key."""

from collections.abc import Collection
from dataclasses import replace

from opwright.blueprint.builder.layers import matched
from opwright.blueprint.errors import BlueprintError
from opwright.blueprint.format.entries import CatalogueEntry, entries
from opwright.blueprint.format.flow import Flow, FlowStep, Foreign, in_order
from opwright.blueprint.format.scans import check_bodies
from opwright.blueprint.format.steps import step_for
from opwright.blueprint.run.backends import REGISTERED

_DEEPEST = 32


def lowered(flow: Flow, backend: str | None, depth: int = 0) -> Flow:
    """The backend's own function comes first, then `create_model`, then the catalogue's op."""
    found = replace(flow.copy(), steps=[])
    made = flow.producers()
    for step in flow.steps:
        if isinstance(step.op, CatalogueEntry) or backend in REGISTERED.get(step.op.name, ()):
            found.steps.append(step)
        elif (model := step.op.layer.create_model()) is not None:
            if depth == _DEEPEST:
                message = f"create_model of {step.op.name!r} keeps making more of itself."
                raise BlueprintError("limit", step.id, message)
            _inline(found, step, step.op, lowered(model._flow(), backend, depth + 1))
        elif (entry := entries().get(step.op.name)) and (
            # A key that some backend has a function for may mean something else than our op.
            entry.is_users or step.op.name not in REGISTERED
        ):
            found.add(_catalogued(step, step.op, entry))
        else:
            found.steps.append(step)
    found.free = {
        edge: x._replace(role=x.role or "data")
        for edge, x in found.free.items()
        if edge not in made
    }
    return found


def ordered(flow: Flow) -> Flow:
    check_bodies(flow)
    return replace(flow, steps=in_order(flow))


def check_computable(flow: Flow, backend: str | None) -> None:
    for step in flow.steps:
        if isinstance(step.op, Foreign) and backend not in (
            having := REGISTERED.get(step.op.name, {})
        ):
            where = f"no function on {backend}" if backend else "no definition in Opwright's ops"
            others = f" It has one on {' and '.join(having)}." if having else ""
            advice = f"Call {backend}.register_primitive" if backend else "Compile it for a backend"
            raise BlueprintError(
                "backend",
                step.id,
                f"Node {step.id!r} is {step.op.name!r}, which has {where}.{others} {advice}, "
                "define create_model, or write it as an ow.primitive.",
            )


def _inline(flow: Flow, step: FlowStep, op: Foreign, inner: Flow) -> None:
    ports = op.layer._outputs
    outputs = _by_name_or_alone(ports, inner.outputs)
    edges = {port: x for port, x in step.inputs.items() if isinstance(x, str)}
    fed = _by_name_or_alone(list(step.inputs), inner.having("data"))
    edges |= {x: edges[port] for port, x in fed.items()}
    for port in inner.having("data"):
        if port in step.options:
            inner.free.pop(port)
            inner.constant(port, step.options[port], None)
    loose = [x for x in inner.having("data") if x not in edges] + [
        x for x in ports if x not in outputs
    ]
    if loose:
        message = f"Node {step.id!r} and the model that it creates do not both have {loose[0]!r}."
        raise BlueprintError("wiring", step.id, message)
    results = {inner.outputs[outputs[port]]: step.outputs[n] for n, port in enumerate(ports)}
    first = len(flow.steps)
    flow.absorb(inner, f"{step.id}.", edges | results, step.within)
    flow.steps[first:] = [
        replace(x, scopes=x.scopes[:-1] + step.scopes) for x in flow.steps[first:]
    ]


def _by_name_or_alone(ours: list[str], theirs: Collection[str]) -> dict[str, str]:
    if len(ours) == len(theirs) == 1:
        return {ours[0]: next(iter(theirs))}
    return {port: port for port in ours if port in theirs}


def _catalogued(step: FlowStep, op: Foreign, entry: CatalogueEntry) -> FlowStep:
    names = matched(entry, {port: port in op.layer._inputs for port in op.ports})
    if odd := [port for port in step.inputs if names[port] not in entry.inputs]:
        message = f"Node {step.id!r} has the port {odd[0]!r}, which {entry.name} does not take."
        raise BlueprintError("arity", step.id, message)
    wiring = {
        names[port]: (x,) if entry.inputs[names[port]].kind == "many" else x
        for port, x in step.inputs.items()
    }
    options = {names[port]: x for port, x in step.options.items()}
    if options.get("training") is True:  # As for a function, inference must turn it off.
        del options["training"]
    made = step_for(step.id, entry, wiring, options, step.outputs, op.name)
    return replace(made, scopes=step.scopes, within=step.within)
