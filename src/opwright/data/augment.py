"""Random changes to a batch, drawn anew for each sample."""

from typing import Any

from opwright.errors import ArgumentError, ShapeError
from opwright.frontend.tensor.tensor import Array
from opwright.frontend.tracing.primitive import primitive
from opwright.ops.checks import at_least, is_number, one_axis
from opwright.ops.create import arange
from opwright.ops.elementwise import where
from opwright.ops.indexing import take_along_axis
from opwright.ops.random import rand, randint
from opwright.ops.shape import flip


@primitive
def random_shift(images: Array, pixels: int) -> Array:
    """Moves each image by up to `pixels` either way along its last two axes. Zeros move in."""
    pixels = at_least("random_shift", "pixels", pixels, 0)
    if images.ndim < 3:
        raise ShapeError(
            f"random_shift needs a batch of shape (batch, ..., height, width), not {images.shape}."
        )
    batch, *channels, height, width = images.shape
    shifts = randint(-pixels, pixels + 1, (2, batch, *[1] * (images.ndim - 1)))
    rows, columns = arange(height)[:, None] - shifts[0], arange(width) - shifts[1]
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    # One gather from whole planes is faster than one along each axis.
    sources = where(inside, rows * width + columns, 0)
    planes = images.reshape(batch, *channels, height * width)
    moved = take_along_axis(planes, sources.reshape(*sources.shape[:-2], height * width), -1)
    # False is the one zero that widens no dtype.
    return where(inside, moved.reshape(images.shape), False)


def random_flip(images: Array, p: float = 0.5, axis: int = -1, *, key: Any = None) -> Array:
    """Reverses each sample along `axis` with probability `p`."""
    # Checked out here, since inside a primitive a float has no value.
    if is_number(p) and not 0 <= p <= 1:
        raise ArgumentError(f"random_flip needs a probability from 0 to 1, not {p}.")
    return _flip_some(images, p, axis, key=key)


@primitive
def _flip_some(images: Array, p: float, axis: int) -> Array:
    if one_axis("random_flip", axis, images.shape) == 0:
        raise ShapeError(
            f"random_flip got axis {axis}, which is the batch axis of shape {images.shape}."
        )
    return where(rand(len(images), *[1] * (images.ndim - 1)) < p, flip(images, axis), images)
