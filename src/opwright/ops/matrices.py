"""Diagonals and triangular systems."""

from opwright.errors import ShapeError
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tracing.primitive import primitive
from opwright.ops.checks import common_shape, inexact, many_axes, whole
from opwright.ops.shape import concat


def on_diagonal(x: Tensor, offset: int, axis1: int, axis2: int) -> Tensor:
    """It is made of views alone, so a write to it reaches `x` wherever a reshape is a view."""
    axes = many_axes("diagonal", (axis1, axis2), x.shape)
    offset = whole("diagonal", "an offset", offset)
    x = x.permute(*(n for n in range(x.ndim) if n not in axes), *axes)
    x = x[..., max(-offset, 0) :, max(offset, 0) :]
    length = min(x.shape[-2:])
    flat: Tensor = x[..., :length, :length].reshape(*x.shape[:-2], length * length)
    return flat[..., :: length + 1]


@primitive
def diagonal(x: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """The entries `[i, i + offset]` of the two axes, along a new last axis."""
    return on_diagonal(x, offset, axis1, axis2).clone()


def _substituted(a: Tensor, b: Tensor, lower: bool, unit_diagonal: bool) -> Array:
    """Solves for one half of the unknowns, and takes those out of the other half's equations."""
    if a.shape[-1] <= 1:
        return b if unit_diagonal or not a.size else b / a
    halves = slice(a.shape[-1] // 2), slice(a.shape[-1] // 2, None)
    first, second = halves if lower else halves[::-1]
    known = _substituted(a[..., first, first], b[..., first, :], lower, unit_diagonal)
    rest = b[..., second, :] - a[..., second, first] @ known
    found = [known, _substituted(a[..., second, second], rest, lower, unit_diagonal)]
    return concat(found if lower else found[::-1], -2)


@primitive
def solve_triangular(
    a: Array, b: Array, *, lower: bool = False, unit_diagonal: bool = False
) -> Array:
    """The `x` with `a @ x == b`. It reads only one triangle of `a`, and is for small matrices."""
    a, b = inexact(a), inexact(b)
    if min(a.ndim, b.ndim) < 2 or not a.shape[-2] == a.shape[-1] == b.shape[-2]:
        raise ShapeError(
            f"solve_triangular needs shapes (..., n, n) and (..., n, k), not {a.shape} and "
            f"{b.shape}."
        )
    batch = common_shape("solve_triangular", [a.shape[:-2], b.shape[:-2]])
    return _substituted(a, b.broadcast_to((*batch, *b.shape[-2:])), lower, unit_diagonal).clone()
