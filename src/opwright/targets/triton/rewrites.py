"""What a GPU wants changed: in the graph before it is planned, and in each kernel afterwards."""

import numpy as np

from opwright.compiler.graph import half_precision, simplify
from opwright.compiler.loops import vector_math
from opwright.compiler.loops.variation import STRIDED
from opwright.compiler.schedule import kernel as k
from opwright.compiler.schedule.kernel import Kernel, Launch
from opwright.compiler.traits import Traits
from opwright.ir import build, dtypes, ops
from opwright.ir.dtypes import DType
from opwright.ir.node import Node, apply, cast, const, where
from opwright.ir.rewrite import Rules, rewrite

_GRAPH_RULES = Rules()
_KERNEL_RULES = Rules(vector_math.RULES)
_KERNEL_RULES.on(ops.MUL)(simplify.trivial_factor)

TRAITS = Traits(
    fewest_chunk_rows=16,
    chunk_elements=4096,
    tile_elements=1 << 20,
    most_row_reductions=24,
    first_rules=Rules(),
    last_rules=_GRAPH_RULES,
)
"""Short chunks give thousands of rows enough programs, and large tiles need few launches."""


@_GRAPH_RULES.on(ops.SCATTER_ADD)
def scatter_of_bytes(node: Node) -> Node | None:
    """There are no atomic additions of fewer than 32 bits."""
    if node.dtype.itemsize >= 4:
        return None
    base, index, updates = node.inputs
    base, updates = (cast(x, dtypes.int32) for x in (base, updates))
    return cast(build.scatter_add(base, index, updates, node.attr), node.dtype)


@_KERNEL_RULES.on(ops.CAST)
def bfloat16_cast(node: Node) -> Node | None:
    """Triton's interpreter would cut the digits off, and not round them."""
    return (
        half_precision.convert(node)
        if dtypes.bfloat16 in (node.dtype, node.inputs[0].dtype)
        else None
    )


@_KERNEL_RULES.on(ops.ROUND)
def round_to_even(node: Node) -> Node:
    (x,) = node.inputs
    whole_from = 2.0 ** np.finfo(x.dtype).nmant
    size = where(abs(x) < whole_from, abs(x) + whole_from - whole_from, abs(x))
    return vector_math.with_sign_of(size, x)


@_KERNEL_RULES.on(ops.MAX, ops.MIN)
def extreme(node: Node) -> Node:
    a, b = node.inputs
    takes_a = b < a if node.op is ops.MAX else a < b
    return where(takes_a | a.differs(a) if a.is_float else takes_a, a, b)


@_KERNEL_RULES.on(ops.ADD, ops.MUL, ops.SUB)
def boolean_arithmetic(node: Node) -> Node | None:
    meaning = {ops.ADD: ops.OR, ops.MUL: ops.AND, ops.SUB: ops.XOR}
    return apply(meaning[node.op], *node.inputs) if node.dtype == dtypes.boolean else None


@_KERNEL_RULES.on(ops.LT, ops.LE)
def boolean_order(node: Node) -> Node | None:
    is_boolean = node.inputs[0].dtype == dtypes.boolean
    return apply(node.op, *(cast(x, dtypes.int32) for x in node.inputs)) if is_boolean else None


def prepared(launch: Launch, offsets: DType) -> Kernel:
    """The kernel in ops that Triton has, with its positions and offsets in the dtype `offsets`."""
    kernel, narrow = launch.kernel, dict[Node, Node]()

    def offset(node: Node) -> Node:
        """A stride of 1 becomes a literal, by which Triton knows that neighbours lie together."""
        if node not in narrow:
            if node.op in (ops.ADD, ops.MUL):
                narrow[node] = apply(node.op, *map(offset, node.inputs))
            elif node.op is ops.CONST:
                narrow[node] = const(node.attr, offsets)
            elif node.op is k.PARAM and launch.params[node.attr][0] == 1:
                narrow[node] = const(1, offsets)
            elif node.op is ops.CAST and node.inputs[0].dtype == offsets:
                narrow[node] = node.inputs[0]
            else:
                narrow[node] = cast(node, offsets)
        return narrow[node]

    new: dict[Node, Node] = {}
    for node in kernel.nodes:
        inputs = [new[source] for source in node.inputs]
        if node.op in STRIDED:
            inputs[:2] = map(offset, inputs[:2])
        if node.op in (k.ROW, k.COLUMN, k.LANE, k.CHUNK):
            new[node] = cast(Node(node.op, (), (), offsets, node.attr), node.dtype)
        else:
            new[node] = node.with_inputs(inputs) if inputs else node
    return kernel.with_effects(rewrite([new[x] for x in kernel.effects], _KERNEL_RULES))
