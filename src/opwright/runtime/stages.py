"""Cuts a graph at the ops that are left to another library, and runs the parts in turn.

    before:  c = tanh(handover(a * 2) + a * 2)
    after:   [t = a * 2]   u = handover(t)   [c = tanh(u + t)]

Each part is an operation of that library's autodiff, so derivatives of any order pass through.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opwright.errors import Origin
from opwright.ir import build, ops
from opwright.ir.assumptions import Values, active
from opwright.ir.copies import Stencil
from opwright.ir.graph import Graph, ordered, substitute
from opwright.ir.node import Bundle, Node, placeholder
from opwright.runtime.array_libraries import ArrayLibrary
from opwright.runtime.operation import operation_for
from opwright.runtime.sized import SymbolicGraph


class Handover(NamedTuple):
    """An op that another library runs. Its `outputs` are placeholders in the trace."""

    name: str
    reason: str
    origin: Origin
    action: Callable[[Sequence[Any]], Sequence[Any]]
    inputs: Sequence[Node]
    outputs: Sequence[Node]
    serial: int
    """Greater than that of every node made before it."""

    def at(self, values: Values) -> "Handover":
        return self._replace(action=Stencil(self.action).at(values))


class Stage(NamedTuple):
    work: Any
    """A `Handover`, an `Operation` or a `SymbolicGraph`."""
    reads: list[int]
    writes: list[int]
    frees: list[int]
    """All three are positions in one list of the call's arrays."""


class _Part:
    def __init__(self) -> None:
        self.exports: dict[Node, None] = {}
        self.imports: dict[Node, Node] = {}
        """For each value that it does not compute, an expression of one that it is given."""
        self.given: dict[Node, None] = {}
        self.effects: list[Node] = []


class Stages:
    def __init__(
        self, graph: Graph, handovers: Sequence[Handover], cuts: Sequence[Node] = ()
    ) -> None:
        """`cuts` are values through which the library's own gradients must pass."""
        self._owners: dict[Node, _Part] = {}
        self._exported_as: dict[Node, tuple[Node, Node]] = {}
        """A value that was exported in another shape, with the way back from that."""
        self._constants: set[Node] = set()
        work: list[_Part | Handover] = []
        effects = list(graph.effects)
        ends: list[Handover | Node] = [*handovers, *cuts]
        for end in sorted(ends, key=lambda x: x.serial):
            due = [x for x in effects if x.serial < end.serial]
            effects = [x for x in effects if x.serial >= end.serial]
            work += (
                [self._part(end.inputs, due), end]
                if isinstance(end, Handover)
                else [self._part([end], due)]
            )
        # A result is never the caller's own array.
        own = set(graph.inputs)
        results = [
            Node(ops.ALIAS, (y,), y.shape, y.dtype) if y in own else y for y in graph.outputs
        ]
        work.append(self._part(results, effects))

        self._places = {x: n for n, x in enumerate(graph.inputs)}
        self.stages = [stage for x in work if (stage := self._stage(x))]
        self._results, self._size = [self._places[y] for y in results], len(self._places)
        needed = set(self._results)
        for stage in reversed(self.stages):
            stage.frees.extend({*stage.reads, *stage.writes} - needed)
            needed.update(stage.reads)
        self._owners, self._exported_as, self._constants, self._places = {}, {}, set(), {}

    def _part(self, wanted: Sequence[Node], effects: list[Node]) -> _Part:
        """Takes on whatever is needed for these values that no earlier part has computed."""
        part = _Part()
        part.effects = effects
        new = [x for x in wanted if x.op is not ops.INPUT and x not in self._owners]
        for node in wanted:
            if node.op is not ops.INPUT:
                self._owners.get(node, part).exports[node] = None
        for node in ordered([*new, *effects], stop=self._owners):
            if node.op is ops.INPUT or node in self._owners:
                source, part.imports[node] = self._exported_as.get(node, (node, node))
                part.given[source] = None
                if source in self._owners:
                    self._owners[source].exports[source] = None
            elif self._constants.issuperset(node.inputs):
                self._constants.add(node)
        computed = ordered([*new, *effects], stop=part.imports)
        for node in computed:
            if node not in part.imports and not self._is_free(node):
                self._owners[node] = part
                for result in node.results if isinstance(node, Bundle) else ():
                    self._owners[result] = part
        for node in new:
            self._owners[node] = part
            self._note_shapes(node)
        return part

    def _is_free(self, node: Node) -> bool:
        """Each part that needs such a value makes it again, which is cheaper than memory."""
        return node in self._constants or node.op in ops.VIEWS or node.op in ops.GRADIENT_MARKERS

    def _note_shapes(self, exported: Node) -> None:
        node = back = exported
        while node.op in (ops.PERMUTE, ops.RESHAPE):
            (source,) = node.inputs
            if node.op is ops.RESHAPE:
                back = build.reshape(back, source.shape)
            else:
                back = build.permute(back, [node.attr.index(n) for n in range(node.ndim)])
            if (node := source).op is not ops.INPUT:
                self._exported_as.setdefault(node, (exported, back))

    def _stage(self, work: _Part | Handover) -> Stage | None:
        if isinstance(work, Handover):
            return self._placed(work._replace(inputs=(), outputs=()), work.inputs, work.outputs)
        if not (work.exports or work.effects):
            return None
        inputs = {x: placeholder(x.shape, x.dtype) for x in work.given}
        ways = substitute(list(work.imports.values()), inputs)
        roots = substitute(
            [*work.exports, *work.effects], dict(zip(work.imports, ways, strict=True))
        )
        count = len(work.exports)
        graph = Graph(tuple(inputs.values()), tuple(roots[:count]), effects=tuple(roots[count:]))
        made = SymbolicGraph(graph) if active.assumptions else operation_for(graph)
        return self._placed(made, list(inputs), list(work.exports))

    def _placed(self, work: Any, reads: Sequence[Node], writes: Sequence[Node]) -> Stage:
        places = self._places
        return Stage(
            work,
            [places[x] for x in reads],
            [places.setdefault(y, len(places)) for y in writes],
            [],
        )

    def at(self, values: Values) -> "Stages":
        """For these values of its symbols."""
        sized = copy.copy(self)
        sized.stages = [x._replace(work=x.work.at(values)) for x in self.stages]
        return sized

    def run(self, library: ArrayLibrary, arrays: Sequence[Any]) -> list[Any]:
        values = [*arrays, *[None] * (self._size - len(arrays))]
        for work, reads, writes, frees in self.stages:
            given = [values[n] for n in reads]
            found = work.action(given) if isinstance(work, Handover) else library.call(work, given)
            for n, value in zip(writes, found, strict=True):
                values[n] = value
            for n in frees:
                values[n] = None
        return [values[n] for n in self._results]
