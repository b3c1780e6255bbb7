"""Moves the elementwise work that follows a kernel's loop into that kernel.

    before:  sums, totals = loop(...);  y = round(reshape(sums) / broadcast(reshape(totals)))
    after:   y = reshape(loop(..., then round(sums / broadcast(totals))))

A value of the kernel has the loop's axes and then those of its tile. Its strides along them tell
how another value lines up with it, whatever views lie between.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from opwright.compiler.graph.wide.layout import inverse
from opwright.compiler.graph.wide.registers import UnfitError, tile_axes
from opwright.ir import build, ops
from opwright.ir.graph import Graph, ordered
from opwright.ir.loops import TileLoop, is_one_kernel
from opwright.ir.node import Bundle, Node, Shape, const, placeholder
from opwright.ir.rewrite import Rules, rewrite
from opwright.ir.strides import Strides, strides_from, undone

_STORED = ops.GIVEN | ops.PRODUCTS | {ops.RESULT, ops.REDUCE}
_MUCH_SMALLER = 8
_MOST_INSTRUCTIONS, _SHORT_FORMULA = 200, 48


class _Held(NamedTuple):
    """A value of the graph that a kernel has in its registers."""

    kernel: "_Kernel"
    tile: Node
    is_final: bool
    views: tuple[Node, ...]
    """From the loop's axes and the tile's, to the value's own."""
    strides: Strides
    """Of the value along the former, if it were stored."""


def absorb_endings(graph: Graph) -> Graph:
    nodes = ordered(graph.results)
    if not any(x.op is ops.LOOP and is_one_kernel(x.attr) for x in nodes):
        return graph
    held: dict[Node, _Held] = {}
    kernels: list[_Kernel] = []
    latest: dict[Node, int] = {}  # How many of the kernels each value may have to wait for.
    for node in nodes:
        latest[node] = max((latest[x] for x in node.inputs), default=0)
        if isinstance(node, Bundle) and node.op is ops.LOOP and is_one_kernel(node.attr):
            kernels.append(_Kernel(node, held))
            latest[node] = len(kernels)
        elif node.op.elementwise and node.op is not ops.CHECK_INDEX and latest[node]:
            outside = [x for x in node.inputs if latest[x] < latest[node]]
            kernels[latest[node] - 1].absorb(node, outside)
    inside = {x for x in nodes if x in held and x.op is not ops.RESULT}
    wanted = {_source(x) for x in graph.results}
    wanted.update(
        _source(y) for x in nodes if x not in inside and not _is_view(x) for y in x.inputs
    )
    exchanged = {x: y for kernel in kernels for x, y in kernel.results(wanted).items()}
    return graph.with_results(rewrite(graph.results, Rules(), exchanged)) if exchanged else graph


def _is_view(node: Node) -> bool:
    return node.op in (*ops.REARRANGEMENTS, ops.BROADCAST, ops.SLICE)


def _source(node: Node) -> Node:
    while _is_view(node):
        (node,) = node.inputs
    return node


def _is_short_formula(node: Node) -> bool:
    """Such as a gate's sigmoid. A value that is used twice counts twice."""
    pending = [node]
    for x in pending:
        if len(pending) > _SHORT_FORMULA or x.op is ops.CHECK_INDEX:
            return False
        pending += map(_source, x.inputs) if x.op.elementwise else ()
    return node.op.elementwise


def _replayed(x: Node, views: Sequence[Node]) -> Node:
    for view in views:
        x = Node(view.op, (x,), view.shape, x.dtype, view.attr, view.origin)
    return x


