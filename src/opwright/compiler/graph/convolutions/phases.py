"""A transposed convolution as a plain one for each phase of its stride, which multiplies no zeros.

stride 2, taps a b c:   even[j] = a * y[j] + c * y[j - 1];   odd[j] = b * y[j]
"""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from opwright.compiler.graph.convolutions.form import (
    CHANNEL,
    FULL_COLUMNS,
    Form,
    arranged,
    channels_last_copy,
    in_order,
    reach_outside,
)
from opwright.compiler.graph.convolutions.pixels import by_lines, suits_lines
from opwright.compiler.graph.convolutions.products import multiplied
from opwright.compiler.graph.convolutions.sums import summed
from opwright.compiler.graph.operands import copied
from opwright.ir import build
from opwright.ir.convolution import Slide
from opwright.ir.node import Node, Shape, const, where


class _Phases(NamedTuple):
    """Neighbouring places within a stride, whose taps meet the same positions of the output."""

    places: int
    taps: int
    first_tap: int
    tap_step: int
    offset: int
    """Of the first position that they meet, from the number of their stride."""
    dilation: int


def _phases(slide: Slide, taps: int) -> list[_Phases]:
    stride, dilation, before = slide
    common = math.gcd(stride, dilation)

    def pattern(phase: int) -> tuple[int, int, int]:
        own = [n for n in range(taps) if (phase + before - n * dilation) % stride == 0]
        if not own:
            return 0, 0, 0
        return len(own), own[0] - phase, (phase + before - own[-1] * dilation) // stride

    runs = ((key, list(run)) for key, run in groupby(range(stride), pattern))
    return [
        _Phases(len(run), count, first + run[0], stride // common, offset, dilation // common)
        for (count, first, offset), run in runs
    ]


def transposed(form: Form, filters: Node, y: Node, slides: Sequence[Slide], space: Shape) -> Node:
    channels, axes = filters.shape[2], range(len(space))
    # Counted from the start of the padding, more phases are alike and share a product.
    shifts = [x.before % x.stride * (channels < FULL_COLUMNS) for x in slides]
    strides = tuple(
        -(-(n + shift) // x.stride) for n, shift, x in zip(space, shifts, slides, strict=True)
    )
    runs = [
        _phases(x._replace(before=x.before - shift), taps)
        for x, shift, taps in zip(slides, shifts, filters.shape[3:], strict=True)
    ]
    starts = [min(x.offset for x in run) for run in runs]
    ends = [max(x.offset + max(x.taps - 1, 0) * x.dilation for x in run) for run in runs]
    stretches = [(a, b - a + n) for a, b, n in zip(starts, ends, strides, strict=True)]
    padded, marks = _padded(form, y, stretches, filters)
    columns = channels * math.prod(max(x.places for x in run if x.taps) for run in runs)
    as_sums = y.shape[2] == 1 or form.prefers_sums(columns, y)
    has_one_phase = all(x.stride == 1 for x in slides)
    as_lines = has_one_phase and not as_sums and suits_lines(form, padded, channels, slides, space)
    has_vectors_of_channels = form.pads_first and not (as_sums or as_lines)

    # The parts are on the axes (batch, group, *phases, channel, *strides).
    pairs = [n for axis in axes for n in (3 + len(axes) + axis, 2 + axis)]
    is_last = form.channels_last or has_vectors_of_channels
    order = [0, *pairs, 1, 2 + len(axes)] if is_last else [0, 1, 2 + len(axes), *pairs]

    def joined(chosen: list[_Phases]) -> Node:
        if len(chosen) < len(axes):
            pieces = [joined([*chosen, x]) for x in runs[len(chosen)]]
            return build.concat(pieces, order.index(2 + len(chosen)))
        shape = (*y.shape[:2], *(x.places for x in chosen), channels, *strides)
        part = const(0, y.dtype, shape)
        if all(x.taps for x in chosen):
            moves = [
                Slide(1, x.dilation, a - x.offset) for x, a in zip(chosen, starts, strict=True)
            ]
            taps = tuple(x.taps for x in chosen)
            windows = form.windows(padded, moves, taps, strides)
            own = _flipped(filters, chosen, form.depth * has_vectors_of_channels)
            if as_sums:
                part = summed(
                    form, windows, own, marks and form.windows(marks, moves, taps, strides)
                )
            elif as_lines:
                part = by_lines(form, padded, own, moves, strides, skips_padding=marks is not None)
            else:
                part = multiplied(form, windows, own, skips_padding=marks is not None)
        return build.permute(build.reshape(part, shape), order)

    whole = joined([])
    lengths = [n * x.stride for n, x in zip(strides, slides, strict=True)]
    if is_last:
        whole = build.reshape(whole, (y.shape[0], *lengths, y.shape[1], channels))
        whole = build.permute(whole, [0, whole.ndim - 2, whole.ndim - 1, *range(1, whole.ndim - 2)])
    whole = build.reshape(whole, (*y.shape[:2], channels, *lengths))
    for axis in axes:
        whole = build.slice_axis(whole, 3 + axis, shifts[axis], space[axis])
    shares_products = any(x.places > 1 for run in runs for x in run)
    if is_last and form.pads_first and (tuple(lengths) != space or as_sums or shares_products):
        whole = channels_last_copy(whole)
    return form.laid_out(whole) if is_last else whole


def _padded(
    form: Form, y: Node, stretches: Sequence[tuple[int, int]], filters: Node
) -> tuple[Node, Node | None]:
    """With an array that is +0 in the padding alone, if that could meet an infinite weight.

    The formula has no such terms, so they must not turn a border into NaN.
    """
    weight = build.constant_behind(filters)
    is_finite = not y.is_float or (weight is not None and math.isfinite(weight))
    if is_finite or not reach_outside(y, stretches):
        return form.stored(y, stretches), None
    if not form.pads_first:
        return form.stored(y, stretches), form.stored(y.like(1), stretches)
    marked = form.stored(where(y.equals(0), y.like(-0.0), y), stretches)
    return marked, marked


def _flipped(filters: Node, chosen: Sequence[_Phases], depth: Sequence[int]) -> Node:
    """The filters of those phases, as (group, phases * channel, output, *taps)."""
    count = len(chosen)
    x = build.reshape(filters, (*filters.shape, *[1] * count))
    for axis, run in enumerate(chosen, 3):
        x = build.slice_axis(x, axis, run.first_tap, x.shape[axis] - run.first_tap)
        spec = build.Window(axis, axis + count, run.tap_step, 1)
        x = build.flip(build.window(x, spec, run.taps, run.places), axis)
    taps, columns = list(range(3, 3 + count)), [*range(3 + count, x.ndim), 2]
    if depth:  # It is stored as the matmul's right operand.
        x = in_order(x, [0, *(1 if n == CHANNEL else n - 1 for n in depth), *columns], copied)
    return arranged(x, [0], columns, [1], *([n] for n in taps))
