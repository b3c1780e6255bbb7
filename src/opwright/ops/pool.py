"""Pooling, with PyTorch's arguments and layouts."""

import functools
import operator
from dataclasses import replace
from typing import Any

from opwright.errors import ArgumentError
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tracing.primitive import primitive
from opwright.ir import build, ops
from opwright.ops.checks import floats, real_numbers
from opwright.ops.create import arange
from opwright.ops.elementwise import clip, isnan, where
from opwright.ops.indexing import take_along_axis
from opwright.ops.windows import MOST_UNROLLED_TAPS, Slide, Windows, batched, per_axis, slides_for


def _pool_slides(
    op: str, x: Tensor, size: Any, moves: tuple[Any, Any, Any], ceil_mode: bool
) -> list[Slide]:
    stride, padding, dilation = moves
    padding = per_axis(op, "padding", padding, 2, 0)
    slides = slides_for(
        op,
        per_axis(op, "kernel_size", size, 2, 1),
        size if stride is None else stride,
        padding,
        dilation,
    )
    if any(2 * slide.before > slide.taps for slide in slides):
        raise ArgumentError(f"{op} takes a padding of at most half the kernel, not {padding}.")
    for n, (slide, length) in enumerate(zip(slides, x.shape[2:], strict=True)):
        # A last, partial window counts only if it starts before the padding on the right.
        longer = replace(slide, after=slide.after + slide.stride - 1)
        if ceil_mode and (longer.positions(length) - 1) * slide.stride < slide.before + length:
            slides[n] = longer
    return slides


@primitive
def max_pool2d(
    input: Array,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Array:
    """The greatest value in each window. Of tied ones, the first gets the gradient."""
    op = "max_pool2d"
    x = batched(op, real_numbers(op, input), 2)
    slides = _pool_slides(op, x, kernel_size, (stride, padding, dilation), ceil_mode)
    windows = Windows(op, x, slides, build.identity(ops.MAX, x.dtype))
    if windows.count <= MOST_UNROLLED_TAPS:
        y = functools.reduce(lambda a, b: where((b > a) | isnan(b), b, a), windows.taps())
    else:
        stacked = windows.stacked()
        y = take_along_axis(stacked, stacked.argmax(1, keepdims=True), 1)[:, 0].swapaxes(0, 1)
    return y.reshape(y.shape[-input.ndim :])


@primitive
def avg_pool2d(
    input: Array,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:
    """The mean of each window."""
    op = "avg_pool2d"
    x = batched(op, floats(op, input), 2)
    slides = _pool_slides(op, x, kernel_size, (stride, padding, 1), ceil_mode)
    windows = Windows(op, x, slides)
    if windows.count <= MOST_UNROLLED_TAPS:
        total = functools.reduce(operator.add, windows.taps())
    else:
        total = windows.stacked().sum(1).swapaxes(0, 1)
    counts = []
    for slide, length, positions in zip(slides, x.shape[2:], windows.space, strict=True):
        margin, starts = (
            slide.before * count_include_pad,
            arange(positions) * slide.stride - slide.before,
        )
        counts.append(clip(starts + slide.taps, None, length + margin) - clip(starts, -margin))
    y = total / (counts[0][:, None] * counts[1])
    return y.reshape(y.shape[-input.ndim :])
