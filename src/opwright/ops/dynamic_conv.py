"""Convolution whose filter differs from token to token."""

import functools
import operator

from opwright.errors import ShapeError
from opwright.frontend.tensor.tensor import Array
from opwright.frontend.tracing.primitive import primitive
from opwright.ops.shape import pad


@primitive
def dynamic_conv(x: Array, weights: Array, *, causal: bool = True) -> Array:
    """A filter for each token. `x` is (B, T, C), and `weights` (B, T, K) or (B, T, H, K).

    Each of the H filters serves C / H neighbouring channels. If `causal`, the last tap meets the
    current token; otherwise tap (K - 1) // 2 does.
    """
    heads = weights.shape[2] if weights.ndim == 4 else 1
    fits = x.ndim == 3 and weights.ndim in (3, 4) and weights.shape[:2] == x.shape[:2]
    if not fits or 0 in weights.shape[2:] or x.shape[2] % heads:
        raise ShapeError(
            "dynamic_conv needs x (B, T, C) and weights (B, T, K) or (B, T, H, K) with H dividing "
            f"C, but got {x.shape} and {weights.shape}."
        )
    (batch, time, channels), taps = x.shape, weights.shape[-1]
    before = taps - 1 if causal else (taps - 1) // 2
    padded = pad(
        x.reshape(batch, time, heads, channels // heads),
        [(0, 0), (before, taps - 1 - before), (0, 0), (0, 0)],
    )
    filters = weights.reshape(batch, time, heads, taps)
    terms = (padded[:, n : n + time] * filters[..., n : n + 1] for n in range(taps))
    return functools.reduce(operator.add, terms).reshape(x.shape)
