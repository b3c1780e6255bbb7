"""The loop IR: what every target prints.

A function is a nest of loops over typed axes. Its values are scalars, or tiles that span up to two
vector axes, and an elementwise op broadcasts its operands over the axes that any of them has.

    for column: serial in %0..%1 step 8 carrying %total = 0.0
      %x: f32[lanes] = load x[%column + lanes * 1]
      %sum: f32[lanes] = add %total %x
      yield %sum

Operators on a `Value` only build expressions. `builder.py` gives those their place in a loop.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple, TypeAlias, TypeVar

from opwright.compiler.loops.order import in_order_of_need
from opwright.ir import build, dtypes, ops
from opwright.ir.dtypes import DType, Scalar
from opwright.ir.ops import Op

# Beside these, a value may be a constant, an elementwise core op, or a kernel's LDEXP or LIBRARY.
ARGUMENT = Op("argument")  # an `Argument`
POSITION = Op("position")  # along the `Axis`: a loop's counter, or 0, 1, 2, ... in a tile
CARRIED = Op("carried")  # a `Carry` inside its block or after it, or an operand of a `Monoid`
QUOTIENT = Op("quotient", elementwise=True)  # of a position by a length, so it needs no guard
MODULO = Op("modulo", elementwise=True)
SPLAT = Op("splat")  # the same value over more axes
TRANSPOSE = Op("transpose")
LAST = Op("last")  # at the last position along the axis
# These two take a tuple of tiles, and have (axis, monoid). RESULT picks from the tuple they give.
REDUCE = Op("reduce")
SCAN = Op("scan")
RESULT = Op("result")
DOT = Op("dot")  # (a, b, accumulator), with the precision "ieee" or "tf32"

# These have an `Access`. An element lies at the offset, plus each stride times its position.
LOAD = Op("load")  # (offset, row stride, column stride, mask); zero where the mask is false
STORE = Op("store")  # the same, and the value. Of several for one element, any one stays
PREFETCH = Op("prefetch")  # (offset)
ALLOCATE = Op("allocate")  # (size) of a local `Memory`
BARRIER = Op("barrier")  # the threads that share the tiles finish their accesses before any go on
EFFECTS = frozenset({STORE, PREFETCH, ALLOCATE, BARRIER})


class AxisKind(Enum):
    GRID = "grid"
    """Its iterations are independent, and the target spreads them over its processors."""
    SERIAL = "serial"
    REDUCE = "reduce"
    """Serial, but only its carries leave it, so it may be split or pipelined."""
    VECTOR = "vector"
    """An axis of tiles: the lanes of a vector, or the threads of a group."""
    UNROLLED = "unrolled"


@dataclass(frozen=True, eq=False)
class Axis:
    name: str
    kind: AxisKind
    extent: Value
    """Any scalar. That of a vector or an unrolled axis is a constant."""

    def down(self) -> Value:
        """The positions along a vector axis, as a tile's rows."""
        return Value(POSITION, (), (self, None), self.extent.dtype, self)

    def across(self) -> Value:
        return Value(POSITION, (), (None, self), self.extent.dtype, self)


Axes: TypeAlias = tuple[Axis | None, Axis | None]
SCALAR: Axes = (None, None)


def vector_axis(name: str, length: int, dtype: DType = dtypes.int64) -> Axis:
    return Axis(name, AxisKind.VECTOR, const(length, dtype))


def length_of(axis: Axis | None) -> int:
    return int(axis.extent.attr) if axis else 1


def without(axes: Axes, axis: Axis) -> Axes:
    return (None, axes[1]) if axes[0] is axis else (axes[0], None)


class Memory(NamedTuple):
    """An array that the caller passes or, if it `is_local`, scratch memory of one task."""

    name: str
    dtype: DType
    is_local: bool = False
    alignment: int = 1
    """In bytes."""
    allocation: int = 0
    """Arrays with the same number lie in one allocation, for targets that have no addresses."""


class Argument(NamedTuple):
    name: str
    dtype: DType
    divisor: int = 1
    """What its value is known to be a multiple of."""


class Access(NamedTuple):
    memory: Memory
    displacement: int = 0
    """A constant part of the offset."""
    combine: Op | None = None
    """How a store meets the old value. Threads do that atomically; lanes must not collide."""
    streams: bool = False
    """A store that bypasses the caches, to an aligned place."""


