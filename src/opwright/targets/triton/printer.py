"""Prints the loop IR as Triton. A tile is a tensor of two axes."""

from collections import ChainMap
from collections.abc import Sequence

from opwright.compiler.loops import ir
from opwright.compiler.loops.ir import SCALAR, AxisKind, For, Instruction, Monoid, Value
from opwright.ir import dtypes, ops
from opwright.targets.target import KERNEL
from opwright.targets.triton import text
from opwright.targets.triton.text import Writer, literal

_MOST_ROWS_IN_FLOAT32 = 64
"""Triton does not promise to add a tile's rows pairwise, and its interpreter does not."""


def print_function(function: ir.Function) -> str:
    printer = _Printer()
    printer.body(function.body)
    names = [x.name for x in function.memories] + [x.name for x in function.arguments]
    return "\n".join([printer.w.function(KERNEL, names), *printer.monoids.values()])


def _shape(value: Value) -> str:
    return "()" if value.axes == SCALAR else str(value.shape)


class _Printer:
    def __init__(self) -> None:
        self.w = Writer()
        self.monoids: dict[Monoid, str] = {}
        self._names: dict[Value, str] = {}
        self._texts = ChainMap[str, str]()
        """The name of each expression that is in scope."""

    def body(self, body: Sequence[Instruction]) -> None:
        for instruction in body:
            if not isinstance(instruction, Value):
                self._block(instruction)
            elif instruction.op is ir.STORE:
                self._store(instruction)
            elif instruction.op is ir.BARRIER:
                self.w.do("tl.debug_barrier()")
            elif instruction.op is ir.LOAD:
                self._names[instruction] = self.w.let(self._load(instruction))
            elif instruction.op is not ir.PREFETCH:
                assert instruction.op is not ir.ALLOCATE, "Triton's only local memory is its tiles"
                self._names[instruction] = self._named(self._expression(instruction))

    def _block(self, block: For | ir.If) -> None:
        w = self.w
        if isinstance(block, For) and block.axis.kind is AxisKind.GRID:
            program = f"tl.program_id(0).to({text.type_of(block.position.dtype)})"
            self._names[block.position] = w.let(program, "program")
            self.body(block.body)
            return
        names = [w.let(self._get(carry.initial), "carry") for carry in block.carries]
        for carry, name in zip(block.carries, names, strict=True):
            self._names[carry.inside] = self._names[carry.final] = name
        outer, self._texts = self._texts, self._texts.new_child()
        if isinstance(block, For):
            bounds = (self._get(x, is_plain=True) for x in (block.start, block.axis.extent))
            counts = "tl.static_range" if block.axis.kind is AxisKind.UNROLLED else "range"
            head = f"for {block.axis.name} in {counts}({', '.join(bounds)}, {block.step})"
            if block.stages > 1:
                head = f"{head[:-1].replace(' in ', ' in tl.')}, num_stages={block.stages})"
        else:
            head = f"if {self._get(block.condition)}"
        with w.block(head):
            if isinstance(block, For):  # In the interpreter, the counter is a Python int.
                self._names[block.position] = w.let(
                    f"{literal(0, block.position.dtype)} + {block.axis.name}"
                )
            self.body(block.body)
            if names:
                following = (self._get(carry.following) for carry in block.carries)
                w.do(f"{', '.join(names)} = {', '.join(following)}")
        self._texts = outer

    def _get(self, value: Value, *, is_plain: bool = False) -> str:
        if value.op is not ops.CONST:
            return self._names[value]
        return str(value.attr) if is_plain else literal(value.attr, value.dtype, _shape(value))

    def _named(self, expression: str, stem: str = "v") -> str:
        if expression.isidentifier():
            return expression
        if expression not in self._texts:
            self._texts[expression] = self.w.let(expression, stem)
        return self._texts[expression]

    def _expression(self, value: Value) -> str:
        inputs = [self._get(x) for x in value.inputs]
        match value.op:
            case ir.ARGUMENT:
                return text.parameter(value.attr.name, value.dtype)
            case ir.POSITION:
                return self._positions(value.attr, value.axes.index(value.attr))
            case ir.SPLAT:
                return f"tl.broadcast_to({inputs[0]}, {value.shape})"
            case ir.TRANSPOSE:
                return f"tl.trans({inputs[0]})"
            case ir.REDUCE | ir.SCAN:
                return self._along(value, inputs)
            case ir.RESULT:
                is_tuple = len(value.inputs[0].inputs) > 1
                return self._shaped(inputs[0] + f"[{value.attr}]" * is_tuple, value)
            case ir.LAST:
                return self._shaped(self._last(value, inputs[0]), value)
            case ir.DOT:
                dtype, (a, b, _) = value.inputs[0].dtype, inputs
                if dtype == dtypes.bfloat16 or (dtype == dtypes.float32 and value.attr == "tf32"):
                    a, b = (f"{dtype.name}_operand({x})" for x in (a, b))
                options = f'"{value.attr}", out_dtype={text.type_of(value.dtype)}'
                return f"tl.dot({a}, {b}, {inputs[2]}, {options})"
        expression = text.elementwise(self.w, value, inputs)
        return (
            text.flag(expression)
            if value.dtype == dtypes.boolean and value.axes == SCALAR
            else expression
        )

    def _positions(self, axis: ir.Axis, side: int) -> str:
        is_wide = axis.extent.dtype == dtypes.int64
        numbers = f"tl.arange(0, {ir.length_of(axis)})" + ".to(tl.int64)" * is_wide
        return numbers + ("[:, None]", "[None, :]")[side]

    # Reductions

    def _shaped(self, tile: str, value: Value) -> str:
        """A reduction keeps its axis, but a scalar has none."""
        return tile if value.axes != SCALAR else f"tl.reduce(tl.reshape({tile}, (1,)), 0, add)"

    def _last(self, value: Value, tile: str) -> str:
        axis, side = value.attr, value.inputs[0].axes.index(value.attr)
        is_last = f"{self._named(self._positions(axis, side))} == {ir.length_of(axis) - 1}"
        chosen = self.w.let(f"tl.where({is_last}, {tile}, {literal(0, value.dtype)})")
        return text.reduced(self.w, ops.ADD, value.dtype, chosen, side)

    def _along(self, value: Value, tiles: list[str]) -> str:
        (axis, monoid), dtype = value.attr, value.dtype
        side, operand = value.inputs[0].axes.index(axis), f"({', '.join(tiles)})"
        if ir.length_of(axis) == 1:
            return operand if tiles[1:] else tiles[0]
        if value.op is ir.SCAN:
            return f"tl.associative_scan({operand}, {side}, {self._combiner(monoid)})"
        if monoid.op not in text.COMBINERS:
            return f"tl.reduce({operand}, {side}, {self._combiner(monoid)}, keep_dims=True)"
        if side == 0 and ir.length_of(axis) > _MOST_ROWS_IN_FLOAT32 and dtype == dtypes.float32:
            wide = self.w.let(f"{tiles[0]}.to(tl.float64)")
            return f"{text.reduced(self.w, monoid.op, dtypes.float64, wide, 0)}.to(tl.float32)"
        return text.reduced(self.w, monoid.op, dtype, tiles[0], side)

    def _combiner(self, monoid: Monoid) -> str:
        if monoid.op is ops.ADD:
            return text.COMBINERS[ops.ADD]
        w, operands = Writer(), [f"x{n}" for n in range(len(monoid.operands))]

        def run(value: Value, inputs: list[str]) -> str:
            return w.let(text.elementwise(w, value, inputs)) if inputs else self._get(value)

        w.do(f"return {', '.join(monoid.applied(operands, run))}")
        name = f"combine{list(dict.fromkeys([*self.monoids, monoid])).index(monoid)}"
        self.monoids[monoid] = w.function(name, operands)
        return name

    # Memory

    def _address(self, access: Value) -> str:
        """It has all the axes of the access."""
        offset, *strides = access.inputs[:3]
        terms = [] if offset.is_const(0) else [self._get(offset)]
        covered = list(offset.axes)
        for side, (axis, stride) in enumerate(zip(access.axes, strides, strict=True)):
            if axis and not stride.is_const(0):
                scale = "" if stride.is_const(1) else f" * {self._get(stride, is_plain=True)}"
                terms.append(self._named(self._named(self._positions(axis, side)) + scale))
                covered[side] = axis
        if tuple(covered) != access.axes:
            terms.append(literal(0, offset.dtype, _shape(access)))
        address = [
            access.attr.memory.name,
            *([self._named(" + ".join(terms), "at")] if terms else []),
        ]
        return " + ".join(address) + f" + {access.attr.displacement}" * bool(
            access.attr.displacement
        )

    def _mask(self, access: Value) -> str:
        return "" if access.inputs[3].is_const(True) else f", mask={self._get(access.inputs[3])}"

    def _load(self, access: Value) -> str:
        zero = literal(0, access.dtype) if access.dtype == dtypes.bfloat16 else 0
        options = f"{mask}, other={zero}" if (mask := self._mask(access)) else ""
        loaded = f"tl.load({self._address(access)}{options})"
        if access.dtype != dtypes.boolean:
            return loaded
        return text.flag(f"{loaded} != 0") if access.axes == SCALAR else f"{loaded} != 0"

    def _store(self, access: Value) -> None:
        address, value = self._address(access), self._get(access.inputs[4])
        value += ".to(tl.int8)" * (access.dtype == dtypes.boolean)
        if combine := access.attr.combine:
            self.w.do(f'tl.atomic_{combine}({address}, {value}{self._mask(access)}, sem="relaxed")')
        else:
            self.w.do(f"tl.store({address}, {value}{self._mask(access)})")
