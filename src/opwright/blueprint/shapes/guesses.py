"""What to assume when nothing more follows for certain.

An op seldom forces its inputs: what is added to 64 numbers could also be one number. So these come
last, and each is kept only if the op accepts it and gives what is known of its results.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from opwright.blueprint import limits
from opwright.blueprint.errors import BlueprintError
from opwright.blueprint.format.flow import Flow, FlowStep, Foreign
from opwright.blueprint.shapes.facts import Facts, Unknown
from opwright.blueprint.shapes.lengths import EXAMPLE, fixed
from opwright.blueprint.shapes.trial import Assumed, Trial
from opwright.ir import dtypes
from opwright.ir.dtypes import DType

_MOST_TRIALS = 64


class Guesser:
    def __init__(self, flow: Flow, facts: Facts, default: DType) -> None:
        self.facts, self.default = facts, default
        self.data = set(flow.having("data"))
        self.awaited: set[str] = set()
        """What comes from a foreign function will be measured, and needs no guess."""
        for step in flow.steps:
            if isinstance(step.op, Foreign) or not self.awaited.isdisjoint(step.edges):
                self.awaited.update(step.outputs.values())
        self.awaited |= flow.free.keys() - self.data

    def guess(self, step: FlowStep) -> None:
        weights = step.weights.values()
        shapeless = {x for x in step.edges if self.facts.axes(x) is None and x not in weights}
        if shapeless and self.awaited.isdisjoint(shapeless):
            self._guess_ranks(step, sorted(shapeless))
        elif all(self.facts.axes(edge) is not None for edge in step.edges):
            self._adopt(step, self._choice(step) or {})

    def _guess_ranks(self, step: FlowStep, edges: list[str]) -> None:
        """An input with no shape may have as many axes as a result, or as another input."""
        peers = [x for x in step.edges if x not in step.weights.values()]
        others = [*step.outputs.values(), *(peers if self.data.issuperset(edges) else ())]
        shapes = [self.facts.shapes[edge] for edge in edges]
        for rank in dict.fromkeys(len(x) for x in map(self.facts.axes, others) if x is not None):
            for shape in shapes:
                shape.value = [Unknown() for _ in range(rank)]
            # Weights that have no shape yet will be made to fit.
            can_try = all(self.facts.axes(edge) is not None for edge in step.edges)
            if (assumed := self._choice(step) if can_try else {}) is not None:
                for shape in shapes:
                    self.facts.fix(shape, shape.value, step.id)
                self._adopt(step, assumed)
                return
        for shape in shapes:
            shape.value = None

    def _adopt(self, step: FlowStep, assumed: Assumed) -> None:
        for unknown, value in assumed.items():
            if isinstance(value, Unknown):
                self.facts.equate(unknown, value)
            else:
                self.facts.fix(unknown, value, step.id)

    def _choice(self, step: FlowStep) -> Assumed | None:
        """The least that makes the step fit. It is empty if nothing is needed."""
        plain = Trial(self.facts, step, self.default)
        try:
            results = plain.results(None)
        except BlueprintError:
            candidates = self._equalities(step, plain)
        else:
            candidates = self._inverses(step, plain, results)
        kinds = list(self._dtypes(step))
        pairs = (x | y for x in candidates for y in kinds)
        fitting = (x for x in islice(pairs, _MOST_TRIALS) if self._fits(step, x))
        return next((x for x in fitting if self._is_forced(step, x)), None)

    def _is_forced(self, step: FlowStep, assumed: Assumed) -> bool:
        """A length is a mere possibility if the next one fits too, as a kernel's would."""
        for axis, model in assumed.items():
            if isinstance(model, Unknown):
                size = model.value or next(islice(self.facts.names.spare(), limits.AXES, None))
                rest = {x: Unknown(size) for x in (model, *assumed) if assumed.get(x, x) is model}
                for other in (size.plus(n) for n in (-1, 1) if size.at(EXAMPLE) + n > 1):
                    if self._fits(step, {**assumed, **rest, axis: Unknown(other)}):
                        return False
        return True

    def _dtypes(self, step: FlowStep) -> Iterator[dict[Unknown, Any]]:
        data = [edge for edge in step.edges if edge not in step.weights.values()]
        unknown = [self.facts.dtypes[edge] for edge in data if self.facts.dtype(edge) is None]
        wanted = [x for x in map(self.facts.dtype, step.outputs.values()) if x is not None]
        yield {}
        if unknown:
            yield from (dict.fromkeys(unknown, dtype) for dtype in wanted[:1])
            yield from ({x: dtype} for x in unknown for dtype in (dtypes.int64, dtypes.boolean))

    def _equalities(self, step: FlowStep, plain: Trial) -> Iterator[dict[Unknown, Any]]:
        """The op refused lengths that were all different. Which must be the same?"""
        shapes = [(self.facts.axes(edge) or [])[::-1] for edge in step.edges]
        aligned: dict[Unknown, Any] = {}
        for place in range(max(map(len, shapes), default=0)):
            column = [x[place] for x in shapes if place < len(x) and x[place].value != fixed(1)]
            if column:
                model = next((x for x in column if x.value), column[0])
                aligned |= {x: model for x in column if not x.value and x is not model}
        yield {}
        yield from ({axis: model} for axis, model in aligned.items())
        others = {x.value or x: x for shape in shapes for x in shape if x.value != fixed(1)}
        yield from ({x: y} for x in plain.open for y in others.values() if x is not y)
        yield aligned

    def _inverses(
        self, step: FlowStep, plain: Trial, results: list[list[Unknown]]
    ) -> Iterator[dict[Unknown, Any]]:
        """A known length of a result may be linear in one that is unknown, as for a concat."""
        for known, found in self._paired(step, results):
            if known.value and found in plain.derived:
                for axis, spare in plain.open.items():
                    size = plain.derived[found].solved(spare, known.value)
                    if size and not plain.is_open(size):
                        yield {axis: Unknown(size, known.source)}
        yield {}

    def _paired(
        self, step: FlowStep, results: list[list[Unknown]]
    ) -> list[tuple[Unknown, Unknown]]:
        shapes = (
            (self.facts.axes(x), results[n]) for n, x in step.outputs.items() if n < len(results)
        )
        return [pair for known, found in shapes for pair in zip(known or (), found, strict=False)]

    def _fits(self, step: FlowStep, assumed: Assumed) -> bool:
        trial = Trial(self.facts, step, self.default, assumed)
        try:
            results = trial.results(None)
        except BlueprintError:
            return False
        for n, edge in step.outputs.items():
            axes, dtype = self.facts.axes(edge), self.facts.dtype(edge)
            if n >= len(results) or (axes is not None and len(axes) != len(results[n])):
                return False
            if dtype is not None and dtype != trial.outcome.results[n].dtype:
                return False
        return all(
            found.value and known.value.equals(found.value)
            for known, found in self._paired(step, results)
            if known.value and found not in trial.open
        )
