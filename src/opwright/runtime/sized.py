"""An operation whose graph has symbolic sizes, at particular values of those.

It plans and differentiates nothing itself: it copies what has been made of the symbolic graph.
"""

from collections.abc import Hashable, Sequence
from functools import cached_property, partial

from opwright.cache import Cache
from opwright.compiler.schedule.memory import with_arena
from opwright.compiler.schedule.plan import Plan
from opwright.compiler.schedule.planner import plan_without_arena
from opwright.compiler.traits import Traits
from opwright.ir import polynomials
from opwright.ir.assumptions import Values, active
from opwright.ir.copies import Stencil
from opwright.ir.graph import Graph
from opwright.ir.node import Shape
from opwright.ir.sizes import is_symbolic, terms_of
from opwright.ir.strides import Strides, strides_like
from opwright.runtime.context import collector_paused
from opwright.runtime.operation import Backward, Cut, Differentiable, Flags, Operation
from opwright.runtime.plan_cache import PlanEntry
from opwright.runtime.versions import Versions

_MOST_KINDS = 64


class SymbolicGraph:
    """It stands for an operation in a trace whose sizes are symbolic, as that trace ends."""

    name = Operation.name

    def __init__(self, graph: Graph) -> None:
        assert active.assumptions
        has_equations = active.assumptions.solved
        self.graph = Stencil(graph).solved(active.assumptions) if has_equations else graph
        self._versions: Versions[Symbolic] = Versions()

    @collector_paused()
    def at(self, values: Values) -> Operation:
        made = self._versions.at(values, lambda graph: Symbolic(Operation(graph)), self.graph)
        return SizedOperation(*made, self.name)


class Symbolic:
    """What all sizes of an operation share."""

    def __init__(self, operation: Operation) -> None:
        self.operation = operation
        self.plans = Cache[Hashable, Versions[_SymbolicPlan]](_MOST_KINDS)
        self.splits = Cache[Flags, Versions[_SymbolicSplit]](_MOST_KINDS)

    @cached_property
    def stencil(self) -> Stencil[Graph]:
        return Stencil(self.operation.graph)


def shape_at(shape: Shape, values: Values) -> Shape:
    return tuple(
        [polynomials.evaluated(terms_of(n), values) if is_symbolic(n) else n for n in shape]
    )


class SizedOperation(Operation):
    def __init__(self, symbolic: Symbolic, values: Values, name: str) -> None:
        self._symbolic, self._values, self.name = symbolic, values, name
        self.symbolic_graph = symbolic.operation.graph
        self._take_forms(
            *(
                [(shape_at(shape, values), dtype) for shape, dtype in forms]
                for forms in (symbolic.operation.inputs, symbolic.operation.outputs)
            )
        )

    @cached_property
    def graph(self) -> Graph:  # type: ignore[override]
        return self._symbolic.stencil.at(self._values)

    def plan(self, strides: Sequence[Strides], traits: Traits) -> Plan:
        graph = self.symbolic_graph
        forms = zip(self.inputs, strides, graph.inputs, strict=True)
        general = [strides_like(shape, steps, x.shape) for (shape, _), steps, x in forms]
        key = traits, *(tuple(map(terms_of, x)) for x in general)
        if not (versions := self._symbolic.plans.get(key)):
            versions = self._symbolic.plans.add(key, Versions(PlanEntry(graph, general, traits)))
        made, values = versions.at(self._values, partial(_plan, traits), graph, general)
        return with_arena(made.stencil.at(values))

    def _split(self, wanted: Flags) -> Differentiable:
        versions = self._symbolic.splits.get(wanted) or self._symbolic.splits.add(
            wanted, Versions()
        )
        make = partial(_SymbolicSplit, wanted)
        return _SizedSplit(*versions.at(self._values, make, self.symbolic_graph), self.name)


def _plan(traits: Traits, graph: Graph, strides: Sequence[Strides]) -> "_SymbolicPlan":
    return _SymbolicPlan(plan_without_arena(graph, strides, traits))


class _SymbolicPlan:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def __getstate__(self) -> dict[str, Plan]:
        return {"_plan": self._plan}

    @cached_property
    def stencil(self) -> Stencil[Plan]:
        return Stencil(self._plan)


class _SymbolicSplit:
    def __init__(self, wanted: Flags, graph: Graph) -> None:
        self.split = Differentiable(graph, wanted)
        self.forward = Symbolic(self.split.forward)
        self.backward: dict[Flags, Versions[tuple[Symbolic, tuple[int, ...]]]] = {}


class _SizedSplit(Differentiable):
    def __init__(self, symbolic: _SymbolicSplit, values: Values, name: str) -> None:
        self._symbolic, self._values, self._backward = symbolic, values, {}
        self.forward = SizedOperation(symbolic.forward, values, name)
        self.tracked, self.saved = symbolic.split.tracked, symbolic.split.saved

    @collector_paused()
    def _derived(self, present: Flags) -> Backward:
        versions = self._symbolic.backward.setdefault(present, Versions())
        make = partial(_backward_half, present)
        (half, reaches), values = versions.at(self._values, make, self._symbolic.split.cut)
        return Backward(SizedOperation(half, values, self.forward.name), reaches)


def _backward_half(present: Flags, cut: Cut) -> tuple[Symbolic, tuple[int, ...]]:
    operation, reaches = cut.backward(present)
    return Symbolic(operation), reaches
