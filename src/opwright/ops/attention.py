"""Scaled dot-product attention."""

import math

from opwright.errors import ShapeError
from opwright.frontend.primitive import primitive
from opwright.frontend.tensor import Array
from opwright.ops import activate
from opwright.ops.checks import common_shape
from opwright.ops.create import arange
from opwright.ops.elementwise import exp, where
from opwright.ops.reduce import safe_shift, sum


@primitive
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

    A boolean mask keeps the scores where it is true, and a float one is added to them. With
    `causal`, query i sees keys 0 to i. A query that sees no key gives zeros.
    """
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ShapeError(
            "attention needs q (..., T, d), k (..., S, d) and v (..., S, e), but got "
            f"{q.shape}, {k.shape} and {v.shape}."
        )
    common_shape("attention", [x.shape[:-2] for x in (q, k, v)])
    scores = (
        q @ k.swapaxes(-1, -2) * (1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale)
    )
    if mask is not None:
        scores = scores + mask if mask.dtype.kind == "f" else where(mask, scores, -math.inf)
    if causal:
        scores = where(arange(k.shape[-2]) <= arange(q.shape[-2])[:, None], scores, -math.inf)
    weights = exp(scores - safe_shift("attention", scores, -1))
    total = sum(weights, -1, keepdims=True)
    return activate.dropout(weights * (1 / where(total == 0, 1, total)), dropout) @ v
