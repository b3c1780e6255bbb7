"""Activation functions."""

import math
from typing import Any

from opwright.errors import ArgumentError
from opwright.frontend.tensor.tensor import Array
from opwright.frontend.tracing.primitive import primitive
from opwright.ops.checks import floats, is_number, one_of
from opwright.ops.elementwise import erf, exp, log, log1p, tanh, where
from opwright.ops.random import rand
from opwright.ops.reduce import safe_shift, sum
from opwright.runtime.context import recordable


@primitive
def relu(x: Array) -> Array:
    """`x` where it is above 0, and otherwise 0. NaN stays NaN, and the gradient at 0 is 0."""
    return where(x <= 0, 0, x)


@primitive
def leaky_relu(x: Array, negative_slope: float = 0.01) -> Array:
    """`x` where it is above 0, and otherwise `x * negative_slope`."""
    return where(x > 0, x, x * negative_slope)


@primitive
def softplus(x: Array, beta: float = 1.0, threshold: float = 20.0) -> Array:
    """`log(1 + exp(beta * x)) / beta`, or just `x` where `beta * x` is above `threshold`."""
    z = floats("softplus", x) * beta
    return where(z > threshold, x, -log_sigmoid(-z) / beta)


def log_sigmoid(x: Array) -> Array:
    positive = x > 0
    return where(positive, 0, x) - log1p(exp(where(positive, -x, x)))


@primitive
def sigmoid(x: Array) -> Array:
    """`1 / (1 + exp(-x))`, with no overflow for inputs of any size."""
    x = floats("sigmoid", x)
    positive = x > 0
    decay = exp(where(positive, -x, x))
    return where(positive, 1, decay) / (1 + decay)


@primitive
def silu(x: Array) -> Array:
    """`x * sigmoid(x)`."""
    return x * sigmoid(x)


def normal_cdf(x: Array) -> Array:
    return 0.5 + 0.5 * erf(x * math.sqrt(0.5))


@primitive
def gelu(x: Array, approximate: str = "none") -> Array:
    """`x` times the normal distribution function of `x`, or its "tanh" approximation."""
    one_of("gelu", "approximate", approximate, ("none", "tanh"))
    x = floats("gelu", x)
    if approximate == "none":
        return x * normal_cdf(x)
    return x * (0.5 + 0.5 * tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


@primitive
def softmax(x: Array, axis: int = -1) -> Array:
    """`exp(x)` over its sum along `axis`, with no overflow. An entry of -inf gives 0."""
    weights = exp(x - safe_shift("softmax", x, axis))
    return weights * (1 / sum(weights, axis, keepdims=True))


@primitive
def log_softmax(x: Array, axis: int = -1) -> Array:
    """`x - logsumexp(x)` along `axis`. It stays finite where `log(softmax(x))` would not."""
    shifted = x - safe_shift("log_softmax", x, axis)
    return shifted - log(sum(exp(shifted), axis, keepdims=True))


@primitive
def _drop(x: Array, p: float) -> Array:
    return where(rand(x.shape) >= p, x * where(p < 1, 1 / where(p < 1, 1 - p, 1), 0), 0)


@recordable
def dropout(x: Array, p: float = 0.5, training: bool = True, *, key: Any = None) -> Array:
    """Zeroes each element with probability `p`, and scales the rest by `1 / (1 - p)`."""
    if is_number(p) and not 0 <= p <= 1:
        raise ArgumentError(f"dropout needs a probability from 0 to 1, not {p}.")
    if not training or (is_number(p) and p == 0):
        return x
    return _drop(x, 1.0 * p if is_number(p) else p, key=key)
