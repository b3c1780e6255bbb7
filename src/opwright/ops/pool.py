"""Pooling, with PyTorch's arguments and layouts."""

import functools
import itertools
import math
import operator
from typing import Any

from opwright.errors import ArgumentError
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tracing.custom import graded
from opwright.frontend.tracing.primitive import primitive
from opwright.frontend.tracing.trace import node_of, wrap
from opwright.ir import build, ops
from opwright.ir.convolution import Role
from opwright.ir.sizes import is_symbolic
from opwright.ops.checks import floats, real_numbers, whole
from opwright.ops.convolve import filtered
from opwright.ops.create import arange, ones
from opwright.ops.elementwise import clip, isnan, where
from opwright.ops.shape import pad
from opwright.ops.windows import Frame, batched, frames_for, per_axis, positions_in

_MOST_COMPARED = 9
"""So many taps are a chain of comparisons, whose gradient needs no scatter."""
_STILL = Frame(1, 1, 1, 0, 0)


def _pool_frames(
    op: str, x: Tensor, size: Any, moves: tuple[Any, Any, Any], ceil_mode: bool
) -> list[Frame]:
    (stride, padding, dilation), axes = moves, x.ndim - 2
    padding = per_axis(op, "padding", padding, axes, 0)
    taps = per_axis(op, "kernel_size", size, axes, 1)
    frames = frames_for(op, taps, size if stride is None else stride, padding, dilation)
    if any(2 * frame.before > frame.taps for frame in frames):
        raise ArgumentError(f"{op} takes a padding of at most half the kernel, not {padding}.")
    for n, (frame, length) in enumerate(zip(frames, x.shape[2:], strict=True)):
        # A last, partial window counts only if it starts before the padding on the right.
        longer = frame._replace(after=frame.after + frame.stride - 1)
        if ceil_mode and (longer.positions(length) - 1) * frame.stride < frame.before + length:
            frames[n] = longer
    return frames


def max_pool(axes: int, given: Tensor, size: Any, moves: tuple[Any, Any, Any], ceil: bool) -> Any:
    op = f"max_pool{axes}d"
    x = batched(op, real_numbers(op, given), axes)
    frames = _pool_frames(op, x, size, moves, ceil)
    positions_in(op, x, frames)
    if math.prod(frame.taps for frame in frames) <= _MOST_COMPARED:
        x = _greatest(op, x, frames)
    else:  # The last axis goes first, so that a tie is still won by the first place.
        for axis in reversed(range(axes)):
            x = _greatest(op, x, [frame if n == axis else _STILL for n, frame in enumerate(frames)])
    return x.reshape(x.shape[-given.ndim :])


def _greatest(op: str, x: Tensor, frames: list[Frame]) -> Any:
    """The first greatest of each window, or its last NaN."""
    space = positions_in(op, x, frames)
    # A whole number of strides, so that each axis can be seen as (positions, stride).
    widths, cuts = [], []
    for frame, n in zip(frames, x.shape[2:], strict=True):
        whole_strides = (frame.before + n + frame.after + frame.stride - 1) // frame.stride
        after = whole_strides * frame.stride - frame.before - n
        # A symbolic width would need a trace for each remainder.
        widths.append(
            (frame.before, frame.after + frame.stride - 1 if is_symbolic(after) else after)
        )
        cuts.append(slice(whole_strides * frame.stride))
    x = pad(x, [(0, 0), (0, 0), *widths], constant_values=build.identity(ops.MAX, x.dtype))
    x = x[:, :, *cuts]
    for axis, frame in enumerate(frames):
        if frame.taps > _MOST_COMPARED:
            return _gathered_greatest(x, 2 + axis, frame, space[axis])
    taps = _taps(x, frames, space)
    best, chosen = taps[0].detach(), _first_tap(frames, space).broadcast_to(taps[0].shape)
    for n, tap in enumerate(taps[1:], 1):
        wins = (tap > best) | isnan(tap)
        best, chosen = where(wins, tap.detach(), best), where(wins, n, chosen)
    # The gradient then needs only the choice, and not each comparison on the way to it.
    picked = functools.reduce(operator.add, (where(chosen == n, y, 0) for n, y in enumerate(taps)))
    return graded(best, picked)


def _first_tap(frames: list[Frame], space: tuple[int, ...]) -> Any:
    """The number of each window's first that is no padding. It wins if all are -inf."""
    found = arange(1, dtype="int32").reshape(())
    for frame, count in zip(frames, space, strict=True):
        hidden = frame.before - arange(count, dtype="int32") * frame.stride
        first = (clip(hidden, 0) + frame.dilation - 1) // frame.dilation
        found = found[..., None] * frame.taps + (first if frame.before else 0)
    return found


