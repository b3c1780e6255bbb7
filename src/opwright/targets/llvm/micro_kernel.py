"""The inside of the matmul routine: a band of the left operand times the right one's panels.

A micro-kernel multiplies a strip of the band by a panel, holding its tile of the result in
registers. It reads the left operand where that lies, and so can take a convolution's windows. It
can read the right one there too, if its rows are contiguous and a table has their offsets.
"""

from typing import Literal, NamedTuple

from opwright.compiler.loops.vectors import LINE_BYTES
from opwright.ir.dtypes import DType, widened
from opwright.targets.llvm.assembler import (
    I1,
    I64,
    PTR,
    VOID,
    Function,
    Module,
    Register,
    Type,
    literal,
    pointers,
    words,
)
from opwright.targets.llvm.machine import Machine

BAND_ROWS = 48
Side = Literal["left", "right"]

_UNROLL = 4
_PANEL_ROWS_AHEAD = 8


class Tile(NamedTuple):
    """The part of the result that the micro-kernel holds in registers."""

    rows: int
    vectors: int
    lanes: int
    in_pairs: bool = False
    """Each lane of its operands holds two bfloat16 terms, and one instruction adds both."""

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


def register_tile(machine: Machine, dtype: DType, in_pairs: bool) -> Tile:
    vectors = 4 if machine.vector_registers >= 32 else 2
    return Tile(6, vectors, machine.vector_bytes // widened(dtype).itemsize, in_pairs)


def _per_line(element: str) -> int:
    return LINE_BYTES // (4 if element == "float" else 8)


class Strips(NamedTuple):
    """Rows of the left operand. They lie `rows` apart, or that points to a table of offsets."""

    start: Register
    rows: Register
    depths: Register
    """With a table for the rows, the table for the positions along them."""

    @staticmethod
    def parameters(is_indexed: bool) -> "Strips":
        rows = Register(PTR if is_indexed else I64, "%left_rows")
        return Strips(Register(PTR, "%left"), rows, Register(PTR, "%left_depths"))

    def row(self, f: Function, element: str, n: Register) -> Register:
        is_indexed = self.rows.type == PTR
        offset = f.load(I64, f.at(self.rows, "i64", n)) if is_indexed else f.mul(n, self.rows)
        return f.at(self.start, element, offset)

    def along(self, f: Function, n: Register) -> Register:
        return f.load(I64, f.at(self.depths, "i64", n)) if self.rows.type == PTR else n

    def from_row(self, f: Function, element: str, n: Register) -> "Strips":
        if self.rows.type == PTR:
            return self._replace(rows=f.at(self.rows, "i64", n))
        return self._replace(start=self.row(f, element, n))


def write_band(module: Module, tile: Tile, vector: Type, indexed: Side | None) -> None:
    """Each strip of the band stays in the first-level cache while the panels pass it."""
    is_indexed = indexed == "left"
    left, element = Strips.parameters(is_indexed), vector.element
    panels, result, source = pointers("panels", "result", "source")
    slab, result_stride = words("slab", "result_stride")
    depth, rows, columns, down, along = words("depth", "rows", "columns", "down", "along")
    adds = Register(I1, "%adds")
    operands = (*left, panels, slab, result, result_stride)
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
        if is_indexed:
            upcoming = left.row(f, element, f.add(in_strip, 2 * tile.rows))
        else:
            offset = f.add(f.mul(next_row, down), f.mul(f.binary("urem", call, _UNROLL), along))
            upcoming = f.at(source, element, offset)

        width = f.least(f.sub(columns, column), tile.columns)
        panel = f.at(panels, element, f.mul(column, slab))
        target = f.at(result, element, f.add(f.mul(row, result_stride), column))
        tiles = (*left.from_row(f, element, row), panel, target, result_stride)
        arguments = (*tiles, depth, f.sub(rows, row), width, adds, upcoming, along)
        needed = f.round_up(width, tile.lanes)
        is_wide, height = f.compare("eq", needed, tile.columns), f.round_up(f.sub(rows, row), 2)
        height = f.select(is_wide, f.least(height, tile.rows), tile.rows)
        for own in _tiles_within(tile):
            fits = f.compare("eq", needed, own.columns), f.compare("eq", height, own.rows)
            with f.when(f.binary("and", *fits)):
                f.call(VOID, f"micro{own.rows}x{own.vectors}", *arguments)
    for own in _tiles_within(tile):
        _write_micro_kernel(module, tile, own, vector, left, indexed == "right")


def _tiles_within(tile: Tile) -> list[Tile]:
    """For the last columns, and for the last rows of a whole panel."""
    narrow = [tile._replace(vectors=n) for n in range(1, tile.vectors + 1)]
    return narrow + [tile._replace(rows=n) for n in range(2, tile.rows, 2)]


def multiply_add(f: Function, tile: Tile, total: Register, a: Register, b: Register) -> Register:
    if not tile.in_pairs:
        return f.intrinsic("fma", a, b, total)
    pairs = (f.reinterpret(x, Type("bfloat", 2 * tile.lanes)) for x in (a, b))
    return f.call(total.type, f"llvm.x86.avx512bf16.dpbf16ps.{32 * tile.lanes}", total, *pairs)


def _write_micro_kernel(
    module: Module, tile: Tile, own: Tile, vector: Type, left: Strips, is_unpacked: bool
) -> None:
    panel, result, upcoming = pointers("panel", "result", "upcoming")
    result_stride, upcoming_stride = words("result_stride", "onward")
    depth, rows, columns = words("depth", "rows", "columns")
    adds = Register(I1, "%adds")
    tiles = (*left, panel, result, result_stride)
    sizes = (depth, rows, columns)
    name, (element, lanes), vectors = f"micro{own.rows}x{own.vectors}", vector, own.vectors
    f = module.function(name, *tiles, *sizes, adds, upcoming, upcoming_stride)
    # Rows past the edge repeat the last one, and so write the same values to the same place.
    positions = [f.least(row, f.sub(rows, 1)) for row in range(own.rows)]
    left_rows = [left.row(f, element, row) for row in positions]
    result_rows = [f.at(result, element, f.mul(row, result_stride)) for row in positions]
    targets = [f.at(row, element, n * lanes) for row in result_rows for n in range(vectors)]
    per_line = _per_line(element)
    for row in result_rows:
        for column in (*range(0, vectors * lanes, per_line), vectors * lanes - 1):
            f.prefetch(f.at(row, element, column), level=2)
    sums = [f.variable(literal(0, vector)) for _ in targets]

    edge = f.first_lanes(f.sub(columns, (vectors - 1) * lanes), lanes)

    def panel_row(inner: Register) -> list[Register]:
        first = f.at(panel, element, f.mul(inner, tile.columns))
        row = [f.load(vector, f.at(first, element, n * lanes)) for n in range(vectors)]
        # With one line for each step, the processor fetches a panel ahead by itself.
        for column in range(0, vectors * lanes * (tile.columns > per_line), per_line):
            f.prefetch(f.at(first, element, _PANEL_ROWS_AHEAD * tile.columns + column))
        return row

    def unpacked_row(inner: Register) -> list[Register]:
        first = f.at(panel, element, f.load(I64, f.at(left.depths, "i64", inner)))
        masks = [*[None] * (vectors - 1), edge]
        return [f.load(vector, f.at(first, element, n * lanes), x) for n, x in enumerate(masks)]

    def multiply(inner: Register) -> None:
        right, along = (unpacked_row if is_unpacked else panel_row)(inner), left.along(f, inner)
        for row, start in enumerate(left_rows):
            factor = f.splat(f.load(Type(element), f.at(start, element, along)), lanes)
            for total, other in zip(sums[row * vectors :], right, strict=False):
                total.set(multiply_add(f, tile, total.get(), factor, other))

    # Only the whole tile is hot enough to repay the time that unrolling takes to compile.
    unrolled = f.binary("and", depth, -_UNROLL) if own == tile else literal(0)
    with f.loop(0, unrolled, _UNROLL) as inner:
        f.prefetch(f.at(upcoming, element, f.mul(left.along(f, inner), upcoming_stride)), level=2)
        for n in range(_UNROLL):
            multiply(f.add(inner, n))
    with f.loop(unrolled, depth) as inner:
        multiply(inner)

    def finish(edge: Register | None) -> None:
        masks = [*[None] * (vectors - 1), edge] * own.rows
        with f.when(adds):
            for total, target, mask in zip(sums, targets, masks, strict=True):
                total.set(f.binary("fadd", f.load(vector, target, mask), total.get()))
        for total, target, mask in zip(sums, targets, masks, strict=True):
            f.store(total.get(), target, mask)

    # On AMD's CPUs, one of AVX2's masked stores takes as long as dozens of multiplications.
    with f.when(f.compare("eq", columns, vectors * lanes)):
        finish(None)
    with f.when(f.compare("ne", columns, vectors * lanes)):
        finish(edge)
