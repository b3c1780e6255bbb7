"""Transposes the Fourier kernel's rows into its lanes and back, a square of vectors at a time."""

from opwright.targets.llvm.assembler import I64, PTR, VOID, Function, Register, Type


def transpose_columns(
    f: Function,
    kind: Type,
    source: Register,
    stride: Register,
    rows: Register,
    columns: Register,
    target: Register,
) -> None:
    """Writes one vector for each row, of the first columns from `source`, which are `stride` apart.

    Lanes past the last of the `columns` repeat it. The rows are rounded up to a whole square.
    """
    name = f"transpose.{kind.suffix}"
    if name not in f.module.functions:
        _write(f, name, kind)
    f.call(VOID, name, source, stride, rows, columns, target)


def transpose_back(
    f: Function,
    source: Register,
    scale: Register,
    target: Register,
    width: Register,
    rows: Register,
) -> None:
    """Writes each lane of `width` vectors, times `scale`, as one of the first `rows` rows."""
    element, lanes = scale.type
    with f.loop(0, width, lanes) as column:
        mask, last = f.first_lanes(f.sub(width, column), lanes), f.sub(rows, 1)
        places = (f.at(source, element, f.mul(f.add(column, n), lanes)) for n in range(lanes))
        square = f.transpose([f.binary("fmul", f.load(scale.type, x), scale) for x in places])
        for n, line in enumerate(square):
            with f.when(f.compare("sle", n, last)):
                f.store(line, f.at(target, element, f.add(f.mul(width, n), column)), mask)


def _write(caller: Function, name: str, kind: Type) -> None:
    source, target = Register(PTR, "%source"), Register(PTR, "%target")
    stride, rows, columns = (Register(I64, f"%{word}") for word in ("stride", "rows", "columns"))
    f = caller.module.function(name, source, stride, rows, columns, target)
    element, lanes = kind
    with f.loop(0, rows, lanes) as row:
        mask, last = f.first_lanes(f.sub(rows, row), lanes), f.sub(columns, 1)
        offsets = [f.add(f.mul(f.least(n, last), stride), row) for n in range(lanes)]
        square = f.transpose([f.load(kind, f.at(source, element, x), mask) for x in offsets])
        for n, line in enumerate(square):
            f.store(line, f.at(target, element, f.mul(f.add(row, n), lanes)))
