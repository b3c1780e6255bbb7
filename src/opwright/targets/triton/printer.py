"""Prints a kernel's values and effects for one block. It serves row kernels and epilogues alike."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from opwright.compiler.loops.variation import BY_COLUMN, BY_ROW, classify
from opwright.compiler.schedule import kernel as k
from opwright.compiler.schedule.kernel import Kernel
from opwright.ir import build, dtypes, ops
from opwright.ir.dtypes import DType
from opwright.ir.node import Node
from opwright.targets.triton import text
from opwright.targets.triton.blocks import Block, in_order_of_need
from opwright.targets.triton.text import Writer, literal

STATUS_WORDS = 1024
"""Word 0 has the number of a failed index check, and word 1 + number % 1023 the index."""
_MOST_ROWS_IN_FLOAT32 = 64
"""Triton does not promise to add a block's rows pairwise, and its interpreter does not."""


class Positions(NamedTuple):
    """The rows (n, 1) or the columns (1, n) of a block, and which of them exist."""

    numbers: str
    inside: str


class Printer:
    """Slot n is the pointer `sn`, and parameter n is `pn`. `state` has the slots of state."""

    rows: Positions
    columns: Positions

    def __init__(self, w: Writer, kernel: Kernel, block: Block, offsets: DType, state: set[int]):
        self.w, self.kernel, self.block, self._offsets = w, kernel, block, offsets
        self.varies, self.rounds = classify(kernel)
        self.values = ChainMap[Node, str]()
        self.running: dict[Node, str] = {}
        """For each cumulative sum, its total over the earlier blocks of the row."""
        self._texts, self._state = ChainMap[str, str](), state
        self.shape = self._shape(BY_ROW | BY_COLUMN)
        if state:
            w.do(f"healthy = {text.flag('tl.load(status) == 0')}")

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is computed in the body of a loop is not known after it."""
        self.values, self._texts = self.values.new_child(), self._texts.new_child()
        yield
        self.values, self._texts = self.values.parents, self._texts.parents

    def value(self, node: Node) -> str:
        for needed in in_order_of_need([node], self.values):
            expression = self._expression(needed)
            if needed.op is not ops.CONST:
                is_flag = needed.dtype == dtypes.boolean and not self.varies[needed]
                expression = self._named(text.flag(expression) if is_flag else expression)
            self.values[needed] = expression
        return self.values[node]

    def _named(self, expression: str, stem: str = "v") -> str:
        if expression.isidentifier() or expression == "None":
            return expression
        if expression not in self._texts:
            self._texts[expression] = self.w.let(expression, stem)
        return self._texts[expression]

    def counting(self, count: int) -> str:
        return f"tl.arange(0, {count})" + ".to(tl.int64)" * (self._offsets == dtypes.int64)

    def _expression(self, node: Node) -> str:
        match node.op:
            case ops.CONST:
                return literal(node.attr, node.dtype)
            case k.PARAM:
                return text.parameter(f"p{node.attr}", node.dtype)
            case k.CHUNK:
                return "chunk"
            case k.ROW:
                return self._digit(self.rows.numbers, self.kernel.row_lengths, node.attr)
            case k.COLUMN:
                return self._digit(self.columns.numbers, self.kernel.column_lengths, node.attr)
            case k.LANE:
                return self._lane()
            case k.PRODUCT:
                return "product"
            case k.LOAD:
                return self._load(node)
            case k.REDUCE_ROW:
                return self.fold(node, self.filled(node, node.attr), node.attr, 1)
            case ops.CUMSUM:
                return self._cumulative_sum(node)
        return text.elementwise(self.w, node, [self.values[source] for source in node.inputs])

    def _digit(self, flat: str, lengths: Sequence[Node], axis: int) -> str:
        def size(length: Node) -> str:
            is_literal = length.op is ops.CONST
            return (
                str(length.attr)
                if is_literal
                else f"p{length.attr}.to({text.type_of(self._offsets)})"
            )

        quotient = "".join([flat, *(f" // {size(inner)}" for inner in lengths[axis + 1 :])])
        return f"{quotient} % {size(lengths[axis])}" if axis else quotient

    def _lane(self) -> str:
        lengths = self.kernel.column_lengths
        return self._named(self._digit(self.columns.numbers, lengths, len(lengths) - 1))

    # Reductions

    def filled(self, node: Node, combine: ops.Op) -> str:
        """The operand of a reduction over the whole block, and the identity past its edges."""
        neutral = literal(build.identity(combine, node.dtype), node.dtype)
        inside = self._inside(BY_ROW | BY_COLUMN)
        return self.w.let(f"tl.where({inside}, {self.value(node.inputs[-1])}, {neutral})")

    def fold(self, node: Node, values: str, combine: ops.Op, axis: int) -> str:
        if self.block[axis] == 1:
            return values
        if axis == 0 and self.block.rows > _MOST_ROWS_IN_FLOAT32 and node.dtype == dtypes.float32:
            wide = text.reduced(
                self.w, combine, dtypes.float64, self.w.let(f"{values}.to(tl.float64)"), 0
            )
            return f"{wide}.to(tl.float32)"
        return text.reduced(self.w, combine, node.dtype, values, axis)

    def _cumulative_sum(self, node: Node) -> str:
        values = self.filled(node, ops.ADD)
        sums = f"tl.associative_scan({values}, 1, add)"
        if (before := self.running.get(node)) is None:
            return sums
        sums = self.w.let(f"{sums} + {before}")
        self.w.do(f"{before} = {before} + {self.fold(node, values, ops.ADD, 1)}")
        return sums

    # Memory

    def _shape(self, varies: int) -> str:
        rows = self.block.rows if varies & BY_ROW else 1
        return f"({rows}, {self.block.columns if varies & BY_COLUMN else 1})"

    def _inside(self, varies: int, *conditions: str) -> str:
        rows = [self.rows.inside] if varies & BY_ROW else []
        columns = [self.columns.inside] if varies & BY_COLUMN else []
        return self._named(" & ".join([*rows, *columns, *conditions]) or "None", "mask")

    def _address(self, node: Node, slot: int, varies: int) -> str:
        offset, stride = node.inputs[:2]
        terms, covered = [] if offset.is_const(0) else [self.value(offset)], self.varies[offset]
        if not stride.is_const(0):
            terms.append(self._lane() + ("" if stride.is_const(1) else f" * {self.value(stride)}"))
            covered |= BY_COLUMN
        if self._shape(covered) != self._shape(varies) or (varies and not covered):
            terms.append(literal(0, self._offsets, self._shape(varies)))
        return f"s{slot} + {self._named(' + '.join(terms), 'at')}" if terms else f"s{slot}"

    def _load(self, node: Node) -> str:
        varies, wanted = self.varies[node], node.inputs[2]
        mask = self._inside(varies, *([] if wanted.is_const(True) else [self.values[wanted]]))
        return self._read(node, self._address(node, node.attr, varies), mask)

    def _read(self, node: Node, address: str, mask: str) -> str:
        options = "" if mask == "None" else f", mask={mask}, other=0"
        return f"tl.load({address}{options})" + " != 0" * (node.dtype == dtypes.boolean)

    def _write(self, node: Node, slot: int, value: str, varies: int) -> None:
        """State is left alone once an index check has failed."""
        mask = self._inside(varies, *(["healthy"] if slot in self._state else []))
        address = self._address(node, slot, varies)
        value += ".to(tl.int8)" * (node.dtype == dtypes.boolean)
        if node.op in k.UPDATES:
            value = f"{value} + {literal(0, node.dtype, self.shape)}"
            self.w.do(
                f'tl.atomic_{k.UPDATES[node.op]}({address}, {value}, mask={mask}, sem="relaxed")'
            )
        else:
            self.w.do(f"tl.store({address}, {value}, mask={mask})")

    def store_columns(self, fold: Node, totals: str) -> None:
        self._write(fold, fold.attr[0], totals, BY_COLUMN)

    def load_columns(self, fold: Node) -> str:
        address = self._address(fold, fold.attr[0], BY_COLUMN)
        return self.w.let(self._read(fold, address, self._inside(BY_COLUMN)))

    def effects(self, effects: Sequence[Node], fold_column: Callable[[Node], None]) -> None:
        """Every load comes before every store, which lets them all be under way together."""
        for effect in effects:
            for source in effect.inputs:
                self.value(source)
        if self.kernel.overwrites and any(x.op is k.STORE for x in effects):
            self.w.do("tl.debug_barrier()")  # Several threads may each load an element.
        for effect in effects:
            if effect.op is k.REDUCE_COLUMN:
                fold_column(effect)
            elif effect.op is k.FAULT:
                self._fault(effect)
            else:
                value = self.values[effect.inputs[-1]]
                self._write(effect, effect.attr, value, self.varies[effect])

    def _fault(self, node: Node) -> None:
        failed, number, index = (self.values[source] for source in node.inputs)
        mask, words = self._inside(self.varies[node], failed), f"status + 0 * {index}"
        self.w.do(f"tl.store({words} + 1 + {number} % {STATUS_WORDS - 1}, {index}, mask={mask})")
        self.w.do(f"tl.store({words}, {number}, mask={mask})")
