"""Convolutions and pooling, with PyTorch's arguments and layouts."""

import functools
import math
import operator
from dataclasses import replace
from typing import Any

from opwright.errors import ArgumentError, ShapeError
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tracing.primitive import primitive
from opwright.ir import build, ops
from opwright.ops.checks import at_least, floats, one_of, real_numbers
from opwright.ops.create import arange
from opwright.ops.elementwise import clip, isnan, where
from opwright.ops.indexing import take_along_axis
from opwright.ops.precision import narrows
from opwright.ops.shape import pad
from opwright.ops.windows import MOST_UNROLLED_TAPS, Slide, Windows, per_axis


def _batched(op: str, x: Tensor, axes: int) -> Tensor:
    if x.ndim not in (axes + 1, axes + 2):
        space = "length" if axes == 1 else "height, width"
        raise ShapeError(f"{op} needs an input of shape (batch, channels, {space}), not {x.shape}.")
    return x if x.ndim == axes + 2 else x[None]


def _slides(
    op: str, taps: tuple[int, ...], stride: Any, padding: Any, dilation: Any
) -> list[Slide]:
    strides, dilations = (
        per_axis(op, *given, len(taps), 1) for given in (("stride", stride), ("dilation", dilation))
    )
    if not isinstance(padding, str):
        widths = per_axis(op, "padding", padding, len(taps), 0)
        return list(map(Slide, taps, strides, dilations, widths, widths))
    one_of(op, "padding", padding, ("same", "valid"))
    if padding == "same" and max(strides) > 1:
        raise ArgumentError(f"{op} takes padding='same' only with a stride of 1.")
    totals = [(n - 1) * d * (padding == "same") for n, d in zip(taps, dilations, strict=True)]
    return list(
        map(Slide, taps, strides, dilations, (n // 2 for n in totals), (n - n // 2 for n in totals))
    )


def _convolve(
    axes: int,
    given: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    moves: tuple[Any, Any, Any],
    groups: int,
) -> Tensor:
    op = f"conv{axes}d"
    x, groups = _batched(op, given, axes), at_least(op, "groups", groups, 1)
    batch, channels = x.shape[:2]
    if (
        weight.ndim != x.ndim
        or weight.shape[1] * groups != channels
        or len(weight) % groups
        or 0 in weight.shape[2:]
    ):
        raise ShapeError(
            f"{op} needs a weight of shape (out_channels, in_channels / groups, *kernel), but got "
            f"{weight.shape} for an input of shape {given.shape} and groups={groups}."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ShapeError(f"{op} needs a bias of shape {weight.shape[:1]}, not {bias.shape}.")
    windows = Windows(op, x, _slides(op, weight.shape[2:], *moves))
    outputs, space, point = len(weight), windows.space, [1] * axes
    if groups == channels > 1 and windows.count <= MOST_UNROLLED_TAPS:
        filters = weight.reshape(channels, outputs // groups, windows.count, *point)
        terms = (tap[:, :, None] * filters[:, :, n] for n, tap in enumerate(windows.taps()))
        y = functools.reduce(operator.add, terms).reshape(batch, outputs, *space)
    else:
        depth = weight.shape[1] * windows.count
        columns = windows.stacked().reshape(groups, depth, batch * math.prod(space))
        y = weight.reshape(groups, outputs // groups, depth) @ columns
        y = y.reshape(outputs, batch, *space).swapaxes(0, 1)
    y = y if bias is None else y + bias.reshape(outputs, *point)
    return y.reshape(y.shape[-given.ndim :])


@primitive
@narrows
def conv1d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Array:
    """`input` is (batch, channels, length), and `weight` (outputs, channels / groups, taps)."""
    return _convolve(1, input, weight, bias, (stride, padding, dilation), groups)


@primitive
@narrows
def conv2d(
    input: Array,
    weight: Array,
    bias: Array = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Array:
    """As `conv1d`, over a height and a width. Each option is one number, or one for each."""
    return _convolve(2, input, weight, bias, (stride, padding, dilation), groups)


@primitive
def dynamic_conv(x: Array, weights: Array, *, causal: bool = True) -> Array:
    """A filter for each token. `x` is (B, T, C), and `weights` (B, T, K) or (B, T, H, K).

    Each of the H filters serves C / H neighbouring channels. If `causal`, the last tap meets the
    current token; otherwise tap (K - 1) // 2 does.
    """
    heads = weights.shape[2] if weights.ndim == 4 else 1
    fits = x.ndim == 3 and weights.ndim in (3, 4) and weights.shape[:2] == x.shape[:2]
    if not fits or 0 in weights.shape[2:] or x.shape[2] % heads:
        raise ShapeError(
            "dynamic_conv needs x (B, T, C) and weights (B, T, K) or (B, T, H, K) with H dividing "
            f"C, but got {x.shape} and {weights.shape}."
        )
    (batch, time, channels), taps = x.shape, weights.shape[-1]
    before = taps - 1 if causal else (taps - 1) // 2
    padded = pad(
        x.reshape(batch, time, heads, channels // heads),
        [(0, 0), (before, taps - 1 - before), (0, 0), (0, 0)],
    )
    filters = weights.reshape(batch, time, heads, taps)
    terms = (padded[:, n : n + time] * filters[..., n : n + 1] for n in range(taps))
    return functools.reduce(operator.add, terms).reshape(x.shape)


def _pool_slides(
    op: str, x: Tensor, size: Any, moves: tuple[Any, Any, Any], ceil_mode: bool
) -> list[Slide]:
    stride, padding, dilation = moves
    padding = per_axis(op, "padding", padding, 2, 0)
    slides = _slides(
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
    x = _batched(op, real_numbers(op, input), 2)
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
    x = _batched(op, floats(op, input), 2)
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
