"""Discrete Fourier transforms of any length, as in `numpy.fft`."""

from opwright.errors import ShapeError
from opwright.frontend.primitive import primitive
from opwright.frontend.tensor import Array, Tensor
from opwright.frontend.trace import node_of, wrap
from opwright.ir import build, dtypes
from opwright.ops.checks import at_least, floats, inexact, one_axis, one_of
from opwright.ops.shape import concat, pad

_SCALES = {"backward": 0.0, "ortho": 0.5, "forward": 1.0}
"""The power of the length by which the forward transform is divided."""


def _part(x: Tensor, axis: int, start: int, stop: int, step: int = 1) -> Tensor:
    return x[(slice(None),) * axis + (slice(start, stop, step),)]


def _resized(x: Tensor, axis: int, length: int) -> Array:
    """Cut short, or padded with zeros."""
    widths = [(0, max(length - old, 0) * (n == axis)) for n, old in enumerate(x.shape)]
    return pad(_part(x, axis, 0, length), widths)


def _length(op: str, x: Tensor, n: int | None, default: int) -> int:
    if n is None and default < 1:
        raise ShapeError(f"{op} has no points to transform in shape {x.shape}.")
    return default if n is None else at_least(op, "n", n, 1)


def _transform(
    op: str, x: Tensor, n: int | None, axis: int, norm: str | None, inverse: bool
) -> Array:
    one_of(op, "norm", norm or "backward", list(_SCALES))
    x, axis = inexact(x), one_axis(op, axis, x.shape)
    n = _length(op, x, n, x.shape[axis])
    z = _resized(x, axis, n).astype(dtypes.complex_of(x.dtype))
    power = _SCALES[norm or "backward"]
    return wrap(build.fft(node_of(z), axis, inverse)) / n ** (1 - power if inverse else power)


@primitive
def fft(a: Array, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    return _transform("fft", a, n, axis, norm, inverse=False)


@primitive
def ifft(a: Array, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    return _transform("ifft", a, n, axis, norm, inverse=True)


@primitive
def rfft(a: Array, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """Of real numbers: just the frequencies from 0 to n // 2, which the others mirror."""
    whole = _transform("rfft", floats("rfft", a), n, axis, norm, inverse=False)
    return _part(whole, axis % a.ndim, 0, whole.shape[axis] // 2 + 1)


@primitive
def irfft(a: Array, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The `n` real numbers whose `rfft` is `a`. Unless given, `n` is taken to be even."""
    axis = one_axis("irfft", axis, a.shape)
    n = _length("irfft", a, n, 2 * (a.shape[axis] - 1))
    half = _resized(a, axis, n // 2 + 1)
    whole = concat([half, _part(half, axis, (n - 1) // 2, 0, -1).conj()], axis)
    return _transform("irfft", whole, n, axis, norm, inverse=True).real
