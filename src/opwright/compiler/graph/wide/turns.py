"""The tiles that one program of a kernel needs, as the bounds of its loop.

A test inside the loop would keep a GPU from loading the next tile early. So the program bounds all
of its tiles at once, and runs from the first needed one to the last, around one gap.
"""

import math
from collections.abc import Sequence

from opwright.compiler.graph.alignment import long_axes
from opwright.compiler.graph.wide import intervals
from opwright.compiler.graph.wide.intervals import Interval
from opwright.compiler.graph.wide.registers import LARGEST_TABLE, MOST_TURNS
from opwright.compiler.graph.wide.skipping import Share, needed_tiles
from opwright.ir import build, dtypes, ops
from opwright.ir.graph import ordered
from opwright.ir.node import Node, Shape, apply, cast, placeholder, where


def turns_of(
    shares: Sequence[Share], arrays: dict[Node, Node], grid: Shape, inner: Sequence[int]
) -> list[Node]:
    """As `TileLoop.turns`. `arrays` has the array behind each input, and gains any new ones."""
    counts = tuple(x if n in inner else 1 for n, x in enumerate(grid))
    count, added = math.prod(counts), dict[Node, Node]()
    if count == 1:
        return []
    known = _hidden_scores(shares)
    if count > MOST_TURNS:
        flat = (math.prod(grid),)
        bounds = {x: intervals.unknown(x, flat) for x in known}
        bounds |= {x: intervals.of_tiles(whole, grid) for x, whole in arrays.items()}
        table = _by_program(needed_tiles(shares, bounds, grid), counts)
        found = [_passed(x, len(grid), added) for x in _run_with_gap(table)]
    else:
        bounds = {x: intervals.unknown(x, (count,)) for x in known}
        bounds |= {x: _bounds(x, whole, counts, added) for x, whole in arrays.items()}
        own = [x._replace(span=(1,)) for x in shares]
        found = _run_with_gap(needed_tiles(own, bounds, (count,)))
    used = set(ordered(found))
    arrays |= {x: whole for x, whole in added.items() if x in used}
    return [build.reshape(x, ()) for x in found]


def _hidden_scores(shares: Sequence[Share]) -> list[Node]:
    """Behind a `where` with -inf, products need no bounds. That spares a pass over q and k."""
    nodes = ordered(x.tile for x in shares)
    fills = (y for x in nodes if x.op is ops.WHERE for y in x.inputs[1:])
    if not any(x.is_const(-math.inf) for x in fills):
        return []
    exits = {x.tile for x in shares}
    return [x for x in nodes if x.op is ops.MATMUL and x not in exits]


def _bounds(tile: Node, whole: Node, counts: Shape, added: dict[Node, Node]) -> Interval:
    """Of each of a program's tiles. It finds them itself where that reads little."""
    axes, count = len(counts), math.prod(counts)
    moving = [n for n in range(axes) if counts[n] > 1]
    if all(whole.shape[n] == 1 for n in moving):
        found = intervals.of_tiles(build.reshape(tile, (1, *tile.shape)), (1,))
        return Interval(*(build.broadcast(x, (count,)) for x in found))
    if len(moving) == 1 and len(long_axes(tile)) < 2 and count * tile.size <= LARGEST_TABLE:
        rows = _passed(_by_program(whole, counts), axes, added)
        return intervals.of_tiles(rows, (count,))
    span = tuple(map(max, whole.shape, counts))
    low, high, _ = (build.reshape(x, span) for x in intervals.of_tiles(whole, span))
    low, high = (_passed(_by_program(x, counts), axes, added) for x in (low, high))
    return Interval(low, high, high.equals(high))


def _by_program(x: Node, counts: Shape) -> Node:
    """The grid's inner axes get a length of 1, and follow it as one axis."""
    axes = len(counts)
    inner = [n for n in range(axes) if counts[n] > 1]
    outer = tuple(1 if n in inner else x.shape[n] for n in range(axes))
    order = [*(n for n in range(axes) if n not in inner), *inner, *range(axes, x.ndim)]
    return build.reshape(build.permute(x, order), (*outer, math.prod(counts), *x.shape[axes:]))


def _passed(whole: Node, axes: int, added: dict[Node, Node]) -> Node:
    added[tile := placeholder(whole.shape[axes:], whole.dtype)] = whole
    return tile


def _run_with_gap(needed: Node) -> list[Node]:
    """`TileLoop.turns` along the last axis."""
    axis, count = needed.ndim - 1, needed.shape[-1]
    places = build.broadcast(cast(build.iota(count), dtypes.int32), needed.shape)

    def first(flags: Node, after: Node | None = None) -> Node:
        flags = flags & (places > build.broadcast(after, places.shape)) if after else flags
        return build.reduce(where(flags, places, count), ops.MIN, [axis])

    start, end = first(needed), build.reduce(where(needed, places + 1, 0), ops.MAX, [axis])
    gap = first(needed ^ True, start)
    length = where(gap < end, first(needed, gap) - gap, 0)
    return [start, apply(ops.MAX, end - start - length, 0), gap, length]
