"""A row kernel in Triton: each program takes a block of rows, or a chunk if it sums columns."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from opwright.compiler.loops.variation import BY_COLUMN
from opwright.compiler.schedule import kernel as k
from opwright.compiler.schedule.kernel import Launch
from opwright.ir import build, ops
from opwright.ir.node import Node
from opwright.targets.triton import text
from opwright.targets.triton.blocks import Block, in_order_of_need
from opwright.targets.triton.printer import Positions, Printer
from opwright.targets.triton.rewrites import TRAITS
from opwright.targets.triton.text import literal


def sizes(launch: Launch, block: Block) -> tuple[int, dict[str, int]]:
    """The number of programs, and the arguments by which each finds its block."""
    group_rows = launch.group_rows or launch.rows
    rows = TRAITS.chunk_rows(launch.group_rows, launch.width) if launch.group_rows else block.rows
    chunks = math.ceil(group_rows / rows)
    blocks = 1 if block.loops else math.ceil(launch.width / block.columns)
    named = {"group_rows": group_rows, "chunks": chunks, "width": launch.width, "blocks": blocks}
    return launch.rows // group_rows * chunks * blocks, named


class RowKernel:
    def __init__(self, printer: Printer, launch: Launch) -> None:
        self.printer, self.w, self.block = printer, printer.w, printer.block
        self.kernel, self.chunk_rows = (
            printer.kernel,
            TRAITS.chunk_rows(launch.group_rows, launch.width),
        )
        self.column_folds = [x for x in self.kernel.effects if x.op is k.REDUCE_COLUMN]
        lengths = self.kernel.column_lengths
        is_fixed = all(length.op is ops.CONST for length in lengths)
        self.width = math.prod(length.attr for length in lengths) if is_fixed else "width"
        self.totals: dict[Node, str] = {}

    def print(self) -> None:
        w, block = self.w, self.block
        is_whole = block.loops or (isinstance(self.width, int) and self.width <= block.columns)
        w.do("chunk = program" if is_whole else "chunk = program // blocks")
        if not block.loops:
            self._set_columns("0" if is_whole else f"program % blocks * {block.columns}")
        if not self.column_folds:
            self._set_rows(f"chunk * {block.rows}", "group_rows")
            self._rows()
            return
        w.do("group = chunk // chunks * group_rows")
        w.do(f"first_row = group + chunk % chunks * {self.chunk_rows}")
        w.do(f"end_row = tl.minimum(first_row + {self.chunk_rows}, group + group_rows)")
        if not block.loops:
            self.totals = {x: self._neutral(x, x.attr[1]) for x in self.column_folds}
        with self._each_block_of_rows():
            self._rows()
        for fold, total in self.totals.items():
            self.printer.store_columns(fold, self.printer.fold(fold, total, fold.attr[1], 0))

    def _set_rows(self, first: str, end: str) -> None:
        index = self.w.let(f"{first} + {self.printer.counting(self.block.rows)}[:, None]", "rows")
        self.printer.rows = Positions(index, self.w.let(f"{index} < {end}", "row_exists"))

    def _set_columns(self, first: str) -> None:
        index = self.w.let(
            f"{first} + {self.printer.counting(self.block.columns)}[None, :]", "columns"
        )
        self.printer.columns = Positions(
            index, self.w.let(f"{index} < {self.width}", "column_exists")
        )

    def _neutral(self, fold: Node, combine: ops.Op, shape: str | None = None) -> str:
        value = build.identity(combine, fold.dtype)
        return self.w.let(literal(value, fold.dtype, shape or self.printer.shape), "total")

    @contextmanager
    def _each_block_of_rows(self) -> Iterator[None]:
        loop: AbstractContextManager[str] = nullcontext("first_row")
        if self.block.rows < self.chunk_rows:
            loop = self.w.loop("row", "first_row", "end_row", self.block.rows)
        with loop as self.first, self.printer.scope():
            self._set_rows(self.first, "end_row")
            yield

    def _rows(self) -> None:
        printer, effects = self.printer, self.kernel.effects
        if not self.block.loops:
            printer.effects(effects, self._add_in_registers)
            return
        folds = [node for node in self.kernel.nodes if node.op is k.REDUCE_ROW]
        for n in range(1 + max(printer.rounds.values())):
            due = [x for x in effects if printer.rounds[x] == n]
            printer.effects(
                [x for x in due if not printer.varies[x] & BY_COLUMN], self._add_in_memory
            )
            swept = [x for x in due if printer.varies[x] & BY_COLUMN]
            self._sweep([x for x in folds if printer.rounds[x] == n + 1], swept)
        if self.column_folds:
            self.w.do("tl.debug_barrier()")  # The next row reads the sums that this one stored.

    def _sweep(self, folds: list[Node], effects: list[Node]) -> None:
        """One loop along the row, which computes again whatever an earlier one did."""
        w, printer = self.w, self.printer
        needed = in_order_of_need([x for y in (*folds, *effects) for x in y.inputs], printer.values)
        if not (folds or effects):
            return
        sums = [node for node in needed if node.op is ops.CUMSUM]
        printer.running = {x: self._neutral(x, ops.ADD, f"({self.block.rows}, 1)") for x in sums}
        totals = {fold: self._neutral(fold, fold.attr) for fold in folds}
        with w.loop("column", 0, self.width, self.block.columns) as first, printer.scope():
            self._set_columns(first)
            for fold, total in totals.items():
                self._accumulate(fold, fold.attr, total)
            printer.effects(effects, self._add_in_memory)
        for fold, total in totals.items():
            printer.values[fold] = printer.fold(fold, total, fold.attr, 1)

    def _accumulate(self, fold: Node, combine: ops.Op, total: str) -> None:
        term = self.printer.filled(fold, combine)
        self.w.do(f"{total} = {text.combined(combine, fold.dtype, total, term)}")

    def _add_in_registers(self, fold: Node) -> None:
        self._accumulate(fold, fold.attr[1], self.totals[fold])

    def _add_in_memory(self, fold: Node) -> None:
        """The program's partial sums are as wide as its rows, so they do not fit either."""
        printer, combine = self.printer, fold.attr[1]
        term, earlier = printer.filled(fold, combine), printer.load_columns(fold)
        total = text.combined(combine, fold.dtype, earlier, term)
        printer.store_columns(
            fold, self.w.let(f"tl.where({self.first} == first_row, {term}, {total})")
        )
