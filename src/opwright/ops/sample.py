"""Reading an image or a volume at positions that lie between its elements."""

import functools
import itertools
import math
import operator

from opwright.errors import ShapeError
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tracing.primitive import primitive
from opwright.frontend.tracing.trace import node_of, wrap
from opwright.ir import build, dtypes
from opwright.ir.strides import contiguous
from opwright.ops.checks import floats, one_of
from opwright.ops.elementwise import floor, round, where
from opwright.ops.shape import concat, stack


def _position(at: Tensor, length: int, padding_mode: str, aligned: bool) -> Array:
    """From -1 and 1 at the two ends, to elements."""
    at = (at + 1) * ((length - 1) / 2) if aligned else (at + 1) * (length / 2) - 0.5
    if padding_mode == "reflection":
        start, span = (0, length - 1) if aligned else (-0.5, length)
        folded = abs(at - start) % (2 * span or 1)
        at = where(folded > span, 2 * span - folded, folded) + start
    if padding_mode == "zeros":
        return at
    return where(at > 0, where(at < length - 1, at, length - 1), 0)


def _neighbours(at: Tensor, mode: str) -> list[tuple[Array, Array]]:
    """Each with its weight."""
    if mode == "nearest":
        return [(round(at), 1)]
    share = at - floor(at)
    return [(floor(at), 1 - share), (floor(at) + 1, share)]


@primitive
def grid_sample(
    input: Array,
    grid: Array,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> Array:
    """`input` at the points of `grid`, as in PyTorch. `mode` is "bilinear" or "nearest".

    `input` is (batch, channels, height, width), and `grid` (batch, rows, columns, 2) has x and y
    from -1 to 1. A volume has a depth too, and its grid a z.
    """
    op, axes = "grid_sample", input.ndim - 2
    one_of(op, "mode", mode, ("bilinear", "nearest"))
    one_of(op, "padding_mode", padding_mode, ("zeros", "border", "reflection"))
    fits = axes in (2, 3) and grid.ndim == input.ndim and grid.shape[-1] == axes
    if not fits or grid.shape[0] != input.shape[0] or 0 in input.shape[2:]:
        raise ShapeError(
            f"{op} needs an input (batch, channels, height, width) and a grid (batch, rows, "
            f"columns, 2), or both with a depth, but got {input.shape} and {grid.shape}."
        )
    (batch, channels, *space), count = input.shape, math.prod(grid.shape[1:-1])
    points = floats(op, grid).reshape(batch, count, axes)
    sides = [
        _neighbours(_position(points[..., -1 - n, None], length, padding_mode, align_corners), mode)
        for n, length in enumerate(space)
    ]
    table = floats(op, input).reshape(batch, channels, math.prod(space)).swapaxes(1, 2)
    places, masks, weights = [], [], []
    for corner in itertools.product(*sides):
        pairs = [(at, (at >= 0) & (at < n)) for (at, _), n in zip(corner, space, strict=True)]
        steps = zip(pairs, contiguous(tuple(space)), strict=True)
        places.append(sum(where(ok, at, 0).astype(dtypes.int64) * step for (at, ok), step in steps))
        masks.append(functools.reduce(operator.and_, (ok for _, ok in pairs)))
        weights.append(math.prod(weight for _, weight in corner))
    # One gather for all corners, so that the gradient is one scatter.
    index = build.broadcast(node_of(concat(places, 1)), (batch, len(places) * count, channels))
    rows = wrap(build.gather(node_of(table), index, 1)).reshape(batch, len(places), count, channels)
    rows = where(stack(masks, 1), rows, 0)
    y = (rows if mode == "nearest" else rows * stack(weights, 1)).sum(1)
    return y.swapaxes(1, 2).reshape(batch, channels, *grid.shape[1:-1])
