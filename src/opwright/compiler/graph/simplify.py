"""Algebraic clean-up. No rule changes a result, but for the sign of a zero."""

import math

from opwright.ir import build, dtypes, ops
from opwright.ir.node import Node, apply, const
from opwright.ir.rewrite import Rules
from opwright.ir.sizes import estimate

RULES = Rules()
_UNFUSED = {ops.FMA: ops.MUL, ops.FMA0: ops.MUL0}
_UNGUARDED = {ops.MUL0: ops.MUL, ops.FMA0: ops.FMA}


@RULES.on(*(op for op in ops.ALL if op not in (ops.INPUT, ops.CONST)))
def empty_result(node: Node) -> Node | None:
    return const(0, node.dtype, node.shape) if node.size == 0 else None


@RULES.on(ops.REDUCE, *ops.PRODUCTS, ops.PAD)
def empty_operand(node: Node) -> Node | None:
    if all(x.size for x in node.inputs):
        return None
    return node.like(build.identity(node.attr[0], node.dtype) if node.op is ops.REDUCE else 0)


@RULES.on(*ops.SCATTERS)
def empty_scatter(node: Node) -> Node | None:
    base, index, _ = node.inputs
    return base if index.size == 0 else None


@RULES.on(*ops.GRADIENT_MARKERS)
def gradient_marker(node: Node) -> Node:
    return node.inputs[0]


@RULES.on(ops.RESULT)
def result_is_an_operand(node: Node) -> Node | None:
    """So it is for a custom gradient's values, and for what an empty loop carries."""
    (bundle,) = node.inputs
    if bundle.op is ops.CUSTOM or bundle.attr.iterations == 0:
        operand: Node = bundle.inputs[node.attr]
        return operand
    return None


@RULES.on(ops.MUL, ops.MUL0)
def rounding_marker(node: Node) -> Node | None:
    return None if node.attr is None else apply(node.op, *node.inputs)


@RULES.on(ops.ADD, ops.SUB)
def add_zero(node: Node) -> Node | None:
    a, b = node.inputs
    if b.is_const(0):
        return a
    return b if node.op is ops.ADD and a.is_const(0) else None


@RULES.on(ops.MUL, ops.MUL0)
def trivial_factor(node: Node) -> Node | None:
    for factor, other in (node.inputs, node.inputs[::-1]):
        if factor.is_const(1):
            return other
        if factor.is_const(-1):
            return -other
        if factor.is_const(0) and (node.op is ops.MUL0 or not node.is_float):
            return factor
    return None


@RULES.on(ops.FMA, ops.FMA0)
def trivial_fma(node: Node) -> Node | None:
    a, b, addend = node.inputs
    if addend.is_const(0) or any(x.op is ops.CONST and x.attr in (-1, 0, 1) for x in (a, b)):
        return apply(_UNFUSED[node.op], a, b) + addend
    return None


@RULES.on(ops.MUL0, ops.FMA0)
def needless_guard(node: Node) -> Node | None:
    """A finite factor other than zero cannot be either side of 0 x inf."""
    if any(
        x.op is ops.CONST and x.attr != 0 and math.isfinite(estimate(x.attr))
        for x in node.inputs[:2]
    ):
        return apply(_UNGUARDED[node.op], *node.inputs)
    return None


@RULES.on(ops.DIV)
def divide_by_one(node: Node) -> Node | None:
    return node.inputs[0] if node.inputs[1].is_const(1) else None


@RULES.on(ops.NEG)
def negate(node: Node) -> Node | None:
    (x,) = node.inputs
    if x.op is ops.CONST and x.is_float:
        return node.like(-x.attr)
    return x.inputs[0] if x.op is ops.NEG else None


@RULES.on(ops.CAST)
def cast_constant(node: Node) -> Node | None:
    (x,) = node.inputs
    exact = node.is_float and node.dtype not in dtypes.HALF_FLOATS
    value = build.constant_behind(x) if exact else None
    return None if value is None else node.like(value)


@RULES.on(ops.WHERE)
def decided_where(node: Node) -> Node | None:
    condition, if_true, if_false = node.inputs
    if condition.op is ops.CONST:
        return if_true if condition.attr else if_false
    return if_true if if_true is if_false else None


@RULES.on(*ops.STRIDED_VIEWS, ops.PAD)
def view_of_constant(node: Node) -> Node | None:
    (x,) = node.inputs
    if x.op is ops.CONST and (node.op is not ops.PAD or x.attr == 0):
        return node.like(x.attr)
    return None


@RULES.on(*ops.VIEWS)
def merge_views(node: Node) -> Node | None:
    (inner,) = node.inputs
    if inner.op is not node.op:
        return None
    (x,) = inner.inputs
    if node.op is ops.RESHAPE:
        return build.reshape(x, node.shape)
    if node.op is ops.BROADCAST:
        return build.broadcast(x, node.shape)
    if node.op is ops.PERMUTE:
        return build.permute(x, [inner.attr[axis] for axis in node.attr])
    (axis, start, step), (inner_axis, inner_start, inner_step) = node.attr, inner.attr
    if axis != inner_axis:
        return None
    first = inner_start + start * inner_step
    return build.slice_axis(x, axis, first, node.shape[axis], step * inner_step)


@RULES.on(ops.SLICE)
def one_tap(node: Node) -> Node | None:
    (windows,), (axis, tap, _) = node.inputs, node.attr
    if windows.op is not ops.WINDOW or axis != windows.attr.taps or node.shape[axis] != 1:
        return None
    axis, _, stride, dilation = windows.attr
    return build.slice_axis(windows.inputs[0], axis, tap * dilation, node.shape[axis], stride)


@RULES.on(ops.CONCAT)
def flatten_concat(node: Node) -> Node | None:
    pieces: list[Node] = []
    for piece in node.inputs:
        if piece.op is ops.CONCAT and piece.attr == node.attr:
            pieces += piece.inputs
        elif piece.size:
            pieces.append(piece)
    return None if tuple(pieces) == node.inputs else build.concat(pieces, node.attr)
