"""A scan as flat steps, so that shapes, weights and hashes need no second mechanism.

    "body": {"slices": [row of x], "carries": [h from h0 to y], "nodes": [y], "outputs": [y]}
    ->  row = SLICE(x);  h = CARRY(h0);  y = ...;  scan = SCAN(x, h, y, y)

Each step but the last is `within` the scan. The three ops here only give shapes: `run/scans.py`
computes the loop.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import opwright as ow
from opwright.blueprint import limits
from opwright.blueprint.errors import BlueprintError
from opwright.blueprint.format import options
from opwright.blueprint.format.entries import entry_for
from opwright.blueprint.format.flow import Flow, FlowStep, Foreign, reads
from opwright.errors import ArgumentError, DTypeError, ShapeError
from opwright.frontend.tensor.tensor import Array
from opwright.frontend.tracing.trace import node_of, wrap
from opwright.ops.checks import at_least, one_axis
from opwright.ops.scan import with_steps_at


def _slice(x: Array, axis: int = 0) -> Array:
    axis = one_axis("scan", axis, x.shape)
    if x.shape[axis] == 0:
        return ow.zeros(x.shape[:axis] + x.shape[axis + 1 :], x.dtype)
    return x[(slice(None),) * axis + (0,)]


def _carry(x: Array) -> Array:
    return x


def _scan(
    sequences: Sequence[Array],
    carries: Sequence[Array],
    following: Sequence[Array],
    stacked: Sequence[Array],
    axis: int = 0,
    length: int | None = None,
    reverse: bool = False,
    checkpoint_every: int | None = None,
) -> list[Array]:
    if checkpoint_every is not None:
        at_least("scan", "checkpoint_every", checkpoint_every, 1)
    for x, y in zip(carries, following, strict=True):
        if x.dtype != y.dtype:
            raise DTypeError(f"A carry must keep its dtype, but {x.dtype} becomes {y.dtype}.")
    count = step_count([x.shape for x in sequences], axis, length)
    stacks = (ow.broadcast_to(y[None], (count, *y.shape)) for y in stacked)
    return [*following, *(wrap(with_steps_at(node_of(y), axis)) for y in stacks)]


SLICE, CARRY = entry_for("slice", _slice), entry_for("carry", _carry)
SCAN = entry_for("scan", _scan)
STRUCTURE = (SLICE, CARRY, SCAN)


def step_count(shapes: Sequence[Sequence[int]], axis: int, length: int | None) -> int:
    counts = [x[one_axis("scan", axis, tuple(x))] for x in shapes]
    counts += [] if length is None else [at_least("scan", "length", length, 0)]
    if not counts:
        raise ArgumentError("A scan needs something to slice, or the option 'length'.")
    if any(n != counts[0] for n in counts):
        raise ShapeError(f"A scan needs one length on axis {axis}, but has {counts}.")
    return counts[0]


def scan_steps(
    node: str,
    slices: Mapping[str, str],
    carries: Mapping[str, tuple[str, str]],
    stacked: Sequence[str],
    given: Mapping[str, Any],
    results: dict[int, str],
) -> list[FlowStep]:
    """The variables, by id, and last the scan. A carry has the edges of its start and its next."""
    if not carries and not stacked:
        raise BlueprintError("arity", node, f"Node {node!r} has no carry and no output.")
    if ports := given.keys() & SCAN.inputs.keys():
        raise BlueprintError("option", node, f"Node {node!r} has no option {min(ports)!r}.")
    fixed = options.checked(node, SCAN, given)
    variables = [(SLICE, x, y, {"axis": fixed.get("axis", 0)}) for x, y in slices.items()]
    variables += [(CARRY, x, start, {}) for x, (start, _) in carries.items()]
    inputs: Any = {
        "sequences": tuple(slices.values()),
        "carries": tuple(f"{name}.0" for name in carries),
        "following": tuple(following for _, following in carries.values()),
        "stacked": tuple(stacked),
    }
    if sum(map(len, inputs.values())) > limits.NODE_INPUTS:
        message = f"Node {node!r} has more than {limits.NODE_INPUTS} inputs."
        raise BlueprintError("limit", node, message)
    return [
        *(
            FlowStep(name, op, {"x": edge}, own, {0: f"{name}.0"}, op.name, within=node)
            for op, name, edge, own in variables
        ),
        FlowStep(node, SCAN, inputs, fixed, results, "scan"),
    ]


def enclosing(flow: Flow) -> dict[FlowStep, tuple[FlowStep, ...]]:
    """For each step, the scans that it is inside, the outermost first."""
    scans = {step.id: step for step in flow.steps if step.op is SCAN}

    def around(step: FlowStep) -> tuple[FlowStep, ...]:
        return () if step.within is None else (*around(scans[step.within]), scans[step.within])

    return {step: around(step) for step in flow.steps}


def check_bodies(flow: Flow) -> None:
    """A value of a body exists only inside it, and a body changes nothing outside."""
    scans = enclosing(flow)
    if not any(scans.values()):
        return
    producers, places = flow.producers(), flow.places()

    def check(user: str, edges: Iterable[str], visible: Sequence[FlowStep]) -> None:
        for source in (producers[x] for x in edges if x in producers):
            if source.within is not None and scans[source][-1] not in visible:
                raise BlueprintError(
                    "dangling",
                    user,
                    f"{user!r} refers to {source.id!r}, which exists only inside the scan "
                    f"{source.within!r}. Make it one of that body's outputs.",
                )

    for step, around in scans.items():
        check(step.id, reads(step, places), (*around, step))
        if step.op in (SLICE, CARRY):
            check(step.id, step.edges, around[:-1])
        if len(around) > limits.NESTED_SCANS:
            message = f"Scans can be nested at most {limits.NESTED_SCANS} deep."
            raise BlueprintError("limit", step.id, message)
        if around and step.updated:
            message = f"Node {step.id!r} cannot update {step.updated[0]!r} inside a scan."
            raise BlueprintError("wiring", step.id, f"{message} Use a carry, or layer_norm.")
        if around and isinstance(step.op, Foreign):
            message = f"Node {step.id!r} is in a scan, so it must be written in Opwright's ops."
            raise BlueprintError("backend", step.id, message)
    for name, edge in (*flow.outputs.items(), *((x, y.next) for x, y in flow.free.items())):
        check(name, [edge or ""], ())


def nested(nodes: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Flat nodes as a document has them. A variable's op is its entry, and so is a scan's.

    A node may say what it is `within`, and a scan has a list of inputs for each of its ports.
    """
    members = defaultdict[str | None, list[dict[str, Any]]](list)
    for node in map(dict, nodes):
        members[node.pop("within", None)].append(node)

    def written(node: dict[str, Any]) -> dict[str, Any]:
        if node["op"] is not SCAN:
            return node
        sequences, carries, following, stacked = node.pop("inputs")
        own = members[node["id"]]
        starts = {x["id"]: x["inputs"][0] for x in own if x["op"] is CARRY}
        slices = [{"id": x["id"], "of": x["inputs"][0]} for x in own if x["op"] is SLICE]
        # A sequence that the body never reads still says how many steps there are.
        unread = [x for x in dict.fromkeys(sequences) if x not in {y["of"] for y in slices}]
        slices += [{"id": f"{node['id']}_unread_{n}", "of": x} for n, x in enumerate(unread)]
        body = {
            "slices": slices,
            "carries": [
                {"id": x, "start": starts[x], "next": y}
                for x, y in zip(carries, following, strict=True)
            ],
            "nodes": [written(x) for x in own if x["op"] not in (SLICE, CARRY)],
            "outputs": stacked,
        }
        return node | {"op": "scan", "body": body}

    return list(map(written, members[None]))
