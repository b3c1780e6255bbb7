"""Prints the loop IR as OpenCL C. A work-group shares each tile, a few elements to a thread.

Whatever crosses a tile, such as a reduction or a `dot`, passes through local memory.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product

from opwright.compiler.loops import ir
from opwright.compiler.loops.ir import Axes, AxisKind, For, Instruction, Monoid, Value
from opwright.ir import ops
from opwright.ir.dtypes import DType
from opwright.targets.opencl import text
from opwright.targets.opencl.text import literal, type_of
from opwright.targets.target import KERNEL

Element = tuple[int, int]
"""Which of a thread's rows, and which of its columns."""
Elements = dict[Element, str]

_THREAD = ("down", "across")
_WAIT = "barrier(CLK_LOCAL_MEM_FENCE);"
EXTENSIONS = {
    "double": "cl_khr_fp64",
    "atom_add": "cl_khr_int64_base_atomics",
    "atom_cmpxchg": "cl_khr_int64_base_atomics",
    "atom_max": "cl_khr_int64_extended_atomics",
}
"""By the word in a kernel that needs each."""


def print_function(function: ir.Function) -> str:
    """Its arguments are a table of words, then each allocation.

    The words are each memory's offset in bytes, and then the bits of each scalar.
    """
    printer = _Printer(function)
    printer.body(function.body)
    allocations = dict.fromkeys(x.allocation for x in function.memories)
    buffers = {allocation: f"buffer{n}" for n, allocation in enumerate(allocations)}
    listed = ", ".join(f"__global char* {name}" for name in buffers.values())
    rows, columns = function.threads
    lines = [f"__local {kind} {name}[{size}];" for name, (kind, size) in printer.locals.items()]
    lines.append(
        f"const int down = get_local_id(0) / {columns}, across = get_local_id(0) % {columns};"
    )
    for n, x in enumerate(function.memories):
        kind = f"__global {type_of(x.dtype)}*"
        lines.append(f"{kind} {x.name} = ({kind})({buffers[x.allocation]} + words[{n}]);")
    body = "\n  ".join(["{", *lines, *printer.lines])
    needed = sorted({name for word, name in EXTENSIONS.items() if word in body})
    return "\n".join(
        [
            *(f"#pragma OPENCL EXTENSION {name} : enable" for name in needed),
            "#pragma OPENCL FP_CONTRACT OFF",
            f"__kernel __attribute__((reqd_work_group_size({rows * columns}, 1, 1)))",
            f"void {KERNEL}(__global const long* words, {listed}) {body}\n}}\n",
        ]
    )


