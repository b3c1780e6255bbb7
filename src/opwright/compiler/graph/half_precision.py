"""float16 and bfloat16, which are storage types.

`widen` moves a graph's arithmetic to float32, so that values are rounded only when they are stored
or explicitly cast.
"""

from opwright.compiler.graph.half_products import as_rounded, narrowed, stored_as
from opwright.compiler.traits import Costs
from opwright.ir import dtypes, ops
from opwright.ir.build import Precision
from opwright.ir.convolution import Role, arrays_of, multiplications
from opwright.ir.dtypes import HALF_FLOATS, float32
from opwright.ir.graph import Graph, ordered, set_origin
from opwright.ir.loops import all_nodes, with_body
from opwright.ir.node import Node, cast, placeholder, rounded
from opwright.ir.sizes import estimate

_MOVES = ops.VIEWS | {ops.GATHER}


def widen(graph: Graph, costs: Costs, *, inside_loop: bool = False) -> Graph:
    """A loop takes and gives float32, so that long sums of gradients do not stall.

    Where a product gains by it, its operands are rounded, or marked to be so later.
    """
    if not any(node.dtype in HALF_FLOATS for node in (*graph.inputs, *all_nodes(graph))):
        return graph
    wide: dict[Node, Node] = {}
    narrow: dict[Node, Node] = {}  # What is merely moved stays narrow: a table is never converted.
    if inside_loop:
        wide = {x: placeholder(x.shape, dtypes.widened(x.dtype)) for x in graph.inputs}
    nodes = ordered(graph.results)
    sees_bits = any(node.op is ops.BITCAST for node in nodes)
    for node in nodes:
        if node in wide:
            continue
        if stored := (sees_bits and _copied(node, wide, narrow)) or _narrow(node, wide, narrow):
            narrow[node] = stored
        inputs = [wide[source] for source in node.inputs]
        if node.op is ops.BITCAST and (source := node.inputs[0]).dtype in HALF_FLOATS:
            inputs = [narrow.get(source) or rounded(inputs[0], source.dtype)]
        wide[node] = cast(stored, float32) if stored else _wide(node, inputs, costs)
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
    if node.op in ops.GRADIENT_MARKERS or (
        node.op is ops.CAST and node.inputs[0].dtype == node.dtype
    ):
        return narrow.get(node.inputs[0])
    if node.op in _MOVES and node.inputs[0] in narrow:
        return node.with_inputs([narrow[node.inputs[0]], *(wide[x] for x in node.inputs[1:])])
    return None


def _copied(node: Node, wide: dict[Node, Node], narrow: dict[Node, Node]) -> Node | None:
    """A trip through float32 would change the bits of a NaN, which may be packed data."""
    if node.op in (ops.CONCAT, ops.WHERE) and narrow.keys() >= set(
        node.inputs[node.op is ops.WHERE :]
    ):
        return node.with_inputs([narrow.get(x) or wide[x] for x in node.inputs])
    return None


def _gains_by_rounding(product: Node, operands: list[Node], costs: Costs) -> bool:
    """A core saves half of the multiplications, and may spend a kernel on each operand."""
    if product.dtype.name not in costs.halves:
        return False
    if product.op is not ops.CONVOLVE and all(stored_as(x) is product.dtype for x in operands[:2]):
        return True
    return not costs.is_native or estimate(multiplications(product)) / 2 > 2 * costs.step


def _wide(node: Node, inputs: list[Node], costs: Costs) -> Node:
    dtype = dtypes.widened(node.dtype)
    if node.op is ops.LOOP:
        if node.attr.carried:  # A recurrence would round its weights in every step.
            costs = costs._replace(halves=())
        return with_body(node, lambda body: widen(body, costs, inside_loop=True), inputs)
    if node.op in ops.PRODUCTS and _gains_by_rounding(node, inputs, costs):
        if node.op is ops.MATMUL:
            is_outer = inputs[0].shape[-1] == 1  # Tensor cores have nothing to add up.
            precision = None if is_outer else Precision(operands=node.dtype)
            return Node(node.op, tuple(inputs), node.shape, dtype, precision)
        is_depthwise = node.op is ops.CONVOLVE and arrays_of(node)[Role.FILTER].shape[1] == 1
        # These two have no attr to spare. On a core, operands in 16 bits are their mark.
        convert = narrowed if costs.is_native else as_rounded
        inputs[:2] = inputs[:2] if is_depthwise else [convert(x, node.dtype) for x in inputs[:2]]
    if node.op is ops.CAST:
        return cast(inputs[0], dtype)
    if node.op in (ops.RESULT, ops.INPUT):
        return node.with_inputs(inputs) if inputs else node
    return Node(node.op, tuple(inputs), node.shape, dtype, node.attr)