def _taps(x: Tensor, frames: list[Frame], space: tuple[int, ...]) -> list[Tensor]:
    """For each place in the window, what it meets at every position."""
    pairs = zip(frames, x.shape[2:], strict=True)
    grid = x.reshape(
        *x.shape[:2], *(n for f, length in pairs for n in (length // f.stride, f.stride))
    )
    # Taps with the same offset within a stride share a view, which spares the gradient zeros.
    phases: dict[tuple[int, ...], Tensor] = {}
    found = []
    for place in itertools.product(*(range(frame.taps) for frame in frames)):
        moves = (divmod(n * f.dilation, f.stride) for n, f in zip(place, frames, strict=True))
        starts, phase = zip(*moves, strict=True)
        if phase not in phases:
            phases[phase] = grid[:, :, *(item for n in phase for item in (slice(None), n))]
        cuts = (slice(start, start + n) for start, n in zip(starts, space, strict=True))
        found.append(phases[phase][:, :, *cuts])
    return found


def _gathered_greatest(x: Tensor, axis: int, frame: Frame, positions: int) -> Tensor:
    spec = build.Window(axis, x.ndim, frame.stride, frame.dilation)
    windows = wrap(build.window(node_of(x.detach()[..., None]), spec, positions, frame.taps))
    taps = arange(frame.taps, dtype="int32")
    first = _first_tap([frame], (positions,)).reshape(-1, *[1] * (x.ndim - axis))
    is_greatest = (windows == windows.max(-1, keepdims=True)) & (taps >= first)
    found = where(isnan(windows), ~taps, where(is_greatest, taps, frame.taps - 1)).min(-1)
    starts = arange(positions).reshape(positions, *[1] * (x.ndim - 1 - axis)) * frame.stride
    places = starts + where(found < 0, ~found, found) * frame.dilation
    return wrap(build.gather(node_of(x), node_of(places), axis))


def avg_pool(
    axes: int,
    given: Tensor,
    size: Any,
    moves: tuple[Any, Any, Any],
    ceil: bool,
    counts_padding: bool,
    divisor: int | None = None,
) -> Any:
    """A convolution of each channel with ones."""
    op = f"avg_pool{axes}d"
    x = batched(op, floats(op, given), axes)
    frames = _pool_frames(op, x, size, moves, ceil)
    space, channels = positions_in(op, x, frames), x.shape[1]
    filters = ones((channels, min(channels, 1), *(frame.taps for frame in frames)), x.dtype)
    total = filtered(x, Role.IMAGE, filters, channels or 1, frames, space)
    if divisor is not None and not whole(op, "divisor_override", divisor):
        raise ArgumentError(f"{op} cannot divide by a divisor_override of 0.")
    counts: list[Any] = []
    for frame, length, positions in zip(frames, x.shape[2:], space, strict=True):
        margin = frame.before * counts_padding
        starts = arange(positions) * frame.stride - frame.before
        is_whole = frame.before == margin and frame.after == margin
        inside = clip(starts + frame.taps, None, length + margin) - clip(starts, -margin)
        counts.append(
            frame.taps if is_whole else inside.reshape(-1, *[1] * (axes - 1 - len(counts)))
        )
    y = total / (divisor or math.prod(counts))
    return y.reshape(y.shape[-given.ndim :])


@primitive
def max_pool1d(
    input: Array,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Array:
    """The greatest value in each window. Of tied ones, the first gets the gradient."""
    return max_pool(1, input, kernel_size, (stride, padding, dilation), ceil_mode)


@primitive
def avg_pool1d(
    input: Array,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:
    """The mean of each window."""
    return avg_pool(1, input, kernel_size, (stride, padding, 1), ceil_mode, count_include_pad)


@primitive
def max_pool2d(
    input: Array,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Array:
    """As `max_pool1d`, over a height and a width."""
    return max_pool(2, input, kernel_size, (stride, padding, dilation), ceil_mode)


@primitive
def avg_pool2d(
    input: Array,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """As `avg_pool1d`, over a height and a width."""
    options = ceil_mode, count_include_pad, divisor_override
    return avg_pool(2, input, kernel_size, (stride, padding, 1), *options)


@primitive
def max_pool3d(
    input: Array,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Array:
    """As `max_pool1d`, over a depth, a height and a width."""
    return max_pool(3, input, kernel_size, (stride, padding, dilation), ceil_mode)


@primitive
def avg_pool3d(
    input: Array,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """As `avg_pool1d`, over a depth, a height and a width."""
    options = ceil_mode, count_include_pad, divisor_override
    return avg_pool(3, input, kernel_size, (stride, padding, 1), *options)
