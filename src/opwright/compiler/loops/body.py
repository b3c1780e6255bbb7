"""A kernel's nodes as values of the loop IR, at one site in its loops."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from opwright.compiler.loops import ir, status
from opwright.compiler.loops.builder import Builder
from opwright.compiler.loops.interface import Array, Interface, Task
from opwright.compiler.loops.ir import SCALAR, TRUE, Axes, Memory, Value
from opwright.compiler.loops.schedule import Schedule
from opwright.compiler.loops.sweeps import WRITES
from opwright.compiler.schedule import kernel as k
from opwright.compiler.schedule.kernel import Kernel
from opwright.ir import ops
from opwright.ir.dtypes import DType
from opwright.ir.node import Node
from opwright.ir.ops import Op


@dataclass
class Site:
    """Where in the rows and columns some code is, and the values that are known there."""

    positions: dict[tuple[Op, int | None], Value]
    """By the op and the number of a kernel's leaf."""
    values: dict[Node, Value] = field(default_factory=dict)
    row_mask: Value = TRUE
    column_mask: Value = TRUE
    column: Value = ir.const(0)  # noqa: RUF009
    """The first of the tile."""
    segment: Value = ir.const(0)  # noqa: RUF009
    """In a prologue, the columns before the last axis starts anew."""
    cell: Value = ir.const(0)  # noqa: RUF009
    """How many tiles of the task's columns come before this one."""
    indices: dict[tuple[Node, Node], Value] = field(default_factory=dict)
    saw_nan: Value | None = None
    has_written: bool = False

    def inner(self, **changes: Any) -> "Site":
        site = replace(self, positions=dict(self.positions), values=dict(self.values), **changes)
        site.indices, site.has_written = {}, False
        return site

    def lengths(self, nodes: Iterable[Node], dtype: DType) -> list[Value]:
        return [
            ir.const(x.attr, dtype) if x.op is ops.CONST else self.values[x].astype(dtype)
            for x in nodes
        ]

    def inside(self, axes: Axes) -> Value:
        """Which positions of a tile with these axes exist."""
        rows, columns = self.row_mask if axes[0] else TRUE, self.column_mask if axes[1] else TRUE
        return columns if rows is TRUE else rows & columns


class Body:
    """It does all but reductions, which depend on the loops around them."""

    def __init__(
        self, b: Builder, interface: Interface, kernel: Kernel, schedule: Schedule
    ) -> None:
        self._b, self._interface, self._schedule = b, interface, schedule
        # Several threads may each load an element that one of them overwrites.
        self._needs_barrier = kernel.overwrites and schedule.threads != (1, 1)
        offsets = interface.binding.offsets
        self.rows = ir.vector_axis("rows", schedule.rows, offsets) if schedule.rows else None
        self.lanes = ir.vector_axis("lanes", schedule.columns, offsets)
        self.tile: Axes = (self.rows, self.lanes)

    def run(self, nodes: Iterable[Node], site: Site) -> None:
        for node in nodes:
            self.node(node, site)
        self.report_nan(site)

    def node(self, node: Node, site: Site) -> None:
        op, values = node.op, site.values
        if op is ops.CONST:
            values[node] = ir.const(node.attr, node.dtype)
        elif op is k.PARAM:
            values[node] = self._b.place(self._interface.params[node.attr])
        elif not node.inputs:
            values[node] = site.positions[op, node.attr]
        elif op is k.LOAD:
            values[node] = self._load(node, site)
        elif op in WRITES:
            self._write(node, site)
        elif op is k.FAULT:
            self._fault(node, site)
        elif op is k.WATCH:
            is_nan = values[node.inputs[0]].differs(values[node.inputs[0]])
            site.saw_nan = self._b.place(site.saw_nan | is_nan if site.saw_nan else is_nan)
        else:
            values[node] = self.elementwise(node, [values[x] for x in node.inputs])

    def elementwise(self, node: Node, inputs: list[Value]) -> Value:
        """Sums of a tile's positions are not placed, since most only go into an address."""
        value = Value(node.op, tuple(inputs), ir.joined(inputs), node.dtype, node.attr)
        if node.op in (ops.ADD, ops.MUL) and node.dtype.kind == "i" and value.axes != SCALAR:
            tiles = (x for x in inputs if x.axes != SCALAR)
            if not any(map(self._b.has_placed, tiles)):
                return value
        return self._b.place(value)

    def in_matmul(self, task: Task, row: Value, dtype: DType, site: Site) -> tuple[Memory, Value]:
        """Where a matmul routine has its result for an epilogue, or wants a prologue's operand."""
        memory, stride = self._interface.product(dtype)
        index = (row - task.first_row) * stride + (site.segment + site.column - task.first_column)
        return memory, index + self.lanes.across()

    def array(self, node: Node) -> Array:
        slot = node.attr[0] if node.op is k.REDUCE_COLUMN else node.attr
        return self._interface.arrays[f"s{slot}"]

    def index(self, node: Node, site: Site) -> Value:
        (offset, component), stride = k.offset_and_component(node), node.inputs[1]
        key = offset, stride
        if key not in site.indices:
            site.indices[key] = site.values[offset]
            if not stride.is_const(0):
                site.indices[key] += site.positions[k.LANE, None] * site.values[stride]
        index, start = site.indices[key], self.array(node).start
        index = index + component if component else index
        return index if start.is_const(0) else index + start

    def _load(self, node: Node, site: Site) -> Value:
        index, wanted = self.index(node, site), site.values[node.inputs[2]]
        mask = site.inside(ir.joined((index, wanted))) & wanted
        return self._b.load(self.array(node).memory, index, mask)

    def _write(self, node: Node, site: Site) -> None:
        if self._needs_barrier and node.op is k.STORE and not site.has_written:
            self._b.barrier()
            site.has_written = True
        value = site.values[node.inputs[-1]]
        self.store(node, value if node.op is k.STORE else value.over(self.tile), site)

    def store(self, node: Node, value: Value, site: Site) -> None:
        array, index = self.array(node), self.index(node, site)
        mask = site.inside(ir.joined((index, value))) & array.is_writable
        streams = (
            node.op is k.STORE and node.attr in self._schedule.streamed and mask.is_const(True)
        )
        self._b.store(array.memory, index, value, mask, k.UPDATES.get(node.op), streams)

    def _fault(self, node: Node, site: Site) -> None:
        failed, number, refused = (site.values[x] for x in node.inputs)
        words, failed = self._interface.status, failed & site.inside(ir.joined((failed, refused)))
        self._b.store(words, (number & status.CHECK_MASK) + status.REFUSED_VALUES, refused, failed)
        self._b.store(words, ir.const(status.FAILED_CHECK), number, failed)

    def report_nan(self, site: Site) -> None:
        if site.saw_nan:
            mask, site.saw_nan = site.saw_nan & site.inside(site.saw_nan.axes), None
            self._b.store(self._interface.status, ir.const(status.SAW_NAN), ir.const(1), mask)
