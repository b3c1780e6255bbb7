"""Lowers a kernel's sweeps to the loop IR. Reductions become what the loops carry."""

from opwright.compiler.loops import ir
from opwright.compiler.loops.body import Body, Site
from opwright.compiler.loops.builder import Builder, Variable
from opwright.compiler.loops.interface import Interface, Task
from opwright.compiler.loops.ir import Monoid, Value
from opwright.compiler.loops.nest import Nest
from opwright.compiler.loops.schedule import Schedule
from opwright.compiler.loops.staging import Cells
from opwright.compiler.loops.sweeps import PARTS, Sweep, Sweeps
from opwright.compiler.loops.vectors import LINE_BYTES
from opwright.compiler.schedule import kernel as k
from opwright.compiler.schedule.kernel import Kernel
from opwright.ir import dtypes, ops
from opwright.ir.node import Node


def _monoid(node: Node) -> Monoid:
    combine = {k.REDUCE_ROW: node.attr, ops.CUMSUM: ops.ADD}.get(node.op) or node.attr[1]
    return ir.monoid_of(combine, node.dtype)


def _identity(node: Node) -> Value:
    return _monoid(node).identities[0]


def _combined(node: Node, a: Value, b: Value) -> Value:
    return ir.apply(_monoid(node).results[0].op, a, b)


