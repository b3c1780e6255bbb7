"""Convolutional layers. Inputs are (batch, channels, *space), and the batch may be left out."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from opwright.errors import ArgumentError, ShapeError
from opwright.frontend.tensor.tensor import Array
from opwright.nn.checks import check_axes, name_of, size
from opwright.nn.layers import uniform_parameter
from opwright.nn.module import Module
from opwright.ops import convolve
from opwright.ops.checks import one_of
from opwright.ops.shape import pad
from opwright.ops.windows import SPACES, per_axis

PerAxis: TypeAlias = int | Sequence[int]

_PAD_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class _Convolution(Module):
    _space: tuple[str, ...]
    _is_transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
    ) -> None:
        name, axes = name_of(self), len(self._space)
        self.in_channels = size(self, "in_channels", in_channels)
        self.out_channels = size(self, "out_channels", out_channels)
        self.groups = size(self, "groups", groups)
        if in_channels % groups or out_channels % groups:
            raise ArgumentError(
                f"{name} cannot cut {in_channels} input and {out_channels} output channels into "
                f"{groups} groups."
            )
        self.kernel_size = per_axis(name, "kernel_size", kernel_size, axes, 1)
        self.stride = per_axis(name, "stride", stride, axes, 1)
        self.dilation = per_axis(name, "dilation", dilation, axes, 1)
        if isinstance(padding, str):
            one_of(name, "padding", padding, ("same", "valid"))
            if padding == "same" and max(self.stride) > 1:
                raise ArgumentError(f"{name} takes padding='same' only with a stride of 1.")
        else:
            padding = per_axis(name, "padding", padding, axes, 0)
        one_of(name, "padding_mode", padding_mode, list(_PAD_MODES))
        self.padding, self.padding_mode = padding, padding_mode

        first, second = (in_channels, out_channels)[:: 1 if self._is_transposed else -1]
        shape = (first, second // groups, *self.kernel_size)
        self.weight = uniform_parameter(shape, fan_in := math.prod(shape[1:]))
        self.bias = uniform_parameter((out_channels,), fan_in) if bias else None

    def _check(self, input: Array) -> None:
        sample = (self.in_channels, *self._space)
        check_axes(self, "an input", input, ("batch", *sample), sample)

    def forward(self, input: Array) -> Array:
        self._check(input)
        padding: PerAxis | str = self.padding
        if self.padding_mode != "zeros":
            widths = [(0, 0)] * (input.ndim - len(self._space)) + self._pad_widths()
            input, padding = pad(input, widths, _PAD_MODES[self.padding_mode]), 0
        return getattr(convolve, f"conv{len(self._space)}d")(
            input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups
        )

    def _pad_widths(self) -> list[tuple[int, int]]:
        if not isinstance(self.padding, str):
            return [(width, width) for width in self.padding]
        pairs = zip(self.kernel_size, self.dilation, strict=True)
        totals = [(taps - 1) * gap if self.padding == "same" else 0 for taps, gap in pairs]
        return [(total // 2, total - total // 2) for total in totals]


class Conv1d(_Convolution):
    """The weight is (out_channels, in_channels / groups, taps)."""

    _space = SPACES[1]


class Conv2d(_Convolution):
    """The weight is (out_channels, in_channels / groups, height, width)."""

    _space = SPACES[2]


class Conv3d(_Convolution):
    """The weight is (out_channels, in_channels / groups, depth, height, width)."""

    _space = SPACES[3]


class _TransposedConvolution(_Convolution):
    _is_transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: PerAxis = 1,
        padding_mode: str = "zeros",
    ) -> None:
        name, axes = name_of(self), len(self._space)
        one_of(name, "padding_mode", padding_mode, ["zeros"])
        padding = per_axis(name, "padding", padding, axes, 0)
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        )
        self.output_padding = per_axis(name, "output_padding", output_padding, axes, 0)

    def forward(self, input: Array, output_size: Sequence[int] | None = None) -> Array:
        """`output_size` picks among the sizes that a stride leaves open."""
        self._check(input)
        axes, extra = len(self._space), self.output_padding
        if output_size is not None:
            settings = self.stride, self.dilation, self.kernel_size, map(int, self.padding)
            least = [
                (n - 1) * stride + gap * (taps - 1) + 1 - 2 * width
                for n, stride, gap, taps, width in zip(input.shape[-axes:], *settings, strict=True)
            ]
            extra = tuple(n - m for n, m in zip(output_size[-axes:], least, strict=False))
            if len(extra) < axes or not all(
                0 <= n < m for n, m in zip(extra, self.stride, strict=True)
            ):
                raise ShapeError(
                    f"{name_of(self)} cannot give the size {tuple(output_size)}. It gives "
                    f"{tuple(least)}, or more by less than its stride."
                )
        moves = self.stride, self.padding, extra, self.groups, self.dilation
        return getattr(convolve, f"conv_transpose{axes}d")(input, self.weight, self.bias, *moves)


class ConvTranspose1d(_TransposedConvolution):
    """The weight is (in_channels, out_channels / groups, taps)."""

    _space = SPACES[1]


class ConvTranspose2d(_TransposedConvolution):
    """The weight is (in_channels, out_channels / groups, height, width)."""

    _space = SPACES[2]


class ConvTranspose3d(_TransposedConvolution):
    """The weight is (in_channels, out_channels / groups, depth, height, width)."""

    _space = SPACES[3]
