"""A graph, planned for a GPU. `explain` uses this too, with no GPU and no Triton."""

from collections.abc import Sequence

from opwright.compiler.schedule.plan import make_plan
from opwright.ir.graph import Graph
from opwright.ir.strides import Strides
from opwright.targets.triton.rewrites import TRAITS
from opwright.targets.triton.steps import Steps


class Planned:
    def __init__(self, graph: Graph, strides: Sequence[Strides]) -> None:
        self.plan, self._state = make_plan(graph, strides, TRAITS), list(graph.updates)
        # Each part of a complex number counts.
        self._reach = max(
            (
                sum(n * abs(step) for n, step in zip(x.shape, steps, strict=True))
                * (1 + x.is_complex)
                for x, steps in zip(graph.inputs, strides, strict=True)
            ),
            default=0,
        )

    def steps(self, precision: str = "ieee", misaligned: frozenset[int] = frozenset()) -> Steps:
        return Steps(self.plan, self._reach, self._state, precision, misaligned)