class RowWriter:
    def __init__(
        self, b: Builder, interface: Interface, kernel: Kernel, schedule: Schedule, sweeps: Sweeps
    ) -> None:
        self._b, self._kernel, self._schedule, self._sweeps = b, kernel, schedule, sweeps
        self._body = Body(b, interface, kernel, schedule)
        self.cells = Cells(b, self._body, sweeps) if schedule.uses_scratch else None
        self._totals: dict[Node, Variable] = {}
        """For each reduction and running sum that is under way."""

    def write(self, task: Task, *, holds_rows: bool = False) -> None:
        """With `holds_rows`, one tile has all the rows of the task."""
        body, sweeps, site = self._body, self._sweeps, Site({(k.CHUNK, None): task.chunk})
        body.run(sweeps.once, site)
        nest = self._nest = Nest(self._b, body, self._kernel, self._schedule, task, site)
        if not self._schedule.sweeps:
            nest.at_columns(site, task.first_column)
        if self.cells:
            self.cells.allocate(nest.tiles_of_columns())
        self._sweep(sweeps.invariant, site)
        carries = self._start_partial_sums(site)
        band = [Variable(task.first_row) for _ in range(2 if sweeps.staged else 0)]
        with nest.each_row(site, [*carries, *band], holds_rows) as (inner, self._row):
            for sweep in sweeps.rounds:
                body.run(sweep.before, inner)
                if self.cells and band and sweep is sweeps.rounds[0]:
                    last = len(nest.row_lengths) - 1
                    left = nest.row_lengths[last] - inner.positions[k.ROW, last]
                    self._row_in_band = self.cells.stage_band(task, self._row, left, band, inner)
                self._sweep(sweep, inner)
            if sweeps.column_reductions and not (self.cells or carries):
                self._b.barrier()  # Another thread may load the partial sum that one has stored.
        if sweeps.column_reductions and self.cells:
            nest.each_tile(site, self._store_partial_sums, counts_cells=True)
        elif carries:
            self._store_partial_sums(site)

    # Sweeps

    def _sweep(self, sweep: Sweep, site: Site) -> None:
        if not self._schedule.sweeps:
            self._tile(sweep, site)
            return
        body, totals = self._body, self._totals
        reductions = [x for x in sweep.nodes if x.op is k.REDUCE_ROW]
        running = [x for x in sweep.nodes if x.op is ops.CUMSUM and x not in sweep.recalled]
        totals.update((x, Variable(_identity(x).over(body.tile))) for x in reductions)
        totals.update((x, Variable(_identity(x).over((body.rows, None)))) for x in running)
        is_long = self._schedule.sum_block and self._nest.is_longer_than(self._schedule.sum_block)
        sums = [x for x in reductions if is_long and x.is_float and x.attr is ops.ADD]
        zeros = (
            ir.const(0.0, dtypes.float64 if self._schedule.widens_sums else x.dtype) for x in sums
        )
        wide = {x: Variable(zero.over(body.tile)) for x, zero in zip(sums, zeros, strict=True)}

        def end_block() -> None:
            for node, total in wide.items():
                total.value += totals[node].value.astype(total.value.dtype)
                totals[node].value = _identity(node).over(body.tile)

        if sweep.nodes:
            self._nest.each_tile(
                site,
                lambda inner: self._tile(sweep, inner),
                [*(totals[x] for x in (*reductions, *running)), *wide.values()],
                end_block if wide else None,
                counts_cells=bool(self.cells and self.cells.bytes),
            )
        for node in reductions:
            total = (wide.get(node) or totals[node]).value.astype(node.dtype)
            site.values[node] = self._b.place(*ir.reduce(body.lanes, _monoid(node), total))

    def _tile(self, sweep: Sweep, site: Site) -> None:
        waiting = sweep.prefetched[::-1]
        for n, node in enumerate(sweep.nodes, 1):
            if self.cells and node in sweep.recalled:
                site.values[node] = self.cells.read(node, site)
            else:
                self._node(node, site)
            if self.cells and node in sweep.kept:
                self.cells.write(node, site.values[node], site)
            # Prefetches are spread among the arithmetic, so that they never wait for one another.
            due = len(sweep.prefetched) * (len(sweep.nodes) - n) // len(sweep.nodes)
            while len(waiting) > due and waiting[-1][0].inputs[0] in site.values:
                self._prefetch(*waiting.pop(), site)
        self._body.report_nan(site)

    def _node(self, node: Node, site: Site) -> None:
        if node.op is k.REDUCE_ROW:
            self._reduce_row(node, site)
        elif node.op is ops.CUMSUM:
            self._running_sum(node, site)
        elif node.op is k.REDUCE_COLUMN:
            self._reduce_column(node, site)
        elif node.op is k.PRODUCT:
            place = self._body.in_matmul(self._nest.task, self._row, node.dtype, site)
            site.values[node] = self._b.load(*place, site.column_mask)
        elif node.op is k.OPERAND:  # Its rows have room for a whole vector after their end.
            place = self._body.in_matmul(self._nest.task, self._row, node.dtype, site)
            self._b.store(*place, site.values[node.inputs[0]].over(self._body.tile))
        elif self.cells and node.op is k.LOAD and node in self._sweeps.staged:
            site.values[node] = self.cells.read_staged(node, self._row_in_band, site)
        else:
            self._body.node(node, site)

    def _prefetch(self, access: Node, parts: range, site: Site) -> None:
        """As the sweep crosses its row, this crosses those parts of a later one."""
        offset, stride = site.values[access.inputs[0]], access.inputs[1].attr
        if len(parts) < PARTS:
            before = self._nest.column_lengths[-1] * parts.start
            index = offset + (before + site.column * len(parts)) // PARTS * stride
        else:
            index = self._body.index(access, site)
        # The other components of an interleaved array fetch the lines between.
        _, component = k.offset_and_component(access)
        ahead = self._sweeps.look_ahead * stride + component * self._schedule.columns
        crossed = self._schedule.columns * len(parts) // PARTS
        for line in range(0, max(crossed, 1), LINE_BYTES // access.dtype.itemsize):
            self._b.prefetch(self._body.array(access).memory, index + (ahead + line))

    # Reductions

    def _term(self, node: Node, mask: Value, site: Site) -> Value:
        return ir.where(mask, site.values[node.inputs[-1]], _identity(node)).over(self._body.tile)

    def _accumulate(self, node: Node, term: Value) -> None:
        total = self._totals[node]
        total.value = self._b.place(_combined(node, total.value, term))

    def _reduce_row(self, node: Node, site: Site) -> None:
        term = self._term(node, site.column_mask, site)
        if self._schedule.sweeps:
            self._accumulate(node, term)
        else:
            site.values[node] = self._b.place(*ir.reduce(self._body.lanes, _monoid(node), term))

    def _running_sum(self, node: Node, site: Site) -> None:
        lanes = self._body.lanes
        (sums,) = ir.scan(lanes, _monoid(node), self._term(node, site.column_mask, site))
        if self._schedule.sweeps:
            sums = ir.apply(ops.ADD, self._totals[node].value, sums)
            self._totals[node].value = sums.last(lanes)
        site.values[node] = self._b.place(sums)

    def _start_partial_sums(self, site: Site) -> list[Variable]:
        """They lie in scratch memory or, if a tile holds its columns, in registers."""
        nodes, cells = self._sweeps.column_reductions, self.cells
        if nodes and cells:

            def clear(inner: Site) -> None:
                for node in nodes:
                    cells.write(node, _identity(node), inner)

            self._nest.each_tile(site, clear, counts_cells=True)
        elif not self._schedule.sweeps:
            self._totals.update((x, Variable(_identity(x).over(self._body.tile))) for x in nodes)
            return [self._totals[x] for x in nodes]
        return []

    def _over_rows(self, node: Node, tile: Value) -> Value:
        return ir.reduce(self._body.rows, _monoid(node), tile)[0] if self._body.rows else tile

    def _reduce_column(self, node: Node, site: Site) -> None:
        term = self._term(node, site.row_mask, site)
        if self.cells:
            self.cells.write(node, _combined(node, self.cells.read(node, site), term), site)
        elif not self._schedule.sweeps:
            self._accumulate(node, term)
        else:  # With neither, they are added up in the memory of the result.
            body, term = self._body, self._over_rows(node, term)
            earlier = self._b.load(
                body.array(node).memory, body.index(node, site), site.column_mask
            )
            is_first = self._row.equals(self._nest.task.first_row)
            body.store(node, ir.where(is_first, term, _combined(node, earlier, term)), site)

    def _store_partial_sums(self, site: Site) -> None:
        for node in self._sweeps.column_reductions:
            if self.cells:
                site.values[node] = self.cells.read(node, site)
            else:
                site.values[node] = self._b.place(self._over_rows(node, self._totals[node].value))
        self._body.run(self._sweeps.flush, site)
        for node in self._sweeps.column_reductions:
            self._body.store(node, site.values[node], site)
