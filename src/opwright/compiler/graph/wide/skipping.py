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
from opwright.compiler.graph.wide.intervals import Interval
from opwright.ir import build, ops
from opwright.ir.node import Node, Shape, where


class Share(NamedTuple):
    """What one tile gives to an exit."""

    tile: Node
    combine: ops.Op
    span: Shape
    """The grid, with 1 where tiles give to the same elements."""
    running: Node | None
    """For a maximum that sums follow, its value so far."""


def needed_tiles(shares: Sequence[Share], given: Mapping[Node, Interval], grid: Shape) -> Node:
    """A boolean for each tile. `given` has at least the inputs of the shares."""
    known = dict(given)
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
