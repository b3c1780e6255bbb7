"""The matmul routine, which serves all sizes and strides.

A task is a block of the result, or several small products of a batch. For each slab of the inner
dimension it packs the right operand into narrow panels, then goes down the left operand in bands of
rows. The left operand is read where it lies, unless its rows are not contiguous. An operand that is
not stored comes from its prologue, and a finished band goes to the epilogue while it is still in
cache. Both are ordinary row kernels. A convolution's windows are read in place, on either side.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from opwright.ir.dtypes import DType, widened
from opwright.targets.llvm import abi
from opwright.targets.llvm.assembler import (
    I1,
    I64,
    PTR,
    VOID,
    Function,
    Module,
    Register,
    Type,
    Word,
    element_of,
    literal,
)
from opwright.targets.llvm.guarded_band import (
    panels_are_finite,
    strips_are_finite,
    write_guarded_band,
)
from opwright.targets.llvm.machine import Machine
from opwright.targets.llvm.micro_kernel import (
    BAND_ROWS,
    Side,
    Strips,
    Tile,
    register_tile,
    write_band,
)
from opwright.targets.llvm.packing import write_copy, write_offsets

SLOTS = 4
"""The two operands, the result when there is no epilogue, and the bounds of any groups."""
ROW_PADDING = 16
"""Added to row strides in scratch memory. A power of two would put all rows in one cache set."""
STAGED_COLUMNS = 64
"""Of the right operand, for each call of its prologue."""
TABLE_ROWS = 2 * BAND_ROWS
"""Those past the band are prefetched."""


class Variant(NamedTuple):
    """What the routine is compiled for."""

    stored: DType
    """Operands in 16 bits become float32 as they are copied, unless they go `in_pairs`."""
    indexed: Side | None = None
    """That operand is a convolution's windows, and is read in place through tables of offsets."""
    prologues: tuple[bool, bool] = (False, False)
    groups: Literal["rows", "depth", None] = None
    skips_padding: bool = False
    in_pairs: bool = False
    """Of bfloat16. They are made as the operands are copied, or those are words already."""

    @property
    def terms(self) -> int:
        """How many elements of an operand go into a lane."""
        return 2 if self.in_pairs and self.stored.itemsize == 2 else 1

    @property
    def copies(self) -> tuple[str, str]:
        """The functions that copy each operand. Pairs lie along the depth of each."""
        return ("copy_left", "copy_right") if self.terms > 1 else ("copy", "copy")


class Arguments(NamedTuple):
    """The words that follow the slots. Strides and offsets count elements."""

    rows: int
    depth: int
    groups: int
    left_row_stride: int
    left_depth_stride: int
    right_depth_stride: int
    right_column_stride: int
    result_stride: int
    """The row stride of the result, or of its place in scratch memory if there is an epilogue."""
    slab: int
    """In lanes, which may hold two terms each."""
    band_start: int
    """Scratch memory holds the panels, a band or its tables, a prologue's rows and the result."""
    staging_start: int
    result_start: int
    batch_offsets: int
    """The address of a table with each product's two operand offsets. Addresses follow, too."""
    row_axes: int
    depth_axes: int
    left_prologue: int
    right_prologue: int
    epilogue: int
    kernel_args: int


def write_matmul_kernel(cpu: Machine, variant: Variant) -> str:
    module, tile = Module(), register_tile(cpu, variant.stored, variant.in_pairs)
    vector = Type(element_of(widened(variant.stored)), tile.lanes)
    _Task(module.function(abi.ENTRY, *abi.PARAMETERS, exported=True), tile, variant).write()
    write_band(module, tile, vector, variant.indexed)
    for name, axis in dict(zip(variant.copies, (1, 0), strict=True)).items():
        write_copy(module, name, vector, variant.stored, cpu, axis if variant.terms > 1 else None)
    if variant.skips_padding:
        write_guarded_band(module, tile, vector, variant.indexed)
    if variant.indexed:
        write_offsets(module)
    return str(module)


class _Block(NamedTuple):
    """Rows of one product, and the offsets at which their operands begin."""

    first_row: Register
    rows: Register
    depth: Register
    left: Register
    right: Register


