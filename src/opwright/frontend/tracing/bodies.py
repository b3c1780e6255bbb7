"""Tracing Python code as the body of a loop."""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager

from opwright.compiler.graph.fma import place_fmas
from opwright.compiler.graph.recurrences.layout import with_long_axis_last
from opwright.frontend.tracing.trace import Scope, Trace, source_line
from opwright.ir import build, loops, ops
from opwright.ir.dtypes import HALF_FLOATS, DType
from opwright.ir.graph import ordered, set_origin
from opwright.ir.loops import Carry
from opwright.ir.node import Bundle, Node, Shape, next_serial, placeholder
from opwright.ir.sizes import estimate

_MOST_SAVED = 4
"""For each step, beside what it carries."""


class _Before:
    """The nodes that were made before a serial number."""

    def __init__(self, serial: int) -> None:
        self.serial = serial

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and node.serial < self.serial


class Body:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.scope = trace, Scope()
        self._oldest, self._first_effect = next_serial(), len(trace.effects)
        self._own: set[Node] = set()
        self.sliced: dict[Node, Node] = {}

    @contextmanager
    def tracing(self) -> Iterator[None]:
        outer, self.trace.scope = self.trace.scope, self.scope
        try:
            yield
        finally:
            self.trace.scope, self.scope.is_closed = outer, True

    def variable(self, shape: Shape, dtype: DType) -> Node:
        node = placeholder(shape, dtype)
        self._own.add(node)
        return node

    def slice_of(self, whole: Node) -> Node:
        """Iteration n sees `whole[n]`."""
        node = self.variable(whole.shape[1:], whole.dtype)
        self.sliced[node] = whole
        return node

    def repeat(
        self,
        count: int,
        carries: Sequence[Carry],
        stacked: Sequence[Node],
        *,
        reverse: bool = False,
        block: int | None = None,
    ) -> list[Node]:
        """The last carried values, then the stacked ones. What never varies is computed before."""
        outputs = [*(carry.following for carry in carries), *stacked]
        effects = self._take_effects()
        varies = set(self._own)
        for node in ordered([*outputs, *effects], stop=_Before(self._oldest)):
            if not varies.isdisjoint(node.inputs):
                varies.add(node)
        self.trace.effects += [effect for effect in effects if effect not in varies]
        effects = [effect for effect in effects if effect in varies]
        roots, fixed = loops.enclosed([*outputs, *effects], lambda x: x not in varies, self._oldest)
        carries = [carry._replace(following=y) for carry, y in zip(carries, roots, strict=False)]
        # The backward loop starts each iteration from the values that the forward one had.
        history = [carry.variable for carry in carries]
        stacked = [*roots[len(carries) : len(outputs)], *history]
        stacked += [] if block else _worth_saving(carries, fixed)
        effects = roots[len(outputs) :]
        bundle = loops.loop(
            (count,), carries, self.sliced, fixed, stacked, reverse=reverse, effects=effects
        )
        return self._finish(bundle, len(outputs), block)

    def once(self, outputs: Sequence[Node]) -> list[Node]:
        """A single iteration. Nothing inside it is kept, or merged with equal work outside."""
        roots = [*outputs, *self._take_effects()]
        roots, outer = loops.enclosed(roots, lambda x: x.op in ops.GIVEN, self._oldest)
        sliced = {x: build.reshape(whole, (1, *whole.shape)) for x, whole in outer.items()}
        bundle = loops.loop(
            (1,), [], sliced, {}, roots[: len(outputs)], effects=roots[len(outputs) :]
        )
        return [build.reshape(y, y.shape[1:]) for y in self._finish(bundle, len(outputs), None)]

    def _take_effects(self) -> list[Node]:
        effects = self.trace.effects[self._first_effect :]
        del self.trace.effects[self._first_effect :]
        return effects

    def _finish(self, bundle: Bundle, kept: int, block: int | None) -> list[Node]:
        bundle, turned = with_long_axis_last(bundle)
        # The backward loop must round as this one does, so that is settled now.
        bundle = loops.with_body(bundle, place_fmas, bundle.inputs)
        results, made = list(bundle.results[:kept]), [bundle]
        if block and block < bundle.attr.iterations:
            results, made = loops.in_blocks(bundle, block, kept)
        results = [build.transpose_matrices(y) if n in turned else y for n, y in enumerate(results)]
        for result in results:
            set_origin(result, source_line())
        if bundle.attr.body.effects:
            self.trace.effects += made
        return results


def _worth_saving(carries: Sequence[Carry], fixed: Container[Node]) -> list[Node]:
    """Products with a weight, which the backward loop would otherwise compute again."""
    room = _MOST_SAVED * sum(estimate(carry.variable.size) for carry in carries)
    products = [
        x
        for x in ordered(carry.following for carry in carries)
        if x.op is ops.MATMUL and x.ndim == 2 and build.without_views(x.inputs[1]) in fixed
    ]
    is_exact = all(x.dtype not in HALF_FLOATS for x in products)
    return products if is_exact and sum(estimate(x.size) for x in products) <= room else []
