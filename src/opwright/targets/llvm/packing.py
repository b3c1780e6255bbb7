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


def write_copy(
    module: Module, name: str, vector: Type, stored: DType, cpu: Machine, paired: int | None
) -> None:
    """Copies a matrix of any strides to contiguous rows, in whole vectors and squares of them.

    Two neighbours along the `paired` axis share a lane. Otherwise 16-bit values become float32.
    """
    target, source = pointers("target", "source")
    target_stride, down, across, *lengths = words("stride", "down", "across", "rows", "columns")
    f = module.function(name, target, target_stride, source, down, across, *lengths)
    (element, lanes), kind, strides = vector, vector.of(element_of(stored)), (down, across)
    steps = [1 + (axis == paired) for axis in (0, 1)]
    rows, columns = (
        f.binary("udiv", f.add(n, x - 1), x) for n, x in zip(lengths, steps, strict=True)
    )

    def to(row: Register, column: Register) -> Register:
        return f.at(target, element, f.add(f.mul(row, target_stride), column))

    def at(row: Register, column: Register) -> Register:
        offset = f.add(f.mul(f.mul(row, steps[0]), down), f.mul(f.mul(column, steps[1]), across))
        return f.at(source, kind.element, offset)

    def load(place: tuple[Register, Register], axis: int, *, gathers: bool = False) -> Register:
        """A vector along `axis`, which is contiguous unless it `gathers`. Past its end it is 0."""
        address, left = at(*place), f.sub(lengths[axis], f.mul(place[axis], steps[axis]))
        if axis == paired and not gathers:
            both = f.load(Type(kind.element, 2 * lanes), address, f.first_lanes(left, 2 * lanes))
            return f.reinterpret(both, vector)
        if gathers:
            spread = vector_literal("i64", range(0, lanes * steps[axis], steps[axis]))
            address = f.at(address, kind.element, f.mul(spread, f.splat(strides[axis], lanes)))
        if paired is None:
            x = f.load(kind, address, f.first_lanes(left, lanes))
            return arithmetic.from_sixteen_bits(f, x, stored, cpu) if stored in HALF_FLOATS else x
        if axis == paired:
            counts = [f.binary("udiv", f.add(left, n), 2) for n in (1, 0)]
        else:
            has_second = f.compare("slt", f.add(f.mul(place[paired], 2), 1), lengths[paired])
            counts = [left, f.select(has_second, left, 0)]
        halves = zip((address, f.at(address, kind.element, strides[paired])), counts, strict=True)
        low, high = (
            f.convert("zext", f.load(kind, x, f.first_lanes(n, lanes)), "i32") for x, n in halves
        )
        return f.reinterpret(
            f.binary("or", low, f.binary("shl", high, literal(16, high.type))), vector
        )

    by_rows = f.compare("eq", across, 1)
    by_columns = f.select(by_rows, literal(0, I1), f.compare("eq", down, 1))
    with f.when(by_rows), f.loop(0, rows) as row, f.loop(0, columns, lanes) as column:
        ahead = at(f.add(row, _COPY_ROWS_AHEAD // steps[0]), column)
        for address in (ahead, f.at(ahead, kind.element, down))[: steps[0]]:
            f.prefetch(address, level=2)
        f.store(load((row, column), 1), to(row, column))
    with f.when(by_columns), f.loop(0, columns, lanes) as column, f.loop(0, rows, lanes) as row:
        # Columns past the edge repeat the last one. Nothing that comes of them is stored.
        starts = [(row, f.least(f.add(column, n), f.sub(columns, 1))) for n in range(lanes)]
        for n, line in enumerate(f.transpose([load(start, 0) for start in starts])):
            f.store(line, to(f.add(row, n), column))
    neither = f.binary("xor", f.binary("or", by_rows, by_columns), 1)
    with f.when(neither), f.loop(0, rows) as row, f.loop(0, columns, lanes) as column:
        f.store(load((row, column), 1, gathers=True), to(row, column))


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
