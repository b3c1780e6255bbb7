"""The matmul kernel: one routine for each dtype, whatever the sizes and strides.

A task is a block of the result, or several small products of a batch. For each slab of the inner
dimension it packs the right operand into narrow panels, then goes down the left operand in bands of
rows. A micro-kernel multiplies a strip of a band by a panel, holding its tile of the result in
registers. The left operand is read where it lies, unless its rows are not contiguous. A finished
band goes to the epilogue, an ordinary row kernel, while it is still in cache.
"""

from typing import NamedTuple

from opwright.compiler.loops.vectors import LINE_BYTES
from opwright.ir.dtypes import HALF_FLOATS, DType, widened
from opwright.targets.llvm import abi, arithmetic
from opwright.targets.llvm.assembler import (
    I1,
    I64,
    PTR,
    VOID,
    Function,
    Module,
    Register,
    Type,
    element_of,
    literal,
    vector_literal,
)
from opwright.targets.llvm.machine import Machine

SLOTS = 3
"""The left operand, the right one, and the result when there is no epilogue."""
BAND_ROWS = 48
ROW_PADDING = 16
"""Added to row strides in scratch memory. A power of two would put all rows in one cache set."""

_UNROLL = 4
_COPY_ROWS_AHEAD = 16
_PANEL_ROWS_AHEAD = 8


class Arguments(NamedTuple):
    """The words that follow the slots. Strides and offsets count elements."""

    rows: int
    depth: int
    left_row_stride: int
    left_depth_stride: int
    right_depth_stride: int
    right_column_stride: int
    result_stride: int
    """The row stride of the result, or of its place in scratch memory if there is an epilogue."""
    slab: int
    band_start: int
    """Scratch memory holds the panels, from here a band, and from `result_start` the result."""
    result_start: int
    batch_offsets: int
    """The address of a table with each product's two operand offsets."""
    epilogue: int
    epilogue_args: int


_ADDRESSES = ("batch_offsets", "epilogue", "epilogue_args")


class Tile(NamedTuple):
    """The part of the result that the micro-kernel holds in registers."""

    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


