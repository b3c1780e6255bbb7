"""Lowers a loop over tiles to one kernel, with its sums in registers: flash attention, or a scan.

A graph's tile has up to two long axes. Each user says on which sides it wants them, and that wish
passes up to the loads, so a transposed operand is simply computed transposed.
"""

import functools
import math
import operator
from collections.abc import Sequence

from opwright.compiler.graph.alignment import Dimension, long_axes
from opwright.compiler.graph.half_products import is_half_product, operand_dtype, stored_as
from opwright.compiler.graph.wide.registers import LONGEST_AXIS, MOST_LIGHT_PRODUCTS, tile_axes
from opwright.compiler.loops import ir
from opwright.compiler.loops.addressing import digits
from opwright.compiler.loops.builder import Builder, Variable
from opwright.compiler.loops.interface import Interface
from opwright.compiler.loops.ir import TRUE, Axes, Axis, AxisKind, Value
from opwright.compiler.schedule.statements import Call
from opwright.compiler.traits import ThreadGroup, Traits
from opwright.ir import build, ops
from opwright.ir.dtypes import DType, float32
from opwright.ir.graph import ordered
from opwright.ir.loops import TileLoop
from opwright.ir.node import Node, const, placeholder, rounded
from opwright.ir.rewrite import rewrite

