"""The calling convention that kernels, `driver.ll` and `program.py` share.

A kernel is a function `tile` that does a range of rows and columns. Its `args` are 64-bit words:
for each slot the number of a base address and an offset from it in bytes, then the parameters.
Only `bases` changes from one call to the next, so everything else is built once.
"""

from opwright.targets.llvm.assembler import I64, PTR, Function, Type, Value

ENTRY = "tile"

ARGS = Value(PTR, "%args")
BASES = Value(PTR, "%bases")
SCRATCH = Value(PTR, "%scratch")
CHUNK = Value(I64, "%chunk")
FIRST_ROW, END_ROW = Value(I64, "%first_row"), Value(I64, "%end_row")
FIRST_COLUMN, END_COLUMN = Value(I64, "%first_column"), Value(I64, "%end_column")
# For an epilogue: the matmul's result at the first row and column, and its row stride.
PRODUCT, PRODUCT_STRIDE = Value(PTR, "%product"), Value(I64, "%product_stride")
PARAMETERS = (
    *(ARGS, BASES, SCRATCH, CHUNK),
    *(FIRST_ROW, END_ROW, FIRST_COLUMN, END_COLUMN, PRODUCT, PRODUCT_STRIDE),
)

# Bases: the status words, zero for absolute addresses, the arena, then the caller's arrays.
STATUS_BASE, ABSOLUTE_BASE, ARENA_BASE, FIRST_ARGUMENT_BASE = 0, 1, 2, 3

# The driver stops after a kernel that sets either of the first two status words. Index check n
# leaves the value that it refused in word FAILED_CHECK + n.
SAW_NAN, FAILED_CHECK = 0, 1
FAILED_ROUTINE = -1
"""In place of a check's number."""


def argument(f: Function, position: int, kind: Type = I64) -> Value:
    return f.load(kind, f.at(ARGS, "i64", position))


def slot_address(f: Function, slot: int) -> Value:
    base = f.load(PTR, f.at(BASES, "ptr", argument(f, 2 * slot)))
    return f.at(base, "i8", argument(f, 2 * slot + 1))
