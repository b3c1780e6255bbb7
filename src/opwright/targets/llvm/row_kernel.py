"""Prints a scheduled row kernel as LLVM IR. It decides nothing."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from opwright.compiler.loops.variation import BY_LANE
from opwright.compiler.schedule import kernel as k
from opwright.ir import build, dtypes, ops
from opwright.ir.node import Node
from opwright.targets.llvm import abi, arithmetic
from opwright.targets.llvm.assembler import (
    I64,
    PTR,
    VOID,
    Address,
    Module,
    Spaced,
    Type,
    Value,
    Variable,
    Word,
    element_of,
    literal,
    vector_literal,
)
from opwright.targets.llvm.machine import LINE_BYTES
from opwright.targets.llvm.sweeps import BAND_ROWS, PARTS, SHORT_STRIDE, Schedule, Sweep
from opwright.targets.llvm.transposition import transpose_columns

_VECTORS_PER_BLOCK = 64
"""A row's sum is taken in blocks of this many vectors, and the blocks are added in float64."""


def write_row_kernel(schedule: Schedule) -> str:
    module = Module()
    _Printer(module, schedule).print()
    return str(module)


@dataclass
class _Scope:
    """The values in reach at one place in the code, and where in the row that place is."""

    values: dict[Node, Value]
    splats: dict[Node, Value] = field(default_factory=dict)
    column: Value | None = None
    mask: Value | None = None
    cell: Value | None = None
    hidden_mask: Value | None = None
    saw_nan: Value | None = None
    indices: dict[tuple[Node, Node], Value] = field(default_factory=dict)


