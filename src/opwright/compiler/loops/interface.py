"""What a kernel's function takes, and which rows and columns one of its tasks does."""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from opwright.compiler.loops import ir
from opwright.compiler.loops.addressing import digits
from opwright.compiler.loops.builder import Builder, Variable
from opwright.compiler.loops.ir import TRUE, AxisKind, Memory, Value
from opwright.compiler.loops.schedule import ALIGNMENT, Binding, Schedule
from opwright.compiler.loops.status import FAILED_CHECK
from opwright.compiler.schedule import kernel as k
from opwright.compiler.schedule.kernel import Launch, Pointer
from opwright.ir import dtypes, ops
from opwright.ir.dtypes import Scalar


class Task(NamedTuple):
    chunk: Value
    first_row: Value
    end_row: Value
    first_column: Value
    end_column: Value


class Array(NamedTuple):
    memory: Memory
    start: Value
    is_writable: Value


class Interface:
    """Declares the status words, an array for each pointer, and the kernel's parameters."""

    def __init__(self, b: Builder, pointers: Mapping[str, Pointer], binding: Binding) -> None:
        self._b, self.binding = b, binding
        self.values: dict[str, Scalar] = {}
        """Of the arguments, for this launch. A driver gives those of a task."""
        self.programs = 1
        self._product: tuple[Memory, Value] | None = None
        self.status = b.memory("status", dtypes.int64, ALIGNMENT, -1)
        self.arrays: dict[str, Array] = {}
        for name, (buffer, _) in pointers.items():
            alignment = ALIGNMENT if name in binding.aligned else 1
            memory = b.memory(name, buffer.dtype, alignment, binding.allocations.get(name))
            self.arrays[name] = Array(memory, self.number(0), TRUE)
        self.params: list[Value] = []
        self._prefix = ""
        self._share: tuple[Value, Variable] | None = None
        """In a shared launch: the program's number, and where the next member's programs start."""

    def member(self, prefix: str, program: Value, start: Variable) -> "Interface":
        """For one kernel of a shared launch, inside the grid."""
        member = copy.copy(self)
        own = (x for x in self.arrays if x.startswith(prefix))
        member.arrays = {x.removeprefix(prefix): self.arrays[x] for x in own}
        member._prefix, member._share = prefix, (program, start)
        return member

    def take_params(self, launch: Launch, *, on_grid: bool) -> None:
        strides = _strides(launch) if on_grid else set()
        self.params = [
            self._argument(f"p{n}", value, dtype, _divisor(value) if n in strides else 1)
            for n, (value, dtype) in enumerate(launch.params)
        ]

    def number(self, value: int) -> Value:
        return ir.const(value, self.binding.offsets)

    def count(self, name: str, value: int) -> Value:
        """Knowing its divisors would gain nothing, and a new batch size would compile again."""
        return self._argument(name, value, self.binding.offsets, 1)

    def length(self, name: str, value: int) -> Value:
        return self._argument(name, value, self.binding.offsets, _divisor(value))

    def _argument(self, name: str, value: Scalar, dtype: dtypes.DType, divisor: int) -> Value:
        self.values[self._prefix + name] = value
        return self._b.argument(self._prefix + name, dtype, divisor)

    def task_from_driver(self) -> Task:
        return Task(*map(self._b.argument, Task._fields))

    def product(self, dtype: dtypes.DType) -> tuple[Memory, Value]:
        """A matmul's result at the task's first row and column, and its row stride."""
        if self._product is None:
            self._product = self._b.memory("product", dtype), self._b.argument("product_stride")
        return self._product

    @contextmanager
    def grid(self, programs: int) -> Iterator[Value]:
        """Gives the number of a program, among those of one iteration."""
        self.programs = programs
        b, total = self._b, self.count("programs", programs)
        if self._share:
            program, start = self._share
            first, start.value = start.value, b.place(start.value + total)
            with b.when((first <= program) & (program < start.value)):
                yield program - first
            return
        with b.loop("program", 0, total, kind=AxisKind.GRID) as program:
            if self.binding.state:
                is_healthy = b.load(self.status, self.number(FAILED_CHECK)).equals(0)
                for name in self.binding.state:
                    self.arrays[name] = self.arrays[name]._replace(is_writable=is_healthy)
            yield self._in_iteration(program) if self.binding.is_spread else program

    @contextmanager
    def tasks_on_grid(self, launch: Launch, schedule: Schedule, chunk_rows: int) -> Iterator[Task]:
        """A program takes one chunk of rows, and one tile of columns unless it sweeps them all."""
        group_rows, lengths = launch.group_rows or launch.rows, launch.kernel.column_lengths
        chunks = math.ceil(group_rows / chunk_rows)
        blocks = 1 if schedule.sweeps else math.ceil(launch.width / schedule.columns)
        is_fixed = all(x.op is ops.CONST for x in lengths)
        with self.grid(launch.rows // group_rows * chunks * blocks) as chunk:
            width = self.number(launch.width) if is_fixed else self.length("width", launch.width)
            first_column, end_row = self.number(0), self.count("group_rows", group_rows)
            if not schedule.sweeps and (blocks > 1 or not is_fixed):
                chunk, block = digits(chunk, [chunk, self.count("blocks", blocks)])
                first_column = block * schedule.columns
            first_row = chunk * chunk_rows
            if launch.group_rows:
                group, within = digits(chunk, [chunk, self.count("chunks", chunks)])
                first_row = group * end_row + within * chunk_rows
                end_row = (first_row + chunk_rows).at_most((group + 1) * end_row)
            yield Task(*map(self._b.place, (chunk, first_row, end_row, first_column, width)))

    def _in_iteration(self, program: Value) -> Value:
        """Moves each array by its entry in the table, which counts in units of its alignment."""
        b, each = self._b, self.count("programs_each", self.programs)
        table = b.memory("table", dtypes.int64, ALIGNMENT, -2)
        first = program // each * len(self.arrays)
        for n, (name, array) in enumerate(self.arrays.items()):
            unit = math.ceil(array.memory.alignment / array.memory.dtype.itemsize)
            start = b.load(table, first + n).astype(program.dtype) * unit
            self.arrays[name] = array._replace(start=start)
        return program % each


def _strides(launch: Launch) -> set[int]:
    """The parameters that multiply a position."""
    positions = (k.ROW, k.COLUMN, k.CHUNK)
    products = (x for x in launch.kernel.nodes if x.op is ops.MUL and x.dtype == dtypes.int64)
    pairs = (x.inputs for x in products if any(source.op in positions for source in x.inputs))
    return {x.attr for pair in pairs for x in pair if x.op is k.PARAM}


def _divisor(value: Scalar) -> int:
    """Few classes, so that few variants are compiled: 4 suffices for float32."""
    return next(n for n in (ALIGNMENT, 4, 1) if int(value.real) % n == 0)
