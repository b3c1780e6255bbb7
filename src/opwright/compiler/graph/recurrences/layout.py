"""Turns a state whose last axis is short and summed over, so that vectors run along the other.

    before:  state (batch, 1536, 16);  y = sum(state * c, axis=2)
    after:   state (batch, 16, 1536);  y = sum(state * c, axis=1)

This comes before differentiation, so that the states kept for the backward pass are turned too.
"""

from dataclasses import replace

from opwright.ir import build, ops
from opwright.ir.build import transpose_matrices as turned
from opwright.ir.graph import ordered
from opwright.ir.loops import Loop
from opwright.ir.node import Bundle, Node, placeholder

_LONGEST_TURNED = 32
_LEAST_RATIO = 4


def with_long_axis_last(node: Bundle) -> tuple[Bundle, set[int]]:
    """An equal loop, and the positions of its results whose last two axes are exchanged."""
    spec: Loop = node.attr
    body = spec.body
    state = max(body.inputs[: spec.carried], key=lambda x: x.size, default=None)
    if not state or state.ndim < 2 or body.effects:
        return node, set()
    *_, long, short = state.shape

    def fits(x: Node) -> bool:
        return x.shape[-2:] == (long, short)

    nodes = ordered(body.outputs)
    users = [x for x in nodes if any(map(fits, x.inputs))]
    is_summed = any(x.op is ops.REDUCE and x.shape[-1] == 1 for x in users)
    is_plain = all(
        x.op.elementwise or x.op in (ops.REDUCE, ops.BROADCAST, ops.RESHAPE) for x in users
    )
    if not (is_summed and is_plain and 1 < short <= min(_LONGEST_TURNED, long // _LEAST_RATIO)):
        return node, set()

    inputs = [placeholder(turned(x).shape, x.dtype) if fits(x) else x for x in body.inputs]
    new = dict(zip(body.inputs, inputs, strict=True))  # Those that fit are held turned.

    def upright(x: Node) -> Node:
        return turned(new[x]) if fits(x) else new[x]

    def across(x: Node) -> Node:
        return new[x] if fits(x) else turned(new[x])

    for x in (x for x in nodes if x not in new):
        if x.op is ops.REDUCE and fits(x.inputs[0]):
            exchanged = {x.ndim - 1: x.ndim - 2, x.ndim - 2: x.ndim - 1}
            found = build.reduce(
                new[x.inputs[0]], x.attr[0], [exchanged.get(n, n) for n in x.attr[1]]
            )
            new[x] = found if fits(x) else turned(found)
        elif fits(x) and (x.op.elementwise or x.op in (ops.BROADCAST, ops.CONST)):
            sources = tuple(map(across, x.inputs))
            new[x] = Node(x.op, sources, turned(x).shape, x.dtype, x.attr, x.origin)
        else:
            found = x.with_inputs(list(map(upright, x.inputs))) if x.inputs else x
            new[x] = turned(found) if fits(x) else found
    operands = [turned(y) if fits(x) else y for x, y in zip(body.inputs, node.inputs, strict=True)]
    changed = replace(body, inputs=tuple(inputs), outputs=tuple(new[y] for y in body.outputs))
    exchanged_results = {n for n, y in enumerate(body.outputs) if fits(y)}
    return replace(spec, body=changed).over(operands, node.origin), exchanged_results
