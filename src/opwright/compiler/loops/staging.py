"""A task's scratch memory: kept values, partial sums, and bands of transposed operands.

Each tile of columns has one cell, with a field for every value. So the values of one dtype are a
single stream through memory, however many there are.
"""

from collections import Counter

from opwright.compiler.loops import ir
from opwright.compiler.loops.body import Body, Site
from opwright.compiler.loops.builder import Builder, Variable
from opwright.compiler.loops.interface import Task
from opwright.compiler.loops.ir import Memory, Value
from opwright.compiler.loops.sweeps import Sweeps
from opwright.compiler.loops.vectors import LINE_BYTES
from opwright.ir.dtypes import DType
from opwright.ir.graph import short_name
from opwright.ir.node import Node

BAND_ROWS = 32
"""How many rows of a transposed operand are staged at once."""
_COLUMNS_AHEAD = 16
_NEAR_STRIDE = 256


class Cells:
    def __init__(self, b: Builder, body: Body, sweeps: Sweeps) -> None:
        self._b, self._body, self._staged = b, body, sweeps.staged
        self._width = ir.length_of(body.lanes)
        every = sweeps.invariant, *sweeps.rounds
        kept = [x for sweep in every for x in sweep.nodes if x in sweep.kept]
        self._lengths = Counter[DType]()
        self._fields: dict[Node, int] = {}
        for node in (*kept, *sweeps.column_reductions):
            self._fields[node] = self._new_field(node, 1)
        self._bands = {node: self._new_field(node, BAND_ROWS) for node in sweeps.staged}
        self.bytes = sum(dtype.itemsize * length for dtype, length in self._lengths.items())
        """Of one cell."""
        self._memories: dict[DType, Memory] = {}
        self._indices: dict[tuple[Value, DType], Value] = {}

    def _new_field(self, node: Node, rows: int) -> int:
        self._lengths[node.dtype] += rows * self._width
        return self._lengths[node.dtype] - rows * self._width

    def allocate(self, count: Value) -> None:
        """The widest dtype comes first, which keeps all of them aligned."""
        for dtype in sorted(self._lengths, key=lambda x: -x.itemsize):
            size = count * self._lengths[dtype]
            self._memories[dtype] = self._b.local(f"cells_{short_name(dtype)}", dtype, size)

    def _index(self, dtype: DType, cell: Value) -> Value:
        if (cell, dtype) not in self._indices:
            self._indices[cell, dtype] = cell * self._lengths[dtype] + self._body.lanes.across()
        return self._indices[cell, dtype]

    def read(self, node: Node, site: Site) -> Value:
        index = self._index(node.dtype, site.cell) + self._fields[node]
        return self._b.load(self._memories[node.dtype], index)

    def write(self, node: Node, value: Value, site: Site) -> None:
        index = self._index(node.dtype, site.cell) + self._fields[node]
        self._b.store(self._memories[node.dtype], index, value)

    # Transposed operands

    def read_staged(self, node: Node, row_in_band: Value, site: Site) -> Value:
        index = self._index(node.dtype, site.cell) + row_in_band * self._width + self._bands[node]
        return self._b.load(self._memories[node.dtype], index)

    def stage_band(
        self, task: Task, row: Value, rows_left: Value, band: list[Variable], site: Site
    ) -> Value:
        """Stages the next band when `row` reaches its end. Gives the row's position in its band."""
        b, (start, end) = self._b, band
        lanes, rows = self._body.lanes, ir.vector_axis("band", self._width)
        with b.when(row.equals(end.value), band):
            count = rows_left.at_most(task.end_row - row).at_most(BAND_ROWS)
            start.value, end.value = row, b.place(row + count)
            with b.loop("column", task.first_column, task.end_column, self._width) as column:
                cell = (column - task.first_column) // self._width
                # Columns past the last repeat it, and rows are rounded up to a whole square.
                columns = column + lanes.down().at_most(task.end_column - column - 1)
                for node in self._staged:
                    self._prefetch(node, column, site)
                with b.loop("square", 0, count, self._width) as first:
                    exists = rows.across() < count - first
                    for node in self._staged:
                        offset, stride = (site.values[x] for x in node.inputs[:2])
                        source = offset + first + rows.across() + columns * stride
                        square = b.load(self._body.array(node).memory, source, exists).transposed()
                        index = self._index(node.dtype, cell) + (first + rows.down()) * self._width
                        b.store(self._memories[node.dtype], index + self._bands[node], square)
        return b.place(row - start.value)

    def _prefetch(self, load: Node, column: Value, site: Site) -> None:
        """Later columns of this band if they lie close together, or else these of the next band."""
        b, (offset, stride) = self._b, (site.values[x] for x in load.inputs[:2])
        ahead = b.place(
            offset + ir.where(stride <= _NEAR_STRIDE, stride * _COLUMNS_AHEAD, BAND_ROWS)
        )
        with b.loop("ahead", column, column + self._width) as each:
            for row in range(0, BAND_ROWS, LINE_BYTES // load.dtype.itemsize):
                b.prefetch(self._body.array(load).memory, ahead + each * stride + row)
