"""Normalisation over the last axis."""

from opwright.errors import ShapeError
from opwright.frontend.primitive import primitive
from opwright.frontend.tensor import Array
from opwright.ops.checks import floats
from opwright.ops.elementwise import rsqrt
from opwright.ops.reduce import mean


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
    centred = x - mean(x, axes, keepdims=True)
    y = centred * rsqrt(mean(centred * centred, axes, keepdims=True) + eps)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


@primitive
def rms_norm(x: Array, weight: Array = None, eps: float = 1e-6) -> Array:
    """A root mean square of 1 over the last axis, or over the axes that `weight` covers."""
    x = floats(x)
    y = x * rsqrt(mean(x * x, _normalised_axes("rms_norm", x, weight=weight), keepdims=True) + eps)
    return y if weight is None else y * weight


@primitive
def fused_add_norm(
    x: Array, residual: Array, weight: Array = None, bias: Array = None, eps: float = 1e-5
) -> Array:
    """`layer_norm(x + residual)`."""
    return layer_norm(floats(x) + residual, weight, bias, eps)