class _Printer:
    def __init__(self, module: Module, schedule: Schedule) -> None:
        self.f = module.function(abi.ENTRY, *abi.PARAMETERS, exported=True)
        self.schedule = schedule
        self.kernel = schedule.kernel
        self.lanes = schedule.lanes
        self.slots = [abi.slot_address(self.f, slot) for slot in range(self.kernel.slots)]
        self.outer = _Scope({})
        self.positions: dict[tuple[ops.Op, int], Value] = {}
        self.product_row = abi.PRODUCT
        self.band_row = literal(0)
        self.totals: dict[Node, Variable] = {}
        self.running: dict[Node, Variable] = {}

    def print(self) -> None:
        schedule = self.schedule
        self._scalars(schedule.once)
        self._sweep(schedule.columns)
        if schedule.column_folds:
            self._each_vector(self._clear_partial_sums)
        band_start, band_end = (self.f.variable(abi.FIRST_ROW) for _ in range(2))
        with self._each_row() as row:
            for scalars, sweep in zip(schedule.per_row, schedule.sweeps, strict=True):
                self._scalars(scalars)
                if schedule.transposed and sweep is schedule.sweeps[0]:
                    self._enter_band(row, band_start, band_end)
                self._sweep(sweep)
        if schedule.column_folds:
            self._each_vector(self._flush_partial_sums)
        if schedule.streamed:
            self.f.call(VOID, "llvm.x86.sse.sfence")

    # Loops

    @contextmanager
    def _each_row(self) -> Iterator[Value]:
        """The row's position on each axis advances like an odometer, which spares divisions."""
        f = self.f
        lengths = [self.outer.values[length] for length in self.kernel.row_lengths]
        counters, rest = [], abi.FIRST_ROW
        for length in reversed(lengths[1:]):
            counters.append(f.variable(f.binary("urem", rest, length)))
            rest = f.binary("udiv", rest, length)
        counters = [f.variable(rest), *reversed(counters)]
        with f.loop(abi.FIRST_ROW, abi.END_ROW) as row:
            for axis, counter in enumerate(counters):
                self.positions[k.ROW, axis] = counter.get()
            self.product_row = f.mul(f.sub(row, abi.FIRST_ROW), abi.PRODUCT_STRIDE)
            yield row
            carry: Word = 1
            for axis in range(len(counters) - 1, 0, -1):
                following = f.add(self.positions[k.ROW, axis], carry)
                wraps = f.compare("eq", following, lengths[axis])
                counters[axis].set(f.select(wraps, 0, following))
                carry = f.convert("zext", wraps, "i64")
            counters[0].set(f.add(self.positions[k.ROW, 0], carry))

    def _each_vector(
        self, body: Callable[[_Scope], None], end_block: Callable[[], None] | None = None
    ) -> None:
        """Runs `body` on whole vectors of columns, then under a mask on what is left."""
        f = self.f
        *segments, last = self.kernel.column_lengths
        start, end = abi.FIRST_COLUMN, abi.END_COLUMN
        if segments or self.schedule.takes_whole_rows:
            start, end = literal(0), self.outer.values[last]
        cell = f.variable(abi.SCRATCH)

        def step(column: Value, mask: Value | None) -> None:
            here = cell.get()
            body(_Scope(dict(self.outer.values), dict(self.outer.splats), column, mask, here))
            cell.set(f.at(here, "i8", self.schedule.cell_bytes))

        with ExitStack() as loops:
            for axis, length in enumerate(segments):
                position = loops.enter_context(f.loop(0, self.outer.values[length]))
                self.positions[k.COLUMN, axis] = position
            whole = f.add(start, f.binary("and", f.sub(end, start), -self.lanes))
            if last.op is not ops.CONST or last.attr >= self.lanes:
                block = self.lanes * _VECTORS_PER_BLOCK
                if end_block:
                    with f.loop(start, whole, block) as first:
                        with f.loop(first, f.least(f.add(first, block), whole), self.lanes) as at:
                            step(at, None)
                        end_block()
                else:
                    with f.loop(start, whole, self.lanes) as at:
                        step(at, None)
            if last.op is not ops.CONST or last.attr % self.lanes:
                with f.when(f.compare("slt", whole, end)):
                    step(whole, f.first_lanes(f.sub(end, whole), self.lanes))
                    if end_block:
                        end_block()

    def _scalars(self, nodes: list[Node]) -> None:
        for node in nodes:
            self._node(node, self.outer)
        self._report_nan(self.outer)

    def _sweep(self, sweep: Sweep) -> None:
        if not sweep.nodes:
            return
        f = self.f
        folds = [node for node in sweep.nodes if node.op is k.REDUCE_ROW]
        self.totals = {fold: f.variable(self._identity(fold, fold.attr)) for fold in folds}
        running = (x for x in sweep.nodes if x.op is ops.CUMSUM and x not in sweep.recalled)
        self.running = {node: f.variable(self._identity(node, ops.ADD)) for node in running}
        lengths = self.kernel.column_lengths
        width = math.prod(x.attr if x.op is ops.CONST else math.inf for x in lengths)
        is_long = width > self.lanes * _VECTORS_PER_BLOCK
        sums = [fold for fold in folds if is_long and fold.is_float and fold.attr is ops.ADD]
        blocks = {fold: f.variable(literal(0, Type("double", self.lanes))) for fold in sums}

        def end_block() -> None:
            for fold, total in blocks.items():
                block = arithmetic.cast(f, self.totals[fold].get(), fold.dtype, dtypes.float64)
                total.set(f.binary("fadd", total.get(), block))
                self.totals[fold].set(self._identity(fold, ops.ADD))

        def body(scope: _Scope) -> None:
            # Spread among the arithmetic, so that they never wait for one another.
            waiting = sweep.prefetched[::-1]
            for n, node in enumerate(sweep.nodes, 1):
                if node in sweep.recalled:
                    scope.values[node] = self._read(node, self._cell(node, scope), self.lanes)
                else:
                    self._node(node, scope)
                if node in sweep.kept:
                    self._write(scope.values[node], self._cell(node, scope))
                due = len(sweep.prefetched) * (len(sweep.nodes) - n) // len(sweep.nodes)
                while len(waiting) > due and waiting[-1][0].inputs[0] in scope.values:
                    self._prefetch(*waiting.pop(), scope)
            self._report_nan(scope)

        self._each_vector(body, end_block if blocks else None)
        for fold, total in blocks.items():
            self.totals[fold].set(arithmetic.cast(f, total.get(), dtypes.float64, fold.dtype))
        for fold, total in self.totals.items():
            self.outer.values[fold] = arithmetic.fold_lanes(f, fold.attr, fold.dtype, total.get())

    def _enter_band(self, row: Value, start: Variable, end: Variable) -> None:
        """When one band of the transposed operands is used up, turns the next into the cells."""
        f, axis = self.f, len(self.kernel.row_lengths) - 1
        with f.when(f.compare("eq", row, end.get())):
            length = self.outer.values[self.kernel.row_lengths[axis]]
            left = f.least(f.sub(length, self.positions[k.ROW, axis]), f.sub(abi.END_ROW, row))
            rows = f.least(left, BAND_ROWS)
            start.set(row)
            end.set(f.add(row, rows))
            with f.loop(abi.FIRST_COLUMN, abi.END_COLUMN, self.lanes) as column:
                vector = f.binary("udiv", f.sub(column, abi.FIRST_COLUMN), self.lanes)
                cell = f.at(abi.SCRATCH, "i8", f.mul(vector, self.schedule.cell_bytes))
                for node in self.schedule.transposed:
                    kind = Type(_stored_element(node), self.lanes)
                    offset, stride = (self.outer.values[x] for x in node.inputs[:2])
                    first = f.add(offset, f.mul(column, stride))
                    source = f.at(self.slots[node.attr], kind.element, first)
                    target = f.at(cell, "i8", self.schedule.cells[node])
                    columns = f.sub(abi.END_COLUMN, column)
                    transpose_columns(f, kind, source, stride, rows, columns, target)
        self.band_row = f.sub(row, start.get())

    def _clear_partial_sums(self, scope: _Scope) -> None:
        for fold in self.schedule.column_folds:
            self._write(self._identity(fold, fold.attr[1]), self._cell(fold, scope))

    def _flush_partial_sums(self, scope: _Scope) -> None:
        for fold in self.schedule.column_folds:
            scope.values[fold] = self._read(fold, self._cell(fold, scope), self.lanes)
        for node in self.schedule.flush:
            self._node(node, scope)
        for fold in self.schedule.column_folds:
            self._write(scope.values[fold], self._address(fold, fold.attr[0], scope), scope.mask)
        self._report_nan(scope)

    # Values

    def _lanes_of(self, node: Node) -> int:
        return self.lanes if self.schedule.varies[node] & BY_LANE else 0

    def _operand(self, node: Node, lanes: int, scope: _Scope) -> Value:
        value = scope.values[node]
        if value.type.lanes == lanes:
            return value
        if node not in scope.splats:
            scope.splats[node] = self.f.splat(value, lanes)
        return scope.splats[node]

    def _identity(self, fold: Node, combine: ops.Op) -> Value:
        kind = Type(element_of(fold.dtype), self.lanes)
        return literal(build.identity(combine, fold.dtype), kind)

    def _node(self, node: Node, scope: _Scope) -> None:
        lanes = self._lanes_of(node)
        if node.op in _EFFECTS:
            _EFFECTS[node.op](self, node, scope)
        elif node.op is k.LOAD:
            scope.values[node] = self._load(node, scope)
        elif not node.inputs:
            scope.values[node] = self._leaf(node, scope)
        else:
            inputs = [self._operand(source, lanes, scope) for source in node.inputs]
            if node.op is k.LIBRARY:
                scope.values[node] = arithmetic.library_call(self.f, node.attr, *inputs)
            else:
                scope.values[node] = arithmetic.elementwise(self.f, node, inputs)

    def _leaf(self, node: Node, scope: _Scope) -> Value:
        f, kind = self.f, Type(element_of(node.dtype))
        if node.op is ops.CONST:
            return literal(node.attr, kind)
        if node.op is k.PARAM:
            return abi.argument(f, 2 * self.kernel.slots + node.attr, kind)
        if node.op is k.CHUNK:
            return abi.CHUNK
        if node.op in (k.ROW, k.COLUMN):
            return self.positions[node.op, node.attr]
        assert scope.column is not None
        if node.op is k.LANE:
            lanes = vector_literal("i64", range(self.lanes))
            return f.add(f.splat(scope.column, self.lanes), lanes)
        index = f.add(self.product_row, f.sub(scope.column, abi.FIRST_COLUMN))
        return self._read(node, f.at(abi.PRODUCT, kind.element, index), self.lanes, scope.mask)

    # Memory

    def _cell(self, node: Node, scope: _Scope) -> Value:
        assert scope.cell is not None
        return self.f.at(scope.cell, "i8", self.schedule.cells[node])

    def _address(self, node: Node, slot: int, scope: _Scope) -> Address:
        """One address if the lanes lie close together in memory, else one for each lane."""
        f = self.f
        offset, stride = node.inputs[:2]
        element = _stored_element(node)
        if not self._lanes_of(node):
            return f.at(self.slots[slot], element, scope.values[offset])
        assert scope.column is not None
        step = scope.values[stride]
        if (offset, stride) not in scope.indices:
            along = f.mul(scope.column, step)
            if self._lanes_of(offset):
                along = f.splat(along, self.lanes)
            # Frozen, the index is opaque to LLVM's loop strength reduction, which would give
            # each array a counter of its own and take most of the compile time to do so.
            scope.indices[offset, stride] = f.freeze(f.add(scope.values[offset], along))
        index = scope.indices[offset, stride]
        if stride.is_const(1) and not index.type.lanes:
            return f.at(self.slots[slot], element, index)
        if stride.op is ops.CONST and 0 < abs(stride.attr) <= SHORT_STRIDE and not index.type.lanes:
            return Spaced(f.at(self.slots[slot], element, index), stride.attr)
        if stride.op is ops.CONST:
            spread = vector_literal("i32", [stride.attr * lane for lane in range(self.lanes)])
        else:
            spread = f.mul(vector_literal("i64", range(self.lanes)), f.splat(step, self.lanes))
        if index.type.lanes:
            spread = spread if spread.type == index.type else f.convert("sext", spread, "i64")
            return f.at(self.slots[slot], element, f.add(index, spread))
        return f.at(f.at(self.slots[slot], element, index), element, spread)

    def _prefetch(self, access: Node, parts: range, scope: _Scope) -> None:
        """As the sweep crosses its row, this crosses those parts of a later one."""
        f, (offset, stride) = self.f, access.inputs[:2]
        assert scope.column is not None
        element, column = _stored_element(access), scope.column
        if len(parts) < PARTS:
            before = f.mul(self.outer.values[self.kernel.column_lengths[-1]], parts.start)
            column = f.binary("udiv", f.add(before, f.mul(column, len(parts))), PARTS)
            index = f.freeze(f.add(scope.values[offset], f.mul(column, stride.attr)))
            here = f.at(self.slots[access.attr], element, index)
        else:
            address = self._address(access, access.attr, scope)
            here = address.first if isinstance(address, Spaced) else address
        # The other components of an interleaved array fetch the lines between.
        turn = access.attr % stride.attr * self.lanes
        f.prefetch(f.at(here, element, self.schedule.look_ahead * stride.attr + turn), level=2)

    def _read(self, node: Node, address: Address, lanes: int, mask: Value | None = None) -> Value:
        value = self.f.load(Type(_stored_element(node), lanes), address, mask)
        if node.dtype == dtypes.boolean:
            return self.f.compare("ne", value, literal(0, value.type))
        return value

    def _write(self, value: Value, address: Address, mask: Value | None = None) -> None:
        if value.type.element == "i1":
            value = self.f.convert("zext", value, "i8")
        self.f.store(value, address, mask)

    def _active(self, condition: Value, scope: _Scope) -> Value:
        """`condition`, in the lanes that hold real columns."""
        if scope.mask is None or not condition.type.lanes:
            return condition
        return self.f.binary("and", condition, scope.mask)

    def _load(self, node: Node, scope: _Scope) -> Value:
        f, lanes, wanted = self.f, self._lanes_of(node), node.inputs[2]
        if node in self.schedule.transposed:
            place = f.mul(self.band_row, lanes)
            return self._read(
                node, f.at(self._cell(node, scope), _stored_element(node), place), lanes
            )
        address = self._address(node, node.attr, scope)
        if wanted.is_const(True):
            return self._read(node, address, lanes, scope.mask if lanes else None)
        mask = self._operand(wanted, lanes, scope)
        if lanes:
            if scope.mask:
                scope.hidden_mask = scope.hidden_mask or f.hidden(scope.mask)
                mask = f.binary("and", mask, scope.hidden_mask)
            return self._read(node, address, lanes, mask)
        assert isinstance(address, Value)
        value = self._read(node, f.select(mask, address, abi.ARGS), 0)
        return f.select(mask, value, literal(0, value.type))

    # Effects

    def _store(self, node: Node, scope: _Scope) -> None:
        lanes = self._lanes_of(node)
        value = self._operand(node.inputs[-1], lanes, scope)
        address = self._address(node, node.attr, scope)
        if node.op in k.UPDATES:
            old = self._read(node, address, lanes, scope.mask)
            value = arithmetic.binary(self.f, k.UPDATES[node.op], node.dtype, old, value)
        if node.attr in self.schedule.streamed and scope.mask is None:
            assert isinstance(address, Value)
            self.f.stream(value, address, min(lanes * node.dtype.itemsize, LINE_BYTES))
        else:
            self._write(value, address, scope.mask if lanes else None)

    def _fold_row(self, node: Node, scope: _Scope) -> None:
        value = self._operand(node.inputs[0], self.lanes, scope)
        if scope.mask:
            value = self.f.select(scope.mask, value, self._identity(node, node.attr))
        total = self.totals[node]
        total.set(arithmetic.binary(self.f, node.attr, node.dtype, total.get(), value))

    def _cumsum(self, node: Node, scope: _Scope) -> None:
        f, zero, before = self.f, self._identity(node, ops.ADD), self.running[node]
        value = self._operand(node.inputs[0], self.lanes, scope)
        value = f.select(scope.mask, value, zero) if scope.mask else value
        for shift in (1 << n for n in range(self.lanes.bit_length() - 1)):
            earlier = f.shuffle(zero, value, range(self.lanes - shift, 2 * self.lanes - shift))
            value = arithmetic.binary(f, ops.ADD, node.dtype, value, earlier)
        scope.values[node] = value = arithmetic.binary(f, ops.ADD, node.dtype, before.get(), value)
        before.set(f.shuffle(value, value, [self.lanes - 1] * self.lanes))

    def _fold_column(self, node: Node, scope: _Scope) -> None:
        cell = self._cell(node, scope)
        total, value = self._read(node, cell, self.lanes), node.inputs[-1]
        added = self._operand(value, self.lanes, scope)
        self._write(arithmetic.binary(self.f, node.attr[1], node.dtype, total, added), cell)

    def _fault(self, node: Node, scope: _Scope) -> None:
        f, lanes = self.f, self._lanes_of(node)
        failed, number, index = node.inputs
        bad = self._active(self._operand(failed, lanes, scope), scope)
        with f.when(f.any(bad), rare=True):
            value = self._operand(index, lanes, _Scope(scope.values))
            if lanes:
                bits = f.value(Type(f"i{lanes}"), f"bitcast {bad} to i{lanes}")
                value = f.lane(value, f.intrinsic("cttz", bits, literal(0, Type("i1"))))
            f.store(value, self._status(f.add(scope.values[number], abi.FAILED_CHECK)))
            f.store(scope.values[number], self._status(abi.FAILED_CHECK))

    def _watch(self, node: Node, scope: _Scope) -> None:
        value = self._operand(node.inputs[0], self.lanes if scope.column else 0, scope)
        is_nan = self.f.compare("uno", value, value)
        scope.saw_nan = self.f.binary("or", scope.saw_nan, is_nan) if scope.saw_nan else is_nan

    def _report_nan(self, scope: _Scope) -> None:
        if scope.saw_nan:
            with self.f.when(self.f.any(self._active(scope.saw_nan, scope)), rare=True):
                self.f.store(literal(1, I64), self._status(abi.SAW_NAN))
            scope.saw_nan = None

    def _status(self, position: Word) -> Value:
        words = self.f.load(PTR, self.f.at(abi.BASES, "ptr", abi.STATUS_BASE))
        return self.f.at(words, "i64", position)


def _stored_element(node: Node) -> str:
    return "i8" if node.dtype == dtypes.boolean else element_of(node.dtype)


_EFFECTS: dict[ops.Op, Callable[[_Printer, Node, _Scope], None]] = {
    k.STORE: _Printer._store,
    **dict.fromkeys(k.UPDATES, _Printer._store),
    k.REDUCE_ROW: _Printer._fold_row,
    ops.CUMSUM: _Printer._cumsum,
    k.REDUCE_COLUMN: _Printer._fold_column,
    k.FAULT: _Printer._fault,
    k.WATCH: _Printer._watch,
}
