"""Convolutions as matmuls whose right operand is the windows, so that vectors run along pixels.

    y[image] = matmul(filters as (outputs, channels * taps), windows as (channels * taps, pixels))

A few outputs would leave a vector of them half empty. And the result needs no transposing, which
with few channels takes longer than the product.
"""

import math
from collections.abc import Sequence

from opwright.compiler.graph.convolutions.form import BATCH, GROUP, OUTPUT, Form, arranged, restored
from opwright.compiler.graph.operands import copied, prologue
from opwright.ir import build
from opwright.ir.convolution import Slide
from opwright.ir.node import Node, Shape
from opwright.ir.sizes import estimate

_MOST_OUTPUTS = 31
"""With more, vectors of outputs are as fast, and compute no window in vain."""
_SHORTEST_ROW, _SHORTEST_LINE = 16, 64
_MOST_IN_VAIN = 1 / 3


def suits_planes(form: Form, filters: Node, slides: Sequence[Slide], space: Shape) -> bool:
    """Whether packing the windows costs less than transposing the result would."""
    is_shallow = estimate(math.prod(filters.shape[2:])) <= estimate(filters.shape[1])
    return _has_rows(form, slides) and is_shallow and estimate(space[-1]) >= _SHORTEST_ROW


def suits_lines(
    form: Form, padded: Node, outputs: int, slides: Sequence[Slide], space: Shape
) -> bool:
    width, used = estimate(padded.shape[-1]), estimate(space[-1])
    is_long = estimate(math.prod(space[-2:])) >= _SHORTEST_LINE
    is_narrow, is_dense = estimate(outputs) <= _MOST_OUTPUTS, width - used <= _MOST_IN_VAIN * used
    return _has_rows(form, slides) and is_narrow and is_long and is_dense


def _has_rows(form: Form, slides: Sequence[Slide]) -> bool:
    """Whether neighbouring windows are neighbours in memory, on a core."""
    return form.pads_first and not form.channels_last and all(x.stride == 1 for x in slides[-2:])


def by_planes(form: Form, windows: Node, filters: Node, *, skips_padding: bool = False) -> Node:
    """One product for each plane of the last two axes."""
    filters = build.reshape(filters, (1, *filters.shape, *form.units))
    batch = [BATCH], [GROUP], form.positions[:-2]
    right = arranged(windows, *batch, form.depth, form.positions[-2:])
    left = arranged(filters, *batch, [OUTPUT], form.depth)
    left = build.broadcast(left, (*right.shape[:-2], *left.shape[-2:]))
    y = form.matmul(left, prologue(right, skips_padding=skips_padding))
    shape = (windows.shape[0], *filters.shape[1:3], *windows.shape[-len(form.units) :])
    space = range(3, len(shape))
    return restored(y, shape, [0], [1], space[:-2], [2], space[-2:])


def by_lines(
    form: Form,
    padded: Node,
    filters: Node,
    slides: Sequence[Slide],
    space: Shape,
    *,
    skips_padding: bool = False,
) -> Node:
    """The same, with a plane's rows joined in one line, which the matmul reads where it lies.

    The windows that straddle two rows are computed too, and dropped.
    """
    taps = filters.shape[3:]
    if len(space) == 1:
        windows = form.windows(padded, slides, taps, space)
        return by_planes(form, windows, filters, skips_padding=skips_padding)
    (*leading, height, width), (down, across) = padded.shape, slides[-2:]
    lines = build.reshape(padded, (*leading, 1, height * width))
    places = height * width - (taps[-1] - 1) * across.dilation
    moves = [*slides[:-2], Slide(), Slide(1, across.dilation)]
    windows = form.windows(lines, moves, (*taps[:-2], 1, taps[-1]), (*space[:-2], 1, places))
    length = (space[-2] - 1) * width + space[-1]
    rows = build.Window(form.positions[-1], form.taps[-2], 1, down.dilation * width)
    windows = build.window(windows, rows, length, taps[-2])
    y = by_planes(form, windows, filters, skips_padding=skips_padding)
    y = build.reshape(y, (*y.shape[:-2], length, 1))
    return copied(build.window(y, build.Window(y.ndim - 2, y.ndim - 1, width, 1), *space[-2:]))
