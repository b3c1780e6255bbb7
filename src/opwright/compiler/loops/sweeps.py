"""Decides when each value of a kernel is computed.

    before:  store(x * rsqrt(reduce_row(x * x)) * exp(gain))
    after:   once for the task: keep exp(gain)
             for each row: sweep to sum x * x; take its rsqrt; sweep again to scale and store

A row is swept once for each round of reductions, unless a tile holds it. A value that a later sweep
needs again is recomputed or, if that costs more, kept in scratch memory, which stays in cache.
"""

import math
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate

from opwright.compiler.loops.order import in_order_of_need
from opwright.compiler.loops.schedule import Schedule
from opwright.compiler.loops.variation import (
    BY_COLUMN,
    BY_LANE,
    BY_ROW,
    BY_SEGMENT,
    STRIDED,
    Variation,
)
from opwright.compiler.schedule import kernel as k
from opwright.compiler.schedule.kernel import Kernel
from opwright.ir import ops
from opwright.ir.graph import ordered
from opwright.ir.node import Node

SHORT_STRIDE = 4
"""Up to this, reading the whole stretch and shuffling is quicker than gathering."""
PARTS = 8
"""The fetching of one row can be shared among sweeps in this many pieces."""
WRITES = frozenset({k.STORE, *k.UPDATES})

_SWEEP_OVERHEAD = 6
_GATHER_COST = 16
_WORTH_KEEPING = 3
_LOOK_AHEAD = 256
_LONG_ROW = 1 << 15
"""Fetching the next such row of a result would push this one's operands out of the cache."""


@dataclass
class Sweep:
    nodes: list[Node] = field(default_factory=list)
    """What is done for each tile of columns, in order."""
    recalled: set[Node] = field(default_factory=set)
    """Those of them that are read back from scratch memory."""
    kept: set[Node] = field(default_factory=set)
    """Those that are written there."""
    before: list[Node] = field(default_factory=list)
    """What is done once for the row, ahead of it."""
    prefetched: list[tuple[Node, range]] = field(default_factory=list)
    """Loads and stores of any sweep, and which `PARTS` of a later row this one fetches for them."""


