"""Ops that carry a state along a sequence."""

from collections.abc import Callable

from opwright.frontend.primitive import primitive
from opwright.frontend.tensor import Array, Tensor
from opwright.ir import dtypes
from opwright.ops.checks import method, one_axis
from opwright.ops.contract import linear
from opwright.ops.create import full
from opwright.ops.elementwise import add, multiply, tanh
from opwright.ops.scan import scan


def _running(
    op: str, x: Tensor, axis: int | None, combine: Callable[..., Array], start: int
) -> Array:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, one_axis(op, axis, x.shape))
    is_inexact = dtypes.is_inexact(x.dtype)
    # Carried in 64 bits, a long serial sum loses nothing that the result could hold.
    wide = dtypes.promote(x.dtype, dtypes.float64) if is_inexact else dtypes.int64

    def step(total: Tensor, item: Tensor) -> tuple[Array, Array]:
        total = combine(total, item.astype(wide))
        return total, total.astype(x.dtype if is_inexact else wide)

    return scan(step, full(x.shape[:axis] + x.shape[axis + 1 :], start, wide), x, axis=axis)[1]


@method
@primitive
def cumsum(x: Array, axis: int | None = None) -> Array:
    """Running sums along `axis`, or of the flattened array. Integers give int64."""
    return _running("cumsum", x, axis, add, 0)


@method
@primitive
def cumprod(x: Array, axis: int | None = None) -> Array:
    """Running products. The gradient is right at zeros too."""
    return _running("cumprod", x, axis, multiply, 1)


@primitive(shapes="... i, ... h, h i, h h -> ... h, ... h")
def stateful_update(x: Array, state: Array, w: Array, u: Array) -> tuple[Array, Array]:
    """One step of a recurrent layer. Its output and its next state are the same."""
    following = tanh(linear(x, w) + linear(state, u))
    return following, following
