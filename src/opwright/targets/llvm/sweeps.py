"""Decides when a CPU computes each value of a kernel.

A row is swept once for each round of reductions. A value that a later sweep needs again is either
recomputed or kept in the thread's scratch memory, which stays in cache. Values that are the same
for every row are kept there too, by one sweep before the first row, and so is a band of each
operand that lies in memory by columns.
"""

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from opwright.compiler.loops.variation import (
    BY_COLUMN,
    BY_LANE,
    BY_ROW,
    BY_SEGMENT,
    STRIDED,
    classify,
)
from opwright.compiler.schedule import kernel as k
from opwright.compiler.schedule.kernel import Kernel
from opwright.ir import ops
from opwright.ir.graph import ordered
from opwright.ir.node import Node
from opwright.targets.llvm.machine import Machine

_WRITES = frozenset({k.STORE, *k.UPDATES})

SHORT_STRIDE = 4
"""Up to this, reading the whole stretch and shuffling is quicker than gathering."""
BAND_ROWS = 32
"""How many rows of a transposed operand are turned into scratch memory at once."""

PARTS = 8
"""The fetching of one row can be shared among sweeps in this many pieces."""

_SWEEP_OVERHEAD = 6
_GATHER_COST = 16
_WORTH_KEEPING = 3
_LOOK_AHEAD = 256


@dataclass
class Sweep:
    nodes: list[Node] = field(default_factory=list)
    """What is done for each vector of columns, in order."""
    recalled: set[Node] = field(default_factory=set)
    """Those of them that are read back from scratch memory."""
    kept: set[Node] = field(default_factory=set)
    """Those that are written there."""
    prefetched: list[tuple[Node, range]] = field(default_factory=list)
    """Loads and stores of any sweep, and which `PARTS` of a later row this one fetches for them."""


class Outline(NamedTuple):
    """What it takes to cut a kernel into tasks."""

    lanes: int
    instructions: int
    """For each vector of columns."""
    cell_bytes: int
    rows_together: int


