"""Runs the loop IR in NumPy, one instruction after another. It checks every access's bounds."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opwright.compiler.loops import ir
from opwright.compiler.loops.ir import SCALAR, For, Function, Instruction, Monoid, Value
from opwright.compiler.schedule.kernel import LDEXP, LIBRARY
from opwright.ir import ops
from opwright.ir.dtypes import Scalar
from opwright.targets.reference.evaluator import ELEMENTWISE, Array

_ELEMENTWISE: dict[ops.Op, Any] = ELEMENTWISE | {
    ir.QUOTIENT: np.floor_divide,
    ir.MODULO: np.remainder,
    LDEXP: np.ldexp,
    # The reduction of an angle relies on the product not being rounded.
    ops.FMA: lambda a, b, c: np.longdouble(a) * b + c,
}


class Pointer(NamedTuple):
    """Into a flat array, since an offset may be negative."""

    array: Array
    start: int = 0


def interpret(
    function: Function, memories: Mapping[str, Pointer], arguments: Mapping[str, Scalar]
) -> None:
    """Memories and arguments are given by name."""
    with np.errstate(all="ignore"):
        _Interpreter(memories, arguments).run(function.body)


def _elementwise(value: Value, inputs: list[Array]) -> Array:
    if value.op is ops.CONST:
        return np.array(value.attr, value.dtype)
    if value.op is ops.BITCAST:
        return inputs[0].view(value.dtype)
    if value.op is LIBRARY:
        wanted, usual, *operands = inputs
        return np.where(wanted, getattr(np, value.attr)(*operands), usual)
    found = inputs[0] if value.op in (ops.CAST, ir.SPLAT) else _ELEMENTWISE[value.op](*inputs)
    return np.asarray(found).astype(value.dtype)


def _combined(monoid: Monoid, a: Sequence[Array], b: Sequence[Array]) -> list[Array]:
    return monoid.applied([*a, *b], _elementwise)


class _Interpreter:
    def __init__(self, memories: Mapping[str, Pointer], arguments: Mapping[str, Scalar]) -> None:
        self._memories, self._arguments = dict(memories), arguments
        self._values: dict[Value, Any] = {}

    def _get(self, value: Value) -> Any:
        """A tile has two axes, of length 1 where it has none."""
        found = _elementwise(value, []) if value.op is ops.CONST else self._values[value]
        is_whole = value.axes == SCALAR or isinstance(found, list)
        return found if is_whole else np.broadcast_to(found, value.shape)

    def run(self, body: Sequence[Instruction]) -> None:
        for instruction in body:
            if isinstance(instruction, Value):
                inputs = [self._get(x) for x in instruction.inputs]
                self._values[instruction] = self._result(instruction, inputs)
            else:
                self._block(instruction)

    def _block(self, block: For | ir.If) -> None:
        carried = [self._get(carry.initial) for carry in block.carries]
        if isinstance(block, For):
            positions = range(self._get(block.start), self._get(block.axis.extent), block.step)
        else:
            positions = range(int(self._get(block.condition)))
        for position in positions:
            if isinstance(block, For):
                self._values[block.position] = np.array(position, block.position.dtype)
            self._values.update(zip((x.inside for x in block.carries), carried, strict=True))
            self.run(block.body)
            carried = [self._get(carry.following) for carry in block.carries]
        self._values.update(zip((x.final for x in block.carries), carried, strict=True))

    def _result(self, value: Value, inputs: list[Any]) -> Any:
        match value.op:
            case ir.ARGUMENT:
                return np.array(self._arguments[value.attr.name], value.dtype)
            case ir.POSITION:
                return np.arange(ir.length_of(value.attr), dtype=value.dtype).reshape(value.shape)
            case ir.ALLOCATE:
                # As floats these are NaN, so a read of what was never written shows.
                unwritten = np.full(int(inputs[0]) * value.dtype.itemsize, 0xFF, np.uint8)
                self._memories[value.attr.name] = Pointer(unwritten.view(value.dtype))
            case ir.LOAD | ir.STORE:
                return self._access(value, inputs)
            case ir.TRANSPOSE:
                return inputs[0].T
            case ir.LAST:
                return self._shaped(
                    inputs[0].take(-1, value.inputs[0].axes.index(value.attr)), value
                )
            case ir.REDUCE | ir.SCAN:
                return self._along(value, inputs)
            case ir.RESULT:
                return inputs[0][value.attr]
            case ir.DOT:
                return inputs[2] + inputs[0].astype(value.dtype) @ inputs[1].astype(value.dtype)
            case op if op not in ir.EFFECTS:
                return _elementwise(value, inputs)
        return None

    def _shaped(self, array: Array, value: Value) -> Array:
        return array.reshape(() if value.axes == SCALAR else value.shape)

    def _along(self, value: Value, tiles: list[Array]) -> list[Array]:
        axis, monoid = value.attr
        side = value.inputs[0].axes.index(axis)
        items = [np.moveaxis(tile, side, 0) for tile in tiles]
        if value.op is ir.REDUCE:
            while (half := len(items[0]) // 2) > 0:
                items = _combined(monoid, [x[:half] for x in items], [x[half:] for x in items])
            return [self._shaped(x, value) for x in items]
        running = [[x[0] for x in items]]
        for n in range(1, len(items[0])):
            running.append(_combined(monoid, running[-1], [x[n] for x in items]))
        return [np.stack(column, side) for column in zip(*running, strict=True)]

    def _access(self, value: Value, inputs: list[Array]) -> Array:
        (array, start), (offset, down, across, mask, *stored) = (
            self._memories[value.attr.memory.name],
            inputs,
        )
        rows, columns = np.indices(value.shape)
        index = start + value.attr.displacement + rows * down + columns * across + offset
        mask = np.broadcast_to(mask, value.shape)
        index = index[mask]
        if index.size and not 0 <= index.min() <= index.max() < array.size:
            raise IndexError(f"A {value.op} goes outside {value.attr.memory.name}.")
        result = np.zeros(value.shape, value.dtype)
        if not stored:
            result[mask] = array[index]
        elif value.attr.combine:
            ELEMENTWISE[value.attr.combine].at(
                array, index, np.broadcast_to(stored[0], value.shape)[mask]
            )
        else:
            array[index] = np.broadcast_to(stored[0], value.shape)[mask]
        return self._shaped(result, value)
