"""Writes a function of the loop IR. An expression is placed where it is first needed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from opwright.compiler.loops import hoisting, ir
from opwright.compiler.loops.addressing import Address, split
from opwright.compiler.loops.ir import (
    SCALAR,
    TRUE,
    Access,
    Argument,
    Axis,
    AxisKind,
    Carry,
    For,
    Function,
    If,
    Instruction,
    Memory,
    Operand,
    Value,
)
from opwright.ir import dtypes, ops
from opwright.ir.dtypes import DType
from opwright.ir.ops import Op


@dataclass(eq=False)
class Variable:
    """What a loop carries. It is read and assigned like a variable, and becomes a `Carry`."""

    value: Value


class Builder:
    def __init__(self) -> None:
        self._memories: list[Memory] = []
        self._arguments: list[Argument] = []
        self._body: list[Instruction] = []
        self._placed: dict[Value, None] = {}
        """The values in scope, oldest first."""
        self._addresses: dict[Value, Address] = {}

    def function(self, name: str, threads: tuple[int, int] = (1, 1)) -> Function:
        return Function(name, tuple(self._memories), tuple(self._arguments), self._body, threads)

    # What the caller passes

    def memory(
        self, name: str, dtype: DType, alignment: int = 1, allocation: int | None = None
    ) -> Memory:
        allocation = len(self._memories) if allocation is None else allocation
        self._memories.append(Memory(name, dtype, False, alignment, allocation))
        return self._memories[-1]

    def argument(self, name: str, dtype: DType = dtypes.int64, divisor: int = 1) -> Value:
        self._arguments.append(Argument(name, dtype, divisor))
        return Value(ir.ARGUMENT, (), SCALAR, dtype, self._arguments[-1])

    # Instructions

    def place(self, value: Value) -> Value:
        """Computes it here, with whatever it needs that is not in scope yet."""
        placed = self._placed
        if value not in placed and value.op is not ops.CONST:
            for source in value.inputs:
                if source not in placed:
                    self.place(source)
            placed[value] = None
            self._body.append(value)
        return value

    def has_placed(self, value: Value) -> bool:
        return value in self._placed

    def local(self, name: str, dtype: DType, size: Value) -> Memory:
        memory = Memory(name, dtype, is_local=True)
        self.place(Value(ir.ALLOCATE, (size,), SCALAR, dtype, memory))
        return memory

    def load(self, memory: Memory, index: Value, mask: Value = TRUE) -> Value:
        offset, displacement, *strides = split(index, self._addresses)
        axes, access = ir.joined((index, mask)), Access(memory, displacement)
        return self.place(Value(ir.LOAD, (offset, *strides, mask), axes, memory.dtype, access))

    def store(
        self,
        memory: Memory,
        index: Value,
        value: Value,
        mask: Value = TRUE,
        combine: Op | None = None,
        streams: bool = False,
    ) -> None:
        offset, displacement, *strides = split(index, self._addresses)
        axes, access = (
            ir.joined((index, mask, value)),
            Access(memory, displacement, combine, streams),
        )
        self.place(Value(ir.STORE, (offset, *strides, mask, value), axes, memory.dtype, access))

    def prefetch(self, memory: Memory, index: Value) -> None:
        """Of the tile's first element."""
        offset, displacement, *_ = split(index, self._addresses)
        self.place(
            Value(ir.PREFETCH, (offset,), SCALAR, memory.dtype, Access(memory, displacement))
        )

    def barrier(self) -> None:
        self.place(Value(ir.BARRIER, (), SCALAR, dtypes.boolean))

    def hoist_loads(self) -> None:
        """Out of the loop that has just ended."""
        hoisting.hoist_loads(self._body)

    # Blocks

    @contextmanager
    def loop(
        self,
        name: str,
        start: Operand,
        end: Value,
        step: int = 1,
        carries: Sequence[Variable] = (),
        kind: AxisKind = AxisKind.SERIAL,
        stages: int = 0,
    ) -> Iterator[Value]:
        """Gives the position. `carries` are the variables that its body assigns."""
        position = Value(ir.POSITION, (), SCALAR, end.dtype, Axis(name, kind, self.place(end)))
        with self._inside(For(position, self.place(end.like(start)), step, stages), carries):
            self._placed[position] = None
            yield position

    @contextmanager
    def when(self, condition: Value, carries: Sequence[Variable] = ()) -> Iterator[None]:
        with self._inside(If(self.place(condition)), carries):
            yield

    @contextmanager
    def _inside(self, block: For | If, variables: Sequence[Variable]) -> Iterator[None]:
        initial = [self.place(x.value) for x in variables]
        outer, known = self._body, len(self._placed)
        outer.append(block)
        self._body, inside = block.body, self._rebound(variables, initial)
        yield
        following = [
            self.place(x.value.over(y.axes)) for x, y in zip(variables, inside, strict=True)
        ]
        while len(self._placed) > known:
            self._placed.popitem()
        self._body = outer
        block.carries = list(
            map(Carry, inside, initial, following, self._rebound(variables, inside))
        )

    def _rebound(self, variables: Sequence[Variable], models: Sequence[Value]) -> list[Value]:
        for variable, model in zip(variables, models, strict=True):
            variable.value = Value(ir.CARRIED, (), model.axes, model.dtype)
            self._placed[variable.value] = None
        return [variable.value for variable in variables]
