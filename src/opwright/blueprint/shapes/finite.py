"""Refusing a model that cannot give finite numbers, whatever its inputs and weights are."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

import opwright as ow
from opwright.blueprint.errors import BlueprintError
from opwright.blueprint.format.entries import CatalogueEntry
from opwright.blueprint.format.flow import FlowStep, Number
from opwright.blueprint.format.scans import CARRY
from opwright.blueprint.shapes.certainties import Certainty, certainties
from opwright.blueprint.shapes.lengths import EXAMPLE
from opwright.blueprint.shapes.solver import Solution
from opwright.frontend.tensor.trees import leaves
from opwright.frontend.tracing.trace import Trace
from opwright.runtime.context import setting


def check_finite(solution: Solution) -> None:
    """A mask of infinities is fine, until a sum spreads it or it makes an output worthless."""
    known: dict[str, Certainty] = {}
    causes: dict[str, FlowStep] = {}
    for step in solution.live.steps:
        bad = [edge for edge in step.edges if edge in known and known[edge].is_bad]
        cause = causes[bad[0]] if bad else step
        for edge, found in _results(step, solution, known).items():
            known[edge], causes[edge] = found, cause
            if found.is_all_bad and bad and not any(known[x].is_all_bad for x in bad):
                raise BlueprintError(
                    "nonfinite",
                    step.id,
                    f"Node {step.id!r} can give only infinities and NaN, since it mixes in those "
                    f"of node {cause.id!r}. Put softmax, sigmoid, exp or relu between them.",
                )
    for name, edge in solution.flow.outputs.items():
        if (end := known.get(edge)) and end.is_bad and not end.is_mask:
            what = "is never finite" if end.is_all_bad else "always has an infinity or NaN"
            message = f"The output {name!r} {what}, because of node {causes[edge].id!r}."
            raise BlueprintError("nonfinite", causes[edge].id, message)


def _results(
    step: FlowStep, solution: Solution, known: Mapping[str, Certainty]
) -> dict[str, Certainty]:
    """Most steps start from nothing certain, and are not traced."""
    op = step.op
    if not isinstance(op, CatalogueEntry) or op is CARRY or step not in solution.outcomes:
        return {}
    numbers = [x for name, x in step.options.items() if name in op.inputs]
    numbers += [x for wired in step.inputs.values() for x in wired if isinstance(x, Number)]
    is_source = not step.edges or any(x in (0, math.inf, -math.inf) for x in leaves(numbers))
    is_source |= op.function in (ow.top_k, ow.zeros_like)
    if not is_source and known.keys().isdisjoint(step.edges):
        return {}
    trace, given = Trace(op.name), dict[Any, Certainty]()

    def stand_in(edge: str) -> Any:
        shape, dtype = solution.facts.shape(edge) or (), solution.facts.dtype(edge)
        assert dtype is not None
        x = trace.input(tuple(n.at(EXAMPLE) for n in shape), dtype)
        given.update({x._node: known[edge]} if edge in known else {})
        return x

    named = solution.facts.named
    arguments = step.arguments(stand_in, lambda name: named[name].root.value.at(EXAMPLE), True)
    with setting("autocast", None):
        results = trace.run(op.call, (arguments,), {}, gradients=False).nodes
    found = certainties(results, given)
    if op.function is ow.top_k and results[0].ndim:
        # Which entries it masks depends on the data, so its core ops cannot tell that some are.
        axis = arguments.get("axis", -1) % results[0].ndim
        if arguments["k"] < results[0].shape[axis]:
            found = [found[0] or Certainty(np.array([-math.inf]), frozenset({axis}), step)]
    return {edge: x for n, edge in step.outputs.items() if (x := found[n])}