_SHORTEST_DOT = 16
_BYTES_UNDER_WAY, _MOST_STAGES = 1 << 14, 12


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
        self._views = dict(zip(call.places, call.operands, strict=True))
        self._starts: dict[int, Value] = {}
        self._strides: dict[str, Value] = {}
        self._values: dict[tuple[Node, Axes], Value] = {}
        self._nodes = ordered(self._spec.body.outputs[: self._spec.stacked.stop])
        self._products = [x for x in self._nodes if x.op is ops.MATMUL]
        self._is_half = any(map(is_half_product, self._products))

    def write(self) -> tuple[int, int]:
        """Gives the threads along each side of a tile."""
        b, interface, spec = self._b, self._interface, self._spec
        split, outputs = spec.programs or 0, spec.body.outputs
        with interface.grid(math.prod(spec.counts[:split])) as program:
            counts = [interface.count(f"count{n}", x) for n, x in enumerate(spec.counts)]
            self._starts = {n: interface.arrays[f"s{n}"].start for n in self._views}
            self._move(digits(program, counts[:split]) if split else [], 0)
            starts, carried = dict(self._starts), spec.body.inputs[: spec.carried]
            variables = [Variable(self._first(n, x)) for n, x in enumerate(carried)]
            tiles = interface.count("tiles", math.prod(spec.counts[split:]))
            given = (self._value(x, ir.SCALAR).astype(tiles.dtype) for x in spec.turns)
            first, turns, *gap = [*map(b.place, given)] or [tiles.like(0), tiles]
            each = [n for n in spec.stacked if not spec.is_final(n)]
            kind = AxisKind.SERIAL if each else AxisKind.REDUCE
            with b.loop("tile", 0, turns, 1, variables, kind, self._stages()) as turn:
                tile = first + turn
                tile = ir.where(tile < gap[0], tile, tile + gap[1]) if gap else tile
                tile = tiles - 1 - tile if spec.reverse else tile
                self._move(digits(tile, counts[split:]) if counts[split:] else [], split)
                self._start_from(variables)
                values = [self._value(y, self._upright(y)) for y in outputs[: spec.carried]]
                for n in each:
                    self._store(n, outputs[n])
                for variable, value in zip(variables, values, strict=True):
                    variable.value = value
            b.hoist_loads()
            self._starts = starts
            self._start_from(variables)
            for n in filter(spec.is_final, range(spec.stacked.stop)):
                self._store(n, carried[n] if n < spec.carried else outputs[n])
        return self._threads()

    def _stages(self) -> int:
        """A recurrence's step is short, and would otherwise wait for memory each time."""
        spec = self._spec
        moving = zip(spec.body.inputs, (x[spec.programs :] for x in spec.spans), strict=True)
        loaded = sum(x.size * x.dtype.itemsize for x, span in moving if math.prod(span) > 1)
        return 0 if self._products else min(_BYTES_UNDER_WAY // max(loaded, 1), _MOST_STAGES)

    def _start_from(self, variables: Sequence[Variable]) -> None:
        pairs = zip(self._spec.body.inputs, variables, strict=False)
        self._values = {(x, y.value.axes): y.value for x, y in pairs}

    def _threads(self) -> tuple[int, int]:
        longest = max((n for x in self._nodes for n in x.shape), default=1)
        longest = max(1 << (longest - 1).bit_length(), _SHORTEST_DOT)
        if all(len(long_axes(x)) < 2 for x in self._nodes):
            return min(longest, self._group.threads), 1
        # More threads each hold less of a tile, but may have only half as many registers.
        is_long, has_many = longest == LONGEST_AXIS, len(self._products) > MOST_LIGHT_PRODUCTS
        threads = 2 * self._group.threads if is_long or has_many else self._group.most_threads
        if self._is_half:
            threads = self._group.threads * (2 if is_long else 1)
        across = min(_SHORTEST_DOT, threads)
        return threads // across, across

    def _move(self, positions: Sequence[Value], first: int) -> None:
        """Moves each operand along some of the loop's axes."""
        spec, inputs = self._spec, len(self._spec.body.inputs)
        for n, start in self._starts.items():
            span = spec.spans[n] if n < inputs else spec.stacked_shape(n - inputs)
            for axis, position in enumerate(positions, first):
                if span[axis] > 1:
                    start = self._starts[n] = self._b.place(
                        start + position * self._stride(n, axis)
                    )

    def _stride(self, n: int, axis: int) -> Value:
        """Along one of the loop's axes or, after those, of the tile's."""
        output, name = n - len(self._spec.body.inputs), f"s{n}_stride{axis}"
        axis = self._spec.stacking(output).index(axis) if output >= self._spec.carried else axis
        stride = self._views[n].layout.strides[axis]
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

    def _index(self, n: int, operand: Node, axes: Axes) -> Value:
        index = self._starts[n]
        for axis in long_axes(operand):
            stride = self._stride(n, len(self._spec.counts) + axis)
            index += self._positions(self._axis(operand, axis), axes) * stride
        return index

    def _load(self, operand: Node, axes: Axes) -> Value:
        n = self._spec.body.inputs.index(operand)
        memory = self._interface.arrays[f"s{n}"].memory
        return self._b.load(memory, self._index(n, operand, axes), self._exists(axes))

    def _store(self, output: int, node: Node) -> None:
        if (n := len(self._spec.body.inputs) + output) in self._views:
            array, axes = self._interface.arrays[f"s{n}"], self._upright(node)
            value, mask = self._value(node, axes).over(axes), self._exists(axes) & array.is_writable
            self._b.store(array.memory, self._index(n, node, axes), value, mask)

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
        if node.op is ops.IOTA:
            return self._positions(self._axis(node, 0), axes).astype(node.dtype)
        if node.op in ops.VIEWS:
            return self._value(node.inputs[0], axes)
        if node.op is ops.MATMUL:
            return self._product(node, axes)
        if node.op is ops.REDUCE:
            return self._reduced(node, axes)
        if self._is_half and node.op in (ops.ADD, ops.FMA) and node.inputs[-1].op is ops.MATMUL:
            *rest, product = node.inputs  # A tensor core adds to it for free.
            total = functools.reduce(operator.mul, (self._value(x, axes) for x in rest))
            return self._product(product, axes, total.over(axes))
        inputs = [self._value(x, axes) for x in node.inputs]
        if self._is_half and node.op is ops.EXP and all(axes) and node.dtype == float32:
            return self._b.place(ir.apply(ops.EXP2, inputs[0] * math.log2(math.e)))
        return self._elementwise(node, inputs)

    def _whole(self, node: Node, axes: Axes, padding: float, along: Sequence[Axis]) -> Value:
        """With all of `axes`, and `padding` where those that are summed `along` run out."""
        value = self._value(node, axes).over(axes)
        if not padding and (value.inputs[0] if value.op is ir.TRANSPOSE else value).op is ir.LOAD:
            return value  # It was loaded under a mask.
        summed = axes[0] if axes[0] in along else None, axes[1] if axes[1] in along else None
        return ir.where(self._exists(summed), value, ir.const(padding, value.dtype))

    def _product(self, node: Node, axes: Axes, total: Value | None = None) -> Value:
        left, right = node.inputs
        inner = self._axis(left, left.ndim - 1)
        if axes[0] is not self._axis(node, node.ndim - 2):
            left, right = right, left
        dtype = stored_as(left) if stored_as(left) is stored_as(right) else None
        dtype = operand_dtype(node) or dtype
        dtype = dtype if self._group.multiplies_half_floats else None
        a = self._operand(left, (axes[0], inner), inner, dtype)
        c = self._operand(right, (inner, axes[1]), inner, dtype)
        total = total or ir.const(0.0, node.dtype, axes)
        return ir.dot(a, c, total, self._interface.binding.precision)

    def _operand(self, node: Node, axes: Axes, inner: Axis, dtype: DType | None) -> Value:
        """In the 16-bit `dtype`, if there is one."""
        source = build.without_views(node)
        if dtype is not None and source.op is ops.CAST and stored_as(source) is dtype:
            (node,) = source.inputs
        value = self._whole(node, axes, 0, [inner])
        if dtype is None or value.dtype == dtype:
            return value
        return self._elementwise(rounded(node, dtype), [value]).over(axes)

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
