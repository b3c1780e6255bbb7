"""float16 and bfloat16, which are storage types.

`widen` moves a graph's arithmetic to float32, so that values are rounded only when they are stored
or explicitly cast. `RULES` then spell those conversions in integer arithmetic, for any target.
"""

import math

from opwright.ir import dtypes, ops
from opwright.ir.dtypes import HALF_FLOATS, float32, int16, int32
from opwright.ir.graph import Graph, ordered, set_origin
from opwright.ir.loops import all_nodes, with_body
from opwright.ir.node import Node, bitcast, cast, placeholder, rounded, where
from opwright.ir.rewrite import Rules

RULES = Rules()
GRAPH_RULES = Rules()

_MOVES = ops.VIEWS | {ops.GATHER}
_SIGN, _MAGNITUDE = -(1 << 31), (1 << 31) - 1
# float16 has 13 fewer fraction bits than float32, and an exponent bias that is 112 smaller.
_LOST_BITS, _REBIAS = 13, 112 << 23
_HALF_INFINITY, _HALF_NAN, _HALF_SMALLEST_NORMAL = 0x7C00, 0x7E00, 0x400
_BFLOAT_NAN = 0x7FC0


def widen(graph: Graph, *, inside_loop: bool = False) -> Graph:
    """A loop takes and gives float32, so that long sums of gradients do not stall."""
    if not any(node.dtype in HALF_FLOATS for node in (*graph.inputs, *all_nodes(graph))):
        return graph
    wide: dict[Node, Node] = {}
    narrow: dict[Node, Node] = {}  # What is merely moved stays narrow: a table is never converted.
    if inside_loop:
        wide = {x: placeholder(x.shape, dtypes.widened(x.dtype)) for x in graph.inputs}
    for node in ordered(graph.results):
        if node in wide:
            continue
        if stored := _narrow(node, wide, narrow):
            narrow[node] = stored
        inputs = [wide[source] for source in node.inputs]
        if node.op is ops.BITCAST and (source := node.inputs[0]).dtype in HALF_FLOATS:
            inputs = [narrow.get(source) or rounded(inputs[0], source.dtype)]
        wide[node] = cast(stored, float32) if stored else _wide(node, inputs)
        set_origin(wide[node], node.origin)
    if inside_loop:
        return Graph(tuple(wide[x] for x in graph.inputs), tuple(wide[y] for y in graph.outputs))
    return graph.with_results([narrow.get(y) or rounded(wide[y], y.dtype) for y in graph.results])


def _narrow(node: Node, wide: dict[Node, Node], narrow: dict[Node, Node]) -> Node | None:
    if node.dtype not in HALF_FLOATS:
        return None
    if node.op in ops.GIVEN:
        return node
    if node.op is ops.CAST and node.attr:
        return rounded(cast(wide[node.inputs[0]], float32), node.dtype)
    if node.op is ops.BITCAST:  # `ow.bitcast` goes through integers.
        return node.with_inputs([wide[node.inputs[0]]])
    if node.op in _MOVES and node.inputs[0] in narrow:
        return node.with_inputs([narrow[node.inputs[0]], *(wide[x] for x in node.inputs[1:])])
    return None


def _wide(node: Node, inputs: list[Node]) -> Node:
    dtype = dtypes.widened(node.dtype)
    if node.op is ops.LOOP:
        return with_body(node, lambda body: widen(body, inside_loop=True), inputs)
    if node.op is ops.CAST:
        return cast(inputs[0], dtype)
    if node.op in (ops.RESULT, ops.INPUT):
        return node.with_inputs(inputs) if inputs else node
    return Node(node.op, tuple(inputs), node.shape, dtype, node.attr)


@GRAPH_RULES.on(ops.MATMUL)
def narrow_operands(node: Node) -> Node | None:
    """A matmul kernel reads them as they are stored, and adds up in float32."""
    stored = tuple(x.inputs[0] for x in node.inputs if x.op is ops.CAST)
    is_narrow = (
        len(stored) == 2 and stored[0].dtype == stored[1].dtype and stored[0].dtype in HALF_FLOATS
    )
    return (
        Node(ops.MATMUL, stored, node.shape, float32)
        if is_narrow and node.dtype == float32
        else None
    )


@RULES.on(ops.CAST)
def convert(node: Node) -> Node | None:
    (x,) = node.inputs
    if x.dtype in HALF_FLOATS:
        bits = cast(bitcast(x, int16), int32)
        return bitcast(bits << 16 if x.dtype == dtypes.bfloat16 else _from_float16(bits), float32)
    if node.dtype in HALF_FLOATS:
        bits = _to_bfloat16(x) if node.dtype == dtypes.bfloat16 else _to_float16(x)
        return bitcast(cast(bits, int16), node.dtype)
    return None


def _rounded_off(bits: Node, count: int) -> Node:
    """`bits` without its last `count`, where a half goes to the even neighbour."""
    return (bits + ((bits >> count) & 1) + ((1 << count - 1) - 1)) >> count


def _to_bfloat16(x: Node) -> Node:
    return where(x.differs(x), _BFLOAT_NAN, _rounded_off(bitcast(x, int32), 16))


def _to_float16(x: Node) -> Node:
    bits, size = bitcast(x, int32), abs(x)
    normal = _rounded_off((bits & _MAGNITUDE) - _REBIAS, _LOST_BITS)
    # Beside one half, float32's last place is float16's smallest step, so adding it rounds.
    subnormal = bitcast(size + 0.5, int32) & 0xFFFF
    finite = where(size < 2.0**-14, subnormal, normal)
    special = where(size <= math.inf, normal.like(_HALF_INFINITY), _HALF_NAN)
    return where(size < 2.0**16, finite, special) | (bits & _SIGN) >> 16


def _from_float16(bits: Node) -> Node:
    size = bits & 0x7FFF
    normal = (size << _LOST_BITS) + _REBIAS
    subnormal = bitcast(cast(size, float32) * 2.0**-24, int32)
    large = where(size < _HALF_INFINITY, normal, normal + _REBIAS)
    return where(size < _HALF_SMALLEST_NORMAL, subnormal, large) | bits & _SIGN
