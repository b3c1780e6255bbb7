"""A matmul in Triton, whose block goes to the epilogue while it is still in registers."""

import math

from opwright.compiler.schedule.statements import Product
from opwright.ir import dtypes
from opwright.ir.node import Node
from opwright.targets.triton import text
from opwright.targets.triton.blocks import Block
from opwright.targets.triton.printer import Positions, Printer

_SLAB_BYTES = 64
_SHALLOWEST_SLAB = 16


def sizes(product: Product, block: Block) -> tuple[int, dict[str, int]]:
    """The number of programs, and the arguments by which each finds its operands."""
    named = {"rows": product.rows, "depth": product.depth}
    named["row_blocks"] = math.ceil(product.rows / block.rows)
    named |= {f"batch{axis}": length for axis, length in enumerate(product.batch) if axis}
    for side, operand in (("left", product.left), ("right", product.right)):
        strides = enumerate(operand.layout.strides)
        named |= {f"{side}_stride{axis}": stride for axis, stride in strides if stride != 1}
    blocks = named["row_blocks"] * math.ceil(product.columns / block.columns)
    return math.prod(product.batch) * blocks, named


def print_matmul(printer: Printer, product: Product, precision: str) -> None:
    """`precision` is that of `tl.dot`: "ieee" or "tf32"."""
    w, block, dtype = printer.w, printer.block, product.left.buffer.dtype
    slab, last = max(_SLAB_BYTES // dtype.itemsize, _SHALLOWEST_SLAB), len(product.batch) + 1
    column_blocks = math.ceil(product.columns / block.columns)

    def times(position: str, side: str, axis: int) -> str:
        is_unit = getattr(product, side).layout.strides[axis] == 1
        return position if is_unit else f"{position} * {side}_stride{axis}"

    w.do(f"first_column = program % {column_blocks} * {block.columns}")
    w.do(f"first_row = program // {column_blocks} % row_blocks * {block.rows}")
    w.do(f"matrix = program // {column_blocks} // row_blocks")
    w.do(f"row = first_row + {printer.counting(block.rows)}[:, None]")
    w.do(f"column = first_column + {printer.counting(block.columns)}[None, :]")
    printer.rows = Positions(
        w.let("matrix * rows + row", "rows"), w.let("row < rows", "row_exists")
    )
    printer.columns = Positions("column", w.let(f"column < {product.columns}", "column_exists"))
    for axis in reversed(range(len(product.batch))):
        place = w.let(f"matrix % batch{axis}" if axis else "matrix", "place")
        for side in ("left", "right"):
            w.do(f"{side} += {times(place, side, axis)}")
        if axis:
            w.do(f"matrix = matrix // batch{axis}")

    total = dtypes.widened(dtype)
    w.do(f"product = {text.literal(0, total, printer.shape)}")
    with w.loop("start", 0, "depth", slab) as start:
        w.do(f"inner = {start} + {printer.counting(slab)}")
        for name, side, down, across, inside in (
            ("a", "left", "row", "inner[None, :]", printer.rows.inside),
            ("b", "right", "inner[:, None]", "column", printer.columns.inside),
        ):
            places = f"{times(down, side, last - 1)} + {times(across, side, last)}"
            mask = f"{inside} & ({across if side == 'left' else down} < depth)"
            w.do(f"{name} = tl.load({side} + ({places}), mask={mask}, other=0)")
        a, b = (f"bfloat16({x})" if dtype == dtypes.bfloat16 else x for x in "ab")
        w.do(f'product = tl.dot({a}, {b}, product, "{precision}", out_dtype={text.type_of(total)})')
    printer.effects(printer.kernel.effects, _no_column_sums)


def _no_column_sums(fold: Node) -> None:
    raise AssertionError("only elementwise work follows a matmul")
