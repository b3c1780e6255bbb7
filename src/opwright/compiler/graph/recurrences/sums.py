"""Running sums that would leave a grid idle: a loop over few lanes, or a few long rows.

before:  for t in 4,096: total = total + x[t]        cumsum of 1 x 16,000,000
after:   cumsum of the transposed x                  sums of blocks, their cumsum, and the blocks'
"""

from functools import partial

from opwright.compiler.graph.recurrences.tiling import replace_recurrences
from opwright.compiler.traits import Costs
from opwright.ir import build, ops
from opwright.ir.batching import batched
from opwright.ir.graph import Graph, ordered, substitute
from opwright.ir.loops import Loop
from opwright.ir.node import Bundle, Node, placeholder

_BLOCK, _FEWEST_BLOCKS = 2048, 8
_FEWEST_STEPS = 64


def spread_running_sums(graph: Graph, costs: Costs) -> Graph:
    if costs.is_native:
        return graph
    graph = replace_recurrences(graph, partial(_as_cumsum, costs=costs))

    def replaced(node: Node, copy: Node) -> Node:
        is_long = node.op is ops.CUMSUM and node.shape[-1] >= _FEWEST_BLOCKS * _BLOCK
        return _in_blocks(copy) if is_long and node.size < costs.programs * node.shape[-1] else copy

    has_sums = any(x.op is ops.CUMSUM for x in ordered(graph.results))
    return graph.rebuilt(replaced) if has_sums else graph


def _as_cumsum(node: Bundle, costs: Costs) -> list[Node] | None:
    """If the step adds to its total, and all else is elementwise work on slices and on the sum."""
    spec: Loop = node.attr
    (state, *slices), (following, *stacked) = spec.body.inputs, spec.body.outputs
    nodes, length = ordered(spec.body.outputs), spec.iterations
    is_plain = all(x.op.elementwise or x.op in (ops.INPUT, ops.CONST) for x in nodes)
    users = [x for x in nodes for source in x.inputs if source is state]
    is_sum = following.op is ops.ADD and users == [following] and state not in stacked
    if not (is_plain and is_sum and spec.carried == 1 and spec.sliced == len(slices) > 0):
        return None
    if length < _FEWEST_STEPS or state.size >= costs.lanes or spec.body.effects:
        return None

    def at_once(outputs: list[Node], given: dict[Node, Node]) -> list[Node]:
        graph = batched(Graph(tuple(given), tuple(outputs)), length, [True] * len(given))
        return substitute(graph.outputs, dict(zip(graph.inputs, given.values(), strict=True)))

    def in_turn(x: Node) -> Node:
        return build.flip(x, 0) if spec.reverse else x

    given = dict(zip(slices, node.inputs[1:], strict=True))
    (terms,) = at_once([x for x in following.inputs if x is not state], given)
    sums = build.cumsum(build.move_axis(in_turn(terms), 0, state.ndim))
    totals = build.move_axis(sums, state.ndim, 0) + build.broadcast(node.inputs[0], terms.shape)
    total = placeholder(state.shape, state.dtype)
    results = at_once(substitute(stacked, {following: total}), given | {total: in_turn(totals)})
    return [build.reshape(build.slice_axis(totals, 0, length - 1, 1), state.shape), *results]


def _in_blocks(node: Node) -> Node:
    (x,), axis, length = node.inputs, node.ndim - 1, node.shape[-1]
    count = -(-length // _BLOCK)
    padded = build.pad(x, axis, 0, count * _BLOCK - length)
    blocks = build.reshape(padded, (*x.shape[:-1], count, _BLOCK))
    totals = build.reshape(build.reduce(blocks, ops.ADD, [axis + 1]), blocks.shape[:-1])
    before = build.cumsum(build.pad(build.slice_axis(totals, axis, 0, count - 1), axis, 1, 0))
    starts = build.broadcast(build.reshape(before, (*before.shape, 1)), blocks.shape)
    found = build.reshape(build.cumsum(blocks) + starts, padded.shape)
    return build.slice_axis(found, axis, 0, length)
