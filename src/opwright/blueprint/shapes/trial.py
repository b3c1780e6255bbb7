"""An op as a constraint: trace it with stand-ins for what is unknown, and see where they go."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from opwright.blueprint.errors import BlueprintError, refusal
from opwright.blueprint.format.entries import CatalogueEntry
from opwright.blueprint.format.flow import FlowStep
from opwright.blueprint.format.sizes import Size
from opwright.blueprint.shapes.facts import Facts, Unknown
from opwright.blueprint.shapes.outcomes import Form, Outcome, code_of, outcome, text_of
from opwright.errors import Error
from opwright.ir import dtypes
from opwright.ir.dtypes import DType

Probe: TypeAlias = Callable[[FlowStep, Mapping[str, Any]], Outcome]
"""Runs a foreign function."""
Assumed: TypeAlias = Mapping[Unknown, Any]
"""For some unknowns, another one to equal or a dtype."""

# Which of its pair each named length, and each unknown one, takes. The third run changes only
# the unknown ones, and so shows what depends on them.
_RUNS = ((0, 0), (1, 1), (0, 1))


class Trial:
    def __init__(
        self, facts: Facts, step: FlowStep, default: DType, assumed: Assumed | None = None
    ) -> None:
        self.facts, self.step, self.default, self.assumed = facts, step, default, assumed or {}
        self.open: dict[Unknown, Size] = {}
        """The unknown lengths that it has read, and their stand-ins."""
        self.derived: dict[Unknown, tuple[int, ...]] = {}
        """Lengths of results that depend on those, and what they were in each run."""
        self.outcomes: list[Outcome] = []
        self._spare = facts.names.spare()
        self._sources: dict[Size, str] = {}

    def weights(self, sizes: Mapping[str, Unknown]) -> dict[str, list[Unknown]]:
        """The usual shape of each weight's port."""
        step, entry = self.step, self.step.op
        assert isinstance(entry, CatalogueEntry) and entry.weights
        rule = entry.weights

        def run(pick: Callable[[Unknown], int]) -> Any:
            given = {name: x.default for name, x in entry.options.items()} | step.options
            given |= {port: () for port in entry.inputs if port in step.options}
            for port, edge in step.inputs.items():
                if port not in rule.starts and isinstance(edge, str):
                    given[port] = tuple(map(pick, self.facts.axes(edge) or ()))
            try:
                return rule.shapes(given | {name: pick(x) for name, x in sizes.items()})
            except (Error, KeyError, TypeError) as error:
                raise refusal(code_of(error), None, text_of(error)) from error

        return dict(zip(rule.starts, self._read_back(self._each_run(run)), strict=True))

    def results(self, probe: Probe | None) -> list[list[Unknown]]:
        step = self.step

        def run(pick: Callable[[Unknown], int]) -> Outcome:
            def form(edge: str) -> Form:
                return Form(tuple(map(pick, self.facts.axes(edge) or ())), self.dtype(edge))

            arguments = step.arguments(form, lambda name: pick(self.facts.named[name]), True)
            if isinstance(step.op, CatalogueEntry):
                return outcome(step.op, arguments)
            assert probe
            return probe(step, arguments)

        self.outcomes = self._each_run(run)
        shapes = [[form.shape for form in x.results] for x in self.outcomes]
        if len({tuple(map(len, x)) for x in shapes}) > 1:
            raise BlueprintError("shape", None, "Its number of results or axes is not fixed.")
        return self._read_back(shapes)

    def dtype(self, edge: str) -> DType:
        """A weight follows the first float that it meets."""
        unknown = self.facts.dtypes[edge]
        if (found := self.assumed.get(unknown, unknown.value)) is not None:
            return found  # type: ignore[no-any-return]
        weights = self.step.weights.values()
        data = (self.dtype(x) for x in self.step.edges if x not in weights and edge in weights)
        return next((dtypes.real_of(x) for x in data if dtypes.is_inexact(x)), self.default)

    def _each_run(self, run: Callable[[Callable[[Unknown], int]], Any]) -> list[Any]:
        found = []
        for named, unknown in _RUNS:
            found.append(run(lambda x: self._length(x, named, unknown)))  # noqa: B023
            if not self.open and (named or all(a == b for a, b in self._sources)):
                return [found[0], found[-1], found[0]]
        return found

    def _length(self, axis: Unknown, named: int, unknown: int) -> int:
        axis = self.assumed.get(axis.root, axis).root
        if axis.value:
            self._sources.setdefault(axis.value, axis.source)
            return int(axis.value[named])
        if axis not in self.open:
            if (spare := next(self._spare, None)) is None:
                raise BlueprintError("limit", None, "Too many of its lengths are unknown.")
            self.open[axis] = spare
        return self.open[axis][unknown]

    def _read_back(self, runs: Iterable[Sequence[Sequence[int | None]]]) -> list[list[Unknown]]:
        same = {(a, b, b): axis for axis, (a, b) in self.open.items()}

        def axis(*lengths: Any) -> Unknown:
            if None in lengths:
                return Unknown()
            if lengths[0] == lengths[2]:
                return Unknown(lengths[:2], self._sources.get(lengths[:2], self.step.id))
            if lengths not in same:
                self.derived[same.setdefault(lengths, Unknown())] = lengths
            return same[lengths]

        return [list(map(axis, *shapes)) for shapes in zip(*runs, strict=True)]
