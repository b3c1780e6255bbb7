"""Scaled dot-product attention, and rotary positions.

Attention is written as if it held all its scores. The compiler keeps it from that.
"""

import math

from opwright.errors import DTypeError, ShapeError
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tracing.primitive import primitive
from opwright.frontend.tracing.trace import active
from opwright.ir import dtypes
from opwright.ops import activate
from opwright.ops.checks import common_shape, floats, is_number, unrounded
from opwright.ops.create import arange, ones_like
from opwright.ops.elementwise import cos, exp, sin, where
from opwright.ops.precision import narrows
from opwright.ops.reduce import safe_shift, sum
from opwright.ops.shape import concat, split, stack, unstack


@primitive
@narrows
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Array:
    """`softmax(q @ k.T * scale) @ v`, on arrays of shape (..., heads, T, d).

    `k` and `v` may have fewer heads, each of which serves that many neighbouring heads of `q`.
    A boolean mask keeps the scores where it is true, and a float one is added to them. With
    `causal`, query i sees keys 0 to i. A query that sees no key gives zeros.
    """
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ShapeError(
            "attention needs q (..., T, d), k (..., S, d) and v (..., S, e), but got "
            f"{q.shape}, {k.shape} and {v.shape}."
        )
    queries, width = q.shape[-2:]
    batch, shared = _batch_shape(q, k, v, mask)
    q, k, v = (_grouped(floats("attention", x), batch, shared) for x in (q, k, v))
    if mask is not None:
        mask = _grouped(mask.reshape((1,) * (2 - mask.ndim) + mask.shape), batch, shared)
    scale = 1 / math.sqrt(max(width, 1)) if scale is None else scale
    scores = q @ k.swapaxes(-1, -2) * scale
    if mask is not None:
        scores = scores + mask if dtypes.is_inexact(mask.dtype) else where(mask, scores, -math.inf)
    weights = attention_weights(hide_later(scores) if causal else scores)
    if not is_number(dropout) or dropout:
        weights = weights * activate.dropout(ones_like(weights), dropout)
    return (weights @ v).reshape(*batch, queries, v.shape[-1])


def hide_later(scores: Array) -> Array:
    """Keeps each query from the keys after it."""
    queries, keys = scores.shape[-2:]
    return where(arange(keys) <= arange(queries)[:, None], scores, -math.inf)


def attention_weights(scores: Array) -> Array:
    """The softmax of each row, or zeros for a query that sees no key."""
    weights = exp(scores - safe_shift("attention", scores, -1))
    total = sum(weights, -1, keepdims=True)
    return weights * (1 / where(total == 0, 1, total))


def _batch_shape(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> tuple[tuple[int, ...], int]:
    """The result's leading axes, and the number of groups of heads."""
    ours, theirs = q.shape[:-2], common_shape("attention", [k.shape[:-2], v.shape[:-2]])
    shared = theirs[-1] if ours and theirs and ours[-1] > theirs[-1] > 1 else 1
    if shared > 1:
        if ours[-1] % shared:
            raise ShapeError(
                f"attention cannot share {shared} key heads among {ours[-1]} query heads."
            )
        theirs = (*theirs[:-1], 1)
    batch = common_shape("attention", [ours, theirs])
    if mask is None:
        return batch, shared
    if mask.dtype.kind == "c":
        raise DTypeError(f"attention needs a boolean or a float mask, not one of {mask.dtype}.")
    scores = (*batch, q.shape[-2], k.shape[-2])
    if (shape := common_shape("attention", [mask.shape, scores]))[-2:] != scores[-2:]:
        raise ShapeError(f"attention got a mask of shape {mask.shape} for scores of {scores}.")
    return shape[:-2], shared


def _grouped(x: Tensor, batch: tuple[int, ...], groups: int) -> Tensor:
    """As (..., groups, heads in a group, rows, columns), and broadcast over the whole batch."""
    *outer, heads = batch or (1,)
    if x.ndim > 2 and x.shape[-3] == groups:
        x = x[..., None, :, :]
    else:
        x = x.broadcast_to((*outer, heads, *x.shape[-2:])).reshape(
            *outer, groups, heads // groups, *x.shape[-2:]
        )
    return x.broadcast_to((*outer, groups, heads // groups, *x.shape[-2:]))


@primitive
def rotary_pos_embedding(
    x: Array, positions: Array, *, base: float = 10000.0, interleaved: bool = False
) -> Array:
    """Turns pair i of each vector in `x` (..., T, d) by `position * base ** (-2 * i / d)` radians.

    The pairs are (i, i + d / 2), or (2 * i, 2 * i + 1) if `interleaved`. `positions` is (T,), or
    has the first axes of `x` too, as (batch, T) does for (batch, heads, T, d).
    """
    op = "rotary_pos_embedding"
    x, positions = floats(op, x), active().adopt(positions)
    given, spare = positions.shape, x.ndim - 1 - positions.ndim
    if positions.ndim > 1:
        positions = positions.reshape(*given[:-1], *[1] * spare, given[-1])
    lengths = zip(positions.shape[::-1], x.shape[-2::-1], strict=False)
    if x.ndim < 2 or x.shape[-1] % 2 or spare < 0 or any(n not in (1, m) for n, m in lengths):
        raise ShapeError(
            f"{op} needs x (..., T, d) with an even d, and T positions, but got {x.shape} and "
            f"{given}."
        )
    half = x.shape[-1] // 2
    # In float32, the angle at position 100,000 would be off by a hundredth of a radian.
    angles = positions.astype(dtypes.float64)[..., None] * base ** (
        arange(half, dtype=dtypes.float64) / -half
    )
    c, s = (unrounded(f(angles), x.dtype) for f in (cos, sin))
    a, b = unstack(x.reshape(*x.shape[:-1], half, 2), -1) if interleaved else split(x, 2, -1)
    turned = [a * c - b * s, a * s + b * c]
    return stack(turned, -1).reshape(x.shape) if interleaved else concat(turned, -1)