class _Task:
    def __init__(self, f: Function, tile: Tile, variant: Variant) -> None:
        self.f, self.tile, self.variant = f, tile, variant
        self.element, self.stored = map(element_of, (widened(variant.stored), variant.stored))
        addresses = Arguments._fields.index("batch_offsets")
        self.given = given = {
            name: abi.argument(f, 2 * SLOTS + n, I64 if n < addresses else PTR)
            for n, name in enumerate(Arguments._fields)
        }
        self.slots = [abi.slot_address(f, n) for n in range(SLOTS)]
        self.strides = (
            (given["left_row_stride"], given["left_depth_stride"]),
            (given["right_depth_stride"], given["right_column_stride"]),
        )
        self.columns = f.sub(abi.END_COLUMN, abi.FIRST_COLUMN)

    def write(self) -> None:
        f, given = self.f, self.given
        if self.variant.groups == "rows":
            with f.loop(0, given["groups"]) as group:
                start, end = self._pair(self.slots[3], group)
                start = f.intrinsic("smax", start, abi.FIRST_ROW)
                rows = f.sub(f.least(end, abi.END_ROW), start)
                with f.when(f.compare("sgt", rows, 0)):
                    self._block(self._located(group, start, start, rows))
            return
        with f.loop(abi.FIRST_ROW, abi.END_ROW, given["rows"]) as first_row:
            batch = f.binary("udiv", first_row, given["rows"])
            rows = f.least(f.sub(abi.END_ROW, first_row), given["rows"])
            row = f.sub(first_row, f.mul(batch, given["rows"]))
            block = self._located(batch, first_row, row, rows)
            if self.variant.groups == "depth":
                start, end = self._pair(self.slots[3], batch)
                left, right = (
                    self._moved(0, block.left, 0, start),
                    self._moved(1, block.right, start, 0),
                )
                block = block._replace(depth=f.sub(end, start), left=left, right=right)
            self._block(block)

    def _pair(self, table: Register, n: Word) -> list[Register]:
        return [self.f.load(I64, self.f.at(table, "i64", self.f.add(n, x))) for x in (0, 1)]

    def _moved(self, side: int, offset: Register, down: Word, across: Word) -> Register:
        f, strides = self.f, self.strides[side]
        return f.add(offset, f.add(f.mul(down, strides[0]), f.mul(across, strides[1])))

    def _located(
        self, batch: Register, first_row: Register, row: Register, rows: Register
    ) -> _Block:
        left, right = self._pair(self.given["batch_offsets"], self.f.mul(batch, 2))
        offsets = self._moved(0, left, row, 0), self._moved(1, right, 0, abi.FIRST_COLUMN)
        return _Block(first_row, rows, self.given["depth"], *offsets)

    def _scratch(self, name: str) -> Register:
        return self.f.at(abi.SCRATCH, self.element, self.given[name])

    def _block(self, block: _Block) -> None:
        f, given, element = self.f, self.given, self.element
        slab, stride = f.mul(given["slab"], self.variant.terms), given["result_stride"]
        result = f.at(
            self.slots[2], element, f.add(f.mul(block.first_row, stride), abi.FIRST_COLUMN)
        )
        fused = f.compare("ne", given["epilogue"], Register(PTR, "null"))
        result = f.select(fused, self._scratch("result_start"), result)
        # With one slab, bands are finished at once, so they can all pass through the same memory.
        recycles = f.binary("and", fused, f.compare("sge", slab, block.depth))
        has_left_weights = self.variant.indexed == "right"
        # An empty group has one slab of no depth, which stores its zeros.
        with f.loop(0, f.intrinsic("smax", block.depth, literal(1)), slab) as start:
            count = f.least(slab, f.sub(block.depth, start))
            panels = self._panels(self._moved(1, block.right, start, 0), count)
            is_finite = literal(1, I1)
            if self.variant.skips_padding and not has_left_weights:
                is_finite = panels_are_finite(f, self.tile, element, *panels, count, self.columns)
            if self.variant.indexed:
                f.call(
                    VOID,
                    "offsets",
                    self._scratch("staging_start"),
                    given["depth_axes"],
                    start,
                    count,
                )
            with f.loop(0, block.rows, BAND_ROWS) as first:
                top, height = (
                    f.add(block.first_row, first),
                    f.least(f.sub(block.rows, first), BAND_ROWS),
                )
                left, *ahead = self._band(
                    self._moved(0, block.left, first, start), top, height, count
                )
                target = f.at(result, element, f.mul(f.select(recycles, 0, first), stride))
                steps = f.binary("udiv", f.add(count, self.variant.terms - 1), self.variant.terms)
                sizes, adds = (steps, height, self.columns), f.compare("ne", start, 0)
                operands = (*left, *panels, target, stride, *sizes, adds)
                if self.variant.skips_padding and has_left_weights:
                    is_finite = strips_are_finite(f, self.tile, element, left, height, count)
                with f.when(is_finite):
                    f.call(VOID, "band", *operands, *ahead)
                if self.variant.skips_padding:
                    with f.when(f.compare("eq", is_finite, 0), rare=True):
                        f.call(VOID, "guarded_band", *operands)
                with f.when(
                    f.binary("and", fused, f.compare("eq", f.add(start, count), block.depth))
                ):
                    self._run(
                        "epilogue", (top, height), (abi.FIRST_COLUMN, self.columns), target, stride
                    )

    def _run(
        self, kernel: str, rows: Sequence[Register], columns: Sequence[Register], *memory: Register
    ) -> None:
        """`rows` and `columns` are each a start and a count."""
        f, given = self.f, self.given
        passed = [given["kernel_args"], abi.BASES, abi.SCRATCH, abi.CHUNK]
        passed += [rows[0], f.add(*rows), columns[0], f.add(*columns), *memory]
        f.do(f"call void {given[kernel].name}({', '.join(map(str, passed))})")

    def _fetched(
        self, side: int, offset: Register, rows: Register, columns: Register
    ) -> tuple[Register, Register, Register]:
        """The address and the strides of so much of an operand."""
        f, (down, across) = self.f, self.strides[side]
        if not self.variant.prologues[side]:
            return f.at(self.slots[side], self.stored, offset), down, across
        is_upright = f.compare("eq", across, 1)
        width, staging = f.select(is_upright, down, across), self._scratch("staging_start")
        counts = f.select(is_upright, rows, columns), f.select(is_upright, columns, rows)
        starts = f.binary("udiv", offset, width), f.binary("urem", offset, width)
        stride = f.add(f.round_up(counts[1], ROW_PADDING), ROW_PADDING)
        with f.when(f.compare("sgt", f.least(rows, columns), 0)):
            name = ("left_prologue", "right_prologue")[side]
            self._run(name, (starts[0], counts[0]), (starts[1], counts[1]), staging, stride)
        return staging, f.select(is_upright, stride, 1), f.select(is_upright, 1, stride)

    def _panels(self, offset: Register, depth: Register) -> tuple[Register, Register]:
        """Packs a slab of the right operand. Gives its address, and the room for each column."""
        f, step = self.f, self.tile.columns
        if self.variant.indexed == "right":
            return f.at(self.slots[1], self.element, offset), literal(1)
        together = max(STAGED_COLUMNS * self.variant.prologues[1], step)
        with f.loop(0, self.columns, together) as first:
            count = f.least(f.sub(self.columns, first), together)
            start, down, across = self._fetched(1, self._moved(1, offset, 0, first), depth, count)
            with f.loop(0, count, step) as column:
                source = f.at(start, self.stored, f.mul(column, across))
                panel = f.at(
                    abi.SCRATCH, self.element, f.mul(f.add(first, column), self.given["slab"])
                )
                width = f.least(f.sub(count, column), step)
                f.call(
                    VOID, self.variant.copies[1], panel, step, source, down, across, depth, width
                )
        return abi.SCRATCH, self.given["slab"]

    def _band(
        self, offset: Register, top: Register, height: Register, depth: Register
    ) -> tuple[Strips, Register, Register, Register]:
        """With the address and the strides of its source, from which the next is prefetched."""
        f, own = self.f, self._scratch("band_start")
        table = self._scratch("staging_start")
        if self.variant.indexed == "left":
            f.call(VOID, "offsets", own, self.given["row_axes"], top, TABLE_ROWS)
            strips = Strips(self.slots[0], own, table)
            return strips, self.slots[0], literal(0), literal(1)
        source, down, across = self._fetched(0, offset, height, depth)
        copies = f.compare("ne", across, 1) if self.stored == self.element else literal(1, I1)
        stride = f.add(self.given["slab"], ROW_PADDING)
        with f.when(copies):
            f.call(VOID, self.variant.copies[0], own, stride, source, down, across, height, depth)
        strips = Strips(f.select(copies, own, source), f.select(copies, stride, down), table)
        return strips, source, down, across
