"""Ops that carry a state along a sequence."""

import math
from collections.abc import Callable
from typing import Any

from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tracing.primitive import primitive
from opwright.frontend.tracing.trace import node_of, wrap
from opwright.frontend.transforms.derivatives import stop_gradient
from opwright.ir import build, dtypes, ops
from opwright.ir.dtypes import DType
from opwright.ops.checks import (
    along_axis,
    floats,
    method,
    real_numbers,
    tested,
    unrounded,
)
from opwright.ops.contract import linear
from opwright.ops.create import arange, full
from opwright.ops.elementwise import add, exp, isfinite, isnan, log, maximum, multiply, tanh, where
from opwright.ops.scan import scan

_WIDE_ENOUGH = 16
"""With this many elements after the axis, a loop over it fills its vectors."""


def _accumulator(dtype: DType) -> DType:
    """In 64 bits, a long serial sum loses nothing that the result could hold."""
    return dtypes.promote(dtype, dtypes.float64) if dtypes.is_inexact(dtype) else dtypes.int64


def _narrowed(total: Tensor, dtype: DType) -> Tensor:
    return unrounded(total, dtype) if dtypes.is_inexact(dtype) else total


def _running(x: Tensor, axis: int, combine: Callable[..., Array], start: float) -> Array:
    wide = _accumulator(x.dtype)

    def step(total: Tensor, item: Tensor) -> tuple[Array, Array]:
        total = combine(total, item.astype(wide))
        return total, _narrowed(total, x.dtype)

    return scan(step, full(x.shape[:axis] + x.shape[axis + 1 :], start, wide), x, axis=axis)[1]


@method
@primitive
def cumsum(x: Array, axis: int | None = None) -> Array:
    """Running sums along `axis`, or of the flattened array. Integers give int64."""
    x, axis = along_axis("cumsum", x, axis)
    if math.prod(x.shape[axis + 1 :]) >= _WIDE_ENOUGH:
        return _running(x, axis, add, 0)
    rows = node_of(x.swapaxes(axis, -1).astype(_accumulator(x.dtype)))
    return _narrowed(wrap(build.cumsum(rows)), x.dtype).swapaxes(axis, -1)


@method
@primitive
def cumprod(x: Array, axis: int | None = None) -> Array:
    """Running products. The gradient is right at zeros too."""
    return _running(*along_axis("cumprod", x, axis), multiply, 1)


def _log_add_exp(a: Tensor, b: Tensor) -> Array:
    peak = stop_gradient(maximum(a, b))
    peak = where(isfinite(peak), peak, 0)
    return peak + log(exp(a - peak) + exp(b - peak))


@primitive
def logcumsumexp(x: Array, axis: int | None = None) -> Array:
    """`log(cumsum(exp(x)))`, with no overflow."""
    return _running(
        *along_axis("logcumsumexp", floats("logcumsumexp", x), axis), _log_add_exp, -math.inf
    )


def running_extreme(op: str, x: Tensor, axis: int | None, *, greatest: bool) -> tuple[Array, Array]:
    """The values, and their positions along the axis. Of equal values, the last counts."""
    x, axis = along_axis(op, tested(real_numbers(op, x)), axis)
    others = x.shape[:axis] + x.shape[axis + 1 :]

    def step(best: tuple[Tensor, Tensor], given: tuple[Tensor, Tensor]) -> tuple[Any, Any]:
        beats = isnan(given[0]) | (given[0] >= best[0] if greatest else given[0] <= best[0])
        best = where(beats, given[0], best[0]), where(beats, given[1], best[1])
        return best, best

    worst = build.identity(ops.MAX if greatest else ops.MIN, x.dtype)
    start = full(others, worst, x.dtype), full(others, 0, dtypes.int64)
    places = arange(x.shape[axis]).reshape(build.resized((1,) * x.ndim, axis, x.shape[axis]))
    values, positions = scan(step, start, (x, places.broadcast_to(x.shape)), axis=axis)[1]
    return values, positions


@primitive
def cummax(x: Array, axis: int | None = None) -> Array:
    """Running maxima. Of equal values, the last gets the gradient."""
    return running_extreme("cummax", x, axis, greatest=True)[0]


@primitive
def cummin(x: Array, axis: int | None = None) -> Array:
    """Running minima. Of equal values, the last gets the gradient."""
    return running_extreme("cummin", x, axis, greatest=False)[0]


@primitive(shapes="... i, ... h, h i, h h -> ... h, ... h")
def stateful_update(x: Array, state: Array, w: Array, u: Array) -> tuple[Array, Array]:
    """One step of a recurrent layer. Its output and its next state are the same."""
    following = tanh(linear(x, w) + linear(state, u))
    return following, following