class _Printer:
    def __init__(self, function: ir.Function) -> None:
        self._threads = function.threads
        self._words = {x: n for n, x in enumerate(function.arguments, len(function.memories))}
        self.lines: list[str] = []
        self.locals: dict[str, tuple[str, int]] = {}
        self._values: dict[Value, Elements] = {}
        self._tuples: dict[Value, list[Elements]] = {}
        self._depth = 0

    def _do(self, statement: str) -> None:
        self.lines.append("  " * self._depth + statement)

    def _let(self, dtype: DType, expression: str) -> str:
        self._do(f"{type_of(dtype)} {(name := f'v{len(self.lines)}')} = {expression};")
        return name

    @contextmanager
    def _braces(self, head: str) -> Iterator[None]:
        self._do(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self._do("}")

    # How threads share a tile

    def _elements(self, axes: Axes) -> list[Element]:
        rows, columns = (
            range(math.ceil(ir.length_of(x) / n)) for x, n in zip(axes, self._threads, strict=True)
        )
        return list(product(rows, columns))

    def _position(self, axes: Axes, side: int, element: Element) -> str:
        """Along an axis that is shorter than the threads, the spare ones repeat the first."""
        length, threads = ir.length_of(axes[side]), self._threads[side]
        if length < threads:
            return f"({_THREAD[side]} % {length})"
        return f"({_THREAD[side]} + {element[side] * threads})" if element[side] else _THREAD[side]

    def _get(self, value: Value, element: Element = (0, 0)) -> str:
        if value.op is ops.CONST:
            return literal(value.attr, value.dtype)
        rows, columns = value.axes
        return self._values[value][element[0] if rows else 0, element[1] if columns else 0]

    def _each(self, value: Value, expression: Callable[[Element], str]) -> Elements:
        return {x: self._let(value.dtype, expression(x)) for x in self._elements(value.axes)}

    def _copy(self, value: Value) -> Elements:
        return self._each(value, lambda x: self._get(value, x))

    # Instructions

    def body(self, body: Sequence[Instruction]) -> None:
        for instruction in body:
            if not isinstance(instruction, Value):
                self._block(instruction)
            elif instruction.op is ir.STORE:
                self._store(instruction)
            elif instruction.op is ir.BARRIER:
                self._do("barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);")
            elif instruction.op is ir.ALLOCATE:
                (size,) = instruction.inputs
                self.locals[instruction.attr.name] = type_of(instruction.dtype), size.attr
            elif instruction.op in (ir.REDUCE, ir.SCAN):
                self._tuples[instruction] = self._along(instruction)
            elif instruction.op is not ir.PREFETCH:
                self._values[instruction] = self._computed(instruction)

    def _block(self, block: For | ir.If) -> None:
        for carry in block.carries:
            self._values[carry.inside] = self._values[carry.final] = self._copy(carry.initial)
        if isinstance(block, ir.If):
            head = f"if ({self._get(block.condition)})"
        else:
            name, kind = block.axis.name, type_of(block.position.dtype)
            self._values[block.position] = {(0, 0): name}
            start, end = self._get(block.start), self._get(block.axis.extent)
            head = f"for ({kind} {name} = {start}; {name} < {end}; {name} += {block.step})"
            if block.axis.kind is AxisKind.GRID:
                self._do(f"{kind} {name} = get_group_id(0);")
                self.body(block.body)
                return
            if block.axis.kind is AxisKind.UNROLLED:
                self._do("#pragma unroll")
        with self._braces(head):
            self.body(block.body)
            following = [self._copy(carry.following) for carry in block.carries]
            for carry, elements in zip(block.carries, following, strict=True):
                self._assign(self._values[carry.inside], elements)

    def _assign(self, variables: Elements, values: Elements) -> None:
        for element, value in values.items():
            self._do(f"{variables[element]} = {value};")

    def _computed(self, value: Value) -> Elements:
        inputs, axes = value.inputs, value.axes
        match value.op:
            case ir.ARGUMENT:
                word = f"words[{self._words[value.attr]}]"
                return self._each(value, lambda _: text.from_bits(word, value.dtype))
            case ir.POSITION:
                return self._each(value, lambda x: self._position(axes, axes.index(value.attr), x))
            case ir.LOAD:
                return self._each(value, lambda x: self._load(value, x))
            case ir.RESULT:
                return self._tuples[inputs[0]][int(value.attr)]
            case ir.DOT:
                return self._dot(value)
            case ir.TRANSPOSE | ir.LAST:
                (read,) = self._shared([inputs[0]], [self._copy(inputs[0])])

                def moved(element: Element) -> str:
                    at = [self._position(axes, side, element) for side in (0, 1)]
                    if value.op is ir.LAST:
                        at[inputs[0].axes.index(value.attr)] = str(ir.length_of(value.attr) - 1)
                    return read(*(at if value.op is ir.LAST else at[::-1]))

                return self._each(value, moved)
        return self._each(
            value, lambda x: text.elementwise(value, [self._get(y, x) for y in inputs])
        )

    # Memory

    def _element(self, access: Value, element: Element) -> str:
        offset, *strides = access.inputs[:3]
        terms = [self._get(offset, element)]
        if access.attr.displacement:
            terms.append(str(access.attr.displacement))
        for side, stride in enumerate(strides):
            if not stride.is_const(0):
                scale = "" if stride.is_const(1) else f" * {self._get(stride)}"
                terms.append(self._position(access.axes, side, element) + scale)
        return f"{access.attr.memory.name}[{' + '.join(terms)}]"

    def _load(self, access: Value, element: Element) -> str:
        loaded = self._element(access, element) + " != 0" * (access.dtype.kind == "b")
        mask = access.inputs[3]
        return loaded if mask.is_const(True) else f"{self._get(mask, element)} ? {loaded} : 0"

    def _store(self, access: Value) -> None:
        """Of the threads that hold one element, only the first stores it."""
        sides = zip(_THREAD, access.shape, self._threads, strict=True)
        owns = [f"{name} < {length}" for name, length, threads in sides if length < threads]
        mask, combine = access.inputs[3], access.attr.combine
        for element in self._elements(access.axes):
            conditions = owns if mask.is_const(True) else [*owns, self._get(mask, element)]
            target, value = self._element(access, element), self._get(access.inputs[4], element)
            store = f"{target} = {value};"
            if combine:
                store = text.atomic(combine, access.dtype, f"&{target}", value)
            self._do(f"if ({' && '.join(conditions)}) {store}" if conditions else store)

    # Across a tile

    def _shared(
        self, models: Sequence[Value], tiles: Sequence[Elements]
    ) -> list[Callable[[str, str], str]]:
        """Puts tiles in local memory. Gives the element of each at a row and a column."""
        self._do(_WAIT)
        readers: list[Callable[[str, str], str]] = []
        for n, (model, tile) in enumerate(zip(models, tiles, strict=True)):
            name, (rows, columns) = f"{type_of(model.dtype)}s{n}", model.shape
            size = max(rows * columns, self.locals.get(name, ("", 0))[1])
            self.locals[name] = type_of(model.dtype), size
            readers.append(f"{name}[({{}}) * {columns} + ({{}})]".format)
            for element, value in tile.items():
                at = (self._position(model.axes, side, element) for side in (0, 1))
                self._do(f"{readers[-1](*at)} = {value};")
        self._do(_WAIT)
        return readers

    def _dot(self, value: Value) -> Elements:
        *operands, accumulator = value.inputs
        totals = self._copy(accumulator)
        left, right = self._shared(operands, [self._copy(x) for x in operands])
        with self._braces(f"for (int k = 0; k < {operands[0].shape[1]}; k++)"):
            for element, total in totals.items():
                row, column = (self._position(value.axes, side, element) for side in (0, 1))
                self._do(f"{total} = fma({left(row, 'k')}, {right('k', column)}, {total});")
        return totals

    def _combine(self, monoid: Monoid, others: list[str], own: list[str]) -> None:
        def run(value: Value, inputs: list[str]) -> str:
            if value.op is ops.CONST:
                return self._get(value)
            return self._let(value.dtype, text.elementwise(value, inputs))

        results = zip(monoid.results, monoid.applied([*others, *own], run), strict=True)
        for variable, result in zip(own, [self._let(x.dtype, y) for x, y in results], strict=True):
            self._do(f"{variable} = {result};")

    def _along(self, value: Value) -> list[Elements]:
        """In each step a position meets another, twice as far off as the last."""
        (axis, monoid), axes = value.attr, value.inputs[0].axes
        side, length = axes.index(axis), ir.length_of(axis)
        tiles = [self._copy(x) for x in value.inputs]
        if value.op is ir.REDUCE:  # A thread first combines its own elements.
            length = min(length, self._threads[side])
            for element in [x for x in tiles[0] if x[side]]:
                first = (0, element[1]) if side == 0 else (element[0], 0)
                self._combine(monoid, [x.pop(element) for x in tiles], [x[first] for x in tiles])
        if length == 1:
            return tiles
        with self._braces(f"for (int k = 1; k < {length}; k *= 2)"):
            readers = self._shared(value.inputs, tiles)
            for element in tiles[0]:
                at = [self._position(axes, n, element) for n in (0, 1)]
                head = f"if ({at[side]} >= k)" if value.op is ir.SCAN else ""
                at[side] += " - k" if value.op is ir.SCAN else " ^ k"
                with self._braces(head):
                    others = [
                        self._let(x.dtype, read(*at))
                        for x, read in zip(value.inputs, readers, strict=True)
                    ]
                    self._combine(monoid, others, [x[element] for x in tiles])
        return tiles