class Value:
    """An instruction, and what it gives. Values compare by identity."""

    __slots__ = ("attr", "axes", "dtype", "inputs", "op")

    def __init__(
        self, op: Op, inputs: tuple[Value, ...], axes: Axes, dtype: DType, attr: Any = None
    ) -> None:
        self.op, self.inputs, self.axes, self.dtype, self.attr = op, inputs, axes, dtype, attr

    @property
    def shape(self) -> tuple[int, int]:
        return length_of(self.axes[0]), length_of(self.axes[1])

    @property
    def is_float(self) -> bool:
        return dtypes.kind(self.dtype) == "f"

    def is_const(self, value: Scalar) -> bool:
        return self.op is ops.CONST and self.attr == value

    def like(self, other: Operand) -> Value:
        return other if isinstance(other, Value) else const(other, self.dtype)

    def over(self, axes: Axes) -> Value:
        if axes == self.axes:
            return self
        if self.op is ops.CONST:
            return const(self.attr, self.dtype, axes)
        return Value(SPLAT, (self,), axes, self.dtype)

    def astype(self, dtype: DType) -> Value:
        return self if dtype == self.dtype else Value(ops.CAST, (self,), self.axes, dtype)

    def transposed(self) -> Value:
        return Value(TRANSPOSE, (self,), (self.axes[1], self.axes[0]), self.dtype)

    def last(self, axis: Axis) -> Value:
        return Value(LAST, (self,), without(self.axes, axis), self.dtype, axis)

    def __add__(self, other: Operand) -> Value:
        return _folded(ops.ADD, self, other)

    def __sub__(self, other: Operand) -> Value:
        return _folded(ops.SUB, self, other)

    def __mul__(self, other: Operand) -> Value:
        return _folded(ops.MUL, self, other)

    def __truediv__(self, other: Operand) -> Value:
        return apply(ops.DIV, self, other)

    def __floordiv__(self, other: Operand) -> Value:
        return _folded(QUOTIENT, self, other)

    def __mod__(self, other: Operand) -> Value:
        return _folded(MODULO, self, other)

    def __and__(self, other: Operand) -> Value:
        return _folded(ops.AND, self, other)

    def __or__(self, other: Operand) -> Value:
        return _folded(ops.OR, self, other)

    def __lt__(self, other: Operand) -> Value:
        return apply(ops.LT, self, other)

    def __le__(self, other: Operand) -> Value:
        return apply(ops.LE, self, other)

    def equals(self, other: Operand) -> Value:
        return apply(ops.EQ, self, other)

    def differs(self, other: Operand) -> Value:
        return apply(ops.NE, self, other)

    def at_most(self, other: Operand) -> Value:
        return _folded(ops.MIN, self, other)


Operand: TypeAlias = Value | Scalar


def const(value: Scalar, dtype: DType = dtypes.int64, axes: Axes = SCALAR) -> Value:
    return Value(ops.CONST, (), axes, dtype, value)


TRUE = const(True, dtypes.boolean)


def joined(values: Sequence[Value]) -> Axes:
    rows = columns = None
    for value in values:
        rows, columns = rows or value.axes[0], columns or value.axes[1]
    return rows, columns


def apply(op: Op, first: Value, *others: Operand) -> Value:
    inputs = (first, *map(first.like, others))
    return Value(
        op, inputs, joined(inputs), dtypes.boolean if op in ops.COMPARISONS else first.dtype
    )


def where(condition: Value, if_true: Value, if_false: Operand) -> Value:
    if condition is TRUE:
        return if_true
    inputs = (condition, if_true, if_true.like(if_false))
    return Value(ops.WHERE, inputs, joined(inputs), if_true.dtype)


def dot(a: Value, b: Value, accumulator: Value, precision: str = "ieee") -> Value:
    return Value(DOT, (a, b, accumulator), accumulator.axes, accumulator.dtype, precision)


_ON_NUMBERS: dict[Op, Callable[[Any, Any], Any]] = {
    ops.ADD: operator.add,
    ops.SUB: operator.sub,
    ops.MUL: operator.mul,
    ops.AND: operator.and_,
    ops.OR: operator.or_,
    ops.MIN: min,
    QUOTIENT: operator.floordiv,
    MODULO: operator.mod,
}
_NEUTRAL = {ops.ADD: 0, ops.SUB: 0, ops.OR: 0, ops.MUL: 1, QUOTIENT: 1}


