"""Cuts a recurrence's state into tiles that do not depend on one another, and runs each to the end.

    before:  for t: state (8, 16, 256) = step(state, x[t])
    after:   for block in parallel: for t: tile (1, 16, 256) = step(tile, x[t, block])

A core keeps its tile in cache, and never waits for another. On a grid the tile stays in registers,
and the whole loop is one kernel. A sum across tiles is finished after the loop.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from opwright.compiler.graph import simplify
from opwright.compiler.graph.alignment import Alignment, Dimension, links, long_axes
from opwright.compiler.graph.operands import PROLOGUE
from opwright.compiler.graph.recurrences.boundary import Simplified
from opwright.compiler.graph.thin_products import vector_products_as_sums
from opwright.compiler.graph.wide.registers import LONGEST_AXIS, UnfitError, tile_axes
from opwright.compiler.traits import Costs
from opwright.ir import build, dtypes, ops
from opwright.ir.graph import Graph, ordered, set_origin
from opwright.ir.loops import Loop, TileLoop, with_body
from opwright.ir.node import Bundle, Node, Shape, const, placeholder, where
from opwright.ir.rewrite import Rules, rewrite
from opwright.ir.sizes import estimate
from opwright.ir.strides import largest_divisor

_RULES = Rules(simplify.RULES)
_RULES.on(ops.MATMUL)(vector_products_as_sums)

_BLOCKS = 8
_FEWEST_ROWS, _MOST_ROWS = 4, 32
_CACHED_WEIGHTS = 1 << 18
"""More come from further away at each step, which only a tile of many rows repays."""
_GRID_TILE, _WARP = 2048, 32

Tiles = Mapping[Dimension, int]
"""The length that is left of each class of axes that is cut."""


def replace_recurrences(graph: Graph, change: Callable[[Bundle], list[Node] | None]) -> Graph:
    """`change` gives new results for a loop that the user wrote, or leaves it."""
    exchanged: dict[Node, Node] = {}
    for node in ordered(graph.results):
        spec = node.attr
        if isinstance(node, Bundle) and type(spec) is Loop and spec.carried and spec.iterations > 1:
            for old, new in zip(node.results, change(node) or (), strict=False):
                set_origin(exchanged.setdefault(old, new), node.origin)
    return graph.with_results(rewrite(graph.results, Rules(), exchanged)) if exchanged else graph


def tile_recurrences(graph: Graph, costs: Costs) -> Graph:
    return replace_recurrences(graph, partial(tiled, costs=costs))


def tiled(node: Bundle, costs: Costs, runs: Node | None = None) -> list[Node] | None:
    """On a grid, the results are undefined unless the boolean `runs` is true."""
    if costs.is_native and (found := _by_rows(node)):
        return found
    simplified = Simplified(node)
    loop = with_body(simplified.loop, _RULES.apply_to, simplified.loop.inputs)
    alignment = Alignment(loop.attr)
    if any(isinstance(x, Bundle) or not x.size for x in alignment.nodes):
        return None
    tiles = (
        _for_cores(loop.attr, alignment, costs)
        if costs.is_native
        else _for_grid(loop.attr, alignment, costs)
    )
    cutter = _Cutter(loop, alignment, tiles)
    if costs.is_native:
        largest = max(math.prod(cutter.shape_of(x)) for x in alignment.nodes)
        is_plain = all(x.op not in ops.PRODUCTS for x in alignment.nodes)
        return simplified.original(cutter.results()) if is_plain and largest <= costs.tile else None
    with suppress(UnfitError):
        return simplified.original(cutter.results(in_kernel=True, runs=runs))
    return None


def _by_rows(node: Bundle) -> list[Node] | None:
    """For steps that multiply a batch by a weight's panels. All tiles read the whole weight."""
    nodes = ordered(node.attr.body.outputs)
    products = [x for x in nodes if x.op is ops.MATMUL and x.inputs[1].op is PROLOGUE]
    if not products or any(isinstance(x, Bundle) or not x.size for x in nodes):
        return None
    alignment, batch = Alignment(node.attr), products[0].shape[-2]
    weights = sum(x.inputs[1].size for x in products)
    fewest = _MOST_ROWS // 2 if weights > _CACHED_WEIGHTS else _FEWEST_ROWS
    rows = largest_divisor(batch, min(estimate(batch) // 2, _MOST_ROWS))
    cut = alignment[products[0], products[0].ndim - 2]
    # Each tile would count its rows from 0.
    is_counted = any(x.op is ops.IOTA and cut in alignment.of(x) for x in nodes)
    if rows < fewest or is_counted or cut in alignment.whole:
        return None
    if _partial_sums(node.attr, alignment, cut) is None:
        return None
    return _Cutter(node, alignment, {cut: rows}).results()


def _partial_sums(spec: Loop, alignment: Alignment, cut: Dimension) -> set[Node] | None:
    """The values that each tile has only a term of. None if the step needs such a sum whole."""
    found: set[Node] = set()
    carries = list(zip(spec.body.inputs[: spec.carried], spec.body.outputs, strict=False))
    while True:
        for node in alignment.nodes:
            summed = (x for _, _, x in links(node) if x is not None and x >= node.ndim)
            if any(alignment[node, x] == cut for x in summed) or not found.isdisjoint(node.inputs):
                found.add(node)
        if not (more := {x for x, following in carries if following in found} - found):
            break
        found |= more
    is_carried_whole = any(x in found and following not in found for x, following in carries)
    is_linear = all(_is_linear(x, found) and cut not in alignment.of(x) for x in found)
    return found if is_linear and not is_carried_whole else None


def _is_linear(node: Node, terms: set[Node]) -> bool:
    """Whether it takes the sum of its inputs to the sum of its results, infinities included."""
    if node.op in (ops.MUL, ops.MUL0):
        return any(x.op is ops.CONST and math.isfinite(x.attr) for x in node.inputs)
    if node.op in (ops.ADD, ops.SUB):
        return node.is_float and terms.issuperset(node.inputs)
    if node.op is ops.REDUCE:
        return node.is_float and node.attr[0] is ops.ADD
    if node.op is ops.MATMUL:
        return terms.isdisjoint(node.inputs)
    is_cast = node.op is ops.CAST and node.is_float and not node.attr
    return is_cast or node.op in ops.VIEWS or node.op in (ops.INPUT, ops.NEG)


def _cuttable(spec: Loop, alignment: Alignment) -> dict[Dimension, int]:
    """Those of the largest value's axes, each with the size of a step's partial sums."""
    largest = max(alignment.nodes, key=lambda x: (x.size, x in spec.body.inputs[: spec.carried]))
    found = {}
    for axis in long_axes(largest):
        cut = alignment[largest, axis]
        if (
            cut not in alignment.whole
            and (terms := _partial_sums(spec, alignment, cut)) is not None
        ):
            found[largest, axis] = sum(
                y.size for y in spec.body.outputs[spec.carried :] if y in terms
            )
    return found


def _for_cores(spec: Loop, alignment: Alignment, costs: Costs) -> Tiles:
    """Outer axes go first, and those with the least to add up afterwards."""
    tiles, cuttable = {}, _cuttable(spec, alignment)
    size = max(x.size for x in alignment.nodes)
    # A smaller tile's step is mostly overhead, and a larger one's values crowd the cache.
    wanted = min(max(size // _BLOCKS, costs.lanes // 2), 4 * costs.lanes)
    for node, axis in sorted(cuttable, key=cuttable.__getitem__):
        length = node.shape[axis]
        left = largest_divisor(length, length * wanted // size)
        is_thin = axis == long_axes(node)[-1] and left < costs.lanes // 8
        is_costly = cuttable[node, axis] * (length // left) > node.size // _BLOCKS // 2
        if left < length and not is_thin and not is_costly:
            tiles[alignment[node, axis]], size = left, size // length * left
    return tiles


def _for_grid(spec: Loop, alignment: Alignment, costs: Costs) -> Tiles:
    """A tile has two axes. Those with the most to add up afterwards stay the longest."""
    cuttable = _cuttable(spec, alignment)
    if not cuttable:
        return {}
    largest = next(iter(cuttable))[0]
    kept = [largest.shape[axis] for axis in long_axes(largest) if (largest, axis) not in cuttable]
    tiles, lanes = {}, LONGEST_AXIS
    while lanes > _WARP and estimate(largest.size) < costs.programs * lanes:
        lanes //= 2
    for node, axis in sorted(cuttable, key=lambda x: (cuttable[x], x[1]), reverse=True):
        room = min(_GRID_TILE // math.prod(kept), LONGEST_AXIS if cuttable[node, axis] else lanes)
        is_wanted = len(kept) < 2 and math.prod(kept) < lanes
        left = largest_divisor(node.shape[axis], room if is_wanted else 1)
        kept += [left] * (left > 1)
        if left < node.shape[axis]:
            tiles[alignment[node, axis]] = left
    return tiles


class _Cutter:
    def __init__(self, node: Bundle, alignment: Alignment, tiles: Tiles) -> None:
        self._node, self._alignment, self._tiles = node, alignment, tiles
        self._spec: Loop = node.attr
        self._terms = [_partial_sums(self._spec, alignment, cut) or set() for cut in tiles]
        lengths = {alignment[x, n]: x.shape[n] for x in alignment.nodes for n in long_axes(x)}
        self._blocks = tuple(lengths[cut] // left for cut, left in tiles.items())

    def shape_of(self, x: Node) -> Shape:
        return tuple(
            self._tiles.get(self._alignment[x, n], length) for n, length in enumerate(x.shape)
        )

    def results(self, *, in_kernel: bool = False, runs: Node | None = None) -> list[Node]:
        spec, count = self._spec, len(self._blocks)
        body, pairs = self._body(), enumerate(zip(spec.body.inputs, self._node.inputs, strict=True))
        operands = [self._operand(n, x, whole) for n, (x, whole) in pairs]
        if runs:
            operands.append(build.reshape(runs, (1,) * (count + 1)))
            flag, zero = placeholder((), runs.dtype), const(0, dtypes.int64)
            turns = zero, where(flag, zero.like(spec.iterations), 0), zero, zero
            body = Graph((*body.inputs, flag), (*body.outputs, *turns))
        orders = [self._order(y) for y in spec.body.outputs]
        tiled = TileLoop(
            *(body, spec.carried, spec.sliced, (*self._blocks, *spec.counts), spec.reverse),
            spans=tuple(x.shape[: count + 1] for x in operands),
            is_ranged=runs is not None,
            programs=count if in_kernel else None,
            stackings=tuple(orders[spec.carried :]),
        )
        if in_kernel:
            tile_axes(tiled)
        found = []
        for n, whole in enumerate(tiled.over(operands, self._node.origin).results):
            y, old = spec.body.outputs[n], self._node.results[n]
            whole = build.permute(whole, orders[n]) if n < spec.carried else whole
            for at, cut in enumerate(x for x in orders[n] if x < count and not self._has(y, x)):
                is_term = y in self._terms[cut]
                whole = (
                    build.reduce(whole, ops.ADD, [at])
                    if is_term
                    else build.slice_axis(whole, at, 0, 1)
                )
            found.append(build.reshape(whole, old.shape))
        return found

    def _has(self, x: Node, cut: int) -> bool:
        return list(self._tiles)[cut] in self._alignment.of(x)

    def _order(self, x: Node) -> Shape:
        """Of (*blocks, time, *tile), as they lie in the whole value. Blocks that it lacks lead."""
        cuts = {cut: n for n, cut in enumerate(self._tiles)}
        order = [*(n for n in cuts.values() if not self._has(x, n)), len(cuts)]
        for axis in range(x.ndim):
            cut = cuts.get(self._alignment[x, axis])
            order += [len(cuts) + 1 + axis] if cut is None else [cut, len(cuts) + 1 + axis]
        return tuple(order)

    def _operand(self, n: int, x: Node, whole: Node) -> Node:
        """As (*blocks, time, *tile), with a 1 for what it does not vary along."""
        spec, tile, order = self._spec, self.shape_of(x), self._order(x)
        blocks = (length if self._has(x, cut) else 1 for cut, length in enumerate(self._blocks))
        shape = (*blocks, spec.iterations if spec.is_sliced(n) else 1, *tile)
        whole = build.reshape(whole, tuple(shape[axis] for axis in order))
        whole = build.permute(whole, [order.index(axis) for axis in range(len(order))])
        if n >= spec.carried:
            return whole
        for cut, length in enumerate(self._blocks):
            if x in self._terms[cut]:  # The first block's term starts with the whole value.
                whole = build.pad(whole, cut, 0, length - 1)
        return build.broadcast(whole, (*self._blocks, 1, *tile))

    def _body(self) -> Graph:
        new: dict[Node, Node] = {}
        for node in self._alignment.nodes:
            shapes = [list(x.shape) for x in node.inputs]
            for n, axis, label in links(node):
                if label is not None:
                    shapes[n][axis] = self._tiles.get(self._alignment[node, label], shapes[n][axis])
            inputs = tuple(
                const(x.attr, x.dtype, tuple(shape)) if x.op is ops.CONST else new[x]
                for x, shape in zip(node.inputs, shapes, strict=True)
            )
            shape = self.shape_of(node)
            new[node] = Node(node.op, inputs, shape, node.dtype, node.attr, node.origin)
            if node.op is ops.REDUCE:
                new[node] = build.reduce(inputs[0], *node.attr)
            elif node.op is ops.BROADCAST:
                new[node] = build.broadcast(inputs[0], shape)
        body = self._spec.body
        return Graph(tuple(new[x] for x in body.inputs), tuple(new[y] for y in body.outputs))
