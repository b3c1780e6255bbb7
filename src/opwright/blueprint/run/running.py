"""Computing a solved model: its steps as fused runs, its first weights, and its inputs' checks."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

from opwright.blueprint.errors import BlueprintError, refusal
from opwright.blueprint.format.entries import CatalogueEntry
from opwright.blueprint.format.flow import Flow, FlowStep, Foreign, needs, reads
from opwright.blueprint.format.scans import CARRY, SCAN, SLICE, enclosing
from opwright.blueprint.run.scans import Values, scanned
from opwright.blueprint.shapes.outcomes import code_of
from opwright.blueprint.shapes.solver import Solution
from opwright.errors import Error, ShapeError
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tensor.trees import leaves
from opwright.frontend.tracing.primitive import Primitive
from opwright.frontend.tracing.trace import Stream, active

_KEYS_PER_RUN = 1 << 32


class Run(NamedTuple):
    """Neighbouring steps of the catalogue, as one primitive over the edges that they read."""

    inputs: list[str]
    outputs: list[str]
    op: Primitive


def stages(flow: Flow) -> list[Run | FlowStep]:
    """Each step runs as early as it can, so there is one run between two foreign functions."""
    levels: dict[FlowStep, int] = {}
    for step, sources in needs(flow, with_bodies=True).items():
        levels[step] = max((levels[x] + isinstance(x.op, Foreign) for x in sources), default=0)
    for step, scans in enclosing(flow).items():
        levels[step] = levels[scans[0] if scans else step]
    groups: dict[tuple[int, bool], list[FlowStep]] = {}
    for step in flow.steps:
        groups.setdefault((levels[step], isinstance(step.op, Foreign)), []).append(step)
    places, found = flow.places(), list[Run | FlowStep]()
    wanted = {*flow.outputs.values(), *(x.next for x in flow.free.values() if x.next)}
    wanted |= {edge for step in flow.steps for edge in step.updated}
    for (level, is_foreign), steps in sorted(groups.items(), reverse=True):
        read = dict.fromkeys(edge for step in steps for edge in reads(step, places))
        made = [edge for step in steps for edge in step.outputs.values()]
        if is_foreign:
            found += reversed(steps)
        else:
            changed = dict.fromkeys([*made, *(edge for step in steps for edge in step.updated)])
            inputs, outputs = list(read.keys() - made), [x for x in changed if x in wanted]
            inputs.sort(key={edge: n for n, edge in enumerate(read)}.__getitem__)
            found.append(_fused(steps, inputs, outputs or made[-1:], places, level))
        wanted.update(read)
    return found[::-1]


def _fused(
    steps: list[FlowStep],
    inputs: list[str],
    outputs: list[str],
    places: Mapping[str, tuple[str, int]],
    level: int,
) -> Run:
    bodies = defaultdict[str | None, list[FlowStep]](list)
    for step in steps:
        bodies[step.within].append(step)

    def computed(body: Sequence[FlowStep], values: Values, training: bool) -> Values:
        def length_of(name: str) -> int:
            return int(values[places[name][0]].shape[places[name][1]])

        for step in (x for x in body if x.op not in (SLICE, CARRY)):
            if step.op is SCAN:
                own = bodies[step.id]
                run_body = partial(computed, own, training=training)
                compute = partial(scanned, step, own, values, length_of, run_body)
            else:
                assert isinstance(step.op, CatalogueEntry)
                compute = partial(
                    step.op.call, step.arguments(values.__getitem__, length_of, training)
                )
            results = _results(step, compute)
            values |= {edge: results[n] for n, edge in step.outputs.items()}
        return values

    def model(*arrays: Array, training: bool, shares_key: bool = False) -> list[Array]:
        trace = active()
        # Runs that are given the same key must not draw the same numbers.
        stream = shares_key and Stream(trace.random_key() + level * _KEYS_PER_RUN)
        with trace.drawing_from(stream) if stream else nullcontext():
            values = computed(bodies[None], dict(zip(inputs, arrays, strict=True)), training)
        return [values[edge] for edge in outputs]

    return Run(inputs, outputs, Primitive(model))


def _results(step: FlowStep, compute: Callable[[], Any]) -> list[Array]:
    try:
        return [x for x in leaves(compute()) if isinstance(x, Tensor)]
    except BlueprintError:
        raise
    except Error as error:
        raise refusal(
            code_of(error), step.id, f"Node {step.id!r} fails. {error.message}"
        ) from error


class Contract:
    """What was declared of the arrays that a caller passes. What was only guessed is not asked."""

    def __init__(self, solution: Solution) -> None:
        flow = solution.flow
        self.shapes: dict[str, list[Any]] = {}
        self.dtypes = {x.edge: x.dtype for x in flow.declared if x.dtype and x.edge in flow.free}
        for x in flow.declared:
            if x.edge in flow.free and x.shape is not None:
                solved = solution.pattern(x.edge) or ()
                known = self.shapes.setdefault(x.edge, [None] * len(solved))
                for axis in (n for n, length in enumerate(x.shape) if length is not None):
                    known[axis] = solved[axis]
        for edge in (x for x, free in flow.free.items() if free.role != "data"):
            if (shape := solution.pattern(edge)) is not None:
                self.shapes[edge] = list(shape)

    def check_shapes(self, shapes: Mapping[str, Sequence[int]]) -> None:
        seen: dict[str, tuple[int, str]] = {}
        for key, shape in shapes.items():
            if (wanted := self.shapes.get(key)) is None:
                continue
            pairs = list(zip(wanted, shape, strict=False))
            if len(wanted) != len(shape) or any(type(x) is int and x != n for x, n in pairs):
                text = ", ".join("?" if x is None else str(x) for x in wanted)
                raise ShapeError(f"{key!r} must have the shape [{text}], not {list(shape)}.")
            for name, length in (x for x in pairs if isinstance(x[0], str)):
                known, source = seen.setdefault(name, (length, key))
                if known != length:
                    raise ShapeError(f"{name!r} is {known} in {source!r}, but {length} in {key!r}.")
