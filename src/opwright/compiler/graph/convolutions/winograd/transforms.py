"""Two neighbouring outputs of a short filter, from one product more than it has taps.

    before:  y0 = d0 g0 + d1 g1 + d2 g2;   y1 = d1 g0 + d2 g1 + d3 g2
    after:   m = (d0 - d2, d1 + d2, d2 - d1, d1 - d3) * (g0, (g0 + g2 ± g1) / 2, g2)
             y0 = m0 + m1 + m2;   y1 = m1 - m2 - m3

More outputs at a time would save more, but round several times worse, and let a pixel reach
outputs outside its window.
"""

from collections.abc import Callable
from typing import NamedTuple

from opwright.ir.node import Node

Grid = list[list[Node]]
Transform = Callable[..., list[Node]]


class Transforms(NamedTuple):
    of_image: Transform
    of_filter: Transform
    to_output: Transform
    of_output: Transform
    to_filter: Transform
    """The filter's gradient takes these last two, which are the transposes of the two before."""


FOR_TAPS = {
    2: Transforms(
        lambda d0, d1, d2: [d0 - d1, d1, d2 - d1],
        lambda g0, g1: [g0, g0 + g1, g1],
        lambda m0, m1, m2: [m0 + m1, m1 + m2],
        lambda y0, y1: [y0, y0 + y1, y1],
        lambda m0, m1, m2: [m0 + m1, m1 + m2],
    ),
    3: Transforms(
        lambda d0, d1, d2, d3: [d0 - d2, d1 + d2, d2 - d1, d1 - d3],
        lambda g0, g1, g2: [g0, (g0 + g2 + g1) * 0.5, (g0 + g2 - g1) * 0.5, g2],
        lambda m0, m1, m2, m3: [m0 + m1 + m2, m1 - m2 - m3],
        lambda y0, y1: [y0, y0 + y1, y0 - y1, -y1],
        lambda m0, m1, m2, m3: [m0 + (m1 + m2) * 0.5, (m1 - m2) * 0.5, (m1 + m2) * 0.5 + m3],
    ),
}


def on_both_axes(transform: Transform, grid: Grid) -> Grid:
    for _ in range(2):
        grid = [list(column) for column in zip(*(transform(*row) for row in grid), strict=True)]
    return grid
