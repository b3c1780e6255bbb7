"""Layers that tell a sequence of shape (..., time, width) where each of its steps lies."""

import numpy as np

from opwright.errors import ArgumentError, ShapeError
from opwright.frontend.tensor.tensor import Array
from opwright.frontend.tracing.primitive import primitive
from opwright.ir.dtypes import float64
from opwright.nn.checks import check_axes, name_of, size
from opwright.nn.module import Module, Parameter
from opwright.ops.attention import rotary_pos_embedding
from opwright.ops.checks import floats, unrounded
from opwright.ops.contract import embedding
from opwright.ops.create import arange
from opwright.ops.elementwise import cos, sin
from opwright.ops.random import randn
from opwright.ops.shape import stack
from opwright.runtime.context import current


def _positions(layer: Module, x: Array, width: int, positions: Array) -> Array:
    """0, 1, 2 and so on unless they are given, in a shape that broadcasts over `x[..., 0]`."""
    if x.ndim < 2 or x.shape[-1] != width:
        raise ShapeError(
            f"{name_of(layer)} needs an input of shape (..., time, {width}), not {x.shape}."
        )
    time = x.shape[-2]
    if positions is None:
        return arange(time) if current.trace else np.arange(time)
    batched = [(batch, time) for batch in {x.shape[0], 1} if x.ndim > 2]
    check_axes(layer, "positions", positions, (time,), *batched)
    if positions.ndim == 1:
        return positions
    return positions.reshape(positions.shape[0], *[1] * (x.ndim - 3), time)


def _checked_base(layer: Module, base: float) -> float:
    if not base > 0:
        raise ArgumentError(f"{name_of(layer)} needs a base above 0, not {base}.")
    return float(base)


class SinusoidalPositions(Module):
    """Adds the sine and cosine of `position / base ** (2i / width)` to elements 2i and 2i + 1."""

    def __init__(self, embedding_dim: int, *, base: float = 10000.0) -> None:
        self.embedding_dim = size(self, "embedding_dim", embedding_dim)
        self.base = _checked_base(self, base)

    def forward(self, input: Array, positions: Array = None) -> Array:
        positions = _positions(self, input, self.embedding_dim, positions)
        return _add_waves(input, positions, base=self.base)


@primitive
def _add_waves(x: Array, positions: Array, *, base: float) -> Array:
    x, width = floats("SinusoidalPositions", x), x.shape[-1]
    # In float32, the angles of late positions would be visibly off.
    rates = base ** (arange(0, width, 2, dtype=float64) / -width)
    angles = positions.astype(float64)[..., None] * rates
    waves = stack([sin(angles), cos(angles)], -1).reshape(*positions.shape, 2 * len(rates))
    return x + unrounded(waves[..., :width], x.dtype)


class LearnedPositions(Module):
    """Adds a row of `weight` for each position. The table starts as an `Embedding`'s does."""

    def __init__(self, max_length: int, embedding_dim: int) -> None:
        self.max_length = size(self, "max_length", max_length)
        self.embedding_dim = size(self, "embedding_dim", embedding_dim)
        self.weight = Parameter(randn(max_length, embedding_dim))

    def forward(self, input: Array, positions: Array = None) -> Array:
        rows = _positions(self, input, self.embedding_dim, positions)
        if positions is None and rows.shape[0] > self.max_length:
            raise ShapeError(
                f"LearnedPositions has a max_length of {self.max_length}, but got {rows.shape[0]} "
                "steps."
            )
        return input + embedding(rows, self.weight)


class RotaryPositions(Module):
    """Turns queries or keys, so that their products depend only on the distance between them."""

    def __init__(self, head_dim: int, *, base: float = 10000.0, interleaved: bool = False) -> None:
        self.head_dim = size(self, "head_dim", head_dim)
        if head_dim % 2:
            raise ArgumentError(f"RotaryPositions turns pairs, so head_dim cannot be {head_dim}.")
        self.base, self.interleaved = _checked_base(self, base), interleaved

    def forward(self, input: Array, positions: Array = None) -> Array:
        positions = _positions(self, input, self.head_dim, positions)
        return rotary_pos_embedding(input, positions, base=self.base, interleaved=self.interleaved)