class _Kernel:
    def __init__(self, node: Bundle, held: dict[Node, _Held]) -> None:
        self._node, self._held = node, held
        self._spec: TileLoop = node.attr
        self._axes = len(self._spec.counts)
        self._added: dict[Node, Node] = {}
        """The array behind each new input of the body."""
        self._tiles: dict[tuple[Node, Strides, Shape], Node] = {}
        self._absorbed: list[Node] = []
        spec = self._spec
        for n, result in enumerate(node.results):
            is_final = n < spec.carried
            tile = spec.body.inputs[n] if is_final else spec.body.outputs[n]
            order = range(result.ndim) if is_final else spec.stacking(n)
            stacked = build.permute(build.permute(result, inverse(order)), order)
            self._hold(result, tile, is_final, (stacked,) * (stacked is not result))

    def _hold(self, node: Node, tile: Node, is_final: bool, views: tuple[Node, ...]) -> None:
        if (strides := strides_from(undone(node, views), node)) is not None:
            self._held[node] = _Held(self, tile, is_final, views, strides)

    def absorb(self, node: Node, outside: Sequence[Node]) -> None:
        """If it can. Its inputs but for those `outside` come after this kernel."""
        frames = (self._frame(x) for x in node.inputs if x not in outside)
        cost = sum(x.op.cost for x in (*self._absorbed, node))
        if not (frame := next(filter(None, frames), None)) or cost > _MOST_INSTRUCTIONS:
            return

        def tile_of(x: Node) -> Node | None:
            if x not in outside and (own := self._frame(x)) and own[2:] == frame[2:]:
                return own.tile if own.tile.shape == frame.tile.shape else None
            return (self._loaded if x in outside else self._aligned)(undone(x, frame.views), frame)

        given = list(map(tile_of, node.inputs))
        if all(given):
            inputs = tuple(filter(None, given))
            tile = Node(node.op, inputs, frame.tile.shape, node.dtype, node.attr, node.origin)
            self._hold(node, tile, frame.is_final, frame.views)
            self._absorbed += [node] * (node in self._held)

    def _frame(self, x: Node) -> _Held | None:
        """If `x` is a value of this kernel in another order."""
        views: list[Node] = []
        while x.op in ops.REARRANGEMENTS:
            views.insert(0, x)
            (x,) = x.inputs
        found = self._held.get(x)
        return found._replace(views=(*found.views, *views)) if found else None

    def _aligned(self, x: Node, frame: _Held) -> Node | None:
        """The tile of a view of another of this kernel's values."""
        other, axes = self._held.get(source := _source(x)), self._axes
        if (
            not other
            or other.is_final != frame.is_final
            or not (strides := strides_from(x, source))
        ):
            return None
        pairs = zip(x.shape[:axes], strides, other.strides, strict=False)
        theirs = zip(other.tile.shape, other.strides[axes:], strict=True)
        ours = list(zip(x.shape[axes:], strides[axes:], strict=True))
        is_in_order = [y for y in ours if y[0] > 1 and y[1]] == [y for y in theirs if y[0] > 1]
        if not is_in_order or any(length > 1 and a != b for length, a, b in pairs):
            return None
        shape = tuple(length if stride else 1 for length, stride in ours)
        return build.broadcast(build.reshape(other.tile, shape), frame.tile.shape)

    def _loaded(self, x: Node, frame: _Held) -> Node | None:
        """Unless it would have to be computed and stored just for this."""
        source, shape = _source(x), frame.tile.shape
        if source.op is ops.CONST:
            return const(source.attr, x.dtype, shape)
        is_cheap = source.op in _STORED or source.size * _MUCH_SMALLER <= x.size
        if not is_cheap and _is_short_formula(source):
            views = ordered([x], stop={source})[1:]
            given = [self._loaded(_replayed(y, views), frame) for y in source.inputs]
            inputs = tuple(filter(None, given))
            return Node(source.op, inputs, shape, x.dtype, source.attr) if all(given) else None
        if not is_cheap or (strides := strides_from(x, source)) is None:
            return None
        for axis in (n for n, stride in enumerate(strides) if not stride):
            x = build.slice_axis(x, axis, 0, 1)
        if (key := (source, strides, x.shape)) not in self._tiles:
            self._tiles[key] = placeholder(x.shape[self._axes :], x.dtype)
            self._added[self._tiles[key]] = x
        return build.broadcast(self._tiles[key], shape)

    def results(self, wanted: set[Node]) -> dict[Node, Node]:
        """What takes the place of the loop's results, and of the `wanted` values that it holds."""
        spec, held = self._spec, self._held
        new = sorted((x for x in self._absorbed if x in wanted), key=lambda x: held[x].is_final)
        tiles, count = [held[x].tile for x in new], len(self._node.results)
        used = set(ordered(tiles))
        added = {x: whole for x, whole in self._added.items() if x in used}
        orders: list[Shape] = [tuple(spec.stacking(n)) for n in range(spec.carried, count)]
        body = Graph(
            (*spec.body.inputs, *added),
            (*spec.body.outputs[:count], *tiles, *spec.body.outputs[count:]),
        )
        spec = replace(
            spec,
            body=body,
            spans=(*spec.spans, *(x.shape[: self._axes] for x in added.values())),
            stackings=(*orders, *(tuple(range(self._axes + x.ndim)) for x in tiles)),
            finals=sum(held[x].is_final for x in new),
        )
        try:
            tile_axes(spec)
        except UnfitError:
            return {}
        found = spec.over([*self._node.inputs, *added.values()], self._node.origin).results
        values = (_replayed(y, held[x].views) for x, y in zip(new, found[count:], strict=True))
        pairs = zip((*self._node.results, *new), (*found[:count], *values), strict=True)
        return dict(pairs) if new else {}
