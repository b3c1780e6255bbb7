"""Runs a long linear recurrence with a small state in parallel chunks of time.

    before:  for t in 1,000,000: h = a[t] * h + b[t]
    after:   every chunk at once: its product of a, and its last h from a start of 0
             for chunk: the h that it starts from
             every chunk at once: the steps as they were written

That rounds no worse while the recurrence never amplifies and stays finite. The first pass finds out
whether it does, and otherwise the steps run one after another.
"""

import math
from functools import partial

from opwright.compiler.graph.recurrences.tiling import replace_recurrences, tiled
from opwright.compiler.traits import Costs
from opwright.ir import build, dtypes, loops, ops
from opwright.ir.batching import batched
from opwright.ir.graph import Graph, ordered
from opwright.ir.loops import Carry, Loop, TileLoop
from opwright.ir.node import Bundle, Node, apply, cast, placeholder, where

_UNCHUNKED = frozenset({ops.CHECK_INDEX, ops.LOOP, ops.ARGSORT, ops.FFT, *ops.PRODUCTS})
_SHORTEST_CHUNK = 64


def chunk_recurrences(graph: Graph, costs: Costs) -> Graph:
    return replace_recurrences(graph, partial(_chunked, costs=costs))


def _slope(following: Node, state: Node) -> Node | None:
    """The factor by which a step multiplies the state, if it only does that and adds to it."""
    slopes, zero = {state: state.like(1)}, state.like(0)
    for node in ordered([following]):
        if node is state or slopes.keys().isdisjoint(node.inputs):
            continue
        if not node.op.elementwise or node.dtype != state.dtype:
            return None
        a, *others = node.inputs
        own = [slopes.get(x, zero) for x in node.inputs]
        if node.op in (ops.ADD, ops.SUB, ops.NEG):
            slopes[node] = node.with_inputs(own)
        elif node.op is ops.WHERE:
            slopes[node] = where(a, *own[1:])
        elif node.op is ops.DIV and others[0] not in slopes:
            slopes[node] = own[0] / others[0]
        elif node.op in (ops.MUL, ops.MUL0, ops.FMA, ops.FMA0) and zero in own[:2]:
            product = apply(ops.MUL0, *((own[0], others[0]) if a in slopes else (a, own[1])))
            slopes[node] = sum(own[2:], product)
        else:
            return None
    return slopes.get(following)


def _state_of(spec: Loop) -> tuple[int, Node] | None:
    """Its position and its slope. Whatever else is carried must be a total that nothing reads."""
    body = spec.body
    users = [*body.outputs, *(x for node in ordered(body.outputs) for x in node.inputs)]

    def is_total(x: Node, following: Node) -> bool:
        is_added = following.op is ops.ADD and x in following.inputs
        return is_added and users.count(x) == users.count(following) == 1

    carries = enumerate(zip(body.inputs[: spec.carried], body.outputs, strict=False))
    states = [n for n, pair in carries if not is_total(*pair)]
    if len(states) != 1 or not (state := body.inputs[states[0]]).is_float:
        return None
    slope = _slope(body.outputs[states[0]], state)
    return (states[0], slope) if slope else None


