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
from opwright.ops import pool
from opwright.ops.elementwise import where
from opwright.ops.indexing import take
from opwright.ops.windows import SPACES, per_axis


class _Pool(Module):
    _space: tuple[str, ...]

    def __init__(
        self, kernel_size: PerAxis, stride: PerAxis | None, padding: PerAxis, ceil_mode: bool
    ) -> None:
        self.kernel_size, self.padding, self.ceil_mode = kernel_size, padding, ceil_mode
        self.stride = kernel_size if stride is None else stride
        self._window()  # A bad size fails now, and not at the first call.

    def _each(self, setting: str, least: int) -> tuple[int, ...]:
        return per_axis(name_of(self), setting, getattr(self, setting), len(self._space), least)

    def _window(self) -> list[tuple[int, ...]]:
        return [self._each("kernel_size", 1), self._each("stride", 1), self._each("padding", 0)]

    def _pooled(self, kind: str, input: Array, *options: int) -> Array:
        sample = ("channels", *self._space)
        check_axes(self, "an input", input, ("batch", *sample), sample)
        return getattr(pool, f"{kind}_pool{len(self._space)}d")(input, *self._window(), *options)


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
        return [*super()._window(), self._each("dilation", 1)]

    def forward(self, input: Array) -> Array:
        return self._pooled("max", input, self.ceil_mode)


class _AvgPool(_Pool):
    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, input: Array) -> Array:
        divisor = [] if self.divisor_override is None else [self.divisor_override]
        return self._pooled("avg", input, self.ceil_mode, self.count_include_pad, *divisor)


class MaxPool1d(_MaxPool):
    """The greatest value in each window of (batch, channels, length)."""

    _space = SPACES[1]


class MaxPool2d(_MaxPool):
    """The greatest value in each window of (batch, channels, height, width)."""

    _space = SPACES[2]


class MaxPool3d(_MaxPool):
    """The greatest value in each window of (batch, channels, depth, height, width)."""

    _space = SPACES[3]


class AvgPool1d(_AvgPool):
    """The mean of each window of (batch, channels, length)."""

    _space = SPACES[1]

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode, count_include_pad)


class AvgPool2d(_AvgPool):
    """The mean of each window of (batch, channels, height, width)."""

    _space = SPACES[2]


class AvgPool3d(_AvgPool):
    """The mean of each window of (batch, channels, depth, height, width)."""

    _space = SPACES[3]


class _AdaptiveAvgPool(Module):
    _space: tuple[str, ...]

    def __init__(self, output_size: int | Sequence[int | None] | None) -> None:
        self.output_size = output_size
        self._lengths()  # A bad size fails now, and not at the first call.

    def _lengths(self) -> list[int | None]:
        given: Any = self.output_size
        axes = len(self._space)
        each = given if isinstance(given, Sequence) else [given] * axes
        if len(each) != axes:
            raise ArgumentError(f"{name_of(self)} needs one output_size or {axes}, not {given!r}.")
        return [None if n is None else size(self, "output_size", n) for n in each]

    def forward(self, input: Array) -> Array:
        sample = ("channels", *self._space)
        check_axes(self, "an input", input, ("batch", *sample), sample)
        if 0 in input.shape[-len(self._space) :]:
            raise ShapeError(f"{name_of(self)} cannot average the empty image of {input.shape}.")
        return _adaptive_mean(input, *self._lengths())


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """Averages any sequence down to `output_size`, in which None keeps a length as it is."""

    _space = SPACES[1]


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Averages any image down to `output_size`, in which None keeps a length as it is."""

    _space = SPACES[2]


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """Averages any volume down to `output_size`, in which None keeps a length as it is."""

    _space = SPACES[3]


@primitive
def _adaptive_mean(x: Array, *lengths: int | None) -> Array:
    for n, length in enumerate(reversed(lengths), 1):
        x = _means_along(x, x.ndim - n, length)
    return x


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
