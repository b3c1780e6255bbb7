"""Products of 16-bit values, for tensor cores or pairs: their operands are rounded, as in PyTorch.

before:  matmul[bfloat16](gelu(h), cast(v))
after:   matmul(round(gelu(h)), v)
"""

from opwright.compiler.graph.operands import COPY, PROLOGUE
from opwright.compiler.traits import Costs
from opwright.ir import ops
from opwright.ir.build import without_views
from opwright.ir.dtypes import HALF_FLOATS, DType, float16, float32
from opwright.ir.graph import Graph, ordered
from opwright.ir.node import Node, cast, rounded
from opwright.ir.rewrite import Rules

RULES, FOR_PAIRS, FOR_TENSOR_CORES = Rules(), Rules(), Rules()

_MOVES = ops.STRIDED_VIEWS | {ops.PAD, COPY, PROLOGUE}


def operand_dtype(x: Node) -> DType | None:
    """The 16-bit dtype of a matmul that `half_precision.py` has marked."""
    return x.attr.operands if x.op is ops.MATMUL and x.attr else None


def is_half_product(x: Node) -> bool:
    return operand_dtype(x) is not None


def stored_as(x: Node) -> DType | None:
    """The 16-bit dtype from which it was only widened and moved."""
    while x.op in _MOVES:
        (x,) = x.inputs
    if x.op is ops.CONCAT:  # A short axis, such as a small batch, may have been taken apart.
        first, *others = map(stored_as, x.inputs)
        return first if all(other is first for other in others) else None
    is_widened = x.op is ops.CAST and x.inputs[0].dtype in HALF_FLOATS
    return x.inputs[0].dtype if is_widened else None


def narrowed(x: Node, dtype: DType) -> Node:
    """It is rounded before it is moved, so that a value and its transpose share one copy."""
    if x.op in _MOVES or (x.op is ops.CONCAT and stored_as(x) is dtype):
        inputs = tuple(narrowed(source, dtype) for source in x.inputs)
        return Node(x.op, inputs, x.shape, dtype, x.attr, x.origin)
    return x.inputs[0] if stored_as(x) is dtype else rounded(x, dtype)


def as_rounded(x: Node, dtype: DType) -> Node:
    return cast(narrowed(x, dtype), float32)


def round_operands(graph: Graph) -> Graph:
    def replaced(node: Node, copy: Node) -> Node:
        if (dtype := operand_dtype(node)) is None:
            return copy
        return copy.with_inputs([as_rounded(x, dtype) for x in copy.inputs])

    return graph.rebuilt(replaced) if any(map(is_half_product, ordered(graph.results))) else graph


def rules(costs: Costs) -> Rules:
    return FOR_TENSOR_CORES if costs.half_side else FOR_PAIRS if costs.halves else RULES


@RULES.on(ops.MATMUL, ops.GROUPED_MATMUL)
def narrow_operands(node: Node) -> Node | None:
    """A matmul kernel reads them as they are stored, and adds up in float32."""
    is_stored = all(without_views(x).op in (ops.CAST, ops.CONCAT) for x in node.inputs[:2])
    return narrow_windows(node) if is_stored else None


@FOR_PAIRS.on(ops.MATMUL, ops.GROUPED_MATMUL)
def narrow_half_product(node: Node) -> Node | None:
    """Pairs take a subnormal for 0, as in PyTorch. A float32 product of bfloat16 must not."""
    is_safe = is_half_product(node) or stored_as(node.inputs[0]) is float16
    return narrow_operands(node) if is_safe else None


@FOR_TENSOR_CORES.on(ops.MATMUL, ops.GROUPED_MATMUL)
def narrow_windows(node: Node) -> Node | None:
    """Also through views, padding and a prologue."""
    dtype, other = map(stored_as, node.inputs[:2])
    if dtype is None or dtype is not other or node.inputs[0].dtype != float32:
        return None
    return node.with_inputs([*(narrowed(x, dtype) for x in node.inputs[:2]), *node.inputs[2:]])