class Schedule:
    def __init__(self, kernel: Kernel, machine: Machine, streamed: frozenset[int]) -> None:
        self.kernel = kernel
        self.varies, self._round = classify(kernel)
        self.lanes = self._choose_lanes(machine.vector_bytes)
        self.streamed = streamed
        """The slots whose stores bypass the caches."""
        self.transposed = [node for node in kernel.nodes if self._lies_by_columns(node)]

        folds = [node for node in kernel.nodes if node.op is k.REDUCE_ROW]
        self.takes_whole_rows = bool(folds)
        rounds = 1 + max(self._round.values())
        self.once = [node for node in kernel.nodes if not self.varies[node]]
        self.per_row: list[list[Node]] = [[] for _ in range(rounds)]
        """The scalar work that comes before each sweep."""
        for node in kernel.nodes:
            if self.varies[node] == BY_ROW and node.op is not k.REDUCE_ROW:
                self.per_row[self._round[node]].append(node)

        self.columns = self._column_sweep()
        self.sweeps: list[Sweep] = []
        at_end = [
            x for x in kernel.effects if x.op is k.WATCH and x.inputs[0].op is k.REDUCE_COLUMN
        ]
        swept = [effect for effect in kernel.effects if effect not in at_end]
        for n in range(rounds):
            goals = [fold for fold in folds if self._round[fold] == n + 1]
            goals += [x for x in swept if self._in_sweep(x) and self._round[x] == n]
            self.sweeps.append(self._row_sweep(goals))
        self.look_ahead = self._plan_prefetches()
        self.column_folds = [node for node in kernel.effects if node.op is k.REDUCE_COLUMN]
        offsets = (fold.inputs[0] for fold in self.column_folds)
        self.flush = [*self._needed(filter(self._in_sweep, offsets), ()), *at_end]
        """What it takes to address and watch the partial sums, stored after the last row."""
        self.cells, self.cell_bytes = self._lay_out_scratch()

    def cost(self, node: Node) -> int:
        if node.op in STRIDED and self.varies[node] & BY_LANE and node not in self.transposed:
            offset, stride = node.inputs[:2]
            if self.varies[offset] & BY_LANE or not (stride.is_const(1) or stride.is_const(0)):
                return _GATHER_COST
        return node.op.cost

    def outline(self) -> Outline:
        instructions = sum(self.cost(node) for sweep in self.sweeps for node in sweep.nodes)
        return Outline(
            self.lanes, instructions, self.cell_bytes, BAND_ROWS if self.transposed else 1
        )

    def _in_sweep(self, node: Node) -> bool:
        return bool(self.varies[node] & BY_COLUMN)

    def _choose_lanes(self, vector_bytes: int) -> int:
        if any(x.op in k.UPDATES and x.inputs[1].is_const(0) for x in self.kernel.effects):
            return 1  # Two lanes might add to one element.
        vectors = [node for node in self.kernel.nodes if self.varies[node] & BY_LANE]
        sizes = {node.dtype.itemsize for node in vectors if node.is_float}
        lanes, last = vector_bytes // (8 if sizes == {8} else 4), self.kernel.column_lengths[-1]
        # Half-empty vectors would take longer to fold and to divide than narrower ones.
        return (
            min(lanes, max(4, 1 << (last.attr - 1).bit_length())) if last.op is ops.CONST else lanes
        )

    def _lies_by_columns(self, node: Node) -> bool:
        """Whether it loads far apart along a row, but from neighbours in the following rows."""
        kernel = self.kernel
        if node.op is not k.LOAD or len(kernel.column_lengths) > 1 or self._is_epilogue:
            return False
        offset, stride, mask = node.inputs
        if not mask.is_const(True) or (stride.op is ops.CONST and abs(stride.attr) <= SHORT_STRIDE):
            return False
        *others, last = offset.inputs if offset.op is ops.ADD else [offset]
        is_innermost_row = last.op is k.ROW and last.attr == len(kernel.row_lengths) - 1
        return is_innermost_row and last not in ordered(others) and self.varies[offset] == BY_ROW

    @cached_property
    def _is_epilogue(self) -> bool:
        """Scratch memory is then the matmul's."""
        return any(node.op is k.PRODUCT for node in self.kernel.nodes)

    def _column_sweep(self) -> Sweep:
        if not self.kernel.row_lengths or self._is_epilogue:
            return Sweep()
        kept = {
            source
            for node in self.kernel.nodes
            if self.varies[node] & BY_ROW
            for source in node.inputs
            if self.varies[source] & (BY_ROW | BY_LANE) == BY_LANE
            and self._is_worth_keeping(source, ())
        }
        return Sweep([x for x in ordered(kept) if self._in_sweep(x)], set(), kept)

    def _row_sweep(self, goals: list[Node]) -> Sweep:
        source_of = {
            node: sweep
            for sweep in reversed(self.sweeps)
            for node in sweep.nodes
            if self.varies[node] & (BY_ROW | BY_LANE) == BY_ROW | BY_LANE
        }
        known = {*source_of, *self.columns.kept}
        frontier = {node for node in self._needed(goals, known) if node in known}
        recalled = {x for x in frontier if x in source_of and self._is_worth_keeping(x, frontier)}
        for node in recalled:
            source_of[node].kept.add(node)
        recalled |= self.columns.kept
        nodes = self._needed(goals, recalled)
        if self.kernel.overwrites:
            nodes.sort(key=lambda node: node.op in _WRITES)
        return Sweep(nodes, recalled.intersection(nodes))

    def _needed(self, goals: Iterable[Node], given: Container[Node]) -> list[Node]:
        """What a sweep must do for `goals`, each value just before its first use."""
        order: dict[Node, None] = {}
        stack = sorted(goals, key=lambda goal: -goal.serial)
        while stack:
            node = stack[-1]
            inputs = () if node in given or node in order else node.inputs
            missing = [x for x in inputs if x not in order and self._in_sweep(x)]
            if missing:
                stack += reversed(missing)
            else:
                order[stack.pop()] = None
        return list(order)

    def _is_worth_keeping(self, node: Node, at_hand: Container[Node]) -> bool:
        seen, pending, total = {node}, [node], 0
        while pending and total < _WORTH_KEEPING:
            current = pending.pop()
            total += self.cost(current)
            for source in current.inputs:
                free = source in at_hand or not self.varies[source] & BY_LANE
                if not free and source not in seen:
                    seen.add(source)
                    pending.append(source)
        return total >= _WORTH_KEEPING

    def _plan_prefetches(self) -> int:
        """The sweeps share the fetching of a later row by their length, so memory never idles."""
        streams = [node for node in self.kernel.nodes if self._is_stream(node)]
        sweeps = [sweep for sweep in self.sweeps if sweep.nodes]
        lengths = [sum(map(self.cost, sweep.nodes)) + _SWEEP_OVERHEAD for sweep in sweeps]
        ends = [round(x / sum(lengths) * len(streams) * PARTS) for x in accumulate(lengths)]
        for sweep, start, end in zip(sweeps, [0, *ends], ends, strict=False):
            for n, stream in enumerate(streams):
                parts = range(max(start - n * PARTS, 0), min(end - n * PARTS, PARTS))
                if parts:
                    sweep.prefetched.append((stream, parts))
                    offset = filter(self._in_sweep, stream.inputs[:1])
                    sweep.nodes[:] = dict.fromkeys([*self._needed(offset, ()), *sweep.nodes])
        lengths = [x.attr if x.op is ops.CONST else 1 for x in self.kernel.column_lengths]
        width = math.prod(lengths) if self.kernel.row_lengths else 1
        return math.ceil(_LOOK_AHEAD / width) * width

    def _is_stream(self, node: Node) -> bool:
        """Whether it walks through memory that it would otherwise wait for."""
        if node.op is not k.LOAD and (node.op is not k.STORE or node.attr in self.streamed):
            return False
        offset, stride = node.inputs[:2]
        is_dense = stride.op is ops.CONST and 0 < stride.attr <= SHORT_STRIDE
        walks = self.varies[offset] & ~BY_SEGMENT == (BY_ROW if self.kernel.row_lengths else 0)
        return is_dense and walks and self._round[offset] == 0

    def _lay_out_scratch(self) -> tuple[dict[Node, int], int]:
        """Each vector of columns has one cell, with a place for every kept value and partial sum.

        Scratch memory is then a single stream, however many values it holds.
        """
        kept = [x for sweep in (self.columns, *self.sweeps) for x in sweep.nodes if x in sweep.kept]
        cells, size = {}, 0
        for node in (*kept, *self.column_folds):
            cells[node] = size
            size += self.lanes * max(node.dtype.itemsize, 4)
        for node in self.transposed:
            cells[node] = size
            size += BAND_ROWS * self.lanes * node.dtype.itemsize
        return cells, size
