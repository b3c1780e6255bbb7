"""Lowers a loop over tiles to one kernel, with its sums in registers: flash attention, or a scan.

A graph's tile has up to two long axes. Each user says on which sides it wants them, and that wish
passes up to the loads, so a transposed operand is simply computed transposed.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext

from opwright.compiler.graph.alignment import Dimension, long_axes
from opwright.compiler.graph.wide.registers import LONGEST_AXIS, tile_axes
from opwright.compiler.loops import ir
from opwright.compiler.loops.addressing import digits
from opwright.compiler.loops.builder import Builder, Variable
from opwright.compiler.loops.interface import Interface
from opwright.compiler.loops.ir import TRUE, Axes, Axis, AxisKind, Value
from opwright.compiler.schedule.statements import Call
from opwright.compiler.traits import ThreadGroup, Traits
from opwright.ir import build, ops
from opwright.ir.dtypes import HALF_FLOATS
from opwright.ir.graph import ordered
from opwright.ir.loops import TileLoop
from opwright.ir.node import Node, const, placeholder
from opwright.ir.rewrite import rewrite

_MOST_LIGHT_PRODUCTS = 3
"""With more products in a tile, as for attention's keys, a full group's threads would spill."""
_SHORTEST_DOT = 16


class TileWriter:
    def __init__(self, b: Builder, interface: Interface, call: Call, traits: Traits) -> None:
        assert isinstance(traits.processor, ThreadGroup)
        self._b, self._interface, self._call = b, interface, call
        self._group, self._rules = traits.processor, traits.kernel_rules
        self._spec: TileLoop = call.node.attr
        self._leaders = tile_axes(self._spec)
        self._axes: dict[Dimension, Axis] = {}
        self._lengths: dict[Axis, int] = {}
        """A tile is padded to a power of two, and these are the lengths that exist."""
        stacked = range(self._spec.carried, len(self._spec.body.outputs))
        self._arrays = [
            *zip(self._spec.body.inputs, (x.layout.strides for x in call.operands), strict=True),
            *((self._spec.body.outputs[n], self._spec.stacked_strides(n)) for n in stacked),
        ]
        """Each operand and each stacked result: its tile, and the strides of the whole."""
        self._starts: list[Value] = []
        self._strides: dict[str, Value] = {}
        self._values: dict[tuple[Node, Axes], Value] = {}

    def write(self) -> tuple[int, int]:
        """Gives the threads along each side of a tile."""
        b, interface, spec = self._b, self._interface, self._spec
        inputs, split = spec.body.inputs, spec.programs or 0
        carried = inputs[: spec.carried]
        with interface.grid(math.prod(spec.counts[:split])) as program:
            counts = [interface.count(f"count{n}", x) for n, x in enumerate(spec.counts)]
            self._starts = [interface.arrays[f"s{n}"].start for n in range(len(self._arrays))]
            self._move(digits(program, counts[:split]) if split else [], 0)
            variables = [Variable(self._first(n, x)) for n, x in enumerate(carried)]
            tiles = interface.count("tiles", math.prod(spec.counts[split:]))
            skips_each = spec.skips and max(spec.spans[-1][split:], default=1) > 1
            if spec.skips and not skips_each:
                tiles = ir.where(self._load(inputs[-1], ir.SCALAR), tiles, 0)
            kind = AxisKind.SERIAL if spec.body.outputs[spec.carried :] else AxisKind.REDUCE
            with b.loop("tile", 0, tiles, 1, variables, kind) as turn:
                tile = tiles - 1 - turn if spec.reverse else turn
                self._move(digits(tile, counts[split:]) if counts[split:] else [], split)
                needed = self._value(inputs[-1], ir.SCALAR) if skips_each else None
                with b.when(needed, variables) if needed else nullcontext():
                    self._step(variables)
            if any(x.op is not ops.CONST for x in self._call.node.inputs[: spec.carried]):
                b.barrier()  # Other threads may not have loaded the first values yet.
            for n, variable in enumerate(variables):
                self._store(n, variable.value)
        return self._threads()

    def _step(self, variables: Sequence[Variable]) -> None:
        inputs, outputs = self._spec.body.inputs, self._spec.body.outputs
        pairs = zip(inputs, variables, strict=False)
        self._values = {(x, y.value.axes): y.value for x, y in pairs}
        values = [self._value(y, self._upright(y)) for y in outputs]
        for n, value in enumerate(values[len(variables) :], len(inputs)):
            self._store(n, value)
        for variable, value in zip(variables, values, strict=False):
            variable.value = value

    def _threads(self) -> tuple[int, int]:
        nodes = self._leaders.nodes
        if all(len(long_axes(x)) < 2 for x in nodes):
            return min(max(map(ir.length_of, self._lengths), default=1), self._group.threads), 1
        # More threads each hold less of a tile, but may have only half as many registers.
        is_long = max(map(ir.length_of, self._lengths), default=1) == LONGEST_AXIS
        is_heavy = is_long or sum(x.op is ops.MATMUL for x in nodes) > _MOST_LIGHT_PRODUCTS
        threads = 2 * self._group.threads if is_heavy else self._group.most_threads
        across = min(_SHORTEST_DOT, threads)
        return threads // across, across

    def _move(self, positions: Sequence[Value], first: int) -> None:
        """Moves each operand along some of the loop's axes."""
        for n in range(len(self._arrays)):
            for axis, position in enumerate(positions, first):
                if (*self._spec.spans, self._spec.counts)[min(n, len(self._spec.spans))][axis] > 1:
                    self._starts[n] = self._b.place(
                        self._starts[n] + position * self._stride(n, axis)
                    )

    def _stride(self, n: int, axis: int) -> Value:
        stride, name = self._arrays[n][1][axis], f"s{n}_stride{axis}"
        if name not in self._strides:
            interface = self._interface
            self._strides[name] = (
                interface.number(1) if stride == 1 else interface.length(name, stride)
            )
        return self._strides[name]

    def _first(self, n: int, variable: Node) -> Value:
        first, axes = self._call.node.inputs[n], self._upright(variable)
        return (
            ir.const(first.attr, first.dtype, axes)
            if first.op is ops.CONST
            else self._load(variable, axes)
        )

    # Axes

    def _axis(self, node: Node, axis: int) -> Axis:
        if (leader := self._leaders[node, axis]) not in self._axes:
            padded = max(1 << (node.shape[axis] - 1).bit_length(), _SHORTEST_DOT)
            found = ir.vector_axis(
                f"axis{len(self._axes)}", padded, self._interface.binding.offsets
            )
            self._axes[leader], self._lengths[found] = found, node.shape[axis]
        return self._axes[leader]

    def _upright(self, node: Node) -> Axes:
        rows, columns, *_ = *(self._axis(node, axis) for axis in long_axes(node)), None, None
        return rows, columns

    def _own(self, node: Node, axes: Axes) -> Axes:
        """Those of `axes` that the node has."""
        own = self._upright(node)
        return axes[0] if axes[0] in own else None, axes[1] if axes[1] in own else None

    def _positions(self, axis: Axis, axes: Axes) -> Value:
        return axis.down() if axes[0] is axis else axis.across()

    def _exists(self, axes: Axes) -> Value:
        mask = TRUE
        for axis in filter(None, axes):
            if self._lengths[axis] < ir.length_of(axis):
                mask = (self._positions(axis, axes) < self._lengths[axis]) & mask
        return mask

    # Values

    def _index(self, n: int, axes: Axes) -> Value:
        operand, index = self._arrays[n][0], self._starts[n]
        for axis in long_axes(operand):
            stride = self._stride(n, len(self._spec.counts) + axis)
            index += self._positions(self._axis(operand, axis), axes) * stride
        return index

    def _load(self, operand: Node, axes: Axes) -> Value:
        n = self._spec.body.inputs.index(operand)
        memory = self._interface.arrays[f"s{n}"].memory
        return self._b.load(memory, self._index(n, axes), self._exists(axes))

    def _store(self, n: int, value: Value) -> None:
        array, axes = self._interface.arrays[f"s{n}"], self._upright(self._arrays[n][0])
        mask = self._exists(axes) & array.is_writable
        self._b.store(array.memory, self._index(n, axes), value.over(axes), mask)

    def _value(self, node: Node, wanted: Axes) -> Value:
        """It may lack an axis along which it is constant."""
        if node.op is ops.CONST:
            return ir.const(node.attr, node.dtype)
        if (key := (node, axes := self._own(node, wanted))) not in self._values:
            flipped = self._values.get((node, (axes[1], axes[0])))
            if flipped and node.op not in ops.VIEWS:
                self._values[key] = flipped if flipped.axes == ir.SCALAR else flipped.transposed()
            else:
                self._values[key] = self._computed(node, axes)
        return self._values[key]

    def _computed(self, node: Node, axes: Axes) -> Value:
        if node.op is ops.INPUT:
            return self._load(node, axes)
        if node.op in ops.VIEWS:
            return self._value(node.inputs[0], axes)
        if node.op is ops.MATMUL:
            return self._product(node, axes)
        if node.op is ops.REDUCE:
            return self._reduced(node, axes)
        return self._elementwise(node, [self._value(x, axes) for x in node.inputs])

    def _whole(self, node: Node, axes: Axes, padding: float, along: Sequence[Axis]) -> Value:
        """With all of `axes`, and `padding` where those that are summed `along` run out."""
        value = self._value(node, axes).over(axes)
        if node in self._spec.body.inputs[self._spec.carried :] and not padding:
            return value  # It was loaded under a mask.
        summed = axes[0] if axes[0] in along else None, axes[1] if axes[1] in along else None
        return ir.where(self._exists(summed), value, ir.const(padding, value.dtype))

    def _product(self, node: Node, axes: Axes) -> Value:
        left, right = node.inputs
        inner = self._axis(left, left.ndim - 1)
        if axes[0] is not self._axis(node, node.ndim - 2):
            left, right = right, left
        narrow = {x.inputs[0].dtype if x.op is ops.CAST else x.dtype for x in node.inputs}
        if self._group.multiplies_half_floats and len(narrow) == 1 and narrow <= set(HALF_FLOATS):
            left, right = left.inputs[0], right.inputs[0]
        a = self._whole(left, (axes[0], inner), 0, [inner])
        c = self._whole(right, (inner, axes[1]), 0, [inner])
        return ir.dot(a, c, ir.const(0.0, node.dtype, axes), self._interface.binding.precision)

    def _reduced(self, node: Node, axes: Axes) -> Value:
        (source,), (combine, reduced) = node.inputs, node.attr
        along = [self._axis(source, axis) for axis in reduced]
        spare = iter(along)
        whole = axes[0] or next(spare, None), axes[1] or next(spare, None)
        value = self._whole(source, whole, build.identity(combine, node.dtype), along)
        for axis in reversed(along):
            (value,) = ir.reduce(axis, ir.monoid_of(combine, node.dtype), value)
        return value

    def _elementwise(self, node: Node, inputs: list[Value]) -> Value:
        """In the ops that the target prints."""
        leaves = [
            const(x.attr, x.dtype) if x.op is ops.CONST else placeholder((), x.dtype)
            for x in inputs
        ]
        (result,) = rewrite([Node(node.op, (*leaves,), (), node.dtype, node.attr)], self._rules)
        values = {x: y for x, y in zip(leaves, inputs, strict=True) if x.op is ops.INPUT}
        for step in ordered([result]):
            given = tuple(values[x] for x in step.inputs)
            values.setdefault(step, Value(step.op, given, ir.joined(given), step.dtype, step.attr))
        return self._b.place(values[result])
