"""Computes each region of `regions.py` in a loop over blocks of its rows.

The exits that can be had at the same time share a loop. Later ones, such as those of a backward
pass, get another, which computes the wide values again from what the earlier loops left.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from opwright.compiler.graph import simplify
from opwright.compiler.graph.pruning import prune_loops
from opwright.compiler.graph.regions import COLUMNS, ROWS, Region, across, find_regions
from opwright.ir import build, loops, ops
from opwright.ir.graph import Graph, ordered, set_origin, substitute
from opwright.ir.loops import Carry
from opwright.ir.node import Node, apply, placeholder
from opwright.ir.ops import Op
from opwright.ir.rewrite import Rules, rewrite
from opwright.ir.strides import reshape_groups

_FEWEST_ROWS = 96
"""Every block packs the uncut operands again, which fewer rows would not repay."""


class _Part(NamedTuple):
    """One matrix of a value: a block of it along `axis`, or all of it if that is None."""

    node: Node
    axis: int | None


def _part(node: Node, axis: int | None) -> _Part:
    return _Part(node, axis if axis is not None and node.shape[axis] > 1 else None)


def tile_wide_products(graph: Graph, tile_elements: int) -> Graph:
    if not find_regions(ordered(graph.results), graph.results):
        return graph
    graph = simplify.RULES.apply_to(graph)
    nodes = ordered(graph.results)
    rows = {x: _block_rows(x, tile_elements) for x in find_regions(nodes, graph.results)}
    regions = [x for x in rows if _has_many_blocks(x, rows[x])]
    stages = _Stages(nodes, regions)
    exchanged: dict[Node, Node] = {}
    for region in regions:
        by_stage = defaultdict(list)
        for node in region.exits:
            by_stage[stages.inside[node]].append(node)
        for exits in by_stage.values():
            exchanged |= zip(
                exits, _Tiling(region, stages, exits, rows[region]).results(), strict=True
            )
    return prune_loops(graph.with_results(rewrite(graph.results, Rules(), exchanged)))


def _block_rows(region: Region, tile_elements: int) -> int:
    first = next(iter(region.cut))
    length, width = first.shape[-2:]
    most = max(tile_elements // width, _FEWEST_ROWS, first.inputs[0].shape[-1])
    if length <= most:
        return length
    # A remainder would need kernels of its own.
    return next((n for n in range(most * 3 // 2, most // 2, -1) if length % n == 0), most)


def _has_many_blocks(region: Region, rows: int) -> bool:
    first = next(iter(region.cut))
    return first.size > rows * first.shape[-1]


class _Stages:
    """How many loops must finish, one after another, before each value can be had."""

    def __init__(self, nodes: Sequence[Node], regions: Sequence[Region]) -> None:
        self.inside: dict[Node, int] = {}
        """Within its own region's loop, where a row's maximum or sum is at hand at once."""
        self.owner = {x: (region, axis) for region in regions for x, axis in region.cut.items()}
        wide, exits = set(self.owner), {x for region in regions for x in region.exits}
        stored: dict[Node, int] = {}
        for node in nodes:
            if node not in wide and (owner := self._owner_of(node)):
                self.owner[node] = owner
            near = [x for x in node.inputs if x in wide or self._share_owner(x, node)]
            stages = [self.inside[x] if x in near else stored[x] for x in node.inputs]
            self.inside[node] = max(stages, default=0)
            if node in exits:
                stored[node] = self.inside[node] + 1
            elif node not in wide:
                stored[node] = max((stored[x] for x in node.inputs), default=0)

    def _share_owner(self, source: Node, node: Node) -> bool:
        is_pointwise = node.op is not ops.MATMUL
        return is_pointwise and node in self.owner and self.owner.get(source) == self.owner[node]

    def _owner_of(self, node: Node) -> tuple[Region, int] | None:
        """A value belongs to a region if each of its rows comes from that row of the region."""
        owners = {self.owner[source] for source in node.inputs if source in self.owner}
        if len(owners) != 1:
            return None
        ((region, axis),) = owners
        if node.op is ops.REDUCE:
            is_rowwise = node.inputs[0] in region.cut and node.attr[1] == (
                node.ndim + across(axis),
            )
        else:
            is_rowwise = node.op.elementwise or (
                node.op is ops.BROADCAST and node.shape[:-2] == node.inputs[0].shape[:-2]
            )
        return (region, axis) if is_rowwise else None


class _Tiling:
    """One loop over the batch, and inside it one over the blocks."""

    def __init__(self, region: Region, stages: _Stages, exits: list[Node], rows: int) -> None:
        self.region, self.stages, self.exits, self.rows = region, stages, exits, rows
        *batch, self.length, _ = next(iter(region.cut)).shape
        self.batch = tuple(batch)
        self.goals = [_Part(node, self._axis_of_exit(node)) for node in exits]
        self.sources: dict[_Part, list[_Part]] = {}
        self.matrices: dict[_Part, Node] = {}
        """For each value that comes from outside, the input of the loop over the batch."""
        products = [x for x in (*region.cut, *exits) if x.op is ops.MATMUL]
        self._operands = {operand for product in products for operand in product.inputs}
        self._views: dict[Hashable, Node] = {}
        pending = list(self.goals)
        while pending:
            part = pending.pop()
            if part not in self.sources and part not in self.matrices:
                if (sources := self._sources_of(part)) is None:
                    self.matrices[part] = placeholder(part.node.shape[-2:], part.node.dtype)
                else:
                    self.sources[part] = sources
                    pending += sources

    def results(self) -> list[Node]:
        sliced = {
            matrix: build.broadcast(part.node, (*self.batch, *matrix.shape))
            for part, matrix in self.matrices.items()
        }
        bundle = loops.loop(self.batch, [], sliced, {}, self._one_item())
        bundle.origin = self.exits[0].origin
        return [
            build.reduce(result, *node.attr) if node.op is ops.REDUCE else result
            for node, result in zip(self.exits, bundle.results, strict=True)
        ]

    def _axis_of_exit(self, node: Node) -> int | None:
        """None for one to which every block adds."""
        side, source = next(x for x in enumerate(node.inputs) if x[1] in self.region.cut)
        axis = self.region.cut[source]
        survives = node.shape[axis] > 1 if node.op is ops.REDUCE else axis == (ROWS, COLUMNS)[side]
        return axis if survives else None

    def _sources_of(self, part: _Part) -> list[_Part] | None:
        """What a part is computed from, or None if it is read from memory."""
        node, axis = part
        cut = self.region.cut
        if node.op is ops.MATMUL and (node in cut or node in self.exits):
            sides = {ROWS: (ROWS, None), COLUMNS: (None, COLUMNS), None: (COLUMNS, ROWS)}[axis]
            return list(map(_part, node.inputs, sides))
        if node in cut or node in self.exits:
            return [_part(x, cut.get(x, axis)) for x in node.inputs]
        is_plane = min(node.shape[-2:]) > 1 and node not in self._operands
        if is_plane and (respelled := _positions(node) or self._sunk(node)):
            return [_part(respelled, axis)]
        is_own = self.stages.owner.get(node) == (self.region, axis) and node not in self._operands
        if (is_plane or is_own) and (node.op.elementwise or node.op in (ops.BROADCAST, ops.CONST)):
            return [_part(x, axis) for x in node.inputs]
        return None

    def _sunk(self, view: Node) -> Node | None:
        """A view of a computed mask, as the same computation on views."""
        if view.op not in (ops.SLICE, ops.RESHAPE):
            return None
        (x,) = view.inputs
        if x.op is ops.BROADCAST:
            return _broadcast_of_view(view, x.inputs[0])
        if not x.op.elementwise:
            inner = self._sunk(x)
            return inner and self._sunk(view.with_inputs([inner]))
        sources = (Node(view.op, (y,), view.shape, y.dtype, view.attr) for y in x.inputs)
        shared = tuple(self._views.setdefault(y.key(y.inputs), y) for y in sources)
        return Node(x.op, shared, view.shape, x.dtype, x.attr, x.origin)

    def _block(self, rows: int) -> tuple[dict[_Part, Node], list[Node]]:
        """Inputs for a block of each outside value, and what that block gives to each exit."""

        def shape_of(part: _Part) -> tuple[int, ...]:
            matrix = part.node.shape[-2:]
            return matrix if part.axis is None else build.resized(matrix, part.axis + 2, rows)

        inputs = {part: placeholder(shape_of(part), part.node.dtype) for part in self.matrices}
        tiles = dict(inputs)
        pending = list(self.goals)
        while pending:
            part = pending[-1]
            if part in tiles:
                pending.pop()
            elif missing := [source for source in self.sources[part] if source not in tiles]:
                pending += missing
            else:
                given = [tiles[source] for source in self.sources[part]]
                tiles[part] = _on_tiles(part.node, given, shape_of(part))
                set_origin(tiles[part], part.node.origin)
        return inputs, [tiles[goal] for goal in self.goals]

    def _one_item(self) -> list[Node]:
        rows = self.rows
        blocks, rest = divmod(self.length, rows)
        whole = self._inline(0, rows) if blocks == 1 else self._over_blocks(blocks, rows)
        if not rest:
            return whole
        return [
            apply(_combine(node), a, b) if axis is None else build.concat([a, b], axis + 2)
            for (node, axis), a, b in zip(
                self.goals, whole, self._inline(self.length - rest, rest), strict=True
            )
        ]

    def _rows_of(self, part: _Part, start: int, rows: int) -> Node:
        matrix = self.matrices[part]
        return matrix if part.axis is None else build.slice_axis(matrix, part.axis + 2, start, rows)

    def _inline(self, start: int, rows: int) -> list[Node]:
        inputs, tiles = self._block(rows)
        return substitute(
            tiles, {x: self._rows_of(part, start, rows) for part, x in inputs.items()}
        )

    def _over_blocks(self, blocks: int, rows: int) -> list[Node]:
        inputs, tiles = self._block(rows)
        sliced, fixed = {}, {}
        for part, x in inputs.items():
            matrix = self._rows_of(part, 0, blocks * rows)
            if part.axis is None:
                fixed[x] = matrix
            else:
                sliced[x] = _cut_up(matrix, part.axis, blocks)
        carries, stacked = {}, {}
        for goal, tile in zip(self.goals, tiles, strict=True):
            if goal.axis is None:
                total, combine = placeholder(tile.shape, tile.dtype), _combine(goal.node)
                first = tile.like(build.identity(combine, tile.dtype))
                carries[goal] = Carry(total, first, apply(combine, total, tile))
            else:
                stacked[goal] = tile
        inner = loops.loop((blocks,), [*carries.values()], sliced, fixed, [*stacked.values()])
        found = dict(zip([*carries, *stacked], inner.results, strict=True))
        return [found[x] if x.axis is None else _joined(found[x], x.axis) for x in self.goals]


def _broadcast_of_view(view: Node, small: Node) -> Node | None:
    if view.op is ops.SLICE:
        axis, start, step = view.attr
        if small.shape[axis] > 1:
            small = build.slice_axis(small, axis, start, view.shape[axis], step)
        return build.broadcast(small, view.shape)
    shape = [1] * view.ndim
    for olds, news in reshape_groups(view.inputs[0].shape, view.shape):
        stretched = {small.shape[axis] == 1 for axis in olds}
        if len(stretched) > 1:
            return None
        for axis in news if False in stretched else ():
            shape[axis] = view.shape[axis]
    return build.broadcast(build.reshape(small, tuple(shape)), view.shape)


def _positions(node: Node) -> Node | None:
    """Each element's number, as random draws use it, from one number for each row and column."""
    if node.op is not ops.RESHAPE or node.inputs[0].op is not ops.IOTA:
        return None
    width = node.shape[-1]
    starts = build.reshape(build.iota(node.size // width) * width, (*node.shape[:-1], 1))
    return build.broadcast(starts, node.shape) + build.broadcast(build.iota(width), node.shape)


def _on_tiles(node: Node, given: list[Node], shape: tuple[int, ...]) -> Node:
    match node.op:
        case ops.MATMUL:
            return build.matmul(*given)
        case ops.PERMUTE:
            return build.transpose_matrices(*given)
        case ops.REDUCE:
            axes = [axis - node.ndim + 2 for axis in node.attr[1] if axis >= node.ndim - 2]
            return build.reduce(given[0], node.attr[0], axes)
        case ops.BROADCAST:
            return build.broadcast(given[0], shape)
        case ops.RESHAPE | ops.SLICE:  # It was spelled another way.
            return given[0]
    return Node(node.op, tuple(given), shape, node.dtype, node.attr)


def _combine(node: Node) -> Op:
    return node.attr[0] if node.op is ops.REDUCE else ops.ADD


def _cut_up(matrix: Node, axis: int, blocks: int) -> Node:
    if axis == COLUMNS:
        return build.transpose_matrices(_cut_up(build.transpose_matrices(matrix), ROWS, blocks))
    return build.reshape(matrix, (blocks, matrix.shape[0] // blocks, matrix.shape[1]))


def _joined(blocks: Node, axis: int) -> Node:
    if axis == COLUMNS:
        return build.transpose_matrices(_joined(build.transpose_matrices(blocks), ROWS))
    return build.reshape(blocks, (blocks.shape[0] * blocks.shape[1], blocks.shape[2]))
