"""Shapes and dtypes, solved as constraints in both directions.

Each step is visited once in order, and again only when something at its edges has been learned,
so the time is linear. Every step ends with a trace on its true inputs: a wrong guess along the way
can cost an error message, but never a wrong shape.
"""

import math
import re
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from opwright.blueprint import limits
from opwright.blueprint.errors import BlueprintError, refusal
from opwright.blueprint.format import scans, sizes
from opwright.blueprint.format.entries import CatalogueEntry
from opwright.blueprint.format.flow import (
    Constraint,
    Declared,
    Flow,
    FlowStep,
    Foreign,
    Pattern,
    pruned,
)
from opwright.blueprint.format.options import divisors, with_lengths
from opwright.blueprint.shapes.facts import Facts, Unknown
from opwright.blueprint.shapes.guesses import Guesser
from opwright.blueprint.shapes.lengths import (
    EXAMPLE,
    SMALL_UNIT,
    Length,
    Names,
    examples,
    fixed,
    unit_for,
)
from opwright.blueprint.shapes.outcomes import Form, Outcome
from opwright.blueprint.shapes.ports import constrained
from opwright.blueprint.shapes.trial import Probe, Trial
from opwright.ir import dtypes
from opwright.ir.assumptions import Assumptions, assuming
from opwright.ir.dtypes import DType
from opwright.ir.sizes import sized, terms_of


