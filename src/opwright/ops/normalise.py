"""Normalisation: over the last axis, or of channels on axis 1 as in PyTorch."""

import math
from collections.abc import Sequence

from opwright.errors import ArgumentError, ShapeError
from opwright.frontend.tensor.tensor import Array
from opwright.frontend.tracing.primitive import primitive
from opwright.ir.dtypes import HALF_FLOATS
from opwright.ops.checks import at_least, floats, unrounded
from opwright.ops.elementwise import rsqrt
from opwright.ops.reduce import mean
from opwright.runtime.context import no_grad, recordable


def _normalised_axes(op: str, x: Array, **parameters: Array) -> tuple[int, ...]:
    """The last axis, or as many last axes as the parameters have."""
    given = {name: value.shape for name, value in parameters.items() if value is not None}
    count = max([1, *map(len, given.values())])
    for name, shape in given.items():
        if shape != x.shape[-count:]:
            raise ShapeError(
                f"{op} needs a {name} of shape {x.shape[-count:]} for an input of shape "
                f"{x.shape}, not {shape}."
            )
    return tuple(range(-count, 0))


@primitive
def layer_norm(x: Array, weight: Array = None, bias: Array = None, eps: float = 1e-5) -> Array:
    """Mean 0 and variance 1 over the last axis, or over the axes that `weight` covers."""
    axes = _normalised_axes("layer_norm", x, weight=weight, bias=bias)
    return _scaled(x, _standardised(floats("layer_norm", x), axes, eps)[0], weight, bias)


def _standardised(x: Array, axes: Sequence[int], eps: float) -> tuple[Array, Array, Array]:
    """Also gives the mean and the variance."""
    centre = mean(x, axes, keepdims=True)
    centred = x - centre
    variance = mean(centred * centred, axes, keepdims=True)
    return centred * rsqrt(variance + eps), centre, variance


def _scaled(x: Array, y: Array, weight: Array, bias: Array = None) -> Array:
    """A 16-bit `x` gives a 16-bit result, even beside parameters in float32."""
    y = y if weight is None else y * weight
    y = y if bias is None else y + bias
    return unrounded(y, x.dtype) if x.dtype in HALF_FLOATS else y


@primitive
def rms_norm(x: Array, weight: Array = None, eps: float = 1e-6) -> Array:
    """A root mean square of 1 over the last axis, or over the axes that `weight` covers."""
    x = floats("rms_norm", x)
    y = x * rsqrt(mean(x * x, _normalised_axes("rms_norm", x, weight=weight), keepdims=True) + eps)
    return _scaled(x, y, weight)


@primitive
def fused_add_norm(
    x: Array, residual: Array, weight: Array = None, bias: Array = None, eps: float = 1e-5
) -> Array:
    """`layer_norm(x + residual)`."""
    return layer_norm(floats("fused_add_norm", x) + residual, weight, bias, eps)


def _by_channel(op: str, x: Array, **parameters: Array) -> list[Array]:
    """Each parameter in a shape that broadcasts along axis 1 of `x`."""
    if x.ndim < 2:
        raise ShapeError(f"{op} needs an input of shape (batch, channels, ...), not {x.shape}.")
    for name, value in parameters.items():
        if value is not None and value.shape != x.shape[1:2]:
            raise ShapeError(
                f"{op} needs a {name} of shape {x.shape[1:2]} for an input of shape {x.shape}, "
                f"not {value.shape}."
            )
    shape = (x.shape[1], *[1] * (x.ndim - 2))
    return [None if value is None else value.reshape(shape) for value in parameters.values()]


@primitive
def group_norm(
    x: Array, num_groups: int, weight: Array = None, bias: Array = None, eps: float = 1e-5
) -> Array:
    """Mean 0 and variance 1 within each sample's groups of channels."""
    op = "group_norm"
    weight, bias = _by_channel(op, x, weight=weight, bias=bias)
    if x.shape[1] % at_least(op, "num_groups", num_groups, 1):
        raise ShapeError(f"{op} cannot cut the channels of {x.shape} into {num_groups} groups.")
    groups = floats(op, x).reshape(x.shape[0], num_groups, math.prod(x.shape[1:]) // num_groups)
    return _scaled(x, _standardised(groups, [2], eps)[0].reshape(x.shape), weight, bias)


@recordable
def batch_norm(
    x: Array,
    running_mean: Array = None,
    running_var: Array = None,
    weight: Array = None,
    bias: Array = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Array:
    """Normalises each channel by the running statistics or, in `training`, by the batch's own.

    In training, it also moves the running statistics toward the batch's, in place.
    """
    y, *updated = _batch_norm(x, (running_mean, running_var), weight, bias, training, momentum, eps)
    with no_grad():
        for statistic, value in zip((running_mean, running_var), updated, strict=False):
            statistic[...] = value
    return y


@primitive
def _batch_norm(
    x: Array,
    running: tuple[Array, Array],
    weight: Array,
    bias: Array,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Array, ...]:
    op, (running_mean, running_var) = "batch_norm", running
    x = floats(op, x)
    weight, bias, centre, variance = _by_channel(
        op, x, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var
    )
    if (centre is None) != (variance is None) or (centre is None and not training):
        raise ArgumentError(f"{op} needs both running statistics, or neither and training=True.")
    if not training:
        return (_scaled(x, (x - centre) * rsqrt(variance + eps), weight, bias),)
    count = math.prod(x.shape[:1] + x.shape[2:])
    if count < 2:
        raise ShapeError(
            f"{op} needs two or more values for each channel to train, not shape {x.shape}."
        )
    y, centre, variance = _standardised(x, [0, *range(2, x.ndim)], eps)
    with no_grad():
        variance = variance.reshape(-1)
        news = (centre.reshape(-1), variance + variance / (count - 1))
        moved = [
            old + momentum * (new - old)
            for old, new in zip(running, news, strict=True)
            if old is not None
        ]
    return _scaled(x, y, weight, bias), *moved
