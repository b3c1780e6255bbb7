"""The matmul routine's way with weights that are not finite, where padding must add no term.

It adds in the micro-kernel's order, so a column's sums are the same whichever of the two ran.
"""

from opwright.targets.llvm.assembler import (
    I1,
    I64,
    Function,
    Module,
    Register,
    Type,
    Variable,
    literal,
    pointers,
    words,
)
from opwright.targets.llvm.micro_kernel import Side, Strips, Tile, multiply_add


def _in_panels(
    f: Function, tile: Tile, element: str, panels: Register, slab: Register, column: Register
) -> Register:
    within = f.binary("urem", column, tile.columns)
    return f.at(panels, element, f.add(f.mul(f.sub(column, within), slab), within))


def _bits(f: Function, x: Register) -> Register:
    return f.convert("bitcast", x, "i32" if x.type.element == "float" else "i64")


def panels_are_finite(
    f: Function, tile: Tile, element: str, panels: Register, slab: Register, *sizes: Register
) -> Register:
    """Their `sizes` are their depth and their columns."""
    vector, (depth, columns) = Type(element, tile.lanes), sizes
    found = f.variable(literal(0, vector))
    with f.loop(0, columns, tile.lanes) as column:
        start = _in_panels(f, tile, element, panels, slab, column)
        with f.loop(0, depth) as inner:
            _note(f, tile, found, f.load(vector, f.at(start, element, f.mul(inner, tile.columns))))
    return _has_no_nan(f, found.get())


def strips_are_finite(
    f: Function, tile: Tile, element: str, left: Strips, rows: Register, depth: Register
) -> Register:
    vector = Type(element, tile.lanes)
    found = f.variable(literal(0, vector))
    with f.loop(0, rows) as row, f.loop(0, depth, tile.lanes) as inner:
        mask = f.first_lanes(f.sub(depth, inner), tile.lanes)
        _note(f, tile, found, f.load(vector, f.at(left.row(f, element, row), element, inner), mask))
    return _has_no_nan(f, found.get())


def _note(f: Function, tile: Tile, found: Variable, word: Register) -> None:
    """`x - x` has no bit set unless it is NaN. A word with a pair passes for its upper half."""
    terms = [word]
    if tile.in_pairs:
        lower = f.binary("shl", bits := _bits(f, word), literal(16, bits.type))
        terms.append(f.reinterpret(lower, word.type))
    for x in terms:
        bits = f.binary("or", _bits(f, found.get()), _bits(f, f.binary("fsub", x, x)))
        found.set(f.reinterpret(bits, x.type))


def _has_no_nan(f: Function, x: Register) -> Register:
    return f.binary("xor", f.any(f.compare("uno", x, x)), 1)


def write_guarded_band(module: Module, tile: Tile, vector: Type, indexed: Side | None) -> None:
    """As `write_band`, but an element of the windows that is +0 is padding."""
    left, (element, lanes) = Strips.parameters(indexed == "left"), vector
    (panels, result), adds = pointers("panels", "result"), Register(I1, "%adds")
    slab, stride, depth, rows, columns = words("slab", "stride", "depth", "rows", "columns")
    operands = (*left, panels, slab, result, stride)
    f = module.function("guarded_band", *operands, depth, rows, columns, adds)
    with f.loop(0, rows) as row, f.loop(0, columns, lanes) as column:
        start, panel = left.row(f, element, row), _in_panels(f, tile, element, panels, slab, column)
        total, mask = f.variable(literal(0, vector)), f.first_lanes(f.sub(columns, column), lanes)
        with f.loop(0, depth) as inner:
            a = f.splat(f.load(Type(element), f.at(start, element, left.along(f, inner))), lanes)
            if indexed == "right":
                offset = f.add(f.load(I64, f.at(left.depths, "i64", inner)), column)
                b = pixels = f.load(vector, f.at(panels, element, offset), mask)
            else:
                b, pixels = f.load(vector, f.at(panel, element, f.mul(inner, tile.columns))), a
            is_inside = f.compare("ne", _bits(f, pixels), _bits(f, literal(0, vector)))
            total.set(f.select(is_inside, multiply_add(f, tile, total.get(), a, b), total.get()))
        target = f.at(result, element, f.add(f.mul(row, stride), column))
        with f.when(adds):
            total.set(f.binary("fadd", f.load(vector, target, mask), total.get()))
        f.store(total.get(), target, mask)
