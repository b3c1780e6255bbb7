"""Prints the loop IR as LLVM IR. A tile is one vector for each of its rows."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

from opwright.compiler.loops import ir
from opwright.compiler.loops.ir import AxisKind, For, Instruction, Monoid, Value
from opwright.compiler.loops.sweeps import SHORT_STRIDE
from opwright.compiler.loops.vectors import LINE_BYTES
from opwright.compiler.schedule.kernel import LIBRARY
from opwright.ir import dtypes, ops
from opwright.targets.llvm import abi, arithmetic, interleaving
from opwright.targets.llvm.assembler import (
    I1,
    VOID,
    Address,
    Module,
    Register,
    Spaced,
    Type,
    element_of,
    literal,
    vector_literal,
)

Rows = list[Register]


def print_function(function: ir.Function) -> str:
    module = Module()
    _Printer(module, function).print()
    return str(module)


def _lanes(value: Value) -> int:
    return ir.length_of(value.axes[1]) if value.axes[1] else 0


def _stored_element(dtype: dtypes.DType) -> str:
    return "i8" if dtype == dtypes.boolean else element_of(dtype)


class _Printer:
    def __init__(self, module: Module, function: ir.Function) -> None:
        self.f = module.function(abi.ENTRY, *abi.PARAMETERS, exported=True)
        self._function, self._frame = function, abi.Frame(self.f, function)
        self._values: dict[Value, Rows] = {}
        self._tuples: dict[Value, list[Rows]] = {}
        self._derived: dict[tuple[object, ...], Register] = {}
        """Splats, frozen offsets and the like, as far as they are in scope."""
        self._streams = False

    def print(self) -> None:
        self._body(self._function.body)
        if self._streams:
            self.f.call(VOID, "llvm.x86.sse.sfence")

    def _body(self, body: Sequence[Instruction]) -> None:
        groups, stored = interleaving.interleaved_groups(body), set[Value]()
        for instruction in body:
            if not isinstance(instruction, Value):
                self._block(instruction)
            elif group := groups.get(instruction):
                if instruction.op is ir.LOAD:
                    self._values[instruction] = [self._load_component(instruction, group)]
                    continue
                stored.add(instruction)
                if stored.issuperset(group):
                    self._store_components(group)
            elif instruction.op in ir.EFFECTS:
                self._effect(instruction)
            else:
                self._values[instruction] = self._rows_of(instruction)

    def _block(self, block: For | ir.If) -> None:
        f, outer = self.f, self._derived
        variables = [[f.variable(x) for x in self._get(carry.initial)] for carry in block.carries]
        rounds: list[AbstractContextManager[Register | None]]
        if isinstance(block, ir.If):
            rounds = [f.when(self._scalar(block.condition))]
        elif block.axis.kind is AxisKind.UNROLLED:
            kind = Type(element_of(block.position.dtype))
            positions = range(block.start.attr, block.axis.extent.attr, block.step)
            rounds = [nullcontext(literal(n, kind)) for n in positions]
        elif block.axis.kind is AxisKind.GRID:
            rounds = [f.loop(abi.FIRST_ROW, abi.END_ROW)]
        else:
            rounds = [
                f.loop(self._scalar(block.start), self._scalar(block.axis.extent), block.step)
            ]
        for each in rounds:
            self._derived = dict(outer)
            with each as position:
                if position and isinstance(block, For):
                    self._values[block.position] = [position]
                for carry, rows in zip(block.carries, variables, strict=True):
                    self._values[carry.inside] = [x.get() for x in rows]
                self._body(block.body)
                for carry, rows in zip(block.carries, variables, strict=True):
                    for variable, row in zip(rows, self._get(carry.following), strict=True):
                        variable.set(row)
        self._derived = outer
        for carry, rows in zip(block.carries, variables, strict=True):
            self._values[carry.final] = [x.get() for x in rows]

    # Values

    def _get(self, value: Value) -> Rows:
        if value.op is ops.CONST:
            return [
                literal(value.attr, Type(element_of(value.dtype), _lanes(value)))
            ] * value.shape[0]
        return self._values[value]

    def _scalar(self, value: Value) -> Register:
        return self._get(value)[0]

    def _row(self, value: Value, row: int, lanes: int = 0) -> Register:
        """That row of the value, broadcast to so many lanes if it has none."""
        if value.op is ops.CONST:
            return literal(value.attr, Type(element_of(value.dtype), lanes or _lanes(value)))
        x = self._values[value][row if value.axes[0] else 0]
        return x if x.type.lanes else self._splat(x, lanes)

    def _splat(self, x: Register, lanes: int) -> Register:
        if x.type.lanes or not lanes:
            return x
        if (key := ("splat", x, lanes)) not in self._derived:
            self._derived[key] = self.f.splat(x, lanes)
        return self._derived[key]

    def _rows_of(self, value: Value) -> Rows:
        op, inputs, lanes, rows = (
            value.op,
            value.inputs,
            _lanes(value),
            range(ir.length_of(value.axes[0])),
        )
        if op is ir.LOAD:
            return [self._load(value, row) for row in rows]
        if op is ir.ARGUMENT:
            return [self._frame.argument(value.attr)]
        if op is ir.POSITION:
            element = element_of(value.dtype)
            return (
                [vector_literal(element, range(lanes))]
                if lanes
                else [literal(n, Type(element)) for n in rows]
            )
        if op in _ACROSS_TILES:
            return _ACROSS_TILES[op](self, value)
        if op is ops.LT and _is_prefix(value):
            return [self.f.first_lanes(self._scalar(inputs[1]), lanes)]
        found = []
        for row in rows:
            operands = [self._row(x, row, lanes) for x in inputs]
            if op is ops.AND:
                operands = [
                    self._hidden(y) if _is_prefix(x) else y
                    for x, y in zip(inputs, operands, strict=True)
                ]
            found.append(operands[0] if op is ir.SPLAT else self._elementwise(value, operands))
        return found

    def _elementwise(self, value: Value, operands: list[Register]) -> Register:
        if value.op is LIBRARY:
            return arithmetic.library_call(self.f, value.attr, *operands)
        return arithmetic.elementwise(self.f, value, operands)

    def _hidden(self, mask: Register) -> Register:
        if (key := ("hidden", mask)) not in self._derived:
            self._derived[key] = self.f.hidden(mask)
        return self._derived[key]

    # Across lanes and rows

    def _combined(
        self, monoid: Monoid, left: Sequence[Register], right: Sequence[Register]
    ) -> Rows:
        def run(value: Value, operands: list[Register]) -> Register:
            if value.op is ops.CONST:
                return literal(value.attr, left[0].type.of(element_of(value.dtype)))
            return self._elementwise(value, operands)

        return monoid.applied([*left, *right], run)

    def _reduce_or_scan(self, value: Value) -> Rows:
        axis, monoid = value.attr
        rows = [list(row) for row in zip(*map(self._get, value.inputs), strict=True)]
        if axis is value.inputs[0].axes[1]:
            along = self._reduce_lanes if value.op is ir.REDUCE else self._scan_lanes
            rows = [along(monoid, row) for row in rows]
        elif value.op is ir.SCAN:
            for n in range(1, len(rows)):
                rows[n] = self._combined(monoid, rows[n - 1], rows[n])
        else:
            while half := len(rows) // 2:
                rows = [self._combined(monoid, rows[n], rows[half + n]) for n in range(half)]
        self._tuples[value] = [list(x) for x in zip(*rows, strict=True)]
        return []

    def _reduce_lanes(self, monoid: Monoid, vectors: Rows) -> Rows:
        while half := vectors[0].type.lanes // 2:
            low, high = (
                [self.f.shuffle(x, x, range(n, n + half)) for x in vectors] for n in (0, half)
            )
            vectors = self._combined(monoid, low, high)
        return [self.f.lane(x, 0) for x in vectors]

    def _scan_lanes(self, monoid: Monoid, vectors: Rows) -> Rows:
        lanes = vectors[0].type.lanes
        for shift in (1 << n for n in range(lanes.bit_length() - 1)):
            earlier = [
                self.f.shuffle(
                    self._row(neutral, 0, lanes), x, range(lanes - shift, 2 * lanes - shift)
                )
                for neutral, x in zip(monoid.identities, vectors, strict=True)
            ]
            vectors = self._combined(monoid, earlier, vectors)
        return vectors

    def _last(self, value: Value) -> Rows:
        rows = self._get(value.inputs[0])
        if value.attr is value.inputs[0].axes[0]:
            return rows[-1:]
        return [self.f.lane(x, x.type.lanes - 1) for x in rows]

    def _transposed(self, value: Value) -> Rows:
        f, rows = self.f, self._get(value.inputs[0])
        if len(rows) == rows[0].type.lanes:
            return f.transpose(rows)
        columns = [
            [f.lane(x, n) if x.type.lanes else x for x in rows] for n in range(value.shape[0])
        ]
        return [f.vector(column) if value.axes[1] else column[0] for column in columns]

    def _dot(self, value: Value) -> Rows:
        f, (left, right, totals) = self.f, map(self._get, value.inputs)
        totals = list(totals)
        for inner, across in enumerate(right):
            for row, down in enumerate(left):
                factor = f.splat(f.lane(down, inner), across.type.lanes)
                totals[row] = f.intrinsic("fma", factor, across, totals[row])
        return totals

    # Memory

    def _first_element(self, access: Value, row: int) -> Register:
        """The address of a row's first element or, for a gather, of each."""
        f, (memory, displacement, *_) = self.f, access.attr
        index, element = self._row(access.inputs[0], row), _stored_element(memory.dtype)
        if row and not access.inputs[1].is_const(0):
            index = f.add(
                index, self._splat(f.mul(self._scalar(access.inputs[1]), row), index.type.lanes)
            )
        if not memory.is_local and index.name.startswith("%"):
            # Frozen, the index is opaque to LLVM's loop strength reduction, which would give
            # each array a counter of its own and take most of the compile time to do so.
            if (key := ("frozen", index)) not in self._derived:
                self._derived[key] = f.freeze(index)
            index = self._derived[key]
        address = f.at(self._frame.memory(memory), element, index)
        return f.at(address, element, displacement) if displacement else address

    def _address(self, access: Value, row: int) -> Address:
        """One address if the lanes lie close together in memory, else one for each lane."""
        f, lanes, stride = self.f, _lanes(access), access.inputs[2]
        first = self._first_element(access, row)
        if not lanes or (first.type.lanes and stride.is_const(0)):
            return first
        if stride.op is not ops.CONST:
            spread = f.mul(vector_literal("i64", range(lanes)), self._row(stride, 0, lanes))
        elif first.type.lanes or not 0 < abs(stride.attr) <= SHORT_STRIDE:
            spread = vector_literal("i32", [stride.attr * lane for lane in range(lanes)])
        else:
            return first if stride.attr == 1 else Spaced(first, stride.attr)
        return f.at(first, _stored_element(access.dtype), spread)

    def _mask(self, access: Value, row: int) -> Register | None:
        mask = access.inputs[3]
        return None if mask.is_const(True) else self._row(mask, row, _lanes(access))

    def _read(self, access: Value, address: Address, mask: Register | None) -> Register:
        f, kind = self.f, Type(_stored_element(access.dtype), _lanes(access))
        if mask and not kind.lanes:
            assert isinstance(address, Register)
            x = f.select(mask, f.load(kind, f.select(mask, address, abi.ARGS)), literal(0, kind))
        else:
            x = f.load(kind, address, mask)
        return f.compare("ne", x, literal(0, kind)) if access.dtype == dtypes.boolean else x

    def _load(self, access: Value, row: int) -> Register:
        return self._read(access, self._address(access, row), self._mask(access, row))

    def _load_component(self, access: Value, group: list[Value]) -> Register:
        if (key := ("whole", group[0])) not in self._derived:
            kind = Type(element_of(access.dtype), _lanes(access) * len(group))
            self._derived[key] = self.f.load(kind, self._first_element(group[0], 0))
        return interleaving.component(self.f, self._derived[key], group.index(access), len(group))

    def _store_components(self, group: list[Value]) -> None:
        components = [self._row(x.inputs[4], 0, _lanes(x)) for x in group]
        self.f.store(interleaving.interleaved(self.f, components), self._first_element(group[0], 0))

    def _effect(self, effect: Value) -> None:
        if effect.op is ir.ALLOCATE:
            self._frame.allocate(effect.attr, self._scalar(effect.inputs[0]))
        elif effect.op is ir.PREFETCH:
            self.f.prefetch(self._first_element(effect, 0), level=2)
        elif effect.op is ir.STORE:
            offset, _, stride, *_ = effect.inputs
            is_one_place = not (offset.axes[1] or effect.attr.combine) and stride.is_const(0)
            for row in range(effect.shape[0]):
                if is_one_place or not _lanes(effect):
                    self._store_one(effect, row)
                else:
                    self._write(
                        effect,
                        self._row(effect.inputs[4], row, _lanes(effect)),
                        self._address(effect, row),
                        self._mask(effect, row),
                    )

    def _store_one(self, access: Value, row: int) -> None:
        """To a single element, from the first lane in the mask. Such a mask is seldom true."""
        f, mask, x = self.f, self._mask(access, row), self._row(access.inputs[4], row)
        outer = self._derived
        with f.when(f.any(mask), rare=True) if mask else nullcontext():
            self._derived = dict(outer) if mask else outer
            if x.type.lanes and mask:
                bits = f.value(Type(f"i{x.type.lanes}"), f"bitcast {mask} to i{x.type.lanes}")
                x = f.lane(x, f.intrinsic("cttz", bits, literal(0, I1)))
            self._write(
                access, f.lane(x, 0) if x.type.lanes else x, self._first_element(access, row)
            )
        self._derived = outer

    def _write(
        self, access: Value, x: Register, address: Address, mask: Register | None = None
    ) -> None:
        f, dtype = self.f, access.dtype
        if combine := access.attr.combine:
            x = arithmetic.binary(f, combine, dtype, self._read(access, address, mask), x)
        x = f.convert("zext", x, "i8") if dtype == dtypes.boolean else x
        if access.attr.streams:
            assert isinstance(address, Register)
            f.stream(x, address, min(x.type.lanes * dtype.itemsize, LINE_BYTES))
            self._streams = True
        else:
            f.store(x, address, mask)


def _is_prefix(mask: Value) -> bool:
    """Whether it is true in the first so many lanes."""
    if mask.op is not ops.LT or mask.axes[0]:
        return False
    return (
        mask.inputs[0].op is ir.POSITION
        and bool(mask.inputs[0].axes[1])
        and not mask.inputs[1].axes[1]
    )


_ACROSS_TILES: dict[ops.Op, Callable[[_Printer, Value], Rows]] = {
    ir.REDUCE: _Printer._reduce_or_scan,
    ir.SCAN: _Printer._reduce_or_scan,
    ir.RESULT: lambda printer, value: printer._tuples[value.inputs[0]][value.attr],
    ir.LAST: _Printer._last,
    ir.TRANSPOSE: _Printer._transposed,
    ir.DOT: _Printer._dot,
}
