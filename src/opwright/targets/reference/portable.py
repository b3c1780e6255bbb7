"""Runs a graph as another library's own ops: the way to devices that have no target of ours.

The methods of `OpSet` are NumPy's spellings. Each bridge overrides those that its library lacks.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from opwright.compiler.graph.common_ops import with_common_ops
from opwright.compiler.graph.passes import prepared
from opwright.compiler.graph.records import Record, deliver
from opwright.ir import build, dtypes, ops
from opwright.ir.build import Bounds, Transform
from opwright.ir.dtypes import DType
from opwright.ir.graph import Graph, ordered
from opwright.ir.loops import Loop
from opwright.ir.node import Node, Shape
from opwright.ir.ops import Op

Array = Any


class Portable:
    """A graph that is ready for any `OpSet`."""

    def __init__(self, graph: Graph) -> None:
        self.original = graph
        graph, _, self.records = prepared(graph, [()] * len(graph.inputs))
        self.graph = with_common_ops(graph)

    def run(self, op_set: "OpSet", arrays: Sequence[Array]) -> list[Array]:
        pairs = zip(arrays, self.original.inputs, strict=True)
        inputs = [op_set.as_pairs(array) if x.is_complex else array for array, x in pairs]
        results = op_set.finished(op_set.evaluate(self.graph, inputs))
        if self.records:
            op_set.record(self.records, results[len(self.original.outputs) :])
        pairs = zip(results, self.original.outputs, strict=False)
        return [op_set.from_pairs(array) if y.is_complex else array for array, y in pairs]


class OpSet:
    xp: Any
    NAMES: ClassVar[dict[Op, str]] = {
        **{op: op.name for op in ops.ALL if op.elementwise},
        ops.SUB: "subtract",
        ops.MUL: "multiply",
        ops.DIV: "divide",
        ops.REM: "fmod",
        ops.NEG: "negative",
        ops.MAX: "maximum",
        ops.MIN: "minimum",
        ops.POW: "power",
        ops.LT: "less",
        ops.LE: "less_equal",
        ops.EQ: "equal",
        ops.NE: "not_equal",
        ops.AND: "bitwise_and",
        ops.OR: "bitwise_or",
        ops.XOR: "bitwise_xor",
        ops.SHL: "left_shift",
        ops.SHR: "right_shift",
        ops.ATAN2: "arctan2",
    }

    def evaluate(self, graph: Graph, arrays: Sequence[Array]) -> list[Array]:
        values = {
            x: self.cast(array, x.dtype) for x, array in zip(graph.inputs, arrays, strict=True)
        }
        nodes = [node for node in ordered(graph.results) if node not in values]
        last_user = {
            source: node for node in nodes for source in node.inputs if source not in graph.outputs
        }
        for node in nodes:
            inputs = [values[source] for source in node.inputs]
            if node.op is ops.LOOP:
                values[node] = self._loop(node.attr, inputs)
            else:
                how = self.elementwise if node.op.elementwise else self.structural
                values[node] = self.cast(how(node, *inputs), node.dtype)
            for source in node.inputs:
                if last_user.get(source) is node:
                    values.pop(source, None)
        return [values[node] for node in graph.outputs]

    def elementwise(self, node: Node, *inputs: Array) -> Array:
        op, xp, x = node.op, self.xp, inputs[0]
        if op is ops.STOP_GRADIENT:
            return self.stop_gradient(x)
        if op is ops.CAST or op in ops.GRADIENT_MARKERS:
            return x
        if op is ops.BITCAST:
            return self.bitcast(x, node.dtype)
        if op is ops.CHECK_INDEX:
            bad = (x < node.attr.low) | (x >= node.attr.size)
            x = self.checked(x, bad, node.attr)
            return xp.where(bad, 0, xp.where(x < 0, x + node.attr.size, x))
        if op in (ops.MUL0, ops.FMA0, ops.FMA):
            product = x * inputs[1]
            if op is not ops.FMA:
                product = xp.where((x == 0) | (inputs[1] == 0), 0, product)
            return product if op is ops.MUL0 else product + inputs[2]
        if op in (ops.DIV, ops.REM) and not node.is_float:
            return self._divided(op, *inputs, signed=node.dtype.kind == "i")
        if op in (ops.SINH, ops.COSH):
            return self._hyperbolic(op, x)
        if op is ops.EXP2:  # JAX's own rounds x * log(2) first, and MLX has none.
            return self.function(ops.POW)(self.full((), 2, node.dtype), x)
        if node.dtype == dtypes.boolean and op in _ON_BOOLEANS:
            return x if op is ops.ABS else self.function(_ON_BOOLEANS[op])(*inputs)
        return self.function(op)(*inputs)

    def _hyperbolic(self, op: Op, x: Array) -> Array:
        """Far from 0, PyTorch's own overflow too early and JAX's lose digits."""
        exp, size = self.function(ops.EXP), abs(x)
        is_far = size > 2
        root = exp(size * 0.5)
        half = self.xp.where(is_far, root * 0.5, 1) * root
        far = half + 0.25 / half if op is ops.COSH else (half - 0.25 / half) * self.xp.sign(x)
        return self.xp.where(is_far, far, self.function(op)(x))

    def _divided(self, op: Op, a: Array, b: Array, *, signed: bool) -> Array:
        """As in C, but that 0 and -1, which make some libraries trap, are dealt with first."""
        where = self.xp.where
        safe = where((b == 0) | (b == -1) if signed else b == 0, self.xp.ones_like(b), b)
        rest = self.function(ops.REM)(a, safe)
        quotient = where(b == -1, -a, (a - rest) // safe) if signed else (a - rest) // safe
        return rest if op is ops.REM else where(b == 0, b, quotient)

    def structural(self, node: Node, *inputs: Any) -> Array:
        xp, attr, x = self.xp, node.attr, inputs[0] if inputs else None
        match node.op:
            case ops.CONST:
                return self.full(node.shape, attr, node.dtype)
            case ops.ARRAY:
                return self.constant(attr.array)
            case ops.LIVE:
                return self.live(attr.array)
            case ops.IOTA:
                return self.arange(node.size)
            case ops.RESULT:
                return inputs[0][attr]
            case ops.RESHAPE:
                return xp.reshape(x, node.shape)
            case ops.PERMUTE:
                return self.permute(x, attr)
            case ops.BROADCAST:
                return self.broadcast(x, node.shape)
            case ops.SLICE:
                return self.slice(x, attr[0], attr[1], attr[2], node.shape[attr[0]])
            case ops.PAD:
                axis, before = attr
                after = node.shape[axis] - node.inputs[0].shape[axis] - before
                shapes = ((*node.shape[:axis], n, *node.shape[axis + 1 :]) for n in (before, after))
                head, tail = (self.full(shape, 0, node.dtype) for shape in shapes)
                return self.concat([head, x, tail], axis)
            case ops.CONCAT:
                return self.concat(list(inputs), attr)
            case ops.REDUCE:
                if not node.inputs[0].size:
                    return self.full(node.shape, build.identity(attr[0], node.dtype), node.dtype)
                return self.reduce(x, attr[0], attr[1])
            case ops.CUMSUM:
                return xp.cumsum(x, -1)
            case ops.MATMUL:
                return xp.matmul(*inputs)
            case ops.GATHER:
                return self.gather(x, inputs[1], attr)
            case ops.SCATTER_ADD if node.dtype == dtypes.boolean:
                base, updates = (self.cast(y, dtypes.int32) for y in (x, inputs[2]))
                return self.scatter(base, inputs[1], updates, attr, ops.ADD)
            case ops.SCATTER_ADD | ops.SCATTER_MAX:
                return self.scatter(x, inputs[1], inputs[2], attr, ops.SCATTERS[node.op])
            case ops.ARGSORT:
                return self.argsort(x, attr)
        assert node.op is ops.FFT
        return self._fourier(x, attr) if node.size else self.full(node.shape, 0, node.dtype)

    def _fourier(self, x: Array, transform: Transform) -> Array:
        axis, inverse, length, is_real = transform
        routine = getattr(self.xp.fft, "i" * inverse + "r" * is_real + "fft")
        y = routine(self.from_pairs(x) if inverse or not is_real else x, length, axis)
        y = y if inverse and is_real else self.as_pairs(y)
        return y if inverse else y / length

    def _loop(self, spec: Loop, operands: list[Array]) -> list[Array]:
        assert len(spec.counts) == 1, "only the compiler makes loops over several axes"
        count, end = spec.carried, spec.carried + spec.sliced

        def step(carried: list[Array], slices: list[Array]) -> tuple[list[Array], list[Array]]:
            results = self.evaluate(spec.body, [*carried, *slices, *operands[end:]])
            return results[:count], results[count:]

        carried, stacked = self.scan(step, operands[:count], operands[count:end], spec)
        return [*carried, *stacked]

    # What libraries spell differently.

    def dtype(self, dtype: DType) -> Any:
        return dtype

    def cast(self, x: Array, dtype: DType) -> Array:
        return x if x.dtype == self.dtype(dtype) else x.astype(self.dtype(dtype))

    def bitcast(self, x: Array, dtype: DType) -> Array:
        return x.view(self.dtype(dtype))

    def function(self, op: Op) -> Any:
        return getattr(self.xp, self.NAMES[op])

    def constant(self, array: Any) -> Array:
        return self.xp.asarray(array)

    def live(self, array: Any) -> Array:
        return self.constant(array.copy())

    def full(self, shape: Shape, value: Any, dtype: DType) -> Array:
        return self.xp.broadcast_to(self.constant(np.array(value, dtype)), shape)

    def arange(self, length: int) -> Array:
        return self.xp.arange(length)

    def broadcast(self, x: Array, shape: Shape) -> Array:
        return self.xp.broadcast_to(x, shape)

    def concat(self, pieces: list[Array], axis: int) -> Array:
        return self.xp.concatenate(pieces, axis)

    def permute(self, x: Array, order: Sequence[int]) -> Array:
        return self.xp.transpose(x, order)

    def slice(self, x: Array, axis: int, start: int, step: int, length: int) -> Array:
        stop = start + step * length
        return x[(slice(None),) * axis + (slice(start, stop if stop >= 0 else None, step),)]

    def reduce(self, x: Array, combine: Op, axes: Sequence[int]) -> Array:
        name = {ops.ADD: "sum", ops.MAX: "max", ops.MIN: "min"}[combine]
        return getattr(self.xp, name)(x, axes, keepdims=True)

    def gather(self, table: Array, index: Array, axis: int) -> Array:
        return self.xp.take_along_axis(table, index, axis)

    def scatter(self, base: Array, index: Array, updates: Array, axis: int, combine: Op) -> Array:
        places = [self.arange(n).reshape(n, *[1] * m) for m, n in enumerate(index.shape[::-1])][
            ::-1
        ]
        places[axis] = index
        target = base.at[tuple(places)]
        # MLX calls it `maximum`.
        greatest = getattr(target, "max", None) or target.maximum
        return target.add(updates) if combine is ops.ADD else greatest(updates)

    def argsort(self, x: Array, axis: int) -> Array:
        return self.xp.argsort(x, axis)

    def as_pairs(self, z: Array) -> Array:
        return self.xp.stack([self.xp.real(z), self.xp.imag(z)], -1)

    def from_pairs(self, x: Array) -> Array:
        raise NotImplementedError

    def stop_gradient(self, x: Array) -> Array:
        raise NotImplementedError

    def checked(self, index: Array, bad: Array, bounds: Bounds) -> Array:
        """`index`. If any of it is `bad`, this raises, or else `finished` spoils the results."""
        raise NotImplementedError

    def finished(self, results: list[Array]) -> list[Array]:
        return results

    def record(self, records: Sequence[Record], arrays: Sequence[Array]) -> None:
        deliver(records, [np.array(array) for array in arrays])

    def scan(
        self, step: Callable[..., Any], carried: list[Array], sliced: list[Array], spec: Loop
    ) -> tuple[list[Array], list[Array]]:
        rows, order = [], -1 if spec.reverse else 1
        for n in range(spec.iterations)[::order]:
            carried, row = step(carried, [x[n] for x in sliced])
            rows.append(row)
        return carried, [self.xp.stack(column[::order]) for column in zip(*rows, strict=True)]


_ON_BOOLEANS = {
    ops.ADD: ops.OR,
    ops.MAX: ops.OR,
    ops.MUL: ops.AND,
    ops.MIN: ops.AND,
    ops.ABS: ops.OR,
}
