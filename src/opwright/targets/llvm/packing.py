"""How the matmul routine fetches its operands: copies of any strides, and tables of offsets."""

from opwright.ir.dtypes import HALF_FLOATS, DType
from opwright.targets.llvm import arithmetic
from opwright.targets.llvm.assembler import (
    I1,
    I64,
    Module,
    Register,
    Type,
    Word,
    element_of,
    literal,
    pointers,
    vector_literal,
    words,
)
from opwright.targets.llvm.machine import Machine

_COPY_ROWS_AHEAD = 16


def write_copy(module: Module, vector: Type, stored: DType, cpu: Machine) -> None:
    """Copies a matrix of any strides to contiguous rows, in whole vectors and squares of them."""
    target, source = pointers("target", "source")
    target_stride, down, across, rows, columns = words(
        "stride", "down", "across", "rows", "columns"
    )
    f = module.function("copy", target, target_stride, source, down, across, rows, columns)
    element, lanes = vector

    def to(row: Register, column: Register) -> Register:
        return f.at(target, element, f.add(f.mul(row, target_stride), column))

    def at(row: Register, column: Register) -> Register:
        return f.at(source, element_of(stored), f.add(f.mul(row, down), f.mul(column, across)))

    def load(address: Register, mask: Register) -> Register:
        x = f.load(vector.of(element_of(stored)), address, mask)
        return arithmetic.from_sixteen_bits(f, x, stored, cpu) if stored in HALF_FLOATS else x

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


def write_offsets(module: Module) -> None:
    """Fills a table with the offsets of `count` positions from `first` on.

    `axes` has their number, then the length and the stride of each, innermost first.
    """
    (table, axes), (first, count) = pointers("table", "axes"), words("first", "count")
    f = module.function("offsets", table, axes, first, count)

    def word(n: Word) -> Register:
        return f.load(I64, f.at(axes, "i64", n))

    width, step, end = word(1), word(2), f.add(first, count)
    with f.loop(
        f.binary("udiv", first, width), f.add(f.binary("udiv", f.sub(end, 1), width), 1)
    ) as run:
        rest, offset = f.variable(run), f.variable(0)
        with f.loop(3, f.mul(word(0), 2), 2) as n:
            offset.set(
                f.add(offset.get(), f.mul(f.binary("urem", rest.get(), word(n)), word(f.add(n, 1))))
            )
            rest.set(f.binary("udiv", rest.get(), word(n)))
        before = f.mul(run, width)
        skipped = f.sub(first, f.least(before, first))
        with f.loop(skipped, f.least(f.sub(end, before), width)) as n:
            place = f.at(table, "i64", f.sub(f.add(before, n), first))
            f.store(f.add(offset.get(), f.mul(n, step)), place)
