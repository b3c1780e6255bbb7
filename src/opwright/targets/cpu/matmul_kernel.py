"""The matmul kernel: one routine for each dtype, whatever the sizes and strides.

A task is a block of the result. For each slab of the inner dimension it packs the right operand
into narrow panels, then runs a micro-kernel that holds a small tile of the result in registers.
The left operand is only ever broadcast, so it is read where it lies. Finished rows go to the
epilogue, an ordinary row kernel, while they are still in cache.
"""

from typing import NamedTuple

from opwright.ir.dtypes import DType
from opwright.targets.cpu import abi
from opwright.targets.cpu.assembler import (
    I1,
    I64,
    PTR,
    VOID,
    Function,
    Module,
    Type,
    Value,
    element_of,
    literal,
    vector_literal,
)
from opwright.targets.cpu.machine import Machine

SLOTS = 3
"""The left operand, the right one, and the result when there is no epilogue."""
STRIPS_PER_EPILOGUE = 4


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
    batch_offsets: int
    """The address of a table with each product's two operand offsets."""
    panel_bytes: int
    epilogue: int
    epilogue_args: int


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
    return Tile(6, vectors, machine.vector_bytes // dtype.itemsize)


def write_matmul_kernel(tile: Tile, dtype: DType) -> str:
    module = Module()
    vector = Type(element_of(dtype), tile.lanes)
    _write_blocks(module, tile, vector)
    _write_packing(module, tile, vector)
    for vectors in range(1, tile.vectors + 1):
        _write_micro_kernel(module, tile, vector, vectors)
    return str(module)


def _words(*names: str) -> list[Value]:
    return [Value(I64, f"%{name}") for name in names]


def _write_blocks(module: Module, tile: Tile, vector: Type) -> None:
    f = module.function(abi.ENTRY, *abi.PARAMETERS, exported=True)
    element = vector.element
    given = {
        name: abi.argument(f, 2 * SLOTS + n, PTR if name in _ADDRESSES else I64)
        for n, name in enumerate(Arguments._fields)
    }
    depth, slab, stride = given["depth"], given["slab"], given["result_stride"]
    left_strides = given["left_row_stride"], given["left_depth_stride"]
    right_strides = given["right_depth_stride"], given["right_column_stride"]
    rows, columns = f.sub(abi.END_ROW, abi.FIRST_ROW), f.sub(abi.END_COLUMN, abi.FIRST_COLUMN)
    left, right, result = _block_addresses(f, given, element)
    fused = f.compare("ne", given["epilogue"], Value(PTR, "null"))
    result = f.select(fused, f.at(abi.SCRATCH, "i8", given["panel_bytes"]), result)
    # With one slab, rows are finished at once, so all of them can pass through the same memory.
    recycles = f.binary("and", fused, f.compare("sge", slab, depth))
    band = tile.rows * STRIPS_PER_EPILOGUE

    with f.loop(0, depth, slab) as start:
        count = f.least(slab, f.sub(depth, start))
        slab_start = f.at(right, element, f.mul(start, right_strides[0]))
        f.call(VOID, "pack", abi.SCRATCH, slab_start, *right_strides, count, columns)
        left_slab = f.at(left, element, f.mul(start, left_strides[1]))
        adds = f.compare("ne", start, 0)
        finishes = f.binary("and", fused, f.compare("eq", f.add(start, count), depth))
        with f.loop(0, rows, band) as first:
            end = f.least(f.add(first, band), rows)
            band_result = f.at(result, element, f.mul(f.select(recycles, 0, first), stride))
            with f.loop(first, end, tile.rows) as row, f.loop(0, columns, tile.columns) as column:
                width = f.least(f.sub(columns, column), tile.columns)
                target = f.add(f.mul(f.sub(row, first), stride), column)
                arguments = (
                    *(f.at(left_slab, element, f.mul(row, left_strides[0])), *left_strides),
                    f.at(abi.SCRATCH, element, f.mul(column, f.round_up(count, tile.lanes))),
                    *(f.at(band_result, element, target), stride),
                    *(count, f.sub(end, row), width, adds),
                )
                needed = f.round_up(width, tile.lanes)
                for vectors in range(1, tile.vectors + 1):
                    with f.when(f.compare("eq", needed, vectors * tile.lanes)):
                        f.call(VOID, f"micro{vectors}", *arguments)
            with f.when(finishes):
                span = (f.add(abi.FIRST_ROW, first), f.add(abi.FIRST_ROW, end))
                passed = (given["epilogue_args"], *abi.PARAMETERS[1:4], *span)
                passed += (abi.FIRST_COLUMN, abi.END_COLUMN, band_result, stride)
                f.do(f"call void {given['epilogue'].name}({', '.join(map(str, passed))})")


_ADDRESSES = ("batch_offsets", "epilogue", "epilogue_args")


def _block_addresses(f: Function, given: dict[str, Value], element: str) -> list[Value]:
    """Where this task's part of each operand and of the result begins."""
    batch = f.binary("udiv", abi.FIRST_ROW, given["rows"])
    row = f.sub(abi.FIRST_ROW, f.mul(batch, given["rows"]))
    left, right = (
        f.load(I64, f.at(given["batch_offsets"], "i64", f.add(f.mul(batch, 2), side)))
        for side in (0, 1)
    )
    offsets = (
        f.add(left, f.mul(row, given["left_row_stride"])),
        f.add(right, f.mul(abi.FIRST_COLUMN, given["right_column_stride"])),
        f.add(f.mul(abi.FIRST_ROW, given["result_stride"]), abi.FIRST_COLUMN),
    )
    return [f.at(abi.slot_address(f, n), element, offset) for n, offset in enumerate(offsets)]


def _write_packing(module: Module, tile: Tile, vector: Type) -> None:
    """Copies a slab into panels of `tile.columns`, each contiguous along the inner dimension."""
    panels, source = Value(PTR, "%panels"), Value(PTR, "%source")
    depth_stride, column_stride, depth, columns = _words("down", "across", "depth", "columns")
    f = module.function("pack", panels, source, depth_stride, column_stride, depth, columns)
    element, lanes = vector
    padded_depth = f.round_up(depth, lanes)

    def target(inner: Value, column: Value) -> Value:
        within = f.binary("urem", column, tile.columns)
        panel = f.mul(f.sub(column, within), padded_depth)
        return f.at(panels, element, f.add(f.add(panel, within), f.mul(inner, tile.columns)))

    def at(inner: Value, column: Value) -> Value:
        return f.at(source, element, f.add(f.mul(inner, depth_stride), f.mul(column, column_stride)))

    by_rows = f.compare("eq", column_stride, 1)
    by_columns = f.select(by_rows, literal(0, I1), f.compare("eq", depth_stride, 1))
    with f.when(by_rows), f.loop(0, depth) as inner, f.loop(0, columns, lanes) as column:
        mask = f.first_lanes(f.sub(columns, column), lanes)
        f.store(f.load(vector, at(inner, column), mask), target(inner, column))
    with f.when(by_columns), f.loop(0, columns, lanes) as column, f.loop(0, depth, lanes) as inner:
        mask = f.first_lanes(f.sub(depth, inner), lanes)
        # Columns past the edge repeat the last one. Their results are never stored.
        starts = [at(inner, f.least(f.add(column, n), f.sub(columns, 1))) for n in range(lanes)]
        first = target(inner, column)
        for n, row in enumerate(_transpose(f, [f.load(vector, start, mask) for start in starts])):
            f.store(row, f.at(first, element, n * tile.columns))
    neither = f.binary("xor", f.binary("or", by_rows, by_columns), 1)
    with f.when(neither), f.loop(0, depth) as inner, f.loop(0, columns, lanes) as column:
        spread = f.mul(vector_literal("i64", range(lanes)), f.splat(column_stride, lanes))
        mask = f.first_lanes(f.sub(columns, column), lanes)
        gathered = f.load(vector, f.at(at(inner, column), element, spread), mask)
        f.store(gathered, target(inner, column))


def _transpose(f: Function, rows: list[Value]) -> list[Value]:
    """Transposes a square of vectors, by interleaving its two halves log2(n) times."""
    half = len(rows) // 2
    low = [lane + side * len(rows) for lane in range(half) for side in (0, 1)]
    high = [lane + half for lane in low]
    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [f.shuffle(a, b, lanes) for a, b in pairs for lanes in (low, high)]
    return rows


def _write_micro_kernel(module: Module, tile: Tile, vector: Type, vectors: int) -> None:
    left, panel, result = (Value(PTR, f"%{name}") for name in ("left", "panel", "result"))
    row_stride, depth_stride, result_stride = _words("down", "along", "result_stride")
    depth, rows, columns = _words("depth", "rows", "columns")
    adds = Value(I1, "%adds")
    f = module.function(
        f"micro{vectors}",
        *(left, row_stride, depth_stride, panel, result, result_stride),
        *(depth, rows, columns, adds),
    )
    element, lanes = vector
    # Rows past the edge repeat the last one, and so write the same values to the same place.
    positions = [f.least(row, f.sub(rows, 1)) for row in range(tile.rows)]
    left_rows = [f.at(left, element, f.mul(row, row_stride)) for row in positions]
    result_rows = [f.at(result, element, f.mul(row, result_stride)) for row in positions]
    targets = [f.at(row, element, n * lanes) for row in result_rows for n in range(vectors)]
    for target in targets:
        f.prefetch(target, level=2)
    sums = [f.variable(literal(0, vector)) for _ in targets]

    with f.loop(0, depth) as inner:
        first = f.at(panel, element, f.mul(inner, tile.columns))
        right = [f.load(vector, f.at(first, element, n * lanes)) for n in range(vectors)]
        along = f.mul(inner, depth_stride)
        for row, start in enumerate(left_rows):
            factor = f.splat(f.load(Type(element), f.at(start, element, along)), lanes)
            for total, other in zip(sums[row * vectors :], right, strict=False):
                total.set(f.intrinsic("fma", factor, other, total.get()))

    edge = f.first_lanes(f.sub(columns, (vectors - 1) * lanes), lanes)
    masks = [*[None] * (vectors - 1), edge] * tile.rows
    with f.when(adds):
        for total, target, mask in zip(sums, targets, masks, strict=True):
            total.set(f.binary("fadd", f.load(vector, target, mask), total.get()))
    for total, target, mask in zip(sums, targets, masks, strict=True):
        f.store(total.get(), target, mask)
