"""An op as a constraint: trace it with symbols for what is unknown, and see where they go."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, cast

from opwright.blueprint.errors import BlueprintError, refusal
from opwright.blueprint.format.entries import CatalogueEntry
from opwright.blueprint.format.flow import FlowStep
from opwright.blueprint.shapes.facts import Facts, Unknown
from opwright.blueprint.shapes.lengths import EXAMPLE, Length, examples, read_off
from opwright.blueprint.shapes.outcomes import Form, Outcome, code_of, outcome, text_of
from opwright.errors import Error
from opwright.ir import dtypes
from opwright.ir.assumptions import Assumptions, assuming
from opwright.ir.dtypes import DType
from opwright.ir.sizes import sized, terms_of

Probe: TypeAlias = Callable[[FlowStep, Mapping[str, Any]], Outcome]
"""Runs a foreign function."""
Assumed: TypeAlias = Mapping[Unknown, Any]
"""For some unknowns, another one to equal or a dtype."""

Pick: TypeAlias = Callable[[Unknown], int]
Shapes: TypeAlias = Sequence[Sequence[int | None]]


class Trial:
    outcome: Outcome
    """Of the op, once `results` has returned."""

    def __init__(
        self, facts: Facts, step: FlowStep, default: DType, assumed: Assumed | None = None
    ) -> None:
        self.facts, self.step, self.default, self.assumed = facts, step, default, assumed or {}
        self.open: dict[Unknown, Length] = {}
        """The unknown lengths that it has read, and their symbols."""
        self.derived: dict[Unknown, Length] = {}
        """Lengths of results that depend on those."""
        self._spare = facts.names.spare()
        self._sources: dict[Length, str] = {}

    def weights(self, sizes: Mapping[str, Unknown]) -> dict[str, list[Unknown]]:
        """The usual shape of each weight's port."""
        step, entry = self.step, self.step.op
        assert isinstance(entry, CatalogueEntry) and entry.weights
        rule = entry.weights

        def run(pick: Pick) -> Shapes:
            given = {name: x.default for name, x in entry.options.items()} | step.options
            given |= {port: () for port in entry.inputs if port in step.options}
            for port, edge in step.inputs.items():
                if port not in rule.starts and isinstance(edge, str):
                    given[port] = tuple(map(pick, self.facts.axes(edge) or ()))
            try:
                return rule.shapes(given | {name: pick(x) for name, x in sizes.items()})
            except (Error, KeyError, TypeError) as error:
                raise refusal(code_of(error), None, text_of(error)) from error

        return dict(zip(rule.starts, self._solved(run), strict=True))

    def results(self, probe: Probe | None) -> list[list[Unknown]]:
        step = self.step

        def run(pick: Pick) -> Shapes:
            def form(edge: str) -> Form:
                return Form(tuple(map(pick, self.facts.axes(edge) or ())), self.dtype(edge))

            arguments = step.arguments(form, lambda name: pick(self.facts.named[name]), True)
            if isinstance(step.op, CatalogueEntry):
                found.append(outcome(step.op, arguments))
            else:
                assert probe
                found.append(probe(step, arguments))
            return [x.shape for x in found[-1].results]

        found: list[Outcome] = []
        shapes = self._solved(run, takes_symbols=isinstance(step.op, CatalogueEntry))
        self.outcome = found[0]
        return shapes

    def dtype(self, edge: str) -> DType:
        """A weight follows the first float that it meets."""
        unknown = self.facts.dtypes[edge]
        if (found := self.assumed.get(unknown, unknown.value)) is not None:
            return found  # type: ignore[no-any-return]
        weights = self.step.weights.values()
        data = (self.dtype(x) for x in self.step.edges if x not in weights and edge in weights)
        return next((dtypes.real_of(x) for x in data if dtypes.is_inexact(x)), self.default)

    def is_open(self, length: Length) -> bool:
        """Whether it depends on an unknown one."""
        return any(x.symbols & length.symbols for x in self.open.values())

    def _solved(
        self, run: Callable[[Pick], Shapes], takes_symbols: bool = True
    ) -> list[list[Unknown]]:
        """With symbols, unless the code fixes one, as `len(x)` does, or fails on them."""
        assumptions, hints = Assumptions(EXAMPLE, is_exact=True), []
        if takes_symbols:
            try:
                with assuming(assumptions):
                    shapes = run(lambda x: sized(self._length(x).terms))
            except BlueprintError as error:
                if error.code == "limit" or not self._symbolic():
                    raise
            else:
                found = [[n if n is None else Length(terms_of(n)) for n in x] for x in shapes]
                if not assumptions.solved:
                    return self._axes(found)
                hints = [n for shape in found for n in shape if n]
        runs = {EXAMPLE: run(lambda x: self._length(x).at(EXAMPLE))}
        for values in examples(self._symbolic())[1:]:
            runs[values] = run(lambda x: self._length(x).at(values))  # noqa: B023
        if len({tuple(map(len, x)) for x in runs.values()}) > 1:
            raise BlueprintError("shape", None, "Its number of results or axes is not fixed.")
        names = None if self.open else self.facts.names
        return self._axes(read_off(runs, [*self._symbolic(), *hints], names))

    def _symbolic(self) -> list[Length]:
        return [x for x in (*self._sources, *self.open.values()) if x.number is None]

    def _length(self, axis: Unknown) -> Length:
        axis = self.assumed.get(axis.root, axis).root
        if axis.value:
            self._sources.setdefault(length := axis.value, axis.source)
            return cast(Length, length)
        if axis not in self.open:
            if (spare := next(self._spare, None)) is None:
                raise BlueprintError("limit", None, "Too many of its lengths are unknown.")
            self.open[axis] = spare
        return self.open[axis]

    def _axes(self, shapes: Iterable[Sequence[Length | None]]) -> list[list[Unknown]]:
        same = {length: axis for axis, length in self.open.items()}

        def axis(length: Length | None) -> Unknown:
            if length is None:
                return Unknown()
            if not self.is_open(length):
                return Unknown(length, self._sources.get(length, self.step.id))
            if length not in same:
                self.derived[same.setdefault(length, Unknown())] = length
            return same[length]

        return [list(map(axis, shape)) for shape in shapes]
