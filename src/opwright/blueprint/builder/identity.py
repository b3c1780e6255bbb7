"""A hash of what a model computes, whatever its parts are called and however they are listed."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

from opwright.blueprint.format.entries import CatalogueEntry
from opwright.blueprint.format.flow import FlowStep, Number
from opwright.blueprint.format.scans import SCAN
from opwright.blueprint.run.parameters import starts
from opwright.blueprint.shapes.lengths import Names
from opwright.blueprint.shapes.solver import Solution
from opwright.frontend.tensor.trees import map_leaves
from opwright.runtime.array_libraries import library_of


def digest(solution: Solution) -> str:
    """Values are numbered as a walk from the outputs meets them.

    Hashing each node from its inputs' hashes would not do: it cannot tell one layer used twice from
    two layers with weights of their own.
    """
    walk = _Walk(solution)
    flow = solution.live
    # Inputs are passed by position or by key, so both orders count.
    inputs = walk.visit(flow.having("data")), walk.visit(sorted(flow.having("data")))
    outputs = walk.visit(flow.outputs.values())
    # What only has effects has no order of its own.
    shapes = walk.shapes()
    for step in sorted(flow.steps, key=lambda step: shapes[step]):
        walk.visit(step.outputs.values())
    walk.visit(sorted(flow.free, key=lambda edge: _hashed(walk.free(edge))))
    return _hashed([inputs, outputs, walk.lines])


def _hashed(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()


class _Walk:
    def __init__(self, solution: Solution) -> None:
        self.solution, self.flow = solution, solution.live
        self.results = {x: (step, n) for step in self.flow.steps for n, x in step.outputs.items()}
        self.scans = {x.id: x.outputs[0] for x in self.flow.steps if x.op is SCAN}
        self.numbers: dict[str | FlowStep, int] = {}
        self.starts = starts(solution)
        self.lines: list[Any] = []
        self.names = Names(solution.names.unit)
        axes = (
            x.value for edge in self.flow.having("data") for x in solution.facts.axes(edge) or ()
        )
        named = solution.names.lengths.values()
        in_order = dict.fromkeys(x for x in (*axes, *named) if x in named)
        self.names.lengths = {f"n{n}": x for n, x in enumerate(in_order)}

    def visit(self, edges: Iterable[str]) -> list[Any]:
        pending: list[str | FlowStep] = []

        def number(edge: str) -> Any:
            item, index = self.results.get(edge, (edge, 0))
            if item not in self.numbers:
                self.numbers[item] = len(self.numbers)
                pending.append(item)
            return self.numbers[item], index

        found = list(map(number, edges))
        for item in pending:
            if isinstance(item, FlowStep):
                self.lines.append([self.step(item), self.inputs(item, number)])
                if item.within is not None:
                    self.lines[-1].append(number(self.scans[item.within]))
            else:
                following = self.flow.free[item].next
                self.lines.append([self.free(item), following and number(following)])
        return found

    def shapes(self) -> dict[FlowStep, str]:
        """A hash of all that lies behind each step."""
        found: dict[FlowStep, str] = {}

        def behind(edge: str) -> Any:
            if edge in self.results:
                return found[self.results[edge][0]], self.results[edge][1]
            return self.numbers.get(edge), self.free(edge)

        for step in self.flow.steps:
            if step in self.numbers:
                found[step] = str(self.numbers[step])
            else:
                found[step] = _hashed([self.step(step), self.inputs(step, behind)])
        return found

    def inputs(self, step: FlowStep, describe: Any) -> Any:
        return {
            port: describe(x)
            if isinstance(x, str)
            else [repr(y.value) if isinstance(y, Number) else describe(y) for y in x]
            for port, x in sorted(step.inputs.items())
        }

    def step(self, step: FlowStep) -> Any:
        options = self.solution.options(step, self.names)
        if isinstance(step.op, CatalogueEntry):
            # Once it is solved, its weights' shapes say what their options did.
            own = step.op.parameters if step in self.solution.outcomes else options
            defaults = {
                name: x.default for name, x in step.op.options.items() if name != "training"
            }
            options = {
                name: x
                for name, x in options.items()
                if name in own and not (name in defaults and x == defaults[name])
            }
            if step.op.is_users and not step.op.is_registered:  # Its name could be anyone's.
                found = self.solution.outcomes.get(step)
                options["traced as"] = found.digest if found else id(step.op.function)
        return step.op.name, map_leaves(_plain, options)

    def free(self, edge: str) -> Any:
        free, axes = self.flow.free[edge], self.solution.facts.axes(edge)
        shape = None if axes is None else [x.value and self.names.describe(x.value) for x in axes]
        start = None if free.role == "data" else self.starts[edge][0]
        return free.role, shape, str(self.solution.facts.dtype(edge)), _plain(start)


def _plain(value: Any) -> Any:
    return library.to_numpy(value).tolist() if (library := library_of(value)) else value
