"""Arrays as tiles, and tiles in blocks whose transforms stay in a core's own cache.

An array is (volumes, planes, height, width, channels), so that vectors run along the channels.
A batch of images is one volume.
"""

import math
from collections.abc import Sequence

from opwright.compiler.graph.convolutions.winograd.transforms import Grid
from opwright.ir import build
from opwright.ir.node import Node, Shape
from opwright.ir.sizes import estimate
from opwright.ir.strides import largest_divisor

BLOCK_ORDER = (0, 1, 3, 2, 4, 5, 6)
"""Of the axes that `in_blocks` gives, in memory."""


def as_volumes(x: Node) -> Node:
    """From a convolution's axes."""
    x = build.reshape(x, (x.shape[0], *x.shape[2:]))
    x = build.move_axis(x, 1, x.ndim - 1)
    return build.reshape(x, (1, *x.shape)[-5:])


def padded(x: Node, befores: Sequence[int], lengths: Sequence[int]) -> Node:
    """By `concat`, since a kernel that transposes cannot also mask."""
    for axis, (before, length) in enumerate(zip(befores, lengths, strict=True), 1):
        ends = (build.zeros_along(x, axis, n) for n in (before, length - before - x.shape[axis]))
        x = build.concat([next(ends), x, next(ends)], axis)
    return x


def interior(x: Node, befores: Sequence[int], shape: Shape) -> Node:
    """The inverse of those two."""
    space = (shape[0], *shape[3:])[-3:]
    for axis, stretch in enumerate(zip(befores, space, strict=True), 1):
        x = build.slice_axis(x, axis, *stretch)
    x = build.reshape(x, (shape[0], *shape[3:], shape[2]))
    return build.reshape(build.move_axis(x, x.ndim - 1, 1), shape)


def folded(x: Node, stride: int) -> Node:
    """A block with the pixels of each stride among its channels. The filter then moves by 1."""
    planes, height, width, channels = x.shape
    x = build.reshape(x, (planes, height // stride, stride, width // stride, stride * channels))
    x = build.move_axis(x, 2, 3)
    return build.reshape(x, (*x.shape[:3], stride * stride * channels))


def spread(x: Node, stride: int) -> Node:
    """One place of all tiles, as (planes, down, 1, rows of a stride, across, 1, the rest)."""
    planes, down, across, channels = x.shape
    x = build.reshape(x, (planes, down, 1, across, 1, stride, channels // stride))
    return build.move_axis(x, 5, 3)


def joined(parts: Grid) -> Node:
    """The block whose tiles of 2x2 have these `spread` places, no longer folded."""
    x = build.concat([build.concat(row, 5) for row in parts], 2)
    planes, down, _, stride, across, _, rest = x.shape
    return build.reshape(x, (planes, 2 * stride * down, 2 * stride * across, rest // stride))


def grid(x: Node, side: int, step: int) -> Grid:
    """For each place in a tile, its value in every tile."""
    down, across = ((n - side) // step + 1 for n in x.shape[1:3])
    rows = (build.slice_axis(x, 1, n, down, step) for n in range(side))
    return [[build.slice_axis(row, 2, n, across, step) for n in range(side)] for row in rows]


def stacked(parts: Grid, depth: int = 1) -> Node:
    """As (places, tiles, channels). A tile also has the channels of the next `depth - 1` planes."""
    planes, *space, channels = parts[0][0].shape
    shape = (1, planes, math.prod(space), 1, channels)
    x = build.concat([build.reshape(x, shape) for row in parts for x in row], 0)
    x = build.window(x, build.Window(1, 3, 1, 1), planes - depth + 1, depth)
    return build.reshape(x, (x.shape[0], x.shape[1] * x.shape[2], depth * channels))


def unstacked(x: Node, shape: Shape) -> Grid:
    count, side = x.shape[0], math.isqrt(x.shape[0])
    parts = [build.reshape(build.slice_axis(x, 0, n, 1), shape) for n in range(count)]
    return [parts[n : n + side] for n in range(0, count, side)]


def block_for(tiles: Sequence[int], most: int, *, is_deep: bool) -> tuple[int, int]:
    """How many of the planes, and of their rows of tiles, make a block of `most` tiles or fewer."""
    planes, down, across = tiles
    room = most // estimate(across)
    if is_deep:  # The planes that two blocks share are transformed twice.
        planes = largest_divisor(planes, room)
        return planes, largest_divisor(down, room // planes)
    rows = largest_divisor(down, room)
    if rows < down and 6 * rows * estimate(across) >= most:
        return 1, rows
    return largest_divisor(planes, room // estimate(down)), down


def in_blocks(x: Node, steps: tuple[int, int], overlaps: tuple[int, int]) -> Node:
    """As (volumes, slabs, bands, planes, rows, width, channels)."""
    x = build.reshape(x, (*x.shape[:3], 1, 1, *x.shape[3:]))
    for axis, (step, overlap) in enumerate(zip(steps, overlaps, strict=True), 1):
        count = (x.shape[axis] - overlap) // step
        x = build.window(x, build.Window(axis, axis + 2, step, 1), count, step + overlap)
    return x


def in_runs(x: Node, fewest: int) -> Node:
    """Blocks with a fourth leading axis, taken from the longest. `fewest` runs or more remain."""
    counts = x.shape[:3]
    axis = max(range(3), key=lambda n: estimate(counts[n]))
    length = largest_divisor(counts[axis], estimate(math.prod(counts)) // fewest)
    x = build.reshape(x, (*counts[:axis], counts[axis] // length, length, *x.shape[axis + 1 :]))
    return build.move_axis(x, axis + 1, 3)


def from_blocks(x: Node) -> Node:
    """From a loop's result that is stacked in `BLOCK_ORDER`."""
    volumes, slabs, planes, bands, rows, *rest = x.shape
    return build.reshape(x, (volumes, slabs * planes, bands * rows, *rest))