def register_tile(machine: Machine, dtype: DType) -> Tile:
    vectors = 4 if machine.vector_registers >= 32 else 2
    return Tile(6, vectors, machine.vector_bytes // widened(dtype).itemsize)


def write_matmul_kernel(tile: Tile, stored: DType) -> str:
    """Operands that are `stored` in 16 bits become float32 as they are copied."""
    module = Module()
    vector = Type(element_of(widened(stored)), tile.lanes)
    _write_task(module, tile, vector.element, element_of(stored))
    _write_band(module, tile, vector.element)
    _write_copy(module, vector, stored)
    for vectors in range(1, tile.vectors + 1):
        _write_micro_kernel(module, tile, vector, vectors)
    return str(module)


def _words(*names: str) -> list[Register]:
    return [Register(I64, f"%{name}") for name in names]


def _pointers(*names: str) -> list[Register]:
    return [Register(PTR, f"%{name}") for name in names]


def _per_line(element: str) -> int:
    return LINE_BYTES // (4 if element == "float" else 8)


def _write_task(module: Module, tile: Tile, element: str, stored: str) -> None:
    f = module.function(abi.ENTRY, *abi.PARAMETERS, exported=True)
    given = {
        name: abi.argument(f, 2 * SLOTS + n, PTR if name in _ADDRESSES else I64)
        for n, name in enumerate(Arguments._fields)
    }
    with f.loop(abi.FIRST_ROW, abi.END_ROW, given["rows"]) as first_row:
        _write_block(f, given, first_row, tile, element, stored)


def _write_block(
    f: Function,
    given: dict[str, Register],
    first_row: Register,
    tile: Tile,
    element: str,
    stored: str,
) -> None:
    depth, slab, stride = given["depth"], given["slab"], given["result_stride"]
    left_strides = given["left_row_stride"], given["left_depth_stride"]
    right_strides = given["right_depth_stride"], given["right_column_stride"]
    rows = f.least(f.sub(abi.END_ROW, first_row), given["rows"])
    columns = f.sub(abi.END_COLUMN, abi.FIRST_COLUMN)
    left, right, result = _block_addresses(f, given, first_row, (stored, stored, element))
    fused = f.compare("ne", given["epilogue"], Register(PTR, "null"))
    result = f.select(fused, f.at(abi.SCRATCH, element, given["result_start"]), result)
    # With one slab, bands are finished at once, so all of them can pass through the same memory.
    recycles = f.binary("and", fused, f.compare("sge", slab, depth))
    copies = f.compare("ne", left_strides[1], 1) if stored == element else literal(1, I1)
    copy, copy_stride = f.at(abi.SCRATCH, element, given["band_start"]), f.add(slab, ROW_PADDING)

    with f.loop(0, depth, slab) as start:
        count = f.least(slab, f.sub(depth, start))
        with f.loop(0, columns, tile.columns) as column:
            source = _element_at(f, right, stored, (start, column), right_strides)
            panel = f.at(abi.SCRATCH, element, f.mul(column, slab))
            width = f.least(f.sub(columns, column), tile.columns)
            f.call(VOID, "copy", panel, tile.columns, source, *right_strides, count, width)
        with f.loop(0, rows, BAND_ROWS) as first:
            height = f.least(f.sub(rows, first), BAND_ROWS)
            band = _element_at(f, left, stored, (first, start), left_strides)
            with f.when(copies):
                f.call(VOID, "copy", copy, copy_stride, band, *left_strides, height, count)
            target = f.at(result, element, f.mul(f.select(recycles, 0, first), stride))
            strips = f.select(copies, copy, band), f.select(copies, copy_stride, left_strides[0])
            operands = (*strips, abi.SCRATCH, slab, target, stride)
            adds = f.compare("ne", start, 0)
            f.call(VOID, "band", *operands, count, height, columns, adds, band, *left_strides)
            with f.when(f.binary("and", fused, f.compare("eq", f.add(start, count), depth))):
                top = f.add(first_row, first)
                passed = [given["epilogue_args"], abi.BASES, abi.SCRATCH, abi.CHUNK, top]
                passed += [f.add(top, height), abi.FIRST_COLUMN, abi.END_COLUMN, target, stride]
                f.do(f"call void {given['epilogue'].name}({', '.join(map(str, passed))})")


def _element_at(
    f: Function,
    base: Register,
    element: str,
    place: tuple[Register, Register],
    strides: tuple[Register, Register],
) -> Register:
    return f.at(base, element, f.add(f.mul(place[0], strides[0]), f.mul(place[1], strides[1])))


def _block_addresses(
    f: Function, given: dict[str, Register], first_row: Register, elements: tuple[str, ...]
) -> list[Register]:
    """Where this task's part of each operand and of the result begins."""
    batch = f.binary("udiv", first_row, given["rows"])
    row = f.sub(first_row, f.mul(batch, given["rows"]))
    left, right = (
        f.load(I64, f.at(given["batch_offsets"], "i64", f.add(f.mul(batch, 2), side)))
        for side in (0, 1)
    )
    offsets = (
        f.add(left, f.mul(row, given["left_row_stride"])),
        f.add(right, f.mul(abi.FIRST_COLUMN, given["right_column_stride"])),
        f.add(f.mul(first_row, given["result_stride"]), abi.FIRST_COLUMN),
    )
    return [f.at(abi.slot_address(f, n), elements[n], x) for n, x in enumerate(offsets)]


def _write_band(module: Module, tile: Tile, element: str) -> None:
    """Each strip of the band stays in the first-level cache while the panels pass it."""
    left, panels, result, source = _pointers("left", "panels", "result", "source")
    left_stride, slab, result_stride = _words("left_stride", "slab", "result_stride")
    depth, rows, columns, down, along = _words("depth", "rows", "columns", "down", "along")
    adds = Register(I1, "%adds")
    operands = (left, left_stride, panels, slab, result, result_stride)
    f = module.function("band", *operands, depth, rows, columns, adds, source, down, along)
    in_place = f.compare("eq", along, 1)
    calls = f.variable(0)
    with f.loop(0, rows, tile.rows) as row, f.loop(0, columns, tile.columns) as column:
        # Each call also prefetches a little of the left operand: a row of the next strip, or, of
        # a band that will be copied, one cache line in every `_UNROLL` of its columns.
        call = calls.get()
        calls.set(f.add(call, 1))
        in_strip = f.add(row, f.least(f.binary("udiv", column, tile.columns), tile.rows - 1))
        line = f.least(f.binary("udiv", call, _UNROLL), BAND_ROWS // _per_line(element))
        in_band = f.add(f.mul(line, _per_line(element)), BAND_ROWS)
        next_row = f.select(in_place, f.add(in_strip, tile.rows), in_band)
        place = (next_row, f.binary("urem", call, _UNROLL))

        width = f.least(f.sub(columns, column), tile.columns)
        strip = f.at(left, element, f.mul(row, left_stride))
        panel = f.at(panels, element, f.mul(column, slab))
        target = f.at(result, element, f.add(f.mul(row, result_stride), column))
        upcoming = _element_at(f, source, element, place, (down, along))
        tiles = (strip, left_stride, panel, target, result_stride)
        arguments = (*tiles, depth, f.sub(rows, row), width, adds, upcoming, along)
        needed = f.round_up(width, tile.lanes)
        for vectors in range(1, tile.vectors + 1):
            with f.when(f.compare("eq", needed, vectors * tile.lanes)):
                f.call(VOID, f"micro{vectors}", *arguments)


def _write_copy(module: Module, vector: Type, stored: DType) -> None:
    """Copies a matrix of any strides to contiguous rows, in whole vectors and squares of them."""
    target, source = _pointers("target", "source")
    target_stride, down, across, rows, columns = _words(
        "stride", "down", "across", "rows", "columns"
    )
    f = module.function("copy", target, target_stride, source, down, across, rows, columns)
    element, lanes = vector

    def to(row: Register, column: Register) -> Register:
        return f.at(target, element, f.add(f.mul(row, target_stride), column))

    def at(row: Register, column: Register) -> Register:
        return _element_at(f, source, element_of(stored), (row, column), (down, across))

    def load(address: Register, mask: Register) -> Register:
        x = f.load(vector.of(element_of(stored)), address, mask)
        return arithmetic.from_sixteen_bits(f, x, stored) if stored in HALF_FLOATS else x

    by_rows = f.compare("eq", across, 1)
    by_columns = f.select(by_rows, literal(0, I1), f.compare("eq", down, 1))
    with f.when(by_rows), f.loop(0, rows) as row, f.loop(0, columns, lanes) as column:
        f.prefetch(at(f.add(row, _COPY_ROWS_AHEAD), column), level=2)
        mask = f.first_lanes(f.sub(columns, column), lanes)
        f.store(load(at(row, column), mask), to(row, column))
    with f.when(by_columns), f.loop(0, columns, lanes) as column, f.loop(0, rows, lanes) as row:
        mask = f.first_lanes(f.sub(rows, row), lanes)
        # Columns past the edge repeat the last one. Nothing that comes of them is stored.
        starts = [at(row, f.least(f.add(column, n), f.sub(columns, 1))) for n in range(lanes)]
        square = f.transpose([load(start, mask) for start in starts])
        for n, line in enumerate(square):
            f.store(line, to(f.add(row, n), column))
    neither = f.binary("xor", f.binary("or", by_rows, by_columns), 1)
    with f.when(neither), f.loop(0, rows) as row, f.loop(0, columns, lanes) as column:
        spread = f.mul(vector_literal("i64", range(lanes)), f.splat(across, lanes))
        mask = f.first_lanes(f.sub(columns, column), lanes)
        f.store(load(f.at(at(row, column), element_of(stored), spread), mask), to(row, column))


def _write_micro_kernel(module: Module, tile: Tile, vector: Type, vectors: int) -> None:
    left, panel, result, upcoming = _pointers("left", "panel", "result", "upcoming")
    left_stride, result_stride, upcoming_stride = _words("left_stride", "result_stride", "onward")
    depth, rows, columns = _words("depth", "rows", "columns")
    adds = Register(I1, "%adds")
    tiles = (left, left_stride, panel, result, result_stride)
    sizes = (depth, rows, columns)
    f = module.function(f"micro{vectors}", *tiles, *sizes, adds, upcoming, upcoming_stride)
    element, lanes = vector
    # Rows past the edge repeat the last one, and so write the same values to the same place.
    positions = [f.least(row, f.sub(rows, 1)) for row in range(tile.rows)]
    left_rows = [f.at(left, element, f.mul(row, left_stride)) for row in positions]
    result_rows = [f.at(result, element, f.mul(row, result_stride)) for row in positions]
    targets = [f.at(row, element, n * lanes) for row in result_rows for n in range(vectors)]
    per_line = _per_line(element)
    for row in result_rows:
        for column in (*range(0, vectors * lanes, per_line), vectors * lanes - 1):
            f.prefetch(f.at(row, element, column), level=2)
    sums = [f.variable(literal(0, vector)) for _ in targets]

    def multiply(inner: Register) -> None:
        first = f.at(panel, element, f.mul(inner, tile.columns))
        right = [f.load(vector, f.at(first, element, n * lanes)) for n in range(vectors)]
        for column in range(0, vectors * lanes, per_line):
            f.prefetch(f.at(first, element, _PANEL_ROWS_AHEAD * tile.columns + column))
        for row, start in enumerate(left_rows):
            factor = f.splat(f.load(Type(element), f.at(start, element, inner)), lanes)
            for total, other in zip(sums[row * vectors :], right, strict=False):
                total.set(f.intrinsic("fma", factor, other, total.get()))

    # Only the full width is hot enough to repay the time that unrolling takes to compile.
    unrolled = f.binary("and", depth, -_UNROLL) if vectors == tile.vectors else literal(0)
    with f.loop(0, unrolled, _UNROLL) as inner:
        f.prefetch(f.at(upcoming, element, f.mul(inner, upcoming_stride)), level=2)
        for n in range(_UNROLL):
            multiply(f.add(inner, n))
    with f.loop(unrolled, depth) as inner:
        multiply(inner)

    def finish(edge: Register | None) -> None:
        masks = [*[None] * (vectors - 1), edge] * tile.rows
        with f.when(adds):
            for total, target, mask in zip(sums, targets, masks, strict=True):
                total.set(f.binary("fadd", f.load(vector, target, mask), total.get()))
        for total, target, mask in zip(sums, targets, masks, strict=True):
            f.store(total.get(), target, mask)

    # On AMD's CPUs, one of AVX2's masked stores takes as long as dozens of multiplications.
    with f.when(f.compare("eq", columns, vectors * lanes)):
        finish(None)
    with f.when(f.compare("ne", columns, vectors * lanes)):
        finish(f.first_lanes(f.sub(columns, (vectors - 1) * lanes), lanes))
