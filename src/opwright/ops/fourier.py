"""Discrete Fourier transforms of any length, as in `numpy.fft`."""

from opwright.errors import ShapeError
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tracing.outside.varying import for_user
from opwright.frontend.tracing.primitive import primitive
from opwright.frontend.tracing.trace import node_of, wrap
from opwright.ir import build, dtypes
from opwright.ir.node import cast
from opwright.ops.checks import at_least, floats, inexact, one_axis, one_of

_SCALES = {"backward": 0.0, "ortho": 0.5, "forward": 1.0}
"""The power of the length by which the forward transform is divided."""


def _transform(
    op: str, x: Tensor, n: int | None, axis: int, norm: str | None, *, inverse: bool, is_real: bool
) -> Array:
    one_of(op, "norm", norm or "backward", list(_SCALES))
    takes_real, gives_real = is_real and not inverse, is_real and inverse
    x, axis = floats(op, x) if takes_real else inexact(x), one_axis(op, axis, x.shape)
    if n is None and (n := 2 * (x.shape[axis] - 1) if gives_real else x.shape[axis]) < 1:
        raise ShapeError(f"{op} has no points to transform in shape {x.shape}.")
    n = at_least(op, "n", n, 1)
    dtype = dtypes.widened(x.dtype) if takes_real else dtypes.complex_of(x.dtype)
    needed = n // 2 + 1 if gives_real else n
    node = build.slice_axis(cast(node_of(x), dtype), axis, 0, min(needed, x.shape[axis]))
    node = build.pad(node, axis, 0, needed - node.shape[axis])
    y = wrap(build.fft(node, build.Transform(axis, inverse, n, is_real)))
    power = _SCALES[norm or "backward"]
    power = power if inverse else 1 - power
    return y * for_user(n) ** power if power else y


@primitive
def fft(a: Array, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The discrete Fourier transform along `axis`, cut or padded with zeros to `n` points.

    `norm` says which direction divides by `n`: "backward" (the default), "forward", or "ortho",
    in which both divide by its root.
    """
    return _transform("fft", a, n, axis, norm, inverse=False, is_real=False)


@primitive
def ifft(a: Array, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """Undoes an `fft` with the same `norm`. The result is complex."""
    return _transform("ifft", a, n, axis, norm, inverse=True, is_real=False)


@primitive
def rfft(a: Array, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """Of real numbers: just the frequencies from 0 to n // 2, which the others mirror."""
    return _transform("rfft", a, n, axis, norm, inverse=False, is_real=True)


@primitive
def irfft(a: Array, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The `n` real numbers whose `rfft` is `a`. Unless given, `n` is taken to be even."""
    return _transform("irfft", a, n, axis, norm, inverse=True, is_real=True)
