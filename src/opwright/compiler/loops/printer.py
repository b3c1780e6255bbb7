"""The loop IR as text, for people."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count

from opwright.compiler.loops import ir
from opwright.compiler.loops.ir import Access, For, Function, Instruction, Monoid, Value
from opwright.ir import ops
from opwright.ir.graph import short_name


def text_of(function: Function) -> str:
    listed = [f"{x.name}: {short_name(x.dtype)}[]" for x in function.memories]
    listed += [f"{x.name}: {short_name(x.dtype)}" for x in function.arguments]
    threads = " threads {}x{}".format(*function.threads) * (function.threads != (1, 1))
    head = f"function {function.name}({', '.join(listed)}){threads}"
    return "\n  ".join([head, *_Printer().lines(function.body)])


class _Printer:
    def __init__(self) -> None:
        self._numbers = defaultdict[Value, int](count().__next__)

    def lines(self, body: Sequence[Instruction]) -> Iterator[str]:
        for instruction in body:
            if not isinstance(instruction, Value):
                yield from self._block(instruction)
            elif instruction.op in ir.EFFECTS:
                yield self._expression(instruction)
            elif instruction.op not in (ir.ARGUMENT, ir.POSITION):
                yield f"{self._typed(instruction)} = {self._expression(instruction)}"

    def _name(self, value: Value) -> str:
        if value.op is ops.CONST:
            return repr(value.attr)
        is_named = value.op in (ir.ARGUMENT, ir.POSITION)
        return str(value.attr.name) if is_named else f"%{self._numbers[value]}"

    def _typed(self, value: Value) -> str:
        axes = ", ".join(f"{x.name}={ir.length_of(x)}" for x in value.axes if x)
        return f"{self._name(value)}: {short_name(value.dtype)}" + f"[{axes}]" * bool(axes)

    def _block(self, block: For | ir.If) -> Iterator[str]:
        if isinstance(block, For):
            axis, step = block.axis, f" step {block.step}" * (block.step != 1)
            span = f"{self._name(block.start)}..{self._name(axis.extent)}{step}"
            head = f"for {axis.name}: {axis.kind.value} in {span}"
        else:
            head = f"if {self._name(block.condition)}"
        starts = ", ".join(
            f"{self._typed(x.inside)} = {self._name(x.initial)}" for x in block.carries
        )
        yield head + f" carrying {starts}" * bool(starts)
        yield from (f"  {line}" for line in self.lines(block.body))
        if block.carries:
            ends = (f"{self._name(x.following)} as {self._name(x.final)}" for x in block.carries)
            yield f"  yield {', '.join(ends)}"

    def _expression(self, value: Value) -> str:
        names = [self._name(x) for x in value.inputs]
        if isinstance(value.attr, Access):
            return self._access(value, names)
        attr = value.attr
        if value.op in (ir.REDUCE, ir.SCAN):
            attr = f"{attr[0].name}, {self._monoid(attr[1])}"
        return " ".join(
            [value.op.name + f"[{getattr(attr, 'name', attr)}]" * (attr is not None), *names]
        )

    def _access(self, value: Value, names: list[str]) -> str:
        access: Access = value.attr
        terms = [names[0], str(access.displacement)]
        strides = zip(value.axes, names[1:3], strict=False)
        terms += [f"{axis.name} * {stride}" for axis, stride in strides if axis and stride != "0"]
        index = " + ".join(x for x in terms if x != "0") or "0"
        text = f"{'stream' if access.streams else value.op} {access.memory.name}[{index}]"
        if value.op is ir.STORE:
            text += f" {access.combine or ''}= {names[4]}"
        return text + "".join(f" if {mask}" for mask in names[3:4] if mask != "True")

    def _monoid(self, monoid: Monoid) -> str:
        if monoid.op:
            return monoid.op.name
        names = [f"{side}{n}" for side in "ab" for n in range(len(monoid.results))]
        lines: list[str] = []

        def run(value: Value, inputs: list[str]) -> str:
            if inputs:
                lines.append(" ".join([self._name(value), "=", value.op.name, *inputs]))
            return self._name(value)

        results = monoid.applied(names, run)
        return "{" + "; ".join([*lines, ", ".join(results)]) + "}"
