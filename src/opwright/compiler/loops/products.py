"""Lowers a matmul to `dot` over slabs. Its tile goes to the epilogue while still in registers."""

import math
from collections.abc import Sequence

from opwright.compiler.loops import ir
from opwright.compiler.loops.addressing import digits
from opwright.compiler.loops.body import Body, Site
from opwright.compiler.loops.builder import Builder, Variable
from opwright.compiler.loops.interface import Interface
from opwright.compiler.loops.ir import AxisKind, Value
from opwright.compiler.loops.schedule import Schedule
from opwright.compiler.loops.sweeps import Sweeps
from opwright.compiler.schedule import kernel as k
from opwright.compiler.schedule.kernel import Kernel
from opwright.compiler.schedule.statements import Product
from opwright.ir import dtypes, ops
from opwright.ir.graph import ordered
from opwright.ir.node import Node, placeholder
from opwright.ir.rewrite import Rules, rewrite

_SIDES = ("left", "right")


class ProductWriter:
    def __init__(
        self,
        b: Builder,
        interface: Interface,
        kernel: Kernel,
        schedule: Schedule,
        product: Product,
        prologues: Sequence[Kernel | None],
    ) -> None:
        self._b, self._interface, self._kernel = b, interface, kernel
        self._schedule, self._product, self._prologues = schedule, product, prologues
        self._body = Body(b, interface, kernel, schedule)

    def write(self, sweeps: Sweeps, widening: Rules | None) -> None:
        """`widening` converts 16-bit operands, for a target whose `dot` does not take them."""
        interface, product, body = self._interface, self._product, self._body
        assert body.rows
        self._widening = widening
        height, width = self._schedule.rows, self._schedule.columns
        blocks = math.ceil(product.rows / height), math.ceil(product.columns / width)
        with interface.grid(math.prod((*product.batch, *blocks))) as program:
            inner = interface.count("row_blocks", blocks[0]), interface.number(blocks[1])
            matrix, down, across = digits(program, [program, *inner])
            top, left, rows = down * height, across * width, interface.length("rows", product.rows)
            site = Site({}, row_mask=body.rows.down() < rows - top)
            if product.columns % width:
                site.column_mask = body.lanes.across() < interface.number(product.columns) - left
            row, column = top + body.rows.down(), left + body.lanes.across()
            result = self._result(matrix, top, row, column, site)

            body.run(sweeps.once, site)
            site.positions |= {(k.PRODUCT, None): result, (k.LANE, None): column}
            row_lengths = [site.values[x].astype(row.dtype) for x in self._kernel.row_lengths]
            for axis, position in enumerate(digits(matrix * rows + row, row_lengths)):
                site.positions[k.ROW, axis] = position
            body.run(sweeps.rounds[0].nodes, site)

    def _result(self, matrix: Value, top: Value, row: Value, column: Value, site: Site) -> Value:
        b, interface, product = self._b, self._interface, self._product
        strides = self._strides(0), self._strides(1)
        depth = interface.number(0), interface.length("depth", product.depth)
        if not product.bounds:
            lengths = [
                interface.length(f"batch{n}", x) if n else matrix
                for n, x in enumerate(product.batch)
            ]
            batch = digits(matrix, lengths) if lengths else []
            return self._sum_of_slabs(strides, (batch, batch), depth, row, column, site)
        if product.batch:
            return self._sum_of_slabs(strides, ([], []), self._bounds(matrix), row, column, site)
        result = Variable(self._zeros())
        with b.loop("group", 0, interface.count("groups", product.groups), 1, [result]) as group:
            first, end = self._bounds(group)
            with b.when((first < (top + self._schedule.rows).at_most(end)) & (top < end), [result]):
                found = self._sum_of_slabs(strides, ([], [group]), depth, row, column, site)
                result.value = ir.where((first <= row) & (row < end), found, result.value)
        return result.value

    def _zeros(self) -> Value:
        return ir.const(0.0, dtypes.widened(self._product.left.buffer.dtype), self._body.tile)

    def _bounds(self, group: Value) -> tuple[Value, Value]:
        memory, start, _ = self._interface.arrays["bounds"]
        first, end = (self._b.load(memory, start + group + n).astype(group.dtype) for n in (0, 1))
        return self._b.place(first), self._b.place(end)

    def _strides(self, side: int) -> list[Value]:
        interface = self._interface
        return [
            interface.number(1) if x == 1 else interface.length(f"{_SIDES[side]}_stride{axis}", x)
            for axis, x in enumerate(self._product.operands[side].layout.strides)
        ]

    def _sum_of_slabs(
        self,
        strides: tuple[list[Value], list[Value]],
        batches: tuple[list[Value], list[Value]],
        depth: tuple[Value, Value],
        row: Value,
        column: Value,
        site: Site,
    ) -> Value:
        b, (start, end), total = self._b, depth, Variable(self._zeros())
        left, right = (
            b.place(sum((x * y for x, y in zip(batch, own, strict=False)), row.like(0)))
            for batch, own in zip(batches, strides, strict=True)
        )
        inner = ir.vector_axis("inner", self._schedule.depth, row.dtype)
        with b.loop("slab", start, end, self._schedule.depth, [total], AxisKind.REDUCE) as first:
            place = Site({}, row_mask=site.row_mask, column_mask=inner.across() < end - first)
            a = self._tile(0, left, (row, first + inner.across()), strides[0][-2:], place)
            place = Site({}, row_mask=inner.down() < end - first, column_mask=site.column_mask)
            c = self._tile(1, right, (first + inner.down(), column), strides[1][-2:], place)
            if self._widening and a.dtype != total.value.dtype:
                a, c = (self._widened(x, self._widening) for x in (a, c))
            total.value = ir.dot(a, c, total.value, self._interface.binding.precision)
        if not self._product.skips_padding:
            return total.value
        # Only padding that met an infinite weight can have made a NaN that is not in the formula.
        with b.when(_has_nan(total.value), [total]):
            total.value = self._zeros()
            with b.loop("term", start, end, 1, [total], AxisKind.REDUCE) as n:
                places = Site({}, row_mask=site.row_mask), Site({}, column_mask=site.column_mask)
                a = self._tile(0, left, (row, n), strides[0][-2:], places[0])
                c = self._tile(1, right, (n, column), strides[1][-2:], places[1])
                kernel = self._prologues[0]
                assert kernel
                is_inside = _unmasked(kernel.effects[0].inputs[0], places[0])
                a, c = (x.astype(total.value.dtype) for x in (a, c))
                total.value = ir.where(is_inside, ir.apply(ops.FMA, a, c, total.value), total.value)
        return total.value

    def _tile(
        self, side: int, matrix: Value, at: tuple[Value, Value], strides: list[Value], site: Site
    ) -> Value:
        """Of an operand whose matrix starts there. It has zeros outside the site's masks."""
        mask = site.row_mask & site.column_mask
        if not (kernel := self._prologues[side]):
            memory, start, _ = self._interface.arrays[_SIDES[side]]
            index = start + matrix + at[0] * strides[0] + at[1] * strides[1]
            return self._b.load(memory, index, mask)
        row, column = at[:: -1 if self._product.is_transposed(side) else 1]
        lengths = [*kernel.row_lengths, *kernel.column_lengths]
        self._body.run(lengths, site)
        rows = site.lengths(kernel.row_lengths, row.dtype)
        columns = site.lengths(kernel.column_lengths, row.dtype)
        row = matrix // self._product.prologue_width(side) + row
        *outer, site.positions[k.LANE, None] = digits(column, columns)
        site.positions.update(((k.COLUMN, n), x) for n, x in enumerate(outer))
        site.positions.update(((k.ROW, n), x) for n, x in enumerate(digits(row, rows)))
        (value,) = kernel.effects[0].inputs
        self._body.run(ordered([value]), site)
        return ir.where(mask, site.values[value].over(ir.joined(at)), 0.0)

    def _widened(self, tile: Value, rules: Rules) -> Value:
        source = placeholder((), tile.dtype)
        (result,) = rewrite([Node(ops.CAST, (source,), (), dtypes.float32)], rules)
        site = Site({}, {source: tile})
        self._body.run((x for x in ordered([result]) if x is not source), site)
        return site.values[result]


def _has_nan(tile: Value) -> Value:
    found = tile.differs(tile).astype(dtypes.int32)
    for axis in filter(None, reversed(tile.axes)):
        (found,) = ir.reduce(axis, ir.monoid_of(ops.MAX, found.dtype), found)
    return found.differs(0)


def _unmasked(read: Node, site: Site) -> Value:
    """Where a read of a padded array is inside it."""
    if read.op is ops.WHERE:
        return site.values[read.inputs[0]] & _unmasked(read.inputs[1], site)
    if read.op is k.LOAD:
        return site.values[read.inputs[2]]
    return site.values[read].differs(0)
