"""The calling convention that kernels, `driver.ll` and `program.py` share.

A kernel is a function `tile` that does a range of rows and columns. Its `args` are 64-bit words:
for each slot the number of a base address and an offset from it in bytes, then the parameters.
Only `bases` changes from one call to the next, so everything else is built once.
"""

from collections.abc import Sequence
from typing import TypeVar

from opwright.compiler.loops import ir
from opwright.targets.llvm.assembler import I64, PTR, Function, Register, Type, element_of

_Named = TypeVar("_Named", ir.Memory, ir.Argument)

ENTRY = "tile"

ARGS = Register(PTR, "%args")
BASES = Register(PTR, "%bases")
SCRATCH = Register(PTR, "%scratch")
CHUNK = Register(I64, "%chunk")
FIRST_ROW, END_ROW = Register(I64, "%first_row"), Register(I64, "%end_row")
FIRST_COLUMN, END_COLUMN = Register(I64, "%first_column"), Register(I64, "%end_column")
# For an epilogue: the matmul's result at the first row and column, and its row stride.
PRODUCT, PRODUCT_STRIDE = Register(PTR, "%product"), Register(I64, "%product_stride")
PARAMETERS = (
    *(ARGS, BASES, SCRATCH, CHUNK),
    *(FIRST_ROW, END_ROW, FIRST_COLUMN, END_COLUMN, PRODUCT, PRODUCT_STRIDE),
)

# Bases: the status words, zero for absolute addresses, the arena, then the caller's arrays.
STATUS_BASE, ABSOLUTE_BASE, ARENA_BASE, FIRST_ARGUMENT_BASE = 0, 1, 2, 3
FAILED_ROUTINE = -1
"""In the status words, in place of a check's number."""

_GIVEN = {x.name.removeprefix("%"): x for x in PARAMETERS[3:]}
"""The memories and arguments of the loop IR that come from the caller, and not from `args`."""


def argument(f: Function, position: int, kind: Type = I64) -> Register:
    return f.load(kind, f.at(ARGS, "i64", position))


def slot_address(f: Function, slot: int) -> Register:
    base = f.load(PTR, f.at(BASES, "ptr", argument(f, 2 * slot)))
    return f.at(base, "i8", argument(f, 2 * slot + 1))


def in_args(items: Sequence[_Named]) -> list[_Named]:
    return [x for x in items if x.name not in _GIVEN and x.name != "status"]


class Frame:
    """Where a function of the loop IR finds its memories and its arguments."""

    def __init__(self, f: Function, function: ir.Function) -> None:
        self._f, self._free = f, SCRATCH
        slots = in_args(function.memories)
        self._memories = _GIVEN | {x.name: slot_address(f, n) for n, x in enumerate(slots)}
        self._words = {x: n for n, x in enumerate(in_args(function.arguments), 2 * len(slots))}

    def argument(self, given: ir.Argument) -> Register:
        if given.name in _GIVEN:
            return _GIVEN[given.name]
        return argument(self._f, self._words[given], Type(element_of(given.dtype)))

    def memory(self, memory: ir.Memory) -> Register:
        if memory.name == "status":
            return self._f.load(PTR, self._f.at(BASES, "ptr", STATUS_BASE))
        return self._memories[memory.name]

    def allocate(self, memory: ir.Memory, size: Register) -> None:
        self._memories[memory.name] = self._free
        self._free = self._f.at(self._free, f"i{8 * memory.dtype.itemsize}", size)
