"""Which tiles a mask hides. That is found at run time, since the mask may be data.

A tile is skipped only if its bounds prove that it adds nothing to any exit. So nothing here knows
softmax, any fill value works, and a NaN behind the mask still shows wherever the formula lets it.
"""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import and_
from typing import NamedTuple

from opwright.compiler.graph.wide import intervals
from opwright.compiler.graph.wide.chains import Chain
from opwright.compiler.graph.wide.intervals import Interval
from opwright.ir import build, ops
from opwright.ir.node import Node, Shape, where

_PRODUCTS = (ops.MUL, ops.MUL0, ops.FMA, ops.FMA0)
_FILL = -1000


class Share(NamedTuple):
    """What one tile gives to an exit."""

    tile: Node
    combine: ops.Op
    span: Shape
    """The grid, with 1 where tiles give to the same elements."""
    running: Node | None
    """For a maximum that sums follow, its value so far."""


def is_masked(chain: Chain) -> bool:
    """Whether a mask lies before every exit. Otherwise looking for hidden tiles would be waste."""
    masked: set[Node] = set()
    for node in sorted(chain.wide, key=lambda x: x.serial):
        wide = [x for x in node.inputs if x in chain.wide]
        factors = node.inputs[:2] if node.op in _PRODUCTS else ()
        selectors = node.inputs[:1] if node.op is ops.WHERE else factors
        offsets = node.inputs[len(factors) :] if node.op in (ops.ADD, ops.SUB, *_PRODUCTS) else ()
        if any(_is_mask(x, chain, x in selectors) for x in {*selectors, *offsets} - chain.wide):
            masked.add(node)
        addends = [x for x in wide if x not in selectors]
        has_product = not masked.isdisjoint(factors) or not set(wide).intersection(factors)
        if wide and has_product and masked.issuperset(addends):
            masked.add(node)
    return all(not masked.isdisjoint(x.inputs) for x in chain.exits)


def _is_mask(x: Node, chain: Chain, selects: bool) -> bool:
    """It is no random draw, and comes from booleans, a fill value or a whole stored matrix."""
    sources = [x]
    for y in sources:
        sources += [z for z in y.inputs if y in chain.free and z not in sources]
    plane = math.prod(sorted(chain.anchor.shape)[-2:])
    return not any(y.op is ops.SHR for y in sources) and any(
        (y.dtype.kind == "b" if selects else _fills(y)) or (y not in chain.free and y.size >= plane)
        for y in sources
    )


def _fills(x: Node) -> bool:
    constants = (y.attr for y in x.inputs if y.op is ops.CONST and y.is_float)
    return x.op in (ops.WHERE, *_PRODUCTS) and any(value <= _FILL for value in constants)


def needed_tiles(shares: Sequence[Share], tiles: Mapping[Node, Node], grid: Shape) -> Node:
    """A boolean for each tile. `tiles` has the array behind each input of the shares."""
    known = {x: intervals.of_tiles(whole, grid) for x, whole in tiles.items()}
    peaks = [x for x in shares if x.combine is ops.MAX]
    hidden = []
    for share, (low, high, holds) in zip(
        peaks, intervals.bounded([x.tile for x in peaks], known, grid), strict=True
    ):
        shared = [axis for axis, length in enumerate(share.span) if length == 1]
        least = build.reshape(where(holds, low, -math.inf), grid)
        reached = intervals.spread(build.reduce(least, ops.MAX, shared), grid)
        hidden.append(holds & ((high < reached) | high.equals(-math.inf)))
        if share.running:  # The sums end up shifted by the last maximum, which is at least this.
            known[share.running] = Interval(reached, reached.like(math.inf), holds.like(True))
    sums = [x.tile for x in shares if x.combine is ops.ADD]
    hidden += [x.only(0) for x in intervals.bounded(sums, known, grid)]
    return build.reshape(reduce(and_, hidden) ^ True, grid)
