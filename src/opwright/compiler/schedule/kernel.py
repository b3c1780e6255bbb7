"""Kernel IR: what one launch computes, with nothing said yet of its loops.

A kernel is a loop over rows, and inside it over columns, whose last axis is vectorised. Its body
is a graph of scalar nodes: the elementwise core ops, `CUMSUM` along the row, and the ops below.
Whether a value lives per element, per row or per column follows from the axes it depends on.

Sizes that grow with the batch, outer strides and users' constants are `PARAM`s, and addresses are
numbered slots. They belong to a `Launch`, so one compiled kernel serves many.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from opwright.compiler.schedule.statements import Buffer, Product, View
from opwright.errors import Origin
from opwright.ir import ops
from opwright.ir.copies import Shared
from opwright.ir.dtypes import DType, Scalar
from opwright.ir.graph import describe, ordered
from opwright.ir.node import Node
from opwright.ir.ops import Op
from opwright.ir.rewrite import Rules, rewrite

PARAM = Op("param", cost=0)  # its number
ROW = Op("row", cost=0)  # the position on that row axis
COLUMN = Op("column", cost=0)  # the position on that column axis, other than the last
LANE = Op("lane")  # the position on the last column axis
CHUNK = Op("chunk", cost=0)  # which chunk of rows this is
PRODUCT = Op("product")  # the matmul's result for this row and column

# Memory ops name a slot. Their first inputs are an offset, and a stride along the last axis.
LOAD = Op("load")  # (offset, stride, mask); gives zero where the mask is false
REDUCE_ROW = Op("reduce_row")  # (value), with the combining op as attr; one result for each row
LDEXP = Op("ldexp", cost=2)  # (value, integer): value * 2**integer
# (condition, value, *arguments): `value`, but the C library's function `attr` where `condition`.
LIBRARY = Op("library", cost=100)

# Effects. The value is always the last input.
STORE = Op("store")  # (offset, stride, value)
ADD_TO = Op("add_to")  # (offset, stride, value); rows take their turns in order
MAX_TO = Op("max_to")  # likewise
UPDATES = {ADD_TO: ops.ADD, MAX_TO: ops.MAX}
# (offset, stride, value) with (slot, combining op); one result for each chunk and column.
REDUCE_COLUMN = Op("reduce_column")
FAULT = Op("fault")  # (condition, number, value): index check `number` failed on `value`
OPERAND = Op("operand")  # (value): of a matmul, at this row and column
WATCH = Op("watch")  # (value): if it is NaN, the kernel must run again with guarded products


def offset_and_component(access: Node) -> tuple[Node, int]:
    """Of a load or a store. Interleaved arrays differ only in the second."""
    offset = access.inputs[0]
    if offset.op is ops.ADD and offset.inputs[1].op is ops.CONST:
        return offset.inputs[0], offset.inputs[1].attr
    return offset, 0


@dataclass(frozen=True, eq=False)
class Kernel(Shared):
    row_lengths: tuple[Node, ...]
    column_lengths: tuple[Node, ...]
    effects: tuple[Node, ...]
    slots: int
    overwrites: bool = False
    """It writes memory that it reads, so it must load first and can never run twice."""

    def with_effects(self, effects: list[Node]) -> "Kernel":
        return replace(self, effects=tuple(effects))

    def rewritten(self, rules: Rules) -> "Kernel":
        is_changed = rules.may_match(self.nodes)
        return self.with_effects(rewrite(self.effects, rules)) if is_changed else self

    def __str__(self) -> str:
        return self.text

    @cached_property
    def nodes(self) -> list[Node]:
        return ordered([*self.row_lengths, *self.column_lengths, *self.effects])

    @cached_property
    def text(self) -> str:
        """The whole content, and so the key under which compiled code is shared."""
        names = {node: f"%{n}" for n, node in enumerate(self.nodes)}
        rows, columns = (
            " ".join(names[node] for node in lengths)
            for lengths in (self.row_lengths, self.column_lengths)
        )
        head = f"kernel rows({rows}) columns({columns}) slots({self.slots})"
        head += " overwrites" * self.overwrites
        return "\n  ".join([head, *describe(names)])


class Pointer(NamedTuple):
    buffer: Buffer
    offset: int


def start_of(view: View) -> Pointer:
    return Pointer(view.buffer, view.layout.offset)


@dataclass(kw_only=True)
class Action(ABC):
    """One step of a plan, and what `explain` says of it."""

    bytes: int = 0
    flops: int = 0
    origins: list[Origin] = field(default_factory=list)
    obstacles: dict[int, str] = field(default_factory=dict)
    """For earlier actions that this one reads, by position: why the two are separate."""

    @property
    @abstractmethod
    def buffers(self) -> list[Buffer]: ...


@dataclass
class Launch(Action):
    """A kernel with its arguments. With a `product`, the kernel is that matmul's epilogue."""

    kernel: Kernel
    pointers: list[Pointer]
    params: list[tuple[Scalar, DType]]
    rows: int
    width: int
    group_rows: int
    """As in `Reduction`; zero if the kernel reduces no columns."""
    splits_columns: bool
    """Whether different threads may take different columns of a row."""
    rows_in_order: int
    """Of a scatter: runs of so many rows may update one element. Zero for any other kernel."""
    product: Product | None
    stores_product_only: bool = False
    """Whether the epilogue is a plain store to the first slot, which the matmul can do itself."""
    stores_rounded_product: bool = False
    """The same, but for rounding it to the dtype of its operands."""
    prologues: tuple[Kernel | None, ...] = (None, None)
    """Those of the product. They share the epilogue's slots and parameters."""

    @property
    def buffers(self) -> list[Buffer]:
        return [pointer.buffer for pointer in self.named_pointers().values()]

    def column_lengths(self, kernel: Kernel) -> list[int]:
        """Those of its kernel or of a prologue, be they a part of the code or arguments."""
        return [
            int(self.params[x.attr][0].real) if x.op is PARAM else x.attr
            for x in kernel.column_lengths
        ]

    def named_pointers(self, *, with_operands: bool = True) -> dict[str, Pointer]:
        pointers = {f"s{slot}": pointer for slot, pointer in enumerate(self.pointers)}
        if self.product and with_operands:
            left, right, bounds = *self.product.operands, self.product.bounds
            given = zip(
                ("left", "right", "bounds"),
                (left, right, bounds),
                (*self.prologues, None),
                strict=True,
            )
            pointers |= {name: start_of(x) for name, x, computed in given if x and not computed}
        return pointers
