"""Ops that carry a state along a sequence."""

import math
from collections.abc import Callable

from opwright.frontend.primitive import primitive
from opwright.frontend.tensor import Array, Tensor
from opwright.frontend.trace import node_of, wrap
from opwright.ir import build, dtypes
from opwright.ir.dtypes import DType
from opwright.ops.checks import method, one_axis, unrounded
from opwright.ops.contract import linear
from opwright.ops.create import full
from opwright.ops.elementwise import add, multiply, tanh
from opwright.ops.scan import scan

_WIDE_ENOUGH = 16
"""With this many elements after the axis, a loop over it fills its vectors."""


def _along(op: str, x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    return (x.reshape(-1), 0) if axis is None else (x, one_axis(op, axis, x.shape))


def _accumulator(dtype: DType) -> DType:
    """In 64 bits, a long serial sum loses nothing that the result could hold."""
    return dtypes.promote(dtype, dtypes.float64) if dtypes.is_inexact(dtype) else dtypes.int64


def _narrowed(total: Tensor, dtype: DType) -> Tensor:
    return unrounded(total, dtype) if dtypes.is_inexact(dtype) else total


def _running(x: Tensor, axis: int, combine: Callable[..., Array], start: int) -> Array:
    wide = _accumulator(x.dtype)

    def step(total: Tensor, item: Tensor) -> tuple[Array, Array]:
        total = combine(total, item.astype(wide))
        return total, _narrowed(total, x.dtype)

    return scan(step, full(x.shape[:axis] + x.shape[axis + 1 :], start, wide), x, axis=axis)[1]


@method
@primitive
def cumsum(x: Array, axis: int | None = None) -> Array:
    """Running sums along `axis`, or of the flattened array. Integers give int64."""
    x, axis = _along("cumsum", x, axis)
    if math.prod(x.shape[axis + 1 :]) >= _WIDE_ENOUGH:
        return _running(x, axis, add, 0)
    rows = node_of(x.swapaxes(axis, -1).astype(_accumulator(x.dtype)))
    return _narrowed(wrap(build.cumsum(rows)), x.dtype).swapaxes(axis, -1)


@method
@primitive
def cumprod(x: Array, axis: int | None = None) -> Array:
    """Running products. The gradient is right at zeros too."""
    return _running(*_along("cumprod", x, axis), multiply, 1)


@primitive(shapes="... i, ... h, h i, h h -> ... h, ... h")
def stateful_update(x: Array, state: Array, w: Array, u: Array) -> tuple[Array, Array]:
    """One step of a recurrent layer. Its output and its next state are the same."""
    following = tanh(linear(x, w) + linear(state, u))
    return following, following
