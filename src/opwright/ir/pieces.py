"""Computes one piece of a joined value without joining it."""

from collections.abc import Container, Sequence
from functools import partial, reduce

from opwright.ir import build, ops
from opwright.ir.node import Node, apply

_MOST_SEARCHED = 64


def piece_alone(view: Node, opaque: Container[Node]) -> Node | None:
    """`f(concat(a, b))[..., :len(a)]` with no concat, as for a softmax with a sink."""
    (axis, start, step), nearby = view.attr, list(view.inputs)
    for x in nearby:
        nearby += x.inputs if x.op.elementwise and len(nearby) < _MOST_SEARCHED else ()
    joined = next((x for x in nearby if x.op is ops.CONCAT and x.attr == axis), None)
    places = [(at, x.shape[axis]) for at, x in build.placed_pieces(joined)] if joined else []
    if not joined or step != 1 or (start, view.shape[axis]) not in places:
        return None
    pieces: dict[Node, Sequence[Node]] = {joined: joined.inputs}
    whole: dict[Node, Node] = {}

    def piece(x: Node, n: int) -> Node:
        if x in pieces:
            return pieces[x][n]
        x, shape = whole.get(x, x), build.resized(x.shape, axis, places[n][1])
        is_even = x.op is ops.BROADCAST and x.inputs[0].shape[axis] == 1 and x not in opaque
        return (
            build.broadcast(x.inputs[0], shape)
            if is_even
            else build.slice_axis(x, axis, *places[n])
        )

    later = list(view.inputs)
    for x in later:
        later += [y for y in x.inputs if y.serial > joined.serial and y not in later]
        if len(later) > _MOST_SEARCHED:
            return None
    for x in sorted(set(later) - {joined}, key=lambda x: x.serial):
        if pieces.keys().isdisjoint(x.inputs):
            if not whole.keys().isdisjoint(x.inputs):
                whole[x] = x.with_inputs([whole.get(y, y) for y in x.inputs])
        elif x.op.elementwise:
            given = (tuple(piece(y, n) for y in x.inputs) for n in range(len(places)))
            pieces[x] = [Node(x.op, y, y[0].shape, x.dtype, x.attr, x.origin) for y in given]
        elif x.op is ops.REDUCE and x.attr[1] == (axis,):
            parts = (build.reduce(y, *x.attr) for y in pieces[x.inputs[0]])
            whole[x] = reduce(partial(apply, x.attr[0]), parts)
        else:
            return None
    # The derivative of a maximum in parts would share out ties in another way.
    peaks = (x for x in whole if x.op is ops.REDUCE and x.attr[0] is not ops.ADD)
    stopped = {x.inputs[0] for x in later if x.op is ops.STOP_GRADIENT}
    if any(x in opaque for x in (*pieces, *whole)) or not stopped.issuperset(peaks):
        return None
    return piece(view.inputs[0], places.index((start, view.shape[axis])))
