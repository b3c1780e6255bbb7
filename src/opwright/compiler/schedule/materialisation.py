"""Chooses the values to materialise: those that are computed once, under a name of their own.

Every other value is inlined into its users and computed again by each. A materialised value is not
always stored: when all its users fuse with it, it stays in registers.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from opwright.compiler.graph.operands import COPY, PROLOGUE, prologue_behind
from opwright.compiler.graph.reductions import COLUMN_REDUCTION, ROW_REDUCTION
from opwright.ir import ops
from opwright.ir.build import is_transposed, without_reshapes, without_views
from opwright.ir.loops import is_one_kernel
from opwright.ir.node import Node
from opwright.ir.ops import GIVEN
from opwright.ir.sizes import estimate
from opwright.ir.strides import Layout, contiguous, through_view

CALLS = frozenset({ops.LOOP, ops.ARGSORT, ops.FFT})
_ALWAYS = CALLS | {
    ROW_REDUCTION,
    COLUMN_REDUCTION,
    ops.CUMSUM,
    *ops.PRODUCTS,
    COPY,
    *ops.SCATTERS,
    ops.CHECK_INDEX,
    ops.RESULT,
}

# Recomputing a shared value must cost less than a trip through memory would.
_CHEAP_INSTRUCTIONS = 48
_CHEAP_READS_PER_ELEMENT = 1.5
_FREE_READS = 16
_MOST_MASKED_READS = 8
_DEEPEST = 64
_LANES = 8


class _Inlined(NamedTuple):
    """What it takes to compute a value from the nearest materialised ones."""

    instructions: int
    sources: frozenset[Node]
    depth: int
    gathers: bool = False


def choose_materialised(
    nodes: Sequence[Node], results: Sequence[Node], *, is_serial: bool
) -> set[Node]:
    """`is_serial` says whether a scatter runs on one thread."""
    uses = _count_uses(nodes, results)
    materialised = _required(nodes, results, uses)
    inlined: dict[Node, _Inlined] = {}
    transposed = {without_reshapes(x.inputs[0]) for x in nodes if _is_transposition(x)}
    # A scatter's rows take their turns, so what it adds is better computed by all threads first.
    scattered = {without_views(x.inputs[2]) for x in nodes if x.op in ops.SCATTERS and is_serial}
    for node in nodes:
        if node not in materialised and node.op not in GIVEN and node.op is not PROLOGUE:
            inputs = [inlined[source] for source in dict.fromkeys(node.inputs)]
            here = inlined[node] = _Inlined(
                node.op.cost + sum(x.instructions for x in inputs),
                frozenset().union(*(x.sources for x in inputs)),
                1 + max((x.depth for x in inputs), default=0),
                node.op is ops.GATHER or any(x.gathers for x in inputs),
            )
            if node.op in ops.STRIDED_VIEWS and not here.instructions:
                # A slice of a buffer is read at its own size, and a broadcast at the buffer's.
                if node.op is ops.SLICE and sum(estimate(x.size) for x in here.sources) > estimate(
                    node.size
                ):
                    inlined[node] = here._replace(sources=frozenset({node}))
                if here.depth <= _DEEPEST:
                    continue
            shared = uses[node] > 1 and node.op not in ops.STRIDED_VIEWS
            often_masked = node.op is ops.PAD and uses[node] > _MOST_MASKED_READS
            # Rows that are gathered as whole vectors would be read one element at a time.
            is_turned = here.gathers and node in transposed
            is_costly = often_masked or is_turned or (shared and not _is_cheap(node, here))
            is_costly |= node in scattered and not _is_cheap(node, here)
            if here.depth <= _DEEPEST and not is_costly:
                continue
            materialised.add(node)
        inlined[node] = _Inlined(0, frozenset({node}), 0)
    return materialised


def _is_transposition(node: Node) -> bool:
    return (
        is_transposed(node) and min(estimate(x.shape[-1]) for x in (node, *node.inputs)) >= _LANES
    )


def _is_cheap(node: Node, inlined: _Inlined) -> bool:
    reads = sum(estimate(source.size) for source in inlined.sources)
    affordable = estimate(node.size) * _CHEAP_READS_PER_ELEMENT + _FREE_READS
    return inlined.instructions <= _CHEAP_INSTRUCTIONS and reads <= affordable


def _count_uses(nodes: Sequence[Node], results: Sequence[Node]) -> Counter[Node]:
    """How often each value is needed, seen through views. A broadcast needs it repeatedly."""
    uses = Counter(results)
    for node in reversed(nodes):
        count = uses[node] if node.op in ops.STRIDED_VIEWS else 1
        for source in set(node.inputs):
            uses[source] += count + (node.op is ops.BROADCAST)
    return uses


def _required(nodes: Sequence[Node], results: Sequence[Node], uses: Counter[Node]) -> set[Node]:
    materialised = {without_reshapes(node) for node in results}
    pieces = [piece for node in nodes if node.op is ops.CONCAT for piece in node.inputs]
    pieces += [without_reshapes(node.inputs[0]) for node in nodes if node.op is COPY]
    nested = {piece for piece in pieces if uses[piece] == 1}
    in_prologues = _only_in_prologues(nodes, results)
    for node in nodes:
        if node.op in _ALWAYS or (node.op is ops.CONCAT and node not in nested):
            materialised.add(node)
        is_rounding = node.op is ops.CAST and node.attr and node.inputs[0].op not in GIVEN
        if is_rounding and node not in in_prologues:
            materialised.add(node)  # If anything is stored for later, it should be the 16-bit form.
        if node.op in ops.PRODUCTS:
            materialised.update(_storage_behind(x) for x in node.inputs if not prologue_behind(x))
        elif node.op is ops.WINDOW:
            materialised.add(_storage_behind(_unpadded(node)))
        elif node.op is ops.LOOP:
            firsts = node.inputs[: node.attr.carried] if is_one_kernel(node.attr) else ()
            materialised.update(_storage_behind(x) for x in firsts if x.op is not ops.CONST)
            materialised.update(map(_storage_behind, node.inputs[node.attr.carried :]))
        elif node.op is ops.GATHER:
            materialised.add(_storage_behind(node.inputs[0]))
    return {node for node in materialised if node.op not in GIVEN}


def _only_in_prologues(nodes: Sequence[Node], results: Sequence[Node]) -> set[Node]:
    found, elsewhere = set(), set(results)
    for node in reversed(nodes):
        if node.op is PROLOGUE or (node not in elsewhere and node.op not in _ALWAYS):
            found.add(node)
        else:
            elsewhere.update(node.inputs)
    return found


def _unpadded(windows: Node) -> Node:
    """What they read, many times over. Padding is only a mask on that read."""
    found = node = windows
    while node.op in ops.STRIDED_VIEWS or node.op is ops.PAD:
        found = node.inputs[0] if node.op in (ops.PAD, ops.WINDOW) else found
        node = node.inputs[0]
    return found


def _storage_behind(node: Node) -> Node:
    """The value to store so that `node` is a strided view of memory."""
    views = []
    while node.op in ops.STRIDED_VIEWS:
        views.append(node)
        node = node.inputs[0]
    layout = Layout(0, contiguous(node.shape))
    for view in reversed(views):
        if (after := through_view(view, layout)) is None:
            node, after = view, Layout(0, contiguous(view.shape))
        layout = after
    return node
