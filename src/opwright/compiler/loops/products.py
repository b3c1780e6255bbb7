"""Lowers a matmul to `dot` over slabs. Its tile goes to the epilogue while still in registers."""

import math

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


class ProductWriter:
    def __init__(
        self, b: Builder, interface: Interface, kernel: Kernel, schedule: Schedule, product: Product
    ) -> None:
        self._b, self._interface, self._kernel = b, interface, kernel
        self._schedule, self._product = schedule, product
        self._body = Body(b, interface, kernel, schedule)

    def write(self, sweeps: Sweeps, widening: Rules | None) -> None:
        """`widening` converts 16-bit operands, for a target whose `dot` does not take them."""
        interface, product, body = self._interface, self._product, self._body
        assert body.rows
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
            result = self._sum_of_slabs(matrix, row, column, site, widening)

            body.run(sweeps.once, site)
            site.positions |= {(k.PRODUCT, None): result, (k.LANE, None): column}
            row_lengths = [site.values[x].astype(row.dtype) for x in self._kernel.row_lengths]
            for axis, position in enumerate(digits(matrix * rows + row, row_lengths)):
                site.positions[k.ROW, axis] = position
            body.run(sweeps.rounds[0].nodes, site)

    def _sum_of_slabs(
        self, matrix: Value, row: Value, column: Value, site: Site, widening: Rules | None
    ) -> Value:
        b, interface, product = self._b, self._interface, self._product
        lengths = [
            interface.length(f"batch{n}", x) if n else matrix for n, x in enumerate(product.batch)
        ]
        batch = digits(matrix, lengths) if lengths else []
        left, *left_strides = self._operand("left", batch)
        right, *right_strides = self._operand("right", batch)
        depth = interface.length("depth", product.depth)
        inner = ir.vector_axis("inner", self._schedule.depth, row.dtype)
        dtype = dtypes.widened(product.left.buffer.dtype)
        total = Variable(ir.const(0.0, dtype, self._body.tile))
        with b.loop("slab", 0, depth, self._schedule.depth, [total], AxisKind.REDUCE) as first:
            a = b.load(
                interface.arrays["left"].memory,
                left + row * left_strides[0] + (first + inner.across()) * left_strides[1],
                site.row_mask & (inner.across() < depth - first),
            )
            c = b.load(
                interface.arrays["right"].memory,
                right + (first + inner.down()) * right_strides[0] + column * right_strides[1],
                (inner.down() < depth - first) & site.column_mask,
            )
            if widening and a.dtype != dtype:
                a, c = (self._widened(x, widening) for x in (a, c))
            total.value = ir.dot(a, c, total.value, interface.binding.precision)
        return total.value

    def _operand(self, side: str, batch: list[Value]) -> list[Value]:
        """Where its matrix starts, and its two strides."""
        interface = self._interface
        *outer, down, across = (
            interface.number(1) if x == 1 else interface.length(f"{side}_stride{axis}", x)
            for axis, x in enumerate(getattr(self._product, side).layout.strides)
        )
        moves = (position * stride for position, stride in zip(batch, outer, strict=True))
        return [self._b.place(sum(moves, interface.arrays[side].start)), down, across]

    def _widened(self, tile: Value, rules: Rules) -> Value:
        source = placeholder((), tile.dtype)
        (result,) = rewrite([Node(ops.CAST, (source,), (), dtypes.float32)], rules)
        site = Site({}, {source: tile})
        self._body.run((x for x in ordered([result]) if x is not source), site)
        return site.values[result]
