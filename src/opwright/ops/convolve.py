"""Convolutions, with PyTorch's arguments and layouts."""

import functools
import math
import operator
from typing import Any

from opwright.errors import ShapeError
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tracing.primitive import primitive
from opwright.ops.checks import at_least
from opwright.ops.precision import narrows
from opwright.ops.windows import MOST_UNROLLED_TAPS, Windows, batched, slides_for


def _convolve(
    axes: int,
    given: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    moves: tuple[Any, Any, Any],
    groups: int,
) -> Tensor:
    op = f"conv{axes}d"
    x, groups = batched(op, given, axes), at_least(op, "groups", groups, 1)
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
    windows = Windows(op, x, slides_for(op, weight.shape[2:], *moves))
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
