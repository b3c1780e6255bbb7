"""From an index to an address: an offset, a displacement, and a stride along each axis of a tile.

    before:  load x[(first + rows) * width + 16 + lanes]
    after:   load x[first * width + 16 + rows * width + lanes * 1]

A stride of 1 is then a vector load, and a short one a shuffle. What is not linear in the tile's
positions stays in the offset, and is a gather.
"""

from collections.abc import Sequence
from typing import NamedTuple

from opwright.compiler.loops import ir
from opwright.compiler.loops.ir import SCALAR, Value
from opwright.compiler.loops.variation import STRIDED
from opwright.compiler.schedule import kernel as k
from opwright.compiler.schedule.kernel import Kernel
from opwright.ir import ops
from opwright.ir.dtypes import DType, Scalar
from opwright.ir.node import Node, apply, cast, const
from opwright.ir.rewrite import Rules, rewrite


class Address(NamedTuple):
    offset: Value
    displacement: int
    row_stride: Value
    column_stride: Value


def split(index: Value, known: dict[Value, Address]) -> Address:
    """With the parts that are `known`, accesses at one index share their arithmetic."""
    if index not in known:
        known[index] = _split(index, known)
    return known[index]


def _split(index: Value, known: dict[Value, Address]) -> Address:
    if index.op is ops.ADD and index.inputs[1].op is ops.CONST:
        offset, displacement, down, across = split(index.inputs[0], known)
        return Address(offset, displacement + index.inputs[1].attr, down, across)
    zero = index.like(0)
    if index.op is ops.CONST:
        return Address(zero, index.attr, zero, zero)
    if index.op is ir.SPLAT:
        return split(index.inputs[0], known)
    if index.op is ir.POSITION and index.axes != SCALAR:
        one = index.like(1)
        return Address(zero, 0, one, zero) if index.axes[0] else Address(zero, 0, zero, one)
    if index.op is ops.ADD and index.axes != SCALAR:
        a, b = (split(x, known) for x in index.inputs)
        strides = a.row_stride + b.row_stride, a.column_stride + b.column_stride
        return Address(a.offset + b.offset, a.displacement + b.displacement, *strides)
    if index.op is ops.MUL and index.axes != SCALAR:
        factor, tile = sorted(index.inputs, key=lambda x: x.axes != SCALAR)
        if factor.axes == SCALAR and (parts := split(tile, known)).offset is not tile:
            strides = parts.row_stride * factor, parts.column_stride * factor
            return Address((parts.offset + parts.displacement) * factor, 0, *strides)
    return Address(index, 0, zero, zero)


def digits(flat: Value, lengths: Sequence[Value]) -> list[Value]:
    """The position on each of some nested axes, outermost first. The first length is not read."""
    found = []
    for length in reversed(lengths[1:]):
        found.append(flat % length)
        flat //= length
    return [flat, *reversed(found)]


def narrow_offsets(kernel: Kernel, params: Sequence[tuple[Scalar, DType]], dtype: DType) -> Kernel:
    """Positions and offsets in `dtype`. A stride of 1 becomes a constant, which allows vectors."""
    narrow: dict[Node, Node] = {}

    def offset(node: Node) -> Node:
        if node not in narrow:
            if node.op in (ops.ADD, ops.MUL):
                narrow[node] = apply(node.op, *map(offset, node.inputs))
            elif node.op is ops.CONST:
                narrow[node] = const(node.attr, dtype)
            elif node.op is k.PARAM and params[node.attr][0] == 1:
                narrow[node] = const(1, dtype)
            elif node.op is ops.CAST and node.inputs[0].dtype == dtype:
                narrow[node] = node.inputs[0]
            else:
                narrow[node] = cast(node, dtype)
        return narrow[node]

    new: dict[Node, Node] = {}
    for node in kernel.nodes:
        inputs = [new[source] for source in node.inputs]
        if node.op in STRIDED:
            inputs[:2] = map(offset, inputs[:2])
        if node.op in (k.ROW, k.COLUMN, k.LANE, k.CHUNK):
            new[node] = cast(Node(node.op, (), (), dtype, node.attr), node.dtype)
        else:
            new[node] = node.with_inputs(inputs) if inputs else node
    return kernel.with_effects(rewrite([new[x] for x in kernel.effects], Rules()))
