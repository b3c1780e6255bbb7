"""Replaces each complex value by two real ones. In memory they are a last axis of length 2."""

from opwright.ir import build, dtypes, ops
from opwright.ir.build import without_reshapes
from opwright.ir.graph import Graph, ordered, set_origin
from opwright.ir.loops import all_nodes, with_body
from opwright.ir.node import Node, parts, placeholder
from opwright.ir.strides import Strides

_Parts = tuple[Node, ...]
"""One node for a real value, and two for a complex one."""


def real_strides(node: Node, strides: Strides) -> Strides:
    return (*(2 * stride for stride in strides), 1) if node.is_complex else strides


def as_real(graph: Graph) -> Graph:
    if not any(node.is_complex for node in (*graph.inputs, *all_nodes(graph))):
        return graph
    inputs = [
        placeholder((*x.shape, 2), dtypes.real_of(x.dtype)) if x.is_complex else x
        for x in graph.inputs
    ]
    new = {x: _unpacked(x, packed) for x, packed in zip(graph.inputs, inputs, strict=True)}
    for node in ordered(graph.results):
        if node not in new:
            new[node] = _split(node, [new[source] for source in node.inputs])
            for part in new[node]:
                set_origin(part, node.origin)
    real = Graph(tuple(inputs), graph.outputs, graph.updates, graph.effects)
    return real.with_results([_packed(new[node]) for node in graph.results])


def _packed(split: _Parts) -> Node:
    if len(split) == 1:
        return split[0]
    real, imag = (without_reshapes(part) for part in split)
    if real.op is imag.op is ops.SLICE and real.inputs == imag.inputs:
        (whole,), last = real.inputs, split[0].ndim
        if (whole.shape, real.attr, imag.attr) == (
            (*split[0].shape, 2),
            (last, 0, 1),
            (last, 1, 1),
        ):
            return whole
    return build.concat([build.reshape(x, (*x.shape, 1)) for x in split], split[0].ndim)


def _unpacked(model: Node, packed: Node) -> _Parts:
    if not model.is_complex:
        return (packed,)
    return tuple(
        build.reshape(build.slice_axis(packed, model.ndim, n, 1), model.shape) for n in (0, 1)
    )


def _split(node: Node, inputs: list[_Parts]) -> _Parts:
    dtype = dtypes.real_of(node.dtype)
    match node.op:
        case ops.COMPLEX:
            return inputs[0][0], inputs[1][0]
        case ops.REAL | ops.IMAG:
            return (inputs[0][node.op is ops.IMAG],)
        case ops.LOOP:
            return (with_body(node, as_real, [_packed(split) for split in inputs]),)
        case ops.FFT:
            shape = node.shape + (2,) * node.is_complex
            return _unpacked(node, Node(ops.FFT, (_packed(inputs[0]),), shape, dtype, node.attr))
        case ops.RESULT:
            return _unpacked(node, node.with_inputs(inputs[0]))
    if not node.is_complex:
        return (node.with_inputs([split[0] for split in inputs]) if inputs else node,)
    match node.op:
        case ops.CONST:
            return parts(node)
        case ops.ARRAY:
            return build.array(node.attr.array.real), build.array(node.attr.array.imag)
    # What is left is linear, and acts on each part alone. Indices and conditions serve both.
    return tuple(
        Node(
            node.op, tuple(split[n % len(split)] for split in inputs), node.shape, dtype, node.attr
        )
        for n in (0, 1)
    )
