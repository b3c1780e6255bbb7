"""Writes a group of statements as one kernel."""

import math
from collections.abc import Container, Hashable, Iterable
from functools import reduce
from operator import add
from typing import Any

from opwright.compiler.graph.components import SHORT_AXIS
from opwright.compiler.schedule import kernel as k
from opwright.compiler.schedule.fusion import Group, axes
from opwright.compiler.schedule.indexing import Index
from opwright.compiler.schedule.kernel import Kernel, Launch, Pointer
from opwright.compiler.schedule.statements import POSITION, READ, Buffer, Kind, Product, Statement
from opwright.ir import dtypes, ops
from opwright.ir.build import Bounds
from opwright.ir.convolution import multiplications
from opwright.ir.dtypes import DType, Scalar
from opwright.ir.graph import ordered
from opwright.ir.node import Node, const, where
from opwright.ir.ops import Op
from opwright.ir.rewrite import Rules, rewrite
from opwright.ir.sizes import estimate, is_symbolic, magnitude

_LARGEST_FIXED_STRIDE = 64
_WANT_LITERAL = frozenset({ops.DIV, ops.REM, ops.SHL, ops.SHR})


def write_kernel(
    group: Group, needed: Container[Buffer], checks: list[Bounds], *, overwrites: bool
) -> Launch:
    """Only `needed` buffers are stored. The group's index checks are appended to `checks`."""
    writer = _KernelWriter(group, checks)
    statements = group.in_order()
    for statement in statements:
        writer.add(statement, statement.target in needed)
    prologues = [writer.prologue(side) for side in (0, 1)]
    kernel = writer.kernel(overwrites=overwrites or group.scatters)
    reduces_rows = any(
        statement.kind in (Kind.ROW_REDUCTION, Kind.CUMSUM) for statement in statements
    )
    collides = group.scatters and writer.lane_stride(statements[0].index) == 0
    per_row_work = any(statement.size != group.size for statement in statements)
    launch = Launch(
        kernel,
        list(writer.slots),
        writer.params,
        rows=group.size // writer.width,
        width=writer.width,
        group_rows=group.group_rows,
        splits_columns=len(writer.columns) <= 1 and not (reduces_rows or collides or per_row_work),
        rows_in_order=max(statements[0].colliding // writer.width, 1) * group.scatters,
        product=group.product,
        stores_product_only=len(statements) == 1 and statements[0].kind is Kind.MATMUL,
        stores_rounded_product=len(writer.slots) == 1 and _only_rounds(statements),
        prologues=tuple(x.kernel() if x else None for x in prologues),
    )
    launch.bytes = sum(x.bytes_moved() for x in (writer, *prologues) if x)
    launch.flops = flops_of({node for statement in statements for node in statement.covered})
    origins = (node.origin for statement in statements for node in statement.covered)
    launch.origins = sorted({origin for origin in origins if origin})
    for prologue in filter(None, group.product.prologues if group.product else ()):
        prologue.covered = []  # The plan must not keep the whole graph.
    return launch


def _only_rounds(statements: list[Statement]) -> bool:
    first, last = statements[0], statements[-1]
    if len(statements) != 2 or not first.product or last.value.op is not ops.CAST:
        return False
    is_in_order = last.value.inputs[0].op is READ and last.index == first.index
    return is_in_order and last.value.dtype == first.product.left.buffer.dtype


def flops_of(nodes: Iterable[Node]) -> int:
    """Floating-point operations in the source: a transcendental counts once, an FMA twice."""
    total = 0
    for node in nodes:
        if node.op in ops.PRODUCTS:
            total += 2 * multiplications(node)
        elif node.is_float and node.op.cost and node.inputs:
            work = node.size if node.op.elementwise else node.inputs[-1].size
            total += work * (2 if node.op in (ops.FMA, ops.FMA0) else 1)
    return total


def _leaf(op: Op, attr: Any = None, dtype: DType = dtypes.int64) -> Node:
    return Node(op, (), (), dtype, attr)


class _KernelWriter:
    def __init__(
        self, group: Group, checks: list[Bounds], host: "_KernelWriter | None" = None
    ) -> None:
        """A prologue shares the slots and the parameters of its `host`."""
        self.group = group
        self.checks = checks
        self.effects: list[Node] = []
        self.slots: dict[Pointer, int] = host.slots if host else {}
        self.params: list[tuple[Scalar, DType]] = host.params if host else []
        self._shared: dict[Hashable, Node] = {}
        self._in_registers: dict[Buffer, Node] = {}
        self._touched: dict[tuple[Buffer, bool], dict[Index, int]] = {}

        nest = axes(group)
        fixed = group.product.columns if group.product else group.width
        self.width = fixed or (nest[-1][1] if nest else 1)
        self.rows = [axis for axis in nest if magnitude(axis[0]) >= magnitude(self.width)]
        self.columns = [axis for axis in nest if magnitude(axis[0]) < magnitude(self.width)]
        if not self.rows and (group.group_rows or group.product or host):
            self.rows = [(self.width, 1)]
        self.row_lengths = [self._param(length) for _, length in self.rows]
        self.column_lengths = [
            self._literal(length) if n or self.rows else self._param(length)
            for n, (_, length) in enumerate(self.columns)
        ] or [const(1, dtypes.int64)]

    def add(self, statement: Statement, stored: bool) -> None:
        steps = self.group.size // statement.size
        value = self._translate(statement.value, steps)
        index = statement.index.per_row(steps)
        if statement.kind is Kind.MATMUL:
            value = _leaf(k.PRODUCT, dtype=value.dtype)
        elif statement.kind is Kind.CUMSUM:
            value = Node(ops.CUMSUM, (value,), (), value.dtype)
        elif statement.reduction and statement.kind is Kind.ROW_REDUCTION:
            value = Node(k.REDUCE_ROW, (value,), (), value.dtype, statement.reduction.combine)
            index = index.per_row(self.width)
        self._in_registers[statement.target] = value
        if not stored:
            return
        slot, offset, stride = self._address(statement.target, index, writes=True)
        op = k.STORE
        attr: Hashable = slot
        if self.group.product and not self.columns:
            stride = const(1, dtypes.int64)
        if statement.data_offset:
            op = k.ADD_TO if statement.combine is ops.ADD else k.MAX_TO
            offset = offset + self._translate(statement.data_offset, steps)
        elif statement.reduction and statement.kind is Kind.COLUMN_REDUCTION:
            chunk = _leaf(k.CHUNK) * self._shared_param("chunk", self.width)
            offset = self._outer_offset(index, rows=False)
            offset = chunk if offset.is_const(0) else offset + chunk
            op, attr = k.REDUCE_COLUMN, (slot, statement.reduction.combine)
            self._touched[statement.target, True] = {index: statement.target.size}
        self.effects.append(Node(op, (offset, stride, value), (), value.dtype, attr))

    def prologue(self, side: int) -> "_KernelWriter | None":
        product = self.group.product
        if not product or not (statement := product.prologues[side]):
            return None
        group = Group(statement, 0, self.group.traits)
        group.width = product.prologue_width(side)
        writer = _KernelWriter(group, self.checks, self)
        value = writer._translate(statement.value, 1)
        writer.effects.append(Node(k.OPERAND, (value,), (), value.dtype))
        return writer

    def kernel(self, *, overwrites: bool = False) -> Kernel:
        lengths = [*self.row_lengths, *self.column_lengths]
        merged = tuple(rewrite([*lengths, *self.effects], Rules()))
        rows, effects = len(self.row_lengths), len(lengths)
        return Kernel(
            merged[:rows], merged[rows:effects], merged[effects:], len(self.slots), overwrites
        )

    def lane_stride(self, index: Index) -> int:
        return index.stride_at(1) if self.columns else 0

    def bytes_moved(self) -> int:
        total = sum(
            min(sum(counts.values()), buffer.size, key=estimate) * buffer.dtype.itemsize
            for (buffer, _), counts in self._touched.items()
        )
        return total + (_operand_bytes(self.group.product) if self.group.product else 0)

    def _translate(self, value: Node, steps: int) -> Node:
        """A statement's expression in the kernel's own terms."""
        new: dict[Node, Node] = {}

        def operand(node: Node, literal: bool = False) -> Node:
            if node.op is not ops.CONST:
                return new[node]
            is_fixed = not is_symbolic(node.attr)
            if is_fixed and (literal or node.attr == 0 or node.dtype == dtypes.boolean):
                return node.with_inputs(())
            return self._shared_param((repr(node.attr), node.dtype), node.attr, node.dtype)

        for node in ordered([value]):
            if node.op is ops.CONST:
                continue
            literal = node.op in _WANT_LITERAL and not node.is_float
            inputs = [operand(source, literal and n == 1) for n, source in enumerate(node.inputs)]
            if node.op is READ:
                new[node] = self._load(node.attr.buffer, node.attr.at.per_row(steps), *inputs)
            elif node.op is POSITION:
                new[node] = self._position(node.attr.per_row(steps))
            elif node.op is ops.CHECK_INDEX:
                new[node] = self._checked(inputs[0], node.attr)
            else:
                new[node] = node.with_inputs(inputs)
        return operand(value)

    def _load(self, buffer: Buffer, index: Index, chosen: Node, mask: Node) -> Node:
        if buffer in self._in_registers and not self.group.scatters:
            return self._in_registers[buffer]
        slot, offset, stride = self._address(buffer, index, writes=False)
        if not chosen.is_const(0):
            offset += chosen
            self._touched[buffer, False][index] = self.group.size
        return Node(k.LOAD, (offset, stride, mask), (), buffer.dtype, slot)

    def _position(self, index: Index) -> Node:
        start = self._shared_param(("start", index.offset), index.offset)
        position = self._outer_offset(index) + start
        if stride := self.lane_stride(index):
            position += _leaf(k.LANE) * self._literal(stride)
        return position

    def _checked(self, index: Node, bounds: Bounds) -> Node:
        self.checks.append(bounds)
        if not bounds.is_index and index.op is ops.CAST:
            # Testing the condition itself spares widening each lane to 64 bits.
            bad, inside = index.inputs[0], index.like(0)
        else:
            size = self._param(bounds.size)
            bad = (index < (-size if bounds.low else 0)) | (index >= size)
            inside = where(bad, 0, where(index < 0, index + size, index))
        self.effects.append(
            Node(k.FAULT, (bad, self._param(len(self.checks)), index), (), bad.dtype)
        )
        return inside

    def _address(self, buffer: Buffer, index: Index, *, writes: bool) -> tuple[int, Node, Node]:
        step, offset = self.lane_stride(index), self._outer_offset(index)
        component = self._component(index)
        slot = self.slots.setdefault(Pointer(buffer, index.offset - component), len(self.slots))
        self._touched.setdefault((buffer, writes), {})[index] = index.distinct_values()
        if not is_symbolic(step) and abs(step) <= _LARGEST_FIXED_STRIDE:
            return slot, offset + component if component else offset, const(step, dtypes.int64)
        return slot, offset, self._shared_param(("lane", step), step)

    def _component(self, index: Index) -> int:
        """Which of a few interleaved arrays it is in. They share a slot, for a core to join."""
        step, numbers = self.lane_stride(index), (index.offset, *(x.scale for x in index.terms))
        if (
            not self.group.traits.costs.is_native
            or self.group.product
            or any(map(is_symbolic, numbers))
        ):
            return 0
        is_interleaved = 1 < step <= SHORT_AXIS and all(x.scale % step == 0 for x in index.terms)
        return index.offset % step if is_interleaved else 0

    def _outer_offset(self, index: Index, *, rows: bool = True) -> Node:
        """The part of `index` that comes from every axis but the vectorised one."""
        terms = []
        outer = ((k.ROW, self.rows if rows else []), (k.COLUMN, self.columns[:-1]))
        for op, nest in outer:
            for n, (place, length) in enumerate(nest):
                stride = index.stride_at(place)
                if stride == 1 and abs(self.lane_stride(index)) > 1:
                    terms.append(_leaf(op, n))  # A target can then see that it is transposed.
                # An axis of length 1 keeps its term, so that one row needs no kernel of its own.
                elif stride or length == 1:
                    terms.append(_leaf(op, n) * self._shared_param((op, n, stride), stride))
        return reduce(add, terms) if terms else const(0, dtypes.int64)

    def _param(self, value: Scalar, dtype: DType = dtypes.int64) -> Node:
        self.params.append((value, dtype))
        return _leaf(k.PARAM, len(self.params) - 1, dtype)

    def _literal(self, value: int) -> Node:
        """A part of the code, unless it is symbolic."""
        is_fixed = not is_symbolic(value)
        return (
            const(value, dtypes.int64) if is_fixed else self._shared_param(("size", value), value)
        )

    def _shared_param(self, role: Hashable, value: Scalar, dtype: DType = dtypes.int64) -> Node:
        if role not in self._shared:
            self._shared[role] = self._param(value, dtype)
        return self._shared[role]


def _operand_bytes(product: Product) -> int:
    total, matrices = 0, max(math.prod(product.batch), product.groups)
    sides = zip(product.operands, product.prologues, (product.rows, product.columns), strict=True)
    for (buffer, _), prologue, length in sides:
        if not prologue:
            total += (
                min(matrices * length * product.depth, buffer.size, key=estimate)
                * buffer.dtype.itemsize
            )
    return total