class Solution:
    """`given` has the lengths of some names. Without a `probe`, foreign steps stay unsolved."""

    def __init__(
        self,
        flow: Flow,
        given: Mapping[str, int],
        default: DType = dtypes.float32,
        probe: Probe | None = None,
    ) -> None:
        self.flow, self._default, self._probe = flow, default, probe
        runs_code = probe and any(isinstance(step.op, Foreign) for step in flow.steps)
        unit = unit_for(n for x in flow.steps for n in divisors(x.options))
        self.names = Names(SMALL_UNIT if runs_code else unit)
        self.facts = Facts(flow, self.names)
        self.outcomes: dict[FlowStep, Outcome] = {}
        """For the steps that are solved."""
        self.sizes: dict[FlowStep, dict[str, Unknown]] = {}
        self._stuck: OrderedDict[FlowStep, None] = OrderedDict()
        self._guesser = Guesser(flow, self.facts, default)
        self._core_ops, self._given, self._left_open = 0, given, set[str]()

        for name, length in given.items():
            self.facts.fix(self.facts.named[name], fixed(length), name)
        for declared in flow.declared:
            self._declare(declared)
        self._solve()

    def _declare(self, x: Declared) -> None:
        def axis(length: int | str | None) -> Unknown:
            if isinstance(length, str):
                return self.facts.named[x.scope + length]
            return Unknown() if length is None else Unknown(fixed(length), x.by)

        if x.shape is not None:
            self.facts.set_shape(x.edge, list(map(axis, x.shape)), x.by)
            self._check_size(x.edge, x.by)
        if x.dtype is not None:
            self.facts.set_dtype(x.edge, x.dtype, x.by)

    def _solve(self) -> None:
        flow, facts, data = self.flow, self.facts, self.flow.having("data")
        # A name on an input is a promise to work for every length, so it is not solved for.
        own = [x for x in flow.declared if not x.scope and flow.free.get(x.edge)]
        named = {x.edge: x.shape for x in own if x.shape and any(type(n) is str for n in x.shape)}
        for edge in (x for x in data if x in named):
            for name in (x for x in named[edge] if isinstance(x, str)):
                self._leave_open(facts.named[name].root, name, edge)
        facts.woken.update(dict.fromkeys([*flow.constraints, *flow.steps]))
        self._settle()
        self._default_dtypes(data)
        labels = {x.root: name.rpartition(".")[2] for name, x in facts.named.items()}
        for edge in data:
            for axis in facts.axes(edge) or ():
                self._leave_open(axis.root, labels.get(axis, "size"), edge)
        self._settle()
        weights = {edge for step in flow.steps for edge in step.weights.values()}
        self._default_dtypes(x for x in flow.free if x not in weights)
        for edge, free in flow.free.items():
            if free.next and (axes := facts.axes(free.next)) is not None:
                facts.set_shape(edge, axes, free.next)
            if free.next and (dtype := facts.dtype(free.next)) is not None:
                facts.set_dtype(edge, dtype, free.next)
        self._default_dtypes(flow.free)

    def _leave_open(self, axis: Unknown, name: str, edge: str) -> None:
        if not axis.value:
            while name in self._left_open:
                name += "_"
            self._left_open.add(name)
            length = self._given.get(name)
            self.facts.fix(axis, self.names.add(name) if length is None else fixed(length), edge)

    def _default_dtypes(self, edges: Iterable[str]) -> None:
        for edge in edges:
            if self.facts.dtype(edge) is None:
                self.facts.set_dtype(edge, self._default, edge)
        self._settle()

    def _settle(self) -> None:
        while self.facts.woken or self._stuck:
            if not self.facts.woken:
                if (step := self._stuck.popitem(last=False)[0]) not in self.outcomes:
                    self._guesser.guess(step)
            elif isinstance(item := self.facts.woken.popitem(last=False)[0], Constraint):
                constrained(item, self.facts)
                self.facts.watch(item, item.edges.values())
            elif item not in self.outcomes:
                self._visit(item)

    # One step

    def _visit(self, step: FlowStep) -> None:
        facts, weights = self.facts, step.weights.values()
        data = [edge for edge in step.edges if edge not in weights]
        if step.op is scans.SCAN:
            self._close_carries(step)
        if all(facts.axes(edge) is not None for edge in data):
            self._shape_weights(step)
        if all(facts.dtype(edge) is not None for edge in data):
            for edge in (x for x in weights if x in self.flow.free and facts.dtype(x) is None):
                facts.set_dtype(edge, Trial(facts, step, self._default).dtype(edge), step.id)
        named = [facts.named[name].root for name in step.names]
        is_known = all(x.value for x in named) and all(
            facts.shape(x) is not None and facts.dtype(x) is not None for x in step.edges
        )
        if isinstance(step.op, CatalogueEntry):
            if all(facts.axes(edge) is not None for edge in step.edges):
                self._learn_results(step, is_known)
        elif is_known and self._probe:
            self._learn_results(step, is_known)
        if step not in self.outcomes:
            facts.watch(step, [*step.edges, *step.outputs.values()])
            for unknown in named:
                unknown.watchers[step] = None
            if isinstance(step.op, CatalogueEntry):
                self._stuck[step] = None

    def _close_carries(self, scan: FlowStep) -> None:
        """A carry keeps its shape, which may settle the width of a layer in the body."""
        ports: Any = scan.inputs
        for carry, following in zip(ports["carries"], ports["following"], strict=True):
            if (axes := self.facts.axes(carry)) is not None:
                self.facts.set_shape(following, axes, scan.id)

    def _shape_weights(self, step: FlowStep) -> None:
        if not isinstance(step.op, CatalogueEntry) or not step.weights:
            return
        if step not in self.sizes:
            given = {name: step.options.get(name) for name in step.op.sizes}
            self.sizes[step] = {x: Unknown(n and fixed(n), step.id) for x, n in given.items()}
        trial = Trial(self.facts, step, self._default)
        try:
            usual = trial.weights(self.sizes[step])
        except BlueprintError as error:
            if set(trial.open) <= {x.root for x in self.sizes[step].values()}:
                raise self._blamed(step, error) from error
            return
        for port, edge in step.weights.items():
            # A weight of another rank is for the op to judge, as a layer norm over two axes.
            if (axes := self.facts.axes(edge)) is None or len(axes) == len(usual[port]):
                self.facts.set_shape(edge, usual[port], step.id)
                self._check_size(edge, step.id)

    def _learn_results(self, step: FlowStep, is_known: bool) -> None:
        trial = Trial(self.facts, step, self._default)
        try:
            results = trial.results(self._probe)
        except BlueprintError as error:
            is_declared = all(self.facts.shape(x) is not None for x in step.outputs.values())
            if isinstance(step.op, Foreign) and is_declared:
                # Made-up values need not suit it, as they would not a Cholesky factorisation.
                self.outcomes[step] = Outcome(())
                for edge in (x for x in step.outputs.values() if self.facts.dtype(x) is None):
                    self.facts.set_dtype(edge, self._default, step.id)
            elif is_known or error.code == "limit":
                raise self._blamed(step, error) from error
            return
        self._check_arity(step, len(results))
        found = trial.outcome
        has_dtypes = all(self.facts.dtype(edge) is not None for edge in step.edges)
        for n, edge in step.outputs.items():
            self.facts.set_shape(edge, results[n], step.id)
            self._check_size(edge, step.id)
            if has_dtypes:
                self.facts.set_dtype(edge, found.results[n].dtype, step.id)
        self._core_ops += found.core_ops
        if self._core_ops > limits.CORE_OPS:
            message = f"The model takes more than {limits.CORE_OPS:,} core ops to check."
            raise BlueprintError("limit", step.id, message)
        if is_known:
            self.outcomes[step] = found

    def _check_arity(self, step: FlowStep, count: int) -> None:
        has = f"Node {step.id!r} has {count} result" + "s" * (count != 1)
        if step.is_single and count != 1:
            raise BlueprintError("arity", step.id, f"{has}. Say which, as in '{step.id}.0'.")
        if (last := max(step.outputs, default=0)) >= count:
            raise BlueprintError("dangling", step.id, f"{has}, so there is no '{step.id}.{last}'.")

    def _check_size(self, edge: str, by: str) -> None:
        axes = self.facts.axes(edge) or []
        numbers = [x.value.number for x in axes if x.value]
        if len(axes) > limits.AXES or math.prod(filter(None, numbers)) > limits.ELEMENTS:
            raise BlueprintError(
                "limit",
                by,
                f"{edge!r} would have over {limits.AXES} axes or {limits.ELEMENTS:,} elements.",
            )

    def _blamed(self, step: FlowStep, error: BlueprintError) -> BlueprintError:
        """The op's own complaint, with the nodes behind its inputs, and names for examples."""
        facts, inputs, sources = self.facts, [], []
        for edge in step.edges[: limits.AXES]:
            axes, maker = facts.axes(edge) or [], self._producers.get(edge)
            origin = f"from node {maker.id!r}" if maker else f"as {edge!r}"
            inputs.append(f"{facts.dtype(edge) or ''}{facts.text(axes)} {origin}")
            sources += [x.source for x in axes]
        seen = {x.value for edge in step.edges for x in facts.axes(edge) or () if x.value}
        if step.names and all(facts.named[name].root.value for name in step.names):
            seen |= {self._length(step, x) for x in step.formulas}
        named_lengths = [x for x in seen if x.number is None]
        points = reversed(examples(named_lengths))
        texts = {str(x.at(y)): self.names.describe(x) for y in points for x in named_lengths}
        complaint = re.sub(r"\d+", lambda x: str(texts.get(x[0], x[0]) or "?"), error.message)
        named = [step.id, *step.edges, *(x.id for e in step.edges if (x := self._producers.get(e)))]
        takes = f"cannot take {' and '.join(inputs)}" if inputs else "fails"
        message = f"Node {step.id!r} {takes}. {complaint}{facts.origins(sources, named)}"
        return refusal(error.code, step.id, message)

    def _length(self, step: FlowStep, formula: str) -> Length:
        with assuming(Assumptions(EXAMPLE, is_exact=True)):
            size = step.length(formula, lambda x: sized(self.facts.named[x].root.value.terms))
        return Length(terms_of(size))

    @cached_property
    def _producers(self) -> dict[str, FlowStep]:
        return self.flow.producers()

    # Reading it

    @cached_property
    def live(self) -> Flow:
        """Only what needs computing."""

        def has_effects(step: FlowStep) -> bool:
            found = self.outcomes.get(step)
            return bool(found and (found.has_effects or found.written))

        return pruned(self.flow, filter(has_effects, self.flow.steps))

    def is_single(self, step: FlowStep) -> bool:
        found = self.outcomes.get(step)
        return len(found.results) == 1 if found and found.results else list(step.outputs) == [0]

    def step_count(self, scan: FlowStep) -> int:
        """For a scan whose lengths are all numbers."""
        ports: Any = scan.inputs
        shapes, options = [self.form(x).shape for x in ports["sequences"]], self.options(scan)
        return scans.step_count(shapes, options.get("axis", 0), options.get("length"))

    def options(self, step: FlowStep, names: Names | None = None) -> dict[str, Any]:
        """With its formulas in the model's own names, or in `names`."""

        def restated(formula: str) -> int | str:
            lengths = {name: self.facts.named[name].root.value for name in step.names}
            if not all(lengths.values()):
                return formula
            describe = (names or self.names).describe
            texts = {x: describe(lengths[step.sizes[x]]) for x in sizes.names_in(formula)}
            if (found := sizes.substituted(formula, texts)) is None:
                found = describe(self._length(step, formula))
            return formula if found is None else found

        if not step.names or not isinstance(op := step.op, CatalogueEntry):
            return dict(step.options)
        return {name: with_lengths(op, name, x, restated) for name, x in step.options.items()}

    def pattern(self, edge: str) -> Pattern | None:
        return None if (axes := self.facts.axes(edge)) is None else self.facts.lengths(axes)

    def text(self, edge: str) -> str:
        axes = self.facts.axes(edge)
        return "?" if axes is None else f"{self.facts.dtype(edge) or ''}{self.facts.text(axes)}"

    def form(self, edge: str) -> Form:
        """For an edge whose lengths must all be numbers."""
        shape: Any = self.pattern(edge)
        dtype = self.facts.dtype(edge)
        if shape is None or dtype is None or not all(isinstance(x, int) for x in shape):
            raise self.unresolved(edge)
        return Form(shape, dtype)

    def unresolved(self, edge: str) -> BlueprintError:
        step = next((x for x in self.flow.steps if edge in (*x.edges, *x.outputs.values())), None)
        names = [y for x in self.pattern(edge) or () if type(x) is str for y in sizes.names_in(x)]
        shapeless = [x for x in self.flow.having("data") if self.facts.axes(x) is None]
        unknown = [name for name, x in self.sizes.get(step, {}).items() if not x.root.value]  # type: ignore[arg-type]
        if names:
            advice = f"Give a length for {names[0]!r}."
        elif step and unknown:
            advice = f"Give node {step.id!r} the option {unknown[0]!r}."
        elif shapeless:
            advice = f"Give the shape of {shapeless[0]!r}."
        else:
            advice = "Declare it."
        message = f"The shape of {edge!r} is {self.text(edge)}, and nothing settles it. {advice}"
        return BlueprintError("unresolved", step.id if step else edge, message)
