"""Writes a sweep as two loops: one over independent blocks, around one that carries the sums."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product

from opwright.compiler.graph import simplify
from opwright.compiler.graph.wide import intervals, online
from opwright.compiler.graph.wide.cost import Tiling
from opwright.compiler.graph.wide.layout import Layout, Span, inverse, permuted, spans_of
from opwright.compiler.graph.wide.registers import tile_axes
from opwright.compiler.graph.wide.skipping import Share, needed_tiles
from opwright.compiler.graph.wide.sweeps import Part, Sweep
from opwright.compiler.graph.wide.turns import turns_of
from opwright.errors import Origin
from opwright.ir import build, ops
from opwright.ir.exponentials import viewed
from opwright.ir.graph import Graph, set_origin, substitute
from opwright.ir.loops import TileLoop
from opwright.ir.node import Node, Shape, apply, cast, const, placeholder


def swept(
    tiling: Tiling, sweep: Sweep, independent: Sequence[int], *, in_kernels: bool = False
) -> dict[Node, Node]:
    """The value of each exit. Raises `UnfitError` if it cannot be had `in_kernels`."""
    layouts = {x: Layout(x, tiling.extents) for x in (*sweep.exits, *sweep.read)}
    pieces: dict[Part, dict[tuple[Span, ...], Node]] = {x: {} for x in sweep.exits}
    for spans in product(*map(spans_of, tiling.extents, tiling.blocks)):
        keys = {x: layouts[x].key(spans) for x in sweep.exits}
        earlier = {x: pieces[x][key] for x, key in keys.items() if key in pieces[x]}
        nest = _Nest(tiling, sweep, layouts, spans, independent)
        for part, value in nest.results(earlier, in_kernels).items():
            pieces[part][keys[part]] = value
    found = {}
    for part in sweep.exits:
        node, value = part.node, layouts[part].joined(pieces[part])
        found[node] = node.inputs[0] + value if _starts_from_zero(part) else value
        set_origin(found[node], node.origin)
    return found


def _starts_from_zero(part: Part) -> bool:
    return part.node.op is ops.SCATTER_ADD and any(part.summed)


def _combine(part: Part) -> ops.Op:
    return part.node.attr[0] if part.node.op is ops.REDUCE else ops.ADD


class _Nest:
    """The loops over one piece of the grid, whose tiles all have one shape."""

    def __init__(
        self,
        tiling: Tiling,
        sweep: Sweep,
        layouts: Mapping[Part, Layout],
        spans: Sequence[Span],
        independent: Sequence[int],
    ) -> None:
        self._tiling, self._sweep, self._layouts, self._spans = tiling, sweep, layouts, spans
        self._grid = tuple(x.blocks for x in spans)
        self._outer = list(independent)
        self._inner = [n for n in range(len(spans)) if n not in independent]
        self._sums = [x for x in sweep.exits if any(x.summed)]
        self._carried = {x: placeholder(self._shape(x), x.node.dtype) for x in self._sums}
        self._tiles = {x: placeholder(self._shape(x), x.node.dtype) for x in sweep.read}
        self._arrays = {self._tiles[x]: layouts[x].cut_up(spans) for x in sweep.read}
        self._peaks: dict[Node, Node] = {}
        """Each maximum that sums follow, with this tile counted in."""
        self._decays: dict[Part, Node] = {}
        for part, sources in sweep.computed.items():
            self._tiles[part] = tile = self._computed(part, sources)
            set_origin(tile, part.node.origin)
            if part in sweep.running.values():
                self._peaks[part.node] = new = apply(ops.MAX, old := self._carried[part], tile)
                # Made before the products, this leaves their epilogues elementwise.
                self._decays[part] = apply(ops.EXP, online.finite(old) - online.finite(new))

    def _shape(self, part: Part) -> Shape:
        return part.shape(self._tiling.extents, [x.block for x in self._spans])

    def _computed(self, part: Part, sources: list[Part]) -> Node:
        node, shape = part.node, self._shape(part)
        if node.op is ops.IOTA:
            return self._positions(part)
        given = [
            self._tiles.get(x) or build.reshape(self._peaks[x.node], self._shape(x))
            for x in sources
        ]
        if _starts_from_zero(part):
            given[0] = given[0].like(0)
        match node.op:
            case ops.RESHAPE:
                return build.reshape(given[0], shape)
            case ops.BROADCAST:
                return build.broadcast(given[0], shape)
            case ops.REDUCE:
                return build.reduce(given[0], *node.attr)
        return Node(node.op, tuple(given), shape, node.dtype, node.attr)

    def _positions(self, part: Part) -> Node:
        """A tile of a long iota, such as that of a random draw, from a short one for each axis."""
        layout = Layout(part, self._tiling.extents)
        blocks = {axis: self._spans[n].block for n, axis in layout.axes.items()}
        shape = tuple(blocks.get(axis, length) for axis, length in enumerate(layout.shape))
        digits = {axis: n for n, axis in layout.axes.items()}
        total, inner = const(0, part.node.dtype, shape), part.node.size
        for axis, length in enumerate(layout.shape):
            inner //= length
            if length > 1:
                span = self._spans[digits[axis]] if axis in digits else Span(0, 1, length)
                start, count, block = span
                grid = tuple(count if n == digits.get(axis) else 1 for n in range(len(self._grid)))
                along = placeholder(build.resized((1,) * len(shape), axis, block), total.dtype)
                positions = (build.iota(count * block) + start) * inner
                self._arrays[along] = build.reshape(positions, grid + along.shape)
                total += build.broadcast(along, shape)
        return build.reshape(total, self._shape(part))

    def _following(self, part: Part) -> Node:
        """A carried sum, with this tile counted in."""
        total, tile = self._carried[part], self._tiles[part]
        if part.node in self._peaks:
            return self._peaks[part.node]
        if not (peak := self._sweep.running.get(part)):
            return apply(_combine(part), total, tile)
        return apply(ops.FMA, total, self._scale(part, self._decays[peak]), tile)

    def _scale(self, part: Part, factor: Node) -> Node:
        """A factor for each row of the scores, moved as they move on their way to the sum."""
        term, steps = online.running_term(part.node), [part]
        assert term
        for _, n in reversed(term.path):
            steps.append(self._sweep.computed[steps[-1]][n])
        whole: Node | None = term.shift
        for (node, _), step in zip(term.path[:-1], steps[-2:0:-1], strict=True):
            assert whole
            whole, tile = viewed(whole, node), self._shape(step)
            assert whole
            shape = tuple(n if m > 1 else 1 for n, m in zip(tile, whole.shape, strict=True))
            is_permute = node.op is ops.PERMUTE
            factor = (
                build.permute(factor, node.attr) if is_permute else build.reshape(factor, shape)
            )
        return build.broadcast(cast(factor, part.node.dtype), self._shape(part))

    def results(self, earlier: Mapping[Part, Node], in_kernel: bool) -> dict[Part, Node]:
        """Each exit over the grid. `earlier` has the sums of the pieces that came before."""
        firsts, partial = {}, {}
        for part, total in self._carried.items():
            shape = self._span(part) + total.shape
            nothing = const(build.identity(_combine(part), total.dtype), total.dtype, shape)
            partial[part] = [n for n in self._outer if part.summed[n]]
            firsts[part] = nothing if partial[part] else earlier.get(part, nothing)
        found = dict(zip(self._ordered_exits, self._loops(firsts, in_kernel), strict=True))
        for part, axes in partial.items():
            found[part] = build.reduce(found[part], _combine(part), axes)
            if axes and part in earlier:
                found[part] = apply(_combine(part), earlier[part], found[part])
        return found

    @property
    def _ordered_exits(self) -> list[Part]:
        return [*self._sums, *(x for x in self._sweep.exits if x not in self._carried)]

    def _span(self, part: Part) -> Shape:
        """Of the loops' result: 1 along the digits that the inner one sums over."""
        return tuple(
            1 if n in self._inner and part.summed[n] else x for n, x in enumerate(self._grid)
        )

    def _shares(self) -> list[Share]:
        """None of them, if no tile is to be skipped."""
        combines = [_combine(x) for x in self._sums if x.node.is_float]
        if not self._tiling.skips or not self._inner or len(combines) < len(self._sweep.exits):
            return []
        if ops.MIN in combines:
            return []
        spans = (self._layouts[x].grid(self._spans) for x in self._sums)
        return [
            Share(self._tiles[x], combine, span, self._peaks.get(x.node))
            for x, combine, span in zip(self._sums, combines, spans, strict=True)
        ]

    def _loops(self, firsts: Mapping[Part, Node], in_kernel: bool) -> list[Node]:
        order, split = [*self._outer, *self._inner], len(self._outer)
        grid = tuple(self._grid[n] for n in order)
        arrays, turns, needed = dict(self._arrays), [], None
        if (shares := self._shares()) and in_kernel:
            turns = turns_of(shares, arrays, self._grid, self._inner)
        elif shares:
            bounds = {x: intervals.of_tiles(whole, self._grid) for x, whole in arrays.items()}
            needed = needed_tiles(shares, bounds, self._grid)
            arrays[placeholder((), needed.dtype)] = needed
        operands = [
            permuted(x, [*order, *range(len(order), x.ndim)])
            for x in (*firsts.values(), *arrays.values())
        ]
        stacked = [self._tiles[x] for x in self._ordered_exits[len(firsts) :]]
        outputs = (*map(self._following, firsts), *stacked, *turns)
        body = Graph((*self._carried.values(), *arrays), outputs)

        spans = tuple(x.shape[: len(order)] for x in operands)
        flat = TileLoop(body, len(firsts), len(arrays), grid, spans=spans, skips=bool(needed))
        origin = self._sweep.exits[0].node.origin
        results: Sequence[Node]
        if in_kernel:
            body = simplify.RULES.apply_to(body)
            kernel = replace(flat, body=body, programs=split, is_ranged=bool(turns))
            tile_axes(kernel)  # It raises unless the body fits.
            results = kernel.over(operands, origin).results
        else:
            results = _nested(flat, operands, split, origin)
        return [permuted(x, [*inverse(order), *range(len(order), x.ndim)]) for x in results]


def _nested(
    flat: TileLoop, operands: list[Node], split: int, origin: Origin | None
) -> Sequence[Node]:
    """As a loop over its first `split` axes that carries nothing, around one over the others."""
    slices = [placeholder(x.shape[split:], x.dtype) for x in operands]
    for n, first in enumerate(operands[: flat.carried]):
        slices[n] = slices[n].like(first.attr) if first.op is ops.CONST else slices[n]
    inputs, body = slices if split else operands, flat.body
    results: Sequence[Node]
    if counts := flat.counts[split:]:
        inner = replace(flat, counts=counts, spans=tuple(x[split:] for x in flat.spans))
        results = inner.over(inputs, origin).results
    else:
        results = substitute(body.outputs, dict(zip(body.inputs, inputs, strict=True)))
    if not split:
        return results
    sliced = {x: y for x, y in zip(slices, operands, strict=True) if x.op is ops.INPUT}
    spans = tuple(x.shape[:split] for x in sliced.values())
    around = Graph(tuple(sliced), tuple(results))
    outer = TileLoop(around, 0, len(sliced), flat.counts[:split], spans=spans)
    return outer.over([*sliced.values()], origin).results