class Sweeps:
    def __init__(self, kernel: Kernel, variation: Variation, schedule: Schedule) -> None:
        self._kernel, self._schedule = kernel, schedule
        self._varies, self._round = variation
        swept = BY_COLUMN if schedule.hoists_rows else BY_COLUMN | BY_ROW
        self._outside = {node for node in kernel.nodes if not self._varies[node] & swept}
        self.staged = [x for x in kernel.nodes if schedule.uses_scratch and self._is_transposed(x)]
        """Loads whose operands are transposed into scratch memory, a band of rows at a time."""
        self.once = self._stores_last([x for x in kernel.nodes if not self._varies[x]])
        self.invariant = self._invariant_sweep()
        """It keeps what is the same in every row."""

        at_end = [
            x for x in kernel.effects if x.op is k.WATCH and x.inputs[0].op is k.REDUCE_COLUMN
        ]
        effects = [x for x in kernel.effects if x not in self._outside and x not in at_end]
        self.rounds: list[Sweep] = []
        if schedule.sweeps:
            self._plan_rounds(effects)
        else:
            self.rounds.append(self._sweep(effects))
        self.look_ahead = self._plan_prefetches() if schedule.prefetches else 0
        self.column_reductions = [node for node in kernel.effects if node.op is k.REDUCE_COLUMN]
        self.flush = [*self._needed([x.inputs[0] for x in self.column_reductions]), *at_end]
        """What it takes to address and watch the partial sums, stored after the last row."""

    def cost(self, node: Node) -> int:
        if node.op in STRIDED and self._varies[node] & BY_LANE and node not in self.staged:
            offset, stride = node.inputs[:2]
            if self._varies[offset] & BY_LANE or not (stride.is_const(1) or stride.is_const(0)):
                return _GATHER_COST
        return node.op.cost

    def __str__(self) -> str:
        names = {node: f"%{n}" for n, node in enumerate(self._kernel.nodes)}

        def lines() -> Iterator[tuple[str, Iterable[Node]]]:
            yield from (("once", self.once), ("staged", self.staged))
            yield "for every row alike", self.invariant.nodes
            for n, sweep in enumerate(self.rounds):
                yield from ((f"before sweep {n}", sweep.before), (f"sweep {n}", sweep.nodes))
                yield "  keeping", (x for x in sweep.nodes if x in sweep.kept)
                yield "  recalling", (x for x in sweep.nodes if x in sweep.recalled)

        listed = ((title, " ".join(names[x] for x in nodes)) for title, nodes in lines())
        return "\n".join(f"{title}: {text}" for title, text in listed if text)

    def _is_transposed(self, node: Node) -> bool:
        """Whether it loads far apart along a row, but from neighbours in the following rows."""
        kernel = self._kernel
        if node.op is not k.LOAD or len(kernel.column_lengths) > 1:
            return False
        offset, stride, mask = node.inputs
        if not mask.is_const(True) or (stride.op is ops.CONST and abs(stride.attr) <= SHORT_STRIDE):
            return False
        *others, last = offset.inputs if offset.op is ops.ADD else [offset]
        is_innermost_row = last.op is k.ROW and last.attr == len(kernel.row_lengths) - 1
        is_known_early = self._varies[offset] == BY_ROW and not self._round[offset]
        return is_innermost_row and is_known_early and last not in ordered(others)

    def _invariant_sweep(self) -> Sweep:
        if not (self._kernel.row_lengths and self._schedule.uses_scratch):
            return Sweep()
        kept = {
            source
            for node in self._kernel.nodes
            if self._varies[node] & BY_ROW
            for source in node.inputs
            if self._varies[source] & (BY_ROW | BY_LANE) == BY_LANE
            and self._is_worth_keeping(source, ())
        }
        return Sweep([x for x in ordered(kept) if x not in self._outside], set(), kept)

    def _plan_rounds(self, effects: list[Node]) -> None:
        nodes = self._kernel.nodes
        reductions = [x for x in nodes if x.op is k.REDUCE_ROW]
        per_row = [x for x in nodes if self._varies[x] == BY_ROW and x.op is not k.REDUCE_ROW]
        swept = [x for x in effects if self._varies[x] & BY_COLUMN]
        self._outside.difference_update(reductions)
        for n in range(1 + max(self._round.values())):
            due = [x for x in reductions if self._round[x] == n + 1]
            self.rounds.append(self._sweep([*due, *(x for x in swept if self._round[x] == n)]))
            before = [x for x in per_row if self._round[x] == n]
            if not self._schedule.hoists_rows:
                before = self._needed(set(before).intersection(effects))
            self.rounds[n].before = self._stores_last(before)
            self._outside.update(due)

    def _sweep(self, goals: list[Node]) -> Sweep:
        source_of = {
            node: sweep
            for sweep in reversed(self.rounds if self._schedule.uses_scratch else [])
            for node in sweep.nodes
            if self._varies[node] & (BY_ROW | BY_LANE) == BY_ROW | BY_LANE
        }
        frontier = {*source_of, *self.invariant.kept}
        frontier = frontier and frontier.intersection(self._needed(goals, frontier))
        recalled = {x for x in frontier if x in source_of and self._is_worth_keeping(x, frontier)}
        for node in recalled:
            source_of[node].kept.add(node)
        recalled |= self.invariant.kept
        nodes = self._stores_last(self._needed(goals, recalled))
        return Sweep(nodes, recalled.intersection(nodes))

    def _needed(self, goals: Iterable[Node], given: Container[Node] = ()) -> list[Node]:
        """What a sweep must do for `goals`. The `given` values are listed, without their inputs."""
        in_order = sorted(goals, key=lambda goal: goal.serial)
        return in_order_of_need(in_order, self._outside, leaves=given)

    def _stores_last(self, nodes: list[Node]) -> list[Node]:
        """A kernel may overwrite what it loads, and a GPU has all its loads under way together."""
        if self._kernel.overwrites or self._schedule.threads != (1, 1):
            nodes.sort(key=lambda node: node.op in WRITES)
        return nodes

    def _is_worth_keeping(self, node: Node, at_hand: Container[Node]) -> bool:
        seen, pending, total = {node}, [node], 0
        while pending and total < _WORTH_KEEPING:
            current = pending.pop()
            total += self.cost(current)
            for source in current.inputs:
                free = source in at_hand or not self._varies[source] & BY_LANE
                if not free and source not in seen:
                    seen.add(source)
                    pending.append(source)
        return total >= _WORTH_KEEPING

    def _plan_prefetches(self) -> int:
        """The sweeps share the fetching of a later row by their length, so memory never idles."""
        streams = [node for node in self._kernel.nodes if self._is_stream(node)]
        sweeps = [sweep for sweep in self.rounds if sweep.nodes]
        lengths = [sum(map(self.cost, sweep.nodes)) + _SWEEP_OVERHEAD for sweep in sweeps]
        ends = [round(x / sum(lengths) * len(streams) * PARTS) for x in accumulate(lengths)]
        for sweep, start, end in zip(sweeps, [0, *ends], ends, strict=False):
            for n, stream in enumerate(streams):
                parts = range(max(start - n * PARTS, 0), min(end - n * PARTS, PARTS))
                if parts:
                    sweep.prefetched.append((stream, parts))
                    if offset := self._needed(stream.inputs[:1]):
                        sweep.nodes[:] = dict.fromkeys([*offset, *sweep.nodes])
        return math.ceil(_LOOK_AHEAD / self._row_width()) * self._row_width()

    def _row_width(self) -> int:
        """As far as the code fixes it."""
        lengths = [x.attr if x.op is ops.CONST else 1 for x in self._kernel.column_lengths]
        return math.prod(lengths) if self._kernel.row_lengths else 1

    def _is_stream(self, node: Node) -> bool:
        """Whether it walks through memory that it would otherwise wait for."""
        is_cached_store = node.op is k.STORE and node.attr not in self._schedule.streamed
        if node.op is not k.LOAD and not (is_cached_store and self._row_width() <= _LONG_ROW):
            return False
        offset, stride = node.inputs[:2]
        is_dense = stride.op is ops.CONST and 0 < stride.attr <= SHORT_STRIDE
        walks = self._varies[offset] & ~BY_SEGMENT == (BY_ROW if self._kernel.row_lengths else 0)
        return is_dense and walks and self._round[offset] == 0