def _folded(op: Op, a: Value, other: Operand) -> Value:
    """Index arithmetic leaves out what is known, so that a stride of 1 stays a constant."""
    b = a.like(other)
    if op.commutative and a.op is ops.CONST:
        a, b = b, a
    if b.op is not ops.CONST or b.axes != SCALAR or a.is_float:
        return apply(op, a, b)
    if b.attr == _NEUTRAL.get(op) or (op is ops.AND and b.attr is True):
        return a
    if a.op is ops.CONST:
        return const(_ON_NUMBERS[op](a.attr, b.attr), a.dtype, a.axes)
    return b if op is ops.MUL and b.attr == 0 else apply(op, a, b)


_Printed = TypeVar("_Printed")


@dataclass(frozen=True, eq=False)
class Monoid:
    """An associative way to combine two tuples. One that reduces must commute too."""

    operands: tuple[Value, ...]
    """The left tuple, then the right one."""
    results: tuple[Value, ...]
    identities: tuple[Value, ...]

    @staticmethod
    def of(combine: Callable[..., Sequence[Value]], *identities: Value) -> Monoid:
        operands = tuple(Value(CARRIED, (), SCALAR, x.dtype) for x in identities * 2)
        return Monoid(operands, tuple(combine(*operands)), identities)

    @property
    def op(self) -> Op | None:
        """If it is a single op, for which a target may have something faster."""
        first, *others = self.results
        return first.op if not others and first.inputs == self.operands else None

    def applied(
        self, given: Sequence[_Printed], run: Callable[[Value, list[_Printed]], _Printed]
    ) -> list[_Printed]:
        """Its results for the `given` operands. `run` does each instruction and constant."""
        known = dict(zip(self.operands, given, strict=True))
        for value in in_order_of_need(self.results, known):
            known[value] = run(value, [known[x] for x in value.inputs])
        return [known[x] for x in self.results]


@functools.cache
def monoid_of(op: Op, dtype: DType) -> Monoid:
    return Monoid.of(lambda a, b: [apply(op, a, b)], const(build.identity(op, dtype), dtype))


def _combined(op: Op, axis: Axis, monoid: Monoid, tiles: Sequence[Value]) -> list[Value]:
    axes = joined(tiles)
    result = axes if op is SCAN else without(axes, axis)
    whole = Value(op, tuple(x.over(axes) for x in tiles), result, tiles[0].dtype, (axis, monoid))
    return [Value(RESULT, (whole,), result, x.dtype, n) for n, x in enumerate(tiles)]


def reduce(axis: Axis, monoid: Monoid, *tiles: Value) -> list[Value]:
    return _combined(REDUCE, axis, monoid, tiles)


def scan(axis: Axis, monoid: Monoid, *tiles: Value) -> list[Value]:
    """Each position combines all up to it, itself included."""
    return _combined(SCAN, axis, monoid, tiles)


class Carry(NamedTuple):
    """A value that stays in registers from one iteration to the next."""

    inside: Value
    initial: Value
    following: Value
    final: Value


@dataclass(eq=False, kw_only=True)
class Block:
    body: list[Instruction] = field(default_factory=list)
    carries: list[Carry] = field(default_factory=list)


@dataclass(eq=False)
class For(Block):
    """`position` goes from `start` to the extent of its axis."""

    position: Value
    start: Value
    step: int
    stages: int = 0
    """The iterations whose loads should be under way at once, if the target can arrange that."""

    @property
    def axis(self) -> Axis:
        axis: Axis = self.position.attr
        return axis


@dataclass(eq=False)
class If(Block):
    condition: Value


Instruction: TypeAlias = Value | For | If


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    memories: tuple[Memory, ...]
    arguments: tuple[Argument, ...]
    body: list[Instruction]
    threads: tuple[int, int] = (1, 1)
    """How many share the rows of each tile, and how many its columns."""


def all_values(body: Sequence[Instruction]) -> Iterator[Value]:
    for instruction in body:
        if isinstance(instruction, Value):
            yield instruction
        else:
            yield from all_values(instruction.body)
