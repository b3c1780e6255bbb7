"""The loops of one task, over its rows and its tiles of columns. `rows.py` fills them."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from opwright.compiler.loops import ir
from opwright.compiler.loops.addressing import digits
from opwright.compiler.loops.body import Body, Site
from opwright.compiler.loops.builder import Builder, Variable
from opwright.compiler.loops.interface import Task
from opwright.compiler.loops.ir import TRUE, Value
from opwright.compiler.loops.schedule import Schedule
from opwright.compiler.schedule import kernel as k
from opwright.compiler.schedule.kernel import Kernel
from opwright.ir import ops


class Nest:
    def __init__(
        self, b: Builder, body: Body, kernel: Kernel, schedule: Schedule, task: Task, site: Site
    ) -> None:
        self._b, self._body, self._schedule, self.task = b, body, schedule, task
        self.row_lengths = site.lengths(kernel.row_lengths, task.chunk.dtype)
        self.column_lengths = site.lengths(kernel.column_lengths, task.chunk.dtype)
        *segments, last = self.column_lengths
        takes_whole_rows = segments or any(x.op is k.REDUCE_ROW for x in kernel.nodes)
        # A tile with an axis of rows spans all the axes of the columns. Otherwise each has a loop.
        self._segments = [] if schedule.rows else segments
        self._span = task.first_column, task.end_column
        if takes_whole_rows and not schedule.rows:
            self._span = last.like(0), last
        spanned = self._spanned = self.column_lengths[len(self._segments) :]
        is_fixed = all(x.op is ops.CONST for x in spanned)
        self._width: int | None = math.prod(x.attr for x in spanned) if is_fixed else None
        is_prologue = any(x.op is k.OPERAND for x in kernel.effects)
        self._cuts_segments = is_prologue and self._segments
        if is_prologue:  # It is asked for any columns, and not just for whole vectors of them.
            self._width = None

    def tiles_of_columns(self) -> Value:
        start, end = self._span
        count = (end - start + (self._schedule.columns - 1)) // self._schedule.columns
        return math.prod(self._segments, start=count)

    def is_longer_than(self, tiles: int) -> bool:
        lengths = (x.attr if x.op is ops.CONST else math.inf for x in self.column_lengths)
        return math.prod(lengths) > tiles * self._schedule.columns

    @contextmanager
    def each_row(
        self, outer: Site, carries: Sequence[Variable], is_once: bool
    ) -> Iterator[tuple[Site, Value]]:
        """Gives the first row of each tile. With `is_once`, one tile holds all the task's rows."""
        b, task, axis, site = self._b, self.task, self._body.rows, outer.inner()
        if axis is None:
            with self._odometer(site, carries) as row:
                yield site, row
            return
        with ExitStack() as stack:
            row = task.first_row
            if not is_once:
                loop = b.loop("row", row, task.end_row, self._schedule.rows, carries)
                row = stack.enter_context(loop)
            site.row_mask = axis.down() < task.end_row - row
            for n, position in enumerate(digits(row + axis.down(), self.row_lengths)):
                site.positions[k.ROW, n] = position
            yield site, row

    @contextmanager
    def _odometer(self, site: Site, carries: Sequence[Variable]) -> Iterator[Value]:
        """The position on each axis of the rows is carried along, which spares divisions."""
        task, lengths = self.task, self.row_lengths
        counters = list(map(Variable, digits(task.first_row, lengths))) if lengths[1:] else []
        with self._b.loop("row", task.first_row, task.end_row, 1, [*carries, *counters]) as row:
            for axis, position in enumerate([x.value for x in counters] or [row]):
                site.positions[k.ROW, axis] = position
            yield row
            step = row.like(1)
            for counter, length in zip(counters[:0:-1], lengths[:0:-1], strict=False):
                following = counter.value + step
                wraps = following.equals(length)
                counter.value = ir.where(wraps, row.like(0), following)
                step = wraps.astype(row.dtype)
            for counter in counters[:1]:
                counter.value += step

    def at_columns(self, site: Site, first: Value, *, is_whole: bool = False) -> Site:
        """Moves `site` to the tile of columns from `first`."""
        lanes, columns = self._body.lanes.across(), self._schedule.columns
        is_whole |= self._width is not None and self._width % columns == 0
        site.column, site.column_mask = first, TRUE if is_whole else lanes < self._span[1] - first
        *outer, site.positions[k.LANE, None] = digits(first + lanes, self._spanned)
        site.positions.update(((k.COLUMN, n), x) for n, x in enumerate(outer))
        return site

    @contextmanager
    def _segments_of_task(self, site: Site) -> Iterator[tuple[Value, Value]]:
        """A task may start and end within one. Gives the part of each that belongs to it."""
        first, end, width = self.task.first_column, self.task.end_column, self.column_lengths[-1]
        with self._b.loop("segment", first // width, (end - 1) // width + 1) as segment:
            for axis, position in enumerate(digits(segment, self._segments)):
                site.positions[k.COLUMN, axis] = self._b.place(position)
            site.segment = before = self._b.place(segment * width)
            yield first - before.at_most(first), (end - before).at_most(width)

    def each_tile(
        self,
        outer: Site,
        write: Callable[[Site], None],
        carries: Sequence[Variable] = (),
        end_block: Callable[[], None] | None = None,
        counts_cells: bool = False,
    ) -> None:
        """Has `write` do each tile of columns, and `end_block` follow each block of a long sum."""
        b, (start, end), columns = self._b, self._span, self._schedule.columns
        cell = Variable(start.like(0))
        carries = [*carries, cell] if counts_cells else carries

        def step(first: Value, is_whole: bool) -> None:
            write(self.at_columns(outer.inner(cell=cell.value), first, is_whole=is_whole))
            cell.value += int(counts_cells)

        def steps(start: Value, end: Value) -> None:
            with b.loop("column", start, end, columns, carries) as first:
                step(first, self._schedule.peels_tail)

        def blocks(end: Value) -> None:
            if not end_block:
                steps(start, end)
                return
            length = columns * self._schedule.sum_block
            with b.loop("block", start, end, length, carries) as first:
                steps(first, (first + length).at_most(end))
                end_block()

        with ExitStack() as stack:
            outer = outer.inner() if self._segments else outer
            if self._cuts_segments:
                start, end = self._span = stack.enter_context(self._segments_of_task(outer))
            for axis, length in enumerate([] if self._cuts_segments else self._segments):
                loop = b.loop(f"segment{axis}", 0, length, 1, carries)
                outer.positions[k.COLUMN, axis] = stack.enter_context(loop)
            if not self._schedule.peels_tail:
                blocks(end)
                return
            whole = start + ((end - start) & -columns)
            if self._width is None or self._width >= columns:
                blocks(whole)
            if self._width is None or self._width % columns:
                with b.when(whole < end, carries):
                    step(whole, False)
                    if end_block:
                        end_block()
