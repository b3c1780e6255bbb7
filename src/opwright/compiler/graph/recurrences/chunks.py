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
from typing import NamedTuple

from opwright.compiler.graph.recurrences.tiling import replace_recurrences, tiled
from opwright.compiler.traits import Costs
from opwright.ir import build, dtypes, loops, ops
from opwright.ir.batching import batched
from opwright.ir.graph import Graph, ordered
from opwright.ir.loops import Carry, Loop
from opwright.ir.node import Bundle, Node, apply, cast, placeholder, where

_UNCHUNKED = frozenset({ops.CHECK_INDEX, ops.LOOP, ops.ARGSORT, ops.FFT, *ops.PRODUCTS})
_SHORTEST_CHUNK = 64


def chunk_recurrences(graph: Graph, costs: Costs) -> Graph:
    return replace_recurrences(graph, partial(_chunked, costs=costs))


class _Affine(NamedTuple):
    """A step in float64, since the start of a chunk gathers the errors of all those before."""

    state: Node
    following: Node
    slope: Node


def _affine(following: Node, state: Node) -> _Affine | None:
    """None unless the step only multiplies the state, and adds to it."""
    wide = placeholder(state.shape, dtypes.float64)
    values, slopes, zero = {state: wide}, {state: wide.like(1)}, wide.like(0)
    for node in ordered([following]):
        if node is state or slopes.keys().isdisjoint(node.inputs):
            continue
        if not node.op.elementwise or node.dtype != state.dtype:
            return None
        given = [values.get(x) or (cast(x, wide.dtype) if x.is_float else x) for x in node.inputs]
        own = [slopes.get(x, zero) for x in node.inputs]
        if node.op in (ops.ADD, ops.SUB, ops.NEG):
            slopes[node] = apply(node.op, *own)
        elif node.op is ops.WHERE:
            slopes[node] = where(given[0], *own[1:])
        elif node.op is ops.DIV and own[1] is zero:
            slopes[node] = own[0] / given[1]
        elif node.op in (ops.MUL, ops.MUL0, ops.FMA, ops.FMA0) and zero in own[:2]:
            side = int(own[0] is zero)
            slopes[node] = sum(own[2:], apply(ops.MUL0, own[side], given[1 - side]))
        else:
            return None
        values[node] = Node(node.op, tuple(given), node.shape, wide.dtype)
    return _Affine(wide, values[following], slopes[following]) if following in slopes else None


def _state_of(spec: Loop) -> tuple[int, _Affine] | None:
    """Its position and its step. Whatever else is carried must be a total that nothing reads."""
    body = spec.body
    users = [*body.outputs, *(x for node in ordered(body.outputs) for x in node.inputs)]

    def is_total(x: Node, following: Node) -> bool:
        is_added = following.op is ops.ADD and x in following.inputs
        return is_added and users.count(x) == users.count(following) == 1

    carries = enumerate(zip(body.inputs[: spec.carried], body.outputs, strict=False))
    states = [n for n, pair in carries if not is_total(*pair)]
    if len(states) != 1 or not (state := body.inputs[states[0]]).is_float:
        return None
    step = _affine(body.outputs[states[0]], state)
    return (states[0], step) if step else None


def _chunked(node: Bundle, costs: Costs) -> list[Node] | None:
    spec: Loop = node.attr
    nodes, length = ordered(spec.body.outputs), spec.iterations
    size = max(max(x.size for x in nodes), 1)
    chunks = min(costs.lanes // size, length // _SHORTEST_CHUNK)
    if chunks < costs.fewest_chunks or any(x.op in _UNCHUNKED for x in nodes):
        return None
    if not (found := _state_of(spec)):
        return None
    fast, is_sound = _Chunks(node, chunks).results(*found)
    if not (slow := _only_if(node, is_sound.equals(False), costs)):
        return None
    return [
        where(build.broadcast(is_sound, x.shape), x, y) for x, y in zip(fast, slow, strict=True)
    ]


def _only_if(node: Bundle, runs: Node, costs: Costs) -> list[Node] | None:
    """The loop's results, which are undefined if it does not run."""
    if not costs.is_native:
        return tiled(node, costs, runs)
    return loops.fallback(runs, lambda *inputs: node.with_inputs(inputs).results, node.inputs)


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

    def _starts(self, step: _Affine, first: Node) -> Node:
        """The state as each chunk begins. It is NaN after one that amplifies."""
        factor = placeholder(first.shape, dtypes.float64)
        scaled = where(abs(step.slope) <= 1, factor * step.slope, math.nan)
        carries = [
            Carry(step.state, self._each(factor.like(0)), step.following),
            Carry(factor, self._each(factor.like(1)), scaled),
        ]
        end, by = (placeholder(factor.shape, factor.dtype) for _ in carries)
        sliced = dict(zip((end, by), self._side_by_side(carries, []), strict=True))
        carry = Carry(step.state, cast(first, factor.dtype), step.state * by + end)
        # The last chunk's own factor counts too.
        stacked = [cast(where(by.equals(by), step.state, math.nan), first.dtype)]
        reverse = self._spec.reverse
        return loops.loop((self._chunks,), [carry], sliced, {}, stacked, reverse=reverse).results[1]

    def results(self, position: int, step: _Affine) -> tuple[list[Node], Node]:
        """The loop's, and whether they can be trusted."""
        spec, firsts = self._spec, self._node.inputs
        state, starts = spec.body.inputs[position], self._starts(step, firsts[position])
        carries = [
            Carry(x, starts if x is state else self._each(x.like(0)), y)
            for x, y in zip(spec.body.inputs[: spec.carried], spec.body.outputs, strict=False)
        ]
        found = self._side_by_side(carries, list(spec.body.outputs[spec.carried :]))
        sizes = abs(found[position]) + abs(starts)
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
