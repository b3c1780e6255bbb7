"""Statements: loops that each compute one materialised value, element by element, from buffers."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from numpy.typing import NDArray

from opwright.compiler.graph.reductions import Reduction
from opwright.compiler.schedule.indexing import Index
from opwright.ir.dtypes import DType
from opwright.ir.node import Node
from opwright.ir.ops import Op
from opwright.ir.strides import Layout, check_size

# The leaves of a statement's scalar expression.
READ = Op("read")  # (buffer, index); inputs: an offset computed from data, and a mask
POSITION = Op("position")  # an `Index`, as a number


@dataclass(eq=False)
class Buffer:
    size: int
    dtype: DType
    constant: NDArray[Any] | None = None

    def __post_init__(self) -> None:
        check_size(self.bytes)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize


class View(NamedTuple):
    buffer: Buffer
    layout: Layout


class Read(NamedTuple):
    buffer: Buffer
    at: Index | None
    """None where it depends on data, or on a matmul's inner loop."""


class Product(NamedTuple):
    """`left @ right`, with `batch` products of a `rows` x `depth` by a `depth` x `columns`."""

    left: View
    right: View
    batch: tuple[int, ...]
    rows: int
    depth: int
    columns: int
    prologues: tuple["Statement | None", "Statement | None"] = (None, None)
    """For an operand whose buffer does not exist: what would fill that."""
    bounds: View | None = None
    """Of a grouped matmul. Its groups split the depth if there is a batch, or else the rows."""
    skips_padding: bool = False
    """That of the prologue that has the windows: see `PROLOGUE`."""
    longest_sum: int | None = None
    """See `Precision`."""
    is_paired: bool = False
    """See `PAIRED_MATMUL`. The depth counts words."""

    @property
    def operands(self) -> tuple[View, View]:
        return self.left, self.right

    @property
    def groups(self) -> int:
        return self.bounds.buffer.size - 1 if self.bounds else 0

    @property
    def is_plain(self) -> bool:
        """Whether a library could do it."""
        strides = (*self.left.layout.strides, *self.right.layout.strides)
        return not (self.bounds or any(self.prologues)) and all(x > -1 for x in strides)

    def prologue_width(self, side: int) -> int:
        sizes = (self.rows, self.depth, self.columns)
        return sizes[side + (not self.is_transposed(side))]

    def is_transposed(self, side: int) -> bool:
        """Whether a prologue's rows are the operand's columns."""
        return self.operands[side].layout.strides[-1] != 1


class Call(NamedTuple):
    """Work that is no kernel: a loop, or a routine of the target's library."""

    node: Node
    operands: list[View]
    targets: list[Buffer]
    """What a loop carries is an operand and a target at once, unless the loop is one kernel."""
    places: tuple[int, ...] = ()
    """For one kernel, the positions of `operands` among its inputs, and then among its results.
    It needs no array for a constant that it carries, nor for a result that nothing reads."""


class Kind(Enum):
    MAP = auto()
    ROW_REDUCTION = auto()
    COLUMN_REDUCTION = auto()
    CUMSUM = auto()
    MATMUL = auto()
    SCATTER = auto()
    CALL = auto()


@dataclass(eq=False)
class Statement:
    """`for i in range(size): target[index] = value`, or its kind's form of that."""

    kind: Kind
    size: int
    target: Buffer
    index: Index
    value: Node
    reads: list[Read]
    cuts: set[int]
    """Where the loop must be cut into axes: see `Index.cuts`."""
    covered: list[Node] = field(default_factory=list)
    """The graph's nodes that this statement computes."""
    reduction: Reduction | None = None
    product: Product | None = None
    data_offset: Node | None = None
    """What a scatter adds to `index`."""
    combine: Op | None = None
    """How a scatter's value meets the one that is there."""
    colliding: int = 0
    """Only within runs of so many steps can a scatter's values meet."""
    call: Call | None = None

    @property
    def targets(self) -> list[Buffer]:
        return self.call.targets if self.call else [self.target]

    @property
    def result_size(self) -> int:
        return (
            self.size // self.reduction.width
            if self.reduction and self.kind is not Kind.CUMSUM
            else self.size
        )