def _chunked(node: Bundle, costs: Costs) -> list[Node] | None:
    spec: Loop = node.attr
    nodes, length = ordered(spec.body.outputs), spec.iterations
    size = max(max(x.size for x in nodes), 1)
    chunks = min(costs.lanes // size, length // _SHORTEST_CHUNK)
    if chunks < costs.fewest_chunks or any(x.op in _UNCHUNKED for x in nodes):
        return None
    if not (found := _state_of(spec)):
        return None
    wide = dtypes.float64 if costs.is_native else found[1].dtype
    fast, is_sound = _Chunks(node, chunks).results(*found, wide)
    if not (slow := _only_if(node, is_sound.equals(False), costs)):
        return None
    return [
        where(build.broadcast(is_sound, x.shape), x, y) for x, y in zip(fast, slow, strict=True)
    ]


def _only_if(node: Bundle, runs: Node, costs: Costs) -> list[Node] | None:
    """The loop's results, which are undefined if it does not run."""
    if not costs.is_native:
        return tiled(node, costs, runs)
    inputs = [placeholder(x.shape, x.dtype) for x in (*node.inputs, runs)]
    body = Graph(tuple(inputs), node.with_inputs(inputs[:-1]).results)
    once = TileLoop(body, 0, len(inputs), (1,), spans=((1,),) * len(inputs), skips=True)
    operands = [build.reshape(x, (1, *x.shape)) for x in (*node.inputs, runs)]
    return [build.reshape(y, y.shape[1:]) for y in once.over(operands, node.origin).results]


class _Chunks:
    def __init__(self, node: Bundle, chunks: int) -> None:
        spec: Loop = node.attr
        self._node, self._spec = node, spec
        # An odd length keeps the chunks from falling on the same sets of a cache.
        self._steps = math.ceil(spec.iterations / chunks) | 1
        self._chunks = math.ceil(spec.iterations / self._steps)
        self._exists = placeholder((), dtypes.boolean)
        """False for the steps that fill the last chunk."""
        operands = list(zip(spec.body.inputs, node.inputs, strict=True))[spec.carried :]
        times = build.iota(self._chunks * self._steps)
        sliced = {self._exists: times < spec.iterations, **dict(operands[: spec.sliced])}
        self._sliced = {x: self._by_step(whole) for x, whole in sliced.items()}
        self._fixed = dict(operands[spec.sliced :])

    def results(self, position: int, slope: Node, wide: dtypes.DType) -> tuple[list[Node], Node]:
        """The loop's, and whether they can be trusted."""
        spec, firsts = self._spec, self._node.inputs
        state, following = spec.body.inputs[position], spec.body.outputs[position]
        factor = placeholder(state.shape, wide)
        scaled = where(abs(slope) <= 1, factor * cast(slope, wide), math.nan)
        carries = [Carry(state, state.like(0), following), Carry(factor, factor.like(1), scaled)]
        ends, factors = self._side_by_side(
            [x._replace(first=self._each(x.first)) for x in carries], []
        )

        start, end, by = (
            placeholder(state.shape, wide),
            placeholder(state.shape, state.dtype),
            placeholder(state.shape, wide),
        )
        carry = Carry(start, cast(firsts[position], wide), start * by + cast(end, wide))
        stacked = [cast(start, state.dtype)]
        last, starts = loops.loop(
            (self._chunks,), [carry], {end: ends, by: factors}, {}, stacked, reverse=spec.reverse
        ).results

        carries = [
            Carry(x, starts if x is state else self._each(x.like(0)), y)
            for x, y in zip(spec.body.inputs[: spec.carried], spec.body.outputs, strict=False)
        ]
        found = self._side_by_side(carries, list(spec.body.outputs[spec.carried :]))
        sizes = abs(found[position]) + abs(self._each(cast(last, state.dtype)))
        for n, first in enumerate(firsts[: spec.carried]):
            final = build.slice_axis(found[n], 0, 0 if spec.reverse else self._chunks - 1, 1)
            total = build.reshape(build.reduce(found[n], ops.ADD, [0]), first.shape)
            found[n] = build.reshape(final, first.shape) if n == position else first + total
        found[spec.carried :] = map(self._in_time, found[spec.carried :])
        return found, build.reshape(build.reduce(sizes < math.inf, ops.MIN, range(sizes.ndim)), ())

    def _each(self, x: Node) -> Node:
        return build.broadcast(x, (self._chunks, *x.shape))

    def _by_step(self, whole: Node) -> Node:
        padded = build.pad(whole, 0, 0, self._chunks * self._steps - whole.shape[0])
        return build.move_axis(
            build.reshape(padded, (self._chunks, self._steps, *whole.shape[1:])), 0, 1
        )

    def _in_time(self, y: Node) -> Node:
        line = build.reshape(build.move_axis(y, 1, 0), (self._chunks * self._steps, *y.shape[2:]))
        return build.slice_axis(line, 0, 0, self._spec.iterations)

    def _side_by_side(self, carries: list[Carry], stacked: list[Node]) -> list[Node]:
        kept = (where(build.broadcast(self._exists, x.shape), y, x) for x, _, y in carries)
        varying = (*(x.variable for x in carries), *self._sliced)
        step = Graph((*varying, *self._fixed), (*kept, *stacked))
        body = batched(step, self._chunks, [x in varying for x in step.inputs])
        spec = Loop(body, len(carries), len(self._sliced), (self._steps,), self._spec.reverse)
        operands = [*(x.first for x in carries), *self._sliced.values(), *self._fixed.values()]
        return list(spec.over(operands, self._node.origin).results)
