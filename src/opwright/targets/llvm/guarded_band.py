"""The matmul routine's way with weights that are not finite, where padding must add no term.

It adds in the micro-kernel's order, so a column's sums are the same whichever of the two ran.
"""

from opwright.targets.llvm.assembler import (
    I1,
    Function,
    Module,
    Register,
    Type,
    literal,
    pointers,
    words,
)
from opwright.targets.llvm.micro_kernel import Strips, Tile


def _in_panels(
    f: Function, tile: Tile, element: str, panels: Register, slab: Register, column: Register
) -> Register:
    within = f.binary("urem", column, tile.columns)
    return f.at(panels, element, f.add(f.mul(f.sub(column, within), slab), within))


def _bits(f: Function, x: Register) -> Register:
    return f.convert("bitcast", x, "i32" if x.type.element == "float" else "i64")


def are_finite(
    f: Function, tile: Tile, element: str, panels: Register, slab: Register, *sizes: Register
) -> Register:
    """Of the packed panels, whose `sizes` are their depth and their columns."""
    vector, (depth, columns) = Type(element, tile.lanes), sizes
    found = f.variable(_bits(f, literal(0, vector)))
    with f.loop(0, columns, tile.lanes) as column:
        start = _in_panels(f, tile, element, panels, slab, column)
        with f.loop(0, depth) as inner:
            x = f.load(vector, f.at(start, element, f.mul(inner, tile.columns)))
            found.set(f.binary("or", found.get(), _bits(f, f.binary("fsub", x, x))))
    is_nan = f.compare("uno", x := f.convert("bitcast", found.get(), element), x)
    return f.binary("xor", f.any(is_nan), 1)


def write_guarded_band(module: Module, tile: Tile, vector: Type, is_indexed: bool) -> None:
    """As `write_band`, but a left element of +0 is padding."""
    left, (element, lanes), adds = Strips.parameters(is_indexed), vector, Register(I1, "%adds")
    panels, result = pointers("panels", "result")
    slab, stride, depth, rows, columns = words("slab", "stride", "depth", "rows", "columns")
    operands = (*left, panels, slab, result, stride)
    f = module.function("guarded_band", *operands, depth, rows, columns, adds)
    with f.loop(0, rows) as row, f.loop(0, columns, lanes) as column:
        start, panel = left.row(f, element, row), _in_panels(f, tile, element, panels, slab, column)
        total = f.variable(literal(0, vector))
        with f.loop(0, depth) as inner:
            a = f.load(Type(element), f.at(start, element, left.along(f, inner)))
            with f.when(f.compare("ne", _bits(f, a), 0)):
                b = f.load(vector, f.at(panel, element, f.mul(inner, tile.columns)))
                total.set(f.intrinsic("fma", f.splat(a, lanes), b, total.get()))
        target = f.at(result, element, f.add(f.mul(row, stride), column))
        mask = f.first_lanes(f.sub(columns, column), lanes)
        with f.when(adds):
            total.set(f.binary("fadd", f.load(vector, target, mask), total.get()))
        f.store(total.get(), target, mask)
