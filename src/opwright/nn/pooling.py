"""Pooling layers. Inputs are (batch, channels, *space), and the batch may be left out."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opwright.errors import ArgumentError, ShapeError
from opwright.frontend.tensor.tensor import Array
from opwright.frontend.tracing.primitive import primitive
from opwright.nn.checks import check_axes, name_of, size, unsupported
from opwright.nn.convolutions import PerAxis
from opwright.nn.module import Module
from opwright.ops.elementwise import where
from opwright.ops.indexing import take
from opwright.ops.pool import avg_pool2d, max_pool2d
from opwright.ops.windows import per_axis


class _Pool(Module):
    """Pooling along a length is pooling over an image of one row."""

    _space: tuple[str, ...]

    def __init__(
        self, kernel_size: PerAxis, stride: PerAxis | None, padding: PerAxis, ceil_mode: bool
    ) -> None:
        self.kernel_size, self.padding, self.ceil_mode = kernel_size, padding, ceil_mode
        self.stride = kernel_size if stride is None else stride
        self._window()  # A bad size fails now, and not at the first call.

    def _pair(self, setting: str, least: int) -> tuple[int, ...]:
        """The least value of a setting is also the one that leaves the single row as it is."""
        given = per_axis(name_of(self), setting, getattr(self, setting), len(self._space), least)
        return (least, *given)[-2:]

    def _window(self) -> list[tuple[int, ...]]:
        return [self._pair("kernel_size", 1), self._pair("stride", 1), self._pair("padding", 0)]

    def _pool(self, image: Array) -> Array:
        raise NotImplementedError

    def forward(self, input: Array) -> Array:
        sample = ("channels", *self._space)
        check_axes(self, "an input", input, ("batch", *sample), sample)
        if len(self._space) == 2:
            return self._pool(input)
        return self._pool(input[..., None, :])[..., 0, :]


class _MaxPool(_Pool):
    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        unsupported(self, return_indices=return_indices)
        self.dilation = dilation
        super().__init__(kernel_size, stride, padding, ceil_mode)

    def _window(self) -> list[tuple[int, ...]]:
        return [*super()._window(), self._pair("dilation", 1)]

    def _pool(self, image: Array) -> Array:
        return max_pool2d(image, *self._window(), self.ceil_mode)


class _AvgPool(_Pool):
    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad = count_include_pad

    def _pool(self, image: Array) -> Array:
        return avg_pool2d(image, *self._window(), self.ceil_mode, self.count_include_pad)


class MaxPool1d(_MaxPool):
    """The greatest value in each window of (batch, channels, length)."""

    _space = ("length",)


class MaxPool2d(_MaxPool):
    """The greatest value in each window of (batch, channels, height, width)."""

    _space = ("height", "width")


class AvgPool1d(_AvgPool):
    """The mean of each window of (batch, channels, length)."""

    _space = ("length",)


class AvgPool2d(_AvgPool):
    """The mean of each window of (batch, channels, height, width)."""

    _space = ("height", "width")


class AdaptiveAvgPool2d(Module):
    """Averages any image down to `output_size`, in which None keeps a length as it is."""

    def __init__(self, output_size: int | Sequence[int | None] | None) -> None:
        self.output_size = output_size
        self._lengths()  # A bad size fails now, and not at the first call.

    def _lengths(self) -> list[int | None]:
        given: Any = self.output_size
        pair = given if isinstance(given, Sequence) else (given, given)
        if len(pair) != 2:
            raise ArgumentError(f"{name_of(self)} needs one output_size or two, not {given!r}.")
        return [None if n is None else size(self, "output_size", n) for n in pair]

    def forward(self, input: Array) -> Array:
        sample = ("channels", "height", "width")
        check_axes(self, "an input", input, ("batch", *sample), sample)
        if 0 in input.shape[-2:]:
            raise ShapeError(f"{name_of(self)} cannot average the empty image of {input.shape}.")
        return _adaptive_mean(input, *self._lengths())


@primitive
def _adaptive_mean(image: Array, height: int | None, width: int | None) -> Array:
    return _means_along(_means_along(image, image.ndim - 1, width), image.ndim - 2, height)


def _means_along(x: Array, axis: int, count: int | None) -> Array:
    """Each of `count` windows covers its share of the axis, rounded outward."""
    length = x.shape[axis]
    count = length if count is None else count
    if length % count == 0:
        shape = (*x.shape[:axis], count, length // count, *x.shape[axis + 1 :])
        return x.reshape(shape).mean(axis + 1)
    # Windows differ in length, so each is gathered at the longest and its surplus is masked.
    edges = np.arange(count + 1) * length / count
    starts, ends = np.floor(edges[:-1, None]).astype(int), np.ceil(edges[1:, None]).astype(int)
    places = starts + np.arange((ends - starts).max())
    windows = take(x.swapaxes(axis, -1), np.minimum(places, length - 1), -1)
    return (where(places < ends, windows, 0).sum(-1) / (ends - starts)[:, 0]).swapaxes(axis, -1)
